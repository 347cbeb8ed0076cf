"""The solver with a chained codebook."""

import pytest
import torch

from cosvq_kernels import CHAINED, Layout, dequantize
from cosvq_kernels.chained_codebook import are_chained_levels_valid, decode_chains
from cosvq_kernels.chained_search import INDEX_MASK, extend_chained_beams, extend_chained_beams_reference
from problems import compute_row_errors, make_random_problem, make_settings, sample_gaussian
from transformers_cosvq.options import DIMS
from transformers_cosvq.sequential.matrix_solver import quantize_matrix
from transformers_cosvq.solver.error_feedback import assign_indices, compute_initial_scales
from transformers_cosvq.solver.joint_update import run_sweep
from transformers_cosvq.solver.output_metric import OutputMetric
from transformers_cosvq.solver.packing import build_default_codebook
from transformers_cosvq.solver.problem import Statistics, build_problem, compute_column_scale

all_dims = pytest.mark.parametrize("dim", DIMS.values())


def get_codebook(dim):
    return build_default_codebook("chained", dim, torch.device("cpu"))


def solve_random_problem(dim, positions, group, beam_width=8):
    """Return W, G, the contexts and the scales after error feedback."""
    (W, G, _), (_, codebook) = make_random_problem(dim, dim, positions), get_codebook(dim)
    problem = build_problem(W, G, dim, chained=True)
    scales = compute_initial_scales(problem, group, codebook)
    return W, G, assign_indices(problem, scales, group, codebook, beam_width), scales


@pytest.mark.parametrize(
    ("bits", "expected"), [(1.5, 0.1554), (2, 0.0799), (2.4, 0.0501), (3, 0.0236), (4, 0.00628)]
)
def test_default_levels_are_valid_and_have_the_documented_distortion(bits, expected):
    levels, codebook = get_codebook(DIMS[bits])
    assert are_chained_levels_valid(levels)
    assert float(codebook.gaussian_fit[1]) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("dim", "width"), [(8, 16), (6, 16), (6, 20), (5, 9), (4, 8), (3, 12)])
def test_numba_beam_search_matches_the_reference(dim, width):
    row_count, position_count, generator = 21, 7, torch.Generator().manual_seed(0)
    _, G, _ = make_random_problem(dim, dim, position_count)
    L, s = torch.linalg.cholesky(G), torch.rand(row_count, position_count, generator=generator) + 1
    residuals = sample_gaussian(row_count, 1, len(L)) + 0.1 * sample_gaussian(
        row_count, width, len(L), seed=1
    )
    costs = 0.01 * torch.rand(row_count, width, generator=generator)
    previous = torch.randint(1 << 36, costs.shape, generator=generator)
    operands = residuals @ L, costs, L, s, get_codebook(dim)[1], previous
    (contexts, parents, new_costs), expected = (
        extend_chained_beams(*operands),
        extend_chained_beams_reference(*operands),
    )
    # Rounding may break a near tie differently, which changes the rest of that row.
    is_equal = (contexts == expected[0]).all(2).all(1) & (parents == expected[1]).all(1)
    assert is_equal.float().mean() >= 0.8
    torch.testing.assert_close(new_costs[is_equal], expected[2][is_equal], rtol=1e-4, atol=1e-5)


@all_dims
def test_contexts_decode_like_the_stored_indices(dim):
    levels, codebook = get_codebook(dim)
    contexts = solve_random_problem(dim, 80, 80)[2]  # a chain spans two lazy batches
    assert torch.equal(codebook[contexts], decode_chains(levels, contexts & INDEX_MASK))


@all_dims
def test_local_changes_affect_only_their_position(dim):
    levels, codebook = get_codebook(dim)
    changes = codebook.local_changes
    indices = torch.randint(4096, (1, 16), generator=torch.Generator().manual_seed(0)).repeat(len(changes), 1)
    indices[:, 5] ^= changes
    codewords = decode_chains(levels, indices)
    is_changed = (codewords[1:] != codewords[0]).any(2)
    assert len(changes) >= 4 and torch.equal(is_changed, (torch.arange(16) == 5).expand_as(is_changed))


@pytest.mark.parametrize(("dim", "group", "probes"), [(6, 40, 1), (4, 12, 3), (3, 7, 3)])
def test_joint_update_repairs_local_changes_and_never_raises_the_error(dim, group, probes):
    (W, G, contexts, scales), (levels, codebook) = solve_random_problem(dim, 40, group), get_codebook(dim)
    perturbed = contexts.clone()
    perturbed[:, 17] ^= codebook.local_changes[1]
    results = [
        run_sweep(W, G, start, scales, group, codebook, make_settings(probes=probes))
        for start in (contexts, perturbed)
    ]
    before, after = (compute_row_errors(W, G, *r, group, codebook) for r in ((contexts, scales), results[0]))
    assert (after <= before).all() and after.sum() < before.sum()
    repaired = results[1][0]
    assert (repaired[:, 17] == contexts[:, 17]).float().mean() >= 0.9
    assert torch.equal(codebook[repaired], decode_chains(levels, repaired & INDEX_MASK))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0])
def test_any_weights_give_contexts_in_range(value):
    W, G, _ = make_random_problem(0, 4, 20, rows=5)
    problem = build_problem(W.fill_(value), G, 4, chained=True)
    contexts = assign_indices(problem, torch.ones(5, 1), 20, get_codebook(4)[1], 9)
    assert contexts.min() >= 0 and contexts.max() < 1 << 36


@pytest.mark.parametrize("dim", [6, 4])
def test_stored_matrix_has_less_two_sided_error_than_with_the_signed_codebook(dim):
    weight, x = (
        sample_gaussian(40, 500),
        sample_gaussian(2000, 500, seed=1) * (0.5 * sample_gaussian(500, seed=3)).exp(),
    )
    statistics, metric = Statistics(x.T @ x / len(x), None, len(x)), OutputMetric.identity(weight)
    metric.V = 0.3 * sample_gaussian(40, 2, seed=2)
    operands = weight, statistics, compute_column_scale(weight, statistics.G, 0), Layout(40, 500, dim, 128, 0)
    matrices = [
        quantize_matrix(*operands, make_settings(codebook=name, beam_width=16, mutable_positions=64), metric)
        for name in ("signed", "chained")
    ]
    errors = [dequantize(matrix) - weight for matrix in matrices]
    signed, chained = (((E + metric.V @ metric.V.T @ E) * (E @ statistics.G)).sum() for E in errors)
    assert matrices[1].format is CHAINED and chained < 0.95 * signed
