"""Bit allocation: choose one of `RATES` per layer, to minimize the KL divergence within a byte budget."""

import heapq

import torch

from cosvq_kernels import SIGNED

from ..format.codebook import load_default_levels
from ..format.layer_spec import LAYER_FORMATS, LayerSpec

RATES = sorted(SIGNED.dims)
_COST_EXPONENT = 0.6


def compute_byte_budget(candidates: list[list[LayerSpec]], bits: float) -> int:
    """Return the size with every layer at `bits`, interpolated linearly between the two nearest rates."""
    upper = max(1, next(rate_index for rate_index, rate in enumerate(RATES) if rate >= bits))
    lower_bytes, upper_bytes = (
        sum(specs[rate_index].stored_bytes for specs in candidates) for rate_index in (upper - 1, upper)
    )
    fraction = (bits - RATES[upper - 1]) / (RATES[upper] - RATES[upper - 1])
    return lower_bytes + int((upper_bytes - lower_bytes) * fraction)


def measure_distortions(device: torch.device, codebook: str = SIGNED.name) -> list[float]:
    """Return `D / (1 − D)` at every rate, where D is the weight format's distortion on unit Gaussians.

    That is the noise-to-signal ratio, which applies because error feedback requantizes the noise too.
    """
    weight_format = LAYER_FORMATS[codebook]
    levels = (load_default_levels(weight_format.dims[rate], codebook).to(device) for rate in RATES)
    distortions = map(weight_format.measure_distortion, levels)
    return [distortion / (1 - distortion) for distortion in distortions]


def smooth_cost(cost: float, weight_count: int) -> float:
    """Reduce the spread of the layers' costs per weight.

    Costs are estimated from a few thousand tokens, which miss the rare ones that a layer affects most, and
    a layer that wrongly gets fewer bits loses more than another gains.
    """
    return weight_count * (cost / weight_count) ** _COST_EXPONENT


def allocate_bits(
    candidates: dict[str, list[LayerSpec]], costs: dict[str, float], distortions: list[float], bits: float
) -> dict[str, LayerSpec]:
    """Return each layer's spec, for a mean of `bits`.

    `candidates` holds each layer's spec at every rate. At rate i, a layer adds `cost · distortions[i]` to
    the divergence. With a few large layers, a greedy search from the lowest rate can leave bytes unused and
    end worse than a uniform rate, so it restarts from every uniform rate that fits.
    """
    byte_budget = compute_byte_budget(list(candidates.values()), bits)
    allocations = [
        _allocate_greedily(candidates, costs, distortions, initial_index, byte_budget)
        for initial_index, rate in enumerate(RATES)
        if rate <= bits
    ]

    def compute_divergence(rate_indices: dict[str, int]) -> float:
        return sum(costs[name] * distortions[rate_index] for name, rate_index in rate_indices.items())

    best = min(allocations, key=compute_divergence)
    return {name: candidates[name][rate_index] for name, rate_index in best.items()}


def _allocate_greedily(
    candidates: dict[str, list[LayerSpec]],
    costs: dict[str, float],
    distortions: list[float],
    initial_index: int,
    byte_budget: int,
) -> dict[str, int]:
    """Return each layer's index into `RATES`, after every upgrade that fits, best gain per byte first."""
    rate_indices = dict.fromkeys(candidates, initial_index)
    free_bytes = byte_budget - sum(specs[initial_index].stored_bytes for specs in candidates.values())

    def score_upgrade(name: str) -> tuple[float, str, int]:
        rate_index, specs = rate_indices[name], candidates[name]
        extra_bytes = specs[rate_index + 1].stored_bytes - specs[rate_index].stored_bytes
        gain = costs[name] * (distortions[rate_index] - distortions[rate_index + 1])
        return -gain / max(extra_bytes, 1), name, extra_bytes

    upgrades = sorted(map(score_upgrade, candidates)) if initial_index < len(RATES) - 1 else []
    while upgrades:
        _, name, extra_bytes = heapq.heappop(upgrades)
        if extra_bytes <= free_bytes:
            free_bytes -= extra_bytes
            rate_indices[name] += 1
            if rate_indices[name] < len(RATES) - 1:
                heapq.heappush(upgrades, score_upgrade(name))
    return rate_indices
