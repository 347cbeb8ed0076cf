"""Run the CoS-VQ paper's evaluation on any causal model. See docs/evaluating.md.

Results are saved after each corpus and task. Run the same command again to resume.
"""

import argparse
import hashlib
import json
import math
import shlex
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from datasets import Dataset

from transformers_cosvq import cli
from transformers_cosvq.checkpoint.files import write_json
from transformers_cosvq.cli.evaluate import add_run_arguments
from transformers_cosvq.evaluation.corpora import CORPORA, join_rows, read_corpus, read_file
from transformers_cosvq.evaluation.subject import Subject
from transformers_cosvq.evaluation.tables import format_with_error
from transformers_cosvq.evaluation.tasks import TaskSet
from transformers_cosvq.evaluation.text import evaluate_text
from transformers_cosvq.pipeline.text.files import open_text
from transformers_cosvq.runtime.terminal import escape_control_characters, format_table

PACKAGES = {"transformers-cosvq", "transformers", "torch", "lm_eval", "datasets"}
# Task -> the metric that the paper reports.
ZERO_SHOT = {
    "arc_challenge": "acc_norm",
    "arc_easy": "acc_norm",
    "hellaswag": "acc_norm",
    "lambada_openai": "acc",
    "piqa": "acc_norm",
    "winogrande": "acc",
}
# The paper's third reasoning task, LiveCodeBench, is not in lm-eval 0.4.13.
REASONING = {"aime25": "exact_match", "gpqa_diamond_cot_zeroshot": "exact_match,flexible-extract"}
SUITES = {"perplexity": list(CORPORA), "zeroshot": list(ZERO_SHOT), "reasoning": list(REASONING)}
LOCAL_FILES = {"wikitext2": "wikitext2/wiki.test.raw", "c4": "c4/c4.txt"} | {
    task: f"zeroshot/{task}.jsonl" for task in ZERO_SHOT
}


class _Prompt(NamedTuple):
    fields: tuple[str, ...]
    definition: dict[str, Any]


# lm-eval's prompts, adapted to the fields of the local files.
_COMPLETION_PROMPT = _Prompt(
    ("query", "choices", "gold"),
    {
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    },
)
_QUESTION_PROMPT = _Prompt(
    _COMPLETION_PROMPT.fields, _COMPLETION_PROMPT.definition | {"doc_to_text": "{{query.rstrip()}}\nAnswer:"}
)
_LOCAL_PROMPTS = {
    "arc_challenge": _QUESTION_PROMPT,
    "arc_easy": _QUESTION_PROMPT,
    "hellaswag": _COMPLETION_PROMPT,
    "lambada_openai": _Prompt(
        ("context", "continuation"),
        {"output_type": "loglikelihood", "doc_to_text": "context", "doc_to_target": "{{' ' + continuation}}"},
    ),
    "piqa": _QUESTION_PROMPT,
    # An integer `doc_to_text` tells lm-eval that the choices are contexts for one continuation.
    "winogrande": _Prompt(
        ("context_options", "continuation", "gold"),
        {
            "output_type": "multiple_choice",
            "doc_to_text": "gold",
            "doc_to_choice": "context_options",
            "doc_to_target": "continuation",
        },
    ),
}


def read_corpus_chunks(name: str, data: Path | None) -> Iterator[str]:
    if data is None:
        return read_corpus(CORPORA[name])
    path = data / LOCAL_FILES[name]
    chunks = read_file(path)
    return join_rows(_read_wikitext_rows(path), CORPORA[name].separator) if name == "wikitext2" else chunks


def _read_wikitext_rows(path: Path) -> Iterator[str]:
    """Yield rows as the Hub dataset has them: lines with their newline, and blank lines as empty strings."""
    with path.open(encoding="utf-8-sig") as file:
        for line in file:
            yield "" if line.isspace() else line


def build_task_spec(name: str, data: Path | None) -> str | dict[str, Any]:
    """Return the lm-eval task name, or a task definition that reads from the directory `data`."""
    if data is None or name not in _LOCAL_PROMPTS:
        return name
    items = _read_items(data / LOCAL_FILES[name], _LOCAL_PROMPTS[name].fields)
    return _LOCAL_PROMPTS[name].definition | {
        "task": name,
        "custom_dataset": lambda **_: {"test": items},
        "test_split": "test",
        "metric_list": [{"metric": ZERO_SHOT[name], "aggregation": "mean", "higher_is_better": True}],
    }


def _read_items(path: Path, fields: tuple[str, ...]) -> Dataset:
    """Read a JSONL file. `load_dataset("json")` would send telemetry and copy the file to its cache."""
    with open_text(path) as file:
        lines = list(file)
    try:
        items = [json.loads(line) for line in lines if line.strip()]
        return Dataset.from_dict({field: [item[field] for item in items] for field in fields})
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"each line of {path} must be a JSON object with {', '.join(fields)}") from error


def get_primary_metric(name: str, scores: dict[str, Any]) -> dict[str, Any]:
    """Return the metric that the paper reports for the corpus or task `name`, with the sample size."""
    if name in CORPORA:
        result = {"metric": "perplexity", "value": scores["perplexity"]}
        return result | {"interval": scores["perplexity_interval"], "tokens": scores["tokens"]}
    metric = (ZERO_SHOT | REASONING)[name]
    return {"metric": metric, **scores["metrics"][metric], "samples": scores["samples"]}


