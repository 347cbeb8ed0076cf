import copy

import pytest
import torch

from matrices import compute_relative_error
from quantization_runs import (
    CPU,
    build_gpt_oss,
    build_listed_moe,
    run_moe_pipeline,
)
from transformers_cosvq.nn import CosVQLinear
from transformers_cosvq.sequential.routing import RoutedBatch, RoutedTokens


def test_a_fused_expert_without_tokens_stays_close_to_its_weights():
    model = build_gpt_oss(num_hidden_layers=1)
    original_experts = copy.deepcopy(model.model.layers[0].mlp.experts)
    run_moe_pipeline(model, solver={"mix_rates": False})
    for name in ("gate_up_proj", "down_proj"):
        actual = model.model.layers[0].mlp.experts.get_submodule(f"stacked_{name}").dequantize()[3]
        assert compute_relative_error(actual, original_experts.get_parameter(name)[3].T) < 0.45


def test_listed_experts_become_ordinary_layers_even_without_tokens():
    model = build_listed_moe()
    experts = model.model.layers[0].mlp.experts
    original_weight = experts[3].down_proj.weight
    result = run_moe_pipeline(model, modules_to_not_convert=["experts.0"], solver={"mix_rates": False})
    assert [isinstance(expert.gate_proj, CosVQLinear) for expert in experts] == [False, True, True, True]
    assert compute_relative_error(experts[3].down_proj.dequantize(), original_weight) < 0.45
    assert len(result.layers) == 4 + 3 * 3 + 3


def test_listed_experts_share_a_learned_codebook():
    excluded = ["self_attn", "shared", "gate_proj", "up_proj"]
    result = run_moe_pipeline(
        build_listed_moe(), recipe="paper", modules_to_not_convert=excluded, solver={"sweeps": 0}
    )
    owners = [spec["codebook_from"] for spec in result.layers.values()]
    assert owners == [None, *["layers.0.mlp.experts.0.down_proj"] * 3]


def test_an_experts_hessian_shrinks_less_toward_the_prior_with_more_tokens():
    """Column 0 is large for the 4 tokens of expert 1 and the 2,000 of expert 2. Expert 3 has no token."""
    x = torch.randn(4000, 16, generator=torch.Generator().manual_seed(0))
    expert_indices = torch.tensor([0] * 1996 + [1] * 4 + [2] * 2000)[:, None]
    x[:, 0] = 10.0 * (expert_indices[:, 0] > 0)
    routed_tokens = RoutedTokens([RoutedBatch(x, expert_indices, torch.ones(4000, 1), x + 1)], CPU)
    other, rare, frequent, unused = (
        routed_tokens.compute_statistics(index, torch.clone, torch.clone, torch.eye(16)) for index in range(4)
    )
    assert torch.allclose(unused.G, x.T @ x / 4000, atol=1e-3) and unused.drift is None
    assert other.G[0, 0] < 1 and unused.G[0, 0] < rare.G[0, 0] < 80 and frequent.G[0, 0] > 99
    assert 0 < rare.drift[0, 0] < 6 and frequent.drift[0, 0] == pytest.approx(10, rel=0.02)
    assert unused.token_count < rare.token_count < frequent.token_count
