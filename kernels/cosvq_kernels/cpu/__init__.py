"""The CPU backend. Numba compiles its kernels on first use and caches them on disk."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from numba.core.compiler_lock import global_compiler_lock
from torch import Tensor

from .. import reference
from ..dispatch import DispatchCache
from ..packed import LinearKernel, PackedMatrix
from ..reference import select_rows
from ..self_check import build_test_matrix, check_once, measure_linear_error
from .job import LinearLauncher
from .search import shortlist
from .targets import PORTABLE, get_default_target
from .workers import Worker

__all__ = ["PORTABLE", "bind_worker", "get_kernel_name", "linear", "select_rows", "shortlist"]

# Above this token count, the reference's matrix multiplication is faster than a portable kernel.
_MAX_PORTABLE_TOKENS = 32
_workers: dict[Hashable, Worker] = {}


def get_kernel_name(matrix: PackedMatrix) -> str:
    return f"Numba {_get_target(matrix)}"


def _get_target(matrix: PackedMatrix) -> str:
    return get_default_target() if matrix.format.supports_simd(matrix.layout) else PORTABLE


def _choose_kernel(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> LinearKernel:
    if x.dtype == torch.float16:
        return _multiply_in_float32
    target = _get_target(matrix)
    if target == PORTABLE and x.numel() > _MAX_PORTABLE_TOKENS * matrix.layout.columns:
        return reference.linear
    return matrix.format.choose_cpu_kernel(target, x, matrix, bias)


def _get_cache_key(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Hashable:
    return get_default_target(), torch.get_num_threads()


_dispatch_cache = DispatchCache(_choose_kernel, _get_cache_key)
linear = _dispatch_cache.linear


def _multiply_in_float32(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    """The kernels read FP32 and BF16 activations only."""
    return linear(x.float(), matrix, bias).to(x.dtype)


def bind_worker(
    build_worker: Callable[[], Worker], target: str, x: Tensor, matrix: PackedMatrix, bias: Tensor | None
) -> LinearKernel:
    """Return a kernel for operands with these shapes and dtypes.

    `build_worker` is called, and its result self-checked, once per format, `target` and `dim`.
    """
    key = matrix.format, target, matrix.layout.dim
    if key not in _workers:
        with global_compiler_lock:  # concurrent callers wait for the first one
            if key not in _workers:
                _workers[key] = _check_worker(build_worker(), target, matrix)
    return LinearLauncher(_workers[key], x, matrix.layout, bias).run


def _check_worker(worker: Worker, target: str, matrix: PackedMatrix) -> Worker:
    matrix = build_test_matrix(matrix)
    for token_count in (1, 2, 7):  # in BF16, these reach every specialization of the tile loop
        x = torch.empty(token_count, matrix.layout.columns, dtype=torch.bfloat16, device="cpu")
        kernel = LinearLauncher(worker, x, matrix.layout, None).run
        check_once(
            target, (worker, token_count), x.device, partial(measure_linear_error, kernel, x, matrix, None)
        )
    return worker
