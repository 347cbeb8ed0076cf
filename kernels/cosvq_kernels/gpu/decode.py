"""The kernel for a few tokens: int16 activations times int8 weights or signed or chained codewords."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import STEP_POSITIONS
from ..packed import PackedMatrix
from .instructions import dot4
from .launcher import Launcher
from .lookup import (
    CHAINED_FORMAT,
    HALF_TILE,
    HISTORY_LENGTH,
    INT8_FORMAT,
    LEVEL,
    LOW_WORDS,
    MICROTILE_WORDS,
    SEVEN_BITS,
    TILE,
    as_words,
    decode_level_bytes,
    get_format_constants,
    swap_middle_bytes,
)
from .transform import SPAN, STEP, Int16Transform, split_int16_buffer

_BLOCK_STEPS = tl.constexpr(64)
# Below this many rows, a program takes half as many, to keep the occupancy high.
_MIN_ROWS_FOR_LARGE_BLOCKS = 2048


@triton.jit
def _load_microtiles(
    words: tl.tensor, step: tl.tensor, in_bounds: tl.tensor, WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    words += step * WORDS
    upper, lower = tl.load(words, in_bounds, 0), tl.load(words + HALF_TILE, in_bounds, 0)
    return upper, lower, tl.load(words + LOW_WORDS, in_bounds, 0) if WORDS > LOW_WORDS else upper


@triton.jit
def _decode(
    buffer: tl.tensor,
    indices: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    FORMAT: tl.constexpr,
    DIM: tl.constexpr,
    STRUCTURE: tl.constexpr,
    GROUP_STEPS: tl.constexpr,
    SPANS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program computes PAIRS rows from each half of a tile, with the steps divided among its threads."""
    program, token = tl.program_id(0), tl.program_id(1)
    x, span_scales = split_int16_buffer(buffer, token, SPANS)
    microtile_words: tl.constexpr = LOW_WORDS if FORMAT == INT8_FORMAT else MICROTILE_WORDS
    padded_rows: tl.constexpr = (ROWS + TILE - 1) // TILE * TILE
    tile = (program // (HALF_TILE // PAIRS)).to(tl.int64)
    pair = program % (HALF_TILE // PAIRS) * PAIRS + tl.arange(0, PAIRS)
    row = tile * TILE + pair
    words = as_words(indices) + tile * (STEPS * microtile_words) + pair[None, :]
    x = x.to(tl.pointer_type(tl.int64))
    block = tl.arange(0, _BLOCK_STEPS)[:, None]

    upper = tl.zeros([_BLOCK_STEPS, PAIRS], tl.float32)
    lower = tl.zeros([_BLOCK_STEPS, PAIRS], tl.float32)
    # Triton pipelines only loads that feed a `tl.dot`, so this loop prefetches one block explicitly.
    prefetched = _load_microtiles(words, block, block < STEPS, microtile_words)
    for first in range(0, STEPS, _BLOCK_STEPS):
        upper_low, lower_low, high = prefetched
        next_step = first + _BLOCK_STEPS + block
        prefetched = _load_microtiles(words, next_step, next_step < STEPS, microtile_words)
        in_bounds = first + block < STEPS
        step = tl.minimum(first + block, STEPS - 1)
        upper_words, lower_words = (upper_low, high), (lower_low, high >> 4)
        if FORMAT == CHAINED_FORMAT:
            # Other threads of this program have already loaded these microtiles, so they are not prefetched.
            for delay in tl.static_range(1, HISTORY_LENGTH + 1):
                history = _load_microtiles(words, step - delay, step >= delay, microtile_words)
                upper_words += history[0], history[2]  # type: ignore[assignment]
                lower_words += history[1], history[2] >> 4  # type: ignore[assignment]
        upper_sum, lower_sum, zero_point_sum = tl.zeros_like(high), tl.zeros_like(high), tl.zeros_like(step)
        for j in tl.static_range(DIM):
            activations = tl.load(x + step * DIM + j)
            even, odd = activations.to(tl.int32), (activations >> 32).to(tl.int32)
            if FORMAT == INT8_FORMAT:
                upper_bytes, lower_bytes = swap_middle_bytes(upper_low), swap_middle_bytes(lower_low)
            else:
                upper_bytes = decode_level_bytes(levels, upper_words, j, FORMAT, DIM, STRUCTURE)
                lower_bytes = decode_level_bytes(levels, lower_words, j, FORMAT, DIM, STRUCTURE)
                # These bytes represent `u − 63.5`, and `zero_point_sum` is 127 times the activations' sum.
                zero_point_sum = dot4(even, odd, tl.full([], SEVEN_BITS, tl.int32), zero_point_sum)
            upper_sum = dot4(even, odd, upper_bytes, upper_sum)
            lower_sum = dot4(even, odd, lower_bytes, lower_sum)
        span_scale = tl.where(in_bounds, tl.load(span_scales + step * (STEP * DIM) // SPAN), 0)
        upper_step = (upper_sum - (zero_point_sum >> 1)).to(tl.float32) * span_scale
        lower_step = (lower_sum - (zero_point_sum >> 1)).to(tl.float32) * span_scale
        if GROUP_STEPS:
            group = scales + (step // GROUP_STEPS).to(tl.int64) * padded_rows + row[None, :]
            upper_step *= tl.load(group).to(tl.float32)
            lower_step *= tl.load(group + HALF_TILE).to(tl.float32)
        upper += upper_step
        lower += lower_step

    row = tl.join(row, row + HALF_TILE)
    total = tl.sum(tl.join(upper, lower), 0)
    if FORMAT != INT8_FORMAT:
        total *= LEVEL
    if not GROUP_STEPS:
        total *= tl.load(scales + row).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + row, row < ROWS, 0).to(tl.float32)
    tl.store(y + token * ROWS + row, total, row < ROWS)


class DecodeKernel:
    """Multiplies in two launches, and decodes the weights once per token."""

    name = "decode"

    @staticmethod
    def supports(x: Tensor, matrix: PackedMatrix) -> bool:
        """A step is summed as integers: it must have one scale, and int16 is too coarse for float32."""
        return x.dtype != torch.float32 and matrix.layout.group_positions % STEP_POSITIONS == 0

    def __init__(self, x: Tensor, matrix: PackedMatrix) -> None:
        token_count, layout = x.shape[:-1].numel(), matrix.layout
        pairs = 8 if layout.rows >= _MIN_ROWS_FOR_LARGE_BLOCKS else 4
        self._output_shape = (*x.shape[:-1], layout.rows)
        self._transform = Int16Transform(token_count, layout)
        self._launch = Launcher(
            _decode,
            (layout.padded_rows // (2 * pairs), token_count, 1),
            layout.rows,
            layout.step_count,
            *get_format_constants(matrix),
            layout.group // STEP_POSITIONS if layout.group_count > 1 else 0,
            self._transform.span_count,
            pairs,
        )

    def __call__(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
        y = x.new_empty(self._output_shape)
        buffer = self._transform(x, matrix.column_scale)
        self._launch(buffer, matrix.indices, matrix.codebook, matrix.scales, bias, y)
        return y
