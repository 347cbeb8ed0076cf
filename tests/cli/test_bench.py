import itertools
import json

import pytest

from checkpoints import save_random_checkpoint
from tiny import make_tiny_model, save_tiny_model
from transformers_cosvq.cli import main
from transformers_cosvq.evaluation import speed
from transformers_cosvq.evaluation.subject import Subject
from transformers_cosvq.evaluation.tables import SPEED_METRICS, format_speed_table


def test_model_and_reference_are_both_measured(tmp_path, capsys):
    save_random_checkpoint(tmp_path / "quantized", num_hidden_layers=1)
    save_tiny_model(tmp_path / "dense")
    (tmp_path / "quantized" / "tokenizer.json").unlink()
    flags = "--prompt-tokens 8 --new-tokens 2 --rounds 1 --threads 1 --device cpu --json"
    assert (
        main(["bench", str(tmp_path / "quantized"), "--reference", str(tmp_path / "dense"), *flags.split()])
        == 0
    )
    quantized, dense = json.loads(capsys.readouterr().out).values()
    assert quantized["kernels"][0].startswith("Numba") and dense["kernels"] == []
    assert quantized["threads"] == dense["threads"] == 1
    assert all(result[key] > 0 for result in (quantized, dense) for key in SPEED_METRICS)


def test_speeds_are_computed_from_the_timestamps(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    clock = type("Clock", (), {"perf_counter": itertools.count(step=0.25).__next__})
    monkeypatch.setattr(speed, "time", clock)
    actual = speed.measure_speed(Subject(tmp_path, device="cpu"), speed.Workload(20, 5, 2, None))
    # One tick for the prompt, and one for each token.
    assert actual["first_token_seconds"] == 0.5
    assert actual["decode_tokens_per_second"] == 4
    assert actual["prefill_tokens_per_second"] == 40

    slower = actual | {"decode_tokens_per_second": 1.6}
    assert format_speed_table(actual, slower).splitlines()[1].split()[2:] == ["4.0", "1.6", "2.50"]
    assert format_speed_table(actual).splitlines()[1].split()[2:] == ["4.0"]


def test_eos_does_not_stop_a_timed_generation():
    model = make_tiny_model()
    original_config = model.generation_config
    original_config.eos_token_id = list(range(model.config.vocab_size))
    assert len(speed.measure_token_times(model, 3, 6)) == 6
    assert model.generation_config is original_config


def test_invalid_workload_and_config_are_rejected(tmp_path, capsys):
    save_tiny_model(tmp_path)
    with pytest.raises(ValueError, match=r"need a context of 100000 tokens; .* is 128"):
        speed.check_workload(Subject(tmp_path), speed.Workload(100_000, 2, 1, None))
    assert main(["bench", str(tmp_path), "--new-tokens", "1"]) == 1
    assert "at least 2" in capsys.readouterr().err
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "hidden_size": 100, "num_attention_heads": 7}'
    )
    with pytest.raises(ValueError, match=r"config of .* is invalid"):
        Subject(tmp_path)
