"""Format results as text tables, in ASCII so that every console encoding can print them."""

from typing import Any

from ..runtime.terminal import escape_control_characters, format_table

METRICS = {
    "kl": ("KL, mean", ".4f"),
    "kl_p99": ("KL, 99th percentile", ".4f"),
    "top1": ("top-1 agreement", ".2%"),
    "perplexity": ("perplexity", ".3f"),
    "reference_perplexity": ("reference perplexity", ".3f"),
    "perplexity_ratio": ("perplexity / reference", ".4f"),
}


def format_metric_rows(scores: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Return the label, value and interval of each metric in `scores`."""
    rows = []
    for key, (label, format_spec) in METRICS.items():
        if key in scores:
            interval = " to ".join(
                format(bound, format_spec) for bound in scores.get(f"{key}_interval") or ()
            )
            rows.append((label, format(scores[key], format_spec), interval))
    return rows


def format_text_table(scores: dict[str, Any]) -> str:
    """Format the result of `evaluate_text`."""
    rows = [("measure", "value", "95% interval"), *format_metric_rows(scores)]
    footer = f"{scores['tokens']:,} tokens scored; windows: {scores['windows']:,} x {scores['seq_len']:,}"
    return f"{format_table(rows)}\n{footer}"


def format_task_table(tasks: dict[str, Any], reference_tasks: dict[str, Any] | None = None) -> str:
    """Format results of `TaskSet.evaluate` side by side."""
    results = [tasks, reference_tasks] if reference_tasks else [tasks]
    rows = [("task", "metric", "items", *("value +/- standard error", "reference")[: len(results)])]
    for name, task in tasks.items():
        for metric in task["metrics"]:
            cells = (format_with_error(**result[name]["metrics"][metric]) for result in results)
            rows.append(
                (
                    escape_control_characters(name),
                    escape_control_characters(metric),
                    f"{task['samples']:,}",
                    *cells,
                )
            )
    return format_table(rows)


# Key of `measure_speed` -> label, unit divisor and format spec.
SPEED_METRICS = {
    "decode_tokens_per_second": ("decode, tokens/s", 1, ",.1f"),
    "prefill_tokens_per_second": ("prefill, tokens/s", 1, ",.1f"),
    "first_token_seconds": ("first token, ms", 1e-3, ",.0f"),
    "load_seconds": ("load, s", 1, ".2f"),
    "warm_up_seconds": ("warm-up, s", 1, ".2f"),
    "memory_bytes": ("memory, MB", 1e6, ",.0f"),
    "peak_memory_bytes": ("peak memory, MB", 1e6, ",.0f"),
}


def format_speed_table(model: dict[str, Any], reference: dict[str, Any] | None = None) -> str:
    """Format results of `measure_speed` side by side."""
    results = [model, reference] if reference else [model]
    rows = [["measure", "model", *(["reference", "model / reference"] if reference else [])]]
    for key, (label, unit, format_spec) in SPEED_METRICS.items():
        rows.append([label, *(format(result[key] / unit, format_spec) for result in results)])
        if reference:
            rows[-1].append(f"{model[key] / reference[key]:.2f}" if reference[key] > 0 else "")
    dtypes = " and ".join(dict.fromkeys(result["dtype"] for result in results))
    environment = f"{model['device']}; threads: {model['threads']}; {dtypes}"
    lines = [format_table(rows), f"{environment}; kernel: {', '.join(model['kernels']) or 'none'}"]
    if reference and reference["device"] == "cpu" and reference["dtype"] != "float32":
        lines.append(
            "On many CPUs, prefill is faster with a dense model in float32; compare --dtype float32 too."
        )
    return "\n".join(lines)


def format_with_error(value: float, stderr: float | None) -> str:
    return f"{value:.4f}" if stderr is None else f"{value:.4f} +/- {stderr:.4f}"
