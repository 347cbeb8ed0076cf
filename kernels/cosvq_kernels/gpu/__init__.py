"""The CUDA backend. Triton compiles its kernels on first use; if it cannot, the reference runs."""

import warnings
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from .. import reference
from ..dispatch import DispatchCache
from ..packed import LinearKernel, PackedMatrix

__all__ = ["get_kernel_name", "has_kernels", "linear", "select_rows", "shortlist"]

_MIN_CAPABILITY = (8, 0)
_ALIGNMENT = 16  # bytes; Triton specializes kernels on pointers with this alignment


def has_kernels(tensor: Tensor) -> bool:
    """Return whether the Triton kernels can run on the device of `tensor`."""
    return tensor.is_cuda and _load_kernels(tensor.get_device()) is not reference


def get_kernel_name(matrix: PackedMatrix) -> str:
    return "Triton" if has_kernels(matrix.indices) else "PyTorch"


def _choose_kernel(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> LinearKernel:
    device = _get_common_device(x, (bias, *matrix.tensors))
    *_, is_current_device, is_aligned = _get_cache_key(x, matrix, bias)
    if not (is_current_device and is_aligned):
        return _align_and_multiply
    kernels = _load_kernels(device)
    return reference.linear if kernels is reference else kernels.build_checked_kernel(x, matrix, bias)


def _get_cache_key(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> tuple[object, ...]:
    """Return the operands' devices, whether `x` is on the current one, and whether all are aligned."""
    device, address_bits, devices = x.get_device(), x.data_ptr(), []
    for tensor in matrix.tensors if bias is None else (bias, *matrix.tensors):
        address_bits |= tensor.data_ptr()
        devices.append(tensor.device)
    return (
        device,
        *devices,
        device < 0 or device == torch.cuda.current_device(),
        address_bits % _ALIGNMENT == 0,
    )


_dispatch_cache = DispatchCache(_choose_kernel, _get_cache_key)
linear = _dispatch_cache.linear


def _align_and_multiply(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    with torch.cuda.device(x.get_device()):
        bias = None if bias is None else _align_tensor(bias)
        return linear(_align_tensor(x), matrix.map_tensors(_align_tensor), bias)


def select_rows(rows: Tensor, matrix: PackedMatrix) -> Tensor:
    """The kernel returns NaN for a row out of range, because raising would synchronize with the GPU."""
    device = _get_common_device(rows, matrix.tensors)
    with torch.cuda.device(device):
        return _load_kernels(device).select_rows(_align_tensor(rows), matrix.map_tensors(_align_tensor))


def shortlist(h: Tensor, a: Tensor, codewords: Tensor, scales: Tensor, top_k: int, mirrored: bool) -> Tensor:
    device = _get_common_device(h, (a, codewords, scales))
    with torch.cuda.device(device):
        return _load_kernels(device).shortlist(h, a, codewords, scales, top_k, mirrored)


def _get_common_device(x: Tensor, operands: Iterable[Tensor | None]) -> int:
    device = x.device
    for operand in operands:
        if operand is not None and operand.device != device:
            raise ValueError(f"the input is on {device} but another operand is on {operand.device}")
    return x.get_device()


def _align_tensor(tensor: Tensor) -> Tensor:
    """Copy `tensor` if it is a non-contiguous or misaligned view."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


@cache
def _load_kernels(device: int) -> ModuleType:
    """Return the `launch` module, or `reference` if Triton cannot run on `device`."""
    if torch.version.hip:
        return _fall_back("they are written for NVIDIA GPUs")
    if torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        return _fall_back("they need compute capability 8.0 or later")
    try:
        kernels = import_module(".launch", __name__)
        with torch.cuda.device(device):
            kernels.launch_empty_kernel()
    except Exception as error:  # a missing compiler, header or driver library raises different types
        return _fall_back(f"{type(error).__name__}: {error}")
    return kernels


@cache  # one warning per reason, not per GPU
def _fall_back(reason: str) -> ModuleType:
    warnings.warn(
        f"CoS-VQ's Triton kernels cannot run here ({reason}). "
        "Falling back to the PyTorch reference, which is much slower.",
        RuntimeWarning,
        stacklevel=1,
    )
    return reference
