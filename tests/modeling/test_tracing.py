import pytest
import torch
from torch import nn

from quantization_runs import CPU, build_mixtral, build_model, run_moe_pipeline, run_pipeline
from tiny import make_tiny_model
from transformers_cosvq.modeling.blocks import Decoder
from transformers_cosvq.modeling.tracing import trace_block, trace_decoder


@pytest.mark.parametrize(
    ("architecture", "residual_writers"),
    [
        ("llama", {"self_attn.o_proj": 1, "mlp.down_proj": 1}),
        ("granite", {"self_attn.o_proj": 0.25, "mlp.down_proj": 0.25}),
        ("opt", {"self_attn.out_proj": 1, "fc2": 1}),
        ("gemma2", {}),
    ],
)
@torch.no_grad()
def test_trace_finds_input_groups_and_residual_writers(architecture, residual_writers):
    decoder = Decoder(build_model(architecture))
    block = decoder.blocks[1]
    selected = [name for name, module in block.named_modules() if isinstance(module, nn.Linear)]
    trace = trace_block(block, selected, *decoder.probe_inputs[1], decoder.probe_length)
    assert trace.residual_writers == pytest.approx(residual_writers, abs=1e-3)
    assert sorted(trace.input_groups[0].layer_names) == [f"self_attn.{letter}_proj" for letter in "kqv"]
    assert len(trace.input_groups) == 4


@torch.no_grad()
def test_small_residual_updates_are_found_in_bfloat16():
    decoder = Decoder(make_tiny_model(dtype=torch.bfloat16))
    hidden, arguments = decoder.probe_inputs[1]
    trace = trace_block(decoder.blocks[1], [], hidden * 50, arguments, decoder.probe_length)
    assert trace.residual_writers == pytest.approx({"self_attn.o_proj": 1, "mlp.down_proj": 1}, abs=0.05)


@torch.no_grad()
def test_fused_experts_write_to_the_residual_stream():
    (trace,) = trace_decoder(Decoder(build_mixtral()), ["model.layers.0.mlp.experts"], CPU)
    assert trace.residual_writers == pytest.approx({"self_attn.o_proj": 1, "mlp.experts": 1}, abs=1e-3)


@pytest.mark.parametrize(
    ("use_weight", "stays_dense"),
    [
        (lambda weight, y: y + 0 * weight[0, :64], True),
        (lambda weight, y: y.to(weight.dtype), True),
        (lambda weight, y: y.to(weight.device), False),
    ],
)
def test_a_layer_whose_weight_the_block_reads_stays_dense(use_weight, stays_dense):
    model = make_tiny_model(num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(lambda mlp, _, y: use_weight(mlp.down_proj.weight, y))
    assert ("layers.0.mlp.down_proj" in run_pipeline(model).skipped) == stays_dense


def test_experts_with_another_forward_are_refused():
    model = build_mixtral()
    experts = model.model.layers[0].mlp.experts
    experts.__class__ = type("IdentityExperts", (type(experts),), {"forward": lambda self, x, *_: x})
    with pytest.raises(
        ValueError, match=r"MixtralForCausalLM: most .* model.layers.0.mlp.experts \(computes"
    ):
        run_moe_pipeline(model)
