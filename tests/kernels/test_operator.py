from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cosvq_kernels
from cosvq_kernels import FREE, INT8, SIGNED, fallback, reference
from cosvq_kernels.ops import flatten_matrix
from matrices import compute_relative_error, make_random_matrix

MATRIX = make_random_matrix(40, 100, group=8)


def test_chunked_reference_equals_the_dense_product(monkeypatch):
    x, bias = torch.randn(3, 100), torch.randn(40)
    expected = x @ cosvq_kernels.dequantize(MATRIX).T + bias
    monkeypatch.setattr(reference, "_CPU_CHUNK_ELEMENTS", 1)
    assert compute_relative_error(reference.linear(x, MATRIX, bias), expected) < 1e-5


def test_fallback_backend_validates_operands_and_runs_the_reference():
    x = torch.randn(3, 100)
    assert torch.equal(fallback.linear(x, MATRIX, None), reference.linear(x, MATRIX, None))
    assert cosvq_kernels.get_kernel_name(MATRIX.to("meta")) == "PyTorch"
    with pytest.raises(ValueError, match="width 100"):
        fallback.linear(x[:, 1:], MATRIX, None)


def test_gradients_equal_the_dense_layers():
    x, bias = torch.randn(2, 3, 100, requires_grad=True), torch.randn(40, requires_grad=True)
    output_gradient = torch.randn(2, 3, 40)
    actual = torch.autograd.grad(cosvq_kernels.linear(x, MATRIX, bias), (x, bias), output_gradient)
    expected = torch.autograd.grad(x @ cosvq_kernels.dequantize(MATRIX).T + bias, (x, bias), output_gradient)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("dim", "group", "weight_format"), [(1, 0, INT8), (3, 0, SIGNED), (6, 8, SIGNED), (5, 3, FREE)]
)
def test_selected_rows_are_those_of_the_dense_weight(dim, group, weight_format):
    matrix, rows = make_random_matrix(70, 100, dim, 32, group, weight_format), torch.randperm(70).view(2, 35)
    for selected_rows in (rows, rows.int(), rows[0, 0], rows[:0]):
        actual = cosvq_kernels.select_rows(selected_rows, matrix)
        torch.testing.assert_close(actual, cosvq_kernels.dequantize(matrix)[selected_rows])
    for invalid_row in (-1, 70):
        with pytest.raises(IndexError):
            cosvq_kernels.select_rows(torch.tensor([invalid_row]), matrix)


def test_opcheck():
    flat_matrix = flatten_matrix(MATRIX)
    torch.library.opcheck(
        torch.ops.cosvq.linear.default, (torch.randn(3, 100), torch.randn(40), *flat_matrix)
    )
    torch.library.opcheck(torch.ops.cosvq.input_gradient.default, (torch.randn(3, 40), *flat_matrix))
    torch.library.opcheck(torch.ops.cosvq.select_rows.default, (torch.tensor([[3, 39]]), *flat_matrix))


def test_the_eager_fast_path_equals_the_operator():
    x, bias = torch.randn(3, 100), torch.randn(40)
    through_operator = torch.ops.cosvq.linear(x, bias, *flatten_matrix(MATRIX))
    assert torch.equal(cosvq_kernels.linear(x, MATRIX, bias), through_operator)


def test_dispatch_modes_see_one_operator():
    operators = []

    class RecordingMode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operators.append(function)
            return function(*args, **kwargs or {})

    x = torch.randn(1, 100)
    with RecordingMode():
        cosvq_kernels.linear(x, MATRIX)
    assert operators == [torch.ops.cosvq.linear.default]


@pytest.mark.parametrize(
    ("x", "matrix", "bias", "message"),
    [
        (torch.ones(1, 99), MATRIX, None, "width 100"),
        (torch.ones(1, 100).double(), MATRIX, None, "float64"),
        (torch.ones(1, 100), MATRIX, torch.ones(39), "bias"),
        (torch.ones(1, 100), replace(MATRIX, indices=MATRIX.indices[:-1]), None, "indices must be"),
        (torch.ones(1, 100), replace(MATRIX, scales=MATRIX.scales.bfloat16()), None, "scales must be"),
        (torch.ones(1, 100), replace(MATRIX, scales=MATRIX.scales[1:]), None, "scales must be"),
        (
            torch.ones(1, 100),
            replace(MATRIX, column_scale=MATRIX.column_scale[1:]),
            None,
            "column_scale must",
        ),
        (torch.ones(1, 100), replace(MATRIX, codebook=MATRIX.codebook[:, :5]), None, "codebook must be"),
        (torch.ones(1, 100), replace(MATRIX, format=FREE), None, "codebook must be"),
        (torch.ones(1, 100), replace(MATRIX, format=INT8), None, "dim must be"),
        (torch.ones(1, 100), replace(MATRIX, indices=MATRIX.indices.to("meta")), None, "meta"),
    ],
)
def test_invalid_operands_are_rejected(x, matrix, bias, message):
    for valid_bias in (None, torch.ones(40)):  # fill the dispatch cache first
        cosvq_kernels.linear(torch.ones(1, 100), MATRIX, valid_bias)
    with pytest.raises((ValueError, TypeError), match=message):
        cosvq_kernels.linear(x, matrix, bias)
