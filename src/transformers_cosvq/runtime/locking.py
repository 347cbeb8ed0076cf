"""Inter-process file locks and `fsync`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def acquire_lock(lock_file: Path, resource_name: str) -> Iterator[None]:
    """Hold `lock_file` exclusively, or raise an error that names `resource_name`.

    The lock is released if the process dies. Directories that were created for it are removed if they are
    empty.
    """
    created_directories = [directory for directory in lock_file.parents if not os.path.exists(directory)]  # noqa: PTH110  (never raises)
    lock = FileLock(lock_file, blocking=False)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise BlockingIOError(f"another run is using {resource_name}") from None
    except OSError as error:
        raise OSError(f"cannot write to {resource_name}: {error.strerror}") from error
    try:
        yield
    finally:
        with suppress(OSError):  # unlink before release: filelock then detects the stale file
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()
