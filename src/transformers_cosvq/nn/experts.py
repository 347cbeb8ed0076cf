"""Fused experts: one module with a 3-D weight per projection, behind transformers' experts interface.

The module keeps its biases, gating and norms. A `CosVQStack` replaces each weight, and a private copy of the
config selects `_quantized_forward`.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..name import QUANT_METHOD
from .stack import CosVQStack

# transformers' conversions would split or transpose tensors whose names only start with a projection's.
_STACK_PREFIX = "stacked_"


def is_fused(module: Any) -> bool:
    """Return whether `module` implements the experts interface and has dense 3-D weights."""
    return hasattr(module, "has_gate") and all(
        getattr(module._parameters.get(name), "ndim", None) == 3 for name in _get_projection_names(module)
    )


def _get_projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def get_stack_names(experts: Any) -> list[str]:
    """Return the submodule names of the quantized projections, in execution order."""
    return [_STACK_PREFIX + name for name in _get_projection_names(experts)]


def get_dense_stack(experts: Any, name: str) -> Tensor:
    """Return the dense weight for the stack `name` as [experts, rows, columns], transposing if needed."""
    weight = getattr(experts, name.removeprefix(_STACK_PREFIX))
    return weight.mT if experts.is_transposed else weight


def get_stack_bias(experts: Any, name: str) -> Tensor | None:
    return getattr(experts, f"{name.removeprefix(_STACK_PREFIX)}_bias") if experts.has_bias else None


def apply_activation(experts: Any, x: Tensor) -> Tensor:
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def combine_expert_outputs(
    experts: Any,
    compute: Callable[[Tensor, Tensor], Tensor],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Route tokens through the experts and return the weighted sum of the outputs.

    `compute(x, expert_indices)` gets one row per token and selected expert, sorted by expert.
    """
    expert_indices, order = top_k_index.flatten().sort(stable=True)
    outputs = compute(hidden_states[order // top_k_index.shape[1]], expert_indices)
    if getattr(experts, "has_post_expert_norm", False):  # transformers 5.17 has no such flag
        outputs = experts._apply_post_expert_norm(outputs, expert_indices)
    outputs = outputs[order.argsort()].unflatten(0, top_k_index.shape)
    return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _quantized_forward(experts: Any, *routing: Tensor) -> Tensor:
    up, down = get_stack_names(experts)

    def apply_projection(name: str, x: Tensor, expert_indices: Tensor) -> Tensor:
        y, bias = getattr(experts, name)(x, expert_indices), get_stack_bias(experts, name)
        return y if bias is None else y + bias[expert_indices]

    def compute(x: Tensor, expert_indices: Tensor) -> Tensor:
        return apply_projection(
            down, apply_activation(experts, apply_projection(up, x, expert_indices)), expert_indices
        )

    return combine_expert_outputs(experts, compute, *routing)


ALL_EXPERTS_FUNCTIONS.register(QUANT_METHOD, _quantized_forward)


def install_stack(experts: Any, name: str, stack: CosVQStack) -> None:
    """Replace a dense expert weight by `stack`, and leave an empty buffer under the weight's name.

    Without this package, transformers then raises on the shape mismatch. It is not a parameter, because
    PEFT would attach an adapter that is never read.
    """
    projection = name.removeprefix(_STACK_PREFIX)
    weight = experts._parameters.pop(projection)
    experts.register_buffer(projection, weight.detach().new_empty((len(weight), 0, 0)))
    experts.add_module(name, stack.train(experts.training))
    if not hasattr(experts, "shared_config"):
        experts.shared_config, experts.config = experts.config, copy.copy(experts.config)
        # The public setter would also modify the sub-configs, which the copy shares.
        experts.config._experts_implementation_internal = QUANT_METHOD


def dequantize_stack(experts: Any, name: str, dtype: torch.dtype) -> None:
    weight = experts._modules.pop(name).dequantize(dtype)
    weight = weight.mT.contiguous() if experts.is_transposed else weight
    setattr(experts, name.removeprefix(_STACK_PREFIX), nn.Parameter(weight))
    experts.config = vars(experts).pop("shared_config", experts.config)
