"""Decodes microtiles into weights, in registers.

One int32 of a microtile holds a row's four positions of a step. Signed and chained codebooks are decoded four
positions at a time by byte permutes, which yield them in the order 0, 2, 1, 3. The input transform stores the
activations in that order too.

A step is decoded from `words`, the tuple `(low, high)`. `low` has the indices' low bytes, and the low nibbles
of `high` have the rest. The chained format appends the same pair for step − 1 and step − 2, or zeros.
"""

from functools import cache
from itertools import product

import triton
import triton.language as tl

from .. import chained_codebook
from ..codebook import LEVELS_PER_UNIT, SIGNED_STRUCTURE
from ..formats import CHAINED, FREE, INT8, SIGNED, WeightFormat
from ..layout import LOW_BYTES, MICROTILE_BYTES, TILE_ROWS
from ..packed import PackedMatrix
from .instructions import permute_bytes

# Values of the kernels' FORMAT parameter.
INT8_FORMAT = tl.constexpr(INT8.name)
CHAINED_FORMAT, FREE_FORMAT = tl.constexpr(CHAINED.name), tl.constexpr(FREE.name)
HISTORY_LENGTH = tl.constexpr(chained_codebook.HISTORY_LENGTH)
_HASH_MASK = tl.constexpr(chained_codebook.HASH_MASK * 0x01010101)
_PARITY_DIM = tl.constexpr(chained_codebook.PARITY_DIM)
TILE = tl.constexpr(TILE_ROWS)
MICROTILE_WORDS = tl.constexpr(MICROTILE_BYTES // 4)
LOW_WORDS = tl.constexpr(LOW_BYTES // 4)
# Rows this far apart share the word that holds their high nibbles.
HALF_TILE = tl.constexpr(TILE_ROWS // 2)
LEVEL = tl.constexpr(1 / LEVELS_PER_UNIT)
SEVEN_BITS = tl.constexpr(0x7F7F7F7F)
_LEVEL_OFFSET = tl.constexpr(0x40404040)  # XOR adds 64, modulo 128, to four levels


def get_format_constants(matrix: PackedMatrix) -> tuple[str, int, int]:
    """Return the kernels' compile-time parameters FORMAT, DIM and STRUCTURE."""
    return matrix.format.name, matrix.layout.dim, _encode_structure(matrix.format, matrix.layout.dim)


@cache
def _encode_structure(weight_format: WeightFormat, dim: int) -> int:
    """Pack a codebook's structure into one integer, which becomes part of Triton's cache key.

    Signed: 7 bits per coordinate, for its sign mask and the set of nibbles that it reads.
    Chained: 16 bits per coordinate, for its sign mask, its nibble (2 bits) and the set of its taps.
    Chained at `PARITY_DIM`: three 16-byte tables, with the parity nibble's terms in c, c1 and c2.
    """
    if weight_format is SIGNED:
        return sum(
            (sign_mask | sum(16 << nibble for nibble in nibbles)) << 7 * j
            for j, (sign_mask, nibbles) in enumerate(SIGNED_STRUCTURE[dim])
        )
    if weight_format is not CHAINED:
        return 0
    if dim == chained_codebook.PARITY_DIM:
        return sum(
            (c & mask).bit_count() % 2 << 128 * delay + 8 * c + bit
            for (bit, masks), c in product(enumerate(chained_codebook.PARITY_MASKS), range(16))
            for delay, mask in enumerate(masks)
        )
    return sum(
        (sign_mask | nibble << 4 | sum(64 << tap for tap in taps)) << 16 * j
        for j, (nibble, taps, sign_mask) in enumerate(chained_codebook.CHAINED_STRUCTURE[dim])
    )


@triton.jit
def as_words(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.int32))


@triton.jit
def load_words(
    indices: tl.tensor, row: tl.tensor, step: tl.tensor, step_count: tl.tensor, FORMAT: tl.constexpr
) -> tl.tuple:
    """Return `words` [rows, count] for `row` [rows, 1] and `step` [count], which is clamped."""
    microtile_words: tl.constexpr = LOW_WORDS if FORMAT == INT8_FORMAT else MICROTILE_WORDS
    tile_row = (row % TILE).to(tl.int32)
    tile_words = as_words(indices) + (row // TILE).to(tl.int64) * step_count * microtile_words
    step = tl.minimum(step, step_count - 1)[None, :]
    microtile = tile_words + step * microtile_words
    low = tl.load(microtile + tile_row)
    high = low
    if FORMAT != INT8_FORMAT:
        high = tl.load(microtile + LOW_WORDS + tile_row % HALF_TILE) >> (tile_row // HALF_TILE * 4)
    words = low, high
    if FORMAT == CHAINED_FORMAT:
        for delay in tl.static_range(1, HISTORY_LENGTH + 1):
            microtile -= microtile_words
            low = tl.load(microtile + tile_row, step >= delay, 0)
            high = tl.load(microtile + LOW_WORDS + tile_row % HALF_TILE, step >= delay, 0)
            words += low, high >> (tile_row // HALF_TILE * 4)  # type: ignore[assignment]
    return words


@triton.jit
def swap_middle_bytes(words: tl.tensor) -> tl.tensor:
    """Convert four positions from the stored order to that of the activations, or back."""
    return permute_bytes(words, words, tl.full([], 0x3120, tl.int32))


@triton.jit
def _build_selector(word: tl.tensor) -> tl.tensor:
    """Pack the low nibbles of bytes 0, 2, 1 and 3 into 16 bits."""
    return (word & 0x0F0F) | (word >> 12 & ~0x0F0F)


@triton.jit
def _select_entries(
    w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, selector: tl.tensor
) -> tl.tensor:
    """Return four of the 7-bit entries in `w0` to `w3`. The unselected half yields a sign bit, 0."""
    return permute_bytes(w0, w1, selector) | permute_bytes(w2, w3, selector ^ 0x8888)


@triton.jit
def _look_up(table: tl.tensor, selector: tl.tensor, FLIP: tl.constexpr) -> tl.tensor:
    """Return four entries, modulo 128 and XORed with FLIP, of the 16 bytes at `table`."""
    w0 = tl.load(table) & SEVEN_BITS ^ FLIP
    w1 = tl.load(table + 1) & SEVEN_BITS ^ FLIP
    w2 = tl.load(table + 2) & SEVEN_BITS ^ FLIP
    w3 = tl.load(table + 3) & SEVEN_BITS ^ FLIP
    return _select_entries(w0, w1, w2, w3, selector)


@triton.jit
def _get_sign_mask(c: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Return 127 in every byte whose nibble of `c & MASK` has odd parity, and 0 in the others."""
    first = tl.full([], (MASK & 1) * 0x7F007F00 ^ (MASK >> 1 & 1) * 0x7F7F0000, tl.int32)
    ones = tl.full([], SEVEN_BITS, tl.int32)
    result = tl.zeros_like(c)
    if MASK & 7:
        result ^= permute_bytes(first, first ^ ones * (MASK >> 2 & 1), c & 0x7777)
    if MASK & 8:
        result ^= permute_bytes(ones, ones, c ^ 0x8888)
    return result


@triton.jit
def _decode_signed_bytes(
    tables: tl.tensor, words: tl.tuple, J: tl.constexpr, DIM: tl.constexpr, STRUCTURE: tl.constexpr
) -> tl.tensor:
    """The format keeps every sum of levels within 7 bits, so sums modulo 128 are exact."""
    low, high = words
    selectors = _build_selector(low), _build_selector(low >> 4), _build_selector(high)
    structure: tl.constexpr = (STRUCTURE >> (7 * J)) & 127
    total = 0
    for nibble in tl.static_range(3):
        if structure & (16 << nibble):
            table = tables + nibble * DIM * 4
            if structure & ((16 << nibble) - 16):
                total = (total + _look_up(table, selectors[nibble], 0)) & SEVEN_BITS
            else:
                # The coordinate's first table also adds 64.
                total = _look_up(table, selectors[nibble], _LEVEL_OFFSET)
    return total ^ _get_sign_mask(selectors[2], structure & 15)


@triton.jit
def _get_nibbles(words: tl.tuple, NIBBLE: tl.constexpr) -> tl.tensor:
    """Return a word whose bytes have NIBBLE, from `A` to `C2` of `chained_codebook`, in their low bits."""
    word = words[NIBBLE // 3 * 2 + NIBBLE % 3 // 2]
    return word >> 4 if NIBBLE % 3 == 1 else word


@triton.jit
def _get_table_word(TABLES: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    return tl.full([], (TABLES >> (32 * INDEX)) & 0xFFFFFFFF, tl.int32)


@triton.jit
def _build_parity_selector(words: tl.tuple, J: tl.constexpr, TABLES: tl.constexpr) -> tl.tensor:
    """Return the selector of coordinate J at `PARITY_DIM`: bits of a or b, of c and of the parity nibble."""
    parities = 0
    for delay in tl.static_range(HISTORY_LENGTH + 1):
        parities ^= _select_entries(
            _get_table_word(TABLES, 4 * delay),
            _get_table_word(TABLES, 4 * delay + 1),
            _get_table_word(TABLES, 4 * delay + 2),
            _get_table_word(TABLES, 4 * delay + 3),
            _build_selector(words[2 * delay + 1]),
        )
    # The lookup has already swapped positions 1 and 2, and `_build_selector` swaps them again.
    parities = _build_selector(swap_middle_bytes(parities))
    c_bits: tl.constexpr = 0xAAAA if J % 2 else 0x5555
    index_bits: tl.constexpr = 0x3333 if J // 2 else 0xCCCC
    mixed = _build_selector(words[1]) & c_bits | parities & ~c_bits
    return _build_selector(_get_nibbles(words, J % 2)) & index_bits | mixed & ~index_bits


@triton.jit
def _decode_chained_bytes(
    table: tl.tensor, words: tl.tuple, J: tl.constexpr, DIM: tl.constexpr, STRUCTURE: tl.constexpr
) -> tl.tensor:
    if DIM == _PARITY_DIM:
        result = _look_up(table, _build_parity_selector(words, J, STRUCTURE), _LEVEL_OFFSET)
    else:
        structure: tl.constexpr = (STRUCTURE >> (16 * J)) & 0xFFFF
        nibbles = _get_nibbles(words, (structure >> 4) & 3)
        hashed = tl.zeros_like(nibbles)
        for tap in tl.static_range(3 * (HISTORY_LENGTH + 1)):
            if structure & (64 << tap):
                hashed ^= _get_nibbles(words, tap)
        if structure & 15:
            sign = _get_sign_mask(_build_selector(hashed), structure & 15)
            result = _look_up(table, _build_selector(nibbles), _LEVEL_OFFSET) ^ sign
        else:
            result = _look_up(table, _build_selector(nibbles ^ hashed & _HASH_MASK), _LEVEL_OFFSET)
    return result


@triton.jit
def decode_level_bytes(
    levels: tl.tensor,
    words: tl.tuple,
    J: tl.constexpr,
    FORMAT: tl.constexpr,
    DIM: tl.constexpr,
    STRUCTURE: tl.constexpr,
) -> tl.tensor:
    """Return coordinate J of four positions, in the signed or the chained format.

    A byte `u` represents `u − 63.5` levels, so `u ^ 127` is its negative.
    """
    if FORMAT == CHAINED_FORMAT:
        result = _decode_chained_bytes(as_words(levels) + J * 4, words, J, DIM, STRUCTURE)
    else:
        result = _decode_signed_bytes(as_words(levels) + J * 4, words, J, DIM, STRUCTURE)
    return result


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _unpack_half_pair(word: tl.tensor, SELECTOR: tl.constexpr) -> tl.tensor:
    # With 0x64 as its high byte, a byte v is the FP16 value 1024 + v.
    pair = permute_bytes(word, tl.full([], 0x64, tl.int32), tl.full([], SELECTOR, tl.int32))
    return tl.join(_as_half(pair), _as_half(pair >> 16))


@triton.jit
def _load_free_value(
    table: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    POSITION: tl.constexpr,
    J: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    index = (low >> 8 * POSITION & 255) | (high >> 8 * POSITION & 15) << 8
    if DIM % 2:
        value = tl.load(table + index * DIM + J)
    else:
        # Adjacent coordinates then share one gather.
        value = _as_half(tl.load(as_words(table) + index * (DIM // 2) + J // 2) >> 16 * (J % 2))
    return value


@triton.jit
def decode_int8(words: tl.tensor) -> tl.tensor:
    """Convert `words` [rows, steps] of signed bytes to float16 [rows, positions], even positions first."""
    unsigned = words ^ ~SEVEN_BITS
    return _flatten_positions(
        tl.join(_unpack_half_pair(unsigned, 0x4240), _unpack_half_pair(unsigned, 0x4341)) - (1024 + 128)
    )


@triton.jit
def _flatten_positions(values: tl.tensor) -> tl.tensor:
    """Reshape `values` [rows, steps, two positions, parity] to [rows, positions], even positions first."""
    return values.permute(0, 3, 1, 2).reshape(values.shape[0], values.shape[1] * 4)


@triton.jit
def get_position_order(COUNT: tl.constexpr) -> tl.tensor:
    """Return the position in each of COUNT decoded columns: even positions first."""
    slot = tl.arange(0, COUNT)
    return slot % (COUNT // 2) * 2 + slot // (COUNT // 2)


@triton.jit
def decode_coordinate(
    codebook: tl.tensor,
    words: tl.tuple,
    J: tl.constexpr,
    FORMAT: tl.constexpr,
    DIM: tl.constexpr,
    STRUCTURE: tl.constexpr,
) -> tl.tensor:
    """Decode coordinate J of `words` [rows, steps] to float16 [rows, positions], even positions first.

    The values of signed and chained codebooks are exact, in units of half a level.
    """
    if FORMAT != FREE_FORMAT:
        odd_bytes = decode_level_bytes(codebook, words, J, FORMAT, DIM, STRUCTURE) * 2 + 0x01010101
        values = tl.join(_unpack_half_pair(odd_bytes, 0x4140), _unpack_half_pair(odd_bytes, 0x4342)) - (
            1024 + 128
        )
    else:
        low, high = words
        even = tl.join(
            _load_free_value(codebook, low, high, 0, J, DIM), _load_free_value(codebook, low, high, 2, J, DIM)
        )
        odd = tl.join(
            _load_free_value(codebook, low, high, 1, J, DIM), _load_free_value(codebook, low, high, 3, J, DIM)
        )
        values = tl.join(even, odd)
    return _flatten_positions(values)


@triton.jit
def apply_value_unit(scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Multiply `scale` by the unit of the values from `decode_coordinate` or `decode_int8`."""
    if FORMAT != INT8_FORMAT and FORMAT != FREE_FORMAT:
        scale *= LEVEL / 2
    return scale
