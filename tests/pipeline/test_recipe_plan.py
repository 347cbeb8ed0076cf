import pytest
import torch

from quantization_runs import EXPERT_STACKS, build_mixtral, run_moe_pipeline, run_pipeline
from tiny import make_tiny_model
from transformers_cosvq.format.layer_spec import LayerSpec
from transformers_cosvq.modeling.selection import plan_layer
from transformers_cosvq.pipeline.allocation import RATES, compute_byte_budget


@pytest.mark.parametrize("bits", [1.8, 2, 3.3])
def test_sensitive_layers_get_more_bits_within_the_budget(bits):
    model = make_tiny_model(num_hidden_layers=3)
    model.model.layers[1].mlp.down_proj.weight.data *= 0.01
    layers = run_pipeline(model, bits=bits).layers
    assert layers["layers.1.mlp.up_proj"]["bits"] == 1.5 < layers["layers.0.self_attn.v_proj"]["bits"]
    specs = list(map(LayerSpec.from_dict, layers.values()))
    candidates = [
        [plan_layer(torch.empty(spec.rows, spec.columns), rate) for rate in RATES] for spec in specs
    ]
    assert sum(spec.stored_bytes for spec in specs) <= compute_byte_budget(candidates, bits)


def test_insensitive_experts_get_fewer_bits():
    model = build_mixtral(num_hidden_layers=2)
    model.model.layers[0].mlp.experts.down_proj.data *= 0.01
    layers = run_moe_pipeline(model, bits=2.4).layers
    for name in EXPERT_STACKS:
        assert layers[name]["bits"] < layers[name.replace("layers.0", "layers.1")]["bits"]
