import re
from pathlib import Path

import pytest
import torch

from cosvq_kernels import CHAINED, dequantize, get_format
from cosvq_kernels.codebook import SIGNED_STRUCTURE
from matrices import compute_relative_error, make_random_matrix
from transformers_cosvq.format.layer_spec import LayerSpec, StackSpec
from transformers_cosvq.format.table_spec import MEAN, MEAN_SCALES, TableSpec
from transformers_cosvq.format.values import check_values
from transformers_cosvq.nn.stack import CosVQStack, stack_matrices
from transformers_cosvq.nn.table import Table
from transformers_cosvq.options import DIMS

FORMAT_DOCUMENT = (Path(__file__).parents[2] / "docs" / "format.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def decoders():
    """The functions that the first Python block of `docs/format.md` defines."""
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", FORMAT_DOCUMENT, re.DOTALL)[1], namespace)
    return namespace


@pytest.mark.parametrize("bits", DIMS)
@pytest.mark.parametrize("codebook", ["signed", "chained", "free"])
@pytest.mark.parametrize(
    ("rows", "columns", "rotation", "group"), [(1, 7, 1, 0), (70, 100, 32, 5), (32, 768, 384, 0)]
)
def test_the_documented_decoder_agrees(decoders, bits, codebook, rows, columns, rotation, group):
    spec = LayerSpec(rows, columns, bits, rotation, group * DIMS[bits] or None, codebook)
    matrix = make_random_matrix(rows, columns, DIMS[bits], rotation, group, get_format(codebook))
    tensors = {name: tensor.numpy() for name, tensor in spec.get_stored_tensors(matrix).items()}
    assert (
        compute_relative_error(
            torch.from_numpy(decoders["decode"](spec.to_dict(), **tensors)), dequantize(matrix)
        )
        < 1e-6
    )


@pytest.mark.parametrize(("bits", "dim"), [(8, 1), (4, 3)])
def test_the_documented_table_decoder_agrees(decoders, bits, dim):
    spec = TableSpec(70, 101, bits, 6)
    matrix = make_random_matrix(70, 101, dim, 6, weight_format=spec.weight_format)
    mean_tensors = {MEAN: torch.randn(101).half(), MEAN_SCALES: torch.randn(70).half()}
    table = Table(spec, spec.get_stored_tensors(matrix) | mean_tensors)
    tensors = {name: tensor.numpy() for name, tensor in table.named_buffers()}
    actual = torch.from_numpy(decoders["decode_table"](spec.to_dict(), **tensors))
    assert compute_relative_error(actual, table.dequantize()) < 1e-6


def test_the_documented_stack_decoder_agrees(decoders):
    spec = StackSpec(70, 100, 2.0, 32, 30, experts=3)
    stack = CosVQStack(
        spec, stack_matrices([make_random_matrix(70, 100, 6, 32, 5, seed=n) for n in range(3)])
    )
    tensors = {name: tensor.numpy() for name, tensor in stack.state_dict().items()}
    assert {name: array.shape for name, array in tensors.items()} == {
        name: shape for name, (shape, _) in spec.tensors.items()
    }
    actual = torch.from_numpy(decoders["decode_stack"](spec.to_dict(), **tensors))
    assert compute_relative_error(actual, stack.dequantize()) < 1e-6


@pytest.mark.parametrize("dim", SIGNED_STRUCTURE)
def test_the_documented_structure_matches_the_code(dim):
    masks = ", ".join(str(coordinate.sign_mask) for coordinate in SIGNED_STRUCTURE[dim])
    nibbles = ", ".join("".join("abc"[n] for n in coordinate.nibbles) for coordinate in SIGNED_STRUCTURE[dim])
    assert f"| {dim} | {masks} | {nibbles} |" in FORMAT_DOCUMENT


@pytest.mark.parametrize(
    ("tensor", "index", "value", "message"),
    [
        ("scales", (0, 3), torch.inf, "cosvq_scales"),
        ("column_scale", 5, torch.nan, "cosvq_column_scale"),
        ("codebook", (0, 0, 1), 64, "cosvq_codebook"),  # one coordinate too large
        ("codebook", (0, 0, 0), 22, "cosvq_codebook"),  # the sum of the coordinates too large
        ("codebook", (2, 0, 1), -1, "cosvq_codebook"),  # a nibble that is not read
    ],
)
def test_invalid_value_error_names_the_tensor(tensor, index, value, message):
    matrix = make_random_matrix(40, 64)
    check_values(matrix)
    getattr(matrix, tensor)[index] = value
    with pytest.raises(ValueError, match=message):
        check_values(matrix)


@pytest.mark.parametrize(
    ("others", "first", "is_valid"), [(0, 63, True), (0, -64, True), (0, 64, False), (21, 22, False)]
)
def test_chained_levels_are_limited_per_coordinate_and_in_total(others, first, is_valid):
    matrix = make_random_matrix(40, 64, weight_format=CHAINED)
    check_values(matrix)
    matrix.codebook.fill_(others)[0, 3] = first
    assert [name for name, _ in CHAINED.find_invalid_values(matrix)] == ([] if is_valid else ["codebook"])


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 0},
        {"rows": True},
        {"rows": None},
        {"columns": 2.5},
        {"bits": 5},
        {"bits": []},
        {"rotation": 34},
        {"group_size": 128},
        {"codebook": "x"},
        {"codebook_from": 1},
        {"error": float("nan")},
        {"error": 10**20},
    ],
    ids=str,
)
def test_invalid_layer_spec_error_is_one_line_with_the_field_and_value(change):
    ((name, value),) = change.items()
    with pytest.raises(ValueError, match=name) as error:
        LayerSpec.from_dict(LayerSpec(40, 64, 2.0, 32).to_dict() | change)
    assert repr(value) in str(error.value) and "\n" not in str(error.value)
