"""The tensor-core kernel, for any token count, fixed-rate format and scale group."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import INT8
from ..layout import ceil_div
from ..packed import PackedMatrix
from .launcher import Launcher
from .lookup import (
    INT8_FORMAT,
    TILE,
    apply_value_unit,
    decode_coordinate,
    decode_int8,
    get_format_constants,
    get_position_order,
    load_words,
)
from .transform import STEP, FloatTransform

# Positions in one `tl.dot`, which covers one coordinate of each.
_CHUNK = tl.constexpr(16)
# A pass of the loop has a `tl.dot` for each coordinate. For int8 weights, it has this many chunks instead.
_INT8_DOTS = 4
_SUM_BLOCK = tl.constexpr(512)
# With fewer programs than this, the columns are split among programs (split-K).
_TARGET_PROGRAMS = 256
_MIN_PASSES_PER_SPLIT = 4


@triton.jit
def _get_decoding_order(ROWS: tl.constexpr) -> tl.tensor:
    """Triton 3.9 distributes a load over warps 8 rows at a time, while tensor cores need 16 per warp.

    In this order every weight is decoded by the thread that multiplies it, and skips shared memory.
    The results are the same in any order.
    """
    index = tl.arange(0, ROWS)
    return index % (ROWS // 2) // 8 * 16 + index // (ROWS // 2) * 8 + index % 8


@triton.jit
def _restore_row_order(decoded: tl.tensor) -> tl.tensor:
    """Invert `_get_decoding_order`."""
    return decoded.reshape(2, decoded.shape[0] // 16, 8, _CHUNK).permute(1, 0, 2, 3).reshape(decoded.shape)


@triton.jit
def _load_max_scale(scales: tl.tensor, group_count: tl.tensor, stride: tl.tensor) -> tl.tensor:
    largest = tl.full(scales.shape, 2.0**-24, tl.float32)
    for _ in range(group_count):
        largest = tl.maximum(largest, tl.abs(tl.load(scales).to(tl.float32)))
        scales += stride
    return largest


@triton.jit(do_not_specialize=["token_count", "tile_count", "step_count", "group_count", "pass_count"])
def _multiply(
    x: tl.tensor,
    token_scales: tl.tensor,
    indices: tl.tensor,
    codebook: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    token_count: tl.tensor,
    rows: tl.tensor,
    tile_count: tl.tensor,
    step_count: tl.tensor,
    group_count: tl.tensor,
    pass_count: tl.tensor,
    FORMAT: tl.constexpr,
    DIM: tl.constexpr,
    STRUCTURE: tl.constexpr,
    DOTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """Write y [splits, tokens, rows]. The passes over the columns are divided among the splits."""
    row_blocks = tl.cdiv(rows, BLOCK_ROWS)
    first_row = tl.program_id(0) % row_blocks * BLOCK_ROWS
    row = first_row + tl.arange(0, BLOCK_ROWS)
    token = (tl.program_id(0) // row_blocks).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    split = tl.program_id(1)
    # Rows and tokens out of range are clamped for loads and masked for stores.
    read_row = tl.minimum(row, rows - 1)
    word_row = tl.minimum(first_row + _get_decoding_order(BLOCK_ROWS), rows - 1)[:, None]
    read_token = tl.minimum(token, token_count - 1)

    x += read_token[None, :] * pass_count * (_CHUNK * DOTS) + tl.arange(0, _CHUNK)[:, None]
    chunk_steps: tl.constexpr = _CHUNK // STEP
    step = tl.arange(0, chunk_steps)
    scales += read_row
    # Group scales enter the weights as fractions of this, which keeps them inside float16's range.
    row_scale = (
        _load_max_scale(scales, group_count, tile_count * TILE) if GROUP else tl.load(scales).to(tl.float32)
    )

    total = tl.zeros([BLOCK_ROWS, BLOCK_TOKENS], tl.float32)
    for pass_index in range(split, pass_count, tl.num_programs(1)):
        # Steps out of range are multiplied by zero activations.
        if FORMAT != INT8_FORMAT:
            words = load_words(indices, word_row, pass_index * chunk_steps + step, step_count, FORMAT)
        if GROUP:
            position = pass_index * _CHUNK + get_position_order(_CHUNK)
            group = tl.minimum(position // GROUP, group_count - 1).to(tl.int64)
            group_scale = tl.load(scales[:, None] + group[None, :] * tile_count * TILE).to(tl.float32)
            fraction = (group_scale * (1 / row_scale)[:, None]).to(x.dtype.element_ty)
        for j in tl.static_range(DOTS):
            if FORMAT == INT8_FORMAT:
                words = load_words(
                    indices, word_row, (pass_index * DOTS + j) * chunk_steps + step, step_count, FORMAT
                )
                decoded = decode_int8(words[0])
            else:
                decoded = decode_coordinate(codebook, words, j, FORMAT, DIM, STRUCTURE)
            weights = _restore_row_order(decoded).to(x.dtype.element_ty)
            if GROUP:
                weights *= fraction
            total = tl.dot(
                weights, tl.load(x + (pass_index * DOTS + j) * _CHUNK), total, input_precision="ieee"
            )

    row_scale = apply_value_unit(row_scale, FORMAT)
    total = total * row_scale[:, None] * tl.load(token_scales + read_token)[None, :]
    if bias is not None:
        total += tl.load(bias + row, row < tl.where(split == 0, rows, 0), 0).to(tl.float32)[:, None]
    y += (split * token_count + token[None, :]) * rows + row[:, None]
    tl.store(y, total, (token < token_count)[None, :] & (row < rows)[:, None])


@triton.jit(do_not_specialize=["size", "split_count"])
def _add_splits(partial_sums: tl.tensor, y: tl.tensor, size: tl.tensor, split_count: tl.tensor) -> None:
    """Sum the splits in a separate launch, because atomic additions would not be deterministic."""
    offset = tl.program_id(0) * _SUM_BLOCK + tl.arange(0, _SUM_BLOCK)
    total = tl.zeros([_SUM_BLOCK], tl.float32)
    for split in range(split_count):
        total += tl.load(partial_sums + split * size + offset, offset < size, 0)
    tl.store(y + offset, total, offset < size)


class BatchKernel:
    """Multiplies in two launches, or three with split-K."""

    def __init__(self, x: Tensor, matrix: PackedMatrix) -> None:
        layout, token_count = matrix.layout, x.shape[:-1].numel()
        if token_count <= 16:
            block_rows, block_tokens = 64, 16
        elif token_count <= 256 or x.dtype == torch.float32:
            block_rows, block_tokens = 64, 64
        else:
            block_rows, block_tokens = 128, 128
        dot_count = _INT8_DOTS if matrix.format is INT8 else layout.dim
        pass_count = ceil_div(layout.padded_columns, _CHUNK.value * dot_count)
        program_count = ceil_div(layout.rows, block_rows) * ceil_div(token_count, block_tokens)
        self._split_count = min(
            ceil_div(pass_count, _MIN_PASSES_PER_SPLIT), ceil_div(_TARGET_PROGRAMS, program_count)
        )
        self.name = f"{'split ' * (self._split_count > 1)}batch {block_rows} x {block_tokens}"

        self._output_shape, size = (*x.shape[:-1], layout.rows), token_count * layout.rows
        self._transform = FloatTransform(
            token_count, layout, _CHUNK.value, pass_count * _CHUNK.value * dot_count
        )
        self._add = Launcher(_add_splits, (ceil_div(size, _SUM_BLOCK.value), 1, 1), size, self._split_count)
        self._multiply = Launcher(
            _multiply,
            (program_count, self._split_count, 1),
            token_count,
            layout.rows,
            layout.tile_count,
            layout.step_count,
            layout.group_count,
            pass_count,
            *get_format_constants(matrix),
            dot_count,
            layout.group if layout.group_count > 1 else 0,
            block_rows,
            block_tokens,
            num_warps=block_rows // 16,
            num_stages=2 if x.dtype == torch.float32 else 3,
        )

    def __call__(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
        y = x.new_empty(self._output_shape)
        partial_sums = (
            x.new_empty((self._split_count, *self._output_shape), dtype=torch.float32)
            if self._split_count > 1
            else y
        )
        rotated, token_scales = self._transform(x, matrix.column_scale)
        self._multiply(
            rotated, token_scales, matrix.indices, matrix.codebook, matrix.scales, bias, partial_sums
        )
        if self._split_count > 1:
            self._add(partial_sums, y)
        return y
