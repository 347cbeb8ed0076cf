"""Evaluation text as a stream of chunks: a local file, WikiText-2 or C4.

`pipeline.text` is imported inside the functions, so that `CORPORA` can be imported without torch.
"""

import gzip
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

_CHUNK_CHARACTERS = 8192
_DOCUMENT_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class HubCorpus:
    """The first `rows` rows of a Hub file, joined by `separator`. `windows` is the default window count."""

    repository: str
    file: str
    separator: str
    rows: int | None = None
    windows: int | None = None
    title: str = ""


# Built as in GPTQ's evaluation, which later papers follow (its "wikitext2" and "c4-new").
CORPORA = {
    "wikitext2": HubCorpus(
        "Salesforce/wikitext", "wikitext-2-raw-v1/test-00000-of-00001.parquet", "\n\n", title="WikiText-2"
    ),
    "c4": HubCorpus(
        "allenai/c4", "en/c4-validation.00000-of-00008.json.gz", " ", rows=1100, windows=256, title="C4"
    ),
}


def join_rows(rows: Iterable[str], separator: str) -> Iterator[str]:
    for index, row in enumerate(rows):
        yield separator + row if index else row


def read_corpus(corpus: HubCorpus) -> Iterator[str]:
    """Return the text of `corpus`. It is downloaded now, so that no connection stays open while scoring."""
    from ..pipeline.text.retry import call_with_retries

    try:
        rows = call_with_retries(lambda: _download_rows(corpus))
    except Exception as error:  # the Hub client's connection errors share no base class with OSError
        raise OSError(f"cannot read {corpus.repository} from the Hub ({error}); use local text") from error
    return join_rows(rows, corpus.separator)


def _download_rows(corpus: HubCorpus) -> list[str]:
    from huggingface_hub import HfFileSystem
    from pyarrow.parquet import ParquetFile

    with HfFileSystem().open(f"datasets/{corpus.repository}/{corpus.file}") as file:
        if corpus.file.endswith(".parquet"):
            return ParquetFile(file).read(["text"])["text"].to_pylist()[: corpus.rows]
        with gzip.open(file) as lines:
            return [json.loads(line)["text"] for line in islice(lines, corpus.rows)]


def read_file(path: Path, tokenizer: Any = None) -> Iterator[str]:
    """Return the text of a file in chunks. The whole file is validated first, so that errors come early.

    The rows of JSON and JSON Lines are joined by blank lines, and any other file is plain text.
    Conversations need a `tokenizer` with a chat template.
    """
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    if not sum(not chunk.isspace() for chunk in _read_chunks(path, tokenizer)):
        raise ValueError(f"{path}: contains no text")
    return _read_chunks(path, tokenizer)


def _read_chunks(path: Path, tokenizer: Any) -> Iterator[str]:
    from ..pipeline.text.files import get_file_format, open_text

    if get_file_format(path.name) in ("json", "jsonl"):
        for text in join_rows(_render_documents(path, tokenizer), _DOCUMENT_SEPARATOR):
            for start in range(0, len(text), _CHUNK_CHARACTERS):
                yield text[start : start + _CHUNK_CHARACTERS]
    else:
        with open_text(path) as file:
            yield from iter(lambda: file.read(_CHUNK_CHARACTERS), "")


def _render_documents(path: Path, tokenizer: Any) -> Iterator[str]:
    from ..pipeline.text.documents import replace_surrogates
    from ..pipeline.text.encoding import Encoder
    from ..pipeline.text.files import read_documents

    encoder = None if tokenizer is None else Encoder(tokenizer)
    for index, document in enumerate(read_documents(path)):
        if not isinstance(document, str):
            if encoder is None:
                raise ValueError(
                    f"{path}: has chat conversations, which need a tokenizer with a chat template"
                )
            document = encoder.render_chat(document)
            if index == 0:  # `stream_tokens` adds the first BOS token
                document = document.removeprefix(tokenizer.decode(encoder.prefix_ids))
        yield replace_surrogates(document)
