from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings, strategies

from cosvq_kernels.envelope import compute_lower_envelope, minimize_surrogate, minimize_surrogate_reference
from transformers_cosvq.solver.scales import FP16_MAX, FP16_MIN_SUBNORMAL, round_to_fp16

SEEDS = strategies.integers(0, 2**32 - 1)
FP16_RANGE = (FP16_MIN_SUBNORMAL, FP16_MAX)
ZERO = torch.zeros((), dtype=torch.float64)


def solve_example(pools):
    """w = (1, 1), G = I and real scales from 0.1 to 2, so a = c², b = c and the error is Q + 2."""
    c = torch.tensor(pools, dtype=torch.float64)
    choice, s = minimize_surrogate_reference(c.square(), c, ZERO, ZERO, 0.1, 2, torch.float64)
    chosen = c.gather(1, choice[:, None])[:, 0]
    return chosen.tolist(), s.item(), (s * chosen - 1).square().sum().item()


@pytest.mark.parametrize(
    ("codewords", "scale", "error"),
    [
        ((1, 1.2), Fraction(55, 61), Fraction(1, 61)),
        ((1, 3), Fraction(2, 5), Fraction(2, 5)),
        ((3, 1.2), Fraction(35, 87), Fraction(9, 29)),
        ((3, 3), Fraction(1, 3), 0),
    ],
)
def test_best_scale_for_fixed_codewords(codewords, scale, error):
    _, s, actual = solve_example([[codeword] for codeword in codewords])
    assert (s, actual) == pytest.approx((float(scale), float(error)), abs=1e-12)


def test_joint_change_is_exact_where_each_single_change_is_worse():
    assert solve_example([[1, 3], [1.2, 1.2]])[0] == [1, 1.2]
    assert solve_example([[1, 1], [1.2, 3]])[0] == [1, 1.2]
    chosen, s, error = solve_example([[1, 3], [1.2, 3]])
    assert chosen == [3, 3]
    assert (s, error) == pytest.approx((1 / 3, 0), abs=1e-12)


def make_random_quadratics(seed, positions, candidates, ties=False):
    generator = torch.Generator().manual_seed(seed)
    a = torch.rand(positions, candidates, generator=generator, dtype=torch.float64) * 3 + 0.2
    b = a.sqrt() + 0.3 * torch.randn(a.shape, generator=generator, dtype=torch.float64)
    return ((a * 2).ceil(), (b * 2).round()) if ties else (a, b)


def evaluate_surrogate(a, b, A0, B0, choice, s):
    A, B = (x.gather(1, choice[:, None]).sum() + x0 for x, x0 in ((a, A0), (b, B0)))
    return (A * s * s - 2 * B * s).item()


@pytest.mark.parametrize("ties", [False, True])
@settings(max_examples=12)
@given(
    seed=SEEDS,
    fixed_terms=strategies.just((0, 0)) | strategies.tuples(strategies.just(5), strategies.floats(0, 6)),
)
def test_equals_brute_force_over_all_65536_combinations(ties, seed, fixed_terms):
    a, b = make_random_quadratics(seed, 8, 4, ties)
    A0, B0 = (ZERO + term for term in fixed_terms)
    combinations = torch.cartesian_prod(*[torch.arange(4)] * 8)
    A, B = (x.T.gather(0, combinations).sum(1) + x0 for x, x0 in ((a, A0), (b, B0)))
    s = round_to_fp16(B / A)
    assert len(s) == 65536
    actual = evaluate_surrogate(a, b, A0, B0, *minimize_surrogate(a, b, A0, B0, *FP16_RANGE))
    assert actual == pytest.approx((A * s * s - 2 * B * s).min().item(), abs=1e-12)


@pytest.mark.parametrize("magnitude", [1e-7, 1, 1e5])  # includes both ends of the FP16 range
@settings(max_examples=2)
@given(seed=SEEDS)
def test_scale_is_optimal_among_all_fp16_values(magnitude, seed):
    a, b = make_random_quadratics(seed, 5, 6)
    b = b * magnitude
    all_scales = torch.arange(1, 0x7C00, dtype=torch.int16).view(torch.float16).double()[:, None, None]
    best = (a * all_scales**2 - 2 * b * all_scales).amin(2).sum(1).min().item()
    choice, s = minimize_surrogate(a, b, ZERO, ZERO, *FP16_RANGE)
    assert s == s.half()
    assert evaluate_surrogate(a, b, ZERO, ZERO, choice, s) == pytest.approx(best, rel=1e-12)


@pytest.mark.parametrize("ties", [False, True])
@settings(max_examples=4)
@given(seed=SEEDS)
def test_envelope_is_the_lowest_line_at_every_scale(ties, seed):
    a, b = make_random_quadratics(seed, 20, 8, ties)
    lines, breakpoints = compute_lower_envelope(a, b)
    for s in torch.logspace(-2, 2, 50).tolist():
        current = lines.gather(1, (breakpoints < s).sum(1, keepdim=True))
        heights = a * s - 2 * b
        torch.testing.assert_close(heights.gather(1, current)[:, 0], heights.amin(1))
