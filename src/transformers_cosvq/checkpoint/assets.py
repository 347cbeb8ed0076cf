"""The files that are saved beside the weights: tokenizer, processor, licence terms and model code."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_imports
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import CONFIG_NAME

from .file_names import PROCESSOR_FILES, is_license_file, is_tokenizer_file
from .files import read_json
from .location import ModelLocation

MAX_ASSET_BYTES = 1 << 28
_CLASS_REFERENCE = re.compile(r"(\w+)\.\w+")  # "repo--module.Class" is fetched from that repository


@dataclass
class Assets:
    """Files are copied as bytes, because most processors need libraries that quantizing does not."""

    files: dict[str, bytes] = field(default_factory=dict)
    tokenizer: PreTrainedTokenizerBase | None = None

    def write(self, directory: Path) -> None:
        """Write everything into `directory`, except files that are already there."""
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(directory)
        for name, content in self.files.items():
            if not (path := directory / name).exists():
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)


def read_assets(location: ModelLocation, *, with_tokenizer: bool, with_processor: bool) -> dict[str, bytes]:
    """Return the contents of the assets in `location`, or else in its root, by file name."""
    files: dict[str, bytes] = {}
    for candidate in location.list_search_locations():
        names = select_assets(
            candidate, with_tokenizer and not any(map(is_tokenizer_file, files)), with_processor
        )
        files = {name: _read_asset(candidate, name) for name in names if name not in files} | files
    return files


def select_assets(location: ModelLocation, with_tokenizer: bool, with_processor: bool) -> list[str]:
    available = location.list_files()
    names = [
        name
        for name in available
        if is_license_file(name)
        or (with_tokenizer and is_tokenizer_file(name))
        or (with_processor and name in PROCESSOR_FILES)
    ]
    return [*names, *_find_code_files(location, available)]


def _read_asset(location: ModelLocation, name: str) -> bytes:
    path = location.fetch_file(name)
    if (size := path.stat().st_size) > MAX_ASSET_BYTES:
        raise ValueError(f"{name} of {location.name} has {size:,} bytes; the limit is {MAX_ASSET_BYTES:,}")
    return path.read_bytes()


def _find_code_files(location: ModelLocation, available: Collection[str]) -> list[str]:
    """Return the modules that an `auto_map` names and those that they import. No other script is copied."""
    configs = [name for name in (CONFIG_NAME, TOKENIZER_CONFIG_FILE, *PROCESSOR_FILES) if name in available]
    if not any(name.endswith(".py") for name in available):
        return []
    pending = [module for name in configs for module in _list_auto_map_modules(location.fetch_file(name))]
    code_files: list[str] = []
    while pending:
        if (name := f"{pending.pop()}.py") in available and name not in code_files:
            code_files.append(name)
            pending += get_relative_imports(location.fetch_file(name))
    return code_files


def _list_auto_map_modules(config_file: Path) -> Iterator[str]:
    auto_map = read_json(config_file).get("auto_map")
    for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
        # A tokenizer's entry lists a slow and a fast class.
        for reference in entry if isinstance(entry, list) else [entry]:
            if match := _CLASS_REFERENCE.fullmatch(str(reference)):
                yield match[1]
