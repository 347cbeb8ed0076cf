import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, LlamaForCausalLM, conversion_mapping
from transformers.core_model_loading import Chunk, WeightConverter

from checkpoints import assert_same_tensors, compute_logits, edit_config, edit_tensors, make_fast_config
from tiny import make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq import CosVQLinear
from transformers_cosvq.checkpoint.files import summarize_directory
from transformers_cosvq.checkpoint.summary import format_summary
from transformers_cosvq.modeling import source as source_module
from transformers_cosvq.options import DIMS

load = AutoModelForCausalLM.from_pretrained
COMMIT = "1" * 40


@pytest.fixture
def source(tmp_path):
    options = {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    return save_tiny_model(tmp_path / "source", **options)


@pytest.fixture
def abort_weight_loading(monkeypatch):
    """Raise `WeightLoadingStarted` once `from_pretrained` has passed the preflight checks."""

    def abort_loading(*arguments, **options):
        raise WeightLoadingStarted

    for model_class in (LlamaForCausalLM, GPT2LMHeadModel):
        monkeypatch.setattr(model_class, "_load_pretrained_model", abort_loading)


class WeightLoadingStarted(Exception):
    pass


def remove_tokenizer(directory):
    for file in directory.glob("tokenizer*"):
        file.unlink()


def test_mixed_rates_and_distilled_tensors_round_trip(source, tmp_path):
    model = load(source, quantization_config=make_fast_config(bits=2.7, solver={"tuning_passes": 2}))
    model.save_pretrained(tmp_path)
    reloaded = load(tmp_path)
    assert torch.equal(compute_logits(reloaded), compute_logits(model))
    assert len({spec["bits"] for spec in reloaded.config.quantization_config.layers.values()}) > 1


@pytest.mark.parametrize("settings", [*({"bits": bits} for bits in DIMS), {"group_size": 32}], ids=str)
def test_every_format_round_trips(source, tmp_path, settings):
    model = load(source, quantization_config=make_fast_config(**settings, solver={"mix_rates": False}))
    model.save_pretrained(tmp_path / "out")
    reloaded = load(tmp_path / "out")
    assert_same_tensors(reloaded.state_dict(), model.state_dict())
    assert torch.equal(compute_logits(reloaded), compute_logits(model))
    layer = reloaded.model.layers[0].mlp.up_proj
    assert layer.spec.bits == settings.get("bits", 2)
    assert layer.spec.group_size == (30 if "group_size" in settings else None)
    assert layer.bias.abs().min() > 0
    assert reloaded.lm_head.table is reloaded.model.embed_tokens.table


def test_the_config_is_reusable_and_the_model_keeps_none_of_the_users_text(source, tmp_path, capsys):
    remove_tokenizer(source)
    config = make_fast_config(tokenizer=make_tiny_tokenizer(), modules_to_not_convert=["self_attn"])
    before = copy.deepcopy(vars(config) | {"tokenizer": None})
    # Unlike the auto class, this one does not copy its arguments.
    first = LlamaForCausalLM.from_pretrained(source, quantization_config=config)
    printed = capsys.readouterr()
    second = load(source, quantization_config=config)
    assert vars(config) | {"tokenizer": None} == before
    assert_same_tensors(second.state_dict(), first.state_dict())

    assert first.config.quantization_config.dataset is None
    assert first.hf_quantizer.quantization_config.dataset is None

    first.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").exists()
    saved = (tmp_path / "out" / "config.json").read_text()
    assert not any(private in saved for private in (str(tmp_path), make_tiny_texts()[0][:20], '"cpu"'))
    assert format_summary(summarize_directory(tmp_path / "out")) in printed.err
    assert "3 layers" in printed.err and "top-1 agreement" in printed.err
    assert not printed.out


def test_a_quantized_layer_split_on_load_is_saved_unfused(source, tmp_path, monkeypatch):
    with edit_tensors(source) as tensors:
        parts = [tensors.pop(f"model.layers.0.mlp.{name}_proj.weight") for name in ("gate", "up")]
        tensors["model.layers.0.mlp.fused.weight"] = torch.cat(parts)
    get_mapping = conversion_mapping.get_checkpoint_conversion_mapping

    def get_mapping_with_split(name):
        split = WeightConverter("fused.weight", ["gate_proj.weight", "up_proj.weight"], [Chunk(dim=0)])
        return [split] if name == "llama" else get_mapping(name)

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", get_mapping_with_split)
    for skipped, is_unfused in (["self_attn"], True), (["mlp"], False):
        model = load(source, quantization_config=make_fast_config(modules_to_not_convert=skipped))
        model.save_pretrained(tmp_path / "out")
        assert (
            "model.layers.0.mlp.up_proj.weight" in load_file(tmp_path / "out/model.safetensors")
        ) == is_unfused
        assert isinstance(model.model.layers[0].mlp.up_proj, CosVQLinear) == is_unfused
        assert torch.equal(compute_logits(load(tmp_path / "out")), compute_logits(model))


@pytest.mark.parametrize("tokenizer_in", ["inner", ""])
def test_the_tokenizer_comes_from_the_same_cache_revision_and_subfolder(
    source, tmp_path, tokenizer_in, abort_weight_loading, monkeypatch
):
    snapshot = tmp_path / "cache" / "models--me--tiny" / "snapshots" / COMMIT
    remove_tokenizer(shutil.copytree(source, snapshot / "inner"))
    shutil.copy(source / "config.json", snapshot)
    make_tiny_tokenizer(chat=True).save_pretrained(snapshot / tokenizer_in)
    tokenizers, find_tokenizer = [], source_module.find_tokenizer
    monkeypatch.setattr(
        source_module,
        "find_tokenizer",
        lambda *arguments: tokenizers.append(find_tokenizer(*arguments)) or tokenizers[0],
    )
    hub_options = {"cache_dir": tmp_path / "cache", "revision": COMMIT, "subfolder": "inner"}
    with pytest.raises(WeightLoadingStarted):
        load("me/tiny", quantization_config=make_fast_config(), **hub_options)
    assert tokenizers[0].chat_template


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_missing_tokenizer_is_refused_before_weights_load(tmp_path, model_type, abort_weight_loading):
    remove_tokenizer(save_tiny_model(tmp_path, model_type))
    with pytest.raises(ValueError, match="no usable tokenizer") as error:
        load(tmp_path, quantization_config=make_fast_config())
    assert "\n" not in str(error.value)
    make_tiny_tokenizer().save_pretrained(tmp_path / "elsewhere")
    with pytest.raises(WeightLoadingStarted):
        load(tmp_path, quantization_config=make_fast_config(tokenizer=tmp_path / "elsewhere"))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"dataset": "absent.txt"}, {}, "absent.txt"),
        ({"dataset": [[{"role": "user", "content": "hi there"}]]}, {}, "no chat template"),
        ({"dataset": "redpajama"}, {}, "cannot be reached for RedPajama"),
        ({"dataset": ["a b"]}, {}, "only 3 tokens"),
        ({"dataset": "private/notes"}, {}, "private/notes"),
        ({"tokenizer": 3}, {}, "tokenizer must be"),
        ({"modules_to_not_convert": ["no_such_proj"]}, {}, "no_such_proj"),
        ({"seq_len": 4096}, {}, "seq_len"),
        ({"device": "abacus"}, {}, "abacus"),
        ({}, {"device_map": "meta"}, "meta device"),
    ],
)
def test_invalid_settings_are_refused_before_weights_load(
    source, settings, options, message, abort_weight_loading
):
    with pytest.raises((ValueError, OSError), match=message) as error:
        load(source, quantization_config=make_fast_config(**settings), **options)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("method", ["gptq", "unheard_of"])
