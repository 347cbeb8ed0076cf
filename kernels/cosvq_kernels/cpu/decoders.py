"""Decoding of a microtile by byte shuffles: the only part of the SIMD kernel that depends on the format.

A register holds the same coordinate of many codewords, four positions per row. The tables hold `level + 64`,
so XOR with 127 negates a value, and every decoded byte is `value + 63.5`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import torch

from ..chained_codebook import (
    CHAINED_STRUCTURE,
    HASH_MASK,
    HISTORY_LENGTH,
    PARITY_DIM,
    build_selector_tables,
)
from ..codebook import NIBBLES, SIGNED_STRUCTURE, A, B, C
from ..layout import LOW_BYTES, MICROTILE_INDICES, STEP_POSITIONS, TILE_ROWS
from .ir import I8, Emitter, Value, Vector
from .targets import Target

_TABLE = Vector(I8, 16)
_SIGN_TABLE = len(NIBBLES)  # a coordinate has one table per nibble, then its sign table
_COORDINATE_BYTES = 16 * (_SIGN_TABLE + 1)
_HISTORY_OFFSET = max(SIGNED_STRUCTURE) * _COORDINATE_BYTES
# The history has `HISTORY_LENGTH` bytes per index, for every coordinate.
DECODER_BYTES = _HISTORY_OFFSET + max(SIGNED_STRUCTURE) * HISTORY_LENGTH * MICROTILE_INDICES


@dataclass(frozen=True)
class Decoder(ABC):
    """Emits the IR that decodes one format."""

    emit: Emitter
    target: Target
    dim: int
    scratch: Value  # the address of `DECODER_BYTES` bytes: the tables, then the history

    @abstractmethod
    def prepare_tables(self, levels: Value) -> None:
        """Fill the tables from the stored codebook at the address `levels`."""

    @abstractmethod
    def clear_history(self) -> None:
        """Prepare for step 0 of a tile. Its steps must then be decoded in order."""

    @abstractmethod
    def decode_microtile(self, microtile: Value, rows: list[int]) -> Iterator[list[Value]]:
        """Yield, per coordinate, a register of weights for both `rows`, which are half a tile apart.

        The IR is emitted lazily.
        """

    def _write_table(self, j: int, table_index: int, entries: Value) -> None:
        self.emit.write(entries, self.scratch, _COORDINATE_BYTES * j + 16 * table_index)

    def _write_sign_table(self, j: int, sign_mask: int) -> None:
        signs = [127 * ((nibble & sign_mask).bit_count() % 2) for nibble in range(16)]
        self._write_table(j, _SIGN_TABLE, _TABLE(signs))

    def _look_up(self, j: int, table_index: int, nibbles: Value) -> Value:
        entries = self.emit.read(_TABLE, self.scratch, _COORDINATE_BYTES * j + 16 * table_index)
        repeated = self.emit.permute(entries, [lane % 16 for lane in range(self.target.width)])
        return self.target.shuffle(self.emit, repeated, nibbles)

    def _read_low_bytes(self, microtile: Value, row: int) -> Value:
        return self.emit.read(Vector(I8, self.target.width), microtile, row * STEP_POSITIONS)

    def _read_high_bytes(self, microtile: Value, row: int) -> Value:
        return self._read_low_bytes(self.emit.offset(microtile, LOW_BYTES), row % (TILE_ROWS // 2))

    def _read_nibbles(self, microtile: Value, row: int) -> list[Value]:
        low, high = self._read_low_bytes(microtile, row), self._read_high_bytes(microtile, row)
        return [*self.emit.split_nibbles(low), self.emit.split_nibbles(high)[row // (TILE_ROWS // 2)]]


class SignedDecoder(Decoder):
    def prepare_tables(self, levels: Value) -> None:
        for j, coordinate in enumerate(SIGNED_STRUCTURE[self.dim]):
            for nibble in coordinate.nibbles:
                zero_point = _TABLE(64 if nibble == coordinate.nibbles[0] else 0)
                stored = self.emit.read(_TABLE, levels, 16 * (nibble * self.dim + j))
                self._write_table(j, nibble, self.emit.add(stored, zero_point))
            self._write_sign_table(j, coordinate.sign_mask)

    def clear_history(self) -> None:
        """The format has no history."""

    def decode_microtile(self, microtile: Value, rows: list[int]) -> Iterator[list[Value]]:
        registers = [self._read_nibbles(microtile, row) for row in rows]
        for j, coordinate in enumerate(SIGNED_STRUCTURE[self.dim]):
            yield [
                self.emit.xor(
                    reduce(self.emit.add, (self._look_up(j, n, nibbles[n]) for n in coordinate.nibbles)),
                    self._look_up(j, _SIGN_TABLE, nibbles[C]),
                )
                for nibbles in registers
            ]


class _HistoryDecoder(Decoder):
    """A hash is the XOR of one term per delay, so the history holds partial hashes of the following steps.

    No earlier microtile is read.
    """

    def prepare_tables(self, levels: Value) -> None:
        for j in range(self.dim):
            self._write_table(j, 0, self.emit.add(self.emit.read(_TABLE, levels, 16 * j), _TABLE(64)))

    def clear_history(self) -> None:
        zeros = Vector(I8, self.target.width)(None)
        for offset in range(_HISTORY_OFFSET, _get_history_offset(self.dim, 0), self.target.width):
            self.emit.write(zeros, self.scratch, offset)

    def _advance_hash(self, j: int, row: int, terms: list[Value]) -> Value:
        """Return this step's hash `j`. `terms[delay]` is this step's term of the hash `delay` steps later."""
        offsets = [_get_history_offset(j, row) + delay * MICROTILE_INDICES for delay in range(HISTORY_LENGTH)]
        partial_hashes = [self.emit.read(terms[0].type, self.scratch, offset) for offset in offsets]
        hashed, *pending = *map(self.emit.xor, terms, partial_hashes), terms[-1]
        for partial_hash, offset in zip(pending, offsets, strict=True):
            self.emit.write(partial_hash, self.scratch, offset)
        return hashed


def _get_history_offset(j: int, row: int) -> int:
    return _HISTORY_OFFSET + j * HISTORY_LENGTH * MICROTILE_INDICES + row * STEP_POSITIONS


class ChainedDecoder(_HistoryDecoder):
    """Computes the hashes of both registers at once, as the nibbles of a byte, like the stored nibbles c."""

    def prepare_tables(self, levels: Value) -> None:
        super().prepare_tables(levels)
        for j, coordinate in enumerate(CHAINED_STRUCTURE[self.dim]):
            if coordinate.sign_mask:
                self._write_sign_table(j, coordinate.sign_mask)

    def decode_microtile(self, microtile: Value, rows: list[int]) -> Iterator[list[Value]]:
        emit = self.emit
        first, second = (self._read_nibbles(microtile, row) for row in rows)
        packed = [emit.or_(first[n], emit.shl(second[n], second[n].type(4))) for n in (A, B)]
        packed.append(self._read_high_bytes(microtile, rows[0]))
        byte_vector = packed[C].type
        for j, (nibble, taps, sign_mask) in enumerate(CHAINED_STRUCTURE[self.dim]):
            selectors = [first[nibble], second[nibble]]
            if not taps:
                yield [self._look_up(j, 0, selector) for selector in selectors]
                continue
            terms = [byte_vector(None)] * (HISTORY_LENGTH + 1)
            for delay, tap_nibble in (divmod(tap, len(NIBBLES)) for tap in taps):
                terms[delay] = emit.xor(terms[delay], packed[tap_nibble])
            masked = emit.and_(
                self._advance_hash(j, rows[0], terms), byte_vector(0x11 * (sign_mask or HASH_MASK))
            )
            yield [
                emit.xor(self._look_up(j, 0, selector), self._look_up(j, _SIGN_TABLE, hashed))
                if sign_mask
                else self._look_up(j, 0, emit.xor(selector, hashed))
                for selector, hashed in zip(selectors, self.target.split_selectors(emit, masked), strict=True)
            ]


class ParityDecoder(_HistoryDecoder):
    """The chained format at `PARITY_DIM`. It computes two selectors at once, as the nibbles of a byte.

    Table 1 of coordinate `delay` maps nibble c to its term of `even | odd << 4`, `delay` steps later.
    """

    def prepare_tables(self, levels: Value) -> None:
        super().prepare_tables(levels)
        terms = build_selector_tables(self.dim, torch.device("cpu"))[:, :: 1 << 4 * C]  # a and b are 0
        for delay, selectors in enumerate(terms.tolist()):
            self._write_table(delay, 1, _TABLE([s0 | s2 | (s1 | s3) << 4 for s0, s1, s2, s3 in selectors]))

    def decode_microtile(self, microtile: Value, rows: list[int]) -> Iterator[list[Value]]:
        emit = self.emit

        def compute_selectors(row: int) -> list[Value]:
            low, c = self._read_low_bytes(microtile, row), self._read_nibbles(microtile, row)[C]
            terms = [self._look_up(delay, 1, c) for delay in range(HISTORY_LENGTH + 1)]
            even_odd = self._advance_hash(0, row, terms)
            # Swap the two low bits of every nibble between `low` and `even_odd`.
            difference = emit.and_(emit.xor(low, even_odd), low.type(0x33))
            return [
                selector
                for packed in (low, even_odd)
                for selector in emit.split_nibbles(emit.xor(packed, difference))
            ]

        registers = [compute_selectors(row) for row in rows]
        for j in range(self.dim):
            yield [self._look_up(j, 0, selectors[j]) for selectors in registers]


def build_decoder(emit: Emitter, target: Target, format_name: str, dim: int, scratch: Value) -> Decoder:
    classes = {"signed": SignedDecoder, "chained": ParityDecoder if dim == PARITY_DIM else ChainedDecoder}
    return classes[format_name](emit, target, dim, scratch)
