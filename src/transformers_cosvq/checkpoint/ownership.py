"""Which files of a destination a save may replace or delete: only those that an earlier save wrote."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.constants import REPOCARD_NAME
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..name import QUANT_METHOD
from .atomic import list_tree
from .file_names import (
    CONFIG_FILES,
    MANIFEST_NAME,
    PROCESSOR_FILES,
    is_license_file,
    is_tokenizer_file,
    is_variant_file,
    is_weight_file,
    make_license_name,
)
from .files import read_json
from .location import list_directory
from .manifest import Manifest, hash_files
from .tokenizer import load_tokenizer


class FileUpdatePlan(NamedTuple):
    written: dict[str, str]  # the name in the source of each file to write, by its name in the destination
    deleted: set[str]
    manifest: Manifest


def read_quantization_config(directory: Path) -> dict[str, Any] | None:
    """Return the stored `quantization_config` if `directory` holds a CoS-VQ checkpoint."""
    stored = _read_model_config(directory).get("quantization_config")
    return stored if isinstance(stored, dict) and stored.get("quant_method") == QUANT_METHOD else None


def check_no_adapter(destination: object, names: Collection[str]) -> None:
    if ADAPTER_CONFIG_NAME in names:
        raise FileExistsError(
            f"{destination} holds an adapter, which transformers would apply to this model; save elsewhere"
        )


def check_destination(directory: Path, is_quantized: bool) -> None:
    """Refuse to save a quantized or dequantized model where that would destroy or alter another model."""
    names = list_directory(directory)
    check_no_adapter(directory, names)
    if read_quantization_config(directory) is not None:
        return
    foreign = set(filter(is_weight_file, names))
    if CONFIG_NAME in names and "model_type" not in _read_model_config(directory):
        foreign.add(CONFIG_NAME)
    if not is_quantized:  # dense weights from an earlier save may be the source of a quantized model
        foreign -= Manifest.read(directory).find_unchanged(directory, foreign)
    if foreign:
        raise FileExistsError(
            f"{directory} holds another model ({max(foreign)}) that is not a CoS-VQ checkpoint; "
            "use another directory, or remove that model"
        )


def check_other_variants(source: Path, destination: Path, variant: str | None) -> None:
    """Refuse to replace a config that the weights of another variant in `destination` need."""
    names = [name for name in list_directory(destination) if is_weight_file(name) and ".safetensors" in name]
    stored = [read_quantization_config(directory) or {} for directory in (source, destination)]
    is_same_run = all(stored[0].get(key) == stored[1].get(key) for key in ("layers", "tables"))
    if not is_same_run and (others := [name for name in names if not is_variant_file(name, variant)]):
        raise FileExistsError(
            f"{destination} holds {others[0]}, which the config of this model cannot decode; "
            "use another directory, or remove that file"
        )


def plan_local_update(source: Path, destination: Path, variant: str | None = None) -> FileUpdatePlan:
    """Return `plan_update` for all the files of `source` and a local `destination`."""
    names = list_tree(source)
    existing = {*list_directory(destination), *(name for name in names if (destination / name).exists())}
    return plan_update(source, names, destination, existing, variant=variant)


def plan_update(
    source: Path,
    names: Collection[str],
    destination: Path,
    existing: Collection[str],
    *,
    variant: str | None = None,
    is_versioned: bool = False,
) -> FileUpdatePlan:
    """Decide which of the files `names` of `source` to write, and which of `existing` to delete.

    Args:
        destination: Holds the files `existing`, except that weights may be absent.
        is_versioned: The destination keeps a history, so a file of another model can be replaced.
    """
    manifest, stored = Manifest.read(destination), read_quantization_config(destination)
    assets = {name for name in names if not _is_model_file(name) and name != REPOCARD_NAME}
    owned = manifest.find_unchanged(destination, existing) | {MANIFEST_NAME} | (set(names) - assets)
    owned |= {
        name for name in existing if is_variant_file(name, variant) or (stored and name in CONFIG_FILES)
    }
    kept, written = set(existing) - owned, {name: name for name in names}

    has_manifest = MANIFEST_NAME in existing
    previous, checksums = manifest.written | manifest.skipped, hash_files(source, assets)
    # Without a manifest, a checkpoint's files are the user's only if it has the same original.
    is_other_model = has_manifest or (stored is not None and not _have_same_origin(source, stored))
    for group in _group_assets(assets, existing):
        new_files = {name: checksums[name] for name in group & assets}
        if not new_files or not group & kept:
            continue
        name = min(group & kept)
        if hash_files(destination, group & set(existing)) == new_files:
            is_kept = has_manifest or is_license_file(name)  # otherwise the manifest starts to list it
        elif {key: previous[key] for key in group & previous.keys()} == new_files:
            is_kept = True  # the user has edited this model's files
        elif is_license_file(name):
            if (other_name := make_license_name("ORIGINAL", name)) not in kept:
                written[other_name] = written.pop(name)
                continue
            is_kept = True
        elif not is_other_model and _is_compatible(name, source, destination):
            is_kept = True
            if is_tokenizer_file(name) and not _load_vocabulary(destination):
                group &= kept  # a chat template alone, for example
        elif is_versioned or (stored is not None and not has_manifest):
            is_kept = False
        else:
            raise FileExistsError(
                f"{destination} holds {name}, which this package did not write and which differs from "
                "this model's; use another directory, or remove that file"
            )
        kept = kept | group if is_kept else kept - group

    written = {target: name for target, name in written.items() if target not in kept}
    if read_quantization_config(source) is None:  # a quantized config identifies itself and its weights
        checksums |= hash_files(source, filter(_is_model_file, names))
    listed = {target: checksums[name] for target, name in written.items() if name in checksums}
    skipped = {name: checksums[name] for name in assets - set(written.values())}
    return FileUpdatePlan(written, set(existing) - kept - written.keys(), Manifest(listed, skipped))


def _is_model_file(name: str) -> bool:
    return name in CONFIG_FILES or is_weight_file(name)


def _read_model_config(directory: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return read_json(directory / CONFIG_NAME)
    return {}


def _group_assets(assets: set[str], existing: Collection[str]) -> list[set[str]]:
    """Return the sets of files that are kept or replaced together: the tokenizer's, and every other alone."""
    tokenizer_files = set(filter(is_tokenizer_file, {*assets, *existing}))
    return [tokenizer_files, *({name} for name in sorted(assets - tokenizer_files))]


def _have_same_origin(source: Path, stored: dict[str, Any]) -> bool:
    origin = (read_quantization_config(source) or {}).get("base_model", {})
    return "id" in origin and origin == stored.get("base_model")


def _is_compatible(name: str, source: Path, destination: Path) -> bool:
    """Return whether the user's file `name` in `destination` can serve the model in `source`."""
    if not is_tokenizer_file(name):
        return name in PROCESSOR_FILES
    vocabulary = _load_vocabulary(destination)
    return not vocabulary or _load_vocabulary(source).items() <= vocabulary.items()


def _load_vocabulary(directory: Path) -> dict[str, int]:
    with suppress(ValueError):
        return load_tokenizer(directory).get_vocab()
    return {}
