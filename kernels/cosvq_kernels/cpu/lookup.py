"""The portable kernel: float32 table lookups. It supports any CPU, codebook and group size.

The table of a free codebook holds all codewords. That of a chained one holds the current microtile's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..chained_codebook import HISTORY_LENGTH, SELECTOR_COUNT, build_selector_tables
from ..codebook import LEVELS_PER_UNIT
from ..layout import CODEWORDS, LOW_BYTES, MICROTILE_BYTES, MICROTILE_INDICES, STEP_POSITIONS, TILE_ROWS
from .floats import ZEROS, half_to_float, read_floats
from .ir import F32, Emitter, Value, Vector, as_pointer, vector_intrinsic
from .job import BLOCK_TOKENS, Job, get_task_range, read_job, write_output
from .transform import transform_input
from .workers import Worker, allocate_scratch, claim_next_task, claim_task, jit_helper, release_scratch

_LANES = 8  # the maximum `dim`; lanes beyond `dim` are computed but never read
_FLOATS = Vector(F32, _LANES)
_PRODUCT_BYTES = 4 * TILE_ROWS * _LANES  # per token
_HISTORY_BYTES = 8 * MICROTILE_INDICES * HISTORY_LENGTH


class _Buffers(NamedTuple):
    """Addresses in a thread's scratch memory. The elements are float32 unless stated."""

    indices: int  # int32 [128]
    history: int  # see `_decode_chains`
    values: int  # [dim, 32]
    sums: int  # [tokens, 32]
    products: int  # [tokens, 32, 8]
    table: int  # [codewords, dim], then 8 zeros
    rotated: int  # [tokens + 1, input_floats]; the last row is scratch memory for `transform_input`


@jit_helper
def _allocate_buffers(token_count: int, input_floats: int, table_floats: int) -> tuple[Any, _Buffers]:
    history = 4 * MICROTILE_INDICES
    values = history + _HISTORY_BYTES
    sums = values + 4 * _LANES * SELECTOR_COUNT
    products = sums + 4 * token_count * TILE_ROWS
    table = products + token_count * _PRODUCT_BYTES
    rotated = table + 4 * (table_floats + _LANES)
    memory, base = allocate_scratch(rotated + 4 * (token_count + 1) * input_floats)
    read_floats(0, ZEROS, base + table + 4 * table_floats, _LANES)
    return memory, _Buffers(
        base, base + history, base + values, base + sums, base + products, base + table, base + rotated
    )


@vector_intrinsic()
def _add_product(emit: Emitter, total: Value, codeword: Value, x: Value) -> None:
    emit.write(emit.multiply_add(*(emit.read(_FLOATS, address) for address in (codeword, x, total))), total)


