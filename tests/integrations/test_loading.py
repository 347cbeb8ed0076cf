import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaForCausalLM
from transformers.quantizers import AutoQuantizationConfig

from checkpoints import (
    TOKENS,
    assert_same_tensors,
    compute_logits,
    edit_config,
    edit_tensors,
    save_random_checkpoint,
)
from matrices import compute_relative_error
from transformers_cosvq import CosVQConfig, CosVQLinear

load = AutoModelForCausalLM.from_pretrained
UP = "model.layers.1.mlp.up_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts.1.w2.weight"


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def saved_model(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    return directory, save_random_checkpoint(directory, request.param)


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved_checkpoint")
    save_random_checkpoint(directory, mlp_bias=True)
    return directory


def test_reload_and_second_save_change_nothing(saved_model, tmp_path):
    directory, original = saved_model
    model = load(directory)
    assert_same_tensors(model.state_dict(), original.state_dict())
    assert torch.equal(compute_logits(model), compute_logits(original))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert torch.equal(compute_logits(load(tmp_path)), compute_logits(original))
    assert torch.equal(compute_logits(copy.deepcopy(model)), compute_logits(original))


def test_the_base_model_loads_alone(saved_model):
    directory, original = saved_model
    assert_same_tensors(AutoModel.from_pretrained(directory).state_dict(), original.base_model.state_dict())


def test_a_new_task_head_may_be_missing(checkpoint_copy):
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint_copy)
    assert isinstance(model.get_submodule(UP), CosVQLinear)


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForCausalLM])
def test_another_dtype_casts_only_dense_tensors(saved_model, auto_class):
    directory, original = saved_model
    expected = {
        name: tensor.bfloat16() if tensor.dtype == torch.float32 else tensor
        for name, tensor in original.base_model.state_dict().items()
    }
    model = auto_class.from_pretrained(directory, dtype=torch.bfloat16)
    assert_same_tensors(model.base_model.state_dict(), expected)


def test_scales_stay_float16_in_a_module_kept_in_float32(checkpoint_copy, monkeypatch):
    monkeypatch.setattr(LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["up_proj", "lm_head"])
    model = load(checkpoint_copy, dtype=torch.bfloat16)
    assert model.lm_head.weight.dtype == torch.float32
    assert model.get_submodule(UP).cosvq_scales.dtype == torch.float16


def test_loading_builds_no_dense_weight(checkpoint_copy):
    shapes = set()

    class ShapeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    with ShapeRecorder():
        load(checkpoint_copy)
    assert (257, 64) in shapes
    assert not shapes & {(96, 64), (64, 96), (64, 64), (32, 64)}


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_disk_offload(saved_model, tmp_path, offload_buffers):
    directory, original = saved_model
    prefix = original.base_model_prefix
    device_map = {"lm_head": "cpu"} | {
        f"{prefix}.{name}": "disk" if isinstance(child, torch.nn.ModuleList) else "cpu"
        for name, child in original.base_model.named_children()
    }
    model = load(directory, device_map=device_map, offload_folder=tmp_path, offload_buffers=offload_buffers)
    assert {layer.weight.is_meta for layer in model.modules() if isinstance(layer, CosVQLinear)} == {True}
    assert torch.equal(compute_logits(model), compute_logits(original))
    with pytest.raises(ValueError, match="offloaded"):
        model.dequantize()


def test_renamed_and_merged_keys(tmp_path):
    original = save_random_checkpoint(tmp_path, "mixtral", num_local_experts=2)
    assert EXPERT in load_file(tmp_path / "model.safetensors")
    assert torch.equal(compute_logits(load(tmp_path)), compute_logits(original))
    with edit_tensors(tmp_path) as tensors:
        del tensors[EXPERT]
    with pytest.raises((ValueError, RuntimeError), match=r"down_proj|mismatched"):
        load(tmp_path)


def test_dequantize_gives_a_plain_model(saved_model, tmp_path):
    directory, original = saved_model
    model = load(directory)
    model.save_pretrained(tmp_path / "quantized")  # leaves `config.dtype` a string
    model.dequantize().save_pretrained(tmp_path / "dense")
    assert "cosvq" not in (tmp_path / "dense" / "config.json").read_text()
    dense_model, report = load(tmp_path / "dense", output_loading_info=True)
    assert not any(report.values())
    assert not any(isinstance(module, CosVQLinear) for module in dense_model.modules())
    assert torch.equal(compute_logits(dense_model), compute_logits(model))
    assert compute_relative_error(compute_logits(original), compute_logits(dense_model)) < 0.05


