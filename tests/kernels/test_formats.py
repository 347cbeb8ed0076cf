"""The `WeightFormat` interface: its implementations, and a format that is defined outside the package."""

import copy
import pickle
from dataclasses import dataclass, replace

import pytest
import torch

import cosvq_kernels
from cosvq_kernels import CHAINED, FREE, INT8, SIGNED, Layout, PackedMatrix, dequantize, get_format, reference
from cosvq_kernels.codebook import expand_levels
from cosvq_kernels.formats import FORMATS
from cosvq_kernels.formats.free import FreeFormat
from cosvq_kernels.ops import flatten_matrix, unflatten_matrix
from matrices import make_random_matrix
from transformers_cosvq.format.codebook import load_default_levels
from transformers_cosvq.options import DIMS

all_formats = pytest.mark.parametrize("weight_format", FORMATS.values(), ids=FORMATS)


@all_formats
def test_copies_of_a_format_are_identical(weight_format):
    assert copy.deepcopy(weight_format) is pickle.loads(pickle.dumps(weight_format)) is weight_format


def test_unknown_format_name_is_rejected():
    with pytest.raises(ValueError, match=r"one of \['signed', 'chained', 'free', 'int8'\], got 'int4'"):
        get_format("int4")


def test_config_offers_the_bit_widths_of_the_codebook_formats():
    assert DIMS == SIGNED.dims == CHAINED.dims == FREE.dims


@all_formats
def test_selected_tiles_decode_to_their_rows(weight_format):
    matrix = make_random_matrix(96, 50, max(weight_format.dims.values()), weight_format=weight_format)
    actual = dequantize(weight_format.select_tiles(matrix, torch.tensor([2, 0])))
    torch.testing.assert_close(actual, dequantize(matrix).view(3, 32, 50)[[2, 0]].flatten(0, 1))


def test_distortion_has_the_known_values():
    levels = load_default_levels(6)
    assert SIGNED.measure_distortion(levels) == pytest.approx(0.0943, rel=0.03)
    # The distortion is measured at the optimal scale, so it does not depend on the codebook's norm.
    assert FREE.measure_distortion(2 * expand_levels(levels).half()) == SIGNED.measure_distortion(levels)
    # Uniform rounding has error step² / 12, and the absmax of 4,096 unit Gaussians is about 3.8.
    assert INT8.measure_distortion(torch.empty(0)) == pytest.approx((3.8 / 127) ** 2 / 12, rel=0.1)


@dataclass(frozen=True)
class GainLayout(Layout):
    exponent: int

    def to_list(self):
        return [*super().to_list(), self.exponent]


@dataclass(slots=True, eq=False)
class GainMatrix(PackedMatrix):
    gains: torch.Tensor

    @property
    def tensors(self):
        return *PackedMatrix.tensors.fget(self), self.gains


class GainFormat(FreeFormat):
    """Multiplies every row by `gains ** exponent`: one additional tensor and one additional layout field."""

    name, layout_class, matrix_class = "gain", GainLayout, GainMatrix

    def get_tensor_specs(self, layout):
        return super().get_tensor_specs(layout) | {"gains": ((layout.rows, 1), torch.float32)}

    def decode_chunks(self, matrix, chunks):
        for rows, weights in zip(chunks, super().decode_chunks(matrix, chunks), strict=True):
            yield weights * matrix.gains[rows] ** matrix.layout.exponent

    def decode_rows(self, matrix, rows):
        return super().decode_rows(matrix, rows) * matrix.gains[rows] ** matrix.layout.exponent

    def choose_cpu_kernel(self, target, x, matrix, bias):
        return reference.linear


def test_new_format_needs_no_change_to_the_operators(monkeypatch):
    monkeypatch.setitem(FORMATS, "gain", GainFormat())
    base, gains = make_random_matrix(40, 64, weight_format=FREE), torch.rand(40, 1) + 1
    matrix = GainMatrix(get_format("gain"), GainLayout(*base.layout.to_list(), 2), *base.tensors, gains)
    weight, x = dequantize(base) * gains**2, torch.randn(3, 64, requires_grad=True)

    assert unflatten_matrix(*flatten_matrix(matrix)).gains is gains
    torch.testing.assert_close(cosvq_kernels.select_rows(torch.tensor([39, 0]), matrix), weight[[39, 0]])
    torch.testing.assert_close(cosvq_kernels.linear(x.detach(), matrix), x @ weight.T)
    (gradient,) = torch.autograd.grad(cosvq_kernels.linear(x, matrix).sum(), x)
    torch.testing.assert_close(gradient, weight.sum(0).expand(3, -1))
    with pytest.raises(ValueError, match=r"gains must be torch.float32 \[40, 1\]"):
        cosvq_kernels.linear(x.detach(), replace(matrix, gains=gains[1:]))
