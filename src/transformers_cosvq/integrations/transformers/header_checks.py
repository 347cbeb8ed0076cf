"""Validate safetensors headers before loading. transformers would at most warn of most mismatches."""

from collections import defaultdict

from torch import Tensor
from transformers import PreTrainedModel

from ...format.layer_spec import TENSOR_NAMES
from ...format.table_spec import TABLE_TENSOR_NAMES
from ...modeling.key_mapping import is_optional_key, map_stored_keys
from ...nn.dense import find_quantized_layers
from ...nn.table import Table


def check_headers(model: PreTrainedModel, stored: dict[str, Tensor]) -> None:
    """Check the keys, shapes and dtypes of `stored` against `model`, which has its placeholders."""
    expected = model.state_dict(keep_vars=True)
    packed = get_packed_keys(model)
    packed_modules = {key.rpartition(".")[0] for key in packed}
    present = set()
    for stored_key, key, is_converted in map_stored_keys(model, stored, expected):
        if key not in expected:
            is_unused_head = model.get_output_embeddings() is None and key.split(".")[-2:-1] == ["table"]
            module_name, _, name = key.rpartition(".")
            if module_name in packed_modules or (name.startswith("cosvq_") and not is_unused_head):
                raise ValueError(f"the checkpoint holds {stored_key!r}, which its config does not declare")
            continue
        present.add(key)
        actual, target = stored[stored_key], expected[key]
        is_castable = key not in packed and actual.is_floating_point() == target.is_floating_point()
        if (actual.dtype != target.dtype and not is_castable) or (
            actual.shape != target.shape and not is_converted
        ):
            raise make_mismatch_error(stored_key, actual, target)

    # One stored copy serves tensors that are tied, or that belong to a shared module.
    aliases = defaultdict(list)
    for key, tensor in expected.items():
        aliases[id(expected.get(model.all_tied_weights_keys.get(key, key), tensor))].append(key)
    for keys in aliases.values():
        if present.isdisjoint(keys) and (keys[0] in packed or not is_optional_key(model, keys[0])):
            raise ValueError(f"the checkpoint lacks the tensor {keys[0]!r}")


def get_packed_keys(model: PreTrainedModel) -> set[str]:
    tables = [name for name, module in model.named_modules() if isinstance(module, Table)]
    keys = {f"{table}.{tensor}" for table in tables for tensor in TABLE_TENSOR_NAMES}
    return keys | {f"{layer}.{tensor}" for layer in find_quantized_layers(model) for tensor in TENSOR_NAMES}


def make_mismatch_error(key: str, actual: Tensor, expected: Tensor) -> ValueError:
    return ValueError(
        f"the checkpoint's tensor {key!r} is {actual.dtype} {list(actual.shape)}, "
        f"but must be {expected.dtype} {list(expected.shape)}"
    )
