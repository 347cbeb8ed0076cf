"""Trace one block: its input groups in execution order, and the layers that write to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..nn.dense import get_dense_weight, is_dense_layer
from ..nn.experts import get_stack_names, is_fused
from ..runtime.numerics import to_compute_device
from .block_arguments import BlockArguments, copy_shared_states
from .blocks import Decoder
from .forward_overrides import replace_forwards
from .input_group import InputGroup
from .moe import MoELayer, is_expert_list, run_unfused_experts, unfuse_experts

_RELATIVE_TOLERANCE = 0.03  # allows for BF16 rounding
_MIN_RESIDUAL_FACTOR = 0.05


@dataclass
class BlockTrace:
    """The structure of a block. All names are relative to it.

    Attributes:
        steps: What to quantize, in execution order.
        residual_writers: The block's output is its input plus these multiples of these layers' outputs.
        skipped: The reason for every selected layer that must stay dense.
    """

    steps: list[InputGroup | MoELayer]
    residual_writers: dict[str, float]
    skipped: dict[str, str]

    @property
    def input_groups(self) -> list[InputGroup]:
        """The groups outside the experts."""
        return [step for step in self.steps if isinstance(step, InputGroup)]

    @property
    def moe_layers(self) -> list[MoELayer]:
        return [step for step in self.steps if isinstance(step, MoELayer)]

    @property
    def stored_groups(self) -> list[InputGroup]:
        """The groups of all modules that quantization installs, including the experts'."""
        return [*self.input_groups, *(group for moe in self.moe_layers for group in moe.stored_groups)]


class _LayerCall(NamedTuple):
    input: Tensor
    is_replaceable: bool
    output: Tensor  # valid only if `is_replaceable`


class _WeightAccessTracker(TorchFunctionMode):
    """Finds layers whose weight is used outside their `forward`. Quantization changes even its dtype."""

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        super().__init__()
        self._layer_names = {
            id(parameter): name
            for name, layer in layers.items()
            for parameter in layer.parameters(recurse=False)
            if parameter.ndim > 1
        }
        self.current_layer: str | None = None
        self.accessed_layers: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__self__", None) is not Tensor.device:
            names = (self._layer_names.get(id(leaf)) for leaf in tree_leaves((args, kwargs)))
            self.accessed_layers.update(name for name in names if name and name != self.current_layer)
        return function(*args, **kwargs or {})


def trace_decoder(decoder: Decoder, selected: list[str], device: torch.device) -> list[BlockTrace]:
    """Trace every block on the probe. The layer names in `selected` are relative to the model."""
    traces = []
    block_arguments = copy_shared_states(inputs.arguments for inputs in decoder.probe_inputs)
    for index, block_name in enumerate(decoder.block_names):
        block = decoder.copy_block(index, device)
        hidden = to_compute_device(decoder.probe_inputs[index].hidden, device)
        names = _select_by_prefix(selected, block_name)
        traces.append(trace_block(block, names, hidden, block_arguments[index], decoder.probe_length))
        del block  # before the next one is copied
    return traces


