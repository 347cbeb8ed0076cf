"""The free format: an unstructured FP16 codebook [4096, d], as in the paper."""

from functools import partial

import torch
from torch import Tensor

from ..layout import CODEWORDS, Layout
from ..packed import LinearKernel, PackedMatrix, TensorSpec
from .fixed_rate import CodebookFormat


class FreeFormat(CodebookFormat):
    name = "free"

    def get_codebook_spec(self, dim: int) -> TensorSpec:
        return (CODEWORDS, dim), torch.float16

    def expand_codebook(self, codebook: Tensor) -> Tensor:
        return codebook.float()

    def supports_simd(self, layout: Layout) -> bool:
        return False

    def choose_cpu_kernel(
        self, target: str, x: Tensor, matrix: PackedMatrix, bias: Tensor | None
    ) -> LinearKernel:
        from ..cpu import bind_worker
        from ..cpu.lookup import build_lookup_worker

        return bind_worker(partial(build_lookup_worker, matrix.layout.dim), target, x, matrix, bias)


FREE = FreeFormat()
