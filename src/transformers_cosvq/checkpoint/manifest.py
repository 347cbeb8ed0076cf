"""The list of the files that a save wrote. A file whose checksum has changed since is the user's."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from .checksums import hash_file
from .file_names import MANIFEST_NAME
from .files import read_json, write_json


@dataclass(frozen=True)
class Manifest:
    """Checksums by file name. The names are untrusted.

    Attributes:
        written: The files that the save wrote.
        skipped: The model's files that it did not write, because the destination had the user's.
    """

    written: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Return an empty manifest if `directory` has no valid one."""
        try:
            stored = read_json(directory / MANIFEST_NAME)
            return cls(dict(stored["written"]), dict(stored["skipped"]))
        except (OSError, ValueError, KeyError, TypeError):
            return cls()

    def write(self, directory: Path) -> None:
        write_json(directory / MANIFEST_NAME, asdict(self), sort_keys=True)

    def find_unchanged(self, directory: Path, names: Iterable[str]) -> set[str]:
        """Return those of the files `names` of `directory` that are as the save wrote them."""
        checksums = hash_files(directory, (name for name in names if name in self.written))
        return {name for name, checksum in checksums.items() if checksum == self.written[name]}


def hash_files(directory: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: hash_file(directory / name) for name in names if (directory / name).is_file()}
