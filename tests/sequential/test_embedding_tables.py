import pickle

import pytest
import torch
from torch import nn

from checkpoints import TOKENS, compute_logits
from matrices import compute_relative_error
from problems import make_settings
from quantization_runs import CPU
from tiny import make_tiny_model
from transformers_cosvq import CosVQConfig
from transformers_cosvq.format.result import QuantizationResult
from transformers_cosvq.modeling.blocks import Decoder
from transformers_cosvq.nn.head import CosVQEmbedding, CosVQHead
from transformers_cosvq.runtime.context import RunContext
from transformers_cosvq.sequential import table_solver
from transformers_cosvq.sequential.embedding_tables import compress_head, compute_head_hessian

MAX_ERRORS = {8: 0.008, 4: 0.11}


def compress_tables(model, hessian=None, **options):
    return compress_head(model, CosVQConfig(**options), make_settings(), CPU, hessian)


@pytest.mark.parametrize(
    ("architecture", "options", "roles"),
    [
        ("llama", {}, ["embeddings", "head"]),
        ("gpt2", {}, ["tied"]),
        ("phi", {}, ["embeddings", "head"]),  # the head has a bias
        ("gemma2", {"head_dim": 16}, ["tied"]),  # scales its embeddings in their weight's dtype
        ("mamba", {"state_size": 4}, ["tied"]),  # casts the head's input to its weight's dtype
    ],
)
def test_the_model_changes_slightly_and_only_while_the_tables_are_installed(architecture, options, roles):
    model = make_tiny_model(architecture, **options)
    expected, modules = compute_logits(model), list(model.modules())
    head = compress_tables(model)
    assert list(head.specs) == roles and not head.skipped
    with head.install_temporarily():
        assert isinstance(model.get_input_embeddings(), CosVQEmbedding)
        assert isinstance(model.get_output_embeddings(), CosVQHead)
        actual = compute_logits(model)
        assert torch.equal(compute_logits(pickle.loads(pickle.dumps(model))), actual)
    assert 0 < compute_relative_error(actual, expected) < 0.03
    assert list(model.modules()) == modules and torch.equal(compute_logits(model), expected)


@pytest.mark.parametrize("bits", MAX_ERRORS)
@torch.no_grad()
def test_a_common_mean_adds_no_error_and_a_zero_row_stays_zero(bits, monkeypatch):
    monkeypatch.setattr(table_solver, "_CHUNK_WEIGHTS", 1)
    model = make_tiny_model(tie_word_embeddings=True, hidden_size=100, head_dim=16)
    weight = model.lm_head.weight
    centered_norm = weight.norm()
    weight += torch.randn(100)
    weight[5] = 0
    embeddings, head = compress_tables(model, head_bits=bits).modules.values()
    actual = embeddings(torch.arange(257))
    assert (actual - weight).norm() < MAX_ERRORS[bits] * centered_norm
    assert not actual[5].any()
    x = torch.randn(3, 100)
    assert compute_relative_error(head(x), x @ actual.T) < 1e-4


@pytest.mark.parametrize("bits", MAX_ERRORS)
@torch.no_grad()
def test_the_hessian_lowers_the_logit_error_and_keeps_the_embeddings_accurate(bits):
    model = make_tiny_model(tie_word_embeddings=True)
    x = torch.randn(500, 64) * torch.tensor([100.0, 30] + [1] * 62)
    baseline, calibrated = (
        compress_tables(model, hessian, head_bits=bits).modules for hessian in (None, x.T @ x / 500)
    )
    errors = [
        compute_relative_error(tables["lm_head"](x), model.lm_head(x)) for tables in (baseline, calibrated)
    ]
    assert errors[1] < 0.7 * errors[0]
    assert (
        compute_relative_error(calibrated["lm_head"].table.dequantize(), model.lm_head.weight)
        < 1.3 * MAX_ERRORS[bits]
    )


@torch.no_grad()
def test_the_hessian_is_that_of_the_heads_inputs():
    model = make_tiny_model()
    decoder = Decoder(model)
    batches = [(tokens, decoder.compute_last_hidden(tokens)) for tokens in TOKENS.split(1)]
    x = model.model(TOKENS).last_hidden_state.flatten(0, 1)
    torch.testing.assert_close(compute_head_hessian(decoder, batches, RunContext(CPU)), x.T @ x / len(x))


class WeightScaledEmbedding(nn.Embedding):
    def forward(self, input):
        return super().forward(input) * (1 + self.weight.norm())


def add_head_row(model):
    model.model.norm.register_forward_hook(lambda module, inputs, x: x + model.lm_head.weight[0])


def add_head_norm(model):
    model.model.norm.register_forward_hook(lambda module, inputs, x: x + model.lm_head.weight.norm())


@pytest.mark.parametrize(
    ("change", "name", "reason"),
    [
        (add_head_row, "lm_head", "needs it dense ("),
        (add_head_norm, "lm_head", "needs it dense"),
        (
            lambda model: model.set_input_embeddings(WeightScaledEmbedding(257, 64)),
            "embed_tokens",
            "a lookup",
        ),
        (
            lambda model: model.set_input_embeddings(nn.Embedding(257, 64, max_norm=1)),
            "embed_tokens",
            "plain",
        ),
        (lambda model: model.set_output_embeddings(nn.Sequential(model.lm_head)), "lm_head", "plain"),
        (lambda model: model.model.register_parameter("alias", model.lm_head.weight), "lm_head", "tied"),
    ],
)
def test_an_unsafe_table_stays_dense_with_a_reason(change, name, reason):
    model, result = make_tiny_model(), QuantizationResult()
    change(model)
    compress_tables(model).update_result(result)
    assert list(result.skipped) == [name] and reason in result.skipped[name]
    assert list(result.tables) == ["embeddings" if name == "lm_head" else "head"]


def test_naming_one_module_of_a_tied_table_keeps_both_dense():
    head = compress_tables(make_tiny_model(tie_word_embeddings=True), modules_to_not_convert=["lm_head"])
    assert not head.modules and list(head.skipped) == ["model.embed_tokens", "lm_head"]


def test_weights_that_are_not_finite_are_refused():
    model = make_tiny_model()
    model.lm_head.weight.data[3, 3] = torch.inf
    with pytest.raises(ValueError, match="lm_head are not finite"):
        compress_tables(model)
