import copy

import pytest
import torch

from quantization_runs import (
    CPU,
    build_mixtral,
    measure_kl,
)
from tiny import make_tiny_model
from transformers_cosvq.modeling.blocks import Decoder
from transformers_cosvq.modeling.tracing import trace_decoder
from transformers_cosvq.runtime.context import RunContext
from transformers_cosvq.sequential.sensitivity import measure_sensitivity

NOISE_LEVEL = 0.05


@pytest.mark.parametrize(
    ("build", "selected", "get_weight_name", "sequence_count", "sample_count"),
    [
        (
            make_tiny_model,
            ["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"],
            lambda name: f"{name}.weight",
            48,
            12,
        ),
        (build_mixtral, ["model.layers.0.mlp.experts"], lambda name: name.replace("stacked_", ""), 32, 4),
    ],
    ids=["dense", "experts"],
)
@torch.no_grad()
def test_sensitivity_predicts_the_kl_of_small_noise(
    build, selected, get_weight_name, sequence_count, sample_count
):
    model = build()
    tokens = torch.randint(256, (sequence_count, 32), generator=torch.Generator().manual_seed(0))
    decoder = Decoder(model)
    traces, batches = trace_decoder(decoder, selected, CPU), list(tokens.split(16))
    sensitivities = dict(
        measure_sensitivity(decoder, traces, batches, lambda _, G: float(G.trace()), 0, RunContext(CPU))
    )
    assert len(sensitivities) == 2
    for name, (metric, cost) in sorted(sensitivities.items()):
        kl_sum = 0
        for _ in range(sample_count):
            noisy_model = copy.deepcopy(model)
            weight = noisy_model.get_parameter(get_weight_name(name))
            weight += NOISE_LEVEL * weight.square().mean(-1, keepdim=True).sqrt() * torch.randn_like(weight)
            kl_sum += measure_kl(model, noisy_model, tokens)
        predicted_kl = NOISE_LEVEL**2 * cost / float(metric.feedback_gain)
        assert kl_sum / sample_count == pytest.approx(predicted_kl, rel=0.15)
