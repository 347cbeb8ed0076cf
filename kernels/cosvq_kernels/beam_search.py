"""Beam search over one window of positions: the PyTorch reference, and dispatch to Numba or Triton."""

from functools import partial

import torch
from torch import Tensor

from . import gpu
from .codebook import MIRROR
from .codebook_search import SearchableCodebook
from .layout import CODEWORDS
from .ops import MAX_TOP_K
from .self_check import check_once


def extend_beams(
    residuals: Tensor, costs: Tensor, L: Tensor, s: Tensor, codebook: SearchableCodebook
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose the indices of a window of m positions, last position first, with the device's fastest kernel.

    Args:
        residuals: `(w − ŵ) L` of each hypothesis in the window's columns, [rows, width, m · d].
        costs: The squared error of each hypothesis so far, [rows, width].
        L: The window's block of the Hessian's Cholesky factor, [m · d, m · d].
        s: The scales, [rows, m].

    Returns:
        The new hypotheses in order of ascending cost: their indices [rows, width, m], the input hypothesis
        that each extends [rows, width], and their costs [rows, width].
    """
    if gpu.has_kernels(codebook.codewords):
        # Widths with the same next power of two share a binary, whose self-check has no near ties.
        width = 1 << (costs.shape[1] - 1).bit_length()
        variant = (codebook.dim, codebook.mirrored, width)
        measure_error = partial(_measure_triton_error, codebook, width)
        check_once("Triton beam search", variant, codebook.codewords.device, measure_error, tolerance=1e-4)
        return extend_beams_triton(residuals, costs, L, s, codebook)
    kernel = extend_beams_reference if codebook.nibble_terms is None else _extend_beams_numba
    return kernel(residuals, costs, L, s, codebook)


def extend_beams_reference(
    residuals: Tensor, costs: Tensor, L: Tensor, s: Tensor, codebook: SearchableCodebook
) -> tuple[Tensor, Tensor, Tensor]:
    """Implement `extend_beams` in PyTorch. A hypothesis has at most `MAX_TOP_K` children per position."""
    d, (row_count, width) = codebook.dim, costs.shape
    child_count, rows = min(width, MAX_TOP_K), torch.arange(row_count, device=s.device)[:, None]
    path = torch.arange(width, device=s.device).expand(row_count, -1)[..., None]
    for i in reversed(range(s.shape[1])):
        current, remaining, scale = slice(i * d, (i + 1) * d), slice(i * d), s[:, i, None, None]
        r, L_ii = residuals[..., current], L[current, current]
        probes = scale.expand(-1, width, 1).reshape(1, -1, 1)
        k = codebook.find_top_k((r @ L_ii.T).view(1, -1, d), (L_ii @ L_ii.T)[None], probes, child_count)
        candidates = codebook[k.view(row_count, width, child_count)] * scale[..., None]
        child_costs = costs[..., None] + (r[:, :, None] - candidates @ L_ii).square().sum(-1)
        costs, best = child_costs.flatten(1).topk(width, largest=False)
        parents = best // child_count
        path = torch.cat([k.view(row_count, -1)[rows, best, None], path[rows, parents]], -1)
        selected = candidates.flatten(1, 2)[rows, best]
        residuals = residuals[rows, parents, remaining] - selected @ L[current, remaining]
    return path[..., :-1], path[..., -1], costs


def extend_beams_triton(
    residuals: Tensor, costs: Tensor, L: Tensor, s: Tensor, codebook: SearchableCodebook
) -> tuple[Tensor, Tensor, Tensor]:
    from .gpu import beam  # requires Triton

    return beam.extend_beams(residuals, costs, L, s, codebook.codewords, codebook.mirrored)


def _extend_beams_numba(
    residuals: Tensor, costs: Tensor, L: Tensor, s: Tensor, codebook: SearchableCodebook
) -> tuple[Tensor, Tensor, Tensor]:
    from .cpu import beam  # Numba is slow to import, and GPU runs do not need it

    assert codebook.nibble_terms is not None
    m, d = s.shape[1], codebook.dim
    L_ii = L.unflatten(0, (m, d)).unflatten(2, (m, d)).diagonal(dim1=0, dim2=2).movedim(-1, 0)
    norms = codebook.compute_squared_norms(L_ii @ L_ii.mT)
    return beam.extend_beams(residuals, costs, L, s, codebook.codewords, codebook.nibble_terms, norms)


def _measure_triton_error(codebook: SearchableCodebook, width: int) -> float:
    """Return the maximum absolute error on random codewords, since those of `codebook` may contain ties."""
    generator, device = torch.Generator("cpu").manual_seed(0), codebook.codewords.device
    row_count, position_count, n = 2, 3, 3 * codebook.dim

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device="cpu").to(device)

    codewords = sample_uniform(CODEWORDS, codebook.dim) - 0.5
    if codebook.mirrored:
        codewords = codewords - codewords[torch.arange(CODEWORDS, device=device) ^ MIRROR]
    L = sample_uniform(n, n).tril() / n + torch.eye(n, device=device)
    residuals, costs = sample_uniform(row_count, width, n) - 0.5, sample_uniform(row_count, width) / 100
    inputs = (
        residuals,
        costs,
        L,
        sample_uniform(row_count, position_count) + 1,
        SearchableCodebook(codewords),
    )
    # Compare only the best 4 hypotheses, since the reference limits each parent to `MAX_TOP_K` children.
    actual, expected = (
        torch.cat([k, parents[..., None], new_costs[..., None]], -1)[:, :4]
        for k, parents, new_costs in (extend_beams_triton(*inputs), extend_beams_reference(*inputs))
    )
    return float((actual - expected).abs().max())
