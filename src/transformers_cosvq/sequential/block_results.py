"""The quantized layers of a run's finished blocks, held in its store."""

from typing import Any

from torch import Tensor

from ..format.layer_spec import get_spec_class
from ..runtime.store import BLOCKS, DISTILLATION, DiskStore, Store
from .recipes import QuantizedLayer


class BlockResults:
    """Layer names are relative to their block."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def count_finished(self) -> int:
        count = 0
        while f"{BLOCKS}/{count}" in self._store:
            count += 1
        return count

    def truncate(self, finished_count: int, block_count: int) -> None:
        """Discard all after the first `finished_count` blocks. Solving again may round differently."""
        self._store.discard(DISTILLATION)
        for index in range(finished_count, block_count):
            self._store.discard(f"{BLOCKS}/{index}")

    def save(self, index: int, layers: dict[str, QuantizedLayer]) -> None:
        stored = {name: (spec.to_dict(), list(matrix.tensors)) for name, (spec, matrix) in layers.items()}
        self._store.save(f"{BLOCKS}/{index}", stored)

    def load(self, index: int) -> dict[str, QuantizedLayer]:
        return {name: _parse_layer(*stored) for name, stored in self._store.load(f"{BLOCKS}/{index}").items()}

    def map_indices(self, index: int) -> list[Tensor]:
        """Return the memory-mapped codebook indices of every layer of block `index`."""
        assert isinstance(self._store, DiskStore)
        layers = self._store.load_mapped(f"{BLOCKS}/{index}").values()
        return [_parse_layer(*stored).matrix.indices for stored in layers]


def _parse_layer(fields: dict[str, Any], tensors: list[Tensor]) -> QuantizedLayer:
    spec = get_spec_class(fields).from_dict(fields)
    return QuantizedLayer(spec, spec.weight_format.matrix_class(spec.weight_format, spec.layout, *tensors))
