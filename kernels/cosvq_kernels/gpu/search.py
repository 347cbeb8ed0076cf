"""The `shortlist` kernel. A row's scores stay in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import ceil_div

_SCORES_PER_PROGRAM = 8192
_WORST_SCORE = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit(do_not_specialize=["row_count", "probe_count", "top_k"])
def _shortlist(
    h: tl.tensor,
    a: tl.tensor,
    coordinates: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    probe_count: tl.tensor,
    top_k: tl.tensor,
    DIM: tl.constexpr,
    COUNT: tl.constexpr,
    MIRRORED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row_blocks = tl.cdiv(row_count, BLOCK_ROWS)
    position = (tl.program_id(0) // row_blocks).to(tl.int64)
    row = tl.program_id(0) % row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    item = position * row_count + tl.minimum(row, row_count - 1)
    k = tl.arange(0, COUNT)[None, :]

    b = tl.zeros([BLOCK_ROWS, COUNT], tl.float32)
    for j in tl.static_range(DIM):
        b += tl.load(h + item * DIM + j) * tl.load(coordinates + j * COUNT + k)
    gain = 2 * (tl.abs(b) if MIRRORED else b)
    curvature = tl.load(a + position * COUNT + k)

    for probe in range(probe_count):
        scores = curvature * tl.load(scales + item * probe_count + probe) - gain
        # Infinity marks the codewords already listed, so that even NaN scores give distinct indices.
        scores = tl.where(scores < _WORST_SCORE, scores, _WORST_SCORE)
        for rank in range(top_k):
            best = tl.argmin(scores, 1, keep_dims=True)
            scores = tl.where(k == best, float("inf"), scores)
            if MIRRORED:
                product = tl.zeros([BLOCK_ROWS, 1], tl.float32)
                for j in tl.static_range(DIM):
                    product += tl.load(h + item * DIM + j) * tl.load(coordinates + j * COUNT + best)
                best += tl.where(product < 0, COUNT, 0)
            tl.store(out + (item * probe_count + probe) * top_k + rank, best, row < row_count)


def shortlist(h: Tensor, a: Tensor, codewords: Tensor, scales: Tensor, top_k: int, mirrored: bool) -> Tensor:
    """See `cosvq_kernels.shortlist`."""
    position_count, row_count, probe_count = scales.shape
    codeword_count, dim = codewords.shape
    block_rows = _SCORES_PER_PROGRAM // codeword_count
    out = h.new_empty((position_count, row_count, probe_count, top_k), dtype=torch.int64)
    _shortlist[(position_count * ceil_div(row_count, block_rows),)](
        h.contiguous(),
        a.contiguous(),
        codewords.T.contiguous(),
        scales.contiguous(),
        out,
        row_count,
        probe_count,
        top_k,
        DIM=dim,
        COUNT=codeword_count,
        MIRRORED=mirrored,
        BLOCK_ROWS=block_rows,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return out
