"""The default and the paper's recipe for quantizing layers that share an input."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from cosvq_kernels import FREE, PackedMatrix
from cosvq_kernels.layout import CODEWORDS

from ..config import CosVQConfig
from ..format.layer_spec import LayerSpec, StackSpec
from ..runtime.distributed import DistributedContext
from ..solver.output_metric import OutputMetric
from ..solver.paper_recipe import TRAINING_VECTOR_COUNT, learn_codebook, sample_vectors
from ..solver.problem import Statistics, compute_column_scale
from ..solver.settings import SolverSettings
from .matrix_solver import quantize_matrix, quantize_with_paper_recipe

_MAX_CODEBOOK_BITS = 0.05  # per weight; matrices whose codebook would cost more share one


class QuantizedLayer(NamedTuple):
    spec: LayerSpec
    matrix: PackedMatrix

    def with_error(self, error: float) -> "QuantizedLayer":
        return QuantizedLayer(replace(self.spec, error=float(f"{error:.4g}")), self.matrix)


class Recipe(Protocol):
    targets_original_outputs: bool  # whether the target is the original model's output
    uses_drift: bool  # whether `solve` uses `Statistics.drift`

    def solve(self, names: list[str], stacked_weight: Tensor, statistics: Statistics) -> list[QuantizedLayer]:
        """Quantize the layers `names`, whose float32 weights are concatenated along the rows.

        Names are relative to the base model. An MoE layer is solved once per expert, and each result has
        the spec of the whole stack.
        """


def _derive_seed(config: CosVQConfig, name: str) -> int:
    return zlib.crc32(f"{config.seed} {name}".encode())


class DefaultRecipe:
    targets_original_outputs = True

    def __init__(
        self,
        config: CosVQConfig,
        options: SolverSettings,
        specs: dict[str, LayerSpec],
        load_metric: Callable[[str], OutputMetric | None],
        distributed: DistributedContext,
    ) -> None:
        self._config, self._options, self._specs, self._load_metric = config, options, specs, load_metric
        self._distributed, self.uses_drift = distributed, options.correction > 0

    def solve(self, names: list[str], stacked_weight: Tensor, statistics: Statistics) -> list[QuantizedLayer]:
        seed = _derive_seed(self._config, names[0])
        column_scale = self._distributed.broadcast(compute_column_scale(stacked_weight, statistics.G, seed))
        layers, start = [], 0
        for name in names:
            spec, metric = self._specs[name], self._load_metric(name)
            rows = slice(start, start := start + spec.rows)
            matrix = quantize_matrix(
                stacked_weight[rows],
                statistics.select_rows(rows),
                column_scale,
                spec.layout,
                self._options,
                metric and metric.to(stacked_weight.device),
                self._distributed,
            )
            layers.append(QuantizedLayer(spec, matrix))
        return layers


class PaperRecipe:
    targets_original_outputs = uses_drift = False

    def __init__(
        self,
        config: CosVQConfig,
        options: SolverSettings,
        specs: dict[str, LayerSpec],
        weights: dict[str, list[Tensor]],
        device: torch.device,
        distributed: DistributedContext,
    ) -> None:
        """`weights` holds every weight to quantize, on any device: one per layer, or one per expert."""
        self._config, self._options, self._specs, self._dim = config, options, specs, FREE.dims[config.bits]
        self._expert_weights = {
            name: matrices for name, matrices in weights.items() if isinstance(specs[name], StackSpec)
        }
        self._stack_codebooks: dict[str, Tensor] = {}
        self._distributed = distributed
        small_layers = [
            name
            for name, matrices in weights.items()
            if name not in self._expert_weights and self._uses_shared_codebook(matrices[0])
        ]
        small_weights = [weights[name][0] for name in small_layers]
        self._shared_codebook = self._learn_codebook(small_weights, "", device) if small_layers else None
        self._codebook_owner = next(iter(small_layers), None)

    def _uses_shared_codebook(self, weight: Tensor) -> bool:
        return 16 * CODEWORDS * self._dim > _MAX_CODEBOOK_BITS * weight.numel()

    def _learn_codebook(self, weights: list[Tensor], name: str, device: torch.device) -> Tensor:
        generator = torch.Generator().manual_seed(_derive_seed(self._config, name))
        vectors_per_weight = TRAINING_VECTOR_COUNT / sum(weight.numel() for weight in weights)
        vectors = [
            sample_vectors(
                weight.to(device, torch.float32),
                self._dim,
                int(vectors_per_weight * weight.numel()) + 1,
                generator,
            )
            for weight in weights
        ]
        return self._distributed.broadcast(learn_codebook(torch.cat(vectors), generator))

    def solve(self, names: list[str], stacked_weight: Tensor, statistics: Statistics) -> list[QuantizedLayer]:
        layers, row_counts = [], [self._specs[name].rows for name in names]
        for name, weight in zip(names, stacked_weight.split(row_counts), strict=True):
            spec = replace(self._specs[name], rotation=1, codebook=FREE.name)
            if name in self._expert_weights:
                self._stack_codebooks[name] = self._learn_codebook(
                    self._expert_weights.pop(name), name, weight.device
                )
            if name in self._stack_codebooks:
                codewords = self._stack_codebooks[name]
            elif self._shared_codebook is not None and self._uses_shared_codebook(weight):
                codewords = self._shared_codebook
                if name != self._codebook_owner:
                    spec = replace(spec, codebook_from=self._codebook_owner)
            else:
                codewords = self._learn_codebook([weight], name, weight.device)
            matrix = quantize_with_paper_recipe(
                weight, statistics.G, codewords, spec.layout, self._options, self._distributed
            )
            layers.append(QuantizedLayer(spec, matrix))
        return layers
