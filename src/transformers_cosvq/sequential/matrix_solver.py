"""Runs the solver on one matrix, with its rows sharded across the processes of a run."""

from dataclasses import replace

from torch import Tensor

from cosvq_kernels import FREE, Layout, PackedMatrix, get_format

from ..runtime.distributed import SINGLE_PROCESS, DistributedContext
from ..solver.codebook import AnyCodebook, Codebook
from ..solver.error_feedback import compute_initial_scales
from ..solver.output_metric import OutputMetric
from ..solver.packing import build_default_codebook, pack_matrix
from ..solver.paper_recipe import compute_normalization_scales, prepare_paper_problem
from ..solver.problem import Problem, Statistics, prepare_problem
from ..solver.row_feedback import compute_row_order, solve_chunks, solve_rows
from ..solver.settings import SolverSettings


def quantize_matrix(
    weight: Tensor,
    statistics: Statistics,
    column_scale: Tensor,
    layout: Layout,
    options: SolverSettings,
    metric: OutputMetric | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> PackedMatrix:
    """Quantize a float32 `weight` with the default recipe. `column_scale` is from `compute_column_scale`."""
    problem = prepare_problem(weight, statistics, column_scale, layout, options)
    levels, codebook = build_default_codebook(options.codebook, layout.dim, weight.device)
    metric, group = metric or OutputMetric.identity(weight), layout.group_positions
    indices, scales = solve_problem(problem, metric, group, codebook, options, distributed)
    return pack_matrix(get_format(options.codebook), layout, indices, scales, levels, column_scale)


def quantize_with_paper_recipe(
    weight: Tensor,
    G: Tensor,
    codewords: Tensor,
    layout: Layout,
    options: SolverSettings,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> PackedMatrix:
    """Quantize a float32 `weight` with the paper's recipe, for the Hessian G and FP16 `codewords`."""
    row_scale, column_scale = map(distributed.broadcast, compute_normalization_scales(weight))
    problem = prepare_paper_problem(weight, G, column_scale, layout, options.damping)
    codebook, group = Codebook(codewords.float()), layout.group_positions
    initial_scales = row_scale[:, None].expand(-1, layout.group_count)
    indices, scales = solve_problem(
        problem, OutputMetric.identity(weight), group, codebook, options, distributed, initial_scales
    )
    return pack_matrix(FREE, layout, indices, scales, codewords, column_scale.half())


def solve_problem(
    problem: Problem,
    metric: OutputMetric,
    group: int,
    codebook: AnyCodebook,
    options: SolverSettings,
    distributed: DistributedContext = SINGLE_PROCESS,
    initial_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return indices [rows, positions] and scales [rows, groups], identical in every process."""

    def solve_chunk(chunk: Problem, rows: Tensor) -> list[Tensor]:
        s = compute_initial_scales(chunk, group, codebook) if initial_scales is None else initial_scales[rows]

        def solve_shard(shard: slice) -> tuple[Tensor, Tensor]:
            return solve_rows(replace(chunk, W=chunk.W[shard]), s[shard], group, codebook, options)

        return distributed.map_row_shards(solve_shard, len(rows))

    row_order = distributed.broadcast(compute_row_order(problem.W, metric))
    return solve_chunks(problem, metric, row_order, group, codebook, options, solve_chunk)
