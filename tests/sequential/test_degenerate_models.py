"""Models whose weights or activations are degenerate, quantized as a user would."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import make_fast_config
from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer
from transformers_cosvq.distillation.divergence import compute_kl_divergence
from transformers_cosvq.nn.dense import find_quantized_layers

TEST_TOKENS = torch.tensor([make_tiny_tokenizer().encode(text)[:48] for text in make_tiny_texts(8, seed=1)])
VARIANTS = {
    "plain": {"solver": {"output_aware": False, "tuning_passes": 0}},
    "output-aware and distilled": {"solver": {"output_aware": True, "tuning_passes": 1}},
    "paper": {"recipe": "paper"},
    "paper and distilled": {"recipe": "paper", "solver": {"tuning_passes": 1}},
}
pytestmark = pytest.mark.parametrize("variant", VARIANTS)


def build_scaled_model(*changes, dtype=torch.float32, block_count=1):
    """A change `(name, entries, factor)` scales entries of the first parameter whose path has `name`."""
    model = make_tiny_model(num_hidden_layers=block_count)
    for name, entries, factor in changes:
        parameter = next(tensor for path, tensor in model.named_parameters() if name in path)
        parameter.data[entries] *= factor
    return model.to(dtype)


def scale_residual_stream(factor):
    """Return changes that do not affect a one-block model's predictions."""
    return [(name, ..., factor) for name in ("embed_tokens", "o_proj", "down_proj")]


def scale_mlp_activations(factor, neurons=...):
    return [("up_proj", neurons, factor), ("down_proj", (slice(None), neurons), 1 / factor)]


@torch.no_grad()
def compute_log_probs(model):
    return model(TEST_TOKENS).logits.float().log_softmax(-1)


@pytest.fixture
def assert_usable_result(variant, tmp_path):
    def check_result(original, max_kl_ratio=0.1, **settings):
        """`max_kl_ratio` is relative to the KL of deleting the blocks. An ordinary model reaches 0.03."""
        original.save_pretrained(tmp_path)
        config = make_fast_config(tokenizer=make_tiny_tokenizer(), **VARIANTS[variant], **settings)
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
        assert model.dtype == original.dtype
        assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
        assert compute_log_probs(model).isfinite().all()

        layers = find_quantized_layers(model)
        assert len(layers) == 7 * len(original.model.layers)
        for name, layer in layers.items():
            weight = original.get_submodule(name).weight.float()
            assert (layer.dequantize() - weight).square().sum() < 0.45 * weight.square().sum() + 1e-6, name

        expected, actual = compute_log_probs(original.float()), compute_log_probs(model.to(torch.float32))
        del original.model.layers[:]
        max_kl = max_kl_ratio * compute_kl_divergence(expected, compute_log_probs(original)).mean()
        assert compute_kl_divergence(expected, actual).mean() < max_kl
        assert 0 <= model.config.quantization_config.held_out["kl"] < max_kl

    return check_result


def test_zero_and_rank_one_hessians(assert_usable_result):
    rank_one = [("post_attention_layernorm", slice(1, None), 0), ("post_attention_layernorm", 0, 8)]
    assert_usable_result(build_scaled_model(("input_layernorm", ..., 0), *rank_one))


def test_dead_columns_and_zero_rows(assert_usable_result):
    dead = [("input_layernorm", slice(0, None, 3), 0), ("post_attention_layernorm", slice(24), 0)]
    names = ("embed_tokens", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head")
    assert_usable_result(
        build_scaled_model(*dead, *((name, slice(0, None, 4), 0) for name in names), ("k_proj", ..., 0))
    )


def test_huge_outliers(assert_usable_result):
    massive = ("embed_tokens", (make_tiny_tokenizer().encode("q"), 5), 1e6)
    assert_usable_result(
        build_scaled_model(massive, *scale_mlp_activations(1e3, 3), ("gate_proj", (3, 7), 100)), 0.25
    )


def test_bf16_activations_beyond_the_fp16_range(assert_usable_result):
    assert_usable_result(
        build_scaled_model(*scale_residual_stream(2**20), *scale_mlp_activations(2**17), dtype=torch.bfloat16)
    )


def test_fp16_activations_whose_squares_overflow(assert_usable_result):
    assert_usable_result(build_scaled_model(*scale_residual_stream(2**12), dtype=torch.float16))


def test_fewer_tokens_than_columns(assert_usable_result):
    assert_usable_result(build_scaled_model(), 0.25, num_samples=2, seq_len=16)
