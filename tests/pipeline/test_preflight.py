import pytest
import torch

from quantization_runs import (
    assert_same_model,
    build_gpt_oss,
    quantize_source,
    record_calls,
    run_moe_pipeline,
    run_pipeline,
)
from tiny import make_tiny_model, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.pipeline.resource_estimate import ResourceEstimate
from transformers_cosvq.runtime import machine
from transformers_cosvq.runtime.store import DiskStore


@pytest.mark.parametrize(
    ("parameter", "value", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", torch.nan, "the weights of model.layers.1.mlp.up_proj"),
        ("model.embed_tokens.weight", torch.nan, "the weights of model.embed_tokens"),
        ("model.layers.1.post_attention_layernorm.weight", 3e38, "outputs at model.layers.1.post_attention"),
        ("model.norm.weight", 3e38, "outputs at model.norm are not finite"),
    ],
)
def test_a_source_that_is_not_finite_is_refused_with_the_layers_name(parameter, value, message):
    model = make_tiny_model()
    model.get_parameter(parameter).data[3] = value
    with pytest.raises(ValueError, match=message):
        run_pipeline(model)


def test_a_nan_in_an_expert_without_tokens_is_named():
    model = build_gpt_oss(num_hidden_layers=1)
    model.model.layers[0].mlp.experts.down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"weights of model.layers.0.mlp.experts.down_proj are not finite"):
        run_moe_pipeline(model)


def test_a_weight_that_overflows_in_the_requested_dtype_is_named(tmp_path):
    model = make_tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path)
    loading_options = {"dtype": torch.float16, "device_map": {"": "disk"}}
    with pytest.raises(
        ValueError, match=r"weights of model\.layers\.1\.mlp\.up_proj are not finite.*bfloat16"
    ):
        quantize_source(tmp_path, loading_options, tokenizer=make_tiny_tokenizer())


def test_the_store_moves_to_a_temporary_directory_if_it_exceeds_memory(tmp_path, monkeypatch):
    source, saves = save_tiny_model(tmp_path), record_calls(monkeypatch, DiskStore, "save")
    expected = quantize_source(source)
    assert not saves
    monkeypatch.setattr(ResourceEstimate, "store_fits_in_memory", False)
    assert_same_model(quantize_source(source), expected)
    disk_store, *_ = saves.pop()
    assert not disk_store.path.parent.exists()


@pytest.mark.parametrize(
    ("function_name", "error", "message"),
    [
        ("get_free_memory", MemoryError, r"needs about .* of memory"),
        ("get_free_disk", OSError, "another disk"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_any_work(
    tmp_path, monkeypatch, function_name, error, message
):
    for name in (function_name, "get_free_swap"):
        monkeypatch.setattr(machine, name, lambda *_: 1000)
    with pytest.raises(error, match=message):
        quantize_source(save_tiny_model(tmp_path / "source"), work_dir=tmp_path / "work")
    assert not (tmp_path / "work").exists()


def test_the_disk_estimate_covers_the_peak_size_of_the_store(tmp_path, monkeypatch):
    sizes, save = [], DiskStore.save
    monkeypatch.setattr(
        DiskStore, "save", lambda self, *args: save(self, *args) or sizes.append(self.stored_bytes)
    )
    checks = record_calls(monkeypatch, ResourceEstimate, "check_capacity")
    quantize_source(save_tiny_model(tmp_path / "source"), work_dir=tmp_path, num_samples=64, seq_len=128)
    ((estimate, _),) = checks
    assert 0.7 < max(sizes) / estimate.disk.peak_store_bytes < 1.05
