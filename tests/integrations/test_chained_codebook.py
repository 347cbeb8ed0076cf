"""Whole runs with `solver.codebook="chained"`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import assert_same_tensors, compute_logits, edit_config, make_fast_config
from matrices import compute_relative_error
from tiny import make_tiny_model, save_tiny_model
from transformers_cosvq import CosVQConfig
from transformers_cosvq.pipeline.effort import resolve_effort

load = AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize(
    ("model_type", "sizes"), [("llama", {}), ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 3})]
)
def test_run_saves_a_version_2_checkpoint_that_reloads(tmp_path, model_type, sizes):
    source = save_tiny_model(tmp_path / "source", model_type, num_hidden_layers=1, **sizes)
    config = make_fast_config(bits=3.5, solver={"codebook": "chained", "tuning_passes": 1})
    model, directory = load(source, quantization_config=config), tmp_path / "out"
    model.save_pretrained(directory)
    saved = json.loads((directory / "config.json").read_text())["quantization_config"]
    assert saved["format_version"] == 2
    assert {spec["codebook"] for spec in saved["layers"].values()} == {"chained"}
    assert len({spec["bits"] for spec in saved["layers"].values()}) > 1
    assert compute_relative_error(compute_logits(model), compute_logits(load(source))) < 0.25

    reloaded = load(directory)
    assert_same_tensors(reloaded.state_dict(), model.state_dict())
    assert torch.equal(compute_logits(reloaded), compute_logits(model))
    with edit_config(directory) as edited:
        edited["quantization_config"]["format_version"] = 1
        del edited["quantization_config"]["solver"]["codebook"]
    with pytest.raises(ValueError, match="needs format_version 2, got 1"):
        load(directory)


def test_only_the_decoder_gets_the_chained_codebook_and_its_beam_width():
    signed, chained = (
        resolve_effort(make_tiny_model(), make_fast_config(solver={"codebook": name}), torch.device("cpu"))
        for name in ("signed", "chained")
    )
    assert chained.solver_settings.beam_width == 16
    assert chained.table_settings == signed.table_settings == signed.solver_settings


def test_signed_config_has_version_1():
    saved = CosVQConfig().to_dict()
    assert saved["format_version"] == 1 and saved["solver"]["codebook"] == "signed"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"solver": {"codebook": "free"}}, "solver.codebook must be one of"),
        ({"solver": {"codebook": "chained", "beam_width": 7}}, "at least 8 with the chained codebook, got 7"),
        ({"solver": {"codebook": "chained"}, "recipe": "paper"}, "not part of the paper's recipe"),
    ],
)
def test_invalid_codebook_settings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        CosVQConfig(**arguments)
