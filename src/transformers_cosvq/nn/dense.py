"""Conversion between dense and quantized layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cosvq_kernels import PackedMatrix

from ..format.layer_spec import LayerSpec, StackSpec
from .experts import get_dense_stack, install_stack
from .head import CosVQHead
from .linear import CosVQLinear
from .stack import CosVQStack

DenseLayer = nn.Linear | Conv1D


def is_dense_layer(module: nn.Module) -> bool:
    return isinstance(module, DenseLayer) and not isinstance(module, CosVQLinear | CosVQHead)


def find_quantized_layers(model: nn.Module) -> dict[str, CosVQLinear | CosVQStack]:
    return {
        name: module for name, module in model.named_modules() if isinstance(module, CosVQLinear | CosVQStack)
    }


def get_dense_weight(layer: Any) -> Tensor:
    """Return the weight as [out_features, in_features], transposing that of a `Conv1D`."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def to_quantized(layer: DenseLayer, spec: LayerSpec, matrix: PackedMatrix | None = None) -> CosVQLinear:
    return CosVQLinear(spec, layer.bias, matrix, isinstance(layer, Conv1D)).train(layer.training)


def install_layer(
    root: nn.Module, name: str, spec: LayerSpec, matrix: PackedMatrix | None = None
) -> nn.Module:
    """Replace the dense layer or expert weight `name` of `root` by a quantized module on the same device."""
    parent_name, _, child_name = name.rpartition(".")
    parent: Any = root.get_submodule(parent_name)
    if isinstance(spec, StackSpec):
        stack = CosVQStack(spec, matrix and matrix.to(get_dense_stack(parent, child_name).device))
        install_stack(parent, child_name, stack)
    else:
        dense = parent.get_submodule(child_name)
        parent.add_module(child_name, to_quantized(dense, spec, matrix and matrix.to(dense.weight.device)))
    return parent.get_submodule(child_name)


def to_dense(layer: CosVQLinear, dtype: torch.dtype) -> DenseLayer:
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return build_dense_layer(layer.dequantize(dtype), bias, layer.was_conv1d).train(layer.training)


def build_dense_layer(weight: Tensor, bias: Tensor | None, conv1d: bool = False) -> DenseLayer:
    """Build a layer from `weight` [out_features, in_features]. An `nn.Linear` shares its storage."""
    rows, columns = weight.shape
    with torch.device("meta"):
        dense = Conv1D(rows, columns) if conv1d else nn.Linear(columns, rows)
    dense.weight = nn.Parameter(weight.T.contiguous() if conv1d else weight)
    dense.register_parameter("bias", None if bias is None else nn.Parameter(bias))
    return dense
