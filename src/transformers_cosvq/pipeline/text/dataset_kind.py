"""Classification of the `dataset` argument, without network access."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .discovery import DiscoveredFiles, find_files
from .documents import Document, is_blank, parse_document
from .files import get_file_format

_BUILT_IN_DATASETS = ("redpajama", "self")
_HUB_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/[\w.-]+)(:(?P<subset>[\w.-]+))?", re.ASCII)
_DATA_FILE_SUFFIX = re.compile(
    r"\.(txt|text|jsonl?|ndjson|gz|zst|zip|csv|tsv|parquet|arrow|raw|md)$", re.IGNORECASE
)
_MAX_PATH_LENGTH = 1024


@dataclass(frozen=True)
class HubDataset:
    repo: str
    subset: str | None


@dataclass(frozen=True)
class InMemoryDataset:
    documents: list[Document]


def parse_dataset(dataset: Any) -> str | HubDataset | DiscoveredFiles | InMemoryDataset | None:
    """Return the form of `dataset`. `None` and the names of built-in datasets are returned unchanged."""
    if dataset is None:
        return None
    entries = [dataset] if isinstance(dataset, str | os.PathLike) else dataset
    if not isinstance(entries, Sequence) or isinstance(entries, bytes):
        raise ValueError(f"dataset must be a name, a path or a list, got {type(dataset).__name__}")
    if not any(entries):
        raise ValueError("dataset is empty")

    if len(entries) == 1 and isinstance(name := entries[0], str):
        if name in _BUILT_IN_DATASETS:
            return name
        if hub_dataset := _parse_hub_id(name):
            return hub_dataset
    if entries is not dataset or _are_paths(entries):
        return find_files(map(_parse_path, entries))

    documents = [parse_document(entry, f"dataset[{index}]") for index, entry in enumerate(entries)]
    if all(map(is_blank, documents)):
        raise ValueError("dataset has no text")
    return InMemoryDataset([document for document in documents if not is_blank(document)])


def _parse_hub_id(name: str) -> HubDataset | None:
    match = _HUB_ID.fullmatch(name.removeprefix(_HUB_PREFIX))
    if not match:
        return None
    could_be_local = _DATA_FILE_SUFFIX.search(name) or _path_exists(match["owner"])
    if could_be_local and not name.startswith(_HUB_PREFIX):
        return None
    return HubDataset(match["repo"], match["subset"])


def _are_paths(entries: Sequence[Any]) -> bool:
    """Return whether one of `entries` is certainly a path, or at least half could be paths."""
    candidates = [entry for entry in entries if _could_be_path(entry)]
    return 2 * len(candidates) >= len(entries) or any(map(_is_certainly_path, candidates))


def _could_be_path(entry: Any) -> bool:
    if not isinstance(entry, str):
        return isinstance(entry, os.PathLike)
    if not 0 < len(entry) <= _MAX_PATH_LENGTH or not entry.isprintable() or entry.isspace():
        return False
    is_single_word = entry.isascii() and " " not in entry
    has_path_prefix = re.match(r"(~|\.{0,2})/\w|[A-Za-z]:\\", entry)
    return bool(is_single_word or has_path_prefix or _DATA_FILE_SUFFIX.search(entry) or _path_exists(entry))


def _is_certainly_path(entry: Any) -> bool:
    if isinstance(entry, os.PathLike):
        return True
    return get_file_format(entry) is not None and (_path_exists(entry) or not re.search(r" |://", entry))


def _path_exists(name: str) -> bool:
    return os.path.exists(name)  # noqa: PTH110  (`Path.exists` raises on names that are too long)


def _parse_path(entry: Any) -> Path:
    if isinstance(entry, os.PathLike) or _could_be_path(entry):
        return Path(os.path.expanduser(entry))  # noqa: PTH111  (`Path.expanduser` raises on unknown users)
    raise ValueError(
        f"dataset: {entry!r:.60} is not a file or directory; pass texts in a list that has no paths"
    )
