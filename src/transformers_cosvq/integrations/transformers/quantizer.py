"""The `HfQuantizer`: quantizes a model while it loads, and loads quantized checkpoints.

Importing this file registers it with transformers. The pipeline is imported only to quantize.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import local_torch_dtype
from transformers.quantizers import HfQuantizer, auto

from ...checkpoint import limits
from ...checkpoint.assets import Assets
from ...checkpoint.checksums import build_metadata
from ...checkpoint.files import DTYPES
from ...checkpoint.location import ModelLocation, locate_model
from ...checkpoint.output_directory import check_save
from ...checkpoint.summary import build_summary, format_summary
from ...config import CosVQConfig, SavedConfig, build_saved_config
from ...format.layer_spec import StackSpec, parse_layer_specs
from ...modeling import source
from ...modeling.key_mapping import filter_transforms
from ...name import QUANT_METHOD
from ...nn import CosVQStack
from ...nn.dense import find_quantized_layers, to_dense
from ...nn.experts import dequantize_stack
from ...runtime.mapped_weights import MappedWeights
from . import loading, tables
from .call_arguments import read_call_arguments
from .inventory import SourceInventory, collect_inventory
from .patches import attach_patches, detach_patches
from .placement import Placement, map_offloaded
from .value_checks import check_tensors


class CosVQHfQuantizer(HfQuantizer):
    # transformers reads `True` as "can only load checkpoints that are already quantized".
    requires_calibration = False
    quantization_config: Any  # a `SavedConfig` once the model is quantized

    def __init__(self, quantization_config: CosVQConfig, **kwargs: Any) -> None:
        super().__init__(copy.copy(quantization_config), **kwargs)
        self.dropped_files: list[str] = []
        # These are held only from the hook before loading to the hook after it.
        self._get_assets: Callable[[], Assets] = Assets
        self._plan: Any = None
        self._inventory = SourceInventory()
        self._expected_state: dict[str, Tensor] = {}
        self._placement = Placement()
        if self.pre_quantized and not isinstance(quantization_config, SavedConfig):
            raise ValueError("the checkpoint's quantization_config lists no quantized layers")

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Reject an adapter or an invalid dataset. transformers calls this before downloading weights."""
        if self.pre_quantized:
            return
        if adapter := read_call_arguments().adapter:
            raise ValueError(
                f"{adapter} holds an adapter, which transformers attaches only after quantizing; "
                "`cosvq quantize` and CosVQQuantizer.from_pretrained merge it first"
            )
        if not self.quantization_config.distributed:  # there only the main process reads the dataset
            from ...pipeline.text import check_dataset

            check_dataset(self.quantization_config.dataset)

    def update_device_map(self, device_map: Any) -> Any:
        return device_map if self.pre_quantized else self._placement.get_loading_device_map(device_map)

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        return max_memory if self.pre_quantized else self._placement.get_loading_max_memory(max_memory)

    def update_attn_implementation(self, config: Any) -> Any:
        """Validate the model `config`. No other hook receives it before the model is built."""
        return limits.check_config(config) if self.pre_quantized else config

    update_tp_plan = update_attn_implementation  # that hook in transformers 5.17

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in DTYPES.values():
            raise ValueError(f"a CoS-VQ model's dtype must be one of {', '.join(DTYPES)}, got {dtype}")
        return dtype

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        config, files = self.quantization_config, kwargs.get("checkpoint_files") or []
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("CoS-VQ layers cannot be sharded; load the model without a distributed_config")
        location = locate_model(str(model.name_or_path), files, **read_call_arguments().access)
        if self.pre_quantized:
            loading.prepare_model(model, config, files)
            self._get_assets = loading.bind_assets(model, location)
        else:
            # transformers runs this hook with `meta` and the model's dtype as torch's defaults.
            with torch.device("cpu"), local_torch_dtype(torch.float32):
                inventory = collect_inventory(model, location, files)
                self._prepare_run(model, source.find_tokenizer(config.tokenizer, location), inventory)
        self._expected_state = model.state_dict()

    def _prepare_run(self, model: PreTrainedModel, tokenizer: Any, inventory: SourceInventory) -> None:
        from ...pipeline.run_plan import plan_run

        self._plan = plan_run(model, self.quantization_config, tokenizer)
        self._inventory, self._get_assets = inventory, partial(Assets, inventory.files, tokenizer)
        if self._plan.is_main_process and (directory := self.quantization_config.output_directory):
            check_save(directory, self._get_assets())

    def update_weight_conversions(
        self, weight_conversions: list[Any], *args: Any, **kwargs: Any
    ) -> list[Any]:
        specs = parse_layer_specs(self.quantization_config.layers).values() if self.pre_quantized else ()
        has_stacks = any(isinstance(spec, StackSpec) for spec in specs)
        transforms = filter_transforms(weight_conversions, has_stacks)
        return super().update_weight_conversions(transforms, *args, **kwargs)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        if self.pre_quantized:
            check_tensors(model, self._expected_state)
        else:
            mapped_weights = map_offloaded(model)
            source.check_loaded(model, self._expected_state)
            self._quantize(model, mapped_weights)
        self._finalize_model(model)
        self._placement.apply(model)
        return model

    def quantize_loaded(
        self, model: Any, tokenizer: Any = None, adapter: ModelLocation | None = None
    ) -> None:
        """Quantize a loaded `model` in place, with the same result as `from_pretrained`.

        `adapter` is the location of an adapter that has been merged into `model`.
        """
        source.check_dense(model)
        self.validate_environment()
        self.update_dtype(model.dtype)
        name = str(model.name_or_path)
        location = locate_model(name, revision=getattr(model.config, "_commit_hash", None))
        inventory = collect_inventory(model, location, None)
        if adapter is not None:
            inventory.add_adapter(adapter)
        candidates = tokenizer, self.quantization_config.tokenizer, name or None
        selected = next((candidate for candidate in candidates if candidate is not None), None)
        self._prepare_run(model, source.find_tokenizer(selected, location), inventory)
        self._quantize(model.eval())
        model.hf_quantizer, model.is_quantized, model.quantization_method = self, True, QUANT_METHOD
        self._finalize_model(model)

    def _finalize_model(self, model: PreTrainedModel) -> None:
        attach_patches(model, self._get_assets)
        self._get_assets, self._plan, self._inventory, self._expected_state = (
            Assets,
            None,
            SourceInventory(),
            {},
        )

    def _quantize(self, model: PreTrainedModel, mapped_weights: MappedWeights | None = None) -> None:
        from ...pipeline.quantize import quantize_model

        settings, inventory = self.quantization_config, self._inventory
        result = quantize_model(model, settings, self._plan, mapped_weights)
        source.relax_generation_config(model)
        source.clear_mtp_layers(model)
        # From here on the config holds what a reloaded one would: not the user's text or tokenizer.
        config = build_saved_config(
            settings, result, base_model=inventory.origin, dropped_tensors=inventory.dropped_tensors
        )
        self.quantization_config = model.config.quantization_config = config
        self.dropped_files = inventory.dropped_files
        if settings.output_directory is None and self._plan.is_main_process:
            keys = {id(tensor): key for key, tensor in model.state_dict(keep_vars=True).items()}
            tensors = {key: model.get_parameter_or_buffer(key) for key in keys.values()}
            summary = build_summary(config, tensors, model.dtype)
            print(format_summary(summary, self.dropped_files), file=sys.stderr)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        """Reserve the checksums in the header of every weight file, except an adapter's."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        return None, build_metadata(model.config.quantization_config)

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        # The default, `config.dtype`, is a string after saving and stale after a cast.
        return super().dequantize(model, dtype or model.dtype)

    def _dequantize(self, model: Any, dtype: Any = None) -> PreTrainedModel:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("cannot dequantize a model that is offloaded; load it without a device_map")
        needs_cast = dtype != model.dtype
        for name, layer in find_quantized_layers(model).items():
            parent_name, _, attribute = name.rpartition(".")
            parent = model.get_submodule(parent_name)
            if isinstance(layer, CosVQStack):
                dequantize_stack(parent, attribute, dtype)
                continue
            model.set_submodule(name, to_dense(layer, dtype))
            # PEFT took the layer for an `nn.Linear`, and would merge its adapter the wrong way round.
            if layer.was_conv1d and hasattr(parent, "fan_in_fan_out"):
                parent.fan_in_fan_out = True
        tables.dequantize_tables(model, dtype)
        detach_patches(model)
        model.config.dtype = dtype
        return model.to(dtype) if needs_cast else model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Gradients pass through the layers, to adapters and dense tensors. The indices stay frozen."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _register_quantizer() -> None:
    for mapping in (auto.AUTO_QUANTIZATION_CONFIG_MAPPING, auto.AUTO_QUANTIZER_MAPPING):
        mapping.pop(QUANT_METHOD, None)  # the hook's `LazyRegistryEntry`
    auto.register_quantization_config(QUANT_METHOD)(CosVQConfig)
    auto.register_quantizer(QUANT_METHOD)(CosVQHfQuantizer)

    # Asked to quantize a quantized checkpoint, transformers drops the request before any quantizer sees it.
    merge = auto.AutoHfQuantizer.merge_quantization_configs

    def merge_or_refuse(quantization_config: Any, quantization_config_from_args: Any) -> Any:
        requested_config = quantization_config_from_args
        # A `SavedConfig` is allowed: lm-eval passes the checkpoint's config as an argument.
        if isinstance(requested_config, CosVQConfig) and not isinstance(requested_config, SavedConfig):
            raise source.make_already_quantized_error(quantization_config)
        return merge(quantization_config, requested_config)

    auto.AutoHfQuantizer.merge_quantization_configs = staticmethod(merge_or_refuse)  # type: ignore[method-assign]


_register_quantizer()
