"""The input transform: column scales, then the rotation."""

import numpy as np
import torch

from ..layout import MAX_HARTLEY
from ..rotation import get_hartley_matrix
from .floats import ZEROS, half_to_float, read_floats
from .ir import F32, Emitter, Value, Vector, as_pointer, vector_intrinsic
from .job import Job
from .workers import jit_helper

_HARTLEY = np.zeros((MAX_HARTLEY + 1, MAX_HARTLEY, MAX_HARTLEY), np.float32)
for _size in range(1, MAX_HARTLEY + 1):
    _HARTLEY[_size, :_size, :_size] = get_hartley_matrix(_size, torch.device("cpu")).numpy()

_LANES = 8
_FLOATS = Vector(F32, _LANES)


@vector_intrinsic()
def _apply_hadamard_in_register(emit: Emitter, address: Value) -> None:
    values = emit.read(_FLOATS, address)
    for stride in (1, 2, 4):
        signs = _FLOATS([-1.0 if lane & stride else 1.0 for lane in range(_LANES)])
        swapped_lanes = emit.permute(values, [lane ^ stride for lane in range(_LANES)])
        values = emit.multiply_add(values, signs, swapped_lanes)
    emit.write(values, address)


@vector_intrinsic()
def _apply_butterfly(emit: Emitter, first: Value, second: Value) -> None:
    a, b = emit.read(_FLOATS, first), emit.read(_FLOATS, second)
    emit.write(emit.fadd(a, b), first)
    emit.write(emit.fsub(a, b), second)


@jit_helper
def _apply_hadamard(address: int, width: int, size: int) -> None:
    """Apply the unnormalized Hadamard transform in place to `width` floats, in blocks of `size`."""
    values, stride = as_pointer(address, np.float32), 1
    if size >= _LANES:
        for i in range(0, width, _LANES):
            _apply_hadamard_in_register((address + 4 * i,))
        stride = _LANES
    while stride < size:
        for pair in range(0, width // 2, _LANES if stride >= _LANES else 1):
            i = pair + (pair & -stride)
            if stride >= _LANES:
                _apply_butterfly((address + 4 * i, address + 4 * (i + stride)))
            else:
                values[i], values[i + stride] = values[i] + values[i + stride], values[i] - values[i + stride]
        stride *= 2


@jit_helper
def _apply_hartley(source: int, destination: int, block_count: int, size: int) -> None:
    """Add the Hartley transform across `block_count` blocks of `size` floats to `destination`."""
    for row in range(block_count):
        mixed = as_pointer(destination + 4 * row * size, np.float32)
        for column in range(block_count):
            factor = _HARTLEY[block_count, row, column]
            block = as_pointer(source + 4 * column * size, np.float32)
            for i in range(size):
                mixed[i] += factor * block[i]


@jit_helper
def transform_input(job: Job, token: int, rotated: int, padded_columns: int) -> None:
    """Write `token` to `rotated` as `padded_columns` floats. The next `padded_columns` are scratch memory."""
    size = job.rotation & -job.rotation
    width = -(-job.columns // job.rotation) * job.rotation
    scaled = rotated + 4 * padded_columns
    values, column_scale = as_pointer(scaled, np.float32), as_pointer(job.column_scale, np.uint16)
    read_floats(job.x + token * job.columns * job.element_size, job.element_size, scaled, job.columns)
    read_floats(0, ZEROS, scaled + 4 * job.columns, width - job.columns)
    norm = np.float32(1 / np.sqrt(size))
    for i in range(job.columns):
        values[i] *= half_to_float(column_scale[i]) * norm

    _apply_hadamard(scaled, width, size)
    read_floats(0, ZEROS, rotated, padded_columns)
    for start in range(0, width, job.rotation):
        _apply_hartley(scaled + 4 * start, rotated + 4 * start, job.rotation // size, size)
