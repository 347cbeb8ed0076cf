"""Map the keys of a checkpoint to those of a model's state dict."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..nn import CosVQStack


def map_stored_keys(
    model: PreTrainedModel, stored: Iterable[str], expected: dict[str, Tensor]
) -> Iterator[tuple[str, str, bool]]:
    """Yield (stored key, state dict key, whether loading merges or splits it), as transformers maps them."""
    transforms = filter_transforms(get_model_conversion_mapping(model), has_expert_stacks(model))
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    targets = {
        pattern: transform.target_patterns
        for transform in converters
        for pattern in transform.source_patterns
    }
    for stored_key in stored:
        key, pattern = rename_source_key(stored_key, renamings, converters, model.base_model_prefix, expected)
        if key not in expected and stored_key in expected:
            key, pattern = stored_key, None
        if pattern is None:
            yield stored_key, key, False
        else:
            yield from (
                (stored_key, key.replace(targets[pattern][0], target), True) for target in targets[pattern]
            )


def filter_transforms(transforms: list[Any], has_stacks: bool) -> list[Any]:
    """Drop the converters for a model with expert stacks, which is saved under its state dict keys."""
    return [
        transform for transform in transforms if not (has_stacks and isinstance(transform, WeightConverter))
    ]


def is_optional_key(model: PreTrainedModel, key: str, allow_new_head: bool = True) -> bool:
    """Return whether a checkpoint may omit `key`.

    That holds for keys that the architecture ignores and, with `allow_new_head`, for the head of a task other
    than generation.
    """
    is_head = model.base_model is not model and not key.startswith(f"{model.base_model_prefix}.")
    return (allow_new_head and is_head and not model.can_generate()) or matches_any(
        key, model._keys_to_ignore_on_load_missing
    )


def has_expert_stacks(model: PreTrainedModel) -> bool:
    return any(isinstance(module, CosVQStack) for module in model.modules())


def matches_any(key: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())
