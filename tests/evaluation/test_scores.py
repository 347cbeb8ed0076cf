import pytest
import torch
from torch.nn import functional

from tiny import make_tiny_model
from transformers_cosvq.evaluation import predictions
from transformers_cosvq.evaluation.scores import _compute_interval, score_windows

WINDOWS = torch.randint(256, (4, 50), generator=torch.Generator().manual_seed(0))
# These differ in the operations before or after the output head.
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "gemma2": {"final_logit_softcapping": 0.5, "head_dim": 16},
    "granite": {"logits_scaling": 0.25},
    "mamba": {},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(predictions, "_LOGITS_PER_CHUNK", 20 * 257)


def perturb_weights(model):
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_scores_equal_a_direct_computation(name):
    reference = make_tiny_model(name, **ARCHITECTURES[name])
    model = perturb_weights(make_tiny_model(name, **ARCHITECTURES[name]))
    output, reference_output = model(WINDOWS, labels=WINDOWS), reference(WINDOWS, labels=WINDOWS)
    q, p = output.logits[:, :-1].log_softmax(-1), reference_output.logits[:, :-1].log_softmax(-1)
    kl = functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)

    scores = score_windows(model, WINDOWS, reference)
    assert scores["perplexity"] == pytest.approx(output.loss.exp().item(), rel=1e-5)
    assert scores["reference_perplexity"] == pytest.approx(reference_output.loss.exp().item(), rel=1e-5)
    assert scores["perplexity_ratio"] == pytest.approx(
        (output.loss - reference_output.loss).exp().item(), rel=1e-5
    )
    assert scores["kl"] == pytest.approx(kl.mean().item(), rel=1e-4)
    assert scores["kl_p99"] == pytest.approx(kl.flatten().sort().values[-2].item(), rel=1e-3)
    assert scores["top1"] == pytest.approx((q.argmax(-1) == p.argmax(-1)).double().mean().item())
    assert (scores["tokens"], scores["windows"]) == (196, 4)
    margin = 3.182 * kl.mean(1).std().item() / 2  # Student's t for four windows
    assert scores["kl_interval"] == pytest.approx((scores["kl"] - margin, scores["kl"] + margin), rel=1e-3)


def test_logits_are_computed_in_chunks():
    model, lengths = make_tiny_model(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: lengths.append(logits.shape[1]))
    score_windows(model, WINDOWS[:1])
    assert lengths == [1, 20, 20, 9]
    assert model(WINDOWS).logits.shape == (4, 50, 257)


def test_a_model_that_never_calls_its_head_module_is_scored(monkeypatch):
    model = make_tiny_model()
    expected = score_windows(model, WINDOWS)["perplexity"]
    monkeypatch.setattr(model, "get_output_embeddings", torch.nn.Identity)
    assert score_windows(model, WINDOWS)["perplexity"] == pytest.approx(expected)


def test_a_model_does_not_diverge_from_itself():
    model = make_tiny_model()
    scores = score_windows(model, WINDOWS, model)
    assert [scores[name] for name in ("kl", "kl_p99", "top1", "perplexity_ratio")] == [0, 0, 1, 1]
    assert (scores["kl_interval"], scores["top1_interval"]) == ((0, 0), (1, 1))


def test_one_window_has_no_interval():
    assert score_windows(make_tiny_model(), WINDOWS[:1])["perplexity_interval"] is None


def test_intervals_are_clipped_to_the_range_of_the_metric():
    assert _compute_interval([0.1, 0.9], 0.0, 1.0) == (0.0, 1.0)


def test_nan_logits_raise():
    model = make_tiny_model()
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="not finite in window 1"):
        score_windows(model, WINDOWS)
