"""Quantize a decoder's blocks in order, install the results, and resume after the last finished block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from ..modeling.block_arguments import copy_shared_states
from ..modeling.blocks import BlockInputs, Decoder, make_unsupported_error
from ..modeling.selection import get_relative_name
from ..modeling.tracing import BlockTrace
from ..nn.dense import install_layer
from ..runtime.context import RunContext
from ..runtime.machine import trim_heap
from ..runtime.numerics import check_finite, to_compute_device
from ..runtime.terminal import get_first_line
from .activations import ActivationStream, CalibrationStreams
from .block_quantizer import BlockQuantizer
from .block_results import BlockResults
from .recipes import QuantizedLayer, Recipe

_STREAMS = "streams"


class SequentialQuantizer:
    def __init__(
        self,
        decoder: Decoder,
        batches: list[Tensor],
        solver_batch_count: int,
        recipe: Recipe,
        context: RunContext,
    ) -> None:
        """All `batches` pass through the original blocks. The solver reads the first `solver_batch_count`."""
        self._decoder, self._recipe, self._context = decoder, recipe, context
        self._results = BlockResults(context.store)
        self._start_index = min(context.distributed.gather(self._results.count_finished()))
        if self._start_index < len(decoder.blocks):
            self._results.truncate(self._start_index, len(decoder.blocks))
        self.streams = CalibrationStreams([], [])
        for batch_index, tokens in enumerate(batches):
            hidden, block_arguments = decoder.capture_block_inputs(tokens)
            stream_lists = {"original": self.streams.original}
            if batch_index < solver_batch_count:
                stream_lists["quantized"] = self.streams.quantized
            for label, streams in stream_lists.items():
                name = f"{label}-{batch_index}"
                streams.append(
                    stream := ActivationStream(context.store, _STREAMS, name, tokens, block_arguments)
                )
                if self._start_index:
                    stream.restore_shared_states(self._start_index)
                else:
                    stream.save_hidden(0, to_compute_device(hidden, context.device))
        context.store.discard(f"{_STREAMS}/{self._start_index - 1}")
        self._probe_arguments = copy_shared_states(inputs.arguments for inputs in decoder.probe_inputs)

    def quantize_blocks(self, traces: list[BlockTrace]) -> dict[str, dict[str, Any]]:
        """Replace the model's layers, and return their specs as `QuantizationResult.layers` holds them."""
        decoder, mapped_weights, specs = self._decoder, self._context.mapped_weights, {}

        def install_layers(index: int, layers: dict[str, QuantizedLayer]) -> list[Any]:
            """Return the index tensors of the installed modules."""
            for name, (spec, _) in layers.items():
                specs[get_relative_name(decoder.model, f"{decoder.block_names[index]}.{name}")] = (
                    spec.to_dict()
                )
            return [
                install_layer(decoder.blocks[index], name, *layer).weight for name, layer in layers.items()
            ]

        # Blocks take equal time; layers do not.
        with tqdm(desc="Quantizing", unit="block", initial=self._start_index, total=len(traces)) as progress:
            report_layer = partial(progress.set_postfix_str, refresh=False)
            for index, trace in enumerate(traces):
                if index < self._start_index:
                    index_tensors = install_layers(index, self._results.load(index))
                else:
                    layers, expected_output = self.quantize_block(index, trace, report_layer)
                    index_tensors = install_layers(index, layers)
                    self.check_installed_block(index, expected_output)
                    self.commit(index, layers)
                    trim_heap()
                    progress.update()
                if mapped_weights:
                    mapped_weights.add(index_tensors, partial(self._results.map_indices, index))
        return specs

    def quantize_block(
        self, index: int, trace: BlockTrace, report_layer: Callable[[str], None]
    ) -> tuple[dict[str, QuantizedLayer], Tensor]:
        """Quantize a working copy of block `index`, and advance the streams past it.

        Return the layers, named within the block, and the quantized copy's output for the probe.
        """
        quantizer = BlockQuantizer(self._decoder, index, trace, self.streams, self._recipe, self._context)
        layers = {}
        for name, layer in quantizer.quantize_layers():
            layers[name] = layer
            report_layer(name)
        quantizer.advance_streams()
        hidden = to_compute_device(self._decoder.probe_inputs[index].hidden, self._context.device)
        return layers, quantizer.run_quantized(BlockInputs(hidden, self._probe_arguments[index]))

    def commit(self, index: int, layers: dict[str, QuantizedLayer]) -> None:
        """Store block `index`, so that a resumed run starts after it."""
        self._results.save(index, layers)
        self._context.distributed.gather(index)  # a barrier: all repeat the block unless all have saved it
        self._context.store.discard(f"{_STREAMS}/{index}")

    def check_installed_block(self, index: int, expected: Tensor) -> None:
        """Check that the model's block, with its packed layers, returns `expected` for the probe.

        It does not if the architecture uses a layer's weight other than by calling the layer.
        """
        decoder = self._decoder
        hidden, arguments = decoder.probe_inputs[index]
        try:
            actual = arguments.run_block(decoder.blocks[index], hidden).float()
        except (RuntimeError, TypeError, IndexError) as error:
            reason = f"block {index} fails with quantized layers ({get_first_line(error)})"
            raise make_unsupported_error(decoder.model, reason) from error
        self._context.mapped_weights.release(decoder.blocks[index])
        description = f"the quantized model's outputs at {decoder.block_names[index]}"
        check_finite(description, actual, model_dtype=hidden.dtype)
        expected = expected.to(actual)
        rounding_error = 4 * torch.finfo(hidden.dtype).eps * expected.norm(dim=-1)
        tolerance = 0.25 * (expected - hidden).norm(dim=-1) + rounding_error
        # Only most tokens must agree, since rounding can route a token to another expert.
        if ((actual - expected).norm(dim=-1) <= tolerance).float().mean() < 0.5:
            reason = f"block {index} computes something else with quantized layers"
            raise make_unsupported_error(decoder.model, reason)
