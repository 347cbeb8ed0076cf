"""Measured results, as sections of a card and as entries of its `model-index`."""

from typing import Any

from huggingface_hub import EvalResult

from ...checkpoint.quality import get_quality_error
from ...config import SavedConfig
from ...evaluation.corpora import CORPORA
from ...evaluation.tables import METRICS, format_metric_rows, format_with_error
from .markdown import escape_markdown, format_commands, format_table

Evaluation = dict[str, Any]
_TASK = "text-generation"
_INDEXED_METRICS = ("kl", "top1", "perplexity")


def build_quality_sections(config: SavedConfig, model_arguments: list[str]) -> list[str]:
    """Return the quality sections. `model_arguments` identify the model to `cosvq eval`."""
    texts, tasks = _split_evaluations(config)
    sections = [part for result in texts for part in _build_text_section(result, model_arguments)]
    if message := get_quality_error(config.held_out):
        sections.insert(0, f"**Warning: {message}.**")
    if tasks:
        sections += _build_task_section(tasks, model_arguments)
    if config.held_out:
        sections += [
            "### Held-out calibration text",
            f"Against the original, on {config.held_out['tokens']:,} tokens from the calibration source that "
            "the solver did not see. The quantizing command measures this. It is a small sample, and other "
            "text may score worse.",
            format_table(["Measure", "Value"], (row[:2] for row in format_metric_rows(config.held_out))),
        ]
    if not texts:
        origin = config.base_model.get("id", "ORIGINAL")
        sections += [
            "Perplexity has not been measured. This measures it, and the KL divergence, on WikiText-2:",
            format_commands(["cosvq", "eval", *model_arguments, "--reference", origin]),
        ]
    return sections


def _split_evaluations(config: SavedConfig) -> tuple[list[Evaluation], list[Evaluation]]:
    ordered = [result for _, result in sorted(config.evaluations.items())]
    return [result for result in ordered if "task" not in result], [
        result for result in ordered if "task" in result
    ]


def _build_text_section(result: Evaluation, model_arguments: list[str]) -> list[str]:
    scores = result["scores"]
    sample_size = f"{scores['tokens']:,} tokens in windows of {scores['seq_len']:,}"
    text = ["--dataset", result["dataset"]] if "dataset" in result else ["--text", "TEXT"]
    options = [*text, "--seq-len", scores["seq_len"], "--windows", scores["windows"]]
    parts = [
        f"### {escape_markdown(result['name'])}",
        f"{sample_size}. KL divergence is in nats per token." if "kl" in scores else f"{sample_size}.",
        format_table(["Measure", "Value", "95% interval"], format_metric_rows(scores)),
        format_commands(_build_eval_command(result, model_arguments, options)),
    ]
    if "sha256" in result:
        parts.append(f"`TEXT` is a file with the SHA-256 hash {escape_markdown(result['sha256'])}.")
    return parts


def _build_task_section(results: list[Evaluation], model_arguments: list[str]) -> list[str]:
    rows, lines = [], []
    for result in results:
        for metric, estimate in result["metrics"].items():
            reference = result.get("reference_metrics", {}).get(metric)
            cells = (
                format_with_error(**estimate),
                format_with_error(**reference) if reference else "not measured",
            )
            rows.append((result["task"], metric, f"{result['samples']:,}", *cells))
        options = ["--tasks", result["task"]]
        options += ["--limit", result["limit"]] if result["limit"] else []
        options += ["--include-path", "TASKS"] if result["own_tasks"] else []
        lines.append(_build_eval_command(result, model_arguments, options))
    header = ["Task", "Metric", "Items", "Value +/- standard error", "Reference"]
    return ["### Tasks of lm-eval", format_table(header, rows), format_commands(*lines)]


def _build_eval_command(result: Evaluation, model_arguments: list[str], options: list[Any]) -> list[Any]:
    reference = ["--reference", result["reference"]] if result["reference"] else []
    return ["cosvq", "eval", *model_arguments, *reference, *options, "--dtype", result["dtype"]]


def build_eval_results(config: SavedConfig) -> list[EvalResult]:
    texts, tasks = _split_evaluations(config)
    results = []
    for result in texts:
        scores = result["scores"]
        # The Hub's client merges the results of datasets that agree in all of type, config and revision.
        if corpus := CORPORA.get(result.get("dataset", "")):
            dataset = {"dataset_type": corpus.repository}
        else:
            dataset = {"dataset_type": "text-file", "dataset_revision": result["sha256"]}
        sample_size = {key: scores[key] for key in ("tokens", "seq_len")}
        results += _build_metric_results(
            scores, dataset_name=result["name"], dataset_args=sample_size, **dataset
        )
    for result in tasks:
        name, sample_size = result["task"], {"samples": result["samples"]}
        results += [
            EvalResult(_TASK, name, name, metric, round(estimate["value"], 5), dataset_args=sample_size)
            for metric, estimate in result["metrics"].items()
        ]
    held_out = {"dataset_type": "held-out-calibration-text", "dataset_name": "Held-out calibration text"}
    return results + _build_metric_results(config.held_out, **held_out)


def _build_metric_results(scores: dict[str, Any], **dataset: Any) -> list[EvalResult]:
    return [
        EvalResult(
            _TASK,
            metric_type=key,
            metric_name=METRICS[key][0],
            metric_value=round(scores[key], 5),
            **dataset,
        )
        for key in _INDEXED_METRICS
        if key in scores
    ]
