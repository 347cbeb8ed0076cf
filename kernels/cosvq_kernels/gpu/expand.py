"""Decodes weights into memory: selected rows for an embedding, or the whole matrix for a long prompt."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import ceil_div
from ..packed import PackedMatrix
from .launcher import Launcher
from .lookup import (
    INT8_FORMAT,
    apply_value_unit,
    decode_coordinate,
    decode_int8,
    get_format_constants,
    get_position_order,
    load_words,
)
from .transform import STEP, build_rotation_launcher

# The batch kernel decodes the weights again for every 128 tokens.
_MIN_TOKENS = 1024
_MAX_WEIGHTS = 1 << 27


@triton.jit
def _expand(
    selected_rows: tl.tensor,
    indices: tl.tensor,
    codebook: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    FORMAT: tl.constexpr,
    DIM: tl.constexpr,
    STRUCTURE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_STEPS: tl.constexpr,
) -> None:
    """Write scaled, rotated weights to `out`: [selected rows, COLUMNS], or else [COLUMNS, PADDED_ROWS]."""
    item = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row = item if selected_rows is None else tl.load(selected_rows + item)
    is_valid = (row >= 0) & (row < ROWS)
    row = tl.where(is_valid, row, 0)
    first = tl.program_id(1) * BLOCK_STEPS
    words = load_words(indices, row, first + tl.arange(0, BLOCK_STEPS), STEPS, FORMAT)
    position = (first * STEP + get_position_order(BLOCK_STEPS * STEP))[None, :].to(tl.int64)

    if GROUP:
        row += tl.minimum(position, STEPS * STEP - 1) // GROUP * PADDED_ROWS
    scale = tl.where(is_valid, tl.load(scales + row).to(tl.float32), float("nan"))
    scale = apply_value_unit(scale, FORMAT)
    for j in tl.static_range(DIM):
        decoded = (
            decode_int8(words[0])
            if FORMAT == INT8_FORMAT
            else decode_coordinate(codebook, words, j, FORMAT, DIM, STRUCTURE)
        )
        weights, column = decoded.to(tl.float32) * scale, position * DIM + j
        if selected_rows is None:
            tl.store(out + column * PADDED_ROWS + item, weights, (column < COLUMNS) & (item < PADDED_ROWS))
        else:
            tl.store(out + item * COLUMNS + column, weights, column < COLUMNS)


def _build_expand_launcher(
    matrix: PackedMatrix, row_count: int, block_rows: int, block_steps: int
) -> Launcher:
    layout = matrix.layout
    return Launcher(
        _expand,
        (ceil_div(row_count, block_rows), ceil_div(layout.step_count, block_steps), 1),
        layout.rows,
        layout.padded_rows,
        layout.rotated_columns,
        layout.step_count,
        *get_format_constants(matrix),
        layout.group if layout.group_count > 1 else 0,
        block_rows,
        block_steps,
    )


def select_rows(rows: Tensor, matrix: PackedMatrix) -> Tensor:
    """See `cosvq_kernels.select_rows`. Two launches."""
    layout, row_count = matrix.layout, rows.numel()
    rotated = rows.new_empty((row_count, layout.rotated_columns), dtype=torch.float32)
    out = rotated.new_empty((*rows.shape, layout.columns))
    expand = _build_expand_launcher(matrix, row_count, 1, 128)
    unrotate = build_rotation_launcher(row_count, layout.rotated_columns, layout.columns, layout)
    expand(rows, matrix.indices, matrix.codebook, matrix.scales, rotated)
    unrotate(rotated, None, matrix.column_scale, out)
    return out


class PrefillKernel:
    """Decodes one matrix once, into a temporary that cuBLAS multiplies. Three launches."""

    name = "prefill"

    @staticmethod
    def supports(x: Tensor, matrix: PackedMatrix) -> bool:
        """Only BF16 has the range to hold rotated inputs and weights without extra scales."""
        layout = matrix.layout
        fits = layout.padded_rows * layout.rotated_columns <= _MAX_WEIGHTS
        return fits and x.dtype == torch.bfloat16 and x.shape[:-1].numel() >= _MIN_TOKENS

    def __init__(self, x: Tensor, matrix: PackedMatrix) -> None:
        layout, self._token_count = matrix.layout, x.shape[:-1].numel()
        self._rotate = build_rotation_launcher(
            self._token_count, layout.columns, layout.rotated_columns, layout
        )
        self._expand = _build_expand_launcher(matrix, layout.padded_rows, 128, 4)

    def __call__(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
        layout = matrix.layout
        rotated = x.new_empty((self._token_count, layout.rotated_columns))
        weights = x.new_empty((layout.rotated_columns, layout.padded_rows))
        self._rotate(x, matrix.column_scale, None, rotated)
        self._expand(None, matrix.indices, matrix.codebook, matrix.scales, weights)
        with torch.autocast(x.device.type, enabled=False):
            bias = None if bias is None else bias.detach().to(x.dtype)
            y = torch.nn.functional.linear(rotated, weights[:, : layout.rows].T, bias)
        return y.view(*x.shape[:-1], layout.rows)
