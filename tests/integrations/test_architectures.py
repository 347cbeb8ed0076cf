import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from checkpoints import compute_logits, make_fast_config
from matrices import compute_relative_error
from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.cli import main
from transformers_cosvq.publishing.hub import list_checkpoint_files

load = AutoModelForCausalLM.from_pretrained
HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# Model type -> (config overrides, number of quantized layers).
FAMILIES = {
    "llama": ({}, 7),
    "qwen2": ({}, 7),
    "qwen3": ({"head_dim": 16}, 7),
    "qwen3_5_text": (HYBRID, 13),
    "mistral": ({}, 7),
    "gemma2": ({"head_dim": 16}, 7),
    "gemma3_text": ({"head_dim": 16}, 7),
    "phi3": ({}, 4),
    "gpt2": ({}, 4),
    "opt": ({"ffn_dim": 96, "word_embed_proj_dim": 64}, 6),
    "gpt_neox": ({}, 4),
    "falcon": ({}, 4),
}
PROCESSOR = {"preprocessor_config.json": '{"size": 8}', "chat_template.json": '{"chat_template": "x"}'}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_quantized_model_reloads_and_matches_its_dequantized_copy(model_type, tmp_path):
    options, layer_count = FAMILIES[model_type]
    source = save_tiny_model(tmp_path / "source", model_type, **{"num_hidden_layers": 1} | options)
    model = load(source, quantization_config=make_fast_config(tokenizer=make_tiny_tokenizer()))
    model.save_pretrained(tmp_path / "out")
    reloaded = load(tmp_path / "out")
    assert len(reloaded.config.quantization_config.layers) == layer_count
    assert torch.equal(compute_logits(reloaded), compute_logits(model))
    assert compute_relative_error(compute_logits(model), compute_logits(reloaded.dequantize())) < 0.05


def save_vision_model(directory, model_type, text, vision):
    config = AutoConfig.for_model(model_type, text_config=text.config.to_dict(), vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    make_tiny_tokenizer().save_pretrained(directory)
    for name, content in PROCESSOR.items():
        (directory / name).write_text(content)
    return directory


def read_processor_files(directory):
    return {name: (directory / name).read_text() for name in PROCESSOR if (directory / name).exists()}


def test_a_wider_vision_encoder_of_equal_depth_stays_dense(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **sizes}
    source = save_vision_model(tmp_path / "source", "llava", make_tiny_model(), vision)
    load_multimodal = AutoModelForImageTextToText.from_pretrained
    load_multimodal(
        source, quantization_config=make_fast_config(solver={"tuning_passes": 1})
    ).save_pretrained(tmp_path / "a")
    make_tiny_tokenizer().save_pretrained(tmp_path / "b")  # must not prevent copying the processor files
    load_multimodal(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert read_processor_files(tmp_path / "b") == PROCESSOR
    assert set(PROCESSOR) <= set(list_checkpoint_files(tmp_path / "b"))
    card = (tmp_path / "b" / "README.md").read_text()
    assert "AutoModelForImageTextToText.from_pretrained" in card and "## Quality" in card

    model, original = load_multimodal(tmp_path / "b"), load_multimodal(source)
    layers = model.config.quantization_config.layers
    assert len(layers) == 14 and all(name.startswith("language_model.") for name in layers)
    encoder_states = (candidate.model.vision_tower.state_dict() for candidate in (model, original))
    torch.testing.assert_close(*encoder_states, atol=0, rtol=0)
    model.config.image_token_id = 9
    inputs = {"input_ids": torch.tensor([[5, 9, 9, 9, 9, 6]]), "pixel_values": torch.ones(1, 3, 8, 8)}
    assert compute_relative_error(model(**inputs).logits, model.dequantize()(**inputs).logits) < 0.05


def test_the_command_keeps_the_vision_encoder_and_the_language_model_loads_separately(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    source = save_vision_model(
        tmp_path / "source", "qwen3_5", make_tiny_model("qwen3_5_text", **HYBRID), vision
    )
    text, out = tmp_path / "text.txt", tmp_path / "out"
    text.write_text("\n\n".join(make_tiny_texts()))
    flags = ["--effort", "fast", "--num-samples", "4", "--seq-len", "32", "--dataset", str(text)]
    main(["quantize", str(source), "--output", str(out), *flags])
    assert any("visual" in name for name in load_file(out / "model.safetensors"))
    assert read_processor_files(out) == PROCESSOR

    text_model = load(out)
    assert (
        compute_relative_error(
            compute_logits(text_model), compute_logits(AutoModelForImageTextToText.from_pretrained(out))
        )
        < 0.02
    )
    text_model.save_pretrained(tmp_path / "alone")
    assert torch.equal(compute_logits(load(tmp_path / "alone")), compute_logits(text_model))
    assert not read_processor_files(tmp_path / "alone")
    assert "visual" not in str(
        json.loads((tmp_path / "alone/config.json").read_text())["quantization_config"]
    )
