"""The `shortlist` kernel. A row's scores stay in the L1 cache."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from ..layout import ceil_div
from .ir import F32, I1, I32, I64, Emitter, Value, Vector, as_pointer, vector_intrinsic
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

_TASK_ROWS = 32
_PASS_ROWS = 4  # rows that share one load of the codewords
_LANES = 16
_BUCKETS = 64  # codeword k belongs to bucket k % _CLASSES


@vector_intrinsic(constant_count=1)
def _compute_dot_products(
    emit: Emitter, dim: int, columns: Value, count: Value, h: Value, products: Value
) -> None:
    """Set products[row, k] = 2 c_kᵀh[row] for `_PASS_ROWS` rows; `columns` holds 2 c as [d, K]."""
    floats = Vector(F32, _LANES)
    with emit.loop(I64(0), emit.udiv(count, I64(_LANES))) as loop:
        first = emit.mul(loop.index, I64(_LANES))
        totals = [floats(-0.0)] * _PASS_ROWS
        for j in range(dim):
            column = emit.read(floats, emit.offset(columns, emit.offset(first, j, count), 4))
            for row in range(_PASS_ROWS):
                value = emit.splat(emit.read(F32, h, 4 * (row * dim + j)), _LANES)
                totals[row] = emit.multiply_add(column, value, totals[row])
        for row, total in enumerate(totals):
            emit.write(total, emit.offset(products, emit.offset(first, row, count), 4))


@vector_intrinsic()
def _compute_bucket_minima(
    emit: Emitter,
    a: Value,
    products: Value,
    count: Value,
    scale: Value,
    mask: Value,
    scores: Value,
    minima: Value,
) -> None:
    """Set scores[k] = a_k · scale − (products[k] & mask), and `minima` to the minimum of every bucket."""
    floats, words = Vector(F32, _BUCKETS), Vector(I32, _BUCKETS)
    lowest = emit.allocate_variable(floats(float("inf")))
    with emit.loop(I64(0), emit.udiv(count, I64(_BUCKETS))) as loop:
        energy, product, score = (
            emit.offset(base, loop.index, 4 * _BUCKETS) for base in (a, products, scores)
        )
        b = emit.bitcast(
            emit.and_(emit.read(words, product), emit.splat(emit.trunc(mask, I32), _BUCKETS)), floats
        )
        value = emit.multiply_add(emit.read(floats, energy), emit.splat(scale, _BUCKETS), emit.fneg(b))
        emit.write(value, score)
        best = emit.load(lowest)
        emit.store(emit.select(emit.fcmp_ordered("<", best, value), best, value), lowest)
    emit.write(emit.load(lowest), minima)


@vector_intrinsic(returns=types.int64)
def _find_best_bucket(emit: Emitter, minima: Value) -> Value:
    values = best = emit.read(Vector(F32, _BUCKETS), minima)
    while (half := best.type.count // 2) > 0:
        low, high = (emit.permute(best, list(range(first, first + half))) for first in (0, half))
        best = emit.select(emit.fcmp_ordered("<", low, high), low, high)
    matches = emit.bitcast(emit.fcmp_ordered("==", values, emit.permute(best, [0] * _BUCKETS)), I64)
    # With NaNs no lane matches, so the mask keeps the result in range.
    return emit.and_(emit.cttz(matches, I1(0)), I64(_BUCKETS - 1))


@jit_helper
def _pop_best(scores: Any, minima: int, count: int) -> int:
    """Return the codeword with the lowest score, and set that score to infinity."""
    bucket = _find_best_bucket((minima,))
    lowest = as_pointer(minima, np.float32)
    best, second_best = bucket, np.float32(np.inf)
    for k in range(count - _BUCKETS + bucket, -1, -_BUCKETS):
        best = k if scores[k] == lowest[bucket] else best
    scores[best] = np.inf
    for k in range(bucket, count, _BUCKETS):
        second_best = second_best if second_best < scores[k] else scores[k]
    lowest[bucket] = second_best
    return best


@cache
def _build_search_worker(dim: int) -> Worker:
    def run_tasks(address: int) -> None:
        v = as_pointer(address + JOB_HEADER_BYTES, np.int64)
        h = v[0]
        a = v[1]
        columns = v[2]
        scales = as_pointer(v[3], np.float32)
        result = as_pointer(v[4], np.int64)
        task_count = v[5]
        row_count = v[6]
        count = v[7]
        probe_count = v[8]
        top_k = v[9]
        mirrored = v[10]
        memory, products = allocate_scratch(4 * ((_PASS_ROWS + 1) * count + _BUCKETS + _PASS_ROWS * dim))
        scores = products + 4 * _PASS_ROWS * count
        minima = scores + 4 * count
        targets = minima + 4 * _BUCKETS
        mask = 0x7FFFFFFF if mirrored else -1

        task = claim_task(address)
        while task < task_count:
            position, row_block = divmod(task, -(-row_count // _TASK_ROWS))
            end = position * row_count + min((row_block + 1) * _TASK_ROWS, row_count)
            for first in range(position * row_count + row_block * _TASK_ROWS, end, _PASS_ROWS):
                for i in range(_PASS_ROWS * dim):
                    value = as_pointer(h, np.float32)[min(first * dim + i, end * dim - 1)]
                    as_pointer(targets, np.float32)[i] = value
                _compute_dot_products(dim, (columns, count, targets, products))
                for row in range(first, min(first + _PASS_ROWS, end)):
                    b = products + 4 * (row - first) * count
                    for probe in range(row * probe_count, (row + 1) * probe_count):
                        _compute_bucket_minima(
                            (a + 4 * position * count, b, count, scales[probe], mask, scores, minima)
                        )
                        for rank in range(top_k):
                            k = _pop_best(as_pointer(scores, np.float32), minima, count)
                            negated = mirrored and as_pointer(b, np.float32)[k] < 0
                            result[probe * top_k + rank] = k + count if negated else k
            task = claim_next_task(address)
        release_scratch(memory)

    return Worker(run_tasks, f"search_{dim}")


def shortlist(h: Tensor, a: Tensor, codewords: Tensor, scales: Tensor, top_k: int, mirrored: bool) -> Tensor:
    """See `cosvq_kernels.shortlist`."""
    position_count, row_count, probe_count = scales.shape
    count, dim = codewords.shape
    result = h.new_empty((position_count, row_count, probe_count, top_k), dtype=torch.int64)
    tensors = (h, a, (2 * codewords).T.contiguous(), scales, result)
    task_count = position_count * ceil_div(row_count, _TASK_ROWS)
    sizes = (task_count, row_count, count, probe_count, top_k, mirrored)
    job = build_job(*(tensor.data_ptr() for tensor in tensors), *sizes)
    _build_search_worker(dim).run(task_count, torch.get_num_threads(), job)
    return result
