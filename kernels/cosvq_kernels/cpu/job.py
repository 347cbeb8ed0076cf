"""What the CPU's `linear` kernels share: the job's arguments, its division into tasks, and the output."""

from array import array
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..layout import TILE_ROWS, Layout, ceil_div
from ..packed import PackedMatrix
from .floats import ZEROS, read_floats, write_floats
from .ir import as_pointer
from .workers import JOB_HEADER_BYTES, Worker, build_job, jit_helper

BLOCK_TOKENS = 32  # tokens that share one pass over the weights
_TASKS_PER_THREAD = 4  # for load balancing
_MIN_PARALLEL_PRODUCTS = 1 << 17  # below this, waking threads costs more than it saves


class Job(NamedTuple):
    """The arguments of a worker. The addresses of a format's additional tensors follow these."""

    element_size: int  # of x and y
    bias_element_size: int
    token_count: int
    rows: int
    columns: int
    rotation: int
    step_count: int
    tile_count: int
    group_positions: int
    task_tiles: int
    task_count: int
    # Addresses
    x: int
    y: int
    bias: int
    indices: int
    codebook: int
    scales: int
    column_scale: int


class LinearLauncher:
    """Runs `worker` on contiguous operands with the shapes and dtypes of those given here."""

    def __init__(self, worker: Worker, x: Tensor, layout: Layout, bias: Tensor | None) -> None:
        token_count = x.numel() // layout.columns
        is_parallel = token_count * layout.rows * layout.columns >= _MIN_PARALLEL_PRODUCTS
        thread_count = torch.get_num_threads() if is_parallel else 1
        # A task is one block of tokens by a range of tiles.
        block_count = ceil_div(token_count, BLOCK_TOKENS)
        task_tiles = ceil_div(
            layout.tile_count, ceil_div(thread_count * _TASKS_PER_THREAD, max(block_count, 1))
        )
        task_count = block_count * ceil_div(layout.tile_count, task_tiles)
        self._output_shape = (*x.shape[:-1], layout.rows)
        element_sizes = x.element_size(), ZEROS if bias is None else bias.element_size()
        sizes = (
            layout.rows,
            layout.columns,
            layout.rotation,
            layout.step_count,
            layout.tile_count,
            layout.group_positions,
        )
        self._job = build_job(*element_sizes, token_count, *sizes, task_tiles, task_count)
        self._run = partial(worker.run, task_count, thread_count)

    def run(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
        y = x.new_empty(*self._output_shape)  # faster to parse than a tuple
        addresses = [x.data_ptr(), y.data_ptr(), 0 if bias is None else bias.data_ptr()]
        for tensor in matrix.tensors:
            addresses.append(tensor.data_ptr())
        self._run(self._job + array("q", addresses))
        return y


@jit_helper
def read_job(address: int) -> Job:
    v = as_pointer(address + JOB_HEADER_BYTES, np.int64)
    return Job(v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7], v[8], v[9], v[10], v[11], v[12], v[13], v[14], v[15], v[16], v[17])  # fmt: skip  # noqa: E501


@jit_helper
def get_task_range(job: Job, task: int) -> tuple[int, int, int, int]:
    """Return (first token, token count, first tile, end tile) of `task`."""
    block, tile_range = divmod(task, -(-job.tile_count // job.task_tiles))
    token, tile = block * BLOCK_TOKENS, tile_range * job.task_tiles
    return token, min(BLOCK_TOKENS, job.token_count - token), tile, min(tile + job.task_tiles, job.tile_count)


@jit_helper
def write_output(job: Job, token: int, tile: int, sums: int, plane_count: int, scratch: int) -> None:
    """Add the bias and the float32 `sums` [plane_count, 32] of `tile`, and store all but padding rows."""
    row = tile * TILE_ROWS
    count = min(TILE_ROWS, job.rows - row)
    read_floats(job.bias + row * job.bias_element_size, job.bias_element_size, scratch, count)
    totals = as_pointer(scratch, np.float32)
    for plane in range(plane_count):
        plane_sums = as_pointer(sums + 4 * plane * TILE_ROWS, np.float32)
        for i in range(count):
            totals[i] += plane_sums[i]
    write_floats(scratch, job.y + (token * job.rows + row) * job.element_size, job.element_size, count)
