"""The hidden states of one batch as it passes through the blocks, held in the run's store."""

from typing import NamedTuple

from torch import Tensor

from ..modeling.block_arguments import BlockArguments, copy_shared_states, get_shared_states
from ..runtime.store import Store


class ActivationStream:
    """State `index` is the input of block `index`. The last state is the output of the last block.

    The store's key for a state is `{prefix}/{index}/{name}`.
    """

    def __init__(
        self, store: Store, prefix: str, name: str, tokens: Tensor, block_arguments: list[BlockArguments]
    ) -> None:
        self.tokens, self.block_arguments = tokens, copy_shared_states(block_arguments)
        self._store, self._prefix, self._name = store, prefix, name

    def save_hidden(self, index: int, hidden: Tensor) -> None:
        shared_states = [dict(state) for state in get_shared_states(self.block_arguments)]
        self._store.save(self._get_key(index), (hidden, shared_states))

    def advance(self, index: int, output: Tensor) -> None:
        """Save the `output` of block `index` and evict its input, which only a resumed run reads."""
        self.save_hidden(index + 1, output)
        self._store.evict(self._get_key(index))

    def load_hidden(self, index: int) -> Tensor:
        return self._store.load(self._get_key(index))[0]

    def load_last_hidden(self) -> Tensor:
        return self.load_hidden(len(self.block_arguments))

    def restore_shared_states(self, index: int) -> None:
        """Restore what the blocks before `index` wrote for later blocks."""
        if states := get_shared_states(self.block_arguments):
            for state, stored_state in zip(states, self._store.load(self._get_key(index))[1], strict=True):
                state.update(stored_state)

    def _get_key(self, index: int) -> str:
        return f"{self._prefix}/{index}/{self._name}"


class CalibrationStreams(NamedTuple):
    original: list[ActivationStream]  # every batch, through the original blocks
    quantized: list[ActivationStream]  # the solver's batches, which come first, through the quantized blocks
