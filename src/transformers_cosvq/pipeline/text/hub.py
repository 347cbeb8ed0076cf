"""A streamed sample of any dataset on the Hub."""

import random
from functools import partial
from typing import Any

from transformers.utils.logging import tqdm

from ...runtime.terminal import get_first_line
from .dataset_kind import HubDataset
from .documents import Document, is_blank, parse_document, take_characters
from .retry import call_with_retries

_MAX_SHARDS = 8
_MIN_CHARACTERS = 8 << 20


def read_hub_dataset(dataset: HubDataset, character_count: int, seed: int) -> list[list[Document]]:
    """Return the first documents of a few random shards: in total, several times `character_count`."""
    try:
        rows = call_with_retries(partial(_open_training_split, dataset))
        shard_count = rows.num_shards
        if shard_count < _MAX_SHARDS:
            # Ranges of Parquet row groups serve as shards, so that a sorted file is sampled throughout.
            rows = call_with_retries(rows.reshard, has_connected=True)
            shard_count = min(rows.num_shards, _MAX_SHARDS)
        indices = random.Random(seed).sample(range(shard_count), min(shard_count, _MAX_SHARDS))
        limit = max(4 * character_count, _MIN_CHARACTERS) // len(indices)
        shards = [
            call_with_retries(partial(_read_shard, rows.shard(shard_count, index), limit), has_connected=True)
            for index in tqdm(indices, f"Reading {dataset.repo}", unit="shard", leave=False)
        ]
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{dataset.repo}: no such file or directory, and {get_first_line(error)}"
        ) from error
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(f"{dataset.repo}: {get_first_line(error)}") from error
    except Exception as error:  # the error types of huggingface_hub's HTTP library vary by version
        raise OSError(f"{dataset.repo}: cannot be read from the Hub: {get_first_line(error)}") from error
    if not any(shards):
        raise ValueError(f"{dataset.repo}: contains no text")
    return shards


def _open_training_split(dataset: HubDataset) -> Any:
    from datasets import load_dataset

    try:
        splits = load_dataset(dataset.repo, dataset.subset, streaming=True)
    except ValueError as error:
        if "Config name is missing" not in str(error):
            raise
        choices = str(error).splitlines()[1].partition(": ")[2]
        raise ValueError(f"name a subset, as in {dataset.repo}:SUBSET, from {choices:.200}") from error
    # The model may later be evaluated on a test or validation split.
    name = "train" if "train" in splits else next((name for name in splits if "train" in name), None)
    if name is None:
        raise ValueError(f"has no training split, only {', '.join(splits)}")
    rows = splits[name]
    # Other columns may be images or audio, which are slow to decode.
    columns = [column for column in rows.column_names or [] if column in ("text", "messages")]
    return rows.select_columns(columns) if columns else rows


def _read_shard(rows: Any, character_limit: int) -> list[Document]:
    documents = (parse_document(row, "a row") for row in rows)
    return [document for document in take_characters(documents, character_limit) if not is_blank(document)]
