import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM

from tiny import make_tiny_texts, save_tiny_model
from transformers_cosvq import CosVQConfig
from transformers_cosvq.checkpoint.files import summarize_directory
from transformers_cosvq.sequential import recipes
from transformers_cosvq.solver.codebook import Codebook
from transformers_cosvq.solver.paper_recipe import learn_codebook

TOKENS = torch.arange(12)[None]


def quantize(source, **settings):
    config = CosVQConfig(recipe="paper", dataset=make_tiny_texts(), num_samples=16, seq_len=48, **settings)
    return AutoModelForCausalLM.from_pretrained(source, quantization_config=config)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("source"), intermediate_size=300)


@pytest.fixture(scope="module")
def saved_model(source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipes, "_MAX_CODEBOOK_BITS", 30)  # the MLP layers then store separate codebooks
        model = quantize(source)
    model.save_pretrained(directory)
    return directory, model


def test_small_matrices_share_a_codebook_and_large_ones_do_not(saved_model):
    directory, model = saved_model
    tensors, layers = load_file(directory / "model.safetensors"), model.config.quantization_config.layers
    owners = {key.removesuffix(".cosvq_codebook") for key in tensors if key.endswith("codebook")}
    assert owners == {
        "model.layers.0.self_attn.q_proj",
        *(f"model.{name}" for name in layers if "mlp" in name),
    }
    assert {(spec["codebook"], spec["rotation"]) for spec in layers.values()} == {("free", 1)}
    assert layers["layers.1.mlp.down_proj"]["group_size"] == 126
    packed = sum(tensor.nbytes for key, tensor in tensors.items() if "_proj" in key)
    assert summarize_directory(directory)["quantized_bytes"] == packed


@pytest.mark.parametrize("offloaded", [False, True])
def test_reloads_bit_for_bit(saved_model, offloaded, tmp_path):
    directory, model = saved_model
    device_map = {"model": "disk", "lm_head": "cpu"}
    options = (
        {"device_map": device_map, "offload_folder": tmp_path, "offload_buffers": True} if offloaded else {}
    )
    reloaded = AutoModelForCausalLM.from_pretrained(directory, **options)
    assert any(parameter.is_meta for parameter in reloaded.parameters()) == offloaded
    assert torch.equal(reloaded(TOKENS).logits, model(TOKENS).logits)


def test_the_dequantized_base_model_matches_the_quantized_one(saved_model):
    directory, model = saved_model
    dense_model = AutoModel.from_pretrained(directory).dequantize()
    torch.testing.assert_close(dense_model(TOKENS)[0], model.model(TOKENS)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("owner", ["nowhere", "layers.1.self_attn.k_proj", "layers.1.self_attn.v_proj", 3])
def test_a_codebook_that_is_not_stored_is_refused(saved_model, tmp_path, owner):
    config = json.loads((saved_model[0] / "config.json").read_text())
    config["quantization_config"]["layers"]["layers.1.self_attn.k_proj"]["codebook_from"] = owner
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").write_bytes((saved_model[0] / "model.safetensors").read_bytes())
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.k_proj.*codebook"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_each_step_of_the_ablation_lowers_the_first_layers_error(source):
    def compute_error(**solver):
        layers = quantize(source, solver=solver).config.quantization_config.layers
        return sum(layers[f"layers.0.self_attn.{name}_proj"]["error"] for name in "qkv")

    assert compute_error(slack=0) < compute_error(pool_size=1, slack=0) < compute_error(sweeps=0)


def test_k_means_approaches_the_known_gaussian_distortion():
    generator = torch.Generator().manual_seed(0)
    vectors, held_out = torch.randn(2, 40_000, 6, generator=generator)
    codebook = Codebook(learn_codebook(vectors, generator).float())
    nearest = codebook[codebook.find_nearest(held_out, torch.eye(6), torch.ones(len(held_out)))]
    assert 0.09 < (nearest - held_out).square().mean() < 0.11
