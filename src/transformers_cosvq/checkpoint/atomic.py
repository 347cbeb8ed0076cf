"""Replacing several files of a directory as one transaction.

New files are written to a staging directory on the same file system, and then renamed. `config.json`
is removed first and added last, so a mixture of two checkpoints never loads. The old files stay in the
staging directory until the end: an error restores them at once, and after a kill the next transaction does.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers.utils import CONFIG_NAME

from ..runtime.locking import acquire_lock, sync_file

STAGING_NAME = ".cosvq-staging"


class Transaction:
    """Write the files into `staged`, and then call `commit`."""

    def __init__(self, directory: Path, staging: Path) -> None:
        self.directory, self._staging = directory, staging
        self.staged, self._backup, self._journal = staging / "new", staging / "old", staging / "journal.json"

    def commit(self, written: Collection[str], deleted: Collection[str]) -> None:
        """Install the staged files `written`, which include `config.json`, and remove `deleted`."""
        mode = self.staged.stat().st_mode & 0o666
        for name in written:
            with suppress(OSError):  # some file systems have no modes
                (self.staged / name).chmod(mode)  # safetensors creates files with mode 0o600
            sync_file(self.staged / name)
        if not self.directory.exists():
            self.staged.rename(self.directory)
            return
        self._journal.write_text(json.dumps(list(written)), encoding="utf-8")
        sync_file(self._journal)
        replaced = [name for name in {*written, *deleted} if os.path.lexists(self.directory / name)]
        _move_files(reversed(_sort_config_last(replaced)), self.directory, self._backup)
        _move_files(_sort_config_last(written), self.staged, self.directory)

    def close(self) -> None:
        """Undo a commit that did not finish, and remove the staging directory."""
        if self._journal.exists() and (self.staged / CONFIG_NAME).exists():
            with suppress(json.JSONDecodeError):  # an incomplete journal precedes every rename
                moved = set(json.loads(self._journal.read_bytes())) - set(list_tree(self.staged))
                # The intersection also keeps a forged journal inside the directory.
                _move_files(moved & set(list_tree(self.directory)), self.directory, self.staged)
            self._journal.unlink()
        if (self.staged / CONFIG_NAME).exists():
            _move_files(_sort_config_last(list_tree(self._backup)), self._backup, self.directory)
        shutil.rmtree(self._staging, ignore_errors=True)


@contextmanager
def open_transaction(directory: Path) -> Iterator[Transaction]:
    """Lock `directory`, which need not exist, against other transactions."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is not a directory")
    # Inside an existing directory, since it may be a mount point or have a read-only parent.
    child_path, sibling_path = directory / STAGING_NAME, directory.parent / f".{directory.name}{STAGING_NAME}"
    staging = child_path if directory.exists() else sibling_path
    if any(path.is_symlink() for path in (staging, *staging.glob("*"))):
        raise ValueError(f"{staging} holds a symbolic link; remove it")
    with acquire_lock(staging.with_name(f"{staging.name}.lock"), f"the directory {directory}"):
        transaction = Transaction(directory, staging)
        transaction.close()
        try:
            transaction.staged.mkdir(parents=True)
            yield transaction
        finally:
            transaction.close()


def list_tree(root: Path) -> list[str]:
    """Return the relative paths of all files under `root`."""
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if not path.is_dir())


def _sort_config_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == CONFIG_NAME, name))


def _move_files(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(destination / name)
