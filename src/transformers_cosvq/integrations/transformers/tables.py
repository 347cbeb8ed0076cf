"""Placeholders, freezing and dequantization for a model's compressed head and embeddings."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...format.table_spec import EMBEDDINGS, HEAD, TableSpec
from ...nn.head import (
    CosVQEmbedding,
    CosVQHead,
    build_compressed_modules,
    build_dense_module,
)
from ...nn.table import Table


def insert_placeholders(model: PreTrainedModel, specs: dict[str, TableSpec]) -> None:
    """Replace the head and embeddings that `specs` lists by role. A headless model skips the head's table."""
    names = {module: name for name, module in model.named_modules()}
    for role, spec in specs.items():
        embeddings = None if role == HEAD else model.get_input_embeddings()
        head = None if role == EMBEDDINGS else model.get_output_embeddings()
        dense: list[Any] = [module for module in (embeddings, head) if module is not None]
        shape = (spec.rows, spec.columns)
        for module in dense:
            has_expected_type = (
                type(module) is nn.Linear if module is head else isinstance(module, nn.Embedding)
            )
            if not has_expected_type or module.weight.shape != shape:
                raise ValueError(
                    f"the checkpoint declares the table {role!r} as {list(shape)}, "
                    f"which does not fit the architecture's {names[module]}"
                )
        if dense:
            for old, new in zip(dense, build_compressed_modules(Table(spec), embeddings, head), strict=True):
                model.set_submodule(names[old], new)
    _add_no_split_modules(model)


def _add_no_split_modules(model: PreTrainedModel) -> None:
    """Keep an inferred device map from assigning a table and its empty weight to different devices."""
    class_names = {type(module).__name__ for module in _find_table_modules(model).values()}
    model._no_split_modules = {*(model._no_split_modules or ()), *class_names}


def untie_stored_weights(model: PreTrainedModel, stored: Container[str]) -> None:
    """Untie weights in `stored`: transformers compares them, and fails if only one is offloaded."""
    for name in _find_table_modules(model):
        if f"{name}.weight" in stored:
            model.all_tied_weights_keys.pop(f"{name}.weight", None)


def _find_table_modules(model: nn.Module) -> dict[str, CosVQEmbedding | CosVQHead]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, CosVQEmbedding | CosVQHead)
    }


def freeze_weights(model: PreTrainedModel) -> None:
    """Freeze the empty weights, which loading makes trainable like every float."""
    _add_no_split_modules(model)
    for module in _find_table_modules(model).values():
        module.weight.requires_grad_(False)


def dequantize_tables(model: PreTrainedModel, dtype: torch.dtype) -> None:
    weights: dict[Table, nn.Parameter] = {}
    for name, module in _find_table_modules(model).items():
        if module.table not in weights:
            weights[module.table] = nn.Parameter(module.table.dequantize(dtype))
        model.set_submodule(name, build_dense_module(module, weights[module.table]))
