import gc
import os
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from checkpoints import assert_same_tensors, compute_logits
from quantization_runs import (
    assert_same_model,
    quantize_source,
)
from tiny import make_tiny_model, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.distillation import student
from transformers_cosvq.integrations.transformers.placement import Placement
from transformers_cosvq.modeling.blocks import Decoder
from transformers_cosvq.sequential.sequential_quantizer import SequentialQuantizer

ON_DISK = {"device_map": {"": "disk"}}
MIXED_DEVICE_MAP = {"model.layers.1": "disk", "lm_head": "disk"} | dict.fromkeys(
    ["model.layers.0", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
)
WITH_DISTILLATION = {"num_samples": 8, "solver": {"tuning_passes": 1}}


def read_tensors(source):
    return {key: tensor.clone() for key, tensor in load_file(source / "model.safetensors").items()}


@pytest.mark.parametrize(
    ("architecture", "model_options", "dtype", "offload_options"),
    [
        ("llama", {"dtype": torch.bfloat16}, "auto", {"device_map": MIXED_DEVICE_MAP}),
        ("llama", {"tie_word_embeddings": True}, torch.bfloat16, ON_DISK),
        ("gpt2", {}, "auto", {"device_map": "auto", "max_memory": {"cpu": 300_000}}),
        ("mixtral", {"num_local_experts": 3, "num_hidden_layers": 1}, "auto", ON_DISK),
    ],
    ids=["mixed", "converted and tied", "auto", "experts"],
)
def test_an_offloaded_model_gives_the_same_result(
    tmp_path, monkeypatch, architecture, model_options, dtype, offload_options
):
    source = save_tiny_model(tmp_path / "source", architecture, **model_options)
    expected = quantize_source(source, {"dtype": dtype}, **WITH_DISTILLATION)
    monkeypatch.setattr(student, "_MEMORY_FRACTION", 0)
    loading_options = {"dtype": dtype, "offload_folder": tmp_path / "offload"} | offload_options
    actual = quantize_source(source, loading_options, **WITH_DISTILLATION)
    assert_same_model(actual, expected)

    actual.save_pretrained(tmp_path / "saved")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(compute_logits(actual), compute_logits(expected))
    assert torch.equal(compute_logits(reloaded), compute_logits(expected))


@pytest.mark.parametrize("stored_head", ["equal", "different", "without embeddings"])
def test_an_offloaded_head_is_tied_as_it_is_in_memory(tmp_path, stored_head):
    source = save_tiny_model(tmp_path, tie_word_embeddings=True, num_hidden_layers=1)
    tensors = read_tensors(source)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (
        2 if stored_head == "different" else 1
    )
    if stored_head == "without embeddings":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    assert_same_tensors(quantize_source(source, ON_DISK).state_dict(), quantize_source(source).state_dict())


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_a_working_copy_is_freed_before_the_next_is_made(tmp_path, monkeypatch, architecture):
    """By reference counting alone: several copies could accumulate before the garbage collector runs."""
    references, live_counts, copy_block = [], [], Decoder.copy_block

    def track_copy(*arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        block = copy_block(*arguments)
        references.extend(map(weakref.ref, block.parameters()))
        return block

    monkeypatch.setattr(Decoder, "copy_block", track_copy)
    source = save_tiny_model(tmp_path / "source", architecture)
    gc.disable()
    try:
        quantize_source(source, ON_DISK | {"offload_folder": tmp_path / "offload"})
    finally:
        gc.enable()
    assert live_counts == [0] * 8  # two blocks: tracing, sensitivity forward and backward, quantization


def test_a_missing_tensor_is_named(tmp_path):
    source = save_tiny_model(tmp_path)
    tensors = read_tensors(source)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"no usable tensor model\.layers\.1\.mlp\.up_proj"):
        quantize_source(source, ON_DISK)


def test_a_source_that_changes_during_the_run_stops_it(tmp_path, monkeypatch):
    source = save_tiny_model(tmp_path)
    monkeypatch.setattr(
        SequentialQuantizer,
        "check_installed_block",
        lambda *_: os.utime(source / "model.safetensors", (1, 1)),
    )
    with pytest.raises(ValueError, match=r"model\.safetensors changed"):
        quantize_source(source, ON_DISK)


def test_the_source_is_not_loaded_onto_several_gpus():
    placement = Placement()
    assert placement.get_loading_device_map({"a": 0, "b": 1, "c": "disk"}) == {
        "a": "cpu",
        "b": "cpu",
        "c": "disk",
    }
    assert placement.get_loading_max_memory({0: 5, 1: 5, "cpu": 7}) == {"cpu": 7}
    assert Placement().get_loading_device_map({"": "cuda:1"}) == {"": "cuda:1"}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_peak_gpu_memory_does_not_grow_with_depth(tmp_path):
    peaks = []
    for depth in (2, 20):
        make_tiny_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=depth).save_pretrained(
            tmp_path
        )
        torch.cuda.reset_peak_memory_stats()
        model = quantize_source(
            tmp_path, {"device_map": "auto"}, device="cuda", tokenizer=make_tiny_tokenizer()
        )
        peaks.append(torch.cuda.max_memory_allocated())
        assert model.device.type == "cuda"
        del model
        gc.collect()
    assert peaks[1] < 1.5 * peaks[0]
