"""Weight formats and their kernels: a PyTorch reference, Numba on CPUs and Triton on GPUs."""

from .formats import CHAINED, FREE, INT8, SIGNED, WeightFormat, get_format
from .layout import Layout
from .ops import get_kernel_name, linear, select_rows, shortlist
from .packed import PackedMatrix
from .reference import dequantize

__all__ = [
    "CHAINED",
    "FREE",
    "INT8",
    "SIGNED",
    "Layout",
    "PackedMatrix",
    "WeightFormat",
    "dequantize",
    "get_format",
    "get_kernel_name",
    "linear",
    "select_rows",
    "shortlist",
]
