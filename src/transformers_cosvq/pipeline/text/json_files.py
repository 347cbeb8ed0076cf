"""Streaming readers for JSON and JSON Lines.

Rows are parsed one at a time. A table reader would require unused fields to agree between rows, and would
convert the text "2020-01-01" to a date.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import ijson

from ...runtime.terminal import get_first_line
from .documents import Document, is_blank, parse_document

MAX_ROW_CHARACTERS = 1 << 27
_CHUNK_CHARACTERS = 1 << 16


def read_json_lines(file: TextIO, path: Path) -> Iterator[Document]:
    for line_number, line in enumerate(iter(lambda: _read_line(file), ""), 1):
        yield parse_json_line(line, f"{path}, line {line_number}")


def _read_line(file: TextIO) -> str:
    """Read one line, or just enough of it to exceed `MAX_ROW_CHARACTERS`."""
    return file.readline(MAX_ROW_CHARACTERS + 1)


def parse_json_line(line: str, location: str) -> Document:
    check_row_length(len(line), location)
    try:
        return "" if is_blank(line) else parse_document(json.loads(line), location)
    except json.JSONDecodeError as error:
        raise ValueError(f"{location}: not valid JSON Lines: {error.msg}") from error


def is_json_lines(file: TextIO) -> bool:
    """Return whether a `.json` file has one object per line, as large corpora do. Rewinds `file`."""
    if _is_array(file):
        return False
    first_line = next(filter(str.strip, iter(lambda: _read_line(file), "")), "{}")
    file.seek(0)
    return first_line.rstrip().endswith("}")


def read_json(file: TextIO, path: Path) -> Iterator[Document]:
    """Yield the documents of a JSON array, or of a single object."""
    if _is_array(file):
        for row_number, row in enumerate(_read_array(file, path), 1):
            document = parse_document(row, f"{path}, row {row_number}")
            # ijson parses floats as Decimal, which templates cannot serialize. Its `use_float` option
            # would reject 64-bit unsigned integers, even in unused fields.
            yield document if isinstance(document, str) else json.loads(json.dumps(document, default=float))
        return
    text = file.read(MAX_ROW_CHARACTERS + 1)
    check_row_length(len(text), str(path))
    try:
        yield parse_document(json.loads(text), f"{path}, row 1")
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error


def _is_array(file: TextIO) -> bool:
    prefix = file.read(_CHUNK_CHARACTERS)
    file.seek(0)
    return prefix.lstrip().startswith("[")


def _read_array(file: TextIO, path: Path) -> Iterator[Any]:
    rows = ijson.sendable_list()
    parser = ijson.items_coro(rows, "item")
    row_count = pending_length = 0
    try:
        # The parser rescans an incomplete string for every chunk. Doubling the chunk keeps the time linear.
        while chunk := file.read(max(_CHUNK_CHARACTERS, pending_length)):
            parser.send(chunk.encode())
            pending_length = 0 if rows else pending_length + len(chunk)
            row_count += len(rows)
            check_row_length(pending_length + 1, f"{path}, row {row_count + 1}")
            yield from rows
            rows.clear()
        parser.close()
    except ijson.JSONError as error:
        location = f"{path}, row {row_count + len(rows) + 1}"
        raise ValueError(f"{location}: not valid JSON: {get_first_line(error)}") from error
    yield from rows


def check_row_length(length: int, location: str) -> None:
    if length > MAX_ROW_CHARACTERS:
        raise ValueError(f"{location}: the row exceeds the limit of {MAX_ROW_CHARACTERS:,} characters")
