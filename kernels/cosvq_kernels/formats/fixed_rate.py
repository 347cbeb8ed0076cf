"""Base classes for formats in which all tiles have one bit width and rows decode independently."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from ..codebook import SIGNED_STRUCTURE
from ..layout import (
    INDEX_BITS,
    MICROTILE_BYTES,
    STEP_POSITIONS,
    TILE_ROWS,
    Layout,
    ceil_div,
    get_tile_rows,
    unpack_indices,
)
from ..packed import PackedMatrix, RowKernel, TensorSpec
from .base import WeightFormat

if TYPE_CHECKING:
    from ..gpu.launcher import TritonKernel


class FixedRateFormat(WeightFormat):
    """Microtiles of equal size, with FP16 scales per row or per group."""

    microtile_bytes: ClassVar[int]

    @abstractmethod
    def get_codebook_spec(self, dim: int) -> TensorSpec: ...

    @abstractmethod
    def unpack_tiles(self, packed: Tensor, step_count: int) -> Tensor:
        """Return the indices [rows, positions] in `packed`, the bytes of whole tiles."""

    @abstractmethod
    def unpack_rows(self, microtiles: Tensor, tiles: Tensor, tile_rows: Tensor) -> Tensor:
        """Return the indices [count, positions] of one row of every tile in `tiles` [count].

        `microtiles` is uint8 [tiles, steps, microtile_bytes / 4, 4]. `tile_rows` [count] are below 32.
        """

    @abstractmethod
    def build_decoder(self, codebook: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function from indices [rows, positions] to unscaled weights [rows, padded_columns]."""

    def get_tensor_specs(self, layout: Layout) -> dict[str, TensorSpec]:
        return {
            "indices": ((layout.tile_count * layout.step_count * self.microtile_bytes,), torch.uint8),
            "codebook": self.get_codebook_spec(layout.dim),
            "scales": ((layout.group_count, layout.padded_rows), torch.float16),
            "column_scale": ((layout.columns,), torch.float16),
        }

    def select_tiles(self, matrix: PackedMatrix, tiles: Tensor) -> PackedMatrix:
        rows = get_tile_rows(tiles)
        return replace(
            matrix,
            layout=replace(matrix.layout, rows=len(rows)),
            indices=matrix.indices.view(matrix.layout.tile_count, -1)[tiles].flatten(),
            scales=matrix.scales[:, rows],
        )

    def decode_chunks(self, matrix: PackedMatrix, chunks: Iterable[slice]) -> Iterator[Tensor]:
        layout, decode = matrix.layout, self.build_decoder(matrix.codebook)
        tiles = matrix.indices.view(layout.tile_count, layout.step_count * self.microtile_bytes)
        for rows in chunks:
            packed = tiles[rows.start // TILE_ROWS : ceil_div(rows.stop, TILE_ROWS)]
            yield _apply_scales(
                decode(self.unpack_tiles(packed, layout.step_count)[: rows.stop - rows.start]),
                matrix.scales[:, rows].T,
                layout,
            )

    def decode_rows(self, matrix: PackedMatrix, rows: Tensor) -> Tensor:
        layout = matrix.layout
        # `embedding` runs first because it raises for a negative row or a padding row.
        scales = torch.nn.functional.embedding(rows, matrix.scales[:, : layout.rows].T)
        microtiles = matrix.indices.view(layout.tile_count, layout.step_count, -1, STEP_POSITIONS)
        indices = self.unpack_rows(microtiles, rows // TILE_ROWS, rows % TILE_ROWS)
        return _apply_scales(self.build_decoder(matrix.codebook)(indices), scales, layout)

    def choose_gpu_kernel(self, x: Tensor, matrix: PackedMatrix) -> "TritonKernel":
        from ..gpu.batch import BatchKernel
        from ..gpu.expand import PrefillKernel

        return (PrefillKernel if PrefillKernel.supports(x, matrix) else BatchKernel)(x, matrix)

    def choose_gpu_row_kernel(self, matrix: PackedMatrix) -> RowKernel:
        from ..gpu import expand

        return expand.select_rows


def _apply_scales(weights: Tensor, scales: Tensor, layout: Layout) -> Tensor:
    """Multiply `weights` [rows, padded_columns] by `scales` [rows, groups] in float32."""
    scales = scales.float()
    if layout.group_count > 1:
        scales = scales.repeat_interleave(layout.group_positions * layout.dim, 1)[:, : layout.padded_columns]
    return weights * scales


class TwelveBitFormat(FixedRateFormat):
    """12-bit indices, in microtiles of 192 bytes."""

    dims: ClassVar = {INDEX_BITS / dim: dim for dim in SIGNED_STRUCTURE}
    microtile_bytes = MICROTILE_BYTES

    def unpack_tiles(self, packed: Tensor, step_count: int) -> Tensor:
        return unpack_indices(packed, step_count)

    def unpack_rows(self, microtiles: Tensor, tiles: Tensor, tile_rows: Tensor) -> Tensor:
        half_tile = TILE_ROWS // 2
        low = microtiles[tiles, :, tile_rows].flatten(1)
        high = microtiles[tiles, :, TILE_ROWS + tile_rows % half_tile].flatten(1).int()
        return low | (high >> (tile_rows // half_tile * 4).int()[:, None] & 15) << 8


class CodebookFormat(TwelveBitFormat):
    """Every index selects one of 4,096 codewords."""

    @abstractmethod
    def expand_codebook(self, codebook: Tensor) -> Tensor:
        """Return the float32 codewords [4096, d] of the stored `codebook`."""

    def measure_distortion(self, codebook: Tensor) -> float:
        from ..codebook_search import SearchableCodebook  # it imports the operators, which import this module

        return float(SearchableCodebook(self.expand_codebook(codebook)).gaussian_fit[1])

    def build_decoder(self, codebook: Tensor) -> Callable[[Tensor], Tensor]:
        codewords = self.expand_codebook(codebook)
        return lambda indices: torch.nn.functional.embedding(indices, codewords).flatten(1)
