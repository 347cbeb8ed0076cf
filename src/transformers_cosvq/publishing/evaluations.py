"""Results of `cosvq eval`, kept in a checkpoint's `config.json` so that every later card has them."""

import hashlib
import os
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME

from ..checkpoint.files import read_json, summarize_directory, write_json
from ..checkpoint.location import is_hub_id
from ..evaluation.corpora import CORPORA
from ..evaluation.tables import METRICS
from .cards import build_card, write_card

Report = dict[str, Any]
_SCORES = {*METRICS, *(f"{key}_interval" for key in METRICS), "tokens", "windows", "seq_len"}


def check_card_writable(directory: Path) -> None:
    if not directory.is_dir():
        raise ValueError(
            f"--update-card needs a directory, not {directory}; fetch it with `hf download --local-dir`"
        )
    build_card(directory, summarize_directory(directory))
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"cannot write to {directory}: Permission denied")


def build_text_entries(report: Report, file: Path | None, name: str | None) -> dict[str, Any]:
    """Return the entry for a text `report`. `file` is identified by its hash and `name`, never its path."""
    if file is None:
        key = report["text"]
        text = {"dataset": key, "name": name or CORPORA[key].title}
    else:
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        key, text = digest[:16], {"sha256": digest, "name": name or "Text that the author supplied"}
    scores = {metric: value for metric, value in report.items() if metric in _SCORES}
    return {f"text:{key}": text | {"scores": scores} | _describe_setup(report)}


def build_task_entries(report: Report, limit: int | None, own_tasks: bool) -> dict[str, Any]:
    entries = {}
    for task, result in report["tasks"].items():
        entry = {"task": task, "limit": limit, "own_tasks": own_tasks} | result | _describe_setup(report)
        if "reference_tasks" in report:
            entry["reference_metrics"] = report["reference_tasks"][task]["metrics"]
        entries[f"task:{task}"] = entry
    return entries


def _describe_setup(report: Report) -> dict[str, Any]:
    reference = report["reference"]
    if reference and not is_hub_id(reference):
        reference = "REFERENCE"
    return {"reference": reference, "dtype": report["dtype"]}


def save_evaluations(directory: Path, entries: dict[str, Any]) -> None:
    """Store `entries` in the config, replacing those for the same text or task, and rewrite the card."""
    config = read_json(directory / CONFIG_NAME)
    config["quantization_config"].setdefault("evaluations", {}).update(entries)
    write_json(directory / CONFIG_NAME, config, sort_keys=True)
    write_card(directory, build_card(directory, summarize_directory(directory)))
