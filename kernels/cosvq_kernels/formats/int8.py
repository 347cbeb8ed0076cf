"""The int8 format: one signed byte per weight and one scale per row. Its `codebook` tensor is empty."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from ..layout import MICROTILE_INDICES, Layout, from_microtiles, to_microtiles
from ..packed import LinearKernel, PackedMatrix, TensorSpec
from .fixed_rate import FixedRateFormat

if TYPE_CHECKING:
    from ..gpu.launcher import TritonKernel

_INT8_MAX = 127


class Int8Format(FixedRateFormat):
    name = "int8"
    dims: ClassVar = {8: 1}
    microtile_bytes = MICROTILE_INDICES

    def quantize(self, W: Tensor, column_scale: Tensor, layout: Layout) -> PackedMatrix:
        """Round `W` [rows, padded_columns], which is in the rotated basis, to the nearest int8."""
        weights, scales = _round_to_int8(W)
        scales = torch.nn.functional.pad(scales, (0, layout.padded_rows - layout.rows))[None]
        indices = to_microtiles(weights).view(torch.uint8).flatten()
        return PackedMatrix(self, layout, indices, weights.new_empty(0), scales, column_scale)

    def get_codebook_spec(self, dim: int) -> TensorSpec:
        return (0,), torch.int8

    def measure_distortion(self, codebook: Tensor) -> float:
        samples = torch.randn(16, 4096, generator=torch.Generator().manual_seed(0), device="cpu")
        weights, scales = _round_to_int8(samples)
        return float((weights * scales.float()[:, None] - samples).square().mean())

    def check_layout(self, layout: Layout) -> None:
        super().check_layout(layout)
        if layout.group:
            raise ValueError(f"group must be 0 in the int8 format, got {layout.group}")

    def unpack_tiles(self, packed: Tensor, step_count: int) -> Tensor:
        return from_microtiles(packed.view(torch.int8), step_count)

    def unpack_rows(self, microtiles: Tensor, tiles: Tensor, tile_rows: Tensor) -> Tensor:
        return microtiles[tiles, :, tile_rows].flatten(1).view(torch.int8)

    def build_decoder(self, codebook: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda indices: indices

    def supports_simd(self, layout: Layout) -> bool:
        return True

    def choose_cpu_kernel(
        self, target: str, x: Tensor, matrix: PackedMatrix, bias: Tensor | None
    ) -> LinearKernel:
        from ..cpu import bind_worker
        from ..cpu.int8 import build_int8_worker

        return bind_worker(partial(build_int8_worker, target), target, x, matrix, bias)

    def choose_gpu_kernel(self, x: Tensor, matrix: PackedMatrix) -> "TritonKernel":
        from ..gpu.decode import DecodeKernel

        # The format is memory-bound, and the batch kernel reads the weights once for several tokens.
        if x.shape[:-1].numel() == 1 and DecodeKernel.supports(x, matrix):
            return DecodeKernel(x, matrix)
        return super().choose_gpu_kernel(x, matrix)


def _round_to_int8(W: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 weights and their FP16 absmax scales [rows]."""
    scales = (W.abs().amax(1) / _INT8_MAX).half()
    weights = (W / scales[:, None]).nan_to_num_().round_().clamp_(-_INT8_MAX, _INT8_MAX)
    return weights.to(torch.int8), scales


INT8 = Int8Format()
