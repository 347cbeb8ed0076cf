"""The entry points: open the sources that `dataset` names, sample tokens and describe them."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...runtime.terminal import escape_control_characters
from .dataset_kind import DiscoveredFiles, HubDataset, InMemoryDataset, parse_dataset
from .documents import CHARACTERS_PER_TOKEN, Document, Source, take_characters
from .encoding import Encoder, check_token_ids
from .files import is_seekable, read_documents, sample_documents
from .hub import read_hub_dataset
from .mixing import add_chats, generate_sequences
from .redpajama import REPO, REVISION, DatasetUnavailableError, read_redpajama
from .sequences import SampleShape, count_required_tokens, sample_sequences

logger = logging.getLogger(__name__)

# Both limits are divided equally between the files.
_SAMPLED_BYTES = 1 << 28
_STREAMED_CHARACTERS = 1 << 32
_MAX_CHECKED_FILES = 32
_MAX_LOGGED_FILES = 20


@dataclass(frozen=True)
class Calibration:
    """Token sequences on the CPU.

    Attributes:
        tokens: int64 [n, t], for the solver. Sources are interleaved, so any prefix is a balanced sample.
        held_out: int64 [m, t'], from the same sources and disjoint from `tokens`.
        description: Metadata that is safe to publish: it has none of the user's text, paths or file names.
    """

    tokens: Tensor
    held_out: Tensor
    description: dict[str, Any]


@dataclass(frozen=True)
class DeferredCalibration:
    """A callable that returns the `Calibration` once the model's weights are loaded.

    Attributes:
        digest: The SHA-256 of the tokens sampled from the dataset; empty if the model generates them all.
    """

    build: Callable[[], Calibration]
    digest: str = ""

    def __call__(self) -> Calibration:
        return self.build()


def check_dataset(dataset: Any) -> None:
    """Raise the errors in `dataset` that can be detected quickly, without a model or the network."""
    form = parse_dataset(dataset)
    if isinstance(form, DiscoveredFiles):
        for path in form.paths[:_MAX_CHECKED_FILES]:
            next(read_documents(path))


def load_calibration(dataset: Any, tokenizer: Any, model: Any, **options: Any) -> Calibration:
    """Call `prepare_calibration` and its result, for a model whose weights are loaded."""
    return prepare_calibration(dataset, tokenizer, model, **options)()


def prepare_calibration(
    dataset: Any,
    tokenizer: Any,
    model: Any,
    *,
    num_samples: int,
    seq_len: int,
    seed: int,
    device: torch.device | str,
    adds_chats: bool = True,
) -> DeferredCalibration:
    """Sample up to `num_samples` sequences of `seq_len` tokens from `dataset`, without the model's weights.

    Calling the result generates, on `device`, the sequences that come from the model: all of them for
    `"self"`, or a chat model's conversations if `adds_chats`.
    """
    form, encoder, shape = parse_dataset(dataset), Encoder(tokenizer), SampleShape(num_samples, seq_len)
    try:
        sources, description = _open_sources(form, CHARACTERS_PER_TOKEN * count_required_tokens(shape), seed)
    except DatasetUnavailableError as error:
        if form is not None:
            raise
        logger.warning("The model writes its own calibration text, because %s.", error)
        sources, description = None, {"source": "self", "note": f"written by the model, because {error}"}

    build, device = partial(_build_calibration, model, shape, description), torch.device(device)
    if sources is None:
        return DeferredCalibration(lambda: build(*generate_sequences(model, encoder, shape, seed, device)))
    tokens, held_out, has_chats = sample_sequences(sources, encoder, shape, seed)
    digest = _hash_tokens(torch.cat([tokens.flatten(), held_out.flatten()]))
    if has_chats or not adds_chats or not tokenizer.chat_template:
        calibration = build(tokens, held_out)
        return DeferredCalibration(lambda: calibration, digest)
    check_token_ids(tokens, model)
    return DeferredCalibration(
        lambda: build(*add_chats(model, encoder, tokens, held_out, shape, seed, device)), digest
    )


def _hash_tokens(tokens: Tensor) -> str:
    return hashlib.sha256(tokens.numpy().astype("<i8").tobytes()).hexdigest()


def _build_calibration(
    model: Any,
    requested: SampleShape,
    description: dict[str, Any],
    tokens: Tensor,
    held_out: Tensor,
    chat_count: int = 0,
) -> Calibration:
    check_token_ids(tokens, model)
    check_token_ids(held_out, model)

    row_count, length = tokens.shape
    if tokens.shape != requested:
        description["note"] = (
            f"the text fills only {row_count} × {length} of {requested.row_count} × {requested.length} tokens"
        )
        logger.warning("Too little calibration text: %s.", description["note"])
    if chat_count:
        description["written_chats"] = chat_count
    sizes = {"sequences": row_count, "seq_len": length}
    return Calibration(tokens, held_out, description | sizes | {"sha256": _hash_tokens(tokens)})


def _open_sources(form: Any, character_count: int, seed: int) -> tuple[list[Source] | None, dict[str, Any]]:
    """Return the sources of at least `character_count` characters (None for "self") and their description."""
    if form == "self":
        return None, {"source": "self"}
    if isinstance(form, InMemoryDataset):
        return _wrap_lists([form.documents]), {"source": "list", "documents": len(form.documents)}
    if isinstance(form, DiscoveredFiles):
        _log_skipped_files(form.skipped)
        counts = {"files": len(form.paths), "skipped_files": len(form.skipped)}
        return _open_files(form.paths, 2 * character_count, seed), {"source": "files", **counts}
    if isinstance(form, HubDataset):
        subset = {"subset": form.subset} if form.subset else {}
        shards = read_hub_dataset(form, character_count, seed)
        return _wrap_lists(shards), {"source": "hub", "dataset": form.repo, **subset}
    mix = read_redpajama(seed)
    description = {"source": "redpajama", "dataset": REPO, "revision": REVISION, "mix": list(mix)}
    return _wrap_lists(mix.values()), description


def _wrap_lists(lists: Iterable[list[Document]]) -> list[Source]:
    return [documents.__iter__ for documents in lists]


def _log_skipped_files(skipped: dict[Path, str]) -> None:
    names_by_reason = defaultdict(list)
    for path, reason in skipped.items():
        names_by_reason[reason].append(escape_control_characters(path))
    for reason, names in names_by_reason.items():
        listed = ", ".join(names[:_MAX_LOGGED_FILES]) + (", ..." if len(names) > _MAX_LOGGED_FILES else "")
        logger.warning("Calibration skips %d file(s) (%s): %s", len(names), reason, listed)


def _open_files(paths: list[Path], min_length: int, seed: int) -> list[Source]:
    """Return one source per file. Each reads at least `min_length` characters, if its file has them."""
    byte_limit = max(_SAMPLED_BYTES // len(paths), min_length)
    character_limit = max(_STREAMED_CHARACTERS // len(paths), min_length)
    has_warned = False

    def scan_file(path: Path) -> Iterator[Document]:
        nonlocal has_warned
        if path.stat().st_size > byte_limit and is_seekable(path):
            yield from sample_documents(path, byte_limit, seed)
            return
        documents = read_documents(path)
        yield from take_characters(documents, character_limit)
        if not has_warned and next(documents, None):
            has_warned = True
            logger.warning(
                "Only the first %s characters of large gzip files and JSON arrays, such as %s, are sampled. "
                "If they are sorted by topic, convert them to uncompressed JSON Lines.",
                f"{character_limit:,}",
                escape_control_characters(path),
            )

    return [partial(scan_file, path) for path in paths]
