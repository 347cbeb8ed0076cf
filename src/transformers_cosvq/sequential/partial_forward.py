"""Run one block up to a given layer, caching the outputs of the submodules that have finished."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..modeling.block_arguments import BlockArguments
from ..modeling.blocks import BlockInputs
from ..modeling.forward_overrides import StopForward, replace_forwards
from ..modeling.tracing import BlockTrace


class LayerInputs(NamedTuple):
    arguments: tuple[Tensor, ...]
    residual: Tensor  # the residual stream when the layer is called

    @property
    def input(self) -> Tensor:
        return self.arguments[0]


class _CacheEntry(NamedTuple):
    output: Any
    residual: Tensor
    versions: list[int]  # of the output's tensors, to detect in-place changes
    size_bytes: int


class PartialForward:
    """Forward passes through one block, for one model: the original or the quantized one.

    Every input group needs a new pass over all batches, since the previous group has just been quantized.
    The outputs of the submodules before it are final. Caching up to `cache_bytes` of them, by batch index,
    makes all passes together cost little more than one.
    """

    def __init__(self, block: nn.Module, trace: BlockTrace, cache_bytes: int = 0) -> None:
        self.weight_overrides: dict[Any, Tensor] = {}  # by layer
        self._block, self._residual_writers, self._free_bytes = block, trace.residual_writers, cache_bytes
        # The traced layers and their ancestors run exactly once in a pass.
        traced_names = [
            *trace.residual_writers,
            *(name for group in trace.input_groups for name in group.layer_names),
            *(moe.name for moe in trace.moe_layers if moe.is_fused),
        ]
        self._modules = {
            name: module
            for name, module in block.named_modules()
            if any(f"{traced_name}.".startswith(f"{name}.") for traced_name in traced_names)
        }
        self._cache: dict[int, dict[str, _CacheEntry]] = defaultdict(dict)

    def run_until(self, layer_name: str, batch_index: int, inputs: BlockInputs) -> LayerInputs:
        with suppress(StopForward):
            self._run_block(layer_name, batch_index, inputs)
        return self._layer_inputs

    def compute_layer_input(self, layer_name: str, x: Tensor) -> Tensor:
        """Like `run_until`, for a block whose only argument is `x`. `cache_bytes` must be 0."""
        return self.run_until(layer_name, 0, BlockInputs(x, BlockArguments((), {}))).input

    def run_to_end(self, batch_index: int, inputs: BlockInputs) -> Tensor:
        output = self._run_block(None, batch_index, inputs)
        self._evict_outputs(batch_index, "")
        return output

    def compute_residual_after(self, layer_name: str, batch_index: int, inputs: LayerInputs) -> Tensor:
        """Run the layer at which `run_until` stopped, and return the residual stream after it."""
        self._residual = inputs.residual
        self._run_module(layer_name, self._modules[layer_name].forward, None, batch_index, inputs.input)
        return self._residual

    def _run_block(self, stop_name: str | None, batch_index: int, inputs: BlockInputs) -> Tensor:
        # In float32, the difference of two large residual streams still resolves one layer's output.
        self._residual = inputs.hidden.float()
        forwards: dict[nn.Module, Any] = {
            layer: partial(nn.functional.linear, weight=weight, bias=layer.bias)
            for layer, weight in self.weight_overrides.items()
        }
        for name, module in self._modules.items():
            forward = forwards.get(module, module.forward)
            forwards[module] = partial(self._run_module, name, forward, stop_name, batch_index)
        with replace_forwards(forwards):
            return inputs.arguments.run_block(self._block, inputs.hidden)

    def _run_module(
        self,
        name: str,
        forward: Callable[..., Any],
        stop_name: str | None,
        batch_index: int,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if name == stop_name:
            self._layer_inputs = LayerInputs(args, self._residual)
            raise StopForward
        entry = self._cache[batch_index].get(name)
        if entry is not None and entry.versions == _get_versions(entry.output):
            self._residual = entry.residual
            return entry.output

        output = forward(*args, **kwargs)
        if name in self._residual_writers:
            factor = self._residual_writers[name]
            self._residual = self._residual.add(output.view_as(self._residual), alpha=factor)
        self._cache_output(batch_index, name, output)
        return output

    def _cache_output(self, batch_index: int, name: str, output: Any) -> None:
        self._evict_outputs(batch_index, f"{name}.")
        size_bytes = sum(tensor.nbytes for tensor in _get_tensors(output)) + self._residual.nbytes
        if size_bytes <= self._free_bytes:
            self._free_bytes -= size_bytes
            entry = _CacheEntry(output, self._residual, _get_versions(output), size_bytes)
            self._cache[batch_index][name] = entry

    def _evict_outputs(self, batch_index: int, prefix: str) -> None:
        entries = self._cache[batch_index]
        for name in [name for name in entries if f"{name}.".startswith(prefix)]:
            self._free_bytes += entries.pop(name).size_bytes


def _get_tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _get_versions(output: Any) -> list[int]:
    return [tensor._version for tensor in _get_tensors(output)]
