"""An expert's Hessian, from the calibration tokens that are routed to it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..solver.problem import Statistics
from .hessian import StatisticsAccumulator

_PRIOR_SAMPLE_TOKENS = 4096
_BATCH_TOKENS = 4096
# The weight of the prior, in routed tokens per column of the layer.
_PRIOR_TOKENS_PER_COLUMN = 1.0

# Maps an expert's input to the input of one of its layers.
type LayerInputFunction = Callable[[Tensor], Tensor]


class RoutedBatch(NamedTuple):
    """The arguments of an MoE layer in the quantized model."""

    inputs: Tensor  # [tokens, hidden]
    expert_indices: Tensor  # [tokens, top_k]
    routing_weights: Tensor  # [tokens, top_k]
    original_inputs: Tensor | None  # [tokens, hidden], in the original model


class RoutedTokens:
    """All calibration tokens of one MoE layer, on the CPU."""

    def __init__(self, batches: Sequence[RoutedBatch], device: torch.device) -> None:
        inputs, expert_indices, routing_weights, original_inputs = zip(*batches, strict=True)
        self._inputs, self._expert_indices = torch.cat(inputs), torch.cat(expert_indices)
        self._routing_weights = torch.cat(routing_weights).float()
        self._original_inputs = None if original_inputs[0] is None else torch.cat(original_inputs)
        order = torch.randperm(len(self._inputs), generator=torch.Generator().manual_seed(0))
        self._prior_sample, self._device = self._inputs[order[:_PRIOR_SAMPLE_TOKENS]].to(device), device

    def compute_statistics(
        self,
        expert_index: int,
        compute_input: LayerInputFunction,
        compute_original_input: LayerInputFunction,
        weight: Tensor,
    ) -> Statistics:
        """Return a layer's statistics on the expert's tokens, shrunk toward those on a sample of all tokens.

        The shrinkage gives a usable Hessian to an expert that receives few tokens, or none.
        """
        accumulator = StatisticsAccumulator(weight)
        accumulator.add_inputs(compute_input(self._prior_sample)[None])
        prior = replace(accumulator.finalize(), token_count=round(_PRIOR_TOKENS_PER_COLUMN * weight.shape[1]))

        is_routed = (self._expert_indices == expert_index) & (self._routing_weights != 0)
        rows, slots = is_routed.nonzero(as_tuple=True)
        if not len(rows):
            return prior
        # An error in an expert's output is multiplied by its routing weight.
        token_scales = self._routing_weights[rows, slots].double()
        token_scales = (token_scales / token_scales.square().mean().sqrt()).float()
        accumulator = StatisticsAccumulator(weight)
        for inputs, original_inputs, scales in self._iter_batches(rows, token_scales):
            accumulator.add_routed(
                compute_input(inputs),
                None if original_inputs is None else compute_original_input(original_inputs),
                scales,
            )
        routed = accumulator.finalize()

        effective_count = round(len(rows) / float(token_scales.pow(4).mean()))
        fraction = effective_count / (effective_count + prior.token_count)
        drift = None if routed.drift is None else fraction * routed.drift
        return Statistics(prior.G.lerp(routed.G, fraction), drift, effective_count + prior.token_count)

    def _iter_batches(self, rows: Tensor, scales: Tensor) -> Iterator[tuple[Tensor, Tensor | None, Tensor]]:
        originals, device = self._original_inputs, self._device
        for batch_rows, batch_scales in zip(
            rows.split(_BATCH_TOKENS), scales.split(_BATCH_TOKENS), strict=True
        ):
            original_inputs = None if originals is None else originals[batch_rows].to(device)
            yield self._inputs[batch_rows].to(device), original_inputs, batch_scales.to(device)
