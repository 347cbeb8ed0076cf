"""A loaded checkpoint with generation, compiling, offloading, casts and copies."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, pipeline

from checkpoints import TOKENS, assert_same_tensors, compute_logits, make_fast_config, save_random_checkpoint
from matrices import compute_relative_error
from tiny import save_tiny_model
from transformers_cosvq.nn.packed import PackedModule

load = AutoModelForCausalLM.from_pretrained
GREEDY = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
WITH_LOGITS = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
PROMPTS = ["the quiet river runs", "a stone", "why"]


@pytest.fixture(scope="module", params=["tied", "untied", "experts"])
def saved_checkpoint(request, tmp_path_factory):
    """Return a sharded checkpoint with 8-bit tables."""
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "experts":
        # Every token is routed to both experts, so rounding cannot change the routing.
        sizes = {"num_hidden_layers": 1, "num_local_experts": 2, "num_experts_per_tok": 2}
        source = save_tiny_model(tmp_path_factory.mktemp("source"), "mixtral", **sizes)
        load(source, quantization_config=make_fast_config()).save_pretrained(directory, max_shard_size="20KB")
    else:
        save_random_checkpoint(directory, "llama", "20KB", 8, tie_word_embeddings=request.param == "tied")
    return directory


def get_packed_tensors(model):
    modules = {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}
    assert modules
    return {
        (name, index): tensor
        for name, module in modules.items()
        for index, tensor in enumerate(module.packed)
    }


def assert_logits_match_forward(model, output, prompt_tokens):
    """Compare the logits of every step with one forward pass. Tokens would be sensitive to rounding."""
    with torch.no_grad():
        expected = model(output.sequences[:, :-1]).logits[:, prompt_tokens - 1 :]
    assert compute_relative_error(torch.stack(output.logits, 1), expected) < 0.01


def test_generate_compiles_into_whole_graphs_with_a_static_cache(saved_checkpoint):
    torch.compiler.reset()
    model, graphs = load(saved_checkpoint), []
    assert model.hf_quantizer.is_compileable
    model.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    output = model.generate(TOKENS, cache_implementation="static", **WITH_LOGITS)
    assert_logits_match_forward(load(saved_checkpoint), output, TOKENS.shape[1])
    assert len(graphs) == 2  # the prompt, and every later step
    assert all("cosvq.linear" in code and "cosvq.select_rows" in code for code in graphs)


def test_a_padded_batch_matches_unbatched_generation(saved_checkpoint):
    model = load(saved_checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(saved_checkpoint, padding_side="left", pad_token="<end>")
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    output = model.generate(**batch, **WITH_LOGITS)
    for row, length in enumerate(batch.attention_mask.sum(1).tolist()):
        row_output = type(output)(
            sequences=output.sequences[row : row + 1, batch.input_ids.shape[1] - length :],
            logits=[step[row : row + 1] for step in output.logits],
        )
        assert_logits_match_forward(model, row_output, length)


@torch.no_grad()
def test_beam_scores_match_the_token_log_probabilities(saved_checkpoint):
    model, start = load(saved_checkpoint), TOKENS.shape[1]
    beams = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "output_scores": True}
    output = model.generate(TOKENS, **beams, **WITH_LOGITS)
    scores = model(output.sequences).logits.log_softmax(2)[:, start - 1 : -1]
    expected = scores.gather(2, output.sequences[:, start:, None]).sum((1, 2))
    assert len(output.sequences.unique(dim=0)) == 6
    torch.testing.assert_close(output.sequences_scores, expected, atol=0.02, rtol=0)


def test_pipeline_matches_generate(saved_checkpoint):
    generator = pipeline("text-generation", model=str(saved_checkpoint))
    prompt = generator.tokenizer(PROMPTS[0], return_tensors="pt")
    (answer,) = generator(PROMPTS[0], return_tensors=True, **GREEDY)
    assert answer["generated_token_ids"] == load(saved_checkpoint).generate(**prompt, **GREEDY)[0].tolist()


NON_BLOCK_MODULES = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
PLACEMENTS = {
    "blocks on disk": {"device_map": dict.fromkeys(NON_BLOCK_MODULES, "cpu") | {"model.layers": "disk"}},
    # accelerate takes `torch.device("cpu")` for an accelerator, and so offloads what is mapped to "cpu".
    "blocks on the host": {
        "device_map": dict.fromkeys(NON_BLOCK_MODULES, torch.device("cpu")) | {"model.layers": "cpu"}
    },
    "head on disk": {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_buffers": True},
    "all but the head on disk": {"device_map": {"model": "disk", "lm_head": "cpu"}},
    "all on disk": {"device_map": {"": "disk"}, "offload_buffers": True},
    "little memory": {"device_map": "auto", "max_memory": {"cpu": "30KB"}},
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.filterwarnings(
    "ignore:Attempting to save a model with offloaded", "ignore:Current model requires"
)
def test_an_offloaded_model_generates_and_saves_the_same(saved_checkpoint, tmp_path, placement):
    model, baseline = (
        load(saved_checkpoint, offload_folder=tmp_path / "offload", **PLACEMENTS[placement]),
        load(saved_checkpoint),
    )
    assert any(parameter.is_meta for parameter in model.parameters())
    actual, expected = (
        torch.stack(candidate.generate(TOKENS, **WITH_LOGITS).logits) for candidate in (model, baseline)
    )
    assert torch.equal(actual, expected)
    model.save_pretrained(tmp_path / "saved", max_shard_size="30KB")
    assert_same_tensors(load(tmp_path / "saved").state_dict(), baseline.state_dict())


def test_an_offloaded_model_does_not_overwrite_the_files_that_it_reads(checkpoint_copy):
    model = load(checkpoint_copy, device_map={"": "disk"})
    with pytest.raises(ValueError, match="another directory"):
        model.save_pretrained(checkpoint_copy / ".." / checkpoint_copy.name)
    assert torch.equal(compute_logits(model), compute_logits(load(checkpoint_copy)))


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda model: model.half(), torch.float16),
        (lambda model: model.bfloat16().float(), torch.float32),
        (lambda model: model.to("cpu", torch.bfloat16), torch.bfloat16),
    ],
)
def test_a_cast_model_keeps_its_packed_tensors_also_once_saved(saved_checkpoint, tmp_path, cast, dtype):
    model, baseline = cast(load(saved_checkpoint)), load(saved_checkpoint)
    model.save_pretrained(tmp_path)
    for candidate in (model, load(tmp_path)):
        assert candidate.dtype == compute_logits(candidate).dtype == dtype
        assert_same_tensors(get_packed_tensors(candidate), get_packed_tensors(baseline))
        assert compute_relative_error(compute_logits(candidate), compute_logits(baseline)) < 0.2


def test_a_device_move_includes_packed_tensors_without_casting_them(saved_checkpoint):
    model = load(saved_checkpoint)
    expected = {key: ("meta", tensor.dtype) for key, tensor in get_packed_tensors(model).items()}
    model.to("meta", torch.bfloat16)
    assert {
        key: (tensor.device.type, tensor.dtype) for key, tensor in get_packed_tensors(model).items()
    } == expected
    assert model.lm_head.table.cosvq_indices.is_meta


def test_a_deep_copy_is_independent_of_the_original(saved_checkpoint, tmp_path):
    model = load(saved_checkpoint)
    before, model_copy = compute_logits(model), copy.deepcopy(model)
    for module in model_copy.modules():
        if isinstance(module, PackedModule):
            module.cosvq_scales.mul_(0.5)
    model_copy.save_pretrained(tmp_path)
    assert torch.equal(compute_logits(load(tmp_path)), compute_logits(model_copy))
    assert compute_relative_error(compute_logits(model_copy), before) > 0.3
    assert model_copy.half() is model_copy
    model_copy.dequantize()
    assert torch.equal(compute_logits(model), before)


def test_a_copy_does_not_inherit_the_step_that_generate_compiled(tmp_path):
    torch.compiler.reset()
    save_random_checkpoint(tmp_path, head_bits=8, num_hidden_layers=1)
    model, settings = load(tmp_path), CompileConfig(fullgraph=True, backend="eager", mode=None)
    settings._compile_all_devices = True  # otherwise `generate` compiles only on a GPU
    options = WITH_LOGITS | {"cache_implementation": "static", "compile_config": settings}
    assert_logits_match_forward(model, model.generate(TOKENS, **options), TOKENS.shape[1])
    compiled, model_copy = model._compiled_call, copy.deepcopy(model)
    model_copy.lm_head.table.cosvq_scales.neg_()
    assert_logits_match_forward(model_copy, model_copy.generate(TOKENS, **options), TOKENS.shape[1])
    assert model.get_compiled_call(settings) is compiled
