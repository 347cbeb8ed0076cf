"""The solver's Triton kernels against their references."""

import pytest
import torch

from cosvq_kernels import beam_search, envelope, gpu, reference
from matrices import DIMS
from problems import compute_row_errors, make_random_problem, make_settings
from transformers_cosvq.solver import error_feedback
from transformers_cosvq.solver.codebook import Codebook
from transformers_cosvq.solver.joint_update import run_sweep
from transformers_cosvq.solver.problem import build_problem
from transformers_cosvq.solver.scales import FP16_MAX, FP16_MIN_SUBNORMAL, round_to_fp16
from triton_device import DEVICE, MARKS, clear_self_checks, needs_gpu, randn

# isort: split
from cosvq_kernels.gpu import beam, launch, search
from cosvq_kernels.gpu import envelope as envelope_kernel

pytestmark = MARKS
FP16_RANGE = (FP16_MIN_SUBNORMAL, FP16_MAX)


def make_search_inputs(dim, count, positions=2, rows=5, probes=3):
    h, codewords = randn(positions, rows, dim), randn(count, dim, seed=2)
    return h, randn(positions, count, seed=3).abs(), codewords, randn(positions, rows, probes, seed=4).abs()


@pytest.mark.parametrize(("dim", "top_k"), list(zip(DIMS, (1, 2, 3, 8, 4), strict=True)))
@pytest.mark.parametrize(("count", "mirrored"), [(2048, True), (4096, False)])
def test_shortlist_matches_the_reference(dim, top_k, count, mirrored):
    problem = (*make_search_inputs(dim, count), top_k, mirrored)
    assert torch.equal(launch.shortlist(*problem), reference.shortlist(*problem))


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_shortlist_of_equal_scores_has_distinct_indices(value):
    h, a, codewords, scales = make_search_inputs(6, 2048, 1, 1, 1)
    actual = launch.shortlist(h * 0, a.fill_(value), codewords, scales, 4, True)
    assert actual.flatten().tolist() == [0, 1, 2, 3]


def test_shortlist_of_no_rows():
    assert launch.shortlist(*make_search_inputs(6, 2048, rows=0), 4, True).shape == (2, 0, 3, 4)


def make_beam_inputs(dim, width, positions, rows=1, signed=True):
    _, G, codebook = make_random_problem(dim, dim, positions)
    codewords = codebook.codewords.to(DEVICE) if signed else randn(4096, dim, seed=2)
    L = torch.linalg.cholesky(G).to(DEVICE)
    costs = randn(rows, width, seed=3).abs() / 1000
    return (
        randn(rows, width, dim * positions) @ L,
        costs,
        L,
        randn(rows, positions).abs() + 1,
        Codebook(codewords),
    )


@pytest.mark.parametrize(
    ("dim", "width", "positions", "rows", "signed"),
    [(6, 4, 3, 2, True), (8, 1, 16, 1, True), (3, 8, 1, 1, True), (5, 3, 2, 1, False)],
)
def test_beam_search_matches_the_reference(dim, width, positions, rows, signed):
    problem = make_beam_inputs(dim, width, positions, rows, signed)
    assert problem[-1].mirrored == signed
    actual, expected = beam_search.extend_beams_triton(*problem), beam_search.extend_beams_reference(*problem)
    torch.testing.assert_close(actual, expected)


def test_one_hypothesis_can_fill_a_wide_beam():
    residuals, costs, L, s, codebook = make_beam_inputs(6, 33, 1)
    costs[:, 1:] = torch.inf
    k, parents, new_costs = beam_search.extend_beams_triton(residuals, costs, L, s, codebook)
    best = (residuals[0, 0] - s[0] * codebook.codewords @ L).square().sum(1).topk(33, largest=False)
    torch.testing.assert_close(new_costs[0], best.values + costs[0, 0])
    assert set(k.flatten().tolist()) == set(best.indices.tolist())
    assert not parents.any()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, 0])
