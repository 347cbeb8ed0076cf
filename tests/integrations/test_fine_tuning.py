import json
import re
import runpy
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from checkpoints import TOKENS, assert_same_tensors, compute_logits, make_fast_config, save_random_checkpoint
from tiny import make_tiny_texts, save_tiny_model

load = AutoModelForCausalLM.from_pretrained
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tuning")
    source = save_tiny_model(directory / "source", num_hidden_layers=1, tie_word_embeddings=True)
    load(source, quantization_config=make_fast_config()).save_pretrained(directory / "smol-cosvq")
    (directory / "train.txt").write_text("\n".join(make_tiny_texts(16, 8)))
    (directory / "held-out.txt").write_text("\n".join(make_tiny_texts(4, 8, seed=1)))
    return directory


def add_random_adapter(model, **options):
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()


def test_the_manuals_examples(example_files, monkeypatch):
    monkeypatch.chdir(example_files)
    train, reload, merge, requantize = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "fine-tuning.md").read_text("utf-8"), re.DOTALL
    )
    base, namespace = load("smol-cosvq"), {}
    exec(train, namespace)
    tuned = compute_logits(namespace["model"].cpu().eval())
    assert namespace["model"].is_gradient_checkpointing and not torch.equal(tuned, compute_logits(base))
    frozen = {
        key.replace(".base_layer", ""): tensor
        for key, tensor in namespace["model"].unload().state_dict().items()
    }
    assert_same_tensors(frozen, base.state_dict())

    exec(reload, namespace)
    assert torch.equal(compute_logits(namespace["model"]), tuned)
    exec(merge, namespace)
    assert "quantization_config" not in json.loads(Path("smol-merged/config.json").read_text())
    torch.testing.assert_close(compute_logits(load("smol-merged")), tuned, atol=0.02, rtol=0)
    exec(requantize.replace("CosVQQuantizer(", "CosVQQuantizer(num_samples=4, seq_len=32, "), namespace)
    assert torch.equal(compute_logits(load("smol-tuned-cosvq")), compute_logits(namespace["merged"]))


def test_the_example_lowers_held_out_loss(example_files, monkeypatch, capsys):
    monkeypatch.chdir(example_files)
    arguments = (
        "smol-cosvq --train train.txt --held-out held-out.txt --output adapter --steps 12 --seq-len 32"
    )
    runpy.run_path(ROOT / "examples" / "lora.py")["main"]([*arguments.split(), "--learning-rate", "0.02"])
    report = json.loads(capsys.readouterr().out)
    assert report["loss_after"] < report["loss_before"] - 0.2
    assert report["reloaded_logit_difference"] == 0


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": True}, {"use_reentrant": False}])
def test_gradients_match_the_dense_model_and_autograd_saves_no_dense_weight(example_files, checkpointing):
    model = add_random_adapter(load(example_files / "smol-cosvq")).train()
    dense = add_random_adapter(load(example_files / "smol-cosvq").dequantize())
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_tensors.append(tensor) or tensor, lambda tensor: tensor
    ):
        loss = model(TOKENS, labels=TOKENS).loss
    weight_shapes = {
        tuple(sorted(tensor.shape))
        for tensor in load(example_files / "source").parameters()
        if tensor.ndim == 2
    }
    assert saved_tensors and not weight_shapes & {tuple(sorted(tensor.shape)) for tensor in saved_tensors}

    loss.backward()
    dense(TOKENS, labels=TOKENS).loss.backward()
    actual, expected = (
        torch.cat([tensor.grad.flatten() for tensor in candidate.parameters() if tensor.requires_grad])
        for candidate in (model, dense)
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("model_type", "targets"), [("gpt2", ["attn.c_proj"]), ("llama", ["up_proj", "lm_head", "embed_tokens"])]
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_merging_transposed_layers_and_tables(tmp_path, model_type, targets):
    save_random_checkpoint(tmp_path / "base", model_type, head_bits=8, num_hidden_layers=1)
    tuned = add_random_adapter(load(tmp_path / "base"), target_modules=targets, lora_alpha=40)
    tuned.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    model.dequantize()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = compute_logits(tuned)
    error, effect = ((compute_logits(load(tmp_path / name)) - expected).norm() for name in ("merged", "base"))
    assert error < 0.1 * effect


def test_a_16_bit_model_trains_under_autocast(example_files):
    model = add_random_adapter(load(example_files / "smol-cosvq", dtype=torch.bfloat16)).train()
    with torch.autocast("cpu", torch.bfloat16):
        model(TOKENS, labels=TOKENS).loss.backward()
    gradients = [tensor.grad for tensor in model.parameters() if tensor.requires_grad]
    assert gradients
    assert all(tensor.dtype == torch.float32 and 0 < tensor.norm() < torch.inf for tensor in gradients)


def test_an_adapter_added_through_transformers_is_saved_without_the_models_card(example_files, tmp_path):
    model = load(example_files / "smol-cosvq")
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "README.md").exists()
    assert torch.equal(compute_logits(load(tmp_path)), compute_logits(model))
