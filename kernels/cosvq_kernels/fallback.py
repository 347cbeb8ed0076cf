"""The backend for devices without compiled kernels: the PyTorch reference, with validated operands."""

from . import reference
from .dispatch import DispatchCache
from .packed import PackedMatrix
from .reference import select_rows, shortlist

__all__ = ["get_kernel_name", "linear", "select_rows", "shortlist"]

linear = DispatchCache(lambda *_: reference.linear).linear


def get_kernel_name(matrix: PackedMatrix) -> str:
    return "PyTorch"
