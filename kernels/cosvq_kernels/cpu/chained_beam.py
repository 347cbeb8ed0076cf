"""Beam search over a window of one chain. `chained_search.py` has the reference.

A stage scores 16 symbols per hypothesis in one vector. A candidate's *key* is the bit pattern of its cost,
with its hypothesis and symbol in the lowest bits, so that integer minima and maxima keep the best sorted.
"""

from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..chained_codebook import SELECTOR_BITS, SELECTOR_COUNT
from ..layout import CODEWORDS, INDEX_BITS, ceil_div
from .ir import F32, I1, I16, I32, I64, Emitter, Value, Vector, as_pointer, vector_intrinsic
from .workers import (
    JOB_HEADER_BYTES,
    Worker,
    allocate_scratch,
    build_job,
    claim_next_task,
    claim_task,
    jit_helper,
    release_scratch,
)

if TYPE_CHECKING:
    from ..chained_search import ChainedCodebook

_TASK_ROWS = 4
_SYMBOLS = 16
_FLOATS = Vector(F32, _SYMBOLS)
_MIN_CAPACITY = 16  # of the sorted keys; all smaller beam widths share one binary
_VALUE_BYTES = 4 * SELECTOR_COUNT * _SYMBOLS  # of one coordinate's candidate values
# A stage's int64 fields: its first coordinate, its coordinate count, its symbol count, then its symbols.
_STAGE_HEADER = 3
_STAGE_FIELDS = _STAGE_HEADER + _SYMBOLS


@vector_intrinsic(constant_count=2)
def _select_candidates(
    emit: Emitter,
    capacity: int,
    coordinate_count: int,
    keys: Value,  # out: [capacity] uint32, ascending
    candidate_costs: Value,  # out: [width, 16] float32
    costs: Value,  # [width] float32
    selector_words: Value,  # [width] int64
    residuals: Value,  # the stage's columns of [width, stride] float32
    L: Value,  # the stage's diagonal block of [n, stride] float32
    stride: Value,
    candidate_values: Value,  # [d, 32, 16] float32, by coordinate, selector at symbol 0, and symbol
    first_coordinate: Value,
    symbol_count: Value,
    width: Value,
    scale: Value,
) -> None:
    key_type, integers = Vector(I32, capacity), Vector(I32, _SYMBOLS)
    lanes, row_bytes = integers(list(range(_SYMBOLS))), emit.mul(stride, I64(4))
    is_symbol = emit.icmp_unsigned("<", lanes, emit.splat(emit.trunc(symbol_count, I32), _SYMBOLS))
    padding_costs = emit.select(is_symbol, _FLOATS(None), _FLOATS(float("inf")))
    factors = {
        (i, j): emit.fmul(emit.fneg(scale), emit.read(F32, emit.offset(L, i, row_bytes), 4 * j))
        for i in range(coordinate_count)
        for j in range(i + 1)
    }
    best = emit.allocate_variable(key_type(-1))
    with emit.loop(I64(0), width) as beam:
        word, values = emit.read(I64, emit.offset(selector_words, beam.index, 8)), []
        for j in range(coordinate_count):
            coordinate = emit.offset(first_coordinate, j)
            selector = emit.lshr(word, emit.mul(coordinate, I64(SELECTOR_BITS)))
            table = emit.offset(candidate_values, coordinate, _VALUE_BYTES)
            address = emit.offset(table, emit.and_(selector, I64(SELECTOR_COUNT - 1)), 4 * _SYMBOLS)
            values.append(emit.read(_FLOATS, address))
        cost = emit.read(F32, emit.offset(costs, beam.index, 4))
        total = emit.fadd(padding_costs, emit.splat(cost, _SYMBOLS))
        for j in range(coordinate_count):
            residual = emit.read(F32, emit.offset(residuals, beam.index, row_bytes), 4 * j)
            error = emit.splat(residual, _SYMBOLS)
            for i in range(j, coordinate_count):
                error = emit.multiply_add(values[i], emit.splat(factors[i, j], _SYMBOLS), error)
            total = emit.multiply_add(error, error, total)
        emit.write(total, emit.offset(candidate_costs, beam.index, 4 * _SYMBOLS))

        cost_mask, first_id = -capacity * _SYMBOLS, emit.mul(beam.index, I64(_SYMBOLS))
        worst = emit.permute(emit.load(best), [capacity - 1] * _SYMBOLS)
        is_better = emit.icmp_unsigned(
            "<", emit.and_(emit.bitcast(total, integers), integers(cost_mask)), worst
        )
        pending = emit.allocate_variable(emit.bitcast(is_better, I16))
        with emit.loop(I64(0), emit.zext(emit.ctpop(emit.load(pending)), I64)):
            lane_mask = emit.load(pending)
            emit.store(emit.and_(lane_mask, emit.sub(lane_mask, I16(1))), pending)
            candidate = emit.add(first_id, emit.zext(emit.cttz(lane_mask, I1(1)), I64))
            cost_bits = emit.and_(emit.read(I32, emit.offset(candidate_costs, candidate, 4)), I32(cost_mask))
            key = emit.splat(emit.or_(cost_bits, emit.trunc(candidate, I32)), capacity)
            # Sorted insertion without branches: best[i] = min(best[i], max(best[i − 1], key)).
            shifted = emit.shuffle_vector(
                emit.load(best), key_type(None), key_type([capacity, *range(capacity - 1)])
            )
            larger = emit.call_intrinsic(f"umax.v{capacity}i32", key_type, shifted, key)
            emit.store(emit.call_intrinsic(f"umin.v{capacity}i32", key_type, emit.load(best), larger), best)
    emit.write(emit.load(best), keys)


