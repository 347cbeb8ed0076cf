"""Read a checkpoint's JSON files and safetensors headers, without loading its weights."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..config import SavedConfig
from ..name import QUANT_METHOD
from .summary import Summary, build_summary

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any], sort_keys: bool = False) -> None:
    write_text(path, json.dumps(content, indent=2, sort_keys=sort_keys) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically. If it is a link into the Hub cache, the shared file is not changed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.cosvq-new")
    try:
        temporary.write_text(text, encoding="utf-8", newline="")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_headers(files: Iterable[str | Path]) -> dict[str, Tensor]:
    """Return the tensors that `files` store, on the meta device."""
    tensors: dict[str, Tensor] = {}
    for file in map(Path, files):
        if file.suffix != ".safetensors":
            raise ValueError(f"a CoS-VQ checkpoint must be stored as safetensors, not as {file.name!r}")
        try:
            tensors |= load_state_dict(file, map_location="meta")
        except (SafetensorError, RuntimeError, TypeError) as error:  # the last two for shapes that overflow
            raise ValueError(f"{file} is damaged: {error}") from error
    return tensors


def read_shards(files: Iterable[str | Path]) -> dict[str, Tensor]:
    """Return `read_headers(files)`, after checking that the shards agree with their index.

    Loading reads the files, but offloading reads the index.
    """
    shards = {Path(file): read_headers([file]) for file in files}
    indexes = {file.with_name(SAFE_WEIGHTS_INDEX_NAME) for file in shards if file.name != SAFE_WEIGHTS_NAME}
    for index in indexes:
        expected = set(_read_weight_map(index).items()) if index.exists() else set()
        names = {name for _, name in expected}  # a variant's shards have an index of their own
        actual = {(key, file.name) for file, keys in shards.items() if file.name in names for key in keys}
        if actual and actual != expected:
            key, name = min(actual ^ expected)
            raise ValueError(f"{index} and {name} disagree on whether that shard holds {key!r}")
    return {key: tensor for tensors in shards.values() for key, tensor in tensors.items()}


def summarize_directory(directory: Path) -> Summary:
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory} is not a directory")
    config, dtype = read_config(directory, str(directory))
    return build_summary(config, read_shards(list_weight_files(directory)), dtype)


def read_config(directory: Path, name: str) -> tuple[SavedConfig, torch.dtype]:
    model_config = read_json(directory / CONFIG_NAME)
    stored = model_config.get("quantization_config")
    if not isinstance(stored, dict) or stored.get("quant_method") != QUANT_METHOD:
        raise ValueError(f"{name} does not hold a CoS-VQ model")
    dtype = str(model_config.get("dtype"))
    if dtype not in DTYPES:
        raise ValueError(f"the dtype in {CONFIG_NAME} must be one of {', '.join(DTYPES)}, got {dtype!r}")
    return SavedConfig.from_dict(stored), DTYPES[dtype]


def list_weight_files(directory: Path) -> list[Path]:
    index = directory / SAFE_WEIGHTS_INDEX_NAME
    if (directory / SAFE_WEIGHTS_NAME).exists() or not index.exists():
        return [directory / SAFE_WEIGHTS_NAME]
    return [directory / name for name in sorted(set(_read_weight_map(index).values()))]


def _read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map")
    for key, name in weight_map.items():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{index} must name a file beside it for {key!r}")
    return weight_map
