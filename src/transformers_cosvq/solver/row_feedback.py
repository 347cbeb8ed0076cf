"""Error feedback between chunks of rows, in the output-side Hessian (as in YAQA)."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cosvq_kernels.layout import ceil_div

from .codebook import AnyCodebook
from .error_feedback import assign_indices
from .joint_update import run_sweep
from .output_metric import OutputMetric
from .problem import Problem
from .scales import reconstruct_weights
from .settings import SolverSettings

_MAX_CHUNK_FLOATS = 1 << 26
_SWEEP_COPIES = 8  # of a chunk's weights; beam search holds one copy per hypothesis
_MIN_FEEDBACK_CHUNKS = 8  # a chunk's errors are fed back only to later chunks


def compute_row_order(W: Tensor, metric: OutputMetric) -> Tensor:
    """Return the row indices in order of descending expected cost."""
    return (metric.diagonal * W.square().mean(1)).argsort(descending=True, stable=True)


def solve_chunks(
    problem: Problem,
    metric: OutputMetric,
    row_order: Tensor,
    group: int,
    codebook: AnyCodebook,
    options: SolverSettings,
    solve_chunk: Callable[[Problem, Tensor], Sequence[Tensor]],
) -> tuple[Tensor, Tensor]:
    """Solve chunks of rows in `row_order`, and return the indices and scales of all rows.

    Each chunk's target compensates for the errors of earlier chunks, so its rows are independent.
    `solve_chunk(chunk, rows)` gets that problem and its row indices, and returns its indices and scales.
    """
    W = problem.W
    copy_count = max(options.beam_width, _SWEEP_COPIES)
    min_chunk_count = _MIN_FEEDBACK_CHUNKS if metric.V.numel() else 1
    chunk_count = max(min_chunk_count, ceil_div(W.numel() * copy_count, _MAX_CHUNK_FLOATS))

    projected_errors, solved_count, solutions = W.new_zeros(metric.V.shape[1], W.shape[1]), 0, []
    for rows in row_order.chunk(chunk_count):
        target = W[rows] + metric.compute_error_feedback(rows, row_order[solved_count:], projected_errors)
        k, s = solve_chunk(replace(problem, W=target), rows)
        projected_errors += metric.project_errors(rows, reconstruct_weights(k, s, group, codebook) - W[rows])
        solutions.append((k, s))
        solved_count += len(rows)
    indices, scales = (torch.cat(chunks)[row_order.argsort()] for chunks in zip(*solutions, strict=True))
    return indices, scales


def solve_rows(
    problem: Problem, scales: Tensor, group: int, codebook: AnyCodebook, options: SolverSettings
) -> tuple[Tensor, Tensor]:
    """Return the indices and scales of independent rows: error feedback from `scales`, then joint sweeps."""
    indices = assign_indices(problem, scales, group, codebook, options.beam_width)
    for _ in range(options.sweeps):
        indices, scales = run_sweep(problem.W, problem.G, indices, scales, group, codebook, options)
    return indices, scales