def test_a_source_quantized_by_another_method_is_refused(source, method, abort_weight_loading):
    with edit_config(source) as config:
        config["quantization_config"] = {"quant_method": method, "bits": 4}
    with pytest.raises(ValueError, match=f"already quantized.*{method}"):
        load(source, quantization_config=make_fast_config())


def test_a_source_that_lacks_a_tensor_is_refused(source):
    with edit_tensors(source) as tensors:
        del tensors["model.layers.0.mlp.up_proj.weight"]
    with pytest.raises(ValueError, match=r"no usable tensor model\.layers\.0\.mlp\.up_proj\.weight"):
        load(source, quantization_config=make_fast_config())


def test_the_fallback_is_chosen_once_and_written_by_the_loaded_model(source, caplog):
    fallback_model, explicit_model = (
        load(source, quantization_config=make_fast_config(dataset=name)) for name in (None, "self")
    )
    assert caplog.text.count("writes its own") == 1
    assert_same_tensors(fallback_model.state_dict(), explicit_model.state_dict())


def test_a_generation_config_that_fails_strict_validation_is_saved(source, tmp_path):
    with edit_config(source, "generation_config.json") as generation:
        generation.update(temperature=0.5, _from_model_config=False)
    dense, model = load(source), load(source, quantization_config=make_fast_config())
    for candidate in (dense, model):
        candidate.generation_config.max_new_tokens = 9  # transformers 5.17 refuses even without an edit
    with pytest.raises(ValueError, match="temperature"):
        dense.save_pretrained(tmp_path / "dense")
    model.save_pretrained(tmp_path / "out")
    saved = load(tmp_path / "out").generation_config
    assert (saved.temperature, saved.max_new_tokens) == (0.5, 9)
