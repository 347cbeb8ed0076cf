"""Initial index assignment: error feedback along each row (block LDLQ, as in GPTQ), with beam search."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cosvq_kernels.beam_search import extend_beams
from cosvq_kernels.chained_search import ChainedCodebook, backtrack_best_path, extend_chained_beams
from cosvq_kernels.layout import STEP_POSITIONS

from .codebook import AnyCodebook
from .problem import Problem, get_column_indices
from .scales import expand_group_scales, round_to_fp16

# GPTQ's lazy batch update: the errors of this many positions reach the remaining columns in one matmul.
_LAZY_BATCH_POSITIONS = 16
_PANEL_COLUMNS = 512


def assign_indices(
    problem: Problem, scales: Tensor, group: int, codebook: AnyCodebook, beam_width: int = 1
) -> Tensor:
    """Minimize `‖(Ŵ − W) L‖²` by beam search: scales [rows, groups] -> indices [rows, positions].

    L is lower triangular, so the last position of `problem.order` is quantized first, while all the others
    can still compensate for its error. Each row keeps its `beam_width` best hypotheses. A chained
    codebook needs a problem that was built with `chained=True`.
    """
    d, L, order = codebook.dim, problem.L, problem.order
    s = expand_group_scales(scales, group, len(order))[:, order]
    residuals = _multiply_triangular(problem.W[:, get_column_indices(order, d)], L)
    residuals = residuals[:, None].expand(-1, beam_width, -1)
    costs = torch.full((len(s), beam_width), torch.inf, device=s.device).index_fill(1, order.new_zeros(1), 0)
    rows = torch.arange(len(s), device=s.device)

    windows: list[tuple[Tensor, Tensor]] = []
    chain_length = len(order) // STEP_POSITIONS if isinstance(codebook, ChainedCodebook) else len(order)
    for start, end in _iterate_windows(len(order), chain_length):
        current, remaining = slice(start * d, end * d), slice(start * d)
        operands = L[current, current], s[:, start:end]
        if isinstance(codebook, ChainedCodebook):
            if end % chain_length:
                previous = windows[-1][0][..., 0]
            else:
                # All hypotheses start a chain with zero history. They would take the same paths, and crowd
                # out the alternatives, so only the best continues.
                previous, costs[:, 1:] = torch.zeros_like(costs, dtype=torch.int64), torch.inf
            k, parents, costs = extend_chained_beams(
                residuals[..., current], costs, *operands, codebook, previous
            )
        else:
            k, parents, costs = extend_beams(residuals[..., current], costs, *operands, codebook)
        windows.append((k, parents))
        costs = costs - costs[:, :1]
        quantized = (codebook[k] * s[:, None, start:end, None]).flatten(2)
        residuals = residuals[rows[:, None], parents, remaining]
        residuals.flatten(0, 1).addmm_(quantized.flatten(0, 1), L[current, remaining], alpha=-1)
    return backtrack_best_path(windows)[:, order.argsort()]


def _iterate_windows(position_count: int, chain_length: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) of every lazy batch, last first. No batch spans two chains."""
    for chain_end in range(position_count, 0, -chain_length):
        chain_start = chain_end - chain_length
        for end in range(chain_end, chain_start, -_LAZY_BATCH_POSITIONS):
            yield max(chain_start, end - _LAZY_BATCH_POSITIONS), end


def _multiply_triangular(W: Tensor, L: Tensor) -> Tensor:
    """Return `W L` for a lower triangular L, skipping the zero blocks."""
    starts = range(0, len(L), _PANEL_COLUMNS)
    return torch.cat([W[:, start:] @ L[start:, start : start + _PANEL_COLUMNS] for start in starts], 1)


def compute_initial_scales(problem: Problem, group: int, codebook: AnyCodebook) -> Tensor:
    """Return scales [rows, groups] that fit each group's RMS, plus the variance that error feedback adds."""
    W, group_size = problem.W, group * codebook.dim
    padding = (0, -W.shape[1] % group_size)
    square_sums = torch.nn.functional.pad(W.square(), padding).unflatten(1, (-1, group_size)).sum(2)
    column_counts = (
        torch.nn.functional.pad(W.any(0).float(), padding).view(-1, group_size).sum(1).clamp(min=1)
    )
    unit_scale, distortion = codebook.gaussian_fit
    variance = square_sums / column_counts * (1 + distortion * problem.feedback_variance)
    return round_to_fp16(unit_scale * variance.sqrt())
