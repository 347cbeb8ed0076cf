"""The shape of a quantized matrix and the memory order of its indices, on disk and on every device.

A *position* is the `dim` adjacent weights of a row that one index encodes. A *step* is 4 positions, and a
*tile* is 32 rows. A *microtile* is one step of one tile: the 128 indices that a kernel loads together.
Microtiles are stored by tile, then by step.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

INDEX_BITS = 12
CODEWORDS = 1 << INDEX_BITS
# The rotation size is a power of two (Hadamard) times an odd number (Hartley), with these limits.
MAX_HADAMARD = 1024
MAX_HARTLEY = 15

TILE_ROWS = 32
STEP_POSITIONS = 4
MICROTILE_INDICES = TILE_ROWS * STEP_POSITIONS
# A microtile of 12-bit indices holds the low byte of every index, then the high nibbles.
LOW_BYTES = MICROTILE_INDICES
MICROTILE_BYTES = MICROTILE_INDICES * INDEX_BITS // 8


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class Layout:
    """The sizes of one quantized matrix, including its padding."""

    rows: int
    columns: int
    dim: int  # weights per index
    rotation: int  # columns per rotation block; 1 means no rotation
    group: int  # positions per scale group; 0 means one scale per row

    def to_list(self) -> list[int]:
        """Return the constructor's arguments, for a `torch.library` operator."""
        return [self.rows, self.columns, self.dim, self.rotation, self.group]

    @cached_property
    def cache_key(self) -> tuple[int, ...]:
        """The fields as a tuple, which is hashed and compared without a Python call."""
        return tuple(self.to_list())

    @cached_property
    def hadamard_size(self) -> int:
        return self.rotation & -self.rotation

    @cached_property
    def hartley_size(self) -> int:
        return self.rotation // self.hadamard_size

    @cached_property
    def rotated_columns(self) -> int:
        return round_up(self.columns, self.rotation)

    @cached_property
    def step_count(self) -> int:
        return ceil_div(self.rotated_columns, self.dim * STEP_POSITIONS)

    @cached_property
    def position_count(self) -> int:
        return self.step_count * STEP_POSITIONS

    @cached_property
    def padded_columns(self) -> int:
        return self.position_count * self.dim

    @cached_property
    def tile_count(self) -> int:
        return ceil_div(self.rows, TILE_ROWS)

    @cached_property
    def padded_rows(self) -> int:
        return self.tile_count * TILE_ROWS

    @cached_property
    def group_positions(self) -> int:
        return min(self.group or self.position_count, self.position_count)

    @cached_property
    def group_count(self) -> int:
        return ceil_div(self.position_count, self.group_positions)


def get_tile_rows(tiles: Tensor) -> Tensor:
    """Return the row indices [32 · count] of `tiles` [count], including padding rows."""
    return (tiles[:, None] * TILE_ROWS + torch.arange(TILE_ROWS, device=tiles.device)).flatten()


def to_microtiles(indices: Tensor) -> Tensor:
    """Reorder `indices` [rows, positions] to [microtiles, 128], padding with index 0."""
    row_count, position_count = indices.shape
    padding = (0, -position_count % STEP_POSITIONS, 0, -row_count % TILE_ROWS)
    tiles = torch.nn.functional.pad(indices, padding).unflatten(0, (-1, TILE_ROWS))
    return tiles.unflatten(2, (-1, STEP_POSITIONS)).transpose(1, 2).reshape(-1, MICROTILE_INDICES)


def from_microtiles(microtiles: Tensor, step_count: int) -> Tensor:
    """Invert `to_microtiles`, keeping the padding."""
    tiles = microtiles.view(-1, step_count, TILE_ROWS, STEP_POSITIONS)
    return tiles.transpose(1, 2).reshape(-1, step_count * STEP_POSITIONS)


def pack_indices(indices: Tensor) -> Tensor:
    """Pack 12-bit `indices` [rows, positions] into flat uint8 microtiles."""
    microtiles = to_microtiles(indices)
    first, second = (microtiles >> 8).chunk(2, dim=1)
    return torch.cat([microtiles & 255, first | second << 4], dim=1).to(torch.uint8).flatten()


def unpack_indices(packed: Tensor, step_count: int) -> Tensor:
    """Unpack whole tiles of 12-bit indices to int32 [rows, positions], keeping the padding."""
    low, high = packed.view(-1, MICROTILE_BYTES).int().split(LOW_BYTES, dim=1)
    return from_microtiles(low | torch.cat([high & 15, high >> 4], dim=1) << 8, step_count)
