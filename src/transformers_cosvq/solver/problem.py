"""Builds the solver's problem from a weight and its Hessian: damping, incoherence processing, act_order."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cosvq_kernels import CHAINED, Layout
from cosvq_kernels.layout import STEP_POSITIONS
from cosvq_kernels.rotation import rotate

from .curvature import get_diagonal_blocks
from .scales import round_to_fp16
from .settings import SolverSettings

_MAX_COLUMN_RATIO = 64.0
_ACTIVATION_EXPONENT = 0.15
_SAMPLE_SIZE_DAMPING = 1.5  # multiplies columns / tokens
_PER_COLUMN_DAMPING_FRACTION = 0.25  # of the damping follows a column's diagonal entry, the rest the median
# Relative to the mean diagonal. With less, error feedback degrades every column to fit one outlier channel.
_MIN_DAMPING = 1e-4
_ROTATION_CHUNK_ELEMENTS = 1 << 22


@dataclass
class Statistics:
    """Means over the calibration tokens, where x̃ is the layer's input in the quantized model."""

    G: Tensor  # the Hessian x̃ x̃ᵀ, [columns, columns]
    drift: Tensor | None  # (y − W x̃) x̃ᵀ for the target output y, [rows, columns]; None if y = W x̃
    token_count: int

    @property
    def tensors(self) -> list[Tensor]:
        return [self.G] if self.drift is None else [self.G, self.drift]

    def select_rows(self, rows: slice) -> "Statistics":
        return replace(self, drift=None if self.drift is None else self.drift[rows])


@dataclass
class Problem:
    """Minimize `(ŵ − w)ᵀ G (ŵ − w)` for each row w of W."""

    W: Tensor  # the target weights, [rows, n]
    G: Tensor  # the Hessian, [n, n], positive definite
    order: Tensor  # a permutation of the positions; error feedback starts from the last
    L: Tensor  # the Cholesky factor of G with its positions in that order
    feedback_variance: Tensor  # fed back into the median column, per unit of codebook distortion


def build_problem(W: Tensor, G: Tensor, d: int, act_order: bool = True, chained: bool = False) -> Problem:
    """Factorize the Hessian G, adding the smallest jitter that makes it positive definite.

    Padding makes G singular, and rounding can make it indefinite. G is modified in place, because a copy
    takes 800 MB at 14,336 columns. With `act_order`, positions are quantized in order of descending
    Hessian diagonal; otherwise from first to last. With `chained`, that is the order of the four chains,
    and each chain's positions are quantized consecutively, from first to last.
    """
    traces = get_diagonal_blocks(G[None], d)[0].diagonal(dim1=1, dim2=2).sum(1)
    chain_count = STEP_POSITIONS if chained else len(traces)
    chain_order = traces.view(-1, chain_count).sum(0).argsort(stable=True)
    if not act_order:
        chain_order = chain_order.sort(descending=True).values
    order = (
        chain_order[:, None] + torch.arange(0, len(traces), chain_count, device=G.device).flip(0)
    ).flatten()
    columns, diagonal = get_column_indices(order, d), G.diagonal().clone()
    for jitter in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0):
        G.diagonal().copy_(diagonal + jitter * diagonal.mean())
        L, failed = torch.linalg.cholesky_ex(G[columns[:, None], columns])
        if not failed:
            feedback_variance = (torch.linalg.vector_norm(L, dim=0) / L.diagonal()).square().median() - 1
            return Problem(W, G, order, L, feedback_variance)
    raise ValueError(
        f"the calibration statistics are not finite: the {len(G)} x {len(G)} Hessian has no Cholesky factor, "
        f"even with {jitter:g} times its mean diagonal added"
    )


def get_column_indices(positions: Tensor, d: int) -> Tensor:
    """Return the indices of the d columns of each of `positions`."""
    return (positions[:, None] * d + torch.arange(d, device=positions.device)).flatten()


