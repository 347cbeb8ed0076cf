"""The one save path, behind `save_pretrained`, `push_to_hub`, `cosvq quantize` and optimum."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from huggingface_hub.constants import REPOCARD_NAME
from safetensors import SafetensorError

from ...checkpoint.assets import Assets
from ...checkpoint.atomic import list_tree, open_transaction
from ...checkpoint.checksums import write_checksum
from ...checkpoint.file_names import MANIFEST_NAME, is_tokenizer_file
from ...checkpoint.files import summarize_directory
from ...checkpoint.ownership import check_destination, check_other_variants, plan_local_update
from ...config import SavedConfig
from ...publishing.cards import build_card, has_generated_card, write_card
from ...publishing.hub import Repository
from ...runtime.terminal import escape_control_characters
from .placement import get_offload_index

logger = logging.getLogger(__name__)


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> None:
    """Save as transformers does, but atomically, and with the tokenizer, the other assets and a card."""
    if _saves_only_adapter(model):
        arguments = save_directory, is_main_process, state_dict, push_to_hub, max_shard_size, variant, token
        model.cosvq_base_class.save_pretrained(model, *arguments, **options)
        return
    if not model.should_save_on_this_rank(is_main_process):
        return
    directory = Path(save_directory).resolve()
    _save_model(
        model, directory, state_dict=state_dict, max_shard_size=max_shard_size, variant=variant, **options
    )
    if push_to_hub:
        target = {key: options[key] for key in ("private", "revision", "create_pr") if key in options}
        repository = _open_repository(model, options.get("repo_id") or directory.name, token=token, **target)
        tags, message = model.model_tags or [], options.get("commit_message")
        repository.upload(directory, variant=variant, tags=tags, commit_message=message)


def push_to_hub(
    model: Any,
    repo_id: str,
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    max_shard_size: int | str = "50GB",
    tags: list[str] | str | None = None,
    **target: Any,
) -> CommitInfo:
    """Upload what `save_pretrained` writes. `target` holds the arguments of `Repository`."""
    commit: dict[str, Any] = {"commit_message": commit_message, "commit_description": commit_description}
    tags = [tags] if isinstance(tags, str) else tags or []
    if _saves_only_adapter(model):
        push = model.cosvq_base_class.push_to_hub
        return push(model, repo_id, max_shard_size=max_shard_size, tags=tags, **commit, **target)
    repository = _open_repository(model, repo_id, **target)
    with tempfile.TemporaryDirectory() as temporary:
        _save_model(model, Path(temporary), max_shard_size=max_shard_size)
        return repository.upload(Path(temporary), tags=[*(model.model_tags or []), *tags], **commit)


def _save_model(model: Any, directory: Path, variant: str | None = None, **options: Any) -> None:
    is_quantized = _get_saved_config(model) is not None
    _check_not_in_use(model, directory)
    with open_transaction(directory) as transaction:
        check_destination(directory, is_quantized)
        staged = transaction.staged
        _write_files(model, staged, variant=variant, **options)
        check_other_variants(staged, directory, variant)
        if is_quantized and not variant:
            _stage_card(staged, directory)
        update = plan_local_update(staged, directory, variant)
        for target, name in update.written.items():
            (staged / name).rename(staged / target)
        update.manifest.write(staged)
        stale_card = {REPOCARD_NAME} if not is_quantized and has_generated_card(directory) else set()
        transaction.commit([*update.written, MANIFEST_NAME], update.deleted | stale_card)


def _write_files(model: Any, directory: Path, **options: Any) -> None:
    # A model that was built by calling the patched class has no assets.
    assets = model.get_cosvq_assets() if hasattr(model, "get_cosvq_assets") else Assets()
    try:
        model.cosvq_base_class.save_pretrained(model, directory, **options)
    except SafetensorError as error:  # a full disk, for example
        raise OSError(f"cannot write the weights: {error}") from error
    for file in directory.glob("*.safetensors"):
        write_checksum(file)
    assets.write(directory)
    if not any(map(is_tokenizer_file, list_tree(directory))):
        logger.warning("This model's checkpoint had no tokenizer, so save or push one yourself.")


def _stage_card(staged: Path, directory: Path) -> None:
    try:
        write_card(directory, build_card(staged, summarize_directory(staged)), staged)
    except ValueError as error:
        logger.warning("The model is saved without a card: %s", escape_control_characters(error))


def _open_repository(model: Any, repo_id: str, **target: Any) -> Repository:
    return Repository(repo_id, is_quantized=_get_saved_config(model) is not None, **target)


def _get_saved_config(model: Any) -> SavedConfig | None:
    config = getattr(model.config, "quantization_config", None)
    return config if isinstance(config, SavedConfig) else None


def _check_not_in_use(model: Any, directory: Path) -> None:
    """An offloaded model reopens its weight files by name, so they must not be replaced."""
    files = {entry.get("safetensors_file") for entry in get_offload_index(model).values()} - {None}
    if directory in {Path(file).parent.resolve() for file in files}:
        raise ValueError(
            f"this model reads its offloaded weights from {directory}; save it to another directory"
        )


def _saves_only_adapter(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)
