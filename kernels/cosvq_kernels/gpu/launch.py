"""Runs the Triton kernel that a matrix's format chooses, with a self-check on the first use of a variant."""

from functools import partial

import torch
import triton
from torch import Tensor

from ..packed import LinearKernel, PackedMatrix
from ..self_check import check_once, measure_linear_error, measure_row_error, measure_shortlist_error
from . import search
from .launcher import Launcher, TritonKernel


@triton.jit
def _empty_kernel(unused: int) -> None:
    pass


def launch_empty_kernel() -> None:
    """Raise if Triton cannot build its launcher or compile for the current GPU."""
    Launcher(_empty_kernel, (1, 1, 1), 0)()


def choose_kernel(x: Tensor, matrix: PackedMatrix) -> TritonKernel:
    return matrix.format.choose_gpu_kernel(x, matrix)


def build_checked_kernel(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> LinearKernel:
    if not x.numel():
        return _make_empty_output
    kernel = choose_kernel(x, matrix)
    return kernel if _check_kernel(kernel, x, matrix, bias) else partial(_check_and_multiply, kernel)


def _check_kernel(kernel: TritonKernel, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> bool:
    variant = (x.dtype, matrix.format, matrix.layout, None if bias is None else bias.dtype)
    measure_error = partial(measure_linear_error, kernel, x, matrix, bias)
    return check_once(f"Triton {kernel.name}", variant, x.device, measure_error)


def _check_and_multiply(kernel: TritonKernel, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    _check_kernel(kernel, x, matrix, bias)
    return kernel(x, matrix, bias)


def _make_empty_output(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], matrix.layout.rows))


def select_rows(rows: Tensor, matrix: PackedMatrix) -> Tensor:
    if rows.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"rows must be int32 or int64, got {rows.dtype}")
    if not rows.numel():
        return rows.new_empty((*rows.shape, matrix.layout.columns), dtype=torch.float32)
    kernel, variant = matrix.format.choose_gpu_row_kernel(matrix), (rows.dtype, matrix.format, matrix.layout)
    check_once("Triton row lookup", variant, rows.device, partial(measure_row_error, kernel, rows, matrix))
    return kernel(rows, matrix)


def shortlist(h: Tensor, a: Tensor, codewords: Tensor, scales: Tensor, top_k: int, mirrored: bool) -> Tensor:
    if scales.numel() == 0:
        return h.new_empty((*scales.shape, top_k), dtype=torch.int64)
    measure_error = partial(measure_shortlist_error, search.shortlist, codewords, mirrored)
    check_once("Triton shortlist", (codewords.shape, mirrored), h.device, measure_error, tolerance=0)
    return search.shortlist(h, a, codewords, scales, top_k, mirrored)
