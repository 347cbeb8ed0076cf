import copy
import json
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM

import cosvq_kernels
from checkpoints import (
    TOKENS,
    assert_same_tensors,
    compute_logits,
    edit_config,
    edit_tensors,
    make_fast_config,
)
from matrices import compute_relative_error
from tiny import make_tiny_model, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.checkpoint.files import summarize_directory
from transformers_cosvq.checkpoint.summary import format_layer_table
from transformers_cosvq.integrations.transformers.quantizer import CosVQHfQuantizer

load = AutoModelForCausalLM.from_pretrained
DOWN = "layers.0.mlp.experts.stacked_down_proj"
# One block, so that rounding cannot send a token to another expert.
SIZES = {"num_hidden_layers": 1, "num_experts_per_tok": 2, "head_dim": 16}
MOE_CONFIGS = {
    "mixtral": SIZES | {"num_local_experts": 4},
    "qwen3_moe": SIZES | {"num_experts": 4, "moe_intermediate_size": 96},
    "gpt_oss": SIZES | {"num_local_experts": 4},
}


def quantize_and_save(directory, model_type, **settings):
    source = save_tiny_model(directory / "source", model_type, **MOE_CONFIGS[model_type])
    config = make_fast_config(modules_to_not_convert=["self_attn"], head_bits=16, **settings)
    model = load(source, quantization_config=config)
    model.save_pretrained(directory / "out")
    return directory / "out", model


@pytest.fixture(scope="module", params=MOE_CONFIGS)
def saved_model(request, tmp_path_factory):
    return quantize_and_save(tmp_path_factory.mktemp(request.param), request.param, bits=4)


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    return quantize_and_save(tmp_path_factory.mktemp("saved_checkpoint"), "mixtral")[0]


