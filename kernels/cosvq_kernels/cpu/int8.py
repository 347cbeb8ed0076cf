"""The kernel for int8 weights, which multiplies them with int16 activations.

The kernel is memory-bound, so int16 costs no more than int8 and its rounding error is negligible.
A register holds the four weights of a step for several rows. Shifts unpack it into two registers of
16-bit pairs: the even columns and the odd columns.
"""

import numpy as np

from ..layout import MICROTILE_INDICES, STEP_POSITIONS, TILE_ROWS
from .floats import compute_absmax_scale, half_to_float
from .ir import F32, I16, I32, I64, Emitter, Value, Vector, as_pointer, vector_intrinsic
from .job import BLOCK_TOKENS, get_task_range, read_job, write_output
from .targets import TARGETS, multiply_words_portable
from .transform import transform_input
from .workers import Worker, allocate_scratch, claim_next_task, claim_task, jit_helper, release_scratch

_INT16_MAX = 32767
_CHUNK_STEPS = 128  # the sum of their 512 products fits 32 bits
_PREFETCH_BYTES = 4096
_PORTABLE_WIDTH = 16
_STEP_BYTES = 2 * STEP_POSITIONS


@jit_helper
def _quantize_token(source: int, destination: int, step_count: int, scale: float) -> None:
    """Write `source / scale` as int16, with the columns of every step in the order 0, 2, 1, 3."""
    values = as_pointer(source, np.float32)
    quantized = as_pointer(destination, np.int16)
    inverse = np.float32(1) / scale
    for i in range(0, step_count * STEP_POSITIONS, STEP_POSITIONS):
        quantized[i] = np.int16(np.rint(values[i] * inverse))
        quantized[i + 1] = np.int16(np.rint(values[i + 2] * inverse))
        quantized[i + 2] = np.int16(np.rint(values[i + 1] * inverse))
        quantized[i + 3] = np.int16(np.rint(values[i + 3] * inverse))


@vector_intrinsic(constant_count=2)
def _multiply_tile(
    emit: Emitter,
    target: str,
    token_count: int,
    quantized: Value,  # [tokens, steps, 4] int16
    sums: Value,  # out: [tokens, TILE_ROWS] float32
    microtiles: Value,
    step_count: Value,
    chunk_count: Value,
) -> None:
    width = TARGETS[target].width if target in TARGETS else _PORTABLE_WIDTH
    multiply_words = TARGETS[target].multiply_words if target in TARGETS else multiply_words_portable
    lane_count = width // 4
    words, integers, floats = Vector(I16, 2 * lane_count), Vector(I32, lane_count), Vector(F32, lane_count)
    # Eight accumulators leave enough registers for the operands.
    pass_rows = min(TILE_ROWS, lane_count * 8 // token_count)
    for first_row in range(0, TILE_ROWS, pass_rows):
        rows = range(first_row, first_row + pass_rows, lane_count)
        offsets = {
            (row, token): 4 * (token * TILE_ROWS + row) for row in rows for token in range(token_count)
        }
        for offset in offsets.values():
            emit.write(floats(None), sums, offset)
        with emit.loop(I64(0), chunk_count) as chunk:
            start = emit.mul(chunk.index, I64(_CHUNK_STEPS))
            totals = {key: emit.allocate_variable(integers(None)) for key in offsets}
            with emit.loop(
                start, emit.call_intrinsic("smin.i64", I64, emit.offset(start, _CHUNK_STEPS), step_count)
            ) as step:
                microtile = emit.offset(microtiles, step.index, MICROTILE_INDICES)
                for line in range(0, MICROTILE_INDICES if first_row == 0 else 0, 64):
                    emit.prefetch(microtile, _PREFETCH_BYTES + line)
                for parity in range(2):
                    weights = {row: emit.read(words, microtile, STEP_POSITIONS * row) for row in rows}
                    for token in range(token_count):
                        address = emit.offset(
                            quantized, emit.offset(step.index, token, step_count), _STEP_BYTES
                        )
                        x = emit.bitcast(emit.splat(emit.read(I32, address, 4 * parity), lane_count), words)
                        for row, packed in weights.items():
                            pairs = emit.ashr(packed if parity else emit.shl(packed, words(8)), words(8))
                            total = totals[row, token]
                            emit.store(emit.add(emit.load(total), multiply_words(emit, pairs, x)), total)
            for key, offset in offsets.items():
                chunk_sum = emit.sitofp(emit.load(totals[key]), floats)
                emit.write(emit.fadd(emit.read(floats, sums, offset), chunk_sum), sums, offset)


def build_int8_worker(target: str) -> Worker:
    def run_tasks(address: int) -> None:
        job = read_job(address)
        columns, token_bytes = job.step_count * STEP_POSITIONS, job.step_count * _STEP_BYTES
        memory, sums = allocate_scratch(
            4 * (BLOCK_TOKENS + 2) * TILE_ROWS + BLOCK_TOKENS * (4 + token_bytes) + 8 * columns
        )
        scratch = sums + 4 * BLOCK_TOKENS * TILE_ROWS
        scales = as_pointer(scratch + 4 * TILE_ROWS, np.float32)
        token_scales = as_pointer(scratch + 8 * TILE_ROWS, np.float32)
        rotated = scratch + 8 * TILE_ROWS + 4 * BLOCK_TOKENS
        quantized = rotated + 8 * columns

        prepared_token = -1
        task = claim_task(address)
        while task < job.task_count:
            first_token, token_count, first_tile, end_tile = get_task_range(job, task)
            for token in range(token_count if first_token != prepared_token else 0):
                transform_input(job, first_token + token, rotated, columns)
                token_scales[token] = compute_absmax_scale(rotated, columns, _INT16_MAX)
                _quantize_token(rotated, quantized + token * token_bytes, job.step_count, token_scales[token])
            prepared_token = first_token

            for tile in range(first_tile, end_tile):
                weights = (
                    job.indices + tile * job.step_count * MICROTILE_INDICES,
                    job.step_count,
                    -(-job.step_count // _CHUNK_STEPS),
                )
                processed = 0
                while processed < token_count:
                    inputs = (quantized + processed * token_bytes, sums + 4 * processed * TILE_ROWS)
                    if token_count - processed >= 4:
                        _multiply_tile(target, 4, inputs + weights)
                        processed += 4
                    elif token_count - processed >= 2:
                        _multiply_tile(target, 2, inputs + weights)
                        processed += 2
                    else:
                        _multiply_tile(target, 1, inputs + weights)
                        processed += 1
                halves = as_pointer(job.scales + 2 * tile * TILE_ROWS, np.uint16)
                for row in range(TILE_ROWS):
                    scales[row] = half_to_float(halves[row])
                for token in range(token_count):
                    token_sums = sums + 4 * token * TILE_ROWS
                    totals, scale = as_pointer(token_sums, np.float32), token_scales[token]
                    for row in range(TILE_ROWS):
                        totals[row] *= scales[row] * scale
                    write_output(job, first_token + token, tile, token_sums, 1, scratch)
            task = claim_next_task(address)
        release_scratch(memory)

    return Worker(run_tasks, f"int8_{target}")
