"""Checkpoints of tiny random models, saved once in each format version. Never regenerate them: every later
release must still open them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from transformers_cosvq import CosVQLinear


@pytest.mark.parametrize(
    "name",
    ["version_1/default", "version_1/paper", "version_1/head_8", "version_1/head_4", "version_2/chained"],
)
def test_checkpoint_reproduces_its_stored_logits(name):
    directory = Path(__file__).parent / name
    expected = load_file(directory.with_suffix(".safetensors"))
    model = AutoModelForCausalLM.from_pretrained(directory)
    assert isinstance(model.model.layers[0].mlp.down_proj, CosVQLinear)
    torch.testing.assert_close(model(expected["tokens"]).logits, expected["logits"], atol=1e-3, rtol=0)
