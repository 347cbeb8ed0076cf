"""The held-out score is that of the model as it is saved, in its dtype."""

import pytest
import torch

from checkpoints import assert_same_tensors, compute_logits
from quantization_runs import (
    ARCHITECTURES,
    build_gpt_oss,
    build_listed_moe,
    build_mixtral,
    build_model,
    measure_kl,
    quantize_copy,
    quantize_source,
    run_pipeline,
)
from tiny import make_tiny_model, make_tiny_tokenizer
from transformers_cosvq.distillation import student
from transformers_cosvq.modeling import blocks
from transformers_cosvq.nn import CosVQLinear
from transformers_cosvq.pipeline import quantize as pipeline
from transformers_cosvq.runtime import copies, numerics
from transformers_cosvq.sequential import block_quantizer
from transformers_cosvq.sequential.embedding_tables import CompressedHead

FP16_HINT = r' are not finite in float16.*dtype="bfloat16"'


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("tuning_passes", [0, 1])
def test_the_reported_kl_equals_the_finished_models(architecture, tuning_passes):
    """The reference comes from the stored activation streams, so this checks every partial forward pass."""
    original = build_model(architecture)
    model, result, tokens = quantize_copy(original, solver={"tuning_passes": tuning_passes})
    assert result.held_out["kl"] == pytest.approx(measure_kl(original, model, tokens), rel=0.01, abs=1e-5)
    assert all("embeddings" in reason for reason in result.skipped.values())
    assert all(isinstance(model.base_model.get_submodule(name), CosVQLinear) for name in result.layers)


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (lambda: build_mixtral(output_router_logits=True), {"group_size": 24}),
        (build_gpt_oss, {"solver": {"tuning_passes": 1}}),
        (build_listed_moe, {"solver": {"tuning_passes": 1}}),
        (build_mixtral, {"recipe": "paper", "solver": {"sweeps": 0}}),
    ],
    ids=["mixtral", "gpt-oss", "listed", "paper"],
)
def test_the_reported_kl_includes_experts_and_routers_are_unchanged(build, settings):
    original = build()
    model, result, tokens = quantize_copy(original, num_samples=8, seq_len=32, **settings)
    assert result.held_out["kl"] == pytest.approx(measure_kl(original, model, tokens), rel=0.05)

    routers = [name for name in result.skipped if name.startswith("layers")]
    assert {result.skipped[name] for name in routers} == {"routes tokens to experts"}
    for name in routers:
        assert_same_tensors(*(lm.model.get_submodule(name).state_dict() for lm in (model, original)))


@pytest.mark.parametrize(("architecture", "head_bits"), [("llama", 8), ("gpt2", 4)])
def test_the_reported_kl_includes_the_tables(architecture, head_bits):
    original = make_tiny_model(architecture)
    model, result, tokens = quantize_copy(original, bits=4, head_bits=head_bits, num_samples=4, seq_len=32)
    assert result.held_out["kl"] == pytest.approx(measure_kl(original, model, tokens), abs=1e-5)
    assert model.lm_head.table.spec.bits == head_bits
    assert list(result.skipped) == (["wpe"] if architecture == "gpt2" else [])


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("llama", torch.bfloat16), ("gpt2", torch.float16), ("mixtral", torch.bfloat16)],
)
def test_the_reported_kl_with_the_compute_settings_of_a_gpu(monkeypatch, architecture, dtype):
    """A GPU computes in the model's 16-bit dtype, caches no outputs and holds one block at a time."""
    for module in (blocks, copies, numerics, student):
        monkeypatch.setattr(module, "get_compute_dtype", lambda device: None)
    monkeypatch.setattr(block_quantizer, "_MAX_CACHE_BYTES", {})
    monkeypatch.setattr(student, "_MEMORY_FRACTION", 0)
    original = make_tiny_model(architecture, dtype, num_hidden_layers=1)
    model, result, tokens = quantize_copy(
        original, head_bits=8, num_samples=4, seq_len=32, solver={"tuning_passes": 1}
    )
    assert result.held_out["kl"] == pytest.approx(measure_kl(original, model, tokens), rel=0.03)


def test_the_reported_kl_includes_the_rounding_of_bfloat16_activations():
    """LayerNorm removes an offset of the residual stream, but BF16 has already rounded the signal away."""
    original = make_tiny_model("gpt2", torch.bfloat16)
    original.transformer.h[0].attn.c_proj.bias.data += 100
    original.transformer.h[1].mlp.c_proj.bias.data -= 100
    model, result, tokens = quantize_copy(original, bits=4, head_bits=8, num_samples=4, seq_len=32)
    saved_kl = measure_kl(original.float(), model, tokens)
    assert saved_kl > 3 * measure_kl(original, model.float(), tokens)
    assert result.held_out["kl"] == pytest.approx(saved_kl, rel=0.03)


@pytest.mark.parametrize(
    ("factors", "layer_name"),
    [
        ({"lm_head": 2**16}, "lm_head"),
        ({"up_proj": 2**17, "down_proj": 2**-17}, "model.layers.0.mlp.up_proj"),
    ],
    ids=["logits", "activations"],
)
def test_a_source_that_overflows_in_float16_is_refused_before_any_work(tmp_path, factors, layer_name):
    original = make_tiny_model(num_hidden_layers=1)
    for name, parameter in original.named_parameters():
        parameter.data *= factors.get(name.split(".")[-2], 1)
    original.half().save_pretrained(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "split_calibration", lambda *_: pytest.fail("the run started"))
        with pytest.raises(ValueError, match=f"original model's outputs at {layer_name}{FP16_HINT}"):
            quantize_source(tmp_path, tokenizer=make_tiny_tokenizer())
    model = quantize_source(tmp_path, {"dtype": "bfloat16"}, tokenizer=make_tiny_tokenizer())
    assert compute_logits(model).isfinite().all()


@pytest.mark.parametrize("tuning_passes", [0, 1])
@pytest.mark.parametrize("layer_name", ["lm_head", "model.layers.0.self_attn.v_proj"])
@torch.no_grad()
def test_an_overflow_that_the_probe_misses_is_an_error(layer_name, tuning_passes):
    """Channel 0 is nonzero only for the letter e, and one layer multiplies it by 20,000."""
    model = make_tiny_model(num_hidden_layers=1)
    block = model.model.layers[0]
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[make_tiny_tokenizer().encode("e"), 0] = 100
    block.self_attn.o_proj.weight[0] = block.mlp.down_proj.weight[0] = 0
    block.self_attn.o_proj.weight *= 2**-10
    model.get_submodule(layer_name).weight[:, 0] = 20_000
    assert model.half()(torch.arange(blocks.PROBE_TOKENS)[None]).logits.isfinite().all()
    with pytest.raises(ValueError, match=f"outputs at {layer_name}{FP16_HINT}"):
        run_pipeline(model, bits=4, head_bits=8, num_samples=4, solver={"tuning_passes": tuning_passes})


@pytest.mark.parametrize("tuning_passes", [0, 2])
def test_a_nan_in_a_quantized_layer_is_named(monkeypatch, tuning_passes):
    def corrupt_scales(model, *arguments):
        model.model.layers[1].mlp.up_proj.matrix.scales[0, 3] = torch.nan
        return CompressedHead(model)

    monkeypatch.setattr(pipeline, "compress_head", corrupt_scales)
    with pytest.raises(ValueError, match=r"outputs at model\.layers\.1\.mlp\.up_proj are not finite$"):
        run_pipeline(make_tiny_model(), solver={"tuning_passes": tuning_passes})
