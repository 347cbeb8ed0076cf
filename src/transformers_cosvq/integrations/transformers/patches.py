"""Everything that a quantized model does differently from its class: `attach_patches` and `detach_patches`.

transformers gives a quantizer no part in saving, so the model becomes an instance of a subclass with the same
name. Methods stored on the instance would form a reference cycle, which keeps its memory after `del model`.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter

from ...checkpoint.assets import Assets
from ...modeling.key_mapping import has_expert_stacks, matches_any
from ...nn.head import check_not_resized
from . import attention, saving, tables
from .header_checks import get_packed_keys


class _SavingMixin:
    """A dequantized model keeps these, so that it is saved as safely and with its tokenizer."""

    save_pretrained = saving.save_pretrained
    push_to_hub = saving.push_to_hub

    def __reduce__(self: Any) -> tuple[Any, ...]:
        # Pickle finds a class by its name, which is that of the original.
        return _create_instance, type(self).__bases__, self.__getstate__()


class _QuantizedMixin(_SavingMixin):
    # transformers refuses these two casts for every quantized model, but packed tensors ignore casts.
    half: Any = nn.Module.half
    float: Any = nn.Module.float

    def get_compiled_call(self: Any, compile_config: Any) -> Any:
        """`deepcopy` keeps the function that `generate` compiled, which still runs the original."""
        compiled = vars(self).get("_compiled_call")
        if compiled is not None and inspect.unwrap(compiled).__self__ is not self:
            del self._compiled_call
        return self.cosvq_base_class.get_compiled_call(self, compile_config)


@cache
def _create_class(mixin: type, base_class: type) -> type:
    """transformers looks classes up by name and module, and saves the name as the architecture."""
    identity = {name: getattr(base_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base_class.__name__, (mixin, base_class), identity | {"cosvq_base_class": base_class})


def _create_instance(mixin: type, base_class: type) -> Any:
    return object.__new__(_create_class(mixin, base_class))


def _set_mixin(model: Any, mixin: type) -> None:
    base_class: Any = getattr(model, "cosvq_base_class", model.__class__)
    model.__class__ = _create_class(mixin, base_class)


def attach_patches(model: Any, get_assets: Callable[[], Assets]) -> None:
    """Patch a model whose layers are quantized. `get_assets` returns the files to save beside it."""
    _set_mixin(model, _QuantizedMixin)
    model.get_cosvq_assets = get_assets
    attention.mark_modules(model)
    tables.freeze_weights(model)
    _disable_weight_conversions(model)
    for submodel in list_submodels(model):
        vars(submodel.config)["_is_quantized"] = True
        if model.config.quantization_config.tables:  # transformers would resize the empty weights
            vars(submodel)["_get_resized_embeddings"] = check_not_resized


def detach_patches(model: Any) -> None:
    """Remove all patches but saving from a model whose layers are dense again."""
    _set_mixin(model, _SavingMixin)
    attention.unmark_modules(model)
    for submodel in list_submodels(model):
        vars(submodel.config).pop("_is_quantized", None)
        vars(submodel).pop("_get_resized_embeddings", None)


def list_submodels(model: nn.Module) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _disable_weight_conversions(model: Any) -> None:
    """Save `model` under its state dict keys if a conversion applies to packed tensors or experts.

    Saving reverts the splits and transposes of loading, which would corrupt packed indices.
    """
    conversions = getattr(model, "_weight_conversions", None)  # only a model that was loaded has any
    converters = [transform for transform in conversions or () if isinstance(transform, WeightConverter)]
    patterns = [pattern for transform in converters for pattern in transform.target_patterns]
    if has_expert_stacks(model) or any(matches_any(key, patterns) for key in get_packed_keys(model)):
        model._weight_conversions = []