@vector_intrinsic(constant_count=1)
def _subtract_values(
    emit: Emitter,
    coordinate_count: int,
    source: Value,
    result: Value,
    L: Value,
    stride: Value,
    count: Value,
    values: Value,  # the first coordinate's entry of `candidate_values`
    first_coordinate: Value,
    selector_word: Value,
    scale: Value,
) -> None:
    """Set result[:count] = source − scale · valuesᵀL, with `count` rounded up to whole vectors."""
    weights = []
    for j in range(coordinate_count):
        coordinate = emit.offset(first_coordinate, j)
        selector = emit.lshr(selector_word, emit.mul(coordinate, I64(SELECTOR_BITS)))
        table = emit.offset(values, coordinate, _VALUE_BYTES)
        address = emit.offset(table, emit.and_(selector, I64(SELECTOR_COUNT - 1)), 4 * _SYMBOLS)
        weights.append(emit.splat(emit.fmul(emit.fneg(scale), emit.read(F32, address)), _SYMBOLS))
    with emit.loop(I64(0), emit.udiv(emit.add(count, I64(_SYMBOLS - 1)), I64(_SYMBOLS))) as loop:
        offset = emit.mul(loop.index, I64(4 * _SYMBOLS))
        total = emit.read(_FLOATS, emit.add(source, offset))
        for j, weight in enumerate(weights):
            entries = emit.read(_FLOATS, emit.offset(emit.add(L, offset), stride, 4 * j))
            total = emit.multiply_add(entries, weight, total)
        emit.write(total, emit.add(result, offset))


@jit_helper
def _get_integers(address: int, offset: int) -> Any:
    return as_pointer(address + 8 * offset, np.int64)


