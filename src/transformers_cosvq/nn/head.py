"""The embeddings and the output head on a compressed table.

Each has a placeholder `weight` of shape [tokens, 0] in the model's dtype. Architectures can read its dtype
and device, and code that reads its values fails on the shape.
"""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .table import Table

_ERROR_HINT = "quantize with head_bits=16, or call model.dequantize() first"


class CosVQEmbedding(nn.Embedding):
    """An embedding that decodes only the requested rows."""

    table: Table
    dense_class: type[nn.Embedding] = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        _check_frozen(self.weight)
        return self.table(input, look_up=True).to(self.weight.dtype)

    def reset_parameters(self) -> None:
        """Do nothing: a compressed table has no random initialization."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot import a dynamically created class by name.
        return _allocate_embedding, (self.dense_class,), self.__getstate__()


@cache
def _get_embedding_class(dense_class: type) -> type[CosVQEmbedding]:
    """Return a subclass that keeps the additions of `dense_class`, such as a scale, but decodes its rows."""
    if dense_class is nn.Embedding:
        return CosVQEmbedding
    return type(f"CosVQ{dense_class.__name__}", (dense_class, CosVQEmbedding), {"dense_class": dense_class})


def _allocate_embedding(dense_class: type) -> CosVQEmbedding:
    return object.__new__(_get_embedding_class(dense_class))


class CosVQHead(nn.Linear):
    table: Table

    def __init__(self, table: Table, weight: nn.Parameter, bias: nn.Parameter | None, tied: bool) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = table.spec.columns, table.spec.rows
        self.weight = weight
        self.register_parameter("bias", bias)
        if tied:  # not as a submodule: the embeddings own the table
            vars(self)["table"] = table
        else:
            self.table = table

    def forward(self, input: Tensor) -> Tensor:
        _check_frozen(self.weight)
        return self.table(input, self.bias)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Wrap the empty weight in a new parameter, so that it is not shared even if transformers ties it.

        accelerate identifies tied weights by `data_ptr()`, which is 0 for empty and for offloaded tensors.
        It would substitute this weight for all of them.
        """
        if param is not None and not param.numel():
            param = nn.Parameter(param.detach(), requires_grad=False)
        super().register_parameter(name, param)

    def reset_parameters(self) -> None:
        """Do nothing: a compressed table has no random initialization."""


def _check_frozen(weight: Tensor) -> None:
    """Reject a trainable placeholder or a replaced weight: neither would affect the output."""
    if weight.numel() or (weight.requires_grad and torch.is_grad_enabled()):
        raise ValueError(f"cannot train or replace a compressed head or embeddings; {_ERROR_HINT}")


def check_not_resized(
    old_embeddings: nn.Embedding,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    mean_resizing: bool = True,
) -> nn.Embedding:
    """Replace `PreTrainedModel._get_resized_embeddings`, and raise if the row count would change."""
    row_count = len(old_embeddings.weight)
    requested_count = row_count if new_num_tokens is None else new_num_tokens
    if (padded_count := requested_count + -requested_count % (pad_to_multiple_of or 1)) != row_count:
        raise ValueError(
            f"cannot resize a compressed head or embeddings from {row_count} to {padded_count} rows; "
            f"{_ERROR_HINT}"
        )
    return old_embeddings


def build_compressed_modules(table: Table, embeddings: Any, head: Any) -> list[nn.Module]:
    """Return modules on `table` that replace the dense `embeddings` and `head`. Either may be `None`."""
    dense = head if embeddings is None else embeddings
    weight = nn.Parameter(dense.weight.new_empty((table.spec.rows, 0)), requires_grad=False)
    modules: list[nn.Module] = []
    if embeddings is not None:
        dense_class: type = type(embeddings)
        modules.append(_copy_as(embeddings, _get_embedding_class(dense_class), weight))
        modules[0].table = table
    if head is not None:
        modules.append(CosVQHead(table, weight, head.bias, embeddings is not None).train(head.training))
    return modules


def build_dense_module(module: CosVQEmbedding | CosVQHead, weight: nn.Parameter) -> nn.Module:
    dense = _copy_as(module, nn.Linear if isinstance(module, CosVQHead) else module.dense_class, weight)
    del dense.table
    return dense


def _copy_as(module: nn.Module, new_class: type[nn.Module], weight: nn.Parameter) -> nn.Module:
    """Return a shallow copy of `module` as an instance of `new_class`, with `weight`."""
    new_module = object.__new__(new_class)
    for name, value in vars(module).items():
        if name not in ("forward", "_old_forward", "_hf_hook"):  # accelerate's hooks, bound to `module`
            vars(new_module)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    new_module.weight = weight
    return new_module
