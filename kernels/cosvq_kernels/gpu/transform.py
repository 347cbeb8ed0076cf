"""The input transform: column scale, rotation and padding, in one launch.

The fused kernels read its output in chunks of positions: coordinate by coordinate, and even positions
before odd ones. That output is scaled so that it cannot overflow int16 or FP16.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import MAX_HADAMARD, STEP_POSITIONS, Layout, ceil_div
from .launcher import Launcher

# Columns that a program rotates at once: an integer of Hadamard blocks.
SPAN = tl.constexpr(MAX_HADAMARD)
STEP = tl.constexpr(STEP_POSITIONS)
# int16 elements per span of a token: for the values and one overhanging step, and including the scale.
_VALUES_STRIDE = tl.constexpr(MAX_HADAMARD + 32)
_SPAN_STRIDE = tl.constexpr(MAX_HADAMARD + 40)
# Keeps the reciprocal of an all-zero input's absmax finite.
_MIN_ABSMAX = tl.constexpr(1e-30)
_TARGET_PROGRAMS = 1024


@triton.constexpr_function
def _get_hartley_entry(i: int, j: int, size: int) -> float:
    """Evaluated at compile time: a cached tensor must not be allocated in the memory pool of a CUDA graph."""
    angle = 2 * math.pi * i * j / size
    return (math.cos(angle) + math.sin(angle)) * size**-0.5


@triton.jit
def _load_scaled(x: tl.tensor, column_scale: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    values = tl.load(x + column, column < columns, 0).to(tl.float32)
    if column_scale is not None:
        values *= tl.load(column_scale + column, column < columns, 0).to(tl.float32)
    return values


@triton.jit
def _apply_hartley(
    x: tl.tensor,
    column_scale: tl.tensor,
    span: tl.tensor,
    columns: tl.tensor,
    COUNT: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Return COUNT scaled columns from the start of `span`, multiplied by the Hartley matrix.

    Each Hadamard block is a weighted sum of the BLOCKS in its rotation. A program loads all of them,
    so programs need no synchronization.
    """
    if BLOCKS == 1:
        total = _load_scaled(x, column_scale, span * SPAN + tl.arange(0, COUNT), columns)
    else:
        size: tl.constexpr = 1 << STAGES
        block = span * (SPAN // size) + tl.arange(0, COUNT // size)[:, None]
        row = block % BLOCKS
        column = (block - row) * size + tl.arange(0, size)[None, :]
        total = tl.zeros(column.shape, tl.float32)
        for j in tl.static_range(BLOCKS):
            weight = tl.full(row.shape, BLOCKS**-0.5, tl.float32)
            for i in tl.static_range(1, BLOCKS):
                weight = tl.where(row == i, _get_hartley_entry(i, j, BLOCKS), weight)
            total += weight * _load_scaled(x, column_scale, column + j * size, columns)
    return total.reshape(COUNT)


@triton.jit
def _apply_hadamard(values: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """Apply the unnormalized Hadamard transform to every block of 2**STAGES values."""
    size: tl.constexpr = values.shape[0]
    twice_if_second = tl.arange(0, 2).to(tl.float32)[None, :, None] * 2
    for stage in tl.static_range(STAGES):
        # A sum compiles to warp shuffles, where a split would go through shared memory.
        pairs = values.reshape(size >> (stage + 1), 2, 1 << stage)
        values = (tl.sum(pairs, 1, keep_dims=True) - twice_if_second * pairs).reshape(size)
    return values


@triton.jit
def _get_storage_index(column: tl.tensor, dim: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    position = column // dim
    return (
        (position // CHUNK * dim + column % dim) * CHUNK + position % 2 * (CHUNK // 2) + position % CHUNK // 2
    )


@triton.jit
def split_int16_buffer(
    buffer: tl.tensor, token: tl.tensor, SPANS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to the values of `token` and to the scales of its spans."""
    values = buffer + token * (SPANS * _SPAN_STRIDE)
    return values, (values + SPANS * _VALUES_STRIDE).to(tl.pointer_type(tl.float32))


@triton.jit
def _to_int16(
    x: tl.tensor,
    column_scale: tl.tensor,
    buffer: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    span, token = tl.program_id(0), tl.program_id(1)
    # A step must have one scale, so it belongs to the span in which it begins, and may extend into the next.
    column = span * SPAN + tl.arange(0, 2 * SPAN)
    in_span = column // DIM // STEP * STEP * DIM // SPAN == span
    values = _apply_hartley(x + token * COLUMNS, column_scale, span, COLUMNS, 2 * SPAN, BLOCKS, STAGES)
    values = tl.where(in_span, _apply_hadamard(values * 0.5 ** (STAGES / 2), STAGES), 0)
    # A maximum skips NaN and integers cannot hold it, so make it infinite.
    absmax = tl.max(tl.where(values == values, tl.abs(values), float("inf")))
    absmax = tl.maximum(absmax, _MIN_ABSMAX)
    out, span_scales = split_int16_buffer(buffer, token, SPANS)
    tl.store(
        out + _get_storage_index(column, DIM, STEP),
        tl.floor(values * (32767 / absmax) + 0.5).to(tl.int16),
        in_span,
    )
    tl.store(span_scales + span, absmax / 32767)


@triton.jit(do_not_specialize=["width"])
def _to_float(
    x: tl.tensor,
    column_scale: tl.tensor,
    out: tl.tensor,
    token_scales: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    token, program = tl.program_id(0).to(tl.int64), tl.program_id(1)
    x += token * columns
    maxima = tl.full([SPAN], _MIN_ABSMAX, tl.float32)
    for first in range(0, columns, SPAN):
        maxima = tl.maximum(
            maxima, tl.abs(_load_scaled(x, column_scale, first + tl.arange(0, SPAN), columns))
        )
    # No block sum can then exceed 2**15: the Hartley matrix multiplies the absmax by at most √BLOCKS.
    scale = tl.max(maxima) * (BLOCKS**0.5 * 2.0 ** (STAGES - 15))
    for span in range(program, tl.cdiv(width, SPAN), tl.num_programs(1)):
        column = span * SPAN + tl.arange(0, SPAN)
        values = _apply_hadamard(
            _apply_hartley(x, column_scale, span, columns, SPAN, BLOCKS, STAGES) * (1 / scale), STAGES
        )
        tl.store(out + token * width + _get_storage_index(column, DIM, CHUNK), values, column < width)
    tl.store(token_scales + token, scale * 0.5 ** (STAGES / 2), program == 0)


@triton.jit
def _rotate(
    x: tl.tensor,
    scale_before: tl.tensor,
    scale_after: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    span_count = tl.cdiv(width, SPAN)
    token, span = (tl.program_id(0) // span_count).to(tl.int64), tl.program_id(0) % span_count
    column = span * SPAN + tl.arange(0, SPAN)
    values = _apply_hartley(x + token * columns, scale_before, span, columns, SPAN, BLOCKS, STAGES)
    values = _apply_hadamard(values * 0.5 ** (STAGES / 2), STAGES)
    if scale_after is not None:
        values *= tl.load(scale_after + column, column < width, 0).to(tl.float32)
    tl.store(out + token * width + column, values, column < width)


def _get_blocks_and_stages(layout: Layout) -> tuple[int, int]:
    return layout.hartley_size, layout.hadamard_size.bit_length() - 1


def build_rotation_launcher(token_count: int, columns: int, width: int, layout: Layout) -> Launcher:
    """Return a launcher that takes x [tokens, columns], two column scales and out [tokens, width].

    The scales apply before and after the rotation, and may be None. The rotation is its own inverse.
    """
    grid = (token_count * ceil_div(width, SPAN.value), 1, 1)
    return Launcher(_rotate, grid, columns, width, *_get_blocks_and_stages(layout))


class Int16Transform:
    """Transforms x to int16, in chunks of one step. `split_int16_buffer` reads the result."""

    def __init__(self, token_count: int, layout: Layout) -> None:
        self.span_count = ceil_div(layout.rotated_columns, SPAN.value)
        self._size = token_count * self.span_count * _SPAN_STRIDE.value
        sizes = (layout.dim, layout.columns, self.span_count, *_get_blocks_and_stages(layout))
        self._launch = Launcher(_to_int16, (self.span_count, token_count, 1), *sizes, num_warps=8)

    def __call__(self, x: Tensor, column_scale: Tensor) -> Tensor:
        buffer = x.new_empty(self._size, dtype=torch.int16)
        self._launch(x, column_scale, buffer)
        return buffer


class FloatTransform:
    """Maps x to [tokens, width] (FP16 unless x is FP32) and scales [tokens]. `chunk` divides `width`."""

    def __init__(self, token_count: int, layout: Layout, chunk: int, width: int) -> None:
        self._output_shape = (token_count, width)
        grid = (token_count, min(ceil_div(width, SPAN.value), ceil_div(_TARGET_PROGRAMS, token_count)), 1)
        sizes = (layout.columns, width, layout.dim, chunk, *_get_blocks_and_stages(layout))
        self._launch = Launcher(_to_float, grid, *sizes)

    def __call__(self, x: Tensor, column_scale: Tensor) -> tuple[Tensor, Tensor]:
        out = x.new_empty(
            self._output_shape, dtype=torch.float32 if x.dtype == torch.float32 else torch.float16
        )
        scales = x.new_empty(self._output_shape[0], dtype=torch.float32)
        self._launch(x, column_scale, out, scales)
        return out, scales
