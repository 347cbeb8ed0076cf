"""The directory or Hub snapshot that a model was loaded from, and access to its other files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers.utils import CHAT_TEMPLATE_DIR, CONFIG_NAME

from ..runtime.terminal import get_first_line

logger = logging.getLogger(__name__)


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form of a repository id and is not a local path."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not Path(name).exists()


@dataclass(frozen=True)
class ModelLocation:
    """A source of model files.

    Attributes:
        root: A local directory or, with `repo_id`, CACHE/models--NAME/snapshots/COMMIT.
    """

    root: Path
    subfolder: str = ""
    repo_id: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"token": None}  # a pickled model must not hold an access token

    @property
    def directory(self) -> Path:
        return self.root / self.subfolder

    @property
    def name(self) -> str:
        return self.repo_id or str(self.root)

    @property
    def loading_options(self) -> dict[str, Any]:
        """The arguments with which `from_pretrained(self.name)` and `hf_hub_download` reach this location."""
        if self.repo_id is None:
            return {"subfolder": self.subfolder}
        snapshot = {"cache_dir": str(self.root.parents[2]), "revision": self.root.name}
        access = {"token": self.token, "local_files_only": self.local_files_only}
        return {"subfolder": self.subfolder, **snapshot, **access}

    def list_search_locations(self) -> list[Self]:
        """Return this location and then its root, where a tokenizer or a licence may be instead."""
        return [self, replace(self, subfolder="")] if self.subfolder else [self]

    def list_files(self) -> list[str]:
        """Return the names of the files. A subdirectory is one entry that ends in "/"."""
        if self.repo_id is not None and not self.local_files_only:
            try:
                paths = HfApi(token=self.token).list_repo_files(self.repo_id, revision=self.root.name)
            except Exception as error:  # the Hub client's connection errors share no base with OSError
                logger.warning("Cannot list %s, so only its cached files are copied: %s", self.name, error)
            else:
                prefix = f"{self.subfolder}/" if self.subfolder else ""
                names = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
                return sorted({_collapse_subdirectory(name) for name in names})
        return list_directory(self.directory)

    def fetch_file(self, name: str) -> Path:
        """Return the local path of the file `name`, after downloading it if necessary."""
        if self.repo_id is None or (self.directory / name).is_file():
            return self.directory / name
        try:
            return Path(hf_hub_download(self.repo_id, name, **self.loading_options))
        except Exception as error:
            raise OSError(f"cannot download {name} from {self.name}: {get_first_line(error)}") from error


def list_directory(directory: Path) -> list[str]:
    """Return the entries of a local directory in the form of `ModelLocation.list_files`."""
    paths = [*directory.glob("*"), *directory.glob(f"{CHAT_TEMPLATE_DIR}/*")]
    names = (path.relative_to(directory).as_posix() + "/" * path.is_dir() for path in paths if path.exists())
    return sorted(name for name in names if name != f"{CHAT_TEMPLATE_DIR}/")


def _collapse_subdirectory(name: str) -> str:
    first, separator, _ = name.partition("/")
    return name if first == CHAT_TEMPLATE_DIR else first + separator


def _find_hub_config(name: str, revision: str | None) -> str | None:
    """Download the config if the model was loaded through another `cache_dir`."""
    if not is_hub_id(name):
        return None
    if isinstance(cached := try_to_load_from_cache(name, CONFIG_NAME, revision=revision), str):
        return cached
    try:
        return hf_hub_download(name, CONFIG_NAME, revision=revision)
    except Exception as error:
        logger.warning("Cannot reach %s, so none of its files is copied: %s", name, get_first_line(error))
        return None


def locate_model(
    name: str,
    weight_files: Sequence[str] = (),
    *,
    revision: str | None = None,
    **access: Any,
) -> ModelLocation | None:
    """Return the location of the model that was loaded as `name`, or `None` if it has no files.

    Args:
        weight_files: If known, they determine the cache, the commit and the subfolder.
        revision: Otherwise, the revision of a Hub model.
        access: `token` and `local_files_only`.
    """
    is_local = bool(name) and Path(name).is_dir()
    if weight_files:
        directory = Path(weight_files[0]).absolute().parent
    elif is_local:
        directory = Path(name).absolute()
    elif config_file := _find_hub_config(name, revision):
        directory = Path(config_file).parent
    else:
        return None
    for root in (directory, *directory.parents):
        if root == Path(name).absolute() if is_local else root.parent.name == "snapshots":
            subfolder = "/".join(directory.relative_to(root).parts)
            return ModelLocation(root, subfolder, None if is_local else name, **access)
    return ModelLocation(directory)
