import pytest
import torch
from huggingface_hub import ModelCard
from optimum.quantization_base import OptimumQuantizer
from transformers import AutoModelForCausalLM

from checkpoints import assert_same_tensors, compute_logits
from local_hub import local_hub
from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq import CosVQConfig, CosVQQuantizer

load = AutoModelForCausalLM.from_pretrained
FAST_SETTINGS = {
    "effort": "fast",
    "dataset": make_tiny_texts(),
    "num_samples": 4,
    "seq_len": 32,
    "device": "cpu",
}


def test_quantize_matches_from_pretrained(tmp_path):
    with local_hub(tmp_path) as hub:
        save_tiny_model(hub.add_repo("acme/base", "model"), num_hidden_layers=1)
        expected = load("acme/base", quantization_config=CosVQConfig(**FAST_SETTINGS))
        quantizer = CosVQQuantizer.from_pretrained("acme/base", **FAST_SETTINGS)
        directory = quantizer.quantize(tmp_path / "out")
    assert isinstance(quantizer, OptimumQuantizer)
    assert_same_tensors(load(directory).state_dict(), expected.state_dict())
    assert ModelCard.load(directory / "README.md").data.base_model == "acme/base"
    assert (directory / "tokenizer.json").exists()


def test_an_in_memory_model_is_quantized_and_saved(tmp_path):
    quantizer, model = (
        CosVQQuantizer(bits=3, **FAST_SETTINGS),
        make_tiny_model("gpt2", num_hidden_layers=1).train(),
    )
    assert quantizer.quantize_model(model, make_tiny_tokenizer()) is model
    quantizer.save(model, tmp_path)
    assert torch.equal(compute_logits(load(tmp_path)), compute_logits(model))
    with pytest.raises(ValueError, match="already quantized"):
        quantizer.quantize_model(model, make_tiny_tokenizer())
    expected = compute_logits(model)
    torch.testing.assert_close(compute_logits(model.dequantize()), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("settings", "device_or_dtype", "tokenizer", "message"),
    [
        ({}, "cpu", None, "tokenizer"),
        ({}, "meta", make_tiny_tokenizer(), "meta device"),
        ({}, torch.float64, make_tiny_tokenizer(), "dtype"),
        ({"dataset": "absent.txt"}, "cpu", make_tiny_tokenizer(), "absent.txt"),
        ({"modules_to_not_convert": ["absent"]}, "cpu", make_tiny_tokenizer(), "absent"),
    ],
)
def test_a_refused_model_is_unchanged(settings, device_or_dtype, tokenizer, message):
    model = make_tiny_model(num_hidden_layers=1).to(device_or_dtype)
    before = str(model), model.config.to_dict()
    with pytest.raises((ValueError, OSError), match=message):
        CosVQQuantizer(**FAST_SETTINGS | settings).quantize_model(model, tokenizer)
    assert (str(model), model.config.to_dict()) == before and not hasattr(model, "hf_quantizer")
