"""Random problems for the solver."""

import torch

from cosvq_kernels.codebook import expand_levels
from transformers_cosvq.format.codebook import load_default_levels
from transformers_cosvq.options import PAPER_SOLVER, SolverOptions
from transformers_cosvq.solver.codebook import Codebook
from transformers_cosvq.solver.scales import reconstruct_weights
from transformers_cosvq.solver.settings import SolverSettings


def make_settings(**options):
    """Return `options` over minimal defaults: greedy error feedback, one sweep and one probe."""
    return SolverSettings.from_options(
        SolverOptions(**options), PAPER_SOLVER | {"sweeps": 1, "probes": 1, "slack": 0}
    )


def sample_gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_random_problem(seed, dim, positions, rows=24):
    """Return weights W, an ill-conditioned Hessian G and the signed codebook."""
    generator = torch.Generator().manual_seed(seed)
    n = dim * positions
    mixing = torch.randn(n, n, generator=generator) * torch.logspace(0, -1.5, n)
    G = mixing @ mixing.T / n + 1e-3 * torch.eye(n)
    W = torch.randn(rows, n, generator=generator) * torch.logspace(-2, 0, rows)[:, None]
    return W, G, Codebook(expand_levels(load_default_levels(dim)))


def compute_row_errors(W, G, indices, scales, group, codebook):
    error = reconstruct_weights(indices, scales.half().float(), group, codebook).double() - W
    return (error @ G.double() * error).sum(1)
