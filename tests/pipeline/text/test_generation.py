import random
import re
from string import Formatter

import pytest
import torch
from transformers import AutoModel, DynamicLayer

from tiny import make_tiny_model, make_tiny_tokenizer
from transformers_cosvq.pipeline.text import generation, load_calibration, placement, prompts
from transformers_cosvq.pipeline.text.kv_cache import build_cache_arguments


def generate_calibration(model, seed=0, num_samples=8, seq_len=64):
    return load_calibration(
        "self",
        make_tiny_tokenizer(),
        model,
        num_samples=num_samples,
        seq_len=seq_len,
        seed=seed,
        device="cpu",
    )


def list_tensors(model):
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]


def test_output_depends_only_on_the_seed():
    model = make_tiny_model(attention_dropout=0.5)
    first = generate_calibration(model)
    assert (first.tokens.shape, first.held_out.shape, first.description["source"]) == (
        (8, 64),
        (32, 64),
        "self",
    )
    assert len({tuple(row) for row in [*first.tokens.tolist(), *first.held_out.tolist()]}) == 40
    assert not torch.equal(generate_calibration(model, seed=1).tokens, first.tokens)

    model.train().generation_config.update(
        repetition_penalty=5.0, num_beams=3, max_new_tokens=2, suppress_tokens=[1]
    )
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    assert torch.equal(generate_calibration(model).tokens, first.tokens)
    assert torch.equal(torch.get_rng_state(), torch_state) and random.getstate() == python_state
    assert model.training and model.generation_config.num_beams == 3


def test_generation_does_not_copy_the_cache(monkeypatch):
    monkeypatch.setattr(DynamicLayer, "update", lambda *_: pytest.fail("this layer grows by copying"))
    generate_calibration(make_tiny_model(), seq_len=16)


def test_tokens_follow_the_models_distribution():
    model = make_tiny_model(vocab_size=300)
    logits = torch.full((300,), -50.0)
    # Token 299 is a padding row of the embedding, outside the tokenizer's vocabulary.
    logits[[150, 160, 170, 299]] = torch.tensor([0.6, 0.3, 0.1, 9.0]).log()
    model.lm_head.register_forward_hook(lambda _module, _inputs, output: logits.expand_as(output))
    sampled = generate_calibration(model, num_samples=64, seq_len=128).tokens[:, 64:].flatten()
    tokens, counts = sampled.unique(return_counts=True)
    assert tokens.tolist() == [150, 160, 170]
    assert (counts / len(sampled)).tolist() == pytest.approx([0.6, 0.3, 0.1], abs=0.03)


def test_consecutive_rows_cycle_through_the_genres():
    rows = [
        make_tiny_tokenizer().decode(row)
        for row in generate_calibration(make_tiny_model(), num_samples=24).tokens
    ]
    for index, row in enumerate(rows):
        templates = prompts.GENRES[index % 8]
        patterns = [
            ".*".join(re.escape(part[0]) for part in Formatter().parse(template)) for template in templates
        ]
        assert re.match("|".join(patterns), row, re.DOTALL)


