"""Beam search over a window of positions, for a signed codebook. `beam_search.py` has the reference.

With nibble c fixed, a codeword is a vector selected by nibble a plus a vector selected by nibble b. Its dot
product with a target is therefore the sum of two table entries: one addition instead of d multiplications.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite.ir import IntType
from numba import types
from torch import Tensor

from ..codebook import MIRROR
from ..layout import ceil_div
from .ir import F32, I1, I8, I16, I32, I64, Emitter, Value, Vector, as_pointer, vector_intrinsic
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

_TASK_ROWS = 4
_NIBBLE = 16
_SIGNS = 8  # values of nibble c; the other eight give the negated codewords
_BUCKETS = _SIGNS * _NIBBLE  # a bucket is the 16 codewords that differ only in nibble b
_FLOATS = Vector(F32, _NIBBLE)
# A hypothesis's state, as offsets in floats: products by (c, a), products by (c, b), bucket minima.
_BY_B, _MINIMA, _STATE_FLOATS = _BUCKETS, 2 * _BUCKETS, 3 * _BUCKETS


def _emit_minimum(emit: Emitter, a: Value, b: Value) -> Value:
    return emit.select(emit.fcmp_ordered("<", a, b), a, b)


def _reduce_minimum(emit: Emitter, values: Value) -> Value:
    while (half := values.type.count // 2) > 0:
        values = _emit_minimum(emit, *(emit.permute(values, list(range(i, i + half))) for i in (0, half)))
    return emit.extract_element(values, I32(0))


def _find_lane(emit: Emitter, values: Value, value: Value) -> Value:
    """Return the first lane equal to `value`. With NaNs none matches, and the result is still in range."""
    count = values.type.count
    matches = emit.bitcast(emit.fcmp_ordered("==", values, emit.splat(value, count)), IntType(count))
    return emit.and_(emit.trunc(emit.cttz(matches, I1(0)), I8), I8(count - 1))


def _compute_scores(emit: Emitter, energies: Value, scale: Value, products: Value) -> Value:
    magnitudes = emit.call_intrinsic(f"fabs.v{_NIBBLE}f32", _FLOATS, products)
    return emit.multiply_add(emit.read(_FLOATS, energies), emit.splat(scale, _NIBBLE), emit.fneg(magnitudes))


@vector_intrinsic(constant_count=1, returns=types.float32)
def _score_all(
    emit: Emitter, dim: int, nibble_terms: Value, energies: Value, scale: Value, h: Value, state: Value
) -> Value:
    """Fill a hypothesis's state, and return the lowest `s · cᵀD c − 2 |cᵀh|`."""
    target = [emit.splat(emit.read(F32, h, 4 * j), _NIBBLE) for j in range(dim)]
    with emit.loop(I64(0), I64(2 * _SIGNS)) as loop:
        terms, total = emit.offset(nibble_terms, loop.index, 4 * _NIBBLE * dim), _FLOATS(-0.0)
        for j in range(dim):
            total = emit.multiply_add(emit.read(_FLOATS, terms, 4 * _NIBBLE * j), target[j], total)
        emit.write(total, emit.offset(state, loop.index, 4 * _NIBBLE))

    overall = emit.allocate_variable(_FLOATS(float("inf")))
    with emit.loop(I64(0), I64(_SIGNS)) as c:
        sign_state = emit.offset(state, c.index, 4 * _NIBBLE)
        energy = emit.offset(energies, c.index, 4 * _NIBBLE**2)
        by_a, lowest = emit.read(_FLOATS, sign_state), []
        for b in range(_NIBBLE):
            products = emit.fadd(by_a, emit.splat(emit.read(F32, sign_state, 4 * (_BY_B + b)), _NIBBLE))
            lowest.append(_compute_scores(emit, emit.offset(energy, 4 * _NIBBLE * b), scale, products))
            if b > 1:  # two independent dependency chains
                lowest.append(_emit_minimum(emit, lowest.pop(0), lowest.pop()))
        best = _emit_minimum(emit, *lowest)
        emit.write(best, sign_state, 4 * _MINIMA)
        emit.store(_emit_minimum(emit, emit.load(overall), best), overall)
    return _reduce_minimum(emit, emit.load(overall))


