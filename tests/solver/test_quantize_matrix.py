import pytest
import torch

from cosvq_kernels import Layout, dequantize
from problems import make_settings, sample_gaussian
from transformers_cosvq.format.values import check_values
from transformers_cosvq.options import DIMS
from transformers_cosvq.sequential.matrix_solver import quantize_matrix
from transformers_cosvq.solver.output_metric import OutputMetric
from transformers_cosvq.solver.packing import compute_output_error
from transformers_cosvq.solver.problem import Statistics, compute_column_scale

ROWS, COLUMNS = 40, 96


def quantize_and_decode(weight, x, dim=6, drift=None, metric=None, **options):
    statistics = Statistics(x.T @ x / len(x), drift, len(x))
    layout = Layout(*weight.shape, dim, 32, 0)
    column_scale = compute_column_scale(weight, statistics.G, seed=0)
    matrix = quantize_matrix(weight, statistics, column_scale, layout, make_settings(**options), metric)
    check_values(matrix)
    return dequantize(matrix)


@pytest.mark.parametrize(("bits", "limit"), [(1.5, 0.19), (2, 0.105), (2.4, 0.066), (3, 0.032), (4, 0.0105)])
def test_error_on_gaussian_weights_is_the_codebook_distortion(bits, limit):
    weight = sample_gaussian(ROWS, COLUMNS)
    error = compute_output_error(
        weight, quantize_and_decode(weight, torch.eye(COLUMNS), DIMS[bits]), torch.eye(COLUMNS)
    )
    assert 2 ** (-2 * bits) < error < limit


def zero_most_columns(x):
    return x * (torch.arange(COLUMNS) % 3 == 0)


def add_outlier_channel(x):
    return x * torch.where(torch.arange(COLUMNS) == 5, 1e6, 1)


@pytest.mark.parametrize(
    "degrade",
    [
        torch.zeros_like,
        lambda x: x[:1],
        lambda x: x[:20],
        zero_most_columns,
        add_outlier_channel,
        lambda x: x * 1e-12,
    ],
    ids=["zero", "rank one", "few tokens", "dead columns", "outlier", "tiny"],
)
def test_degenerate_hessians_give_bounded_error(degrade):
    weight, x = sample_gaussian(ROWS, COLUMNS), degrade(sample_gaussian(500, COLUMNS, seed=1))
    actual = quantize_and_decode(weight, x)
    assert compute_output_error(weight, actual, x.T @ x) < 0.12
    assert compute_output_error(weight, actual, torch.eye(COLUMNS)) < 1  # on isotropic inputs


@pytest.mark.parametrize("magnitude", [1e-7, 1, 1e6])
def test_any_magnitude_and_zero_rows_and_columns(magnitude):
    weight = sample_gaussian(ROWS, COLUMNS) * magnitude
    weight[3], weight[:, 7] = 0, 0
    actual = quantize_and_decode(weight, sample_gaussian(500, COLUMNS, seed=1))
    assert compute_output_error(weight, actual, torch.eye(COLUMNS)) < 0.14
    assert actual[3].abs().max() < 0.01 * magnitude


def test_a_zero_matrix_stays_zero():
    assert quantize_and_decode(torch.zeros(ROWS, COLUMNS), sample_gaussian(200, COLUMNS)).abs().max() < 1e-8


def test_correction_targets_the_original_outputs():
    weight, original = sample_gaussian(ROWS, COLUMNS), sample_gaussian(2000, COLUMNS, seed=1)
    x = original @ (torch.eye(COLUMNS) + 0.03 * sample_gaussian(COLUMNS, COLUMNS, seed=2))
    drift = weight @ (original - x).T @ x / len(x)
    none, half, full = (
        (x @ quantize_and_decode(weight, x, 3, drift, correction=correction).T - original @ weight.T)
        .square()
        .mean()
        for correction in (0, 0.5, 1)
    )
    assert full < 0.6 * half < 0.3 * none


def make_output_hessian(rows):
    gradients = sample_gaussian(400, 6, seed=3) @ sample_gaussian(6, rows, seed=4) + 0.3 * sample_gaussian(
        400, rows, seed=5
    )
    return gradients.T @ gradients


def test_output_metric_lowers_the_two_sided_error():
    weight, x, H = (
        sample_gaussian(160, COLUMNS),
        sample_gaussian(500, COLUMNS, seed=1),
        make_output_hessian(160),
    )
    plain, aware = (
        (quantize_and_decode(weight, x, metric=metric) - weight) @ x.T
        for metric in (None, OutputMetric.fit(H, 16))
    )
    assert (H @ aware * aware).sum() < 0.5 * (H @ plain * plain).sum()


@pytest.mark.parametrize(
    "degrade",
    [
        torch.zeros_like,
        lambda H: H[:1].T @ H[:1],
        lambda H: H.diagonal().clamp(max=H[0, 0]).sub(H[0, 0]).neg().diag(),
        lambda H: H * 1e-25,
    ],
    ids=["zero", "rank one", "dead rows", "tiny"],
)
def test_degenerate_output_hessians_give_bounded_error(degrade):
    weight, metric = sample_gaussian(ROWS, COLUMNS), OutputMetric.fit(degrade(make_output_hessian(ROWS)), 16)
    actual = quantize_and_decode(weight, sample_gaussian(500, COLUMNS, seed=1), metric=metric)
    assert compute_output_error(weight, actual, torch.eye(COLUMNS)) < 0.2
    assert 0 < metric.feedback_gain <= 1 + 1e-5


def test_error_estimate_of_a_tall_matrix_is_accurate_with_an_outlier_row():
    generator = torch.Generator().manual_seed(0)
    weight, noise = torch.randn(2, 2000, 40, generator=generator)
    noise[7] *= 60
    exact = float(noise.square().sum() / weight.square().sum())
    assert compute_output_error(weight, weight + noise, torch.eye(40)) == pytest.approx(exact, rel=0.05)
