import pytest
import torch

from checkpoints import assert_same_tensors
from quantization_runs import build_model, run_pipeline
from tiny import make_tiny_model
from transformers_cosvq.modeling import blocks
from transformers_cosvq.nn import CosVQLinear
from transformers_cosvq.sequential import block_quantizer


def test_the_tensors_depend_on_the_seed_and_not_on_the_cache(monkeypatch):
    models = [make_tiny_model() for _ in range(3)]
    run_pipeline(models[0])
    run_pipeline(models[1], seed=1)
    monkeypatch.setattr(block_quantizer, "_MAX_CACHE_BYTES", {})
    run_pipeline(models[2])
    expected, reseeded, uncached = (model.state_dict() for model in models)
    assert_same_tensors(uncached, expected)
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(reseeded[name], expected[name])


def test_more_bits_and_the_correction_both_lower_the_kl():
    def get_kl(**settings):
        return run_pipeline(make_tiny_model(num_hidden_layers=3), num_samples=64, **settings).held_out["kl"]

    assert get_kl(bits=4) < get_kl(bits=3) < get_kl(bits=2) < get_kl(bits=2, solver={"correction": 0})


@pytest.mark.parametrize(
    ("change_output", "message"),
    [
        (lambda y: y[99], "block 0 fails with quantized layers"),
        (torch.neg, "block 0 computes something else"),
        (lambda y: y * torch.inf, r"quantized model's outputs at model\.layers\.0 are not finite"),
    ],
)
def test_a_block_that_changes_with_quantized_layers_is_refused(change_output, message):
    model = make_tiny_model()
    model.model.layers[0].mlp.register_forward_hook(
        lambda mlp, _, y: change_output(y) if isinstance(mlp.down_proj, CosVQLinear) else y
    )
    with pytest.raises(ValueError, match=message):
        run_pipeline(model)


@pytest.mark.parametrize("measures_sensitivity", [False, True])
def test_calibration_activations_that_are_not_finite_name_their_layer(measures_sensitivity):
    model = make_tiny_model()
    model.model.layers[1].post_attention_layernorm.register_forward_hook(
        lambda module, inputs, y: y * torch.inf if y.shape[1] > blocks.PROBE_TOKENS else y
    )
    solver = dict.fromkeys(["output_aware", "mix_rates"], measures_sensitivity)
    with pytest.raises(ValueError, match=r"activations at model\.layers\.1\.mlp\.gate_proj are not finite"):
        run_pipeline(model, solver=solver)


def test_blocks_that_share_keys_and_values_are_quantized_in_bfloat16():
    assert len(run_pipeline(build_model("gemma4_text", dtype=torch.bfloat16)).layers) == 24
