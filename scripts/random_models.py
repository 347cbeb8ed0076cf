"""Layers and models with random weights at real sizes. Speed does not depend on the weights' values."""

import copy
from dataclasses import replace
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedConfig, Qwen3Config

from cosvq_kernels import CHAINED, FREE, INT8, SIGNED, PackedMatrix
from cosvq_kernels.layout import CODEWORDS, ceil_div
from transformers_cosvq import CosVQConfig, CosVQLinear
from transformers_cosvq.config import build_saved_config
from transformers_cosvq.format.codebook import load_default_levels
from transformers_cosvq.format.layer_spec import MatrixSpec
from transformers_cosvq.format.result import QuantizationResult
from transformers_cosvq.format.table_spec import EMBEDDINGS, HEAD, MEAN, MEAN_SCALES, TIED, TableSpec
from transformers_cosvq.integrations.transformers import attention, tables
from transformers_cosvq.modeling.selection import plan_layer
from transformers_cosvq.nn.dense import is_dense_layer
from transformers_cosvq.nn.table import Table


def _build_config(
    config_class: Any,
    hidden_size: int,
    intermediate_size: int,
    layer_count: int,
    head_dim: int,
    vocab_size: int,
    tied: bool,
) -> Any:
    return config_class(
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layer_count,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=head_dim,
        vocab_size=vocab_size,
        tie_word_embeddings=tied,
        max_position_embeddings=8192,
    )


MODEL_CONFIGS = {
    "Llama-3.2-1B": _build_config(LlamaConfig, 2048, 8192, 16, 64, 128256, tied=True),
    "Qwen3-4B": _build_config(Qwen3Config, 2560, 9728, 36, 128, 151936, tied=True),
    "Llama-3.1-8B": _build_config(LlamaConfig, 4096, 14336, 32, 128, 128256, tied=False),
}
_WEIGHT_STD = 0.02
_CODEBOOK_FACTORIES = {
    SIGNED: load_default_levels,
    CHAINED: lambda dim: load_default_levels(dim, CHAINED.name),
    FREE: lambda dim: torch.randn(CODEWORDS, dim).half(),
    INT8: lambda dim: torch.empty(0, dtype=torch.int8),
}


def make_random_matrix(spec: MatrixSpec) -> PackedMatrix:
    weight_format, layout = spec.weight_format, spec.layout
    shapes = {name: shape for name, (shape, _) in weight_format.get_tensor_specs(layout).items()}
    words = torch.empty(shapes["indices"][0] // 8, dtype=torch.int64).random_(-(1 << 63), None)
    return PackedMatrix(
        weight_format,
        layout,
        indices=words.view(torch.uint8),
        codebook=_CODEBOOK_FACTORIES[weight_format](layout.dim),
        scales=torch.full(shapes["scales"], _WEIGHT_STD / (64 if weight_format is INT8 else 1)).half(),
        column_scale=torch.randn(layout.columns).half(),
    )


def build_quantized_layer(dense: nn.Linear, bits: float, codebook: str = "signed") -> CosVQLinear:
    spec = replace(plan_layer(dense.weight, bits), codebook=codebook)
    return CosVQLinear(spec, matrix=make_random_matrix(spec))


def build_meta_model(config: PreTrainedConfig) -> Any:
    with init_empty_weights():
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16).eval()


def _fill_meta_parameters(model: Any, device: str | torch.device) -> Any:
    """Fill the meta parameters by repeating one random chunk; sampling billions of values takes minutes."""
    chunk = (_WEIGHT_STD * torch.randn(1 << 20, device=device)).bfloat16()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                values = chunk.repeat(ceil_div(parameter.numel(), len(chunk)))[: parameter.numel()].view(
                    parameter.shape
                )
                values = values if parameter.ndim > 1 else torch.ones_like(values)
                setattr(module, name, nn.Parameter(values, requires_grad=False))
    model.tie_weights()
    return model.to(device)


def build_dense_model(config: PreTrainedConfig, device: str | torch.device = "cpu") -> Any:
    return _fill_meta_parameters(build_meta_model(config), device)


def build_quantized_model(
    config: PreTrainedConfig, bits: float = 2.0, head_bits: int = 8, device: str | torch.device = "cpu"
) -> Any:
    """Return a model with random packed weights that can be saved and loaded as a checkpoint."""
    model, settings = build_meta_model(config), CosVQConfig(bits=bits, head_bits=head_bits)
    result = QuantizationResult()
    for name, dense in list(model.base_model.named_modules()):
        if is_dense_layer(dense):
            layer = build_quantized_layer(dense, bits)
            model.base_model.set_submodule(name, layer)
            result.layers[name] = layer.spec.to_dict()
    if head_bits != 16:
        rotation = plan_layer(model.lm_head.weight, 4).rotation
        spec = TableSpec(*model.lm_head.weight.shape, head_bits, rotation)
        roles = [TIED] if config.tie_word_embeddings else [EMBEDDINGS, HEAD]
        tables.insert_placeholders(model, dict.fromkeys(roles, spec))
        result.tables = {role: spec.to_dict() for role in roles}
        for table in (module for module in model.modules() if isinstance(module, Table)):
            mean = {MEAN: torch.zeros(spec.columns).half(), MEAN_SCALES: torch.zeros(spec.rows).half()}
            for name, tensor in (spec.get_stored_tensors(make_random_matrix(spec)) | mean).items():
                setattr(table, name, tensor)
    model.config.quantization_config = build_saved_config(settings, result)
    attention.mark_modules(model)
    return _fill_meta_parameters(model, device)
