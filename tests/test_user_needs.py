"""Regression tests for failures that users of other quantizers have reported."""

import gc
import os
import re
import shlex
import subprocess
import sys
import weakref
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checkpoints import TOKENS, assert_same_tensors, compute_logits, make_fast_config, save_random_checkpoint
from cosvq_kernels import cpu
from matrices import compute_relative_error
from tiny import make_tiny_model, make_tiny_texts, make_tiny_tokenizer, save_tiny_model
from transformers_cosvq.checkpoint.files import summarize_directory
from transformers_cosvq.cli import build_parser, main
from transformers_cosvq.distillation.divergence import compute_kl_divergence
from transformers_cosvq.modeling.blocks import Decoder
from transformers_cosvq.nn.dense import find_quantized_layers
from transformers_cosvq.pipeline import quantize as pipeline
from transformers_cosvq.sequential import recipes, sequential_quantizer

load = AutoModelForCausalLM.from_pretrained
README = Path(__file__).parents[1] / "README.md"
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
# Rows and columns.
ODD_SHAPES = [(48, 1), (1, 7), (7, 48), (100, 100), (7, 4096)]

# One program, since a process takes seconds to start. Triton is hidden until its second part.
SUBPROCESS_PROGRAM = f"""
import sys
sys.modules["triton"] = None
import warnings
from importlib.util import find_spec

import torch
from transformers import AutoModelForCausalLM

import cosvq_kernels
from checkpoints import TOKENS, compute_logits

torch.set_num_threads(int(sys.argv[1]))
with warnings.catch_warnings(record=True, action="always") as caught:
    model = AutoModelForCausalLM.from_pretrained("first")
    results = {{"generated": model.generate(TOKENS[:1], max_new_tokens=3), "logits": compute_logits(model)}}
results["warnings"] = [str(warning.message) for warning in caught if "cosvq" in warning.filename]
model.save_pretrained("second", max_shard_size="20KB")

del sys.modules["triton"]
if find_spec("triton"):
    from triton_device import make_matrix, randn
    from cosvq_kernels import reference
    from cosvq_kernels.gpu import launch

    def run_triton_kernel(x, matrix, bias=None):
        kernel = launch.choose_kernel(x, matrix)
        results["kernels"].append(kernel.name)
        return kernel(x, matrix, bias)

    results["kernels"] = []
    backends = {{"cpu": cosvq_kernels.linear, "reference": reference.linear, "triton": run_triton_kernel}}
    for name, linear in backends.items():
        cosvq_kernels.linear = lambda x, matrix, bias=None: linear(x, matrix, bias)
        results[name] = model.requires_grad_(False)(TOKENS[:1, :3]).logits
        results[name, "odd"] = [
            linear(randn(1, columns, dtype=torch.float16), make_matrix(rows, columns, rotation=1), None)
            for rows, columns in {ODD_SHAPES}
        ]
torch.save(results, "results.pt")
"""


def quantize(source, **settings):
    return load(source, quantization_config=make_fast_config(**settings))


