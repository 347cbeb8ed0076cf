"""Checksums in the metadata of each weight file, over its bytes and over the specs that decode them.

They are not in `config.json`, which other programs rewrite: there they could outlive the files they describe.
"""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import xxhash

from ..config import SavedConfig

FILE_KEY, SPECS_KEY = "cosvq_file_xxh128", "cosvq_specs_xxh128"
VERIFY_VARIABLE = "COSVQ_VERIFY_CHECKSUMS"
_PLACEHOLDER = "0" * 32
_BUFFER_BYTES = 1 << 18  # stays in the L2 cache between the read and the hash


def hash_specs(config: SavedConfig) -> str:
    """Hash `config.layers` and `config.tables`. Rewriting 2.0 as 2 does not change the result."""
    specs = json.loads(json.dumps({"layers": config.layers, "tables": config.tables}), parse_int=float)
    return xxhash.xxh3_128_hexdigest(json.dumps(specs, sort_keys=True, separators=(",", ":")).encode())


def build_metadata(config: SavedConfig) -> dict[str, str]:
    """Return the safetensors metadata of a new weight file, which `write_checksum` completes."""
    return {FILE_KEY: _PLACEHOLDER, SPECS_KEY: hash_specs(config)}


def write_checksum(path: Path) -> None:
    """Overwrite the placeholder in the header of `path`, if there is one, with the checksum of the file."""
    with path.open("rb+") as file:
        header = _sort_metadata(_read_header(file))
        if match := _find_entry(header, FILE_KEY):
            checksum = _hash_contents(header, match, file)
            file.seek(0)
            file.write(header[: match.start(1)] + checksum + header[match.end(1) :])


def verify_files(paths: Iterable[str | Path], specs_checksum: str) -> None:
    """Raise a `ValueError` if a file differs from its checksums. A file without checksums passes."""
    if os.environ.get(VERIFY_VARIABLE) == "0":
        return
    for path in map(Path, paths):
        with path.open("rb") as file:
            header = _read_header(file)
            if (match := _find_entry(header, SPECS_KEY)) and match[1] != specs_checksum.encode():
                raise ValueError(
                    f"{path} was saved with other layers or tables than those in config.json (checksum "
                    "mismatch); the config was edited, or the files are from different checkpoints"
                )
            match = _find_entry(header, FILE_KEY)
            if (
                match
                and match[1] != _PLACEHOLDER.encode()
                and match[1] != _hash_contents(header, match, file)
            ):
                raise ValueError(f"{path} is damaged (checksum mismatch); download or copy it again")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return _hash_stream(b"", file)


def _read_header(file: BinaryIO) -> bytes:
    """Read the length and the JSON header of a file that safetensors has already accepted."""
    length = file.read(8)
    return length + file.read(int.from_bytes(length, "little"))


def _sort_metadata(header: bytes) -> bytes:
    """safetensors writes the entries in random order, so that equal models would give different files."""
    entries = rb'(?<="__metadata__":\{)[^}]*'
    return re.sub(entries, lambda match: b",".join(sorted(match[0].split(b","))), header, count=1)


def _find_entry(header: bytes, key: str) -> re.Match[bytes] | None:
    return re.search(rb'"%s"\s*:\s*"([^"]*)"' % key.encode(), header)


def _hash_contents(header: bytes, entry: re.Match[bytes], file: BinaryIO) -> bytes:
    unsealed = header[: entry.start(1)] + _PLACEHOLDER.encode() + header[entry.end(1) :]
    return _hash_stream(unsealed, file).encode()


def _hash_stream(prefix: bytes, file: BinaryIO) -> str:
    digest = xxhash.xxh3_128(prefix)
    while chunk := file.read(_BUFFER_BYTES):
        digest.update(chunk)
    return digest.hexdigest()
