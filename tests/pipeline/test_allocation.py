import itertools
import random

import torch
from hypothesis import given, settings, strategies

from transformers_cosvq.modeling.selection import plan_layer
from transformers_cosvq.pipeline.allocation import RATES, allocate_bits, compute_byte_budget

SEEDS = strategies.integers(0, 2**32 - 1)
DISTORTIONS = [0.208, 0.104, 0.0626, 0.0288, 0.0085]


def make_random_model(seed, layer_count, shapes):
    rng = random.Random(seed)
    weights = {str(name): torch.empty(rng.choice(shapes), device="meta") for name in range(layer_count)}
    candidates = {name: [plan_layer(weight, rate) for rate in RATES] for name, weight in weights.items()}
    return candidates, {name: rng.lognormvariate(0, 1.5) * weight.numel() for name, weight in weights.items()}


def count_bytes(specs):
    return sum(spec.stored_bytes for spec in specs)


def compute_divergence(specs, costs):
    return sum(
        cost * DISTORTIONS[RATES.index(spec.bits)] for spec, cost in zip(specs, costs.values(), strict=True)
    )


@settings(max_examples=4)
@given(SEEDS)
def test_allocation_nearly_fills_the_budget_and_improves_with_more_bits(seed):
    candidates, costs = make_random_model(seed, 80, [(576, 576), (192, 576), (1536, 576), (577, 1531)])
    previous_divergence = float("inf")
    for bits in (1.5, 1.6, 2, 2.2, 2.4, 2.75, 3, 3.5, 4):
        allocation = allocate_bits(candidates, costs, DISTORTIONS, bits).values()
        budget = compute_byte_budget([*candidates.values()], bits)
        assert 0.995 * budget <= count_bytes(allocation) <= budget
        if bits in RATES:
            uniform = [specs[RATES.index(bits)] for specs in candidates.values()]
            assert budget == count_bytes(uniform) and compute_divergence(
                allocation, costs
            ) <= compute_divergence(uniform, costs)
        assert compute_divergence(allocation, costs) < previous_divergence
        previous_divergence = compute_divergence(allocation, costs)


@settings(max_examples=6)
@given(SEEDS)
def test_allocation_is_close_to_the_brute_force_optimum(seed):
    candidates, costs = make_random_model(seed, 5, [(256, 480)])
    budget = compute_byte_budget([*candidates.values()], 2.4)
    best = min(
        compute_divergence(specs, costs)
        for specs in itertools.product(*candidates.values())
        if count_bytes(specs) <= budget
    )
    assert (
        compute_divergence(allocate_bits(candidates, costs, DISTORTIONS, 2.4).values(), costs) <= 1.15 * best
    )


@settings(max_examples=50)
@given(SEEDS)
def test_allocation_of_few_layers_is_never_worse_than_a_uniform_rate(seed):
    candidates, costs = make_random_model(seed, 3, [(64, 64), (96, 64), (1024, 64)])
    uniform = [specs[1] for specs in candidates.values()]
    allocation = allocate_bits(candidates, costs, DISTORTIONS, 2).values()
    assert compute_divergence(allocation, costs) <= compute_divergence(uniform, costs)