def test_any_residuals_and_costs_give_indices_in_range(value):
    residuals, costs, *rest = make_beam_inputs(3, 2, 2)
    k, parents, _ = beam_search.extend_beams_triton(residuals.fill_(value), costs.fill_(value), *rest)
    assert k.min() >= 0 and k.max() < 4096 and parents.min() >= 0 and parents.max() < 2


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.parametrize(("positions", "pool", "ties"), [(8, 4, False), (3, 5, True), (1, 1, False)])
def test_envelope_matches_the_reference(positions, pool, ties):
    a = randn(2, positions, 9, pool, dtype=torch.float64).abs().transpose(1, 2) + 0.2
    b = a.sqrt() + 0.3 * randn(*a.shape, dtype=a.dtype, seed=2)
    if ties:
        a, b = (a * 2).ceil(), (b * 2).round()
    b[0, :3] *= torch.tensor([1e-7, 1e5, -1], device=DEVICE)[:, None, None]  # the ends of FP16's range
    A0, B0 = randn(2, 2, 9, dtype=a.dtype, seed=3).abs() * torch.arange(2, device=DEVICE)[:, None]

    def evaluate_surrogate(choice, s):
        A, B = (x.gather(-1, choice[..., None]).sum((-2, -1)) + x0 for x, x0 in ((a, A0), (b, B0)))
        return s * (A * s - 2 * B)

    choice, s = envelope.minimize_surrogate_triton(a, b, A0, B0, *FP16_RANGE)
    assert torch.equal(s, round_to_fp16(s))
    expected = evaluate_surrogate(*envelope.minimize_surrogate_reference(a, b, A0, B0, *FP16_RANGE))
    torch.testing.assert_close(evaluate_surrogate(choice, s), expected, rtol=1e-12, atol=0)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
class TestSelfCheck:
    @pytest.fixture(autouse=True)
    def enable_triton_dispatch(self, monkeypatch):
        clear_self_checks()
        monkeypatch.setattr(gpu, "has_kernels", lambda tensor: True)

    def assign_indices(self):
        W, G, codebook = make_random_problem(0, 3, 3, rows=1)
        problem = build_problem(W.to(DEVICE) * 100, G.to(DEVICE), 3)
        return error_feedback.assign_indices(
            problem, problem.W.new_ones(1, 1), 3, Codebook(codebook.codewords.to(DEVICE)), 2
        )

    def minimize_example(self):
        c, zero = torch.tensor([[1, 3], [1.2, 3]], device=DEVICE).double(), torch.zeros((), device=DEVICE)
        return envelope.minimize_surrogate(c.square(), c, zero.double(), zero.double(), *FP16_RANGE)

    def test_correct_kernels_pass_the_self_check(self, monkeypatch):
        monkeypatch.setattr(error_feedback, "_LAZY_BATCH_POSITIONS", 2)
        actual, (choice, s) = self.assign_indices(), self.minimize_example()
        assert (choice.tolist(), s.item()) == ([1, 1], torch.tensor(1 / 3).half().item())
        monkeypatch.setattr(error_feedback, "extend_beams", beam_search.extend_beams_reference)
        assert torch.equal(actual, self.assign_indices())

    def test_self_check_rejects_an_incorrect_shortlist(self, monkeypatch):
        monkeypatch.setattr(search, "shortlist", lambda *arguments: reference.shortlist(*arguments) % 2048)
        with pytest.raises(RuntimeError, match="shortlist kernel disagrees with the PyTorch reference"):
            launch.shortlist(*make_search_inputs(6, 2048), 4, True)

    def test_self_check_rejects_beam_search_without_error_feedback(self, monkeypatch):
        def faulty_kernel(residuals, costs, L, s, codewords, _):
            return beam_search.extend_beams_reference(residuals, costs, L.triu(), s, Codebook(codewords))

        monkeypatch.setattr(beam, "extend_beams", faulty_kernel)
        with pytest.raises(RuntimeError, match="beam search kernel disagrees"):
            self.assign_indices()

    def test_self_check_rejects_an_envelope_that_skips_candidates(self, monkeypatch):
        def faulty_kernel(a, b, A0, B0, *_):
            return envelope.minimize_surrogate_reference(a[..., :1], b[..., :1], A0, B0, *FP16_RANGE)

        monkeypatch.setattr(envelope_kernel, "minimize", faulty_kernel)
        with pytest.raises(RuntimeError, match="envelope kernel disagrees"):
            self.minimize_example()


@needs_gpu
@pytest.mark.parametrize(("dim", "width"), [(3, 4), (6, 8), (8, 64)])
def test_gpu_solver_matches_the_cpu_error_and_is_deterministic(dim, width):
    W, G, signed = make_random_problem(0, dim, 100, rows=600)

    def compute_errors(device):
        problem, codebook = (
            build_problem(W.to(device), G.to(device), dim),
            Codebook(signed.codewords.to(device)),
        )
        scales = error_feedback.compute_initial_scales(problem, 100, codebook)
        indices = error_feedback.assign_indices(problem, scales, 100, codebook, width)
        indices, scales = run_sweep(problem.W, problem.G, indices, scales, 100, codebook, make_settings())
        return compute_row_errors(W, G, indices.cpu(), scales.cpu(), 100, signed)

    on_gpu = compute_errors("cuda")
    assert (on_gpu / compute_errors("cpu")).mean() == pytest.approx(1, abs=0.02)
    assert torch.equal(on_gpu, compute_errors("cuda"))
