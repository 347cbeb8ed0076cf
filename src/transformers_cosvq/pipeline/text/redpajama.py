"""A sample of every RedPajama source, from a few row groups of each Parquet shard."""

import contextlib
import itertools
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_url
from pyarrow.parquet import ParquetFile
from transformers.utils.logging import tqdm

from ...runtime.terminal import get_first_line
from .documents import Document
from .remote_file import DownloadLimitError, RangeNotSupportedError, RemoteFile
from .retry import call_with_retries

REPO = "liang2kl/RedPajama-Data-1T-Sample-Backup"
REVISION = "c2c1504dcb5887121b04787e36055e32aeb9017c"
BYTES_PER_SHARD = 48 << 20

_SHARD_PATTERN = "data/train*.parquet"
_ROW_GROUPS_PER_SOURCE = 2
_CHARACTERS_PER_ROW_GROUP = 2 << 20
_MAX_PROBED_ROW_GROUPS = 48
_BUFFER_BYTES = 256 << 10
_TIMEOUT_SECONDS = 10
_UNAVAILABLE_STATUS_CODES = (401, 403, 404, 410, 451)
# The fields of `meta` differ between sources. The first pattern that matches names the source.
_SOURCE_PATTERNS = {
    "arxiv": re.compile(r"arxiv_id"),
    "stackexchange": re.compile(r"question_score"),
    "github": re.compile(r"repo_name|content_hash"),
    "commoncrawl": re.compile(r"pred_label|cc/20\d\d-"),
    "c4": re.compile(r"source\W+c4\b"),
    "wikipedia": re.compile(r"wikipedia\.org"),
    "books": re.compile(r"title['\"]"),
    "other": re.compile(r""),
}


class DatasetUnavailableError(ConnectionError):
    """The Hub is offline or blocked, or the dataset has been removed."""


def read_redpajama(seed: int) -> dict[str, list[Document]]:
    """Return the sampled documents of each source, by source name."""
    shard_sizes = _list_shards()
    try:
        documents = _read_shards(shard_sizes, seed)
    except Exception as error:  # the error types of huggingface_hub's HTTP library vary by version
        raise OSError(f"{REPO}: cannot be read: {get_first_line(error)}") from error
    if not documents:
        raise OSError(f"{REPO}: no text can be read from {_SHARD_PATTERN} without a large download")
    return documents


def _list_shards() -> dict[str, int]:
    """Return the size of each shard. Only these first requests can raise `DatasetUnavailableError`."""
    try:
        info = call_with_retries(
            lambda: HfApi().dataset_info(
                REPO, revision=REVISION, files_metadata=True, timeout=_TIMEOUT_SECONDS
            )
        )
        files = [file for file in info.siblings or [] if fnmatch(file.rfilename, _SHARD_PATTERN)]
        shard_sizes = dict(sorted((file.rfilename, file.size or 0) for file in files))
        if shard_sizes:  # files are served by another host, which may be blocked separately
            name, size = min(shard_sizes.items())
            RemoteFile(_get_url(name), size, 1, has_connected=False).read(1)
    except errors.HfHubHTTPError as error:
        status_code = error.response.status_code
        error_class = DatasetUnavailableError if status_code in _UNAVAILABLE_STATUS_CODES else OSError
        raise error_class(f"the Hub does not serve RedPajama (HTTP {status_code})") from error
    except RangeNotSupportedError:
        raise
    except Exception as error:
        raise DatasetUnavailableError(
            f"the Hub cannot be reached for RedPajama ({type(error).__name__})"
        ) from error
    return shard_sizes


def _get_url(name: str) -> str:
    return hf_hub_url(REPO, name, repo_type="dataset", revision=REVISION)


def _read_shards(shard_sizes: dict[str, int], seed: int) -> dict[str, list[Document]]:
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(partial(_sample_shard, seed=seed), shard_sizes, shard_sizes.values())
        shards = list(tqdm(results, "Reading RedPajama", total=len(shard_sizes), unit="shard", leave=False))

    # The pages of a source with long documents, such as books, can exceed one shard's download limit.
    # A source that is still missing may use the bytes that remain of all shards' limits.
    remaining_bytes = sum(shard.file.remaining_bytes for shard in shards)
    for shard in shards:
        shard.file.remaining_bytes = remaining_bytes
        for source, row_groups in shard.row_groups.items():
            if not any(other.documents.get(source) for other in shards):
                shard.read_row_group(row_groups[0], source)
        remaining_bytes = shard.file.remaining_bytes

    documents: dict[str, list[Document]] = defaultdict(list)
    for shard in shards:
        for source, rows in shard.documents.items():
            documents[source] += rows.values()
    return dict(sorted(documents.items()))