def prepare_problem(
    weight: Tensor, statistics: Statistics, column_scale: Tensor, layout: Layout, options: SolverSettings
) -> Problem:
    """Return the problem in the scaled, rotated and padded basis (incoherence processing).

    With `statistics.drift`, the target moves toward the least-squares fit of the original model's outputs
    by the fraction `options.correction` (a GPTAQ-style correction).
    """
    c = column_scale.float()
    G, mean_diagonal = _compute_damped_hessian(statistics, c, options.damping)
    G = rotate_hessian(G, layout)
    problem = build_problem(
        rotate(weight / c, layout), G, layout.dim, chained=options.codebook == CHAINED.name
    )
    if statistics.drift is not None:
        columns = get_column_indices(problem.order, layout.dim)
        drift = rotate(statistics.drift * (options.correction * c / mean_diagonal), layout)
        problem.W[:, columns] += torch.cholesky_solve(drift[:, columns].T, problem.L).T
    return problem


def _compute_damped_hessian(statistics: Statistics, c: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """Return the damped Hessian for column scales c, divided by its mean diagonal, and that divisor."""
    G = (statistics.G * c).mul_(c[:, None])
    mean_diagonal = G.diagonal().mean() if G.any() else G.new_ones(())
    G /= mean_diagonal
    # Damping keeps the weights near the original in poorly sampled directions, so it grows with
    # columns / tokens. It follows the median diagonal, because one outlier channel can dominate the mean.
    diagonal = G.diagonal()
    median = diagonal[diagonal > 0].median() if diagonal.any() else diagonal.new_ones(())
    total_damping = damping + _SAMPLE_SIZE_DAMPING * len(G) / statistics.token_count
    diagonal += total_damping * median.lerp(diagonal, _PER_COLUMN_DAMPING_FRACTION)
    diagonal += _MIN_DAMPING
    return G, mean_diagonal


def rotate_hessian(G: Tensor, layout: Layout) -> Tensor:
    """Return `Rᵀ G R`, computed in chunks because `rotate` holds several copies of its input."""
    n = layout.padded_columns
    rotated, step = G.new_empty(n, n), max(1, _ROTATION_CHUNK_ELEMENTS // n)
    for start in range(0, len(G), step):
        rotated[: len(G)][start : start + step] = rotate(G[start : start + step], layout)
    for start in range(0, n, step):
        rotated[:, start : start + step] = rotate(rotated[: len(G), start : start + step].T, layout).T
    return rotated


def compute_noise_gain(
    weight: Tensor, statistics: Statistics, layout: Layout, options: SolverSettings
) -> float:
    """Return a row's output error after error feedback, per unit of mean square weight and of distortion."""
    if not weight.any():
        return 0.0
    c = compute_column_scale(weight, statistics.G, 0).float()
    problem = prepare_problem(weight[:1], statistics, c, layout, options)
    mean_diagonal = (statistics.G.diagonal() * c.square()).mean()
    norm_ratio = (weight / c).norm() / weight.norm()
    return float(problem.L.diagonal().square().sum() * mean_diagonal * norm_ratio.square())


def compute_column_scale(weight: Tensor, G: Tensor, seed: int) -> Tensor:
    """Return FP16 scales with random signs that equalize the column norms of `weight`.

    Columns with a large Hessian diagonal get slightly smaller scales, and so a finer quantization step.
    """
    # Shrink outlier columns first, or they would dominate the norm of every row.
    excess = (divide_by_median(weight.abs().median(0).values) / _MAX_COLUMN_RATIO).clamp(min=1)
    unit_rows = torch.nn.functional.normalize(weight / excess, dim=1)
    activation_rms = divide_by_median(G.diagonal().sqrt())
    scale = divide_by_median(unit_rows.norm(dim=0)) / activation_rms**_ACTIVATION_EXPONENT
    scale = excess * scale.clamp(1 / _MAX_COLUMN_RATIO, _MAX_COLUMN_RATIO)
    # Row and column scales each carry the square root of the weights' magnitude, which doubles FP16's range.
    magnitude = weight.abs().mean().sqrt().clamp(2.0**-8, 2.0**8)
    signs = torch.randint(2, scale.shape, generator=torch.Generator().manual_seed(seed), device="cpu") * 2 - 1
    return (round_to_fp16(scale * magnitude) * signs.to(scale.device)).half()


def divide_by_median(values: Tensor, floor: float = 0.1) -> Tensor:
    """Divide `values` by the median of the positive ones. `floor` bounds the result for dead columns."""
    if not values.any():
        return torch.ones_like(values)
    return (values / values[values > 0].median()).clamp(min=floor)
