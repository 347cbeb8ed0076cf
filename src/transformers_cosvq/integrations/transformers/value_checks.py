"""Validate the tensors of a quantized model after loading."""

from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from transformers import PreTrainedModel

from ...format.values import check_values
from ...modeling.key_mapping import matches_any
from ...nn.dense import find_quantized_layers
from ...nn.packed import PackedModule
from ...nn.table import Table
from ...runtime.numerics import check_finite
from .header_checks import get_packed_keys, make_mismatch_error


def check_tensors(model: PreTrainedModel, expected: dict[str, Tensor]) -> None:
    """Validate the loaded tensors and restore their dtypes. `expected` is the state dict before loading."""
    packed = get_packed_keys(model)
    fp32_patterns = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    for key, tensor in model.state_dict(keep_vars=True).items():
        target = expected.get(key, tensor)
        if tensor.shape != target.shape:  # merged from too few pieces, which transformers 5.17 allows
            raise make_mismatch_error(key, tensor, target)
        # The FP32 lists also match the FP16 scales, and transformers 5.17 casts no tensor that it renames.
        if tensor.dtype != target.dtype and (key in packed or not matches_any(key, fp32_patterns)):
            tensor.data = tensor.data.to(target.dtype)

    _share_codebooks(model)
    for name, module in model.named_modules():
        if module._parameters or module._buffers:
            with align_module_device(module):  # temporarily loads offloaded tensors
                try:
                    _check_module_values(module)
                except ValueError as error:
                    raise ValueError(f"the checkpoint's {name}.{error}") from error


def _share_codebooks(model: PreTrainedModel) -> None:
    for layer in find_quantized_layers(model).values():
        if layer.spec.codebook_from is not None:
            owner: Any = model.base_model.get_submodule(layer.spec.codebook_from)
            with align_module_device(owner):
                layer.cosvq_codebook = owner.matrix.codebook.to(layer.matrix.codebook.device)


def _check_module_values(module: torch.nn.Module) -> None:
    if isinstance(module, PackedModule) and not module.matrix.indices.is_meta:
        check_values(module.matrix)
    tensors = module.named_buffers() if isinstance(module, Table) else module.named_parameters(recurse=False)
    for name, tensor in tensors:
        if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
            check_finite(f"{name} holds values that", tensor)
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_meta or not buffer.is_floating_point():
            continue
        if name.endswith("inv_freq") and not buffer.isfinite().all():
            raise ValueError(f"{name}, from the config's rope_parameters, is not finite")
        if name not in module._non_persistent_buffers_set and buffer.isnan().any():  # a bound may be infinite
            raise ValueError(f"{name} holds NaN")
