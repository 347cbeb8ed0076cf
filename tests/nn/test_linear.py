import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from matrices import compute_relative_error, make_random_matrix
from transformers_cosvq.format.layer_spec import LayerSpec
from transformers_cosvq.nn.dense import to_dense, to_quantized

SPEC = LayerSpec(rows=40, columns=100, bits=2.0, rotation=32)


def make_quantized_layer(dense=None):
    torch.manual_seed(0)
    return to_quantized(dense or nn.Linear(100, 40), SPEC, make_random_matrix(40, 100))


@pytest.mark.parametrize("dense", [nn.Linear(100, 40), nn.Linear(100, 40, bias=False), Conv1D(40, 100)])
def test_dequantized_layer_has_the_same_class_and_outputs(dense):
    layer, x = make_quantized_layer(dense), torch.randn(3, 100)
    dequantized = to_dense(layer, torch.float32)
    assert type(dequantized) is type(dense)
    assert compute_relative_error(layer(x), dequantized(x)) < 1e-4


def test_spec_counts_every_stored_byte():
    state = make_quantized_layer(nn.Linear(100, 40, bias=False)).state_dict()
    assert sum(tensor.nbytes for tensor in state.values()) == SPEC.stored_bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_casts_apply_to_the_bias_but_not_the_scales(dtype):
    layer = make_quantized_layer()
    cast = copy.deepcopy(layer).to(dtype)
    assert cast.bias.dtype == dtype
    torch.testing.assert_close(cast.matrix.tensors, layer.matrix.tensors, atol=0, rtol=0)
    assert {tensor.device.type for tensor in cast.to("meta", dtype).matrix.tensors} == {"meta"}


@pytest.mark.parametrize("grad", [False, True])
def test_compiles_as_one_graph(grad):
    layer, x = make_quantized_layer(), torch.randn(3, 100)
    with torch.set_grad_enabled(grad):
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_decode_allocates_no_dense_weight():
    spec = LayerSpec(rows=1024, columns=1024, bits=2.0, rotation=32)
    layer = to_quantized(nn.Linear(1024, 1024, bias=False), spec, make_random_matrix(1024, 1024))
    x = torch.randn(1, 1024)
    layer(x)
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(x)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < layer.weight.nbytes / 10
