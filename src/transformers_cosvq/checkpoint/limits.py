"""Limits on the fields of a checkpoint's model config that no stored tensor shape constrains."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ..format.fields import check_number
from ..format.layer_spec import LayerSpec, StackSpec

MAX_BLOCKS = 1024
MAX_COMPUTED_BYTES = 1 << 32

# The first pattern that matches a number's name gives its range. No range holds NaN.
_RANGES = {
    r"(num|n)_(hidden_)?layers?|depth": (-math.inf, MAX_BLOCKS),
    r".*norm_eps(ilon)?": (0, 1),
    r".*": (-math.inf, math.inf),
}


def check_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Validate `config` before the model is built, which takes time and memory for every block."""
    for name, value in _iterate_numbers(config):
        low, high = next(
            bounds for pattern, bounds in _RANGES.items() if re.fullmatch(pattern, name, re.DOTALL)
        )
        if not low <= value <= high:
            is_nan = isinstance(value, float) and math.isnan(value)
            limit = "it must be a number" if is_nan else f"the limit is {high if value > high else low}"
            raise ValueError(f"{name!r} in the checkpoint's config is {value!r:.20}; {limit}")
    _check_sliding_window(config.get_text_config(decoder=True))
    return config


def _check_sliding_window(config: PreTrainedConfig) -> None:
    """Ignore a model without sliding-window layers, for which some architectures store 0."""
    window, layer_types = vars(config).get("sliding_window"), getattr(config, "layer_types", None)
    has_sliding_layers = (
        "sliding_attention" in layer_types if layer_types else hasattr(type(config), "sliding_window")
    )
    if has_sliding_layers and isinstance(window, int) and window < 1:
        raise ValueError(f"'sliding_window' in the checkpoint's config is {window!r:.20}; the minimum is 1")


def _iterate_numbers(settings: Any) -> Iterator[tuple[str, float]]:
    for name, value in (settings if isinstance(settings, dict) else vars(settings)).items():
        if isinstance(value, int | float):
            yield str(name), value
        elif isinstance(value, dict | PreTrainedConfig) and not str(name).startswith("_"):
            yield from _iterate_numbers(value)


def check_routing(model: PreTrainedModel, specs: Iterable[LayerSpec]) -> None:
    top_k = getattr(model.config.get_text_config(decoder=True), "num_experts_per_tok", None)
    expert_counts = [spec.experts for spec in specs if isinstance(spec, StackSpec)]
    if expert_counts and isinstance(top_k, int):
        check_number("the checkpoint's num_experts_per_tok", top_k, 1, max(expert_counts), integer=True)


def check_computed_buffers(model: PreTrainedModel) -> None:
    """Limit the total size of non-persistent buffers, such as masks, which only the config determines."""
    stored = model.state_dict().keys()
    sizes = {name: buffer.nbytes for name, buffer in model.named_buffers() if name not in stored}
    if (total := sum(sizes.values())) > MAX_COMPUTED_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"the checkpoint's config requires {total:,} bytes of buffers such as {largest!r}; "
            f"the limit is {MAX_COMPUTED_BYTES:,}"
        )
