"""Select the layers to quantize, and give the reason for every matrix that stays dense."""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor, nn
from transformers import PreTrainedModel

from cosvq_kernels.layout import MAX_HADAMARD, MAX_HARTLEY, round_up

from ..config import CosVQConfig
from ..format.layer_spec import LayerSpec
from ..nn.dense import get_dense_weight, is_dense_layer
from ..nn.experts import get_dense_stack, get_stack_names, is_fused
from ..options import DIMS
from .blocks import make_unsupported_error
from .moe import find_routers

_MIN_EXACT_ROTATION = 256
_MAX_PADDING_RATIO = 1.01
# State-space blocks read this layer's weight directly on their fast paths.
_DIRECTLY_READ_LAYERS = ("dt_proj",)
_EXCLUDED_BY_USER = "in modules_to_not_convert"
_TOO_SMALL = "too small to gain"


def plan_layer(weight: Tensor, bits: float, group_size: int | None = None) -> LayerSpec:
    """Return the spec of `weight` [rows, columns] at `bits`, which must be a key of `DIMS`.

    `group_size` is rounded down to whole codewords. A group that would span the row becomes `None`.
    """
    (rows, columns), dim = weight.shape, DIMS[bits]
    group = max(group_size - group_size % dim, dim) if group_size else columns
    return LayerSpec(rows, columns, bits, _choose_rotation_size(columns), group if group < columns else None)


def _choose_rotation_size(columns: int) -> int:
    """Return the largest size that divides `columns` or, if that is small, needs at most 1% of padding."""
    sizes = [
        odd << shift for odd in range(1, MAX_HARTLEY + 1, 2) for shift in range(MAX_HADAMARD.bit_length())
    ]
    exact_size = max(size for size in sizes if columns % size == 0)
    padded_size = max(size for size in sizes if round_up(columns, size) <= _MAX_PADDING_RATIO * columns)
    return exact_size if exact_size >= _MIN_EXACT_ROTATION else padded_size


def select_layers(
    model: PreTrainedModel, block_names: Collection[str], config: CosVQConfig
) -> tuple[list[str], dict[str, str]]:
    """Return the names of the layers to quantize, and a reason for every other module that holds a matrix."""
    modules, routers = dict(model.named_modules()), find_routers(model)
    names = [alias for name, module in modules.items() for alias in _get_aliases(name, module)]
    for pattern in config.modules_to_not_convert:
        if not any(matches_name(name, [pattern]) for name in names):
            raise ValueError(
                f"modules_to_not_convert: {type(model).__name__} has no module named {pattern!r}"
            )
    prefixes = tuple(f"{name}." for name in block_names)
    tied_names = {name.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for name in pair}
    float32_names = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]

    def get_skip_reason(name: str, module: nn.Module) -> str | None:
        if isinstance(module, nn.Embedding):  # `compress_head` overrides this for the input embeddings
            return "embeddings other than the model's input stay dense"
        if not name.startswith(prefixes):
            return "outside the decoder blocks"
        if any(matches_name(alias, config.modules_to_not_convert) for alias in _get_aliases(name, module)):
            return _EXCLUDED_BY_USER
        if module in routers:
            return "routes tokens to experts"
        if not is_dense_layer(module) and not is_fused(module):
            return "not a linear layer"
        if name in tied_names:
            return "tied to another weight"
        if matches_name(name, [*float32_names, *_DIRECTLY_READ_LAYERS]):
            return "the architecture needs it dense"
        weight = (
            get_dense_stack(module, get_stack_names(module)[0])[0]
            if is_fused(module)
            else get_dense_weight(module)
        )
        spec = plan_layer(weight, min(rate for rate in DIMS if rate >= config.bits), config.group_size)
        return _TOO_SMALL if spec.stored_bytes >= 2 * spec.weight_count else None

    reasons = {
        name: get_skip_reason(name, module)
        for name, module in modules.items()
        if any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    }
    selected = [name for name, reason in reasons.items() if reason is None]
    if not selected:
        raise make_unsupported_error(model, "no layer is left to quantize")
    skipped = {name: reason for name, reason in reasons.items() if reason is not None}
    check_coverage(model, block_names, skipped)
    return selected, skipped


def _get_aliases(name: str, module: nn.Module) -> list[str]:
    """Return `name` and, for fused experts, the names of their weights."""
    return [name, *(f"{name}.{weight_name}" for weight_name in module._parameters if is_fused(module))]


def check_coverage(model: PreTrainedModel, block_names: Iterable[str], skipped: Mapping[str, str]) -> None:
    """Refuse a model whose blocks would stay mostly dense, not counting `modules_to_not_convert`."""
    prefixes = tuple(f"{name}." for name in block_names)
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters(recurse=False))
        for name, module in model.named_modules()
        if name.startswith(prefixes) and not isinstance(module, nn.Embedding)
    }
    dense_names = [name for name in sizes if skipped.get(name) not in (None, _EXCLUDED_BY_USER, _TOO_SMALL)]
    if 2 * sum(map(sizes.__getitem__, dense_names)) > sum(sizes.values()):
        name = max(dense_names, key=sizes.__getitem__)
        raise make_unsupported_error(
            model,
            f"most of its blocks' weights are in modules like {name} ({skipped[name]}); "
            "to quantize the rest, name those in modules_to_not_convert",
        )


def get_relative_name(model: PreTrainedModel, name: str) -> str:
    """Return `name` relative to the base model, as the saved config stores it."""
    return name if model.base_model is model else name.removeprefix(f"{model.base_model_prefix}.")


def matches_name(name: str, patterns: Iterable[str]) -> bool:
    return any(f".{pattern}." in f".{name}." for pattern in patterns)