@vector_intrinsic(returns=types.int64)
def _pop_best(
    emit: Emitter, bucket_energies: Value, scale: Value, state: Value, used_masks: Value, best: Value
) -> Value:
    """Return the codeword whose score is `best[0]`, mark it as used, and store the next score in `best`."""
    minima = emit.offset(state, 4 * _MINIMA)
    bucket = emit.zext(_find_lane(emit, emit.read(Vector(F32, _BUCKETS), minima), emit.read(F32, best)), I64)
    c, a = emit.udiv(bucket, I64(_NIBBLE)), emit.urem(bucket, I64(_NIBBLE))
    by_b = emit.offset(emit.offset(state, 4 * _BY_B), c, 4 * _NIBBLE)
    by_a = emit.read(F32, emit.offset(state, bucket, 4))
    products = emit.fadd(emit.splat(by_a, _NIBBLE), emit.read(_FLOATS, by_b))
    scores = _compute_scores(emit, emit.offset(bucket_energies, bucket, 4 * _NIBBLE), scale, products)

    words, mask_address = Vector(I32, _NIBBLE), emit.offset(used_masks, bucket, 2)

    def exclude(used_mask: Value) -> Value:
        bits = emit.and_(emit.splat(used_mask, _NIBBLE), words([1 << b for b in range(_NIBBLE)]))
        return emit.select(emit.icmp_unsigned("==", bits, words(None)), scores, _FLOATS(float("inf")))

    used_mask = emit.zext(emit.read(I16, mask_address), I32)
    remaining = exclude(used_mask)
    b = emit.zext(_find_lane(emit, remaining, _reduce_minimum(emit, remaining)), I32)
    used_mask = emit.or_(used_mask, emit.shl(I32(1), b))
    emit.write(emit.trunc(used_mask, I16), mask_address)
    emit.write(_reduce_minimum(emit, exclude(used_mask)), emit.offset(minima, bucket, 4))
    emit.write(_reduce_minimum(emit, emit.read(Vector(F32, _BUCKETS), minima)), best)

    b = emit.zext(b, I64)
    k = emit.offset(emit.offset(a, b, _NIBBLE), c, _NIBBLE**2)
    negative = emit.fcmp_ordered("<", emit.fadd(by_a, emit.read(F32, emit.offset(by_b, b, 4))), F32(0))
    return emit.select(negative, emit.xor(k, I64(MIRROR)), k)


@jit_helper
def _get_floats(address: int, offset: int) -> Any:
    return as_pointer(address + 4 * offset, np.float32)


