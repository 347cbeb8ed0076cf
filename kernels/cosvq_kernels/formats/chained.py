"""The chained format: a trellis code that byte shuffles decode. See `chained_codebook.py`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..chained_codebook import are_chained_levels_valid, decode_chains
from ..codebook import MAX_MAGNITUDE, MAX_MAGNITUDE_SUM
from ..layout import Layout
from ..packed import LinearKernel, PackedMatrix, TensorSpec
from .fixed_rate import TwelveBitFormat
from .signed import SIGNED

if TYPE_CHECKING:
    from ..gpu.launcher import TritonKernel


class ChainedFormat(TwelveBitFormat):
    name = "chained"

    def get_codebook_spec(self, dim: int) -> TensorSpec:
        return (dim, 16), torch.int8

    def build_decoder(self, codebook: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda indices: decode_chains(codebook, indices).flatten(1)

    def measure_distortion(self, codebook: Tensor) -> float:
        from ..chained_search import ChainedCodebook

        return float(ChainedCodebook(codebook).gaussian_fit[1])

    def find_invalid_values(self, matrix: PackedMatrix) -> Iterator[tuple[str, str]]:
        yield from super().find_invalid_values(matrix)
        if not are_chained_levels_valid(matrix.codebook):
            yield (
                "codebook",
                (
                    "levels that the format does not allow: the coordinates' largest magnitudes must be at "
                    f"most {MAX_MAGNITUDE:g} each and {MAX_MAGNITUDE_SUM:g} in total"
                ),
            )

    def supports_simd(self, layout: Layout) -> bool:
        return SIGNED.supports_simd(layout)  # the formats share the SIMD kernel

    def choose_cpu_kernel(
        self, target: str, x: Tensor, matrix: PackedMatrix, bias: Tensor | None
    ) -> LinearKernel:
        from ..cpu import PORTABLE, bind_worker
        from ..cpu.lookup import build_lookup_worker
        from ..cpu.shuffle import build_shuffle_worker

        build_worker = build_lookup_worker if target == PORTABLE else partial(build_shuffle_worker, target)
        return bind_worker(partial(build_worker, matrix.layout.dim, self.name), target, x, matrix, bias)

    def choose_gpu_kernel(self, x: Tensor, matrix: PackedMatrix) -> "TritonKernel":
        return SIGNED.choose_gpu_kernel(x, matrix)  # the shared kernels decode by `matrix.format`


CHAINED = ChainedFormat()
