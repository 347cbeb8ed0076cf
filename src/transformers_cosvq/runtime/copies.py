"""Run modules on another device, or in another dtype, without changing their tensors."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from .numerics import get_compute_dtype


@contextmanager
def use_tensor_copies(
    modules: Iterable[nn.Module], device: torch.device | None = None, dtype: torch.dtype | None = None
) -> Iterator[None]:
    """Replace the direct parameters and buffers of `modules` by frozen copies, and restore them on exit.

    `dtype` applies only to floating-point tensors. `None` keeps a tensor's device or dtype.
    """
    registries: list[dict[str, Any]] = [
        registry for module in modules for registry in (module._parameters, module._buffers)
    ]
    originals = [
        (registry, name, tensor)
        for registry in registries
        for name, tensor in registry.items()
        if tensor is not None
    ]
    copies: dict[int, Tensor] = {}  # tied weights are copied once
    try:
        for registry, name, tensor in originals:
            if id(tensor) not in copies:
                copies[id(tensor)] = _convert_tensor(tensor, device, dtype)
            registry[name] = copies[id(tensor)]
        yield
    finally:
        for registry, name, tensor in originals:
            registry[name] = tensor


def _convert_tensor(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype if tensor.is_floating_point() else None
    # Autograd cannot save an inference tensor for the backward pass.
    copy = tensor.detach().to(device, dtype, copy=tensor.is_inference())
    return nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy


def use_compute_copies(modules: Iterable[nn.Module], device: torch.device) -> AbstractContextManager[None]:
    """`use_tensor_copies` on `device`, in its compute dtype."""
    return use_tensor_copies(modules, device, get_compute_dtype(device))


def remove_hooks(module: nn.Module) -> None:
    """Remove accelerate's hooks from `module` and its submodules."""
    for submodule in remove_hook_from_module(module, recurse=True).modules():
        # accelerate leaves the bound method as an attribute: a reference cycle, which delays deallocation.
        if vars(submodule).get("forward") == type(submodule).forward.__get__(submodule):
            del submodule.forward


@contextmanager
def substitute_parameters(tensors: Mapping[tuple[nn.Module, str], Any]) -> Iterator[None]:
    """Replace parameters, keyed by module and name, and restore them on exit."""
    originals = {(module, name): module._parameters[name] for module, name in tensors}
    try:
        for (module, name), tensor in tensors.items():
            module._parameters[name] = tensor
        yield
    finally:
        for (module, name), tensor in originals.items():
            module._parameters[name] = tensor
