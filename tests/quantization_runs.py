"""Run the quantization pipeline on tiny models, and observe or interrupt it."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.mistral.modeling_mistral import MistralMLP

from checkpoints import assert_same_tensors, make_fast_config
from tiny import SHARED_KEYS, make_tiny_model, make_tiny_tokenizer
from transformers_cosvq.distillation.divergence import compute_kl_divergence
from transformers_cosvq.pipeline import quantize as pipeline
from transformers_cosvq.pipeline.run_plan import plan_run
from transformers_cosvq.runtime.store import DiskStore

CPU = torch.device("cpu")
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 8},  # the blocks have different masks
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.08},
    "gpt_neox": {},
    "bloom": {},  # blocks return tuples
    "granite": {"residual_multiplier": 0.25},
    "gemma4_text": SHARED_KEYS,
}
EXPERT_STACKS = ["layers.0.mlp.experts.stacked_gate_up_proj", "layers.0.mlp.experts.stacked_down_proj"]


def build_model(architecture, **options):
    return make_tiny_model(architecture, **ARCHITECTURES[architecture] | options)


def build_mixtral(**options):
    return make_tiny_model("mixtral", **{"num_local_experts": 4, "num_hidden_layers": 1} | options)


def build_gpt_oss(**options):
    """No token is routed to expert 3."""
    model = make_tiny_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16, **options)
    for block in model.model.layers:
        block.mlp.router.bias.data[3] = -100
    return model


class ListedMoE(nn.Module):
    """Experts in a `ModuleList`, as is common in remote code. No token is routed to expert 3."""

    def __init__(self, config):
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, 4)
        self.gate.bias.data[3] = -100
        self.experts = nn.ModuleList(MistralMLP(config) for _ in range(4))
        self.shared = MistralMLP(config)

    def forward(self, hidden):
        x = hidden.flatten(0, 1)
        weights, expert_indices = self.gate(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for index in expert_indices.unique():
            rows, slots = torch.where(expert_indices == index)
            y = y.index_add(0, rows, self.experts[index](x[rows]) * weights[rows, slots, None])
        return y.view_as(hidden) + self.shared(hidden)


def build_listed_moe():
    model = make_tiny_model("mistral", num_hidden_layers=1)
    model.model.layers[0].mlp = ListedMoE(model.config)
    return model


def run_pipeline(model, **settings):
    """Quantize `model` in place, by default with dense tables, and return the `QuantizationResult`."""
    config = make_fast_config(**{"num_samples": 16, "seq_len": 48, "head_bits": 16} | settings)
    return pipeline.quantize_model(model, config, plan_run(model, config, make_tiny_tokenizer()))


def run_moe_pipeline(model, **settings):
    return run_pipeline(model, **{"num_samples": 8, "seq_len": 32} | settings)


def quantize_copy(original, **settings):
    """Return a quantized copy of `original`, the run's result, and its held-out tokens."""
    model = copy.deepcopy(original)
    with pytest.MonkeyPatch.context() as patch:
        calls = record_calls(patch, pipeline, "score_held_out")
        result = run_pipeline(model, **settings)
    ((_, _, batches, _),) = calls
    return model, result, torch.cat([batch.tokens for batch in batches])


def quantize_source(source, loading_options=None, **settings):
    """Quantize the directory `source` through `from_pretrained`."""
    config = make_fast_config(**settings)
    return AutoModelForCausalLM.from_pretrained(source, quantization_config=config, **loading_options or {})


@torch.no_grad()
def measure_kl(reference, model, tokens):
    log_probs = (module(tokens).logits.float().log_softmax(-1) for module in (reference, model))
    return compute_kl_divergence(*log_probs).mean().item()


def assert_same_model(actual, expected):
    assert_same_tensors(actual.state_dict(), expected.state_dict())
    assert actual.config.quantization_config.to_dict() == expected.config.quantization_config.to_dict()


def record_calls(patch, owner, name):
    """Return a list that receives the positional arguments of every call to `owner.name`."""
    calls, function = [], getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


def run_until_saved(source, last_key, loading_options=None, **settings):
    """Interrupt `quantize_source` right after its store saves `last_key`."""
    save = DiskStore.save

    def save_and_interrupt(store, key, value):
        save(store, key, value)
        if key == last_key:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DiskStore, "save", save_and_interrupt)
        quantize_source(source, loading_options, **settings)
