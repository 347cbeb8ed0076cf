"""Temporary placement of a model on a device, or in FP32 on the CPU, without modifying its tensors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import cpu_offload
from torch import nn

from ...runtime.copies import remove_hooks, use_tensor_copies
from ...runtime.machine import get_free_memory

# On the CPU, a model with more parameters than this is upcast to FP32 one block at a time.
_MAX_FULL_COPY_PARAMETERS = 600_000_000
_MAX_DEVICE_MEMORY_FRACTION = 0.7


@contextmanager
def prepare_for_inference(model: Any, device: torch.device) -> Iterator[torch.device]:
    """Yield the input device: `device`, unless the user has already moved or dispatched `model`."""
    with torch.no_grad(), _use_eval_mode(model), ExitStack() as stack:
        if any(weight.device.type != "cpu" for weight in model.parameters()) or hasattr(model, "_hf_hook"):
            model_device = model.get_input_embeddings().weight.device
            device = torch.device("cpu") if model_device.type == "meta" else model_device
        elif device.type == "cpu":
            _upcast_model(model, stack)
        elif model.get_memory_footprint() < _MAX_DEVICE_MEMORY_FRACTION * get_free_memory(device):
            stack.enter_context(use_tensor_copies(model.modules(), device))
        else:
            stack.enter_context(offload_blocks(model, device))
        yield device


@contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[None]:
    training_modules = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


@contextmanager
def offload_blocks(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move each block to `device` for its forward pass only, and the other modules for the whole context."""
    blocks = _list_blocks(model)
    with ExitStack() as stack:
        stack.enter_context(use_tensor_copies(_list_non_block_modules(model, blocks), device))
        for block in blocks:
            # accelerate replaces the tensors that it offloads, so it gets aliases that share their storage.
            stack.enter_context(use_tensor_copies(block.modules(), torch.device("cpu")))
            cpu_offload(block, device, offload_buffers=True, preload_module_classes=[type(block).__name__])
            stack.callback(remove_hooks, block)
        yield


def _upcast_model(model: Any, stack: ExitStack) -> None:
    """Run `model` in FP32, which most CPUs multiply several times faster than 16-bit types."""
    if model.num_parameters() <= _MAX_FULL_COPY_PARAMETERS:
        stack.enter_context(use_tensor_copies(model.modules(), dtype=torch.float32))
        return
    blocks = _list_blocks(model)
    for block in blocks:
        _upcast_during_forward(block, list(block.modules()), stack)
    for module in _list_non_block_modules(model, blocks):
        if isinstance(module, nn.Embedding):
            stack.enter_context(module.register_forward_hook(lambda _module, _inputs, rows: rows.float()))
        elif isinstance(module, nn.Linear):
            _upcast_during_forward(module, [module], stack)
            # Some models round the head's input to the stored dtype of its weight.
            stack.enter_context(module.register_forward_pre_hook(lambda _module, inputs: inputs[0].float()))
        else:
            stack.enter_context(use_tensor_copies([module], dtype=torch.float32))


def _upcast_during_forward(module: nn.Module, submodules: list[nn.Module], stack: ExitStack) -> None:
    forward_stack = stack.enter_context(ExitStack())
    stack.enter_context(
        module.register_forward_pre_hook(
            lambda *_: forward_stack.enter_context(use_tensor_copies(submodules, dtype=torch.float32))
        )
    )
    stack.enter_context(module.register_forward_hook(lambda *_: forward_stack.close()))


def _list_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the entries of the outermost `ModuleList`s."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in _list_blocks(child)]


def _list_non_block_modules(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    block_modules = {submodule for block in blocks for submodule in block.modules()}
    return [module for module in model.modules() if module not in block_modules]