def load_stored_tensors(directory):
    return {
        name: tensor for file in directory.glob("*.safetensors") for name, tensor in load_file(file).items()
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    options = {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    return save_tiny_model(tmp_path_factory.mktemp("source"), **options)


@pytest.fixture(scope="module")
def subprocess_results(source, tmp_path_factory):
    """Return a model, its directory, and the results of a process with an empty PATH and kernel cache."""
    directory = tmp_path_factory.mktemp("subprocess_results")
    model = quantize(source, head_bits=16, solver={"mix_rates": False})
    model.save_pretrained(directory / "first", max_shard_size="20KB")
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")} | {
        "PATH": str(directory),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "NUMBA_CACHE_DIR": str(directory / "numba"),
        "TRITON_INTERPRET": "1",
    }
    command = [sys.executable, "-c", SUBPROCESS_PROGRAM, str(torch.get_num_threads())]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    return model, directory, torch.load(directory / "results.pt")


def test_a_cpu_generates_with_no_compiler_and_no_triton(subprocess_results):
    model, _, results = subprocess_results
    assert torch.equal(results["generated"], model.generate(TOKENS[:1], max_new_tokens=3))
    assert results["warnings"] == []  # a CPU needs neither, so nothing falls back


def test_shards_load_and_save_again_unchanged_in_a_new_process(subprocess_results):
    model, directory, results = subprocess_results
    assert torch.equal(results["logits"], compute_logits(model))
    assert all(len(list(directory.glob(f"{name}/*.safetensors"))) > 1 for name in ("first", "second"))
    assert_same_tensors(load_stored_tensors(directory / "second"), load_stored_tensors(directory / "first"))


@needs_triton
def test_one_checkpoint_gives_the_same_logits_on_every_backend(subprocess_results):
    model, _, results = subprocess_results
    assert len(results["kernels"]) == len(find_quantized_layers(model)) + len(ODD_SHAPES)
    for backend in ("cpu", "triton"):
        assert compute_relative_error(results[backend], results["reference"]) < 1e-3


@needs_triton
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_odd_widths_match_the_reference(subprocess_results, backend):
    results = subprocess_results[2]
    for actual, expected in zip(results[backend, "odd"], results["reference", "odd"], strict=True):
        assert compute_relative_error(actual, expected) < 2e-3


@pytest.mark.parametrize("width", [1, 7, 48, 100])
def test_a_layer_of_any_width_is_quantized_unless_it_would_grow(width, tmp_path):
    model = quantize(save_tiny_model(tmp_path, num_hidden_layers=1, intermediate_size=width))
    skipped = model.config.quantization_config.skipped
    assert set(skipped.values()) == ({"too small to gain"} if width < 48 else set())
    assert compute_relative_error(compute_logits(model), compute_logits(model.dequantize())) < 0.01


def test_each_layer_decodes_a_token_with_one_fused_kernel(tmp_path, monkeypatch):
    save_random_checkpoint(tmp_path, head_bits=8)
    model, runs, run = load(tmp_path), [], cpu.Worker.run
    past = model(TOKENS[:1]).past_key_values
    monkeypatch.setattr(cpu._dispatch_cache, "kernels", {})
    monkeypatch.setattr(cpu.Worker, "run", lambda *arguments: runs.append(arguments) or run(*arguments))
    with torch.no_grad():
        model(TOKENS[:1, :1], past_key_values=past)
    assert len(runs) == 2 * 7 + 1  # the blocks' layers and the head


def test_kl_divergence_varies_little_with_the_seed(source):
    held_out = torch.tensor([make_tiny_tokenizer().encode(text)[:32] for text in make_tiny_texts(16, seed=1)])
    with torch.no_grad():
        expected = load(source)(held_out).logits.log_softmax(-1)
        divergences = [
            compute_kl_divergence(expected, model(held_out).logits.log_softmax(-1)).mean().item()
            for model in (quantize(source, num_samples=64, seed=seed) for seed in range(3))
        ]
    assert len(set(divergences)) == 3 and max(divergences) < 1.5 * min(divergences)


@pytest.mark.real_model
def test_the_first_readme_command_reproduces_its_kl(tmp_path, monkeypatch):
    """Run in the current environment, not a new virtual one, with the model already cached."""
    readme = README.read_text("utf-8")
    expected = float(re.search(r"held-out KL of about (\d+\.\d+)", " ".join(readme.split()))[1])
    words = shlex.split(re.search(r"cosvq (quantize .*)", readme)[1])
    monkeypatch.chdir(tmp_path)
    assert main(words) == 0
    held_out = summarize_directory(Path(build_parser().parse_args(words).output))["held_out"]
    assert held_out["kl"] == pytest.approx(expected, rel=0.2)  # another CPU may write another text


def test_distilled_tensors_are_saved(source, tmp_path, monkeypatch):
    settings = {"num_samples": 32, "solver": {"tuning_passes": 2}}
    tuned = quantize(source, **settings)
    tuned.save_pretrained(tmp_path)
    monkeypatch.setattr(pipeline, "distill_student", lambda *_: None)
    assert torch.equal(compute_logits(load(tmp_path)), compute_logits(tuned))
    assert compute_relative_error(compute_logits(tuned), compute_logits(quantize(source, **settings))) > 1e-3


@pytest.mark.parametrize(("measures_sensitivity", "expected_solve_count"), [(True, 0), (False, 7)])
def test_nothing_is_solved_after_a_nan(tmp_path, monkeypatch, measures_sensitivity, expected_solve_count):
    model, solved, solve = make_tiny_model(num_hidden_layers=3), [], recipes.quantize_matrix
    # Channel 3 overflows only at a space, so the probe pass, which has none, does not detect it.
    (space,), block = make_tiny_tokenizer().encode(" "), model.model.layers[1]
    model.model.embed_tokens.weight.data[space, 3] = 100
    block.input_layernorm.weight.data[3] = 5e37
    for projection in (block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj):
        projection.weight.data[:, 3] = 0
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(
        recipes, "quantize_matrix", lambda *arguments: solved.append(arguments) or solve(*arguments)
    )
    solver = {"output_aware": measures_sensitivity, "mix_rates": measures_sensitivity}
    with pytest.raises(ValueError, match=r"activations at model\.layers\.1\.self_attn\.q_proj"):
        quantize(tmp_path, tokenizer=make_tiny_tokenizer(), solver=solver)
    assert len(solved) == expected_solve_count


def test_a_resumed_command_writes_the_same_files_as_an_uninterrupted_one(tmp_path, monkeypatch):
    def commit_and_stop(*arguments):
        commit(*arguments)
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    save_tiny_model("source")
    Path("text.txt").write_text("\n\n".join(make_tiny_texts()))
    command = "quantize source --effort fast --dataset text.txt --num-samples 4 --seq-len 32 --device cpu"
    commit = sequential_quantizer.SequentialQuantizer.commit
    with monkeypatch.context() as patch:
        patch.setattr(sequential_quantizer.SequentialQuantizer, "commit", commit_and_stop)
        assert main([*command.split(), "--output", "resumed"]) == 130
    assert len(list(Path("resumed.partial").rglob("blocks/*"))) == 1
    files = []
    for name in ("resumed", "uninterrupted"):
        assert main([*command.split(), "--output", name]) == 0
        files.append({file.name: file.read_bytes() for file in Path(name).iterdir()})
    assert "model.safetensors" in files[0] and files[0] == files[1]


def test_one_block_at_a_time_is_on_the_compute_device(tmp_path, monkeypatch):
    """Every block's device copy must be freed by reference counting, before the next is created."""

    def copy_and_count(*arguments):
        block = copy_block(*arguments)
        weights.append(weakref.ref(block.mlp.down_proj.weight))
        live_counts.append(sum(reference() is not None for reference in weights))
        return block

    weights, live_counts, copy_block = [], [], Decoder.copy_block
    monkeypatch.setattr(Decoder, "copy_block", copy_and_count)
    gc.disable()
    try:
        quantize(save_tiny_model(tmp_path, num_hidden_layers=3))
    finally:
        gc.enable()
    assert max(live_counts) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"group_size": 8, "bits": 1.7, "effort": "max"},
        {"group_size": 25, "bits": 3.5, "effort": "standard", "head_bits": 4},
        {"group_size": 63, "bits": 2.4, "head_bits": 16, "seed": 2**32 - 1},
        {"group_size": 95, "bits": 3, "modules_to_not_convert": ["q_proj"]},
        {"group_size": 1 << 24},
        {"group_size": 50, "bits": 4, "recipe": "paper", "head_bits": 8},
    ],
    ids=lambda settings: f"groups of {settings['group_size']}",
)
def test_weights_and_biases_reload_whatever_the_settings(source, tmp_path, settings):
    model = quantize(source, **settings)
    model.save_pretrained(tmp_path)
    reloaded, original = load(tmp_path), load(source)
    assert_same_tensors(reloaded.state_dict(), model.state_dict())
    assert torch.equal(compute_logits(reloaded), compute_logits(model))
    for name, layer in find_quantized_layers(reloaded).items():
        dense = original.get_submodule(name)
        assert compute_relative_error(layer.dequantize(), dense.weight) < 0.75, name  # zeros would give 1
        assert compute_relative_error(layer.bias, dense.bias) < 0.75, name


