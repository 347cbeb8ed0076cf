"""Validate the source model of a run, and find its tokenizer."""

import os
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoint.location import ModelLocation
from ..checkpoint.tokenizer import load_tokenizer
from ..nn.dense import find_quantized_layers
from .key_mapping import is_optional_key, map_stored_keys

_DENSE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MTP_COUNTS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def make_already_quantized_error(stored: Any) -> ValueError:
    method = stored.get("quant_method") if isinstance(stored, dict) else None
    return ValueError(
        f"the source model is already quantized (quant_method {method!r}); quantize the original model, "
        "or load this one without a quantization_config"
    )


def check_not_quantized(model_config: dict[str, Any]) -> None:
    for part in (model_config, model_config.get("text_config") or {}):
        if stored := part.get("quantization_config"):
            raise make_already_quantized_error(stored)


def find_dropped_tensors(model: PreTrainedModel, stored: dict[str, Tensor]) -> dict[str, int]:
    """Return the size in bytes of each tensor in `stored` that `model` does not load.

    Raises a `ValueError` for a weight that is stored in a quantized dtype: transformers would cast it without
    its scale.
    """
    expected, dropped = model.state_dict(keep_vars=True), {}
    for stored_key, key, _ in map_stored_keys(model, stored, expected):
        tensor = stored[stored_key]
        if key not in expected:
            dropped[stored_key] = tensor.nbytes
        elif expected[key].is_floating_point() and tensor.ndim > 1 and tensor.dtype not in _DENSE_DTYPES:
            raise ValueError(
                f"the source model is already quantized ({stored_key} is {tensor.dtype}); "
                "quantize the original model, or dequantize this one first"
            )
    return dropped


def clear_mtp_layers(model: PreTrainedModel) -> None:
    """Set the config's counts of multi-token-prediction layers to 0, if `model` has no such layers."""
    if any("mtp" in name for name, _ in model.named_modules()):
        return
    for config in (model.config, model.config.get_text_config(decoder=True)):
        vars(config).update({name: 0 for name in _MTP_COUNTS if vars(config).get(name)})


def check_loaded(model: PreTrainedModel, expected: dict[str, Tensor]) -> None:
    """Refuse a tensor that the source lacks, which transformers fills with random numbers.

    Under a quantizer transformers also accepts shapes that differ from those in `expected`.
    """
    is_source_class = type(model).__name__ in (model.config.architectures or ())
    for name, parameter in model.named_parameters():
        is_loaded = getattr(parameter, "_is_hf_initialized", False)
        if not is_loaded and not is_optional_key(model, name, allow_new_head=not is_source_class):
            raise ValueError(f"the source checkpoint has no usable tensor {name}")
        if parameter.shape != expected.get(name, parameter).shape:
            raise ValueError(
                f"the source's tensor {name} has shape {list(parameter.shape)}, "
                f"not the {list(expected[name].shape)} that its config gives"
            )


def check_dense(model: Any) -> None:
    """Reject a loaded `model` that is quantized, offloaded, on several devices or has an adapter."""
    if not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None):
        raise ValueError(f"expected a transformers model with any adapter merged, got {type(model).__name__}")
    check_not_quantized(model.config.to_dict())
    if find_quantized_layers(model):
        raise ValueError("an interrupted run left this model partly quantized; load it again")
    is_split = len(set(map(str, getattr(model, "hf_device_map", {}).values()))) > 1
    if is_split or any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(
            "cannot quantize a loaded model that is split, offloaded or on the meta device; "
            "pass a CosVQConfig to from_pretrained, with the same device_map"
        )


class _LenientGenerationConfig(GenerationConfig):
    def validate(self, strict: bool = False, *arguments: Any, **options: Any) -> None:
        super().validate(False, *arguments, **options)


def relax_generation_config(model: Any) -> None:
    """Disable strict validation for a generation config that fails it (a temperature without sampling).

    transformers 5.17 would not save such a model, nor would 5.27 after any edit to the generation config.
    """
    if type(getattr(model, "generation_config", None)) is GenerationConfig:
        try:
            model.generation_config.validate(strict=True)
        except ValueError:
            model.generation_config.__class__ = _LenientGenerationConfig


def find_tokenizer(override: Any, location: ModelLocation | None) -> PreTrainedTokenizerBase:
    """Return the tokenizer `override`, or else the one beside the weights or in the root of `location`."""
    if isinstance(override, PreTrainedTokenizerBase):
        return override
    if isinstance(override, str | os.PathLike):
        return load_tokenizer(override, token=location and location.token)
    if override is not None:
        raise ValueError(
            f"tokenizer must be a tokenizer, a name or a directory, got {type(override).__name__}"
        )
    if location is None:
        raise ValueError("CosVQConfig(tokenizer=...) is required for a model without a source path")
    *candidates, root = location.list_search_locations()
    for candidate in candidates:
        with suppress(ValueError):
            return load_tokenizer(candidate.name, **candidate.loading_options)
    return load_tokenizer(root.name, **root.loading_options)
