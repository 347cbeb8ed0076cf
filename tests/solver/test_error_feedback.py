import pytest
import torch

from problems import compute_row_errors, make_random_problem, make_settings
from transformers_cosvq.sequential.matrix_solver import solve_problem
from transformers_cosvq.solver.codebook import Codebook
from transformers_cosvq.solver.error_feedback import assign_indices, compute_initial_scales
from transformers_cosvq.solver.output_metric import OutputMetric
from transformers_cosvq.solver.problem import build_problem
from transformers_cosvq.solver.scales import reconstruct_weights


def disable_numba_kernel(codebook):
    copy = Codebook(codebook.codewords)
    copy.nibble_terms = None
    return copy


@pytest.mark.parametrize(
    ("dim", "width", "group"), [(8, 1, 37), (6, 4, 37), (5, 3, 5), (4, 8, 37), (3, 2, 16)]
)
def test_numba_beam_search_matches_the_reference(dim, width, group):
    W, G, codebook = make_random_problem(dim, dim, 37, rows=30)
    assert codebook.nibble_terms is not None
    problem = build_problem(W, G, dim)
    scales = compute_initial_scales(problem, group, codebook)
    actual, expected = (
        assign_indices(problem, scales, group, variant, width)
        for variant in (codebook, disable_numba_kernel(codebook))
    )
    # Rounding may break a tie differently, which changes the rest of that row.
    assert (actual == expected).all(1).float().mean() >= 0.9


def test_wider_beams_leave_less_error():
    W, G, codebook = make_random_problem(0, 6, 40, rows=64)
    W = torch.nn.functional.normalize(W)
    problem = build_problem(W, G, 6)
    scales = compute_initial_scales(problem, 40, codebook)
    greedy, narrow, wide = (
        compute_row_errors(
            W, G, assign_indices(problem, scales, 40, codebook, width), scales, 40, codebook
        ).sum()
        for width in (1, 4, 64)
    )
    assert wide < 0.98 * narrow < 0.96 * greedy


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0])
def test_any_weights_give_indices_in_range(value):
    W, G, codebook = make_random_problem(0, 6, 20, rows=5)
    indices = assign_indices(build_problem(W.fill_(value), G, 6), torch.ones(5, 1), 20, codebook, 4)
    assert indices.min() >= 0 and indices.max() < 4096


def make_random_metric(rows, strength):
    generator = torch.Generator().manual_seed(1)
    metric = OutputMetric(
        torch.rand(rows, generator=generator) + 0.5, strength * torch.randn(rows, 3, generator=generator)
    )
    return metric, metric.weight[:, None] * (torch.eye(rows) + metric.V @ metric.V.T) * metric.weight


def test_low_rank_metric_matches_the_dense_formulas():
    metric, H = make_random_metric(10, 1)
    errors, rows = torch.randn(10, 4, generator=torch.Generator().manual_seed(2)), torch.arange(10)
    expected = -torch.linalg.solve(H[4:, 4:], H[4:, :4] @ errors[:4])
    torch.testing.assert_close(
        metric.compute_error_feedback(rows[4:7], rows[4:], metric.project_errors(rows[:4], errors[:4])),
        expected[:3],
    )
    torch.testing.assert_close(metric.diagonal, H.diagonal())
    torch.testing.assert_close(metric.feedback_gain, (H.det() / H.diagonal().prod()) ** 0.1)


@pytest.mark.parametrize("strength", [0.2, 5])
def test_feedback_between_rows_and_sweeps_each_lower_the_two_sided_error(strength):
    W, G, codebook = make_random_problem(3, 6, 12, rows=512)
    W = torch.nn.functional.normalize(W)
    problem, (metric, H) = build_problem(W, G, 6), make_random_metric(512, strength)

    def compute_cost(metric, sweeps):
        solution = solve_problem(problem, metric, 12, codebook, make_settings(sweeps=sweeps, beam_width=1))
        errors = reconstruct_weights(*solution, 12, codebook) - W
        return (H @ errors * (errors @ problem.G)).sum()

    assert compute_cost(metric, 2) < compute_cost(metric, 0) < compute_cost(OutputMetric.identity(W), 0)