@cache
def _build_beam_worker(dim: int) -> Worker:
    def run_tasks(address: int) -> None:
        v = as_pointer(address + JOB_HEADER_BYTES, np.int64)
        residuals, costs, L, scales, codewords, nibble_terms, energies, bucket_energies = v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]  # fmt: skip  # noqa: E501
        paths, row_count, width, position_count = as_pointer(v[8], np.int64), v[9], v[10], v[11]
        n, table = position_count * dim, _BUCKETS * _NIBBLE
        memory, states = allocate_scratch(
            4 * (width * (_STATE_FLOATS + _BUCKETS // 2 + 2 * n + 2 * position_count + 2) + dim)
        )
        used_masks = states + 4 * width * _STATE_FLOATS
        current = used_masks + 2 * width * _BUCKETS
        updated = current + 4 * width * n
        history = updated + 4 * width * n
        backpointers, h = as_pointer(history, np.int32), history + 4 * width * (2 * position_count + 2)
        base, best = _get_floats(h, -2 * width), _get_floats(h, -width)

        task = claim_task(address)
        while task * _TASK_ROWS < row_count:
            for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, row_count)):
                cost, start = _get_floats(costs, row * width), _get_floats(residuals, row * width * n)
                for j in range(width * n):
                    _get_floats(current, 0)[j] = start[j]
                for i in range(position_count - 1, -1, -1):
                    s, first_column = _get_floats(scales, row * position_count)[i], i * dim
                    for j in range(width * _BUCKETS):
                        as_pointer(used_masks, np.uint16)[j] = 0
                    for beam in range(width):
                        r, squared_norm = _get_floats(current, beam * n + first_column), np.float32(0)
                        for j in range(dim):
                            factor = _get_floats(L, (first_column + j) * n + first_column)
                            total = np.float32(0)
                            for column in range(dim):
                                total += factor[column] * r[column]
                            _get_floats(h, 0)[j] = total
                            squared_norm += r[j] * r[j]
                        base[beam] = cost[beam] + squared_norm
                        state = states + 4 * beam * _STATE_FLOATS
                        best[beam] = _score_all(dim, (nibble_terms, energies + 4 * i * table, s, h, state))

                    for beam in range(width):
                        parent, lowest = 0, base[0] + s * best[0]
                        for other in range(1, width):
                            total = base[other] + s * best[other]
                            parent, lowest = (other, total) if total < lowest else (parent, lowest)
                        state = states + 4 * parent * _STATE_FLOATS
                        parent_masks = used_masks + 2 * parent * _BUCKETS
                        energy, best_address = bucket_energies + 4 * i * table, h + 4 * (parent - width)
                        k = _pop_best((energy, s, state, parent_masks, best_address))
                        cost[beam] = lowest
                        backpointers[2 * (i * width + beam)] = parent
                        backpointers[2 * (i * width + beam) + 1] = k
                        _subtract_codeword(
                            dim,
                            (
                                current + 4 * parent * n,
                                updated + 4 * beam * n,
                                L + 4 * first_column * n,
                                n,
                                first_column,
                                codewords + 4 * k * dim,
                                s,
                            ),
                        )
                    current, updated = updated, current

                for beam in range(width):
                    path, parent = (row * width + beam) * (position_count + 1), beam
                    for i in range(position_count):
                        paths[path + i] = backpointers[2 * (i * width + parent) + 1]
                        parent = backpointers[2 * (i * width + parent)]
                    paths[path + position_count] = parent
            task = claim_next_task(address)
        release_scratch(memory)

    return Worker(run_tasks, f"beam_{dim}")


@vector_intrinsic(constant_count=1)
def _subtract_codeword(
    emit: Emitter,
    dim: int,
    source: Value,
    result: Value,
    L: Value,
    n: Value,
    count: Value,
    c: Value,
    s: Value,
) -> None:
    """Set result[:count] = source − s · cᵀL. The last vector also overwrites unused entries."""
    lanes = 8 if dim > 5 else 4  # stays inside the row, which has at least `count + dim` entries
    floats = Vector(F32, lanes)
    weights = [emit.splat(emit.fmul(emit.fneg(s), emit.read(F32, c, 4 * j)), lanes) for j in range(dim)]
    with emit.loop(I64(0), emit.udiv(emit.add(count, I64(lanes - 1)), I64(lanes))) as loop:
        total = emit.read(floats, emit.offset(source, loop.index, 4 * lanes))
        for j in range(dim):
            entry = emit.offset(L, emit.offset(emit.mul(loop.index, I64(lanes)), j, n), 4)
            total = emit.multiply_add(emit.read(floats, entry), weights[j], total)
        emit.write(total, emit.offset(result, loop.index, 4 * lanes))


def extend_beams(
    residuals: Tensor,
    costs: Tensor,
    L: Tensor,
    scales: Tensor,
    codewords: Tensor,
    nibble_terms: Tensor,
    a: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `beam_search.extend_beams`. `a` [positions, 2048] holds `cᵀD c` for every codeword."""
    (row_count, width), (position_count, _) = costs.shape, a.shape
    costs, paths = costs.clone(), torch.empty(row_count, width, position_count + 1, dtype=torch.int64)
    bucket_energies = a.view(position_count, _SIGNS, _NIBBLE, _NIBBLE).mT
    tensors = [
        tensor.contiguous()
        for tensor in (residuals, costs, L, scales, codewords, nibble_terms, a, bucket_energies, paths)
    ]
    job = build_job(*(tensor.data_ptr() for tensor in tensors), row_count, width, position_count)
    _build_beam_worker(codewords.shape[1]).run(ceil_div(row_count, _TASK_ROWS), torch.get_num_threads(), job)
    return paths[..., :-1], paths[..., -1], tensors[1]