@jit_helper
def _unpack_microtile(microtile: int, unpacked: int) -> None:
    stored, indices = as_pointer(microtile, np.uint8), as_pointer(unpacked, np.int32)
    for i in range(LOW_BYTES // 2):
        high = np.int32(stored[LOW_BYTES + i])
        indices[i] = stored[i] | (high & 15) << 8
        indices[LOW_BYTES // 2 + i] = stored[LOW_BYTES // 2 + i] | (high >> 4) << 8


@jit_helper
def _expand_free_codebook(codebook: int, dim: int, table: int) -> None:
    halves, floats = as_pointer(codebook, np.uint16), as_pointer(table, np.float32)
    for i in range(CODEWORDS * dim):
        floats[i] = half_to_float(halves[i])


@jit_helper
def _expand_chained_levels(codebook: int, dim: int, values: int) -> None:
    """Write every selector's float32 value to `values` [dim, 32]."""
    levels, floats = as_pointer(codebook, np.int8), as_pointer(values, np.float32)
    for j in range(dim):
        for selector in range(SELECTOR_COUNT):
            value = (levels[16 * j + (selector & 15)] + 0.5) / LEVELS_PER_UNIT
            floats[SELECTOR_COUNT * j + selector] = -value if selector >> 4 else value


def _pack_selector_terms(dim: int) -> Any:
    """Return int64 [4096, 3]: `build_selector_tables` by index, with coordinate j in byte j."""
    terms = build_selector_tables(dim, torch.device("cpu")).numpy().astype(np.int64)
    return np.ascontiguousarray((terms << 8 * np.arange(dim)).sum(-1).T)


@jit_helper
def _decode_chains(terms: Any, dim: int, unpacked: int, history: int, values: int, table: int) -> None:
    """Write a microtile's codewords to `table`, and replace its `unpacked` indices with their table rows.

    `history` is int64 [128, 2]: the partial selectors of every chain's next two steps.
    """
    indices, pending = as_pointer(unpacked, np.int32), as_pointer(history, np.int64)
    floats, codewords = as_pointer(values, np.float32), as_pointer(table, np.float32)
    for i in range(MICROTILE_INDICES):
        index = np.uint32(indices[i])
        selectors = terms[index, 0] ^ pending[2 * i]
        pending[2 * i], pending[2 * i + 1] = terms[index, 1] ^ pending[2 * i + 1], terms[index, 2]
        for j in range(dim):
            codewords[dim * i + j] = floats[SELECTOR_COUNT * j + (selectors >> 8 * j & 255)]
        indices[i] = i


@jit_helper
def _add_scaled_products(products: int, dim: int, scales: int, sums: int) -> None:
    """Add every row's `products` [32, 8], times its FP16 scale, to `sums` [32]."""
    halves, totals = as_pointer(scales, np.uint16), as_pointer(sums, np.float32)
    for row in range(TILE_ROWS):
        lanes, total = as_pointer(products + 4 * _LANES * row, np.float32), np.float32(0)
        for j in range(dim):
            total += lanes[j]
        totals[row] += total * half_to_float(halves[row])


@jit_helper
def _multiply_tile(
    job: Job, dim: int, selector_terms: Any, tile: int, token_count: int, input_floats: int, buffers: _Buffers
) -> None:
    """Multiply `tile` by `token_count` tokens. `selector_terms` is None for a free codebook."""
    indices, position_count = as_pointer(buffers.indices, np.int32), job.step_count * STEP_POSITIONS
    read_floats(0, ZEROS, buffers.sums, token_count * TILE_ROWS)
    read_floats(0, ZEROS, buffers.history, _HISTORY_BYTES // 4)
    for group, start in enumerate(range(0, position_count, job.group_positions)):
        read_floats(0, ZEROS, buffers.products, token_count * TILE_ROWS * _LANES)
        for position in range(start, min(start + job.group_positions, position_count)):
            step, step_position = divmod(position, STEP_POSITIONS)
            if step_position == 0:
                microtile = job.indices + (tile * job.step_count + step) * MICROTILE_BYTES
                _unpack_microtile(microtile, buffers.indices)
                if selector_terms is not None:
                    _decode_chains(
                        selector_terms, dim, buffers.indices, buffers.history, buffers.values, buffers.table
                    )
            for token in range(token_count):
                x = buffers.rotated + 4 * (token * input_floats + dim * position)
                products = buffers.products + token * _PRODUCT_BYTES
                for row in range(TILE_ROWS):
                    codeword = buffers.table + 4 * dim * indices[row * STEP_POSITIONS + step_position]
                    _add_product((products + 4 * _LANES * row, codeword, x))
        scales = job.scales + 2 * (group * job.tile_count + tile) * TILE_ROWS
        for token in range(token_count):
            sums = buffers.sums + 4 * token * TILE_ROWS
            _add_scaled_products(buffers.products + token * _PRODUCT_BYTES, dim, scales, sums)


def build_lookup_worker(dim: int, format_name: str = "free") -> Worker:
    is_chained = format_name == "chained"
    selector_terms = _pack_selector_terms(dim) if is_chained else None
    codeword_count = MICROTILE_INDICES if is_chained else CODEWORDS

    def run_tasks(address: int) -> None:
        job = read_job(address)
        input_floats = job.step_count * STEP_POSITIONS * dim + _LANES
        memory, buffers = _allocate_buffers(
            min(job.token_count, BLOCK_TOKENS), input_floats, codeword_count * dim
        )
        if is_chained:
            _expand_chained_levels(job.codebook, dim, buffers.values)
        else:
            _expand_free_codebook(job.codebook, dim, buffers.table)

        prepared_token = -1
        task = claim_task(address)
        while task < job.task_count:
            first_token, token_count, first_tile, end_tile = get_task_range(job, task)
            for token in range(token_count if first_token != prepared_token else 0):
                transform_input(
                    job, first_token + token, buffers.rotated + 4 * token * input_floats, input_floats
                )
            prepared_token = first_token
            for tile in range(first_tile, end_tile):
                _multiply_tile(job, dim, selector_terms, tile, token_count, input_floats, buffers)
                for token in range(token_count):
                    sums = buffers.sums + 4 * token * TILE_ROWS
                    write_output(job, first_token + token, tile, sums, 1, buffers.indices)
            task = claim_next_task(address)
        release_scratch(memory)

    return Worker(run_tasks, f"lookup_{format_name}_{dim}")