def compute_suite_means(results: dict[str, dict[str, Any]]) -> dict[str, dict[str, float | None]]:
    """Return the mean of the perplexity suite and of the zero-shot suite, if all its results are present."""
    means = {}
    for suite in ("perplexity", "zeroshot"):
        if all(name in results for name in SUITES[suite]):
            suite_results = [results[name] for name in SUITES[suite]]
            errors = [result["stderr"] for result in suite_results if result.get("stderr") is not None]
            means[suite] = {
                "value": fmean(result["value"] for result in suite_results),
                "stderr": math.hypot(*errors) / len(errors) if len(errors) == len(suite_results) else None,
            }
    return means


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="directory or Hub id")
    parser.add_argument("--output", type=Path, required=True, help="JSON file for the results")
    parser.add_argument(
        "--suites",
        nargs="+",
        choices=SUITES,
        default=["perplexity", "zeroshot"],
        help="default: perplexity zeroshot",
    )
    parser.add_argument(
        "--data", type=Path, help="directory of local text and tasks to use instead of the Hub"
    )
    add_run_arguments(parser)
    parser.add_argument(
        "--quantize",
        nargs=argparse.REMAINDER,
        help="last option, as `--quantize DIR [options of cosvq quantize]`: quantize into DIR and score that",
    )
    arguments = parser.parse_args(argv)
    if arguments.quantize is not None and (not arguments.quantize or arguments.quantize[0].startswith("-")):
        parser.error("--quantize needs the output directory as its first value")
    return arguments


def redact_paths(argv: Iterable[str]) -> list[str]:
    """Replace each local path by its option's name in upper case, so that results can be shared."""
    redacted, option = [], "--model"
    for argument in argv:
        for part in argument.split("=", 1) if argument.startswith("--") else [argument]:
            if part.startswith("--"):
                option = part
            elif option in ("--output", "--quantize") or Path(part).exists():
                part = option.removeprefix("--").upper()
            redacted.append(part)
    return redacted


def hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, files)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def get_model_id(model: str) -> str:
    """Return a Hub id unchanged, or the content hash of a directory, whose files may be replaced later."""
    directory = Path(model)
    if not directory.is_dir():
        return model
    return "sha256:" + hash_files(
        [directory / "config.json", *directory.glob("*.safetensors"), *directory.glob("*.bin")]
    )


def load_report(arguments: argparse.Namespace, dtype: str) -> dict[str, Any]:
    """Return the saved report, which must have the same settings, or a new report if there is none."""
    data, options = arguments.data, shlex.join((arguments.quantize or [])[1:])
    settings = {
        "model": get_model_id(arguments.model),
        "quantize": arguments.quantize and "sha256:" + hashlib.sha256(options.encode()).hexdigest(),
        "data": "sha256:" + hash_files(data / name for name in LOCAL_FILES.values()) if data else "hub",
        "dtype": dtype,
    } | {name: getattr(arguments, name) for name in ("seq_len", "windows", "limit")}
    if not arguments.output.exists():
        return {"settings": settings, "runs": [], "results": {}}
    try:
        report = json.loads(arguments.output.read_text(encoding="utf-8"))
        changed = [name for name, value in settings.items() if report["settings"][name] != value]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{arguments.output} is not a result file; choose another --output") from error
    if changed:
        raise ValueError(f"{arguments.output} was made with another {changed[0]}; choose another --output")
    return report


def quantize_once(arguments: argparse.Namespace, report: dict[str, Any]) -> None:
    directory, *options = arguments.quantize
    if "quantized" not in report:
        if cli.main(["quantize", arguments.model, "--output", directory, *options]):
            raise ValueError("quantizing failed, so nothing was scored")
        report["quantized"] = get_model_id(directory)
        write_json(arguments.output, report)
    elif report["quantized"] != get_model_id(directory):
        raise ValueError(
            f"{directory} is not the model that {arguments.output} scores; choose another --output"
        )


def format_report(report: dict[str, Any]) -> str:
    rows = [("", "metric", "value")]
    for name, result in report["results"].items():
        rows.append((name, result["metric"], format_with_error(result["value"], result.get("stderr"))))
    rows += [(suite, "mean", format_with_error(**mean)) for suite, mean in report["means"].items()]
    return format_table(rows)


def main(argv: list[str]) -> None:
    arguments = parse_arguments(argv)
    load_options = {"device": arguments.device, "dtype": arguments.dtype}
    subject = Subject(arguments.model, **load_options)
    report = load_report(arguments, subject.dtype)
    requested = [name for suite in arguments.suites for name in SUITES[suite]]
    pending = [name for name in dict.fromkeys(requested) if name not in report["results"]]
    # All data is opened first, so that a missing file fails early.
    texts = {name: read_corpus_chunks(name, arguments.data) for name in pending if name in CORPORA}
    tasks = {
        name: TaskSet([build_task_spec(name, arguments.data)], limit=arguments.limit)
        for name in pending
        if name not in CORPORA
    }
    if pending:
        report["runs"].append(
            {
                "command": shlex.join(["python", "scripts/paper_protocol.py", *redact_paths(argv)]),
                "device": subject.device.type,
                "versions": {
                    package.name: package.version for package in distributions() if package.name in PACKAGES
                },
            }
        )
    if arguments.quantize:
        quantize_once(arguments, report)
        subject = Subject(arguments.quantize[0], **load_options)
    for name in pending:
        print(f"Scoring {name}", file=sys.stderr)
        if name in texts:
            windows = arguments.windows or CORPORA[name].windows
            scores = evaluate_text(subject, texts[name], seq_len=arguments.seq_len, windows=windows)
        else:
            reasoning = name in REASONING
            scores = tasks[name].evaluate(subject, batch_size=arguments.batch_size, reasoning=reasoning)[name]
        report["results"][name] = get_primary_metric(name, scores)
        report["means"] = compute_suite_means(report["results"])
        write_json(arguments.output, report)
    print(format_report(report))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (ValueError, OSError) as error:
        sys.exit(f"error: {escape_control_characters(error)}")
