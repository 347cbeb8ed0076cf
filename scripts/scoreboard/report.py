"""Redraw docs/scoreboard.png and rewrite the marked regions of docs/benchmarks.md from the results.

python -m scripts.scoreboard.report
"""

import argparse
import json
import re
from pathlib import Path

from ..ablations import format_ablation_table
from ..markdown_tables import format_markdown_table
from ..paper_protocol import ZERO_SHOT
from .plot import save_plot
from .results import RESULTS, ROOT, Result, get_short_name, read_results


def format_score_row(result: Result) -> list[str]:
    scores = result["scores"]
    low, high = scores["kl_interval"]
    return [
        f"`{result['name']}`",
        f"{result['bits_per_weight']:.3f}",
        f"{scores['kl']:.3f}",
        f"{low:.3f} to {high:.3f}",
        f"{scores['kl_p99']:.2f}",
        f"{scores['top1']:.1%}",
        f"{scores['perplexity']:,.1f}",
        f"{result['cpu_seconds']:,.0f}",
    ]


def format_model_section(model: str, results: list[Result]) -> str:
    header = ["Entry", "Bits", "KL", "95% interval", "KL p99", "Top-1", "Perplexity", "CPU s"]
    parts = [
        f"#### {get_short_name(model)}",
        f"The original, `{model}`, has perplexity {results[0]['scores']['reference_perplexity']:.2f}.",
        format_markdown_table(header, "lrrrrrrr", [format_score_row(result) for result in results]),
    ]
    by_tokens: dict[str, list[str]] = {}
    for result in results:
        by_tokens.setdefault(result["calibration"]["sha256"], []).append(result["name"])
    if len(by_tokens) > 1:
        _, *minority_groups = sorted(by_tokens.values(), key=len, reverse=True)
        groups = "; ".join(map(_format_names, minority_groups))
        parts.append(f"Calibrated on different tokens than the other entries: {groups}.")
    return "\n\n".join(parts)


def format_settings_table(results: list[Result]) -> str:
    """Return a table with each method's package and the settings that all its entries share."""
    by_method: dict[tuple[str, str], list[dict[str, object]]] = {}
    for result in results:
        package, version = next(iter(result["versions"].items()))
        by_method.setdefault((result["method"], f"{package} {version}"), []).append(result["settings"])
    rows = []
    for (method, package), (first, *others) in sorted(by_method.items()):
        shared = [item for item in first.items() if all(item in other.items() for other in others)]
        rows.append([method, package, _format_names([f"{key}={value}" for key, value in shared])])
    return format_markdown_table(["Method", "Package", "Shared settings"], "lll", rows)


def format_task_table(directory: Path) -> str:
    """Return a table with a row per result file of `scripts/paper_protocol.py`, the original's first."""
    paths = sorted(directory.glob("*/*.json"), key=lambda path: (path.parent, path.stem != "original", path))
    results = {f"{path.parent.name}, `{path.stem}`": json.loads(path.read_text()) for path in paths}
    results = {name: result for name, result in results.items() if "zeroshot" in result.get("means", ())}
    tasks = list(ZERO_SHOT)
    rows = [
        [
            name,
            *(f"{100 * result['results'][task]['value']:.1f}" for task in tasks),
            "{:.1f} ± {:.1f}".format(
                *(100 * result["means"]["zeroshot"][key] for key in ("value", "stderr"))
            ),
        ]
        for name, result in results.items()
    ]
    return format_markdown_table(["Model", *tasks, "Mean"], "l" + "r" * (len(tasks) + 1), rows)


def format_ablation_tables(directory: Path) -> str:
    results = [json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))]
    return "\n\n".join(
        f"{result['settings']['model']}:\n\n{format_ablation_table(result['rows'])}" for result in results
    )


def rewrite_region(page: str, name: str, content: str) -> str:
    start, end = f"<!-- scoreboard:{name} -->", f"<!-- /scoreboard:{name} -->"
    region = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    page, count = region.subn(lambda _: f"{start}\n{content}\n{end}", page)
    if count != 1:
        raise ValueError(f"the page must have one region between {start} and {end}, and has {count}")
    return page


def write_report(results: Path, docs: Path) -> None:
    by_model, path = read_results(results), docs / "benchmarks.md"
    scores = "\n\n".join(format_model_section(model, group) for model, group in by_model.items())
    settings = format_settings_table([result for group in by_model.values() for result in group])
    page = rewrite_region(path.read_text(encoding="utf-8"), "scores", scores)
    page = rewrite_region(page, "settings", settings)
    page = rewrite_region(page, "tasks", format_task_table(results.with_name("tasks")))
    page = rewrite_region(page, "ablations", format_ablation_tables(results.with_name("ablations")))
    page = rewrite_region(page, "steps", format_ablation_tables(results.with_name("ablations") / "default"))
    save_plot(by_model, docs / "scoreboard.png")
    path.write_text(page, encoding="utf-8")


def _format_names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--docs", type=Path, default=ROOT / "docs")
    arguments = parser.parse_args()
    try:
        write_report(arguments.results, arguments.docs)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