def test_reload_and_second_save_change_nothing(saved_model, tmp_path):
    directory, original = saved_model
    model = load(directory)
    assert_same_tensors(model.state_dict(), original.state_dict())
    assert_same_tensors(AutoModel.from_pretrained(directory).state_dict(), original.model.state_dict())
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    model.set_experts_implementation("eager")
    for candidate in (model, load(tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(compute_logits(candidate), compute_logits(original))


def test_dequantize_gives_a_plain_model_with_nearly_the_original_weights(saved_model, tmp_path):
    directory, original = saved_model
    load(directory).dequantize().save_pretrained(tmp_path)
    dense_model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert compute_relative_error(compute_logits(original), compute_logits(dense_model)) < 0.05
    for name, tensor in load(directory.with_name("source")).state_dict().items():
        assert compute_relative_error(dense_model.state_dict()[name], tensor) < 0.2, name


def test_gradients_match_the_dequantized_model(saved_model):
    models = load(saved_model[0]), load(saved_model[0]).dequantize()
    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()
    actual, expected = (dict(model.named_parameters()) for model in models)
    shared_names = actual.keys() & expected.keys()
    assert any(".mlp." in name for name in shared_names)  # the router, and any expert biases
    for name in shared_names:
        assert compute_relative_error(actual[name].grad, expected[name].grad) < 0.1, name


def test_the_size_on_disk_matches_the_reported_bits(saved_model):
    directory = saved_model[0]
    summary, file = summarize_directory(directory), directory / "model.safetensors"
    dense_bytes = sum(tensor.nbytes for name, tensor in load_file(file).items() if "stacked_" not in name)
    header_bytes = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    weight_count = 4 * 3 * 96 * 64
    assert summary["quantized_weights"] == weight_count
    assert 8 * (file.stat().st_size - header_bytes - dense_bytes) / weight_count == summary["bits_per_weight"]
    assert summary["bytes_before"] == sum(
        tensor.nbytes for tensor in load_file(directory.with_name("source") / file.name).values()
    )
    assert len(json.loads((directory / "config.json").read_text())["quantization_config"]["layers"]) == 2
    assert "4 x 64 x 96" in format_layer_table(summary)


def test_only_the_routed_experts_are_read(saved_checkpoint, monkeypatch):
    model, matrices, linear = load(saved_checkpoint), [], cosvq_kernels.linear
    monkeypatch.setattr(
        cosvq_kernels, "linear", lambda x, matrix: matrices.append(matrix) or linear(x, matrix)
    )
    experts = model.model.layers[0].mlp.experts
    experts(torch.ones(1, 64), torch.tensor([[3, 1]]), torch.ones(1, 2))
    stacks = experts.stacked_gate_up_proj, experts.stacked_down_proj
    assert [matrix.indices.data_ptr() for matrix in matrices] == [
        stack.weight[index].data_ptr() for stack in stacks for index in (1, 3)
    ]


def test_compiles_into_one_graph(saved_checkpoint):
    model = load(saved_checkpoint)
    assert torch.equal(
        compute_logits(torch.compile(model, backend="aot_eager", fullgraph=True)), compute_logits(model)
    )


def test_casts_preserve_packed_tensors(saved_checkpoint):
    models = (
        load(saved_checkpoint),
        load(saved_checkpoint).to(torch.bfloat16),
        load(saved_checkpoint, dtype=torch.bfloat16),
    )
    for cast_model in models[1:]:
        assert_same_tensors(
            *(model.model.get_submodule(DOWN).state_dict() for model in (cast_model, models[0]))
        )
        assert compute_logits(cast_model).dtype == torch.bfloat16


def test_lora_trains_the_layers_around_the_experts(saved_checkpoint):
    model = get_peft_model(
        load(saved_checkpoint), LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    model(TOKENS, labels=TOKENS).loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    assert gradients and all(gradient.any() for gradient in gradients)


def test_without_the_package_loading_fails(checkpoint_copy):
    with edit_config(checkpoint_copy) as config:
        config["quantization_config"]["quant_method"] = "unknown"
    with pytest.raises(RuntimeError, match="mismatched"):
        load(checkpoint_copy)


def test_a_model_built_from_a_config_round_trips(tmp_path):
    model = make_tiny_model("mixtral", **MOE_CONFIGS["mixtral"])
    CosVQHfQuantizer(make_fast_config(), pre_quantized=False).quantize_loaded(model, make_tiny_tokenizer())
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_logits(load(tmp_path)), compute_logits(model))


@pytest.mark.parametrize("fault", ["missing", "shape", "value"])
def test_a_damaged_tensor_is_refused_by_name(checkpoint_copy, fault):
    key = f"model.{DOWN}.cosvq_scales"
    with edit_tensors(checkpoint_copy) as tensors:
        tensor = tensors.pop(key)
        if fault != "missing":
            tensors[key] = (
                tensor[1:] if fault == "shape" else tensor.index_fill(0, torch.tensor(3), torch.nan)
            )
    with pytest.raises(ValueError, match=key):
        load(checkpoint_copy)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda layers: layers.pop(DOWN), f"only part of .* without '{DOWN}'"),
        (lambda layers: layers[DOWN].update(experts=5), r"\[5, 64, 96\]"),
        (lambda layers: layers[DOWN].update(experts=None), "experts must be"),
        (lambda layers: layers[DOWN].pop("experts"), "not a linear layer"),
        (lambda layers: layers.update({"layers.0.self_attn.q_proj": layers[DOWN]}), "not a stack of experts"),
    ],
)
def test_a_damaged_config_is_refused(checkpoint_copy, edit, message):
    with edit_config(checkpoint_copy) as config:
        edit(config["quantization_config"]["layers"])
    with pytest.raises(ValueError, match=message):
        load(checkpoint_copy)


def test_top_k_above_the_expert_count_is_refused(checkpoint_copy):
    with edit_config(checkpoint_copy) as config:
        config["num_experts_per_tok"] = 5
    with pytest.raises(ValueError, match=r"num_experts_per_tok must be .* from 1 to 4"):
        load(checkpoint_copy)
