import pytest
import torch

from quantization_runs import CPU, run_pipeline
from tiny import make_tiny_model
from transformers_cosvq.distillation import student
from transformers_cosvq.modeling import blocks
from transformers_cosvq.modeling.blocks import Decoder
from transformers_cosvq.runtime.context import RunContext


def test_low_memory_changes_only_the_rounding(monkeypatch):
    """No decoded weight is cached, blocks are checkpointed, and the logits come in small chunks."""
    solver = {"tuning_passes": 2, "output_aware": False, "mix_rates": False}
    expected = run_pipeline(make_tiny_model(), solver=solver)
    monkeypatch.setattr(student, "_MEMORY_FRACTION", 0)
    monkeypatch.setattr(blocks, "_CPU_CHUNK_LOGITS", 257 * 50)
    assert run_pipeline(make_tiny_model(), solver=solver).held_out == pytest.approx(
        expected.held_out, rel=2e-3
    )


def test_with_low_memory_one_block_at_a_time_is_converted(monkeypatch):
    model, dtypes = make_tiny_model(dtype=torch.bfloat16), set()
    mlps = [block.mlp for block in model.model.layers]
    monkeypatch.setattr(student, "_MEMORY_FRACTION", 0)
    mlps[0].register_forward_pre_hook(
        lambda *_: dtypes.add(tuple(mlp.down_proj.weight.dtype for mlp in mlps))
    )
    run_pipeline(model, effort="standard", modules_to_not_convert=["down_proj"])
    assert dtypes == {(torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16)}


def test_only_the_input_groups_share_trainable_column_scales():
    model = make_tiny_model(num_hidden_layers=1)
    decoder = Decoder(model)
    result = run_pipeline(model)
    attention = model.model.layers[0].self_attn
    attention.o_proj.cosvq_column_scale.copy_(attention.q_proj.cosvq_column_scale)
    trainables = student.Student(decoder, {}, result.input_groups, False, RunContext(CPU)).trainables
    assert [len(trainable.targets) for trainable in trainables if len(trainable.targets) > 1] == [3, 2]
