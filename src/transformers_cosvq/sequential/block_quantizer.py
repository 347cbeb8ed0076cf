"""Quantize one block, group by group: on the quantized model's inputs, toward the original's outputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from cosvq_kernels import FREE, dequantize

from ..modeling.blocks import BlockInputs, Decoder
from ..modeling.forward_overrides import replace_forwards
from ..modeling.input_group import InputGroup
from ..modeling.moe import MoELayer
from ..modeling.selection import get_relative_name
from ..modeling.tracing import BlockTrace
from ..nn.dense import DenseLayer, get_dense_weight
from ..nn.stack import stack_matrices
from ..runtime.context import RunContext
from ..runtime.numerics import check_finite
from ..solver.packing import compute_output_error
from ..solver.problem import Statistics
from .activations import ActivationStream, CalibrationStreams
from .hessian import StatisticsAccumulator, reduce_statistics
from .partial_forward import PartialForward
from .recipes import QuantizedLayer, Recipe
from .routing import RoutedBatch, RoutedTokens

# The limit of each `PartialForward` cache, by device type. A GPU recomputes faster than it could transfer.
_MAX_CACHE_BYTES = {"cpu": 1 << 30}

type NamedLayers = Iterator[tuple[str, QuantizedLayer]]


class BlockQuantizer:
    """Quantizes a working copy of block `index`. Layer names are relative to the block."""

    def __init__(
        self,
        decoder: Decoder,
        index: int,
        trace: BlockTrace,
        streams: CalibrationStreams,
        recipe: Recipe,
        context: RunContext,
    ) -> None:
        self._model, self._index, self._trace = decoder.model, index, trace
        self._streams, self._recipe, self._context = streams, recipe, context
        self._block, self._block_name = (
            decoder.copy_block(index, context.device),
            decoder.block_names[index],
        )
        self._experts = {moe.name: moe.install_experts(self._block) for moe in trace.moe_layers}
        cache_bytes = min(_MAX_CACHE_BYTES.get(context.device.type, 0), context.free_bytes // 4)
        self._original = PartialForward(self._block, trace, cache_bytes)
        self._quantized = PartialForward(self._block, trace, cache_bytes)

    def quantize_layers(self) -> NamedLayers:
        for step in self._trace.steps:
            yield from self._quantize_moe(step) if isinstance(step, MoELayer) else self._quantize_group(step)

    def advance_streams(self) -> None:
        """Pass every stream through the block. Call it after `quantize_layers`."""
        passes = (self._original, self._streams.original), (self._quantized, self._streams.quantized)
        for forward, streams in passes:
            for batch_index, stream in enumerate(streams):
                output = forward.run_to_end(batch_index, self._load_inputs(stream))
                check_finite(f"the outputs of {self._block_name}", output, model_dtype=output.dtype)
                stream.advance(self._index, output)

    def run_quantized(self, inputs: BlockInputs) -> Tensor:
        """Run the block on dequantized weights, for `inputs` that belong to no stream."""
        return self._quantized.run_to_end(-1, inputs)

    def _load_inputs(self, stream: ActivationStream) -> BlockInputs:
        hidden = stream.load_hidden(self._index).to(self._context.device)
        return BlockInputs(hidden, stream.block_arguments[self._index])

    def _get_stored_name(self, name: str) -> str:
        return get_relative_name(self._model, f"{self._block_name}.{name}")

    def _quantize_group(self, group: InputGroup) -> NamedLayers:
        layers: list[Any] = [self._block.get_submodule(name) for name in group.layer_names]
        results, _ = self._solve_group(group, layers, partial(self._collect_statistics, group, layers[0]))
        return zip(group.layer_names, results, strict=True)

    def _solve_group(
        self, group: InputGroup, layers: list[Any], compute_statistics: Callable[[Tensor], Statistics]
    ) -> tuple[list[QuantizedLayer], int]:
        """Quantize `layers` for all later quantized passes. Also return the Hessian's token count."""
        stacked_weight = torch.cat([get_dense_weight(layer) for layer in layers]).float()
        statistics = compute_statistics(stacked_weight)
        description = f"the calibration activations at {self._block_name}.{group.first_name}"
        check_finite(description, *statistics.tensors, model_dtype=layers[0].weight.dtype)

        stored_names = list(map(self._get_stored_name, group.layer_names))
        results = self._recipe.solve(stored_names, stacked_weight, statistics)
        weights, scored_results = stacked_weight.split([result.spec.rows for result in results]), []
        for layer, weight, result in zip(layers, weights, results, strict=True):
            dequantized = dequantize(result.matrix)
            self._quantized.weight_overrides[layer] = dequantized.to(layer.weight.dtype)
            scored_results.append(result.with_error(compute_output_error(weight, dequantized, statistics.G)))
        return scored_results, statistics.token_count

    def _collect_statistics(self, group: InputGroup, layer: DenseLayer, weight: Tensor) -> Statistics:
        """Accumulate the Hessian and the drift of `group`, whose first layer is `layer`, over all batches."""
        name, writers = group.first_name, self._trace.residual_writers
        accumulator = StatisticsAccumulator(weight, self._recipe.uses_drift)
        for batch_index, stream in enumerate(self._streams.quantized):
            quantized = self._quantized.run_until(name, batch_index, self._load_inputs(stream))
            shape = (len(stream.tokens), -1, weight.shape[1])
            if not self._recipe.targets_original_outputs:
                accumulator.add_inputs(quantized.input.reshape(shape))
                continue
            original_stream = self._streams.original[batch_index]
            original = self._original.run_until(name, batch_index, self._load_inputs(original_stream))
            if len(group.layer_names) == 1 and name in writers:
                # Target the original residual stream, so that this layer also corrects the accumulated error.
                residual = self._original.compute_residual_after(name, batch_index, original)
                targets = (residual - quantized.residual) / writers[name]
                targets = targets if layer.bias is None else targets - layer.bias
                accumulator.add_targets(quantized.input.reshape(shape), targets, residual)
            else:
                accumulator.add_input_pairs(quantized.input.reshape(shape), original.input.reshape(shape))
        return reduce_statistics(accumulator.finalize(), self._context.distributed)

    def _quantize_moe(self, moe: MoELayer) -> NamedLayers:
        """Quantize every expert as a separate block, on the tokens that are routed to it."""
        batches = self._collect_fused_inputs(moe) if moe.is_fused else self._collect_listed_inputs(moe)
        batches = [batch for shard in self._context.distributed.gather(batches) for batch in shard]
        routed_tokens = RoutedTokens(batches, self._context.device)
        del batches
        results: dict[str, list[QuantizedLayer]] = defaultdict(list)
        token_counts: dict[str, list[int]] = defaultdict(list)
        expert_trace = BlockTrace([*moe.expert_groups], {}, {})
        for expert_index, expert in enumerate(self._experts[moe.name]):
            original, quantized = PartialForward(expert, expert_trace), PartialForward(expert, expert_trace)
            for group in moe.expert_groups:
                layers = [expert.get_submodule(name) for name in group.layer_names]
                compute_statistics = partial(
                    routed_tokens.compute_statistics,
                    expert_index,
                    partial(quantized.compute_layer_input, group.first_name),
                    partial(original.compute_layer_input, group.first_name),
                )
                solved, token_count = self._solve_group(
                    group.add_prefix(moe.name), layers, compute_statistics
                )
                for name, layer, result in zip(group.layer_names, layers, solved, strict=True):
                    quantized.weight_overrides[layer] = self._quantized.weight_overrides[layer]
                    results[name].append(result)
                    token_counts[name].append(token_count)
        for name in results:
            yield from self._combine_experts(moe, name, results[name], token_counts[name])

    def _combine_experts(
        self, moe: MoELayer, layer_name: str, results: Sequence[Any], token_counts: Sequence[int]
    ) -> NamedLayers:
        """Yield one stack for fused experts, and otherwise one ordinary layer per expert."""
        specs, matrices = zip(*results, strict=True)
        if moe.expert_names is None:
            error = fmean([spec.error for spec in specs], token_counts)
            stack = QuantizedLayer(specs[0], stack_matrices(matrices))
            yield f"{moe.name}.{layer_name}", stack.with_error(error)
            return
        codebook_owner = None
        for expert_name, spec, matrix in zip(moe.expert_names, specs, matrices, strict=True):
            name = f"{moe.name}.{expert_name}.{layer_name}"
            yield name, QuantizedLayer(replace(spec.get_expert_spec(), codebook_from=codebook_owner), matrix)
            if spec.weight_format is FREE:  # too large to store for every expert
                codebook_owner = codebook_owner or self._get_stored_name(name)

    def _collect_fused_inputs(self, moe: MoELayer) -> list[RoutedBatch]:
        batches = []
        for batch_index, stream in enumerate(self._streams.quantized):
            quantized = self._quantized.run_until(moe.name, batch_index, self._load_inputs(stream))
            inputs, expert_indices, routing_weights = map(Tensor.cpu, quantized.arguments)
            original_inputs = None
            if self._recipe.targets_original_outputs:
                block_inputs = self._load_inputs(self._streams.original[batch_index])
                original_inputs = self._original.run_until(moe.name, batch_index, block_inputs).input.cpu()
            batches.append(RoutedBatch(inputs, expert_indices, routing_weights, original_inputs))
        return batches

    def _collect_listed_inputs(self, moe: MoELayer) -> list[RoutedBatch]:
        """Capture each expert's inputs. Their positions are unknown, so they have no original inputs."""
        batches = []

        def capture_input(expert_index: int, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            rows = x.flatten(0, -2).to("cpu", copy=True)
            expert_indices = torch.full((len(rows), 1), expert_index)
            batches.append(RoutedBatch(rows, expert_indices, torch.ones(len(rows), 1), None))
            return forward(x)

        # No cache: this pass runs through layers that are not quantized yet.
        uncached = PartialForward(self._block, self._trace)
        uncached.weight_overrides = self._quantized.weight_overrides
        experts = enumerate(self._experts[moe.name])
        forwards = {expert: partial(capture_input, index, expert.forward) for index, expert in experts}
        with replace_forwards(forwards):
            for batch_index, stream in enumerate(self._streams.quantized):
                uncached.run_to_end(batch_index, self._load_inputs(stream))
        return batches
