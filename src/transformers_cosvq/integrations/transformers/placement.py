"""Handling of `device_map` and disk offloading during quantization.

The source loads only to the CPU and the disk, which leaves GPU memory to the solver. The quantized model is
then dispatched according to `device_map`.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import accelerate_dispatch, infer_auto_device_map

from ...runtime.copies import remove_hooks
from ...runtime.machine import get_free_memory
from ...runtime.mapped_weights import MappedWeights

_SOURCE_MEMORY_FRACTION = 0.7  # of free host memory; the rest is reserved for quantization


class Placement:
    def __init__(self) -> None:
        self._device_map: dict[str, Any] | None = None
        self._max_memory: dict[Any, Any] | None = None

    def get_loading_device_map(self, device_map: Any) -> Any:
        """Return the device map for loading the source. A map with a single device is unchanged."""
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "meta" in devices:
            raise ValueError("cannot quantize a model on the meta device, where it has no weights")
        if len(devices) < 2:
            return device_map
        self._device_map = device_map
        return {name: "disk" if device == "disk" else "cpu" for name, device in device_map.items()}

    def get_loading_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        """Return the `max_memory` for loading the source with an inferred device map, such as `"auto"`."""
        self._max_memory = max_memory
        capacity = int(_SOURCE_MEMORY_FRACTION * get_free_memory(torch.device("cpu")))
        return {"cpu": min(max_memory.get("cpu", capacity), capacity)}

    def apply(self, model: PreTrainedModel) -> None:
        """Dispatch the quantized `model`. Weights assigned to disk stay memory-mapped, which is faster."""
        device_map = self._device_map
        if self._max_memory is not None:
            device_map = infer_auto_device_map(
                model, dict(self._max_memory), set(model._no_split_modules or ())
            )
        device_map = {
            name: "cpu" if device == "disk" else device for name, device in (device_map or {}).items()
        }
        if set(map(str, device_map.values())) - {"cpu"}:
            accelerate_dispatch(model, None, device_map, None, None, False)


def get_offload_index(model: nn.Module) -> dict[str, Any]:
    """Return accelerate's index of disk-offloaded weights: a file and a key for each parameter name."""
    maps = (getattr(getattr(module, "_hf_hook", None), "weights_map", None) for module in model.modules())
    loader = next(
        (getattr(weights_map, "dataset", None) for weights_map in maps if weights_map is not None), None
    )
    return getattr(loader, "index", {})


def map_offloaded(model: Any) -> MappedWeights:
    """Replace the disk-offloaded weights of `model` by memory maps, and remove accelerate's hooks."""
    mapped_weights = MappedWeights()
    if not hasattr(model, "hf_device_map"):
        return mapped_weights
    index = get_offload_index(model)
    offloaded = {
        name: parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.is_meta
    }
    files: dict[Path, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, placeholder in offloaded.items():
        if name in index:
            file, key = Path(index[name]["safetensors_file"]).absolute(), index[name]["weight_name"]
            files[file].setdefault(key, nn.Parameter(torch.empty(0), placeholder.requires_grad))
            _set_parameter(model, name, files[file][key])
    for file, parameters in files.items():
        mapped_weights.add(
            list(parameters.values()), partial(_map_file, file, _get_file_signature(file), list(parameters))
        )

    for name, placeholder in offloaded.items():
        parameter = model.get_parameter(name)
        if name in index and placeholder.ndim < 2:  # small, and distillation changes it
            parameter = nn.Parameter(parameter.to(placeholder.dtype, copy=True), placeholder.requires_grad)
            _set_parameter(model, name, parameter)
        elif parameter.dtype != placeholder.dtype:
            mapped_weights.unconverted[parameter] = placeholder.dtype
        parameter._is_hf_initialized = True
    _tie_weights(model, mapped_weights)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"the source checkpoint has no usable tensor {name}")
    remove_hooks(model)
    del model.hf_device_map
    return mapped_weights


def _tie_weights(model: PreTrainedModel, mapped_weights: MappedWeights) -> None:
    """Tie weights as transformers does after loading: two that differ in the checkpoint stay untied."""
    for names in list(model.all_tied_weights_keys.items()):
        loaded = [
            parameter for parameter in map(model.get_parameter, reversed(names)) if not parameter.is_meta
        ]
        if len(loaded) == 2 and loaded[0] is not loaded[1] and not torch.equal(*loaded):
            del model.all_tied_weights_keys[names[0]]
        elif loaded:
            for name in names:
                _set_parameter(model, name, loaded[0])
    mapped_weights.release(model)


def _set_parameter(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    module_name, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module_name), attribute, parameter)


def _get_file_signature(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _map_file(file: Path, signature: tuple[int, int], keys: list[str]) -> list[Tensor]:
    if _get_file_signature(file) != signature:
        raise ValueError(f"{file} changed while it was being quantized")
    with safe_open(file, "pt") as tensors:
        return list(map(tensors.get_tensor, keys))
