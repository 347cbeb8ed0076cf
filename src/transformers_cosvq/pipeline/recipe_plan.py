"""Prepare the recipe for a run: measure sensitivity, then allocate a bit width to every layer."""

from dataclasses import replace

from torch import Tensor

from ..config import CosVQConfig
from ..format.layer_spec import LayerSpec, StackSpec
from ..modeling.blocks import Decoder
from ..modeling.selection import get_relative_name, plan_layer
from ..modeling.tracing import BlockTrace
from ..nn.dense import get_dense_weight
from ..runtime.context import RunContext
from ..sequential.recipes import DefaultRecipe, PaperRecipe, Recipe
from ..sequential.sensitivity import measure_sensitivity
from ..solver.output_metric import OutputMetric
from ..solver.problem import Statistics, compute_noise_gain
from ..solver.settings import SolverSettings
from .allocation import RATES, allocate_bits, measure_distortions, smooth_cost
from .calibration_split import CalibrationSplit

_COSTS, _METRICS = "costs", "metrics"


def plan_recipe(
    decoder: Decoder,
    traces: list[BlockTrace],
    split: CalibrationSplit,
    config: CosVQConfig,
    settings: SolverSettings,
    context: RunContext,
) -> Recipe:
    store, distributed = context.store, context.distributed
    weights, stack_names = _collect_weights(decoder, traces)

    def plan_spec(name: str, bits: float) -> LayerSpec:
        spec = replace(plan_layer(weights[name][0], bits, config.group_size), codebook=settings.codebook)
        return StackSpec(**spec.to_dict(), experts=len(weights[name])) if name in stack_names else spec

    mixes_rates = settings.mix_rates and RATES[0] < config.bits < RATES[-1]
    costs: dict[str, float] = {}
    if settings.output_aware or mixes_rates:
        if not all(distributed.gather(_COSTS in store)):
            _store_sensitivity(decoder, traces, split, config.seed, settings, context)
        costs = distributed.broadcast(store.load(_COSTS))

    if mixes_rates:
        candidates = {name: [plan_spec(name, rate) for rate in RATES] for name in weights}
        distortions = distributed.broadcast(measure_distortions(context.device, settings.codebook))
        costs = {name: smooth_cost(cost, candidates[name][0].weight_count) for name, cost in costs.items()}
        specs = allocate_bits(candidates, costs, distortions, config.bits)
    else:
        specs = {name: plan_spec(name, config.bits) for name in weights}

    if config.recipe == "paper":
        return PaperRecipe(config, settings, specs, weights, context.device, distributed)

    def load_metric(name: str) -> OutputMetric | None:
        return OutputMetric(*store.load(f"{_METRICS}/{name}")) if settings.output_aware else None

    return DefaultRecipe(config, settings, specs, load_metric, distributed)


def _collect_weights(decoder: Decoder, traces: list[BlockTrace]) -> tuple[dict[str, list[Tensor]], set[str]]:
    """Return the weights to quantize by relative name, and the names that have one weight per expert."""
    weights: dict[str, list[Tensor]] = {}
    stack_names = set()
    for block_name, block, trace in zip(decoder.block_names, decoder.blocks, traces, strict=True):
        prefix = get_relative_name(decoder.model, block_name)
        for group in trace.input_groups:
            for name in group.layer_names:
                weights[f"{prefix}.{name}"] = [get_dense_weight(block.get_submodule(name))]
        for moe in trace.moe_layers:
            for name, layers in moe.get_planned_layers(moe.get_experts(block)).items():
                weights[f"{prefix}.{name}"] = list(map(get_dense_weight, layers))
                stack_names.add(f"{prefix}.{name}")
    return weights, stack_names


def _store_sensitivity(
    decoder: Decoder,
    traces: list[BlockTrace],
    split: CalibrationSplit,
    seed: int,
    settings: SolverSettings,
    context: RunContext,
) -> None:
    """Store every layer's output metric, and then all costs, which mark the measurement as complete."""
    solver_batches = split.train_batches[: split.solver_batch_count]
    solver_tokens = sum(context.distributed.gather(sum(batch.numel() for batch in solver_batches)))

    def compute_gain(weight: Tensor, hessian: Tensor) -> float:
        layout = plan_layer(weight, RATES[-1]).layout
        return compute_noise_gain(weight, Statistics(hessian, None, solver_tokens), layout, settings)

    costs, batches = {}, split.train_batches[: split.sensitivity_batch_count]
    for name, (metric, cost) in measure_sensitivity(decoder, traces, batches, compute_gain, seed, context):
        name = get_relative_name(decoder.model, name)
        costs[name] = cost
        if settings.output_aware:
            context.store.save(f"{_METRICS}/{name}", (metric.weight, metric.V))
    context.store.save(_COSTS, costs)
