"""The Triton kernels that decode weights into memory, against the reference."""

from dataclasses import replace

import pytest
import torch

from cosvq_kernels import CHAINED, FREE, INT8, SIGNED, reference
from matrices import compute_relative_error
from triton_device import (
    BF16,
    DEVICE,
    FP16,
    MARKS,
    assert_matches_reference,
    clear_self_checks,
    make_matrix,
    needs_gpu,
    randn,
)

# isort: split
from cosvq_kernels import gpu
from cosvq_kernels.gpu import expand, launch
from cosvq_kernels.gpu.expand import PrefillKernel

pytestmark = MARKS
# columns, dim, rotation, group, format
MATRIX_CASES = [(600, 1, 64, 0, INT8), (1100, 3, 48, 0, SIGNED), (100, 5, 7, 3, SIGNED), (70, 6, 1, 5, FREE)]
# A program decodes 128 steps, so the first case reads its history from the preceding program's columns.
MATRIX_CASES += [(2100, 4, 1, 0, CHAINED), *((150, dim, 7, 3, CHAINED) for dim in (3, 5, 6, 8))]


@pytest.mark.parametrize("case", MATRIX_CASES)
def test_selected_rows(case):
    matrix, rows = make_matrix(70, *case), torch.tensor([[69], [3], [50]], device=DEVICE)
    actual, expected = expand.select_rows(rows, matrix), reference.select_rows(rows, matrix)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert compute_relative_error(actual, expected) < 1e-6


def test_rows_of_any_shape_and_rows_out_of_range():
    matrix, rows = (
        make_matrix(3, 8, 1, 1, 0, INT8),
        torch.tensor([-1, 0, 2, 0, 3, 0, 2**31 - 1], device=DEVICE).int(),
    )
    actual = gpu.select_rows(rows[::2], matrix)
    assert actual.isnan().all(1).tolist() == [True, False, True, True]
    torch.testing.assert_close(actual[1], reference.dequantize(matrix)[2])
    assert torch.equal(gpu.select_rows(rows[2], matrix), actual[1])
    assert gpu.select_rows(rows[:0], matrix).shape == (0, 8)
    with pytest.raises(TypeError, match="float32"):
        gpu.select_rows(rows.float(), matrix)


def test_chained_rows_use_the_triton_kernel():
    assert CHAINED.choose_gpu_row_kernel(make_matrix(3, 8, weight_format=CHAINED)) is expand.select_rows


def test_a_wrong_lookup_is_rejected(monkeypatch):
    clear_self_checks()
    monkeypatch.setattr(expand, "select_rows", lambda rows, matrix: reference.select_rows(rows % 64, matrix))
    with pytest.raises(RuntimeError, match="row lookup kernel disagrees"):
        gpu.select_rows(torch.tensor([0], device=DEVICE), make_matrix(70, 8))


@pytest.mark.parametrize(
    ("rows", "case"),
    [
        (140, (50, 6, 16, 0, SIGNED)),
        (33, (40, 1, 20, 0, INT8)),
        (33, (70, 3, 3, 5, FREE)),
        (33, (170, 6, 3, 0, CHAINED)),
    ],
)
def test_prefill(rows, case):
    def run(x, matrix, bias):
        return PrefillKernel(x, matrix)(x, matrix, bias)

    x = randn(1, 2, case[0]) * torch.tensor([[1], [1e25]], device=DEVICE)
    assert_matches_reference(run, x.bfloat16(), make_matrix(rows, *case), randn(rows), rounding_count=3)


@pytest.mark.parametrize(
    ("token_count", "dtype", "rows", "name"),
    [
        (1024, BF16, 14336, "prefill"),
        (1023, BF16, 14336, "batch 128 x 128"),
        (1024, FP16, 14336, "batch 128 x 128"),
        (1024, BF16, 128256, "batch 128 x 128"),
    ],
)
def test_prefill_kernel_needs_a_long_bfloat16_prompt_and_a_bounded_matrix(token_count, dtype, rows, name):
    matrix = make_matrix(1, 4096)
    matrix = replace(matrix, layout=replace(matrix.layout, rows=rows, rotation=1024))
    assert launch.choose_kernel(torch.empty(token_count, 4096, dtype=dtype), matrix).name == name


@needs_gpu
@pytest.mark.parametrize(("dim", "weight_format"), [(1, INT8), (3, SIGNED), (3, CHAINED)])
def test_lookups_replay_in_a_graph(dim, weight_format):
    matrix, rows = make_matrix(5000, 2560, dim, 2560, 0, weight_format), torch.tensor([[7]], device=DEVICE)
    gpu.select_rows(rows, matrix)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = gpu.select_rows(rows, matrix)
    rows.fill_(4999)
    graph.replay()
    assert compute_relative_error(actual, reference.select_rows(rows, matrix)) < 1e-6