def test_sequences_are_split_into_streams_only_if_memory_is_insufficient(monkeypatch):
    model, lengths = make_tiny_model(max_position_embeddings=512, num_hidden_layers=1), []
    generate = generation._generate_batch
    monkeypatch.setattr(
        generation, "_generate_batch", lambda *arguments: lengths.append(arguments[2]) or generate(*arguments)
    )
    unsplit = generate_calibration(model, num_samples=3, seq_len=401)
    assert (unsplit.tokens.shape, unsplit.held_out.shape, lengths) == ((3, 401), (5, 401), [401])
    monkeypatch.setattr(generation, "_CPU_BATCH_BYTES", 1 << 19)
    split = generate_calibration(model, num_samples=3, seq_len=401)
    assert (split.tokens.shape, split.held_out.shape, lengths) == ((3, 401), (5, 401), [401, 201, 201])
    assert (split.tokens[0, :201] == unsplit.tokens[0, :201]).float().mean() > 0.8


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", {"head_dim": 16, "sliding_window": 4}),
        ("gemma2", {"head_dim": 16, "sliding_window": 100}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_preallocated_cache_gives_the_uncached_logits(model_type, options):
    model, tokens = make_tiny_model(model_type, **options), torch.randint(256, (3, 10))
    arguments, addresses, steps = build_cache_arguments(model, 10), set(), []
    (cache,) = arguments.values()
    with torch.no_grad():
        for column in tokens.split(1, dim=1):
            steps.append(model(column, use_cache=True, **arguments).logits)
            addresses.add(cache.layers[-1].keys.data_ptr())
        torch.testing.assert_close(torch.cat(steps, 1), model(tokens).logits, atol=1e-4, rtol=1e-4)
    assert len(addresses) == 1


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mamba", "mixtral"])
@pytest.mark.parametrize("is_full_copy", [True, False])
def test_bf16_model_runs_in_fp32_and_is_not_modified(model_type, is_full_copy, monkeypatch):
    monkeypatch.setattr(placement, "_MAX_FULL_COPY_PARAMETERS", 10**9 * is_full_copy)
    model = make_tiny_model(model_type, torch.bfloat16)
    before = [(name, tensor, tensor.clone()) for name, tensor in list_tensors(model)]
    block_dtypes = []
    model.get_output_embeddings().register_forward_pre_hook(
        lambda *_: block_dtypes.append(
            {weight.dtype for weight in placement._list_blocks(model)[0].parameters()}
        )
    )
    tokens = generate_calibration(model, seq_len=40).tokens
    assert block_dtypes[0] == {torch.float32 if is_full_copy else torch.bfloat16}
    for (name, tensor, values), (actual_name, actual) in zip(before, list_tensors(model), strict=True):
        assert name == actual_name and actual is tensor and torch.equal(actual, values)
    if is_full_copy or model_type != "mamba":  # Mamba rounds its head's input to the stored dtype
        assert torch.equal(tokens, generate_calibration(model.float(), seq_len=40).tokens)


def test_offloading_gives_the_same_logits_and_restores_the_model():
    model, tokens = make_tiny_model(tie_word_embeddings=True), torch.randint(256, (2, 9))
    before, expected = list_tensors(model), model(tokens).logits
    with torch.no_grad(), placement.offload_blocks(model, torch.device("cpu")):
        assert torch.equal(model(tokens).logits, expected)
        assert all(weight.is_meta for weight in model.model.layers.parameters())
    assert all(actual is tensor for (_, actual), (_, tensor) in zip(list_tensors(model), before, strict=True))
    assert not any(hasattr(module, "_hf_hook") for module in model.modules())
    assert torch.equal(model(tokens).logits, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("memory_fraction", [0.7, 0])
def test_cpu_model_generates_on_the_gpu(memory_fraction, monkeypatch):
    monkeypatch.setattr(placement, "_MAX_DEVICE_MEMORY_FRACTION", memory_fraction)
    model, devices = make_tiny_model(), set()
    model.model.layers[1].mlp.register_forward_hook(
        lambda _module, _inputs, out: devices.add(out.device.type)
    )
    calibration = load_calibration(
        "self", make_tiny_tokenizer(), model, num_samples=4, seq_len=64, seed=0, device="cuda"
    )
    assert devices == {"cuda"} and calibration.tokens.shape == (4, 64)
    assert all(tensor.device.type == "cpu" for _, tensor in list_tensors(model))


def test_non_finite_logits_raise_and_the_model_is_restored():
    model = make_tiny_model(dtype=torch.bfloat16)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        generate_calibration(model)
    assert model.dtype == torch.bfloat16


def test_model_without_lm_head_is_rejected():
    with pytest.raises(ValueError, match="cannot generate calibration text"):
        generate_calibration(AutoModel.from_config(make_tiny_model().config))
