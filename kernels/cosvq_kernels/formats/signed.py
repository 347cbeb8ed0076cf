"""The signed format: a structured codebook that byte shuffles decode. `codebook.py` defines the structure."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..codebook import (
    MAX_MAGNITUDE,
    MAX_MAGNITUDE_SUM,
    NIBBLES,
    are_levels_valid,
    expand_levels,
    parse_levels,
)
from ..layout import STEP_POSITIONS, Layout
from ..packed import LinearKernel, PackedMatrix, TensorSpec
from .fixed_rate import CodebookFormat
from .free import FREE

if TYPE_CHECKING:
    from ..gpu.launcher import TritonKernel

_MAX_DECODE_TOKENS = 4  # the GPU's decode kernel decodes the weights once per token


class SignedFormat(CodebookFormat):
    name = "signed"

    def get_codebook_spec(self, dim: int) -> TensorSpec:
        return (len(NIBBLES), dim, 16), torch.int8

    def expand_codebook(self, codebook: Tensor) -> Tensor:
        return expand_levels(codebook)

    def find_invalid_values(self, matrix: PackedMatrix) -> Iterator[tuple[str, str]]:
        yield from super().find_invalid_values(matrix)
        if not are_levels_valid(matrix.codebook):
            yield (
                "codebook",
                (
                    "levels that the format does not allow: unused levels must be 0, and a "
                    f"codeword's magnitudes at most {MAX_MAGNITUDE:g} each and {MAX_MAGNITUDE_SUM:g} in total"
                ),
            )

    def supports_simd(self, layout: Layout) -> bool:
        return layout.group_positions % STEP_POSITIONS == 0  # a step is summed in integers, with one scale

    def choose_cpu_kernel(
        self, target: str, x: Tensor, matrix: PackedMatrix, bias: Tensor | None
    ) -> LinearKernel:
        from ..cpu import PORTABLE, bind_worker, linear
        from ..cpu.shuffle import build_shuffle_worker

        if target == PORTABLE:
            return lambda x, matrix, bias: linear(x, _convert_to_free(matrix), bias)
        return bind_worker(partial(build_shuffle_worker, target, matrix.layout.dim), target, x, matrix, bias)

    def choose_gpu_kernel(self, x: Tensor, matrix: PackedMatrix) -> "TritonKernel":
        from ..gpu.decode import DecodeKernel

        if x.shape[:-1].numel() <= _MAX_DECODE_TOKENS and DecodeKernel.supports(x, matrix):
            return DecodeKernel(x, matrix)
        return super().choose_gpu_kernel(x, matrix)


def _convert_to_free(matrix: PackedMatrix) -> PackedMatrix:
    """Convert a CPU matrix exactly: FP16 represents every value of a signed codebook."""
    codebook = _build_free_codebook(matrix.codebook.numpy().tobytes())
    return PackedMatrix(FREE, matrix.layout, matrix.indices, codebook, matrix.scales, matrix.column_scale)


@lru_cache(maxsize=512)
def _build_free_codebook(level_bytes: bytes) -> Tensor:
    return expand_levels(parse_levels(level_bytes)).half()


SIGNED = SignedFormat()
