"""Selection of the calibration files in a directory."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .files import SUPPORTED_SUFFIXES, get_file_format

_SPLIT_WORD = re.compile(
    r"(train|training|test|testing|val|valid|validation|dev|eval|evaluation)(?:set|data)?"
)
# These words do not distinguish the splits of one dataset from those of another.
_GENERIC_WORDS = {"corpus", "data", "dataset", "of", "part", "set", "shard", "split"}
_METADATA_FILES = {
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "metadata.json",
}


@dataclass(frozen=True)
class DiscoveredFiles:
    """The result of expanding a list of paths.

    Attributes:
        paths: The files to read.
        skipped: The reason for skipping each other file of a directory.
    """

    paths: list[Path]
    skipped: dict[Path, str] = field(default_factory=dict)


def find_files(paths: Iterable[Path]) -> DiscoveredFiles:
    """Expand `paths` in the order given. The files of a directory are sorted by path."""
    selected: list[Path] = []
    skipped: dict[Path, str] = {}
    for path in paths:
        if path.is_dir():
            files = _search_directory(path)
            selected += files.paths
            skipped |= files.skipped
        elif not path.is_file():
            raise FileNotFoundError(f"{path}: no such calibration file or directory")
        elif get_file_format(path.name) is None:
            raise ValueError(
                f"{path}: calibration files must end in {SUPPORTED_SUFFIXES}, with or without .gz"
            )
        else:
            selected.append(path)
    selected_set = set(selected)
    return DiscoveredFiles(
        selected, {path: reason for path, reason in skipped.items() if path not in selected_set}
    )


def _search_directory(directory: Path) -> DiscoveredFiles:
    paths = sorted(_list_files(directory, frozenset()), key=lambda path: path.parts)
    # The model may later be evaluated on a test or validation split.
    evaluation_names = _find_evaluation_splits(
        {part for path in paths for part in path.relative_to(directory).parts}
    )
    skipped = {}
    for path in paths:
        if not get_file_format(path.name):
            skipped[path] = "unsupported file type"
        elif path.name in _METADATA_FILES:
            skipped[path] = "dataset metadata"
        elif evaluation_names.intersection(path.relative_to(directory).parts):
            skipped[path] = "test or validation split"
    if len(skipped) == len(paths):
        raise ValueError(
            f"{directory}: this directory has no {SUPPORTED_SUFFIXES} file outside a test or validation split"
        )
    return DiscoveredFiles([path for path in paths if path not in skipped], skipped)


def _list_files(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield the non-hidden files recursively, following symbolic links that do not form a cycle."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _list_files(path, ancestors | {resolved})
        elif path.is_file():
            yield path


def _find_evaluation_splits(names: set[str]) -> set[str]:
    """Return those file and directory `names` that are the test or validation counterpart of another.

    `wiki.test.txt` is the counterpart of `wiki.train.txt`, and a bare `test` of any training split.
    """
    training_datasets, candidates = set(), {}
    for name in names:
        split, dataset = _parse_split_name(name)
        # "training" is common in the titles of ordinary documents, so it counts only as the entire name.
        if split == "train" or (split == "training" and not dataset):
            training_datasets |= {dataset} if " " in name else {dataset, ()}
        elif split and split != "training":
            candidates[name] = dataset
    return {name for name, dataset in candidates.items() if dataset in training_datasets}


def _parse_split_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the last split word in `name` and its other words, without numbers and the file extension."""
    stem = re.sub(
        r"(\.(txt|text|raw|csv|tsv|parquet|arrow|(nd)?jsonl?))?(\.gz)?$", "", name, flags=re.IGNORECASE
    )
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", stem).lower())
    words = [word for word in words if word not in _GENERIC_WORDS]
    for index in reversed(range(len(words))):
        if match := _SPLIT_WORD.fullmatch(words[index]):
            return match[1], (*words[:index], *words[index + 1 :])
    return None, ()
