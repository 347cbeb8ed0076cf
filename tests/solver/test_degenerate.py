"""Degenerate weights and Hessians, with every solver configuration."""

import pytest
import torch

from cosvq_kernels import Layout, dequantize
from cosvq_kernels.layout import CODEWORDS
from problems import make_settings, sample_gaussian
from transformers_cosvq.format.values import check_values
from transformers_cosvq.sequential.matrix_solver import quantize_matrix, quantize_with_paper_recipe
from transformers_cosvq.solver.output_metric import OutputMetric
from transformers_cosvq.solver.packing import compute_output_error
from transformers_cosvq.solver.problem import Statistics, compute_column_scale

ROWS, COLUMNS, DIM = 40, 96, 6
MAX_ERROR = 0.16  # of the squared error; Gaussian weights and inputs give about 0.1, and zero weights 1
IDENTITY = torch.eye(COLUMNS)  # the Hessian of isotropic inputs


def quantize_paper(weight, x):
    """Use random codewords: k-means would give each of so few vectors its own codeword."""
    codewords, layout = sample_gaussian(CODEWORDS, DIM, seed=2).half(), Layout(ROWS, COLUMNS, DIM, 1, 8)
    return quantize_with_paper_recipe(
        weight, x.T @ x / len(x), codewords, layout, make_settings(sweeps=2, probes=3, slack=1.0)
    )


def quantize_default(weight, x, metric=None, group=0):
    """The target is an original model whose inputs are 2% larger."""
    G = x.T @ x / len(x)
    statistics, layout = Statistics(G, 0.02 * weight @ G, len(x)), Layout(ROWS, COLUMNS, DIM, 32, group)
    column_scale = compute_column_scale(weight, statistics.G, 0)
    options = make_settings(beam_width=4, probes=3 if group else 1)
    return quantize_matrix(weight, statistics, column_scale, layout, options, metric)


def quantize_grouped(weight, x):
    return quantize_default(weight, x, group=8)


def quantize_output_aware(weight, x):
    """The output metric is estimated from as few tokens as the Hessian."""
    gradients = sample_gaussian(len(x), 6, seed=4) @ sample_gaussian(6, ROWS, seed=5) + sample_gaussian(
        len(x), ROWS, seed=6
    )
    return quantize_default(weight, x, OutputMetric.fit(gradients.T @ gradients, 16))


@pytest.fixture(
    params=[quantize_paper, quantize_default, quantize_grouped, quantize_output_aware],
    ids=lambda solve: solve.__name__,
)
def quantize(request):
    def quantize_and_decode(weight, x):
        matrix = request.param(weight, x)
        check_values(matrix)
        return dequantize(matrix)

    return quantize_and_decode


def make_channel_scale(factor, columns):
    return torch.ones(COLUMNS).index_fill(0, torch.tensor(columns), factor)


INPUTS = {
    "zero": torch.zeros_like,
    "one token": lambda x: x[:1],
    "one token repeated": lambda x: x[:1].repeat(500, 1),
    "fewer tokens than columns": lambda x: x[:20],
    "dead columns": lambda x: x * make_channel_scale(0, range(0, COLUMNS, 3)),
    "dead groups": lambda x: x * make_channel_scale(0, range(48)),
    "one nonzero column": lambda x: x * make_channel_scale(0, range(1, COLUMNS)),
    "outlier channel 1e3": lambda x: x * make_channel_scale(1e3, [5]),
    "outlier channel 1e4": lambda x: x * make_channel_scale(1e4, [5]),
    "outlier activation": lambda x: torch.cat([x[:1] * make_channel_scale(1e6, [5]), x[1:]]),
    "outlier token": lambda x: torch.cat([x[:1] * 1e6, x[1:]]),
    "large mean": lambda x: x + 1e4,
    "above FP16 range": lambda x: x * 1e12,
    "below FP16 range": lambda x: x * 1e-12,
}


@pytest.mark.parametrize("kind", INPUTS)
def test_degenerate_inputs(quantize, kind):
    weight, x = sample_gaussian(ROWS, COLUMNS), INPUTS[kind](sample_gaussian(500, COLUMNS, seed=1))
    actual = quantize(weight, x)
    assert compute_output_error(weight, actual, x.T @ x) < MAX_ERROR
    # Error feedback moves the error to the columns with the smallest Hessian diagonal.
    assert compute_output_error(weight, actual, IDENTITY) < (0.7 if kind == "dead columns" else 0.3)


def test_zero_rows_and_columns(quantize):
    weight = sample_gaussian(ROWS, COLUMNS) * make_channel_scale(0, [7])
    weight[::2] = 0
    actual = quantize(weight, sample_gaussian(500, COLUMNS, seed=1))
    assert compute_output_error(weight, actual, IDENTITY) < MAX_ERROR
    # With a metric, the zero rows may compensate for the errors of other rows.
    assert actual[::2].square().mean() < 0.03


def test_a_zero_matrix_stays_zero(quantize):
    assert quantize(torch.zeros(ROWS, COLUMNS), sample_gaussian(200, COLUMNS)).abs().max() < 1e-6


@pytest.mark.parametrize(
    "index", [(3, 7), (3, ...), (..., 7), ...], ids=["one weight", "a row", "a column", "all"]
)
def test_outlier_weights(quantize, index):
    weight = sample_gaussian(ROWS, COLUMNS)
    weight[index] *= 1e4
    assert (
        compute_output_error(weight, quantize(weight, sample_gaussian(500, COLUMNS, seed=1)), IDENTITY)
        < 1.5 * MAX_ERROR
    )


@pytest.mark.parametrize("factor", [1e-4, 1e-2, 1e3, 1e4])
def test_outlier_channel_with_inversely_scaled_weights(quantize, factor):
    """The outputs equal those without the outlier, so every column matters equally."""
    weight = sample_gaussian(ROWS, COLUMNS) / make_channel_scale(factor, [5])
    x = sample_gaussian(500, COLUMNS, seed=1) * make_channel_scale(factor, [5])
    assert compute_output_error(weight, quantize(weight, x), x.T @ x) < MAX_ERROR