@cache
def _build_worker(capacity: int) -> Worker:
    def run_tasks(address: int) -> None:
        v = as_pointer(address + JOB_HEADER_BYTES, np.int64)
        residuals, L, previous, candidate_values, stages = v[0], v[1], v[2], v[3], v[4]
        word_tables, paths = _get_integers(v[5], 0), v[6]
        costs, scales = as_pointer(v[7], np.float32), as_pointer(v[8], np.float32)
        row_count, width, position_count, dim, stage_count, stride = v[9], v[10], v[11], v[12], v[13], v[14]
        n, step_count = position_count * dim, position_count * stage_count
        memory, current = allocate_scratch(capacity * (8 * stride + 4 * _SYMBOLS + 20 + 16 * step_count + 16))
        updated = current + 4 * capacity * stride
        candidate_costs = updated + 4 * capacity * stride
        keys = candidate_costs + 4 * capacity * _SYMBOLS
        words = keys + 4 * capacity  # each hypothesis's selectors, with the undecided index bits as zero
        updated_words = words + 8 * capacity
        contexts = _get_integers(updated_words, capacity)  # [steps + 1, capacity]
        parents = _get_integers(updated_words, capacity * (step_count + 2))  # [steps, capacity]

        task = claim_task(address)
        while task * _TASK_ROWS < row_count:
            for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, row_count)):
                row_costs, cost_offset, step = v[7] + 4 * row * width, np.float32(0), 0
                for beam in range(width):
                    contexts[beam] = _get_integers(previous, row * width)[beam]
                    source = as_pointer(residuals + 4 * (row * width + beam) * n, np.float32)
                    for column in range(n):
                        as_pointer(current + 4 * beam * stride, np.float32)[column] = source[column]
                for i in range(position_count - 1, -1, -1):
                    scale = scales[row * position_count + i]
                    for beam in range(width):
                        history = contexts[step * capacity + beam] & CODEWORDS**2 - 1
                        _get_integers(words, 0)[beam] = (
                            word_tables[CODEWORDS + (history & CODEWORDS - 1)]
                            ^ word_tables[2 * CODEWORDS + (history >> INDEX_BITS)]
                        )
                    for stage_index in range(stage_count):
                        stage = _get_integers(stages, stage_index * _STAGE_FIELDS)
                        first_coordinate, coordinate_count = stage[0], stage[1]
                        first_column = i * dim + first_coordinate
                        factors = L + 4 * first_column * stride
                        operands = (
                            keys, candidate_costs, row_costs, words, current + 4 * first_column,
                            factors + 4 * first_column, stride, candidate_values, first_coordinate, stage[2],
                            width, scale,
                        )  # fmt: skip
                        if coordinate_count == 1:
                            _select_candidates(capacity, 1, operands)
                        elif coordinate_count == 2:
                            _select_candidates(capacity, 2, operands)
                        else:
                            _select_candidates(capacity, 3, operands)

                        # Keep the costs relative to the lowest, since a key drops their lowest bits.
                        best = as_pointer(keys, np.int32)[0] & capacity * _SYMBOLS - 1
                        lowest = as_pointer(candidate_costs, np.float32)[best]
                        cost_offset += lowest
                        for beam in range(width):
                            candidate = as_pointer(keys, np.int32)[beam] & capacity * _SYMBOLS - 1
                            parent, lane = candidate >> 4, candidate & 15
                            cost = as_pointer(candidate_costs, np.float32)[candidate] - lowest
                            costs[row * width + beam] = max(cost, np.float32(0))
                            symbol, context = stage[_STAGE_HEADER + lane], contexts[step * capacity + parent]
                            if stage_index == 0:
                                context = (context & CODEWORDS**2 - 1) << INDEX_BITS
                            contexts[(step + 1) * capacity + beam] = context | symbol
                            parents[step * capacity + beam] = parent
                            word = _get_integers(words, 0)[parent]
                            _get_integers(updated_words, 0)[beam] = word ^ word_tables[symbol]
                            update = (
                                current + 4 * parent * stride, updated + 4 * beam * stride, factors, stride,
                                first_column, candidate_values + 4 * lane, first_coordinate, word, scale,
                            )  # fmt: skip
                            if coordinate_count == 1:
                                _subtract_values(1, update)
                            elif coordinate_count == 2:
                                _subtract_values(2, update)
                            else:
                                _subtract_values(3, update)
                        current, updated, words, updated_words = updated, current, updated_words, words
                        step += 1

                for beam in range(width):
                    costs[row * width + beam] += cost_offset
                    path, parent = _get_integers(paths, (row * width + beam) * (position_count + 1)), beam
                    step = step_count
                    for i in range(position_count):
                        path[i] = contexts[step * capacity + parent]
                        for _ in range(stage_count):
                            step -= 1
                            parent = parents[step * capacity + parent]
                    path[position_count] = parent
            task = claim_next_task(address)
        release_scratch(memory)

    return Worker(run_tasks, f"chained_beam_{capacity}")


@lru_cache(maxsize=16)
def _build_tables(codebook: "ChainedCodebook") -> tuple[Tensor, Tensor, Tensor]:
    """Return the candidate values [d, 32, 16], the stages' fields, and the selector words [3, 4096]."""
    candidate_values, stages = codebook.values.new_empty(codebook.dim, SELECTOR_COUNT, _SYMBOLS), []
    selectors = torch.arange(SELECTOR_COUNT, device="cpu")[:, None]
    for coordinates, symbols in codebook.stages:
        padded = torch.nn.functional.pad(symbols, (0, _SYMBOLS - len(symbols)))
        stages.append(
            [coordinates.start, coordinates.stop - coordinates.start, len(symbols), *padded.tolist()]
        )
        for j in range(coordinates.start, coordinates.stop):
            candidate_values[j] = codebook.values[j, selectors ^ codebook.selector_tables[0, padded, j]]
    shifts = SELECTOR_BITS * torch.arange(codebook.dim, device="cpu")
    return candidate_values, symbols.new_tensor(stages), (codebook.selector_tables.long() << shifts).sum(2)


def extend_beams(
    residuals: Tensor, costs: Tensor, L: Tensor, s: Tensor, codebook: "ChainedCodebook", previous: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """See `chained_search.extend_chained_beams`."""
    (row_count, width), position_count = costs.shape, s.shape[1]
    costs = costs.clone(memory_format=torch.contiguous_format)
    paths = previous.new_empty(row_count, width, position_count + 1)
    L = torch.nn.functional.pad(L, (0, -len(L) % _SYMBOLS))
    tensors = [
        tensor.contiguous() for tensor in (residuals, L, previous, *_build_tables(codebook), paths, costs, s)
    ]
    sizes = row_count, width, position_count, codebook.dim, len(codebook.stages), L.shape[1]
    job = build_job(*(tensor.data_ptr() for tensor in tensors), *sizes)
    capacity = max(_MIN_CAPACITY, 1 << (width - 1).bit_length())
    _build_worker(capacity).run(ceil_div(row_count, _TASK_ROWS), torch.get_num_threads(), job)
    return paths[..., :-1], paths[..., -1], costs
