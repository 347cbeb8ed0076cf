"""Locate and read the results: one JSON file per model and entry."""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "benchmarks" / "scoreboard"

Result = dict[str, Any]


def get_short_name(model: str) -> str:
    return Path(model).name


def get_result_path(directory: Path, model: str, name: str) -> Path:
    return directory / get_short_name(model) / f"{name}.json"


def read_results(directory: Path) -> dict[str, list[Result]]:
    """Return each model's results, sorted by bits per weight."""
    results = [json.loads(path.read_text()) for path in sorted(directory.glob("*/*.json"))]
    if not results:
        raise ValueError(f"{directory} holds no results")
    by_model: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: (result["model"], result["bits_per_weight"])):
        by_model.setdefault(result["model"], []).append(result)
    for model, group in by_model.items():
        if any(result["evaluation"] != group[0]["evaluation"] for result in group):
            raise ValueError(f"the results for {model} were not all scored on the same text")
    return by_model
