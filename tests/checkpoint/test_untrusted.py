"""Corruption that no single tensor header reveals. `scripts/fuzz_checkpoints.py` tests it at random."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from checkpoints import compute_logits, edit_config, edit_tensors, save_random_checkpoint
from transformers_cosvq.checkpoint.files import summarize_directory

load = AutoModelForCausalLM.from_pretrained
INDEX, NORM = "model.safetensors.index.json", "model.norm.weight"


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved_checkpoint")
    save_random_checkpoint(directory, "llama", "20KB", num_hidden_layers=1, attention_bias=True)
    return directory


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"num_hidden_layers": 10**12}, "'num_hidden_layers' .* is 1000000000000; the limit is 1024"),
        ({"rms_norm_eps": -1.0}, r"'rms_norm_eps' .* is -1\.0; the limit is 0"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": math.nan}}, "'rope_theta' .* is nan"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0.0}}, "inv_freq.*rope_parameters"),
        ({"attention_bias": False}, r"_proj\.bias', which its config does not declare"),
    ],
)
def test_an_out_of_range_model_config_is_refused(checkpoint_copy, edit, message):
    with edit_config(checkpoint_copy) as config:
        config |= edit
    with pytest.raises(ValueError, match=message):
        load(checkpoint_copy)


@pytest.mark.parametrize("model_type", ["mistral", "qwen2"])
def test_a_zero_sliding_window_is_refused_only_with_sliding_layers(tmp_path, model_type):
    expected = compute_logits(save_random_checkpoint(tmp_path, model_type, num_hidden_layers=1))
    with edit_config(tmp_path) as config:
        config |= {"sliding_window": 0, "use_sliding_window": True}
    if "layer_types" in config:
        assert torch.equal(compute_logits(load(tmp_path)), expected)
        with edit_config(tmp_path) as config:
            config["layer_types"] = ["sliding_attention"]
    with pytest.raises(ValueError, match=r"'sliding_window' .* is 0; the minimum is 1"):
        load(tmp_path)


def test_a_huge_mask_is_refused_before_it_is_allocated(tmp_path):
    sizes = {"num_hidden_layers": 1, "attention_types": [[["global"], 1]], "num_layers": 1}
    save_random_checkpoint(tmp_path, "gpt_neo", **sizes)
    with edit_config(tmp_path) as config, edit_tensors(tmp_path) as tensors:
        config["max_position_embeddings"] = 1 << 17
        tensors["transformer.wpe.weight"] = torch.zeros(1 << 17, 64, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"bytes of buffers such as .*attention\.bias"):
        load(tmp_path)


def test_nan_in_a_stored_buffer_is_refused(tmp_path):
    sizes = {"num_hidden_layers": 1, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2}
    save_random_checkpoint(tmp_path, "minimax_m2", **sizes)
    with edit_tensors(tmp_path) as tensors:
        next(tensor for key, tensor in tensors.items() if key.endswith("e_score_correction_bias"))[0] = (
            math.nan
        )
    with pytest.raises(ValueError, match="e_score_correction_bias holds NaN"):
        load(tmp_path)


@pytest.mark.parametrize("fault", ["unlisted", "misplaced", "twice", "outside"])
def test_shards_must_agree_with_their_index(checkpoint_copy, fault):
    with edit_config(checkpoint_copy, INDEX) as index:
        weight_map = index["weight_map"]
        other_shard = min(set(weight_map.values()) - {weight_map[NORM]})
        if fault == "unlisted":
            del weight_map[NORM]
        elif fault == "twice":
            tensors = {
                key: tensor.clone() for key, tensor in load_file(checkpoint_copy / other_shard).items()
            }
            save_file(tensors | {NORM: torch.zeros(64)}, checkpoint_copy / other_shard)
        else:
            weight_map[NORM] = (
                other_shard if fault == "misplaced" else f"../{checkpoint_copy.name}/{weight_map[NORM]}"
            )
    for read in (load, summarize_directory):
        with pytest.raises(ValueError, match=rf"index\.json .*({NORM}|outside)"):
            read(checkpoint_copy)


def test_a_variant_loads_beside_other_shards(checkpoint_copy):
    model = load(checkpoint_copy)
    model.save_pretrained(checkpoint_copy, variant="second", max_shard_size="40KB")
    assert torch.equal(compute_logits(load(checkpoint_copy, variant="second")), compute_logits(model))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config["layers"].pop("layers.0.mlp.up_proj"), "that its config does not list"),
        (lambda config: config["layers"]["layers.0.mlp.up_proj"].update(error=10**400), "error must be"),
        (lambda config: config.update(held_out={"kl": 10**400}), "kl"),
        (lambda config: config.update(calibration={"x": json.loads("[" * 600 + "]" * 600)}), "nested"),
    ],
)
def test_summarizing_an_invalid_config_raises(checkpoint_copy, edit, message):
    with edit_config(checkpoint_copy) as config:
        edit(config["quantization_config"])
    with pytest.raises(ValueError, match=message):
        summarize_directory(checkpoint_copy)


def test_a_shape_that_overflows_is_refused(checkpoint_copy):
    header = json.dumps({"x": {"dtype": "U8", "shape": [0, 1 << 63], "data_offsets": [0, 0]}}).encode()
    (checkpoint_copy / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match="is damaged"):
        summarize_directory(checkpoint_copy)
