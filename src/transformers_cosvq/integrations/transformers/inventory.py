"""Accounting for every tensor and file of a source: each is quantized, copied, or reported as dropped."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from huggingface_hub.constants import REPOCARD_NAME
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils import CONFIG_NAME

from ...checkpoint.assets import read_assets
from ...checkpoint.file_names import (
    CONFIG_FILES,
    is_license_file,
    is_tokenizer_file,
    is_variant_file,
    make_license_name,
)
from ...checkpoint.files import read_json
from ...checkpoint.location import ModelLocation, list_directory
from ...checkpoint.remote import fetch_headers, wrap_hub_errors
from ...modeling import source
from ...modeling.key_mapping import map_stored_keys
from ...publishing.origin import INHERITED_KEYS, describe_origin

_PICKLED_WEIGHTS = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?")


@dataclass
class SourceInventory:
    """What a run takes from its source, besides the weights that the model class loads.

    Attributes:
        files: The contents of the assets to copy, by name.
        origin: The `base_model` entry of the saved config.
        dropped_tensors: The size in bytes of each tensor that the model class does not load.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)
    dropped_tensors: dict[str, int] = field(default_factory=dict)
    dropped_files: list[str] = field(default_factory=list)

    def add_adapter(self, location: ModelLocation) -> None:
        """Make a merged adapter the origin. The terms of both the adapter and its base model are kept."""
        files = read_assets(location, with_tokenizer=False, with_processor=True)
        for name, content in files.items():
            is_second_license = is_license_file(name) and self.files.get(name, content) != content
            self.files[make_license_name("ADAPTER", name) if is_second_license else name] = content
        inherited = {key: value for key, value in self.origin.items() if key in INHERITED_KEYS}
        origin = describe_origin(location)
        self.origin = origin if "license" in origin else inherited | origin
        dropped = {*self.dropped_files, *list_dropped_files(location, files)}
        self.dropped_files = sorted(
            name for name in dropped if not name.startswith(("adapter_config.", "adapter_model."))
        )


def collect_inventory(
    model: PreTrainedModel, location: ModelLocation | None, weight_files: Sequence[str] | None
) -> SourceInventory:
    """Refuse a source that cannot be represented.

    Args:
        weight_files: Those that are about to load, or `None` if `model` is already loaded.
    """
    if location is None:
        return SourceInventory()
    config_file = location.directory / CONFIG_NAME
    stored_config = read_json(config_file) if config_file.exists() else {}
    if weight_files is not None:
        # transformers drops a `quant_method` that it does not know, so only the file still has it.
        source.check_not_quantized(stored_config)
        headers = _read_headers(weight_files)
    elif stored_config.get("quantization_config"):  # the model has been dequantized since
        headers = {}
    else:
        headers = _read_default_headers(location)
    dropped_tensors = source.find_dropped_tensors(model, headers)
    files = read_assets(location, with_tokenizer=False, with_processor=has_processor(model))
    origin = describe_origin(location)
    if weight_files is None and "id" in origin and (not headers or _has_modified_weights(model, location)):
        origin = {key: origin[key] for key in INHERITED_KEYS if key in origin}  # it is another model now
    return SourceInventory(files, origin, dropped_tensors, list_dropped_files(location, files))


def has_processor(model: PreTrainedModel) -> bool:
    return model.config.get_text_config(decoder=True) is not model.config


def list_dropped_files(location: ModelLocation, copied: dict[str, bytes]) -> list[str]:
    """Return the entries that are neither copied nor replaced by a file of the same role, nor hidden."""
    return [
        name
        for name in location.list_files()
        if name not in (*copied, *CONFIG_FILES, REPOCARD_NAME)
        and not (
            name.startswith(".")
            or is_tokenizer_file(name)
            or is_variant_file(name, None)
            or _PICKLED_WEIGHTS.fullmatch(name)
        )
    ]


def _has_modified_weights(model: PreTrainedModel, location: ModelLocation) -> bool:
    """Compare the first row of every matrix with the local safetensors files. Fine-tuning changes it."""
    state = model.state_dict()
    for path in location.directory.glob("*.safetensors"):
        if not is_variant_file(path.name, None):
            continue
        with safe_open(path, "pt") as file:
            for stored_key, key, is_converted in map_stored_keys(model, file.keys(), state):
                if not is_converted and key in state and state[key].ndim == 2:
                    row = state[key][:1].cpu()
                    if not torch.equal(file.get_slice(stored_key)[:1].to(row.dtype), row):
                        return True
    return False


def _read_headers(files: Iterable[str | Path]) -> dict[str, Tensor]:
    return {key: tensor for file in files for key, tensor in load_state_dict(file, "meta").items()}


def _read_default_headers(location: ModelLocation) -> dict[str, Tensor]:
    """Return the tensors that `from_pretrained` would read, on the meta device."""
    names = [name for name in list_directory(location.directory) if not name.endswith(".json")]
    selected = [name for name in names if is_variant_file(name, None)]
    selected = selected or [name for name in names if _PICKLED_WEIGHTS.fullmatch(name)]
    if (
        selected
        or location.repo_id is None
        or not any(is_variant_file(name, None) for name in location.list_files())
    ):
        return _read_headers(location.directory / name for name in selected)
    with wrap_hub_errors(f"cannot read the headers of the weights of {location.name}"):
        return fetch_headers(HfApi(), location.repo_id, location.root.name)
