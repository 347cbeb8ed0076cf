"""The SIMD kernel: weights decoded by byte shuffles (`decoders.py`) and multiplied with int8 activations.

Every decoded byte is `value + 63.5`: unsigned, as the multiply instructions require. The zero point 63.5 adds
`63.5 · Σx` to every row, which is computed once per token and subtracted.

BF16 activations are quantized to one int8 plane, with a scale per chunk of steps. Other dtypes get a second
plane for the residual, about 15 bits in total. A *vector* is one plane of one token.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numba import types

from ..codebook import LEVELS_PER_UNIT, MAX_MAGNITUDE
from ..layout import MICROTILE_BYTES, STEP_POSITIONS, TILE_ROWS
from .decoders import DECODER_BYTES, build_decoder
from .floats import BFLOAT16, compute_absmax_scale
from .ir import F16, F32, I8, I16, I32, I64, Emitter, Value, Vector, as_pointer, vector_intrinsic
from .job import BLOCK_TOKENS, get_task_range, read_job, write_output
from .targets import TARGETS, Target
from .transform import transform_input
from .workers import Worker, allocate_scratch, claim_next_task, claim_task, release_scratch

_CHUNK_STEPS = 16
_PREFETCH_BYTES = 4096
_INT8_MAX = 127


@vector_intrinsic(constant_count=2, returns=types.int32)
def _quantize_step(
    emit: Emitter, target: str, dim: int, values: Value, quantized: Value, scale: Value
) -> Value:
    """Quantize one step's `values` with `scale`, and replace them with the residual.

    Write `dim` words of four positions' bytes to `quantized`, then one word that initializes a row's two
    16-bit sums to minus the integer part of their zero-point term. Return twice the remaining term.
    """
    count = STEP_POSITIONS * dim
    x = emit.read(Vector(F32, count), values)
    codes = emit.fmul(x, emit.splat(emit.fdiv(F32(1), scale), count))
    codes = emit.call_intrinsic(f"rint.v{count}f32", x.type, codes)
    emit.write(emit.multiply_add(codes, emit.splat(emit.fneg(scale), count), x), values)
    integers = emit.fptosi(codes, Vector(I32, count))
    by_coordinate = [position * dim + j for j in range(dim) for position in range(STEP_POSITIONS)]
    emit.write(emit.permute(emit.trunc(integers, Vector(I8, count)), by_coordinate), quantized)

    remaining = I32(0)
    for pair in range(2):
        half = emit.permute(integers, list(range(pair * 2 * dim, (pair + 1) * 2 * dim)))
        zero_point_sum = emit.mul(
            emit.call_intrinsic(f"vector.reduce.add.v{2 * dim}i32", I32, half), I32(int(2 * MAX_MAGNITUDE))
        )
        if not TARGETS[target].has_dot:
            emit.write(
                emit.trunc(emit.neg(emit.ashr(zero_point_sum, I32(1))), I16), quantized, count + 2 * pair
            )
            zero_point_sum = emit.and_(zero_point_sum, I32(1))
        remaining = emit.add(remaining, zero_point_sum)
    return remaining


@vector_intrinsic(constant_count=3)
def _prepare_tables(
    emit: Emitter, target: str, format_name: str, dim: int, levels: Value, decoder_scratch: Value
) -> None:
    build_decoder(emit, TARGETS[target], format_name, dim, decoder_scratch).prepare_tables(levels)


def _add_products(
    emit: Emitter,
    target: Target,
    dim: int,
    weights: Iterable[list[Value]],
    operands: list[tuple[Value, list[Value]]],
) -> None:
    """Multiply decoded `weights` by one step of every vector.

    `operands` holds, per vector, the address of its words and the address of every register's int32 totals.
    """
    integers = Vector(I32, target.width // 4)

    def broadcast_word(words: Value, j: int, element: Any) -> Value:
        repeated = emit.splat(emit.read(I32, words, 4 * j), integers.count)
        return emit.bitcast(repeated, Vector(element, 8 * target.width // element.width))

    # Intermediate 16-bit sums may wrap around, but the format's limits keep the final sum in range.
    sums = [
        [integers(None) if target.has_dot else broadcast_word(words, dim, I16)] * len(totals)
        for words, totals in operands
    ]
    for j, registers in enumerate(weights):
        for (words, _), vector_sums in zip(operands, sums, strict=True):
            x = broadcast_word(words, j, I8)
            vector_sums[:] = (
                target.add_products(emit, *pair, x) for pair in zip(vector_sums, registers, strict=True)
            )
    for (_, totals), vector_sums in zip(operands, sums, strict=True):
        for total, register_sum in zip(totals, vector_sums, strict=True):
            emit.write(emit.add(emit.read(integers, total), target.widen(emit, register_sum)), total)


@vector_intrinsic(constant_count=4)
def _multiply_tile(
    emit: Emitter,
    target_name: str,
    format_name: str,
    dim: int,
    fused_vector_count: int,  # `vector_count` to multiply every register as soon as it is decoded, or 0
    vector_count: Value,
    quantized: Value,  # [steps, vectors, d + 1] words
    chunk_parameters: Value,  # [chunks, vectors, 2] float32: a chunk's scale and zero-point term
    sums: Value,  # out: [vectors, TILE_ROWS] float32
    microtiles: Value,
    decoder_scratch: Value,
    totals: Value,  # scratch: [vectors, TILE_ROWS] int32
    scales: Value,
    scale_stride: Value,  # bytes between the scales of consecutive chunks
    step_count: Value,
    chunk_count: Value,
    chunk_steps: Value,
) -> None:
    target = TARGETS[target_name]
    decoder = build_decoder(emit, target, format_name, dim, decoder_scratch)
    vector_count = I64(fused_vector_count) if fused_vector_count else vector_count
    lane_count, step_bytes = target.width // 4, 4 * (dim + 1)
    floats, integers = Vector(F32, lane_count), Vector(I32, lane_count)
    # Rows half a tile apart share a byte of high nibbles.
    passes = [[row, row + TILE_ROWS // 2] for row in range(0, TILE_ROWS // 2, lane_count)]

    def get_row_address(base: Value, vector: Value, row: int) -> Value:
        return emit.offset(emit.offset(base, vector, 4 * TILE_ROWS), 4 * row)

    def get_addresses(step: Value, vector: Value, rows: list[int]) -> tuple[Value, list[Value]]:
        words = emit.offset(quantized, emit.offset(vector, step, vector_count), step_bytes)
        # Totals live in memory: LLVM then reloads each table where it is used, instead of
        # hoisting all of them out of the loop and spilling them.
        return words, [get_row_address(totals, vector, row) for row in rows]

    with emit.loop(I64(0), vector_count) as vector:
        for row in range(0, TILE_ROWS, lane_count):
            emit.write(floats(None), get_row_address(sums, vector.index, row))
            emit.write(integers(None), get_row_address(totals, vector.index, row))

    decoder.clear_history()
    with emit.loop(I64(0), chunk_count) as chunk:
        start = emit.mul(chunk.index, chunk_steps)
        with emit.loop(
            start, emit.call_intrinsic("smin.i64", I64, emit.add(start, chunk_steps), step_count)
        ) as step:
            microtile = emit.offset(microtiles, step.index, MICROTILE_BYTES)
            for line in range(0, MICROTILE_BYTES, 64):
                emit.prefetch(microtile, _PREFETCH_BYTES + line)
            for rows in passes:
                weights = decoder.decode_microtile(microtile, rows)
                if fused_vector_count:
                    operands = [
                        get_addresses(step.index, I64(vector), rows) for vector in range(fused_vector_count)
                    ]
                    _add_products(emit, target, dim, weights, operands)
                    continue
                decoded = list(weights)  # kept in registers during the loop over vectors
                with emit.loop(I64(0), vector_count) as vector:
                    _add_products(emit, target, dim, decoded, [get_addresses(step.index, vector.index, rows)])

        with emit.loop(I64(0), vector_count) as vector:
            parameters = emit.offset(
                chunk_parameters, emit.offset(vector.index, chunk.index, vector_count), 8
            )
            scale, zero_point_sum = (
                emit.splat(emit.read(F32, parameters, offset), lane_count) for offset in (0, 4)
            )
            for row in range(0, TILE_ROWS, lane_count):
                total = get_row_address(totals, vector.index, row)
                result = get_row_address(sums, vector.index, row)
                halves = emit.read(
                    Vector(F16, lane_count), emit.offset(scales, chunk.index, scale_stride), 2 * row
                )
                chunk_sum = emit.fmul(
                    emit.fsub(emit.sitofp(emit.read(integers, total), floats), zero_point_sum), scale
                )
                emit.write(
                    emit.multiply_add(chunk_sum, emit.fpext(halves, floats), emit.read(floats, result)),
                    result,
                )
                emit.write(integers(None), total)


def build_shuffle_worker(target: str, dim: int, format_name: str = "signed") -> Worker:
    def run_tasks(address: int) -> None:
        job = read_job(address)
        plane_count = 1 if job.element_size == BFLOAT16 else 2
        grouped = job.group_positions < job.step_count * STEP_POSITIONS
        chunk_steps = job.group_positions // STEP_POSITIONS if grouped else _CHUNK_STEPS
        chunk_count = -(-job.step_count // chunk_steps)
        step_floats, step_bytes = STEP_POSITIONS * dim, 4 * (dim + 1)
        max_vector_count = plane_count * min(job.token_count, BLOCK_TOKENS)
        input_bytes = (
            max_vector_count * (job.step_count * step_bytes + 8 * chunk_count)
            + 8 * job.step_count * step_floats
        )
        memory, sums = allocate_scratch(8 * max_vector_count * TILE_ROWS + DECODER_BYTES + input_bytes)
        scratch = sums + 4 * max_vector_count * TILE_ROWS
        decoder_scratch = scratch + 4 * max_vector_count * TILE_ROWS
        rotated = decoder_scratch + DECODER_BYTES
        quantized = rotated + 8 * job.step_count * step_floats
        chunk_parameters = quantized + max_vector_count * job.step_count * step_bytes
        _prepare_tables(target, format_name, dim, (job.codebook, decoder_scratch))

        prepared_token = -1
        task = claim_task(address)
        while task < job.task_count:
            first_token, token_count, first_tile, end_tile = get_task_range(job, task)
            vector_count = token_count * plane_count
            for vector in range(vector_count if first_token != prepared_token else 0):
                if vector % plane_count == 0:
                    transform_input(
                        job, first_token + vector // plane_count, rotated, job.step_count * step_floats
                    )
                for chunk in range(chunk_count):
                    start, stop = chunk * chunk_steps, min((chunk + 1) * chunk_steps, job.step_count)
                    scale = compute_absmax_scale(
                        rotated + 4 * start * step_floats, (stop - start) * step_floats, _INT8_MAX
                    )
                    zero_point_sum = 0
                    for step in range(start, stop):
                        words = quantized + (step * vector_count + vector) * step_bytes
                        zero_point_sum += _quantize_step(
                            target, dim, (rotated + 4 * step * step_floats, words, scale)
                        )
                    parameters = as_pointer(
                        chunk_parameters + 8 * (chunk * vector_count + vector), np.float32
                    )
                    parameters[0], parameters[1] = scale / np.float32(LEVELS_PER_UNIT), zero_point_sum / 2
            prepared_token = first_token

            for tile in range(first_tile, end_tile):
                operands = (
                    vector_count,
                    quantized,
                    chunk_parameters,
                    sums,
                    job.indices + tile * job.step_count * MICROTILE_BYTES,
                    decoder_scratch,
                    scratch,
                    job.scales + 2 * tile * TILE_ROWS,
                    2 * job.tile_count * TILE_ROWS if grouped else 0,
                    job.step_count,
                    chunk_count,
                    chunk_steps,
                )
                if vector_count == 1:
                    _multiply_tile(target, format_name, dim, 1, operands)
                elif vector_count == 2:
                    _multiply_tile(target, format_name, dim, 2, operands)
                else:
                    _multiply_tile(target, format_name, dim, 0, operands)
                for token in range(token_count):
                    write_output(
                        job,
                        first_token + token,
                        tile,
                        sums + 4 * token * plane_count * TILE_ROWS,
                        plane_count,
                        scratch,
                    )
            task = claim_next_task(address)
        release_scratch(memory)

    return Worker(run_tasks, f"shuffle_{format_name}_{target}_{dim}")
