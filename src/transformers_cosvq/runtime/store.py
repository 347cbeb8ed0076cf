"""Key-value stores for a run's activations and results: in memory, or in a directory for resuming.

A value is a pytree of tensors and JSON scalars, and is loaded on the CPU. A key is a path: `streams/3/0`.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils import _pytree as pytree

from .locking import acquire_lock, sync_file

CALIBRATION, BLOCKS, DISTILLATION = "calibration", "blocks", "distillation"
_IDENTITY = "identity"
_TEMPORARY_FILE = "unfinished"


class MemoryStore:
    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def save(self, key: str, value: Any) -> None:
        self._values[key] = pytree.tree_map_only(Tensor, Tensor.cpu, value)

    def load(self, key: str) -> Any:
        """Return the value, which the caller must not modify in place."""
        return self._values[key]

    def evict(self, key: str) -> None:
        """Drop a value that only a resumed run would read."""
        del self._values[key]

    def discard(self, prefix: str) -> None:
        """Remove the key `prefix` and all keys under `prefix/`."""
        self._values = {
            key: value for key, value in self._values.items() if not f"{key}/".startswith(f"{prefix}/")
        }


class DiskStore:
    """The methods of `MemoryStore`, with one safetensors file per key. Writes are atomic and durable."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __contains__(self, key: str) -> bool:
        return self._get_file(key).exists()

    def save(self, key: str, value: Any) -> None:
        leaves, structure = pytree.tree_flatten(value)
        tensors = {
            # safetensors cannot save tensors that share memory.
            str(index): leaf.detach().contiguous().to("cpu", copy=True)
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor)
        }
        metadata = {
            "structure": pytree.treespec_dumps(structure),
            "scalars": json.dumps([None if isinstance(leaf, Tensor) else leaf for leaf in leaves]),
        }
        file, temporary_file = self._get_file(key), self.path / _TEMPORARY_FILE
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, temporary_file, metadata)
            sync_file(temporary_file)
            temporary_file.replace(file)
        except (OSError, SafetensorError) as error:
            raise OSError(f"cannot write to the work directory {self.path}: {error}") from error

    def load(self, key: str) -> Any:
        # A mapped tensor has another alignment than a new one, which changes a matrix product's rounding.
        return pytree.tree_map_only(Tensor, Tensor.clone, self.load_mapped(key))

    def load_mapped(self, key: str) -> Any:
        """Return the value with memory-mapped tensors."""
        try:
            with safe_open(self._get_file(key), "pt") as file:
                structure, leaves = file.metadata()["structure"], json.loads(file.metadata()["scalars"])
                for index in file.keys():  # noqa: SIM118  (not a mapping)
                    leaves[int(index)] = file.get_tensor(index)
        except (FileNotFoundError, SafetensorError) as error:
            raise ValueError(f"{self.path} is corrupt at {key} ({error}); remove it to restart") from error
        return pytree.tree_unflatten(leaves, pytree.treespec_loads(structure))

    def evict(self, key: str) -> None:
        """Keep the file, since a resumed run reads it."""

    def discard(self, prefix: str) -> None:
        self._get_file(prefix).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path / prefix)

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.rglob("*.safetensors"))

    def _get_file(self, key: str) -> Path:
        return self.path / f"{key}.safetensors"


type Store = MemoryStore | DiskStore


def get_store_path(work_dir: str | os.PathLike[str], rank: int) -> Path:
    """Return the subdirectory of `work_dir` that process `rank` writes to and removes."""
    return Path(work_dir).expanduser().absolute() / f"cosvq-work-{rank}"


@contextmanager
def open_disk_store(path: Path, identity: Mapping[str, Any]) -> Iterator[DiskStore]:
    """Lock and open the store at `path`.

    `identity` holds all that the result depends on, keyed by the names that an error shows. A store with
    another identity is refused if it holds a finished block, and is otherwise emptied.
    """
    store, identity = DiskStore(path), json.loads(json.dumps(identity))
    with acquire_lock(path.with_suffix(".lock"), f"the work directory {path.parent}"):
        stored_identity = json.loads(store.load(_IDENTITY)) if _IDENTITY in store else {}
        if changed := [name for name, value in identity.items() if stored_identity.get(name, value) != value]:
            if any(path.glob(f"{BLOCKS}/*")):
                raise ValueError(
                    f"{path.parent} holds a run that differs in its {' and '.join(changed[:3])}; "
                    f"repeat that run's settings and inputs to resume it, or remove {path} to restart"
                )
            stored_identity = {}
        if not stored_identity:
            remove_disk_store(path)
        path.mkdir(mode=0o700, exist_ok=True)  # it will hold the user's text, as tokens
        try:
            store.save(_IDENTITY, json.dumps(stored_identity | identity))
            yield store
        finally:
            if {file.stem for file in path.glob("*")} <= {_IDENTITY, _TEMPORARY_FILE}:
                remove_disk_store(path)


def remove_disk_store(path: Path) -> None:
    """Remove the identity first, so that no run resumes from a partly removed store."""
    with suppress(FileNotFoundError):
        DiskStore(path).discard(_IDENTITY)
        shutil.rmtree(path)
