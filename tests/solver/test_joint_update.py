import pytest
import torch

from problems import compute_row_errors, make_random_problem, make_settings
from transformers_cosvq.solver.candidate_pools import merge_shortlists
from transformers_cosvq.solver.codebook import Codebook
from transformers_cosvq.solver.curvature import compute_majorizer
from transformers_cosvq.solver.error_feedback import assign_indices, compute_initial_scales
from transformers_cosvq.solver.joint_update import run_sweep
from transformers_cosvq.solver.problem import build_problem
from transformers_cosvq.solver.scales import reconstruct_weights


def initialize_solution(W, G, group, codebook):
    problem = build_problem(W, G, codebook.dim)
    scales = compute_initial_scales(problem, group, codebook)
    return assign_indices(problem, scales, group, codebook), scales


@pytest.mark.parametrize("slack", [0, 0.1, 1])
@pytest.mark.parametrize(("dim", "group"), [(6, 22), (6, 4), (8, 5), (5, 1), (4, 11), (3, 22)])
def test_true_error_never_rises(dim, group, slack):
    W, G, codebook = make_random_problem(dim + group, dim, 22)
    options = make_settings(slack=slack, mutable_positions=3 + group % 7)
    indices, scales = initialize_solution(W, G, group, codebook)
    errors = [compute_row_errors(W, G, indices, scales, group, codebook)]
    for _ in range(3):
        indices, scales = run_sweep(W, G, indices, scales, group, codebook, options)
        errors.append(compute_row_errors(W, G, indices, scales, group, codebook))
        assert (errors[-1] <= errors[-2]).all()
        assert (scales > 0).all() and torch.equal(scales, scales.half().float())
    assert errors[-1].sum() < errors[0].sum()


@pytest.mark.parametrize("group", [3, 16])
def test_true_error_never_rises_from_a_random_start_under_strong_coupling(group):
    """The diagonal blocks underestimate this Hessian, so only the verification step bounds the error."""
    W, G, codebook = make_random_problem(0, 6, 16, rows=64)
    G = G + 5 * torch.ones_like(G)
    indices = torch.randint(4096, (64, 16), generator=torch.Generator().manual_seed(1))
    scales = torch.full((64, -(-16 // group)), 0.25)
    before = compute_row_errors(W, G, indices, scales, group, codebook)
    for _ in range(4):
        indices, scales = run_sweep(W, G, indices, scales, group, codebook, make_settings())
        after = compute_row_errors(W, G, indices, scales, group, codebook)
        assert (after <= before).all()
        before = after


def test_moving_indices_beats_the_best_scale_alone():
    W, G, codebook = make_random_problem(0, 6, 32, rows=64)
    indices, scales = initialize_solution(W, G, 32, codebook)
    c = reconstruct_weights(indices, torch.ones_like(scales), 32, codebook)
    refitted = ((c @ G * W).sum(1) / (c @ G * c).sum(1))[:, None]
    joint = run_sweep(W, G, indices, scales, 32, codebook, make_settings())
    ratio = compute_row_errors(W, G, *joint, 32, codebook) / compute_row_errors(
        W, G, indices, refitted, 32, codebook
    )
    assert ratio.mean() < 0.98


def test_error_feedback_beats_the_nearest_codeword():
    W, G, codebook = make_random_problem(0, 6, 32)
    with_feedback = compute_row_errors(W, G, *initialize_solution(W, G, 32, codebook), 32, codebook)
    nearest = compute_row_errors(W, G, *initialize_solution(W, torch.eye(len(G)), 32, codebook), 32, codebook)
    assert (with_feedback / nearest).mean() < 0.5


@pytest.mark.parametrize("dim", [3, 6, 8])
def test_majorizer_bounds_the_hessian(dim):
    G = make_random_problem(dim, dim, 10)[1]
    gap = torch.block_diag(*compute_majorizer(G[None], dim)[0]) - G
    assert torch.linalg.eigvalsh(gap.double()).min() > 0


@pytest.mark.parametrize("signed", [True, False])
def test_search_is_exact_in_a_full_metric(signed):
    W, G, codebook = make_random_problem(0, 6, 1, rows=50)
    if not signed:
        codebook = Codebook(torch.randn(4096, 6, generator=torch.Generator().manual_seed(0)))
    s = W.std(1)
    errors = s[:, None, None] * codebook.codewords - W[:, None]
    assert torch.equal(codebook.find_nearest(W @ G, G, s), (errors @ G * errors).sum(2).argmin(1))


@pytest.mark.parametrize(
    ("current", "size", "pool"),
    [(1, 5, [1, 7, 9, 3, 8]), (7, 3, [7, 9, 3]), (7, 7, [7, 9, 3, 8, 2, 5, 7])],
)
def test_pools_are_ordered_by_votes_then_rank_then_index(current, size, pool):
    shortlists = torch.tensor([[9, 7, 5], [8, 9, 7], [3, 7, 2]])
    assert merge_shortlists(shortlists, torch.tensor(current), size).tolist() == pool
