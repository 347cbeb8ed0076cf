import json
import math
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from scripts.scoreboard import measure, run
from scripts.scoreboard.drivers.job import (
    DriverResult,
    compute_probe_loss,
    extract_weights,
    find_decoder_layers,
    load_original,
)
from scripts.scoreboard.entries import GPT2, MODELS, QUEUE, Entry, select_runs
from scripts.scoreboard.environments import REQUIREMENTS, prepare_interpreter
from scripts.scoreboard.results import get_result_path
from torch import nn

from tiny import make_tiny_model, make_tiny_texts, save_tiny_model

ROUNDING = Entry("rounding", "Rounding", "rounding", {"step": 0.1})


def run_rounding_driver(_driver, job, _cache):
    """A fake driver that rounds every weight and reports four bits per weight."""
    model = load_original(job.model)
    layers = find_decoder_layers(model)
    for layer in layers.values():
        layer.weight.data = (layer.weight / job.settings["step"]).round() * job.settings["step"]
    weights = {f"{name}.weight": layer.weight for name, layer in layers.items()}
    stored_bytes = sum(weight.numel() for weight in weights.values()) // 2
    loss = compute_probe_loss(model, job.tokens) + job.settings.get("loss_offset", 0)
    details = {"sha256": job.tokens_sha256}
    job.write_result(weights, DriverResult(stored_bytes, loss, 1.0, {"rounding": "1"}, details))


@pytest.fixture
def model(tmp_path):
    return str(save_tiny_model(tmp_path / "tiny"))


@pytest.fixture
def benchmark(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in make_tiny_texts()))
    (tmp_path / "test.txt").write_text(" ".join(make_tiny_texts(seed=1)))
    sizes = {"sequences": 8, "seq_len": 64, "windows": 3, "window_len": 32}
    return measure.BenchmarkSettings(tmp_path / "data", tmp_path / "test.txt", **sizes)


@pytest.fixture
def fake_driver(monkeypatch):
    monkeypatch.setattr(measure, "_run_driver", run_rounding_driver)


def test_result_scores_the_weights_that_the_driver_returned(model, benchmark, fake_driver, tmp_path):
    coarse = measure.measure_entry(model, ROUNDING, benchmark, tmp_path / "cache")
    fine = measure.measure_entry(
        model, Entry("fine", "", "rounding", {"step": 0.01}), benchmark, tmp_path / "cache"
    )
    assert coarse["bits_per_weight"] == 4
    assert coarse["weights"] == 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64)
    assert coarse["scores"]["tokens"] == 3 * 31
    assert 30 < coarse["scores"]["kl"] / fine["scores"]["kl"] < 300
    assert coarse["details"]["sha256"] == coarse["calibration"]["sha256"]
    assert str(tmp_path) not in json.dumps(coarse).replace(model, "")


def test_cosvq_driver_keeps_its_checkpoint_and_counts_what_it_stores(model, benchmark, tmp_path):
    ((_, entry),) = select_runs(["cosvq-fast-4.0"], [model])
    result = measure.measure_entry(model, entry, benchmark, tmp_path / "cache")
    stored = load_file(tmp_path / "cache" / "tiny" / "cosvq" / entry.name / "model.safetensors")
    assert result["stored_bytes"] == sum(tensor.nbytes for name, tensor in stored.items() if "_proj" in name)
    assert 0 < result["scores"]["kl"] < 0.05
    assert str(tmp_path) not in json.dumps(result).replace(model, "")


def test_a_failure_leaves_no_result_and_the_queue_continues(model, benchmark, fake_driver, tmp_path, capsys):
    wrong = Entry("wrong", "", "rounding", {"step": 0.1, "loss_offset": 0.2})
    assert run.run_queue([(model, wrong), (model, ROUNDING)], benchmark, tmp_path, tmp_path, math.inf) == 1
    assert "but the quantizer's runtime" in capsys.readouterr().out
    assert not run.has_result(get_result_path(tmp_path, model, "wrong"), wrong)
    path = get_result_path(tmp_path, model, "rounding")
    assert run.has_result(path, ROUNDING)
    assert not run.has_result(path, Entry("rounding", "Rounding", "rounding", {"step": 0.2}))


def test_no_entry_starts_after_the_cpu_time_limit(model, benchmark, fake_driver, tmp_path):
    assert run.run_queue([(model, ROUNDING)], benchmark, tmp_path, tmp_path / "results", 0) == 0
    assert not (tmp_path / "results").exists()


def test_a_crashed_driver_names_its_log(model, benchmark, tmp_path):
    with pytest.raises(OSError, match=r"status 1; see .*rounding\.log"):
        measure.measure_entry(model, ROUNDING, benchmark, tmp_path)
    assert "No module named" in (tmp_path / "tiny" / "rounding" / "rounding.log").read_text()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_extract_weights_returns_weights_in_the_layers_layout(model_type):
    model = make_tiny_model(model_type)
    weights = extract_weights(model, model.get_submodule)
    assert len(weights) == {"llama": 14, "gpt2": 8}[model_type]
    for name, weight in weights.items():
        torch.testing.assert_close(weight, model.get_parameter(name).data)


def test_all_decoder_layers_and_neither_head_nor_embeddings_are_replaced():
    model = make_tiny_model(tie_word_embeddings=True)
    zeros = {f"{name}.weight": 0 * layer.weight for name, layer in find_decoder_layers(model).items()}
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        with pytest.raises(ValueError, match="may not be replaced"):
            measure.replace_weights(model, zeros | {name: torch.zeros(257, 64)})
    skipped = "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(ValueError, match="up_proj was not quantized"):
        measure.replace_weights(model, zeros | {skipped: model.get_parameter(skipped)})
    measure.replace_weights(model, zeros)
    nonzero_layers = [
        module for module in model.modules() if isinstance(module, nn.Linear) and module.weight.any()
    ]
    assert nonzero_layers == [model.lm_head]


def test_names_select_runs():
    assert select_runs([], list(MODELS)) == QUEUE
    assert [model for model, _ in select_runs(["llama.cpp-Q2_K"], list(MODELS))] == [GPT2]
    (_, fast), (_, paper) = select_runs(["cosvq-fast-2.4", "cosvq-paper-2.0"], [GPT2])
    assert fast.settings == {"bits": 2.4, "effort": "fast", "recipe": "default"}
    assert paper.settings == {"bits": 2.0, "effort": "standard", "recipe": "paper"}


@pytest.mark.parametrize("name", ["gptq-5", "cosvq-fast-9.0", "cosvq-slow-2.0"])
def test_an_unknown_name_is_rejected_before_any_run(name, benchmark, capsys):
    with pytest.raises(SystemExit):
        run.main([name, "--data", str(benchmark.data), "--text", str(benchmark.text)])
    assert f"unknown entry {name!r}" in capsys.readouterr().err


def test_every_peer_is_pinned_and_cosvq_uses_the_current_interpreter(tmp_path):
    for driver in {entry.driver for _, entry in QUEUE}:
        assert all("==" in line for line in (REQUIREMENTS / f"{driver}.txt").read_text().splitlines())
    assert prepare_interpreter("cosvq", tmp_path) == Path(sys.executable)
