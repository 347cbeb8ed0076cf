import pytest
import torch

from checkpoints import assert_same_tensors
from quantization_runs import EXPERT_STACKS, build_gpt_oss, record_calls, run_pipeline
from tiny import make_tiny_model
from transformers_cosvq.distillation import student, trainer
from transformers_cosvq.distillation.optimizer import DiagonalNewton
from transformers_cosvq.pipeline import quantize as pipeline


def run_without_distillation(model, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "distill_student", lambda *_: None)
        return run_pipeline(model, **settings)


@pytest.mark.parametrize(
    ("dtype", "settings", "trained_suffixes"),
    [
        (torch.bfloat16, {}, ("scales", "column_scale", "norm.weight", "bias")),
        (torch.float32, {"group_size": 24}, ("scales", "column_scale", "norm.weight", "bias")),
        (torch.float32, {"recipe": "paper"}, ("scales",)),
    ],
)
def test_distillation_lowers_the_kl_and_keeps_the_indices(dtype, settings, trained_suffixes):
    baseline, model = (make_tiny_model("qwen2", dtype=dtype) for _ in range(2))
    settings = settings | {"num_samples": 64, "solver": {"tuning_passes": 4}}
    baseline_result, result = run_without_distillation(baseline, **settings), run_pipeline(model, **settings)
    assert result.held_out["kl"] < 0.97 * baseline_result.held_out["kl"]
    before, after = baseline.state_dict(), model.state_dict()
    assert all(after[name].dtype == tensor.dtype for name, tensor in before.items())
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.endswith(trained_suffixes)}
    assert all(parameter.grad is None for parameter in model.parameters())
    attention = model.model.layers[0].self_attn
    are_shared = torch.equal(attention.q_proj.cosvq_column_scale, attention.v_proj.cosvq_column_scale)
    assert are_shared == ("recipe" not in settings)


@pytest.mark.parametrize("memory_fraction", [student._MEMORY_FRACTION, 0])
def test_only_experts_that_receive_tokens_are_trained(memory_fraction, monkeypatch):
    monkeypatch.setattr(student, "_MEMORY_FRACTION", memory_fraction)
    baseline, model = (build_gpt_oss(num_hidden_layers=1, dtype=torch.bfloat16) for _ in range(2))
    settings = {"num_samples": 32, "seq_len": 32, "solver": {"tuning_passes": 3}}
    baseline_result, result = run_without_distillation(baseline, **settings), run_pipeline(model, **settings)
    assert result.held_out["kl"] < baseline_result.held_out["kl"]
    before, after = (lm.model.get_submodule(EXPERT_STACKS[1]).cosvq_scales for lm in (baseline, model))
    assert list(map(torch.equal, after, before)) == [False, False, False, True]


def test_a_run_that_diverges_restores_the_initial_values(monkeypatch):
    baseline, model = make_tiny_model(), make_tiny_model()
    monkeypatch.setattr(trainer, "_LEARNING_RATE", 200)
    steps = record_calls(monkeypatch, DiagonalNewton, "step")
    run_pipeline(model, solver={"tuning_passes": 2})
    run_without_distillation(baseline, solver={"tuning_passes": 2})
    assert steps
    assert_same_tensors(model.state_dict(), baseline.state_dict())


def test_a_step_whose_gradient_overflows_is_skipped(monkeypatch):
    batches, accumulate_gradients = [], trainer._accumulate_gradients

    def overflow_once(active_student, batch):
        accumulate_gradients(active_student, batch)
        batches.append(batch)
        if len(batches) == 2:
            active_student.trainables[0].value.grad.fill_(torch.inf)

    expected = run_pipeline(make_tiny_model(), num_samples=64, solver={"tuning_passes": 4})
    monkeypatch.setattr(trainer, "_accumulate_gradients", overflow_once)
    steps = record_calls(monkeypatch, DiagonalNewton, "step")
    actual = run_pipeline(make_tiny_model(), num_samples=64, solver={"tuning_passes": 4})
    assert len(steps) == len(batches) - 1
    assert actual.held_out["kl"] == pytest.approx(expected.held_out["kl"], rel=0.02)


def test_consecutive_overflows_stop_the_run(monkeypatch):
    def overflow(active_student, batch):
        value = active_student.trainables[0].value
        value.grad = torch.full_like(value, torch.nan)

    monkeypatch.setattr(trainer, "_accumulate_gradients", overflow)
    with pytest.raises(ValueError, match="gradients of 5 consecutive distillation steps are not finite"):
        run_pipeline(make_tiny_model(num_hidden_layers=1), solver={"tuning_passes": 2})