def trace_block(
    block: nn.Module, selected: list[str], hidden: Tensor, arguments: BlockArguments, token_count: int
) -> BlockTrace:
    """Run `block` on `hidden`, which holds `token_count` tokens. `selected` names the layers to quantize."""
    expert_lists = {name: module for name, module in block.named_modules() if is_expert_list(name, module)}
    expert_prefixes = tuple(f"{name}." for name in expert_lists)
    layers = {
        name: module
        for name, module in block.named_modules()
        if (is_dense_layer(module) or is_fused(module)) and not name.startswith(expert_prefixes)
    }
    calls: dict[str, list[_LayerCall]] = {}  # in execution order
    tracker = _WeightAccessTracker(layers)

    def record_call(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer_layer, tracker.current_layer = tracker.current_layer, name
        output = forward(*args, **kwargs)
        x = args[0] if args else hidden
        is_replaceable = not kwargs and _is_replaceable(layers.get(name), args, output)
        call = _LayerCall(x, is_replaceable, output.clone() if is_replaceable else x)
        calls.setdefault(name, []).append(call)
        tracker.current_layer = outer_layer
        return output

    experts = [(name, expert) for name, module in expert_lists.items() for expert in module.children()]
    forwards = {
        module: partial(record_call, name, module.forward) for name, module in [*layers.items(), *experts]
    }
    with replace_forwards(forwards), tracker:
        output = arguments.run_block(block, hidden)

    def get_skip_reason(name: str) -> str | None:
        if name not in calls:
            return "never runs on text"
        if name in tracker.accessed_layers:
            return "the architecture reads its weight directly"
        (x, is_replaceable, _), *later_calls = calls[name]
        if later_calls or not x.numel() or x.shape[:-1].numel() % token_count:
            return "does not run once for each token"
        return None if is_replaceable else "computes more than a linear map"

    reasons = {name: get_skip_reason(name) for name in layers}
    reasons |= {
        name: "not a layer that all experts run alike"
        for name in selected
        if name.startswith(expert_prefixes)
    }
    steps: dict[int | str, InputGroup | MoELayer] = {}
    readers: dict[int, list[str]] = {}  # by the `id` of their input
    for name, layer_calls in calls.items():
        if name in expert_lists:
            if moe := _trace_expert_list(name, expert_lists[name], selected, layer_calls):
                steps[name] = moe
                reasons |= {layer: None for group in moe.stored_groups for layer in group.layer_names}
        elif name in selected and reasons[name] is None:
            if is_fused(layers[name]):
                groups = [InputGroup((stack_name,)) for stack_name in get_stack_names(layers[name])]
                steps[name] = MoELayer(name, None, groups)
            else:
                key = id(layer_calls[0].input)
                readers.setdefault(key, []).append(name)
                steps[key] = InputGroup(tuple(readers[key]))
    residual_shapes = (hidden.shape, hidden.flatten(0, -2).shape)
    writer_candidates = {
        name: call.output
        for name, (call, *_) in calls.items()
        if name in layers and not reasons[name] and call.output.shape in residual_shapes
    }
    skipped = {name: reason for name in selected if (reason := reasons[name])}
    return BlockTrace(
        list(steps.values()), _find_residual_writers(hidden, output, writer_candidates), skipped
    )


def _select_by_prefix(names: list[str], prefix: str) -> list[str]:
    """Return the `names` within the module `prefix`, relative to it."""
    return [name.removeprefix(f"{prefix}.") for name in names if name.startswith(f"{prefix}.")]


def _trace_expert_list(
    name: str, experts: nn.Module, selected: list[str], calls: list[_LayerCall]
) -> MoELayer | None:
    """Trace experts that are separate modules. The probe reaches only some, so the first represents all."""
    shapes = {
        expert_name: {
            layer_name: get_dense_weight(expert.get_submodule(layer_name)).shape
            for layer_name in _select_by_prefix(selected, f"{name}.{expert_name}")
        }
        for expert_name, expert in experts.named_children()
    }
    expert_names = [expert_name for expert_name, layer_shapes in shapes.items() if layer_shapes]
    x = max((call.input for call in calls), key=Tensor.numel).flatten(0, -2)
    if not expert_names or not len(x) or not all(call.is_replaceable for call in calls):
        return None
    common_layers = [
        layer_name
        for layer_name, shape in shapes[expert_names[0]].items()
        if all(shapes[expert_name].get(layer_name) == shape for expert_name in expert_names)
    ]
    first_expert = experts.get_submodule(expert_names[0])
    groups = trace_block(first_expert, common_layers, x, BlockArguments((), {}), len(x)).input_groups
    return MoELayer(name, expert_names, groups) if groups else None


def _is_replaceable(layer: Any, args: tuple[Any, ...], output: Any) -> bool:
    """Return whether the quantized module can replace a call. `layer` is `None` for a listed expert."""
    if not isinstance(output, Tensor) or len(args) != (3 if is_fused(layer) else 1):
        return False
    if layer is None:
        return True
    if is_fused(layer):
        expected = run_unfused_experts(layer, unfuse_experts(layer), *args).double()
    else:
        expected = nn.functional.linear(args[0], get_dense_weight(layer), layer.bias).double()
    if output.shape != expected.shape:
        return False
    # Negated so that a NaN passes: the Hessian's check reports it, with the layer's name.
    return not (output - expected).norm() > _RELATIVE_TOLERANCE * expected.norm()


def _find_residual_writers(hidden: Tensor, output: Tensor, candidates: dict[str, Tensor]) -> dict[str, float]:
    """Fit `output - hidden` to the `candidates`' outputs by least squares. A post-norm block has no fit."""
    if not candidates or output.shape != hidden.shape:
        return {}
    # Normalize every token, or a few with massive activations would dominate the fit.
    norms = output.double().norm(dim=-1, keepdim=True).clamp(min=1e-30)
    update = ((output.double() - hidden) / norms).flatten().cpu()
    terms = torch.stack([(term.view_as(hidden) / norms).flatten() for term in candidates.values()], 1).cpu()
    if not (terms.isfinite().all() and update.isfinite().all()):
        return {}
    factors = torch.linalg.lstsq(terms, update[:, None], driver="gelsd").solution[:, 0]
    rounding_error = torch.finfo(output.dtype).eps * norms.numel() ** 0.5  # of the whole residual stream
    if (terms @ factors - update).norm() > _RELATIVE_TOLERANCE * update.norm() + rounding_error:
        return {}
    return {
        name: float(factor)
        for name, factor in zip(candidates, factors, strict=True)
        if factor > _MIN_RESIDUAL_FACTOR
    }
