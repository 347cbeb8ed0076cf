import copy

import pytest
import torch

from checkpoints import make_fast_config
from quantization_runs import (
    build_mixtral,
    build_model,
    run_moe_pipeline,
    run_pipeline,
)
from tiny import make_tiny_model, make_tiny_tokenizer
from transformers_cosvq.pipeline.run_plan import plan_run


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_unselected_modules_are_unchanged(dtype):
    model = make_tiny_model("gpt2", dtype=dtype)
    before = copy.deepcopy(model.state_dict())
    result = run_pipeline(model, modules_to_not_convert=["h.0.mlp", "c_attn"])
    assert sorted(result.layers) == ["h.0.attn.c_proj", "h.1.attn.c_proj", "h.1.mlp.c_fc", "h.1.mlp.c_proj"]
    assert result.skipped["h.0.mlp.c_fc"] == "in modules_to_not_convert" and "lm_head" in result.skipped
    after = model.state_dict()
    for name, tensor in before.items():
        if name.removeprefix("transformer.").removesuffix(".weight") not in result.layers:
            torch.testing.assert_close(after[name], tensor, atol=0, rtol=0)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_whole_block_can_stay_dense():
    result = run_pipeline(build_model("gemma2"), modules_to_not_convert=["layers.0"])
    assert len(result.layers) == 7 and all(name.startswith("layers.1.") for name in result.layers)


@pytest.mark.parametrize("pattern", ["experts", "down_proj"])
def test_experts_can_stay_dense(pattern):
    result = run_moe_pipeline(build_mixtral(), modules_to_not_convert=[pattern])
    assert result.skipped["layers.0.mlp.experts"] == "in modules_to_not_convert" and len(result.layers) == 4


def test_unsupported_experts_are_refused_before_their_weights_load():
    model = make_tiny_model("jetmoe", kv_channels=16).to("meta")
    with pytest.raises(ValueError, match=r"JetMoeForCausalLM: most .* modules_to_not_convert"):
        plan_run(model, make_fast_config(), make_tiny_tokenizer())
