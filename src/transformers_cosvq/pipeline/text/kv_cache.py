"""A preallocated KV cache.

`DynamicCache` copies its tensors at every step, and `StaticCache` attends over its unfilled positions.
"""

import inspect
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer


class _PreallocatedLayer(DynamicLayer):
    def __init__(self, capacity: int, is_sliding: bool) -> None:
        super().__init__()
        self.capacity, self.is_sliding = capacity, is_sliding

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        states, start = (key_states, value_states), self.get_seq_length()
        if start == 0:
            self.lazy_initialization(*states)
            self.buffers = [
                state.new_empty(*state.shape[:-2], self.capacity, state.shape[-1]) for state in states
            ]
        end = start + key_states.shape[-2]
        for buffer, state in zip(self.buffers, states, strict=True):
            buffer[..., start:end, :] = state
        keys, values = self.keys, self.values = [buffer[..., :end, :] for buffer in self.buffers]
        return keys, values


def build_cache_arguments(model: Any, capacity: int) -> dict[str, DynamicCache]:
    """Return the `generate` argument for a cache of `capacity` tokens, unless `model` has a custom cache."""
    # Recent releases of transformers have renamed `past_key_values` to `cache`.
    argument_names = {"cache", "past_key_values"} & inspect.signature(model.forward).parameters.keys()
    if not argument_names or not model._supports_default_dynamic_cache():
        return {}
    cache = DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        fits_in_window = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window > capacity
        if fits_in_window or type(layer) is DynamicLayer:
            cache.layers[index] = _PreallocatedLayer(capacity, fits_in_window)
    return {min(argument_names): cache}


def estimate_cache_values_per_token(model: Any) -> int:
    """Return the number of key and value elements per token, over all layers."""
    config = model.config.get_text_config(decoder=True)
    head_count = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or model.get_input_embeddings().weight.shape[1] // head_count
    return (
        2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or head_count) * head_dim
    )
