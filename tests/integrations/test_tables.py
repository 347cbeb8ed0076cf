import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from checkpoints import (
    TOKENS,
    assert_same_tensors,
    compute_logits,
    edit_config,
    edit_tensors,
    make_fast_config,
    save_random_checkpoint,
)
from matrices import compute_relative_error
from tiny import make_tiny_model, save_tiny_model
from transformers_cosvq.checkpoint.files import summarize_directory
from transformers_cosvq.checkpoint.summary import format_summary
from transformers_cosvq.format.table_spec import TABLE_TENSOR_NAMES

load = AutoModelForCausalLM.from_pretrained
MODELS = {
    "untied": ("phi", 8, {}),
    "tied": ("gpt2", 4, {}),
    "scaled": ("gemma2", 8, {"head_dim": 16, "pad_token_id": 0}),
}


@pytest.fixture(scope="module", params=MODELS)
def saved_model(request, tmp_path_factory):
    directory, (architecture, bits, options) = tmp_path_factory.mktemp(request.param), MODELS[request.param]
    return directory, save_random_checkpoint(directory, architecture, head_bits=bits, **options)


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved_checkpoint")
    save_random_checkpoint(directory, head_bits=8, num_hidden_layers=1)
    return directory


def is_tied(model):
    return model.get_output_embeddings().table is model.get_input_embeddings().table


def test_reload_shards_and_copies_change_nothing(saved_model, tmp_path):
    directory, original = saved_model
    model, report = load(directory, output_loading_info=True)
    assert not any(report.values())
    assert_same_tensors(model.state_dict(), original.state_dict())
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    model.tie_weights()
    tied = model.config.tie_word_embeddings
    for candidate in (model, load(tmp_path), copy.deepcopy(model)):
        assert torch.equal(compute_logits(candidate), compute_logits(original))
        assert is_tied(candidate) == tied
    stored = load_file(directory / "model.safetensors")
    assert sum(name.endswith("cosvq_indices") for name in stored) == (1 if tied else 2)


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForSequenceClassification])
def test_loads_without_the_head(saved_model, auto_class):
    directory, original = saved_model
    actual, expected = (
        model.base_model(TOKENS)[0] for model in (auto_class.from_pretrained(directory), original)
    )
    assert torch.equal(actual, expected)


def test_a_base_model_that_was_quantized_alone_restores_its_tied_head(tmp_path):
    source = save_tiny_model(tmp_path / "source", num_hidden_layers=1, tie_word_embeddings=True)
    AutoModel.from_pretrained(source, quantization_config=make_fast_config(bits=4)).save_pretrained(
        tmp_path / "out"
    )
    assert compute_relative_error(compute_logits(load(tmp_path / "out")), compute_logits(load(source))) < 0.3


def test_casts_change_the_activations_and_not_the_table(saved_model):
    directory, original = saved_model
    for model in (load(directory, dtype=torch.bfloat16), load(directory).bfloat16()):
        assert (
            model.dtype
            == model.get_input_embeddings()(TOKENS).dtype
            == compute_logits(model).dtype
            == torch.bfloat16
        )
        assert_same_tensors(model.lm_head.table.state_dict(), original.lm_head.table.state_dict())
        assert compute_relative_error(compute_logits(model), compute_logits(original)) < 0.2
    assert model.to("meta").lm_head.table.cosvq_indices.is_meta


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_disk_offload(saved_model, tmp_path, offload_buffers):
    directory, original = saved_model
    device_map = {original.base_model_prefix: "disk", "lm_head": "disk" if is_tied(original) else "cpu"}
    model = load(directory, device_map=device_map, offload_folder=tmp_path, offload_buffers=offload_buffers)
    assert any(parameter.is_meta for parameter in model.parameters())
    assert torch.equal(compute_logits(model), compute_logits(original))


def test_dequantize_gives_a_plain_model_that_resizes(saved_model, tmp_path):
    directory, original = saved_model
    model = load(directory).dequantize()
    model.save_pretrained(tmp_path)
    dense_model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert isinstance(model, type(dense_model))
    assert list(map(type, model.modules()))[1:] == list(map(type, dense_model.modules()))[1:]
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == is_tied(original)
    assert compute_relative_error(compute_logits(dense_model), compute_logits(original)) < 0.01
    model.resize_token_embeddings(300, mean_resizing=False)
    assert compute_logits(model).shape[-1] == 300


