"""The reader of local text files, for calibration and evaluation."""

import gzip
import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ...runtime.terminal import get_first_line
from .documents import Document, is_blank
from .json_files import (
    MAX_ROW_CHARACTERS,
    check_row_length,
    is_json_lines,
    parse_json_line,
    read_json,
    read_json_lines,
)

_FORMATS = {".txt": "text", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
SUPPORTED_SUFFIXES = ".txt, .jsonl, .ndjson or .json"
_LINES_PER_DOCUMENT = 256
_MAX_TEXT_DOCUMENT_CHARACTERS = 1 << 24
_NUL_CHECK_CHARACTERS = 1024
_BLOCK_BYTES = 1 << 16


def get_file_format(name: str) -> str | None:
    """Return "text", "jsonl" or "json" for a supported file name, with or without `.gz`."""
    name = name.lower().removesuffix(".gz")
    return next((file_format for suffix, file_format in _FORMATS.items() if name.endswith(suffix)), None)


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, decompressing `.gz`. Errors raised while it is read name `path`."""
    opener = gzip.open if _is_compressed(path) else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if "\0" in file.read(_NUL_CHECK_CHARACTERS):  # UTF-16 without a BOM is often valid UTF-8
                raise ValueError(f"{path}: contains NUL characters, as UTF-16 does; save it as UTF-8")
            file.seek(0)
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise OSError(f"{path}: cannot be read: {get_first_line(error)}") from error


def read_documents(path: Path) -> Iterator[Document]:
    """Yield the non-blank documents of a file. Plain text is grouped into documents of 256 lines."""
    with open_text(path) as file:
        read = {"text": _read_text, "jsonl": read_json_lines, "json": read_json}[_detect_format(file, path)]
        yield from _drop_blank(read(file, path), path)


def is_seekable(path: Path) -> bool:
    """Return whether `sample_documents` supports `path`: uncompressed plain text or JSON Lines."""
    with open_text(path) as file:
        return not _is_compressed(path) and _detect_format(file, path) != "json"


def sample_documents(path: Path, byte_count: int, seed: int) -> Iterator[Document]:
    """Yield the documents in about `byte_count` bytes: one random block from each equal part of the file."""
    size, block_count, rng = path.stat().st_size, max(1, byte_count // _BLOCK_BYTES), random.Random(seed)
    stride = size // block_count
    offsets = [index * stride + rng.randint(0, max(0, stride - _BLOCK_BYTES)) for index in range(block_count)]
    with open_text(path) as file:
        read = _read_text_blocks if _detect_format(file, path) == "text" else _read_json_blocks
        yield from _drop_blank(read(file, path, offsets), path)


def _detect_format(file: TextIO, path: Path) -> str:
    file_format = get_file_format(path.name) or "text"
    return "jsonl" if file_format == "json" and is_json_lines(file) else file_format


def _drop_blank(documents: Iterable[Document], path: Path) -> Iterator[Document]:
    is_empty = True
    for document in documents:
        if not is_blank(document):
            is_empty = False
            yield document
    if is_empty:
        raise ValueError(f"{path}: contains no text")


def _read_text(file: TextIO, _path: Path) -> Iterator[Document]:
    return iter(lambda: "".join(_read_lines(file)), "")


def _read_lines(file: TextIO) -> Iterator[str]:
    """Yield the lines of one document. A line that exceeds its size limit continues in the next document."""
    remaining = _MAX_TEXT_DOCUMENT_CHARACTERS
    for _ in range(_LINES_PER_DOCUMENT):
        line = file.readline(remaining)
        remaining -= len(line)
        yield line


def _align_to_character(file: TextIO, offset: int) -> int:
    """Return the offset of the first UTF-8 character that starts at or after byte `offset`."""
    file.buffer.seek(offset)
    prefix = file.buffer.read(3)
    continuation_bytes = bytes(range(0x80, 0xC0))
    return offset + len(prefix) - len(prefix.lstrip(continuation_bytes))


def _read_text_blocks(file: TextIO, _path: Path, offsets: list[int]) -> Iterator[Document]:
    """Yield the text of each block, without a short partial line at its start."""
    for offset in offsets:
        start = _align_to_character(file, offset)
        end = _align_to_character(file, offset + _BLOCK_BYTES)
        file.buffer.seek(start)
        block = file.buffer.read(end - start).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        yield block[block.find("\n", 0, len(block) // 2) + 1 :]


def _read_json_blocks(file: TextIO, path: Path, offsets: list[int]) -> Iterator[Document]:
    """Yield the first row, and the rows that start in each block."""
    position = 0
    for start, end in [(0, 1), *((offset, offset + _BLOCK_BYTES) for offset in offsets)]:
        if start > position:
            file.buffer.seek(start)
            # Skip the rest of a row that started before the block.
            if not file.buffer.readline(_BLOCK_BYTES).endswith(b"\n"):
                continue
            position = file.buffer.tell()
        file.buffer.seek(position)
        while position < end and (line := file.buffer.readline(MAX_ROW_CHARACTERS + 1)):
            location = f"{path}, byte {position}"
            check_row_length(len(line), location)
            yield parse_json_line(line.decode("utf-8-sig"), location)
            position += len(line)
