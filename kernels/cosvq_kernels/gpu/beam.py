"""Beam search over a window of positions, in one launch. `beam_search.py` has the reference.

A program solves one row. At every position it runs a lazy k-way merge of the hypotheses' ranked codewords:
it holds one candidate per hypothesis, selects the lowest, and scores that hypothesis again for its next one.
The first candidate is only the hypothesis's cost, a lower bound, so a costly hypothesis is never scored.

A candidate is an int64 that sorts by total cost: the cost's bits, the hypothesis, `_SCORED`, the codeword.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..codebook import MIRROR
from ..layout import CODEWORDS, INDEX_BITS

_CODEWORDS, _MIRROR = tl.constexpr(CODEWORDS), tl.constexpr(MIRROR)
_SCORED = tl.constexpr(1 << INDEX_BITS)
_PARENT_SHIFT = tl.constexpr(INDEX_BITS + 1)
_NO_CANDIDATE = tl.constexpr(torch.iinfo(torch.int64).max)
_WARP = 32
_CODEWORDS_PER_WARP = 512


@triton.jit
def _get_cost_bits(cost: tl.tensor) -> tl.tensor:
    """Return int32 bits that sort like the non-negative `cost`. A NaN of either sign sorts last."""
    return cost.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _multiply_by_factor(
    coordinates: tl.tensor, factor: tl.tensor, n: tl.tensor, DIM: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """Return every coordinate of `cᵀF` for every codeword, with F lower triangular."""
    products: tl.tuple = ()
    for j in tl.static_range(DIM):
        total = tl.zeros([COUNT], tl.float32)
        for i in tl.static_range(j, DIM):
            total += tl.load(coordinates + i * _CODEWORDS + tl.arange(0, COUNT)) * tl.load(factor + i * n + j)
        products += (total,)
    return products


@triton.jit
def _find_next_candidate(
    last: tl.tensor,
    parent: tl.tensor,
    cost: tl.tensor,
    residual: tl.tensor,
    s: tl.tensor,
    products: tl.tuple,
    energies: tl.tensor,
) -> tl.tensor:
    """Return the hypothesis's lowest `cost + ‖r − s cᵀF‖²` after `last`."""
    b, base = tl.zeros_like(energies), cost
    for j in tl.static_range(len(products)):
        r = tl.load(residual + j)
        b += r * products[j]
        base += r * r
    k = tl.arange(0, energies.shape[0])
    if energies.shape[0] < _CODEWORDS:
        k, b = tl.where(b < 0, k ^ _MIRROR, k), tl.abs(b)
    bits = tl.maximum((base + (energies - 2 * s * b)).to(tl.int32, bitcast=True), _get_cost_bits(cost))
    candidates = bits.to(tl.int64) << 32 | (parent << _PARENT_SHIFT | _SCORED | k)
    return tl.min(tl.where(candidates > last, candidates, _NO_CANDIDATE))


@triton.jit(do_not_specialize=["width", "position_count"])
def _extend_beams(
    states: tl.tensor,
    next_states: tl.tensor,
    costs: tl.tensor,
    next_costs: tl.tensor,
    L: tl.tensor,
    scales: tl.tensor,
    coordinates: tl.tensor,
    width: tl.tensor,
    position_count: tl.tensor,
    DIM: tl.constexpr,
    COUNT: tl.constexpr,
    BEAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A state is a residual, but a decided position's first two columns hold its index and parent."""
    row, n = tl.program_id(0).to(tl.int64), position_count * DIM
    states, next_states = states + row * width * n, next_states + row * width * n
    costs, next_costs = costs + row * width, next_costs + row * width
    beam, column = tl.arange(0, BEAMS), tl.arange(0, COLUMNS)

    for decided_count in range(position_count):
        position = position_count - 1 - decided_count
        first_column, s = position * DIM, tl.load(scales + row * position_count + position)
        products = _multiply_by_factor(coordinates, L + first_column * n + first_column, n, DIM, COUNT)
        energies = tl.zeros([COUNT], tl.float32)
        for j in tl.static_range(DIM):
            energies += products[j] * products[j]
        energies *= s * s

        bounds = _get_cost_bits(tl.load(costs + beam, beam < width, 0)).to(tl.int64) << 32
        candidates = tl.where(beam < width, bounds | beam << _PARENT_SHIFT, _NO_CANDIDATE)
        selected_count = 0
        while selected_count < width:
            best = tl.min(candidates)
            parent, k = best.to(tl.int32) >> _PARENT_SHIFT, best.to(tl.int32) & (_CODEWORDS - 1)
            if best & _SCORED != 0:
                state = tl.load(states + parent * n + column, column < n, 0)
                for j in tl.static_range(DIM):
                    value = s * tl.load(coordinates + j * _CODEWORDS + k)
                    change = value * tl.load(L + (first_column + j) * n + column, column < first_column, 0)
                    state = tl.where(column < first_column, state - change, state)
                state = tl.where(column == first_column, k.to(tl.float32), state)
                state = tl.where(column == first_column + 1, parent.to(tl.float32), state)
                tl.store(next_states + selected_count * n + column, state, column < n)
                tl.store(next_costs + selected_count, (best >> 32).to(tl.int32).to(tl.float32, bitcast=True))
                selected_count += 1
            cost, residual = tl.load(costs + parent), states + parent * n + first_column
            candidate = _find_next_candidate(best, parent, cost, residual, s, products, energies)
            candidates = tl.where(beam == parent, candidate, candidates)

        tl.debug_barrier()  # the next iteration loads what other threads have stored
        states, next_states = next_states, states
        costs, next_costs = next_costs, costs


def extend_beams(
    residuals: Tensor, costs: Tensor, L: Tensor, scales: Tensor, codewords: Tensor, mirrored: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `beam_search.extend_beams`. With `mirrored`, codeword `k ^ MIRROR` is the negative of k."""
    (row_count, width), position_count, dim = costs.shape, scales.shape[1], codewords.shape[1]
    codeword_count = CODEWORDS // 2 if mirrored else CODEWORDS
    states, totals = (
        (tensor.new_empty(tensor.shape).copy_(tensor), tensor.new_empty(tensor.shape))
        for tensor in (residuals, costs)
    )
    with torch.cuda.device(costs.get_device()):
        _extend_beams[(row_count,)](
            *states,
            *totals,
            L.contiguous(),
            scales.contiguous(),
            codewords.T.contiguous(),
            width,
            position_count,
            DIM=dim,
            COUNT=codeword_count,
            BEAMS=triton.next_power_of_2(max(width, _WARP)),
            COLUMNS=triton.next_power_of_2(max(position_count * dim, 4 * _WARP)),
            num_warps=codeword_count // _CODEWORDS_PER_WARP,
            enable_fp_fusion=True,
        )
    decisions = states[position_count % 2].view(row_count, width, position_count, dim)[..., :2].long()
    return decisions[..., 0], decisions[..., -1, 1], totals[position_count % 2]