def test_compiles_into_one_graph(saved_model):
    model = load(saved_model[0])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compute_logits(compiled), compute_logits(model))


def test_gradients_pass_through_the_head(saved_model):
    head, x = load(saved_model[0]).lm_head, torch.randn(2, 3, 64, requires_grad=True)
    weighting = torch.randn(2, 3, 257)
    torch.testing.assert_close(
        torch.autograd.grad(head(x), x, weighting)[0], weighting @ head.table.dequantize()
    )


def test_sizes_count_every_byte_and_the_rate_only_the_decoder(saved_model, request):
    architecture, bits, options = MODELS[request.node.callspec.params["saved_model"]]
    summary, stored = summarize_directory(saved_model[0]), load_file(saved_model[0] / "model.safetensors")
    assert summary["bytes_before"] == sum(
        tensor.nbytes for tensor in make_tiny_model(architecture, **options).parameters()
    )
    assert summary["bytes_after"] == sum(tensor.nbytes for tensor in stored.values())
    table_bytes = sum(tensor.nbytes for name, tensor in stored.items() if ".table." in name)
    assert sum(table["bytes"] for table in summary["tables"].values()) == table_bytes
    assert summary["quantized_weights"] == sum(
        spec["rows"] * spec["columns"] for spec in summary["layers"].values()
    )
    assert f"Head         257 x 64 at {bits + 1}." in format_summary(summary)


def test_resizing_is_refused_and_suggests_head_bits_16(checkpoint_copy):
    model = load(checkpoint_copy)
    expected = compute_logits(model)
    for candidate in (model, model.base_model, copy.deepcopy(model)):
        for arguments in ({"new_num_tokens": 300}, {"new_num_tokens": 200}, {"pad_to_multiple_of": 64}):
            with pytest.raises(ValueError, match="head_bits=16"):
                candidate.resize_token_embeddings(**arguments)
    model.resize_token_embeddings(257)
    assert torch.equal(compute_logits(model), expected)


@pytest.mark.parametrize("name", ["lm_head", "model.embed_tokens"])
def test_training_or_replacing_a_table_is_refused_and_suggests_head_bits_16(checkpoint_copy, name):
    model = load(checkpoint_copy)
    model(TOKENS, labels=TOKENS).loss.backward()
    model.get_submodule(name).requires_grad_()
    with pytest.raises(ValueError, match="head_bits=16"):
        model(TOKENS)
    model.get_submodule(name).weight = torch.nn.Parameter(torch.zeros(257, 64))
    with pytest.raises(ValueError, match="head_bits=16"):
        compute_logits(model)


@pytest.mark.parametrize("name", TABLE_TENSOR_NAMES)
@pytest.mark.parametrize("fault", ["missing", "shape", "value"])
def test_a_damaged_tensor_is_refused_by_name(checkpoint_copy, name, fault):
    key = f"lm_head.table.{name}"
    with edit_tensors(checkpoint_copy) as tensors:
        tensor = tensors.pop(key)
        if fault == "shape":
            tensors[key] = tensor.new_zeros(3)
        elif fault == "value":  # any byte is valid, so those tensors get the wrong type instead
            tensors[key] = tensor * torch.nan
    with pytest.raises(ValueError, match=key):
        load(checkpoint_copy, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tables: tables.pop("head"), "lm_head"),
        (lambda tables: tables.update(tied=tables["head"]), "'tied' alone"),
        (lambda tables: tables.update(head=[]), "table 'head' is invalid"),
        (lambda tables: tables["head"].update(bits=2), "bits must be"),
        (lambda tables: tables["head"].update(bits=4), "lm_head.table"),
        (lambda tables: tables["embeddings"].update(rows=256), "does not fit.*embed_tokens"),
    ],
)
def test_an_invalid_table_spec_is_refused(checkpoint_copy, edit, message):
    with edit_config(checkpoint_copy) as config:
        edit(config["quantization_config"]["tables"])
    with pytest.raises(ValueError, match=message):
        load(checkpoint_copy)
