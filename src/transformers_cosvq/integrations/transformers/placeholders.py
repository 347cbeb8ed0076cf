"""Replace the layers of a model on the meta device by empty quantized layers."""

import re

from transformers import PreTrainedModel

from ...config import SavedConfig
from ...format.layer_spec import LayerSpec, StackSpec
from ...nn.dense import get_dense_weight, install_layer, is_dense_layer
from ...nn.experts import get_dense_stack, get_stack_names, is_fused


def strip_layer_prefix(model: PreTrainedModel, config: SavedConfig) -> None:
    """Remove the language model's prefix from the names in `config`, if `model` is only that part.

    This is the case when a vision-language checkpoint is loaded as a causal language model.
    """
    modules = dict(model.base_model.named_modules())
    parts = re.split(r"\.\d+\.", min(config.layers))[0].split(".")  # the path of the block list
    prefix_length = next(
        (prefix_length for prefix_length in range(len(parts)) if ".".join(parts[prefix_length:]) in modules),
        0,
    )
    if not prefix_length:
        return
    prefix = ".".join(parts[:prefix_length]) + "."
    layers = {name.removeprefix(prefix): dict(spec) for name, spec in config.layers.items()}
    for spec in layers.values():
        spec["codebook_from"] = spec["codebook_from"] and spec["codebook_from"].removeprefix(prefix)
    skipped = {name.removeprefix(prefix): reason for name, reason in config.skipped.items()}
    all_modules = modules | dict(model.named_modules())
    config.input_groups = [[name.removeprefix(prefix) for name in group] for group in config.input_groups]
    config.layers, config.skipped = layers, {name: skipped[name] for name in skipped if name in all_modules}


def insert_placeholders(model: PreTrainedModel, specs: dict[str, LayerSpec]) -> None:
    """Replace the layers of `model` that `specs` names, so that no dense weight is allocated."""
    layers: dict[str, list[int]] = {}
    stacks: dict[str, list[int]] = {}
    for name, module in model.base_model.named_modules():
        if is_dense_layer(module):
            layers[name] = list(get_dense_weight(module).shape)
        elif is_fused(module):
            stack_shapes = {
                f"{name}.{stack_name}": list(get_dense_stack(module, stack_name).shape)
                for stack_name in get_stack_names(module)
            }
            if len(unlisted := stack_shapes.keys() - specs) == 1:
                raise ValueError(f"the checkpoint lists only part of {name!r}, without {unlisted.pop()!r}")
            stacks |= stack_shapes
    for name, spec in specs.items():
        shape, shapes, kind = [spec.rows, spec.columns], layers, "linear layer"
        if isinstance(spec, StackSpec):
            shape, shapes, kind = [spec.experts, *shape], stacks, "stack of experts"
        if name not in shapes:
            raise ValueError(f"the checkpoint lists {name!r}, which is not a {kind} of this architecture")
        if shapes[name] != shape:
            raise ValueError(
                f"the checkpoint declares {name!r} as {shape}, but the architecture's layer is {shapes[name]}"
            )
        layer = install_layer(model.base_model, name, spec)
        # Indices that are offloaded are never loaded, so initialisation would try to randomise them.
        for placeholder in (layer, layer.weight):
            placeholder._is_hf_initialized = True  # type: ignore[union-attr]
