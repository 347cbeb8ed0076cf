"""Conversions between float32 and the 16-bit float types, which Numba lacks."""

from typing import Any

import numpy as np

from .ir import as_pointer
from .workers import jit_helper

ZEROS, FLOAT32, BFLOAT16 = 0, 4, 2  # values of `element_size`, in bytes; `ZEROS` reads no memory


@jit_helper
def half_to_float(bits: Any) -> Any:
    """Convert a finite FP16 with integer arithmetic: not every CPU has F16C, and subnormals can be slow."""
    magnitude = np.int32(bits & 0x7FFF)
    normal = np.int32((magnitude << 13) + (112 << 23)).view(np.float32)
    value = normal if magnitude >= 0x400 else np.float32(magnitude) * np.float32(2.0**-24)
    return -value if bits & 0x8000 else value


@jit_helper
def read_floats(source: int, element_size: int, destination: int, count: int) -> None:
    values = as_pointer(destination, np.float32)
    if element_size == FLOAT32:
        float32_pointer = as_pointer(source, np.float32)
        for i in range(count):
            values[i] = float32_pointer[i]
    elif element_size == BFLOAT16:
        halves = as_pointer(source, np.uint16)
        for i in range(count):
            values[i] = np.uint32(halves[i] << 16).view(np.float32)
    else:
        for i in range(count):
            values[i] = 0


@jit_helper
def write_floats(source: int, destination: int, element_size: int, count: int) -> None:
    if element_size == FLOAT32:
        read_floats(source, FLOAT32, destination, count)
        return
    values, halves = as_pointer(source, np.float32), as_pointer(destination, np.uint16)
    for i in range(count):
        bits = np.float32(values[i]).view(np.uint32)
        nearest_even = np.uint32(bits + np.uint32(0x7FFF) + np.uint32(bits >> 16 & 1)) >> 16
        halves[i] = np.uint16(nearest_even) if values[i] == values[i] else np.uint16(0x7FC0)


@jit_helper
def compute_absmax_scale(address: int, count: int, max_integer: int) -> Any:
    """Return max|x| / `max_integer` for `count` floats. Comparing bits vectorizes and propagates NaN."""
    bits = as_pointer(address, np.int32)
    largest = np.int32(0x0D000000)  # about 4e-31, so that the reciprocal is finite
    for i in range(count):
        largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    return np.float32(np.int32(largest).view(np.float32) / np.float32(max_integer))
