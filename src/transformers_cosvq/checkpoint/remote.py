"""Summarize a checkpoint in a directory or on the Hub, without downloading its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import HfApi
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import CONFIG_NAME

from .files import list_weight_files, read_config, read_shards, summarize_directory
from .location import is_hub_id
from .summary import Summary, build_summary


@contextmanager
def wrap_hub_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client's connection errors share no base with OSError
        raise OSError(f"{context}: {error}") from error


def summarize_checkpoint(name: str, revision: str | None = None) -> tuple[Summary, Path]:
    """Return the summary of the directory or Hub id `name`, and the directory of its `config.json`."""
    if not is_hub_id(name):
        directory = Path(name).expanduser()
        if revision is not None and directory.is_dir():
            raise ValueError(f"{directory} is a directory, which has no revisions")
        return summarize_directory(directory), directory
    api = HfApi()
    with wrap_hub_errors(f"{name} is not a directory, and cannot be read from the Hub"):
        snapshot = Path(api.hf_hub_download(name, CONFIG_NAME, revision=revision)).parent
    config, dtype = read_config(snapshot, name)
    files = list_weight_files(snapshot)
    if all(file.exists() for file in files):  # in the cache, so this works offline too
        return build_summary(config, read_shards(files), dtype), snapshot
    with wrap_hub_errors(f"cannot read the headers of the weights of {name}"):
        headers = fetch_headers(api, name, commit=snapshot.name)
    return build_summary(config, headers, dtype), snapshot


def fetch_headers(api: HfApi, repo_id: str, commit: str) -> dict[str, Tensor]:
    return {
        key: torch.empty(tensor.shape, dtype=str_to_torch_dtype[tensor.dtype], device="meta")
        for file in api.get_safetensors_metadata(repo_id, revision=commit).files_metadata.values()
        for key, tensor in file.tensors.items()
    }