@pytest.mark.parametrize(
    ("head_bits", "skipped_tables", "head_is_dense"),
    [(16, [], True), (8, [], False), (8, ["lm_head"], True), (4, ["embed_tokens"], True)],
)
def test_a_skip_list_skips_only_what_it_names_and_the_head_stays_tied(
    source, tmp_path, head_bits, skipped_tables, head_is_dense
):
    model = quantize(source, head_bits=head_bits, modules_to_not_convert=["mlp", "o_proj", *skipped_tables])
    model.save_pretrained(tmp_path)
    original = load(source)
    for quantized in (model, load(tmp_path)):
        assert set(find_quantized_layers(quantized)) == {
            f"model.layers.0.self_attn.{name}_proj" for name in "qkv"
        }
        assert_same_tensors(
            *(candidate.model.layers[0].mlp.state_dict() for candidate in (quantized, original))
        )
        head, embeddings = quantized.lm_head, quantized.model.embed_tokens
        if head_is_dense:
            assert type(head) is torch.nn.Linear and head.weight is embeddings.weight
            assert torch.equal(head.weight, original.lm_head.weight)
        else:
            assert head.table is embeddings.table
            assert (
                compute_relative_error(head.table.dequantize(torch.float32), original.lm_head.weight) < 0.02
            )


def test_an_expert_without_routed_tokens_is_stored_at_the_reported_size(tmp_path):
    model = make_tiny_model(
        "gpt_oss", num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=2, head_dim=16
    )
    model.model.layers[0].mlp.router.bias.data[3] = -100
    model.save_pretrained(tmp_path / "source")
    quantize(
        tmp_path / "source", tokenizer=make_tiny_tokenizer(), modules_to_not_convert=["self_attn"]
    ).save_pretrained(tmp_path)
    experts = [
        tensor
        for name, tensor in load_stored_tensors(tmp_path).items()
        if ".experts." in name and "bias" not in name
    ]
    bits = 8 * sum(tensor.nbytes for tensor in experts) / (4 * 3 * 96 * 64)
    assert bits == summarize_directory(tmp_path)["bits_per_weight"] < 4
