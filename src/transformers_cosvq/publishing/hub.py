"""Uploading a checkpoint, its tokenizer and its card to the Hub in one commit."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.constants import REPOCARD_NAME
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..checkpoint.assets import select_assets
from ..checkpoint.atomic import list_tree
from ..checkpoint.file_names import (
    CONFIG_FILES,
    MANIFEST_NAME,
    is_tokenizer_file,
    is_variant_file,
    is_weight_file,
)
from ..checkpoint.files import list_weight_files, summarize_directory
from ..checkpoint.location import ModelLocation
from ..checkpoint.manifest import Manifest
from ..checkpoint.ownership import check_no_adapter, plan_update, read_quantization_config
from ..checkpoint.quality import get_quality_error
from ..config import SavedConfig
from .cards import build_card, has_generated_card, is_generated, merge_cards, read_card

logger = logging.getLogger(__name__)


class Repository:
    """A Hub model repository. The constructor creates it and checks write access.

    Args:
        revision: The branch, which is created on upload if it does not exist.
        create_pr: Open a pull request, which needs no write access.
        is_quantized: If not, the upload may replace dense weights that this package uploaded.
    """

    def __init__(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        is_quantized: bool = True,
    ) -> None:
        self.api = HfApi(token=True if token is None else token)  # `True` raises unless logged in
        self.id = self.api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        self.revision, self.create_pr = revision, create_pr
        if not create_pr:
            self.api.auth_check(self.id, write=True)
        # `create_repo` leaves an existing repository as visible as it is.
        if private and not self.api.model_info(self.id).private:
            raise ValueError(f"{self.id} exists and is public; make it private first, or choose another name")
        has_revision = revision is None or self.api.revision_exists(self.id, revision)
        self._needs_branch = not has_revision
        existing = self.api.list_repo_files(self.id, revision=revision if has_revision else None)
        check_no_adapter(self.id, existing)
        is_earlier_save = not is_quantized and MANIFEST_NAME in existing
        if not (create_pr or is_earlier_save) and revision in (None, "main"):
            self._check_no_other_model(existing)

    def _check_no_other_model(self, existing: Sequence[str]) -> None:
        if CONFIG_NAME in existing and any(map(is_weight_file, existing)):
            snapshot = Path(self.api.hf_hub_download(self.id, CONFIG_NAME)).parent
            if read_quantization_config(snapshot) is None:
                raise FileExistsError(
                    f"{self.id} holds another model that is not a CoS-VQ checkpoint; "
                    "choose another repository or a branch"
                )

    def list_files(self) -> list[str]:
        return self.api.list_repo_files(self.id, revision=self.revision)

    def upload(
        self,
        directory: Path,
        *,
        variant: str | None = None,
        overwrite: bool = False,
        tags: Sequence[str] = (),
        commit_message: str | None = None,
        commit_description: str | None = None,
    ) -> CommitInfo:
        """Upload the model in `directory` and its card, and no other file of it, in one commit.

        Args:
            overwrite: Also replace files that the user edited in the repository.
        """
        stored = read_quantization_config(directory)
        if is_quantized := stored is not None:
            check_upload_quality(SavedConfig.from_dict(stored).held_out)
        if self.revision is not None and self._needs_branch:
            self.api.create_branch(self.id, branch=self.revision, exist_ok=True)
        names, existing = list_checkpoint_files(directory, variant), self.list_files()
        with tempfile.TemporaryDirectory() as temporary:
            mirror, staged = Path(temporary, "mirror"), Path(temporary, "staged")
            self._download_small_files(mirror, existing, names)
            forced = {name for name in existing if overwrite and (name in names or is_tokenizer_file(name))}
            update = plan_update(
                directory, names, mirror, set(existing) - forced, variant=variant, is_versioned=True
            )
            sources = {target: directory / name for target, name in update.written.items()}
            # The user's files in `directory` stay the user's in the repository.
            owned = Manifest.read(directory).find_unchanged(directory, names)
            listed = {
                target: checksum
                for target, checksum in update.manifest.written.items()
                if update.written[target] in owned
            }
            replace(update.manifest, written=listed).write(staged)
            deleted = (update.deleted | forced) - {MANIFEST_NAME, *sources}
            if is_quantized and not variant:
                self._stage_card(directory, mirror, staged, tags)
            elif not is_quantized and has_generated_card(mirror):
                deleted |= {REPOCARD_NAME}
            sources |= {path.name: path for path in staged.iterdir()}
            return self.api.create_commit(
                self.id,
                [
                    *(CommitOperationAdd(name, path) for name, path in sources.items()),
                    *(CommitOperationDelete(name) for name in sorted(deleted)),
                ],
                commit_message=commit_message or ("Upload CoS-VQ model" if is_quantized else "Upload model"),
                commit_description=commit_description,
                revision=self.revision,
                create_pr=self.create_pr,
            )

    def _download_small_files(self, mirror: Path, existing: Sequence[str], names: Sequence[str]) -> None:
        """Download the files of `existing` that `plan_update` and the card need."""

        def download(selected: set[str]) -> None:
            for name in selected.intersection(existing):
                if not is_weight_file(name) and not (mirror / name).exists():
                    self.api.hf_hub_download(self.id, name, revision=self.revision, local_dir=mirror)

        download({MANIFEST_NAME, CONFIG_NAME, REPOCARD_NAME})
        download({*names, *Manifest.read(mirror).written, *filter(is_tokenizer_file, existing)})

    def _stage_card(self, directory: Path, mirror: Path, staged: Path, tags: Sequence[str]) -> None:
        """Prefer the user's card in `directory`, then the user's card on the Hub, then a generated one."""
        local, remote = (read_card(root / REPOCARD_NAME) for root in (directory, mirror))
        target = staged / REPOCARD_NAME
        if local is None or not is_generated(local):
            target.write_bytes((directory / REPOCARD_NAME).read_bytes())
        elif remote is None or not is_generated(remote):
            logger.warning("README.md of %s is user-edited, so its metrics are not updated.", self.id)
            if remote is not None and tags:
                merge_cards(remote, [], tags).save(target)
        else:
            card = build_card(directory, summarize_directory(directory), self.id, self.revision)
            merge_cards(card, [remote, local], tags).save(target)


def check_upload_quality(held_out: dict[str, float]) -> None:
    if message := get_quality_error(held_out):
        raise ValueError(f"nothing is uploaded: {message}")


def list_checkpoint_files(directory: Path, variant: str | None = None) -> list[str]:
    """Return the names of the model's weights, configs and assets, without the user's other files."""
    present = list_tree(directory)
    if variant:
        weights = [name for name in present if is_variant_file(name, variant)]
    else:
        weights = [path.name for path in list_weight_files(directory)]
        weights += [] if SAFE_WEIGHTS_NAME in weights else [SAFE_WEIGHTS_INDEX_NAME]
    configs = [name for name in CONFIG_FILES if (directory / name).exists()]
    assets = select_assets(ModelLocation(directory), with_tokenizer=True, with_processor=True)
    manifest = Manifest.read(directory).written
    written = [name for name in present if name in manifest]
    return sorted({*weights, *configs, *assets, *written})