class _ShardReader:
    """Reads documents from one shard, within its download limit.

    Attributes:
        row_groups: The indices of the row groups that contain each source.
        documents: The text read so far, by source and then by (row group, row index).
    """

    def __init__(self, name: str, size: int) -> None:
        self.file = RemoteFile(_get_url(name), size, BYTES_PER_SHARD)
        # With a buffer, a row group is fetched page by page, and only as far as it is read.
        self.parquet = ParquetFile(self.file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        if missing := {"text", "meta"} - set(self.parquet.schema_arrow.names):
            raise OSError(f"{name} has no column {min(missing)!r}")
        self.documents: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        self._row_sources = self._probe_row_groups()
        self.row_groups: dict[str, list[int]] = defaultdict(list)
        sources: list[str] = []
        for row_group in range(self.parquet.num_row_groups):
            # A row group that was not probed continues the last source of its predecessor.
            sources = self._row_sources.get(row_group) or sources[-1:]
            for source in dict.fromkeys(sources):
                self.row_groups[source].append(row_group)

    def _probe_row_groups(self) -> dict[int, list[str]]:
        """Return the source of every row in the row groups where a source starts or ends.

        Rows are ordered by source, so bisection on the small `meta` column finds those row groups.
        """
        row_sources: dict[int, list[str]] = {}
        intervals = [(0, self.parquet.num_row_groups - 1)] if self.parquet.num_row_groups else []
        while intervals and len(row_sources) < _MAX_PROBED_ROW_GROUPS:
            low, high = intervals.pop(0)
            for row_group in sorted({low, high} - row_sources.keys()):
                row_sources[row_group] = list(map(_get_source, self._read_rows(row_group, ["meta"])))
            if row_sources[low][-1:] != row_sources[high][:1] and high - low > 1:
                intervals += [(low, (low + high) // 2), ((low + high) // 2, high)]
        return row_sources

    def read_row_group(self, row_group: int, source: str) -> None:
        """Add the first documents of `source` in `row_group` to `documents`, and those of earlier sources."""
        row_sources = self._row_sources.get(row_group)
        row_count = len(row_sources) - row_sources[::-1].index(source) if row_sources else None
        character_counts: Counter[str] = Counter()
        for index, row in enumerate(
            itertools.islice(self._read_rows(row_group, ["text", "meta"]), row_count)
        ):
            row_source = _get_source(row)
            if row["text"] and character_counts[row_source] < _CHARACTERS_PER_ROW_GROUP:
                self.documents[row_source][row_group, index] = row["text"]
                character_counts[row_source] += len(row["text"])
            if character_counts[source] >= _CHARACTERS_PER_ROW_GROUP:
                return

    def _read_rows(self, row_group: int, columns: list[str]) -> Iterator[dict[str, Any]]:
        """Yield rows until the next page would exceed the download limit."""
        with contextlib.suppress(DownloadLimitError):
            for batch in self.parquet.iter_batches(
                8, row_groups=[row_group], columns=columns, use_threads=False
            ):
                yield from batch.to_pylist()


def _sample_shard(name: str, size: int, seed: int) -> _ShardReader:
    shard, rng = _ShardReader(name, size), random.Random(f"{seed}/{name}")
    samples = {
        source: rng.sample(row_groups, min(len(row_groups), _ROW_GROUPS_PER_SOURCE))
        for source, row_groups in shard.row_groups.items()
    }
    # Every source gets one row group before any gets a second, in case the download limit is reached.
    for rank in range(_ROW_GROUPS_PER_SOURCE):
        # Reading a source also reads those before it in the same row group, so the last comes first.
        for source, row_groups in reversed(samples.items()):
            for row_group in row_groups[rank : rank + 1]:
                if not any(key[0] == row_group for key in shard.documents.get(source, ())):
                    shard.read_row_group(row_group, source)
    return shard


def _get_source(row: dict[str, Any]) -> str:
    meta = str(row["meta"])
    return next(source for source, pattern in _SOURCE_PATTERNS.items() if pattern.search(meta))