def test_dequantize_to_another_dtype_casts_the_whole_model(checkpoint_copy):
    model = load(checkpoint_copy).dequantize(torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older releases have no other name
@torch.no_grad()
def test_decoding_token_by_token_agrees_with_the_dequantized_model(saved_model):
    model, cache, steps = load(saved_model[0]), None, []
    for token in TOKENS[0]:
        output = model(token.view(1, 1), past_key_values=cache)
        cache = output.past_key_values
        steps.append(output.logits[0, 0])
    assert compute_relative_error(torch.stack(steps), compute_logits(model.dequantize())[0]) < 0.05


def test_greedy_generation_matches_the_logits(saved_model):
    model = load(saved_model[0])
    tokens = model.generate(TOKENS[:1, :1], max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert tokens.shape == (1, 7)
    scores = model(tokens[:, :-1]).logits[0]
    assert (scores.amax(1) - scores.gather(1, tokens[0, 1:, None])[:, 0]).max() < 0.1 * scores.std()


def test_gradients_match_the_dequantized_model(checkpoint_copy):
    model, dense = load(checkpoint_copy), load(checkpoint_copy).dequantize()
    assert model.hf_quantizer.is_trainable
    for candidate in (model, dense):
        candidate(TOKENS, labels=TOKENS).loss.backward()
    assert (
        compute_relative_error(*(candidate.model.embed_tokens.weight.grad for candidate in (model, dense)))
        < 0.1
    )


def test_requantizing_is_refused_but_the_saved_config_is_accepted(checkpoint_copy):
    with pytest.raises(ValueError, match="already quantized"):
        load(checkpoint_copy, quantization_config=CosVQConfig(bits=3))
    with pytest.warns(UserWarning, match="already has"):
        load(checkpoint_copy, quantization_config=AutoQuantizationConfig.from_pretrained(checkpoint_copy))


@pytest.mark.parametrize(
    "key",
    [f"{UP}.{name}" for name in ("weight", "cosvq_codebook", "cosvq_scales", "cosvq_column_scale", "bias")]
    + ["model.norm.weight", "lm_head.weight"],
)
@pytest.mark.parametrize("fault", ["missing", "shape", "dtype", "value"])
def test_a_damaged_tensor_is_refused_by_name(checkpoint_copy, key, fault):
    with edit_tensors(checkpoint_copy) as tensors:
        tensor = tensors.pop(key)
        if fault == "shape":
            tensors[key] = tensor[..., 1:].contiguous()
        elif fault == "dtype" or (fault == "value" and tensor.dtype == torch.uint8):  # any index is valid
            tensors[key] = tensor.float() if tensor.element_size() < 4 else tensor.int()
        elif fault == "value":
            tensor.view(-1)[5] = torch.nan if tensor.is_floating_point() else 127
            tensors[key] = tensor
    with pytest.raises(ValueError, match=key):
        load(checkpoint_copy, ignore_mismatched_sizes=True)


def test_an_undeclared_tensor_is_refused(checkpoint_copy):
    with edit_tensors(checkpoint_copy) as tensors:
        tensors["lm_head.cosvq_scales"] = torch.ones(3)
    with pytest.raises(ValueError, match=r"lm_head\.cosvq_scales"):
        load(checkpoint_copy)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(format_version=3), "format_version 3"),
        (lambda config: config.pop("format_version"), "format_version None"),
        (lambda config: config.update(layers={}), "no quantized layers"),
        (lambda config: config["layers"].pop("layers.1.mlp.up_proj"), UP),
        (lambda config: config["layers"]["layers.1.mlp.up_proj"].update(rows=95), r"up_proj.*\[96, 64\]"),
        (lambda config: config["layers"]["layers.1.mlp.up_proj"].update(bits=3), f"{UP}.cosvq_codebook"),
        (lambda config: config["layers"]["layers.1.mlp.up_proj"].update(rotation=17), "up_proj.*rotation"),
        (lambda config: config["layers"].update(norm=config["layers"]["layers.1.mlp.up_proj"]), "'norm'"),
        (lambda config: config["layers"].update(gone=config["layers"]["layers.1.mlp.up_proj"]), "'gone'"),
    ],
)
def test_a_damaged_config_is_refused(checkpoint_copy, edit, message):
    with edit_config(checkpoint_copy) as config:
        edit(config["quantization_config"])
    with pytest.raises(ValueError, match=message):
        load(checkpoint_copy)


def test_truncated_and_pickled_weights_are_refused(checkpoint_copy):
    weights = checkpoint_copy / "model.safetensors"
    torch.save(load_file(weights), checkpoint_copy / "pytorch_model.bin")
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        load(checkpoint_copy)
    weights.unlink()
    with pytest.raises(ValueError, match="must be stored as safetensors"):
        load(checkpoint_copy)


def test_float64_is_refused(checkpoint_copy):
    with pytest.raises(ValueError, match="float64"):
        load(checkpoint_copy, dtype=torch.float64)


def test_new_shards_replace_an_earlier_single_file(checkpoint_copy):
    model = load(checkpoint_copy)
    model.get_input_embeddings().weight.data *= 2
    model.save_pretrained(checkpoint_copy, max_shard_size="30KB")
    assert torch.equal(compute_logits(load(checkpoint_copy)), compute_logits(model))


def test_an_offloaded_model_from_a_subfolder_keeps_its_shards(tmp_path):
    expected = compute_logits(save_random_checkpoint(tmp_path / "inner", max_shard_size="30KB"))
    model = load(tmp_path, subfolder="inner", device_map={"": "disk"}, offload_folder=tmp_path / "offload")
    with pytest.raises(ValueError, match="save it to another directory"):
        model.save_pretrained(tmp_path / "inner")
    assert torch.equal(compute_logits(model), expected)
