"""The captured arguments of a decoder block, with which it can run on other hidden states."""

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten


@dataclass(frozen=True)
class BlockArguments:
    """A block's arguments other than its hidden states, such as its mask and position embeddings.

    A mapping among them is a shared state: blocks write to it for later blocks, as with shared KV caches.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, "BlockArguments"]:
        """Return the hidden states of a call to a block, and its other arguments."""
        if args:
            return args[0], BlockArguments(args[1:], kwargs)
        other_kwargs = dict(kwargs)
        return other_kwargs.pop("hidden_states"), BlockArguments((), other_kwargs)

    def run_block(self, block: nn.Module, hidden: Tensor) -> Tensor:
        """Run `block` with the arguments on `hidden.device`, and in float32 if `hidden` is."""

        def convert_tensor(tensor: Tensor) -> Tensor:
            upcasts = tensor.is_floating_point() and hidden.dtype == torch.float32
            return tensor.to(hidden.device, torch.float32 if upcasts else tensor.dtype)

        arguments = self._map_values(lambda value: _map_tensors(value, convert_tensor))
        try:
            output = block(hidden.clone(), *arguments.args, **arguments.kwargs)
        finally:
            for state in get_shared_states([self]):
                _map_tensors(state, Tensor.cpu)
        return output if isinstance(output, Tensor) else output[0]

    def equals(self, other: "BlockArguments") -> bool:
        """Compare the arguments, ignoring the contents of shared states."""

        def get_leaves(arguments: BlockArguments) -> list[Any]:
            values = (arguments.args, list(arguments.kwargs.values()))
            return tree_flatten(values, lambda value: isinstance(value, Mapping))[0]

        def are_equal(left: Any, right: Any) -> bool:
            if isinstance(left, Tensor) or isinstance(right, Tensor):
                return left is right or (type(left) is type(right) and torch.equal(left, right))
            return isinstance(left, Mapping) or bool(left == right)

        leaves, other_leaves = get_leaves(self), get_leaves(other)
        return len(leaves) == len(other_leaves) and all(map(are_equal, leaves, other_leaves))

    def _map_values(self, function: Callable[[Any], Any]) -> "BlockArguments":
        kwargs = {name: function(value) for name, value in self.kwargs.items()}
        return BlockArguments(tuple(map(function, self.args)), kwargs)


def copy_shared_states(block_arguments: Iterable[BlockArguments]) -> list[BlockArguments]:
    """Return the arguments with new shared states, so that no stream reads what another stream wrote."""
    copies: dict[int, Any] = {}

    def copy_state(value: Any) -> Any:
        return copies.setdefault(id(value), copy.copy(value)) if isinstance(value, MutableMapping) else value

    return [arguments._map_values(copy_state) for arguments in block_arguments]


def get_shared_states(block_arguments: Iterable[BlockArguments]) -> list[MutableMapping[Any, Any]]:
    values = (
        value for arguments in block_arguments for value in (*arguments.args, *arguments.kwargs.values())
    )
    return list({id(value): value for value in values if isinstance(value, MutableMapping)}.values())


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, MutableMapping):  # in place, since later blocks hold the same mapping
        value.update({key: _map_tensors(item, function) for key, item in value.items()})
    elif type(value) in (tuple, list):
        return type(value)(_map_tensors(item, function) for item in value)
    return value
