"""The joint update's lower-envelope minimization, in one launch. `../envelope.py` has the reference.

The kernel does not sort. As the scale grows, the position with the next breakpoint advances to its next line.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import ceil_div

_LINES_PER_PROGRAM = 512


@triton.jit(do_not_specialize=["problem_count"])
def _minimize(
    a: tl.tensor,
    b: tl.tensor,
    A0: tl.tensor,
    B0: tl.tensor,
    choices: tl.tensor,
    scales: tl.tensor,
    problem_count: tl.tensor,
    POSITIONS: tl.constexpr,
    POOL: tl.constexpr,
    MIN_SCALE: tl.constexpr,
    MAX_SCALE: tl.constexpr,
    BLOCK_PROBLEMS: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_POOL: tl.constexpr,
) -> None:
    problem = tl.program_id(0).to(tl.int64) * BLOCK_PROBLEMS + tl.arange(0, BLOCK_PROBLEMS)[:, None, None]
    position, k = tl.arange(0, BLOCK_POSITIONS)[None, :, None], tl.arange(0, BLOCK_POOL)[None, None, :]
    is_valid, item = problem < problem_count, problem * POSITIONS + position
    # Padding is positions of zeros, and copies of each pool's last line.
    in_bounds, offset = is_valid & (position < POSITIONS), item * POOL + tl.minimum(k, POOL - 1)
    a, b = tl.load(a + offset, in_bounds, 0), tl.load(b + offset, in_bounds, 0)
    A0, B0 = tl.load(A0 + problem, is_valid, 1), tl.load(B0 + problem, is_valid, 0)

    line = tl.argmax(b, 2, keep_dims=True)
    choice, scale, lowest = line, tl.zeros_like(A0), tl.zeros_like(A0) + float("inf")
    for _ in range(POSITIONS * (POOL - 1) + 1):
        a_line = tl.sum(tl.where(k == line, a, 0), 2, keep_dims=True)
        b_line = tl.sum(tl.where(k == line, b, 0), 2, keep_dims=True)
        A, B = A0 + tl.sum(a_line, 1, keep_dims=True), B0 + tl.sum(b_line, 1, keep_dims=True)
        vertex = tl.where(A > 0, B / A, tl.where(B > 0, MAX_SCALE, MIN_SCALE)).to(tl.float32)
        s = tl.minimum(tl.maximum(vertex, MIN_SCALE), MAX_SCALE).to(tl.float16).to(tl.float32).to(A.dtype)
        value = s * (A * s - 2 * B)
        is_unchanged = value >= lowest
        choice = tl.where(is_unchanged, choice, line)
        scale = tl.where(is_unchanged, scale, s)
        lowest = tl.minimum(value, lowest)

        crossings = tl.where(a_line > a, (b_line - b) / (a_line - a), float("inf"))
        crossing, next_line = tl.min(crossings, 2, return_indices=True, keep_dims=True)
        advances = (position == tl.argmin(crossing, 1, keep_dims=True)) & (crossing < float("inf"))
        line = tl.where(advances, next_line, line)

    tl.store(choices + item, tl.minimum(choice, POOL - 1), in_bounds)
    tl.store(scales + problem, scale, is_valid)


def minimize(
    a: Tensor, b: Tensor, A0: Tensor, B0: Tensor, min_scale: float, max_scale: float
) -> tuple[Tensor, Tensor]:
    """See `minimize_surrogate`. The allowed scales are the FP16 values from `min_scale` to `max_scale`."""
    *batch_shape, position_count, pool_size = a.shape
    block_positions, block_pool = triton.next_power_of_2(position_count), triton.next_power_of_2(pool_size)
    block_problems = max(1, _LINES_PER_PROGRAM // (block_positions * block_pool))
    choices, scales = a.new_empty(a.shape[:-1], dtype=torch.int64), a.new_empty(batch_shape)
    with torch.cuda.device(a.get_device()):
        _minimize[(ceil_div(scales.numel(), block_problems),)](
            a.contiguous(),
            b.contiguous(),
            A0.expand(batch_shape).contiguous(),
            B0.expand(batch_shape).contiguous(),
            choices,
            scales,
            scales.numel(),
            POSITIONS=position_count,
            POOL=pool_size,
            MIN_SCALE=min_scale,
            MAX_SCALE=max_scale,
            BLOCK_PROBLEMS=block_problems,
            BLOCK_POSITIONS=block_positions,
            BLOCK_POOL=block_pool,
            enable_fp_fusion=True,
        )
    return choices, scales
