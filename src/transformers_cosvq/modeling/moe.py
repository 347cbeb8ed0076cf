"""A block's mixture of experts, fused or not, as a list of modules that each map a batch of tokens."""

import copy
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..nn.dense import build_dense_layer
from ..nn.experts import (
    apply_activation,
    combine_expert_outputs,
    get_dense_stack,
    get_stack_bias,
    get_stack_names,
)
from ..nn.stack import apply_per_expert
from .input_group import InputGroup

_ROUTER_NAME = re.compile(r"gate|gating|.*expert_gate|.*rout.*")


@dataclass
class MoELayer:
    """The experts of a block. Their layers of one name get one bit width, planned as `{name}.{layer}`."""

    name: str  # within the block
    expert_names: list[str] | None  # within `name`; `None` if the experts are fused into 3-D weights
    expert_groups: list[InputGroup]  # within one expert

    @property
    def is_fused(self) -> bool:
        return self.expert_names is None

    @property
    def planned_groups(self) -> list[InputGroup]:
        """`expert_groups` under the names that bit allocation uses."""
        return [group.add_prefix(self.name) for group in self.expert_groups]

    @property
    def stored_groups(self) -> list[InputGroup]:
        """The groups of quantized modules within the block: stacks if fused, else every expert's layers."""
        if self.expert_names is None:
            return self.planned_groups
        prefixes = [f"{self.name}.{expert_name}" for expert_name in self.expert_names]
        return [group.add_prefix(prefix) for prefix in prefixes for group in self.expert_groups]

    def get_planned_layers(self, experts: list[nn.Module]) -> dict[str, list[nn.Module]]:
        """Return every expert's layer for each name in `planned_groups`."""
        return {
            f"{self.name}.{layer_name}": [expert.get_submodule(layer_name) for expert in experts]
            for group in self.expert_groups
            for layer_name in group.layer_names
        }

    def get_experts(self, block: nn.Module) -> list[nn.Module]:
        module = block.get_submodule(self.name)
        if self.expert_names is None:
            return unfuse_experts(module)
        return list(map(module.get_submodule, self.expert_names))

    def install_experts(self, block: nn.Module) -> list[nn.Module]:
        """Like `get_experts`, but `block`, which must be a working copy, then calls the returned modules."""
        if not self.is_fused:
            return self.get_experts(block)
        module = block.get_submodule(self.name)
        shallow_copy = copy.copy(module)  # avoids a reference cycle, which would keep the weights alive
        experts = unfuse_experts(shallow_copy)
        module.forward = partial(run_unfused_experts, shallow_copy, experts)
        return experts


class _UnfusedExpert(nn.Module):
    """One expert of a fused module. Its layers are views of that module's weights, named as its stacks."""

    def __init__(self, fused: nn.Module, index: int) -> None:
        super().__init__()
        self._apply_activation = partial(apply_activation, fused)
        for name in get_stack_names(fused):
            weights, biases = get_dense_stack(fused, name), get_stack_bias(fused, name)
            layer = build_dense_layer(weights[index], None if biases is None else biases[index])
            self.add_module(name, layer.requires_grad_(False))

    def forward(self, x: Tensor) -> Tensor:
        up_projection, down_projection = self.children()
        return down_projection(self._apply_activation(up_projection(x)))


def unfuse_experts(fused: nn.Module) -> list[nn.Module]:
    expert_count = len(get_dense_stack(fused, get_stack_names(fused)[0]))
    return [_UnfusedExpert(fused, index) for index in range(expert_count)]


def run_unfused_experts(fused: nn.Module, experts: list[nn.Module], *arguments: Tensor) -> Tensor:
    """Compute `fused(*arguments)` by calling `experts`."""
    run_experts = partial(apply_per_expert, lambda index, x: experts[index](x))
    return combine_expert_outputs(fused, run_experts, *arguments)


def is_expert_list(name: str, module: nn.Module) -> bool:
    return name.rpartition(".")[2] == "experts" and isinstance(module, nn.ModuleList | nn.ModuleDict)


def find_routers(model: Any) -> set[nn.Module]:
    """Return every router and all of its submodules."""
    return {
        module
        for parent in model.modules()
        if "experts" in parent._modules
        for name, child in parent.named_children()
        if _ROUTER_NAME.fullmatch(name)
        for module in child.modules()
    }
