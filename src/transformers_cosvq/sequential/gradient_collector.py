"""Accumulate the Kronecker factors of the Fisher information for one block's layers, as in YAQA.

With x [columns] a layer's input and g [rows] the gradient at its output, the input Hessian G is a
gradient-weighted `E[x xᵀ]`, and the output Hessian H is a tempered `Σ g gᵀ`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..modeling.block_arguments import BlockArguments
from ..modeling.forward_overrides import replace_forwards
from ..modeling.input_group import InputGroup
from ..modeling.tracing import BlockTrace
from ..nn.dense import get_dense_weight
from ..runtime.distributed import DistributedContext
from ..runtime.numerics import check_finite
from ..solver.output_metric import OutputMetric
from .hessian import HessianAccumulator

# A few tokens have most of the gradient energy. Scaling g by energy ** -exponent lowers the variance of H.
_TEMPERING_EXPONENT = 0.375
_MIN_RANK, _MAX_RANK = 192, 512

# Maps a weight and its input Hessian to the output error per unit of codebook distortion.
type NoiseGainFunction = Callable[[Tensor, Tensor], float]


class Sensitivity(NamedTuple):
    metric: OutputMetric  # a low-rank approximation of H
    cost: float  # the KL divergence per unit of codebook distortion


class GradientProbe(NamedTuple):
    layer: nn.Module
    input: Tensor
    # Zeros added to the output. They receive its gradient even if the block then modifies it in place.
    perturbation: Tensor


def get_metric_rank(row_count: int) -> int:
    return min(max(_MIN_RANK, row_count // 8), _MAX_RANK)


class GradientCollector:
    """Backpropagates through a working copy of a block. The experts' layers of one name count as one."""

    def __init__(self, block: nn.Module, trace: BlockTrace) -> None:
        self._block, self._groups = block, trace.input_groups
        self._layers = {
            name: [block.get_submodule(name)] for group in trace.input_groups for name in group.layer_names
        }
        self._expert_layers: set[str] = set()
        # A row of these layers is a different neuron in every expert, so they have no common H.
        self._inner_expert_layers: set[str] = set()
        for moe in trace.moe_layers:
            groups = moe.planned_groups
            self._groups += groups
            self._layers |= moe.get_planned_layers(moe.install_experts(block))
            self._expert_layers.update(*(group.layer_names for group in groups))
            self._inner_expert_layers.update(*(group.layer_names for group in groups[:-1]))
        # A row's quantization error is proportional to its mean square.
        self._row_mean_squares = {
            layer: get_dense_weight(layer).float().square().mean(1)
            for layers in self._layers.values()
            for layer in layers
        }
        self._input_hessians: dict[str, HessianAccumulator] = defaultdict(HessianAccumulator)
        self._output_hessians: dict[str, HessianAccumulator] = defaultdict(HessianAccumulator)
        self._energies: dict[str, Any] = defaultdict(float)
        self._token_count = 0

    def add_batch(
        self, hidden: Tensor, arguments: BlockArguments, output_gradient: Tensor, token_count: int
    ) -> Tensor:
        """Backpropagate `output_gradient` through the block, and return the gradient of `hidden`."""
        probes: dict[str, list[GradientProbe]] = defaultdict(list)

        def run_probed(name: str, layer: nn.Module, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
            output = forward(x)
            perturbation = output.new_zeros(()).expand_as(output).requires_grad_()
            probes[name].append(GradientProbe(layer, x.detach(), perturbation))
            return output + perturbation

        forwards: dict[nn.Module, Any] = {
            layer: partial(run_probed, name, layer, layer.forward)
            for name, layers in self._layers.items()
            for layer in layers
        }
        hidden = hidden.detach().requires_grad_()
        with torch.enable_grad(), replace_forwards(forwards):
            output = arguments.run_block(self._block, hidden)
            perturbations = [probe.perturbation for layer_probes in probes.values() for probe in layer_probes]
            input_gradient, *layer_gradients = torch.autograd.grad(
                output, [hidden, *perturbations], output_gradient.to(output), materialize_grads=True
            )
        gradients = dict(zip(perturbations, layer_gradients, strict=True))
        self._token_count += token_count
        for group in self._groups:
            self._accumulate_group(group, probes, gradients)
        return input_gradient

    def _accumulate_group(
        self, group: InputGroup, probes: dict[str, list[GradientProbe]], gradients: dict[Tensor, Tensor]
    ) -> None:
        x = torch.cat([probe.input.flatten(0, -2) for probe in probes[group.first_name]])
        group_energy = x.new_zeros(len(x), dtype=torch.float32)
        for name in group.layer_names:
            calls = [
                (gradients[probe.perturbation].flatten(0, -2).float(), probe.layer) for probe in probes[name]
            ]
            energy = torch.cat([g.square() @ self._row_mean_squares[layer] for g, layer in calls])
            if name not in self._inner_expert_layers:
                g = torch.cat([g for g, _ in calls])
                self._output_hessians[name].add(g * energy.clamp(min=1e-30)[:, None] ** -_TEMPERING_EXPONENT)
            self._energies[name] += energy.sum()
            group_energy += energy
        self._input_hessians[group.first_name].add(x * group_energy.sqrt()[:, None])

    def compute_sensitivities(
        self, compute_noise_gain: NoiseGainFunction, block_name: str, distributed: DistributedContext
    ) -> Iterator[tuple[str, Sensitivity]]:
        """Yield every layer's sensitivity over all processes, under a name that starts with `block_name`."""
        for group in self._groups:
            accumulator = self._input_hessians.pop(group.first_name)
            # A token's KL divergence is the sum over the experts that it is routed to.
            is_expert = group.first_name in self._expert_layers
            token_count = sum(distributed.gather(self._token_count if is_expert else accumulator.token_count))
            G = distributed.all_reduce(accumulator.finalize()).div_(token_count)
            del accumulator
            weights = [self._sample_rows(name) for name in group.layer_names]
            check_finite(f"the gradients at {block_name}.{group.first_name}", G, model_dtype=weights[0].dtype)
            noise_gain = compute_noise_gain(torch.cat(weights).float(), G)
            energies = distributed.all_reduce(
                torch.stack([self._energies[name] for name in group.layer_names])
            )
            energy_fractions = nn.functional.normalize(energies, 1, 0, 1e-30)
            for name, weight, fraction in zip(group.layer_names, weights, energy_fractions, strict=True):
                if name in self._inner_expert_layers:
                    metric = OutputMetric.identity(weight.float())
                else:
                    metric = OutputMetric.fit(
                        distributed.all_reduce(self._output_hessians.pop(name).finalize()),
                        get_metric_rank(len(weight)),
                    )
                cost = 0.5 * noise_gain * float(fraction * metric.feedback_gain)
                yield f"{block_name}.{name}", Sensitivity(metric, cost)

    def _sample_rows(self, name: str) -> Tensor:
        """Return the layer's weight or, for experts, a matrix of that shape with rows from all of them."""
        layers = self._layers[name]
        return torch.cat(
            [get_dense_weight(layer)[index :: len(layers)] for index, layer in enumerate(layers)]
        )
