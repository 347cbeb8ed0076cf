"""The structure of a chained codebook: a trellis code with a finite history, stored as int8 levels [d, 16].

A *chain* is one of the four positions of a row's steps, followed through all steps. An index has the nibbles
a, b and c. The preceding index of its chain has a1, b1 and c1, and the one before that a2, b2 and c2; both
are 0 before the first step. XORs of these nibbles give every coordinate a 5-bit *selector*:

    codeword[j] = (−1) ** (selector_j >> 4) · (levels[j, selector_j & 15] + ½) / 16

The taps were found by hill climbing on the Gaussian distortion. Three properties must hold for the solver:
selectors are linear over GF(2), a coordinate adds at most four index bits to those that later coordinates
read, and some bits of an index are not read by the following indices.
"""

from collections.abc import Sequence
from functools import cache, reduce
from operator import xor
from typing import NamedTuple

import torch
from torch import Tensor

from .codebook import LEVELS_PER_UNIT, MAX_MAGNITUDE, MAX_MAGNITUDE_SUM, NIBBLES, A, B, C
from .layout import CODEWORDS, STEP_POSITIONS

HISTORY_LENGTH = 2  # in indices
A1, B1, C1, A2, B2, C2 = range(len(NIBBLES), len(NIBBLES) * (HISTORY_LENGTH + 1))
SELECTOR_BITS = 5
SELECTOR_COUNT = 1 << SELECTOR_BITS


class ChainedCoordinate(NamedTuple):
    nibble: int
    taps: tuple[int, ...] = ()  # the nibbles whose XOR is the coordinate's hash
    sign_mask: int = 0


# With `sign_mask` 0, the selector is `nibble ^ (hash & HASH_MASK)`. Otherwise it is `nibble`, and the
# coordinate is negated when `hash & sign_mask` has odd parity.
HASH_MASK = 7
CHAINED_STRUCTURE = {
    8: (
        ChainedCoordinate(A, (C, B1, C2)),
        ChainedCoordinate(A, (B, A1, A2)),
        ChainedCoordinate(A),
        ChainedCoordinate(B, (C, B1, C1)),
        ChainedCoordinate(B, (C, A1, B2)),
        ChainedCoordinate(B),
        ChainedCoordinate(C, (A1, B1, B2)),
        ChainedCoordinate(C),
    ),
    6: (
        ChainedCoordinate(A, (B, A1, C1, C2)),
        ChainedCoordinate(A),
        ChainedCoordinate(B, (C, C1, A2)),
        ChainedCoordinate(B),
        ChainedCoordinate(C, (A1, B1, B2, C2)),
        ChainedCoordinate(C),
    ),
    5: (
        ChainedCoordinate(A, (B, C, A1, B2)),
        ChainedCoordinate(A),
        ChainedCoordinate(B, (C, B1, A2, C2)),
        ChainedCoordinate(B),
        ChainedCoordinate(C),
    ),
    3: (
        ChainedCoordinate(A, (C, A1, C1, A2, B2), sign_mask=5),
        ChainedCoordinate(B, (C, A1, A2, B2, C2), sign_mask=7),
        ChainedCoordinate(C, (A1, B1, C1, B2, C2), sign_mask=4),
    ),
}
# Four coordinates do not divide three nibbles. Each takes two bits of a or b, one bit of c, and one bit of a
# parity nibble, whose bit i is the parity of `(c, c1, c2) & PARITY_MASKS[i]`.
PARITY_DIM = 4
PARITY_MASKS = ((4, 13, 12), (14, 2, 15), (0, 3, 5), (8, 9, 10))


def _compute_parity(nibbles: Tensor) -> Tensor:
    return (nibbles ^ nibbles >> 1 ^ nibbles >> 2 ^ nibbles >> 3) & 1


def _evaluate_structure(dim: int, nibbles: Sequence[Tensor]) -> list[Tensor]:
    """Return every coordinate's selector for the nine `nibbles`, in the order A to C2."""
    if dim == PARITY_DIM:
        a, b, c = nibbles[A], nibbles[B], nibbles[C]
        parities = sum(
            _compute_parity(c & mask ^ nibbles[C1] & mask1 ^ nibbles[C2] & mask2) << bit
            for bit, (mask, mask1, mask2) in enumerate(PARITY_MASKS)
        )
        even, odd = c & 5 | parities & 10, c & 10 | parities & 5
        return [a & 12 | even & 3, b & 12 | odd & 3, a & 3 | even & 12, b & 3 | odd & 12]
    selectors = []
    for nibble, taps, sign_mask in CHAINED_STRUCTURE[dim]:
        hashed = reduce(xor, (nibbles[tap] for tap in taps), torch.zeros_like(nibbles[nibble]))
        change = _compute_parity(hashed & sign_mask) << 4 if sign_mask else hashed & HASH_MASK
        selectors.append(nibbles[nibble] ^ change)
    return selectors


@cache
@torch.inference_mode(False)
def build_selector_tables(dim: int, device: torch.device) -> Tensor:
    """Return uint8 [3, 4096, dim]: the XOR term of an index in the selectors 0, 1 and 2 steps later."""
    delays = torch.eye(HISTORY_LENGTH + 1, dtype=torch.int64, device=device)
    indices = delays[..., None] * torch.arange(CODEWORDS, device=device)
    nibbles = [index >> 4 * nibble & 15 for index in indices for nibble in NIBBLES]
    return torch.stack(_evaluate_structure(dim, nibbles), -1).to(torch.uint8)


def compute_selectors(dim: int, indices: Sequence[Tensor]) -> Tensor:
    """Return uint8 selectors [..., dim] for the current `indices[0]` [...] and its two predecessors."""
    tables = build_selector_tables(dim, indices[0].device)
    return reduce(xor, map(torch.nn.functional.embedding, indices, tables))


def expand_chained_levels(levels: Tensor) -> Tensor:
    """Return every selector's float32 value [d, 32] for `levels` [d, 16] of any dtype."""
    values = (levels.float() + 0.5) / LEVELS_PER_UNIT
    return torch.cat([values, -values], 1)


def look_up_values(values: Tensor, selectors: Tensor) -> Tensor:
    """Return `values[j, selectors[..., j]]`, for `values` [d, 32] and `selectors` [..., d]."""
    offsets = torch.arange(0, values.numel(), SELECTOR_COUNT, dtype=torch.int32, device=values.device)
    return values.flatten().index_select(0, (selectors + offsets).flatten()).view(selectors.shape)


def decode_chains(levels: Tensor, indices: Tensor) -> Tensor:
    """Return the float32 codewords [rows, positions, d] of whole rows of `indices` [rows, positions]."""
    shifts = range(0, (HISTORY_LENGTH + 1) * STEP_POSITIONS, STEP_POSITIONS)
    delayed = [torch.nn.functional.pad(indices, (shift, 0))[:, : indices.shape[1]] for shift in shifts]
    return look_up_values(expand_chained_levels(levels), compute_selectors(len(levels), delayed))


def are_chained_levels_valid(levels: Tensor) -> bool:
    """Return whether every combination of `levels` [d, 16] is within both magnitude limits."""
    magnitudes = (levels.float() + 0.5).abs().amax(1)
    return bool(magnitudes.max() <= MAX_MAGNITUDE and magnitudes.sum() <= MAX_MAGNITUDE_SUM)
