"""The output of `cosvq quantize`, and its temporary files.

Only entries named `cosvq-*` are written or removed. The lock is in `OUTPUT.partial`. So are the store and
the converted source, unless `--work-dir` moves them.
"""

import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..runtime.distributed import DistributedContext
from ..runtime.locking import acquire_lock
from ..runtime.store import BLOCKS, get_store_path, remove_disk_store
from .assets import Assets
from .atomic import STAGING_NAME, open_transaction
from .ownership import check_destination, plan_local_update, read_quantization_config


def check_save(directory: Path, assets: Assets) -> None:
    """Raise now the errors that saving a quantized model with these `assets` would raise."""
    with open_transaction(directory) as transaction:
        check_destination(directory, is_quantized=True)
        assets.write(transaction.staged)
        plan_local_update(transaction.staged, directory)


class OutputDirectory:
    def __init__(self, name: str, overwrite: bool) -> None:
        self.path, self.overwrite = Path(name).expanduser().resolve(), overwrite
        self.workspace = self.path.parent / f"{self.path.name}.partial"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold an exclusive lock on the output for the duration of the run."""
        try:
            with acquire_lock(self.workspace / "cosvq-output.lock", f"the output {self.path}"):
                yield
        finally:
            with suppress(OSError):  # it stays if it holds a run to resume
                self.workspace.rmdir()

    def check_destination(self) -> None:
        """Refuse an output that is not empty, unless it is a checkpoint to overwrite."""
        with open_transaction(self.path):
            if all(path.name.startswith(STAGING_NAME) for path in self.path.glob("*")):
                return
            if read_quantization_config(self.path) is None:
                raise FileExistsError(
                    f"the output {self.path} is neither empty nor a CoS-VQ checkpoint; choose another"
                )
            if not self.overwrite:
                raise FileExistsError(f"the output {self.path} holds a model; pass --overwrite to replace it")

    def contains(self, name: str | os.PathLike[str]) -> bool:
        return Path(name).expanduser().resolve().is_relative_to(self.path)

    @contextmanager
    def open_offload_directory(
        self, work_dir: str | os.PathLike[str], distributed: DistributedContext
    ) -> Iterator[Path]:
        """Yield a directory for the weights that transformers converts. Success also removes the store."""
        store_path = get_store_path(work_dir, distributed.rank)
        converted = store_path.with_name(
            f"cosvq-source-{zlib.crc32(bytes(self.path)):08x}-{distributed.rank}"
        )
        is_new = not store_path.parent.exists()
        try:
            yield converted
            distributed.gather(None)  # the model is saved
            remove_disk_store(store_path)
        finally:
            shutil.rmtree(converted, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    store_path.parent.rmdir()
            if distributed.is_main_process and (store_path / BLOCKS).exists():
                print(f"cosvq: the finished blocks are kept in {store_path.parent}", file=sys.stderr)
        distributed.gather(None)  # the main process removes their common directory
