"""The structure of a signed codebook, which is stored as int8 levels [3, d, 16].

An index is read as three nibbles a, b and c, so that a 16-entry byte shuffle decodes it on any SIMD unit:

    codeword[j] = sign_j(c) · (levels[0, j, a] + levels[1, j, b] + levels[2, j, c] + ½) / 16
"""

from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import CODEWORDS

A, B, C = NIBBLES = (0, 1, 2)
LEVELS_PER_UNIT = 16
# Limits in levels, on one coordinate and on a codeword's L1 norm. With them, the dot product of two
# positions with int8 activations fits 16 bits.
MAX_MAGNITUDE = 63.5
MAX_MAGNITUDE_SUM = 129.0
# Codeword `k ^ MIRROR` is the negative of codeword k, because every sign mask has an odd popcount.
MIRROR = 0xF00


class Coordinate(NamedTuple):
    sign_mask: int  # the coordinate is negated when `c & sign_mask` has odd parity
    nibbles: tuple[int, ...]  # the nibbles that select its levels; its levels for the others are zero

    def is_negated(self, c: int) -> bool:
        return (c & self.sign_mask).bit_count() % 2 == 1


def _build_coordinates(sign_masks: tuple[int, ...], *nibbles: tuple[int, ...]) -> tuple[Coordinate, ...]:
    return tuple(map(Coordinate, sign_masks, nibbles))


SIGNED_STRUCTURE = {
    8: _build_coordinates((1, 2, 4, 7, 8, 11, 13, 14), (A,), (A,), (A,), (A,), (B,), (B,), (B,), (B,)),
    6: _build_coordinates((1, 4, 8, 2, 7, 11), (A,), (A,), (A,), (B,), (B,), (B,)),
    5: _build_coordinates((1, 4, 7, 2, 8), (A,), (A,), (A, B), (B,), (B,)),
    4: _build_coordinates((2, 4, 8, 14), (A, C), (A, C), (B, C), (B, C)),
    3: _build_coordinates((2, 4, 8), (A, C), (B, C), (A, B, C)),
}


@cache
@torch.inference_mode(False)
def get_sign_table(dim: int, device: torch.device) -> Tensor:
    """Return ±1 [dim, 16]: the sign of every coordinate for every value of nibble c."""
    table = [[1 - 2 * coordinate.is_negated(c) for c in range(16)] for coordinate in SIGNED_STRUCTURE[dim]]
    return torch.tensor(table, device=device)


def expand_levels(levels: Tensor) -> Tensor:
    """Return the float32 codewords [4096, d] for `levels` [3, d, 16] of any dtype."""
    a, b, c = levels.float().transpose(1, 2)
    magnitudes = c[:, None, None] + b[:, None] + a + 0.5
    signs = get_sign_table(levels.shape[1], levels.device).T
    return (magnitudes * signs[:, None, None]).reshape(CODEWORDS, -1).contiguous() / LEVELS_PER_UNIT


def parse_levels(data: bytes) -> Tensor:
    """Return the int8 levels [3, d, 16] that `data` holds."""
    return torch.frombuffer(bytearray(data), dtype=torch.int8).view(len(NIBBLES), -1, 16)


def are_levels_valid(levels: Tensor) -> bool:
    """Return whether `levels` [3, d, 16] follow `SIGNED_STRUCTURE` and both magnitude limits."""
    return _are_level_bytes_valid(levels.to("cpu", torch.int8).numpy().tobytes())


@lru_cache(maxsize=16)  # layers of one bit width usually have the same levels
def _are_level_bytes_valid(data: bytes) -> bool:
    levels = parse_levels(data)
    structure = SIGNED_STRUCTURE[levels.shape[1]]
    unused = [[nibble not in coordinate.nibbles for coordinate in structure] for nibble in NIBBLES]
    magnitudes = expand_levels(levels).abs() * LEVELS_PER_UNIT
    return bool(
        not levels[levels.new_tensor(unused).bool()].any()
        and magnitudes.max() <= MAX_MAGNITUDE
        and magnitudes.sum(1).max() <= MAX_MAGNITUDE_SUM
    )
