"""Launches a compiled kernel directly, because `kernel[grid](...)` inspects every argument on every call."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import triton
from torch import Tensor

from ..packed import PackedMatrix
from .instructions import EMULATED


class TritonKernel(Protocol):
    """A `LinearKernel` for operands of fixed shapes and dtypes. Kernels of one `name` share a self-check."""

    name: str

    def __call__(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None, /) -> Tensor: ...


def _bind_launch(compiled: Any, grid: tuple[int, int, int]) -> Callable[..., None]:
    """Return the equivalent of `compiled[grid]` without the hooks of Triton's profiler, as Inductor does."""
    driver = triton.runtime.driver.active
    stream = partial(driver.get_current_stream, driver.get_current_device())
    compiled[grid]  # loads the binary, even if another thread is loading it
    run = partial(compiled.run, *grid)
    # The closure must reference `compiled`, which unloads the kernel when it is freed.
    return lambda *arguments: run(
        stream(), compiled.function, compiled.packed_metadata, None, None, None, *arguments
    )


class Launcher:
    """A kernel with its grid and the arguments that follow its tensors.

    It is compiled for the first call's tensors. Later ones must have the same dtypes, device and alignment.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int, int], *sizes: Any, **options: Any) -> None:
        self._kernel, self._grid, self._sizes = kernel, grid, sizes
        self._options = options | {"enable_fp_fusion": True}
        self._launch: Callable[..., None] | None = partial(kernel[grid], **options) if EMULATED else None

    def __call__(self, *tensors: Any) -> None:
        if self._launch is None:
            compiled = self._kernel.warmup(*tensors, *self._sizes, grid=self._grid, **self._options)
            self._launch = _bind_launch(compiled, self._grid)
        self._launch(*tensors, *self._sizes)
