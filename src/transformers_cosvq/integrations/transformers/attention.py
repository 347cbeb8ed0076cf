"""Faster grouped-query attention for single-token decoding on a CPU, where attention would dominate.

Query heads that share a key head are passed as the rows of one query, so that keys and values are read once.
The implementation keeps the name `"sdpa"`, on which architectures branch. Only marked modules are affected.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

_MARKER_ATTRIBUTE = "cosvq_groups_queries"


def mark_modules(model: nn.Module) -> None:
    _register_attention()
    for module in model.modules():
        if hasattr(module, "num_key_value_groups"):
            vars(module)[_MARKER_ATTRIBUTE] = True


def unmark_modules(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARKER_ATTRIBUTE, None)


@cache
def _register_attention() -> None:
    """Wrap transformers' function when the first quantized model appears, and not at import."""
    AttentionInterface.register("sdpa", partial(_compute_attention, AttentionInterface()["sdpa"]))


def _compute_attention(
    sdpa: Any, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any
) -> Any:
    is_unmasked = len(arguments) == 1 and arguments[0] is None and options.get("position_bias") is None
    if torch.compiler.is_compiling() or not (
        is_unmasked and query.is_cpu and hasattr(module, _MARKER_ATTRIBUTE)
    ):
        return sdpa(module, query, key, value, *arguments, **options)
    (batch_size, head_count, token_count, head_dim), key_head_count = query.shape, key.shape[1]
    if token_count != 1 or head_count == key_head_count:
        return sdpa(module, query, key, value, None, **options)
    grouped = query.reshape(batch_size, key_head_count, -1, head_dim)
    output, weights = sdpa(None, grouped, key, value, None, **options | {"is_causal": False})
    return output.transpose(1, 2).reshape(len(output), 1, head_count, -1), weights
