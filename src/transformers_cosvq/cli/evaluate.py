"""Measure a model: perplexity, KL divergence from a reference, and lm-eval tasks."""

import argparse
import json
from pathlib import Path
from typing import Any

from ..evaluation.corpora import CORPORA, read_corpus, read_file
from ..evaluation.tables import format_task_table, format_text_table
from .arguments import add_comparison_arguments, add_device_arguments, parse_positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_comparison_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="score this UTF-8 file: plain text, or the rows of JSON or JSON Lines",
    )
    source.add_argument(
        "--dataset", choices=CORPORA, help="score this text from the Hub (default without --tasks: wikitext2)"
    )
    parser.add_argument(
        "--tasks", nargs="+", metavar="TASK", help="lm-eval tasks, separated by spaces or commas"
    )
    parser.add_argument(
        "--include-path", type=Path, metavar="DIR", help="directory of extra task definitions"
    )
    add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--update-card", action="store_true", help="add the results to the card of the quantized model"
    )
    parser.add_argument(
        "--text-name", metavar="NAME", help="the text's name in the card, which never shows a path"
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options for the amount of data to score, the device and the dtype."""
    parser.add_argument(
        "--seq-len",
        type=parse_positive_int,
        metavar="N",
        help="tokens per window (default: 2048, or a shorter context)",
    )
    parser.add_argument(
        "--windows", type=parse_positive_int, metavar="N", help="score only the first N windows"
    )
    parser.add_argument(
        "--limit", type=parse_positive_int, metavar="N", help="a fixed random sample of N items per task"
    )
    parser.add_argument(
        "--batch-size",
        type=parse_positive_int,
        default=1,
        metavar="N",
        help="task requests per batch (default: 1)",
    )
    add_device_arguments(parser, "float32 on the CPU, elsewhere the stored dtype")


def run(arguments: argparse.Namespace) -> None:
    task_names = [name for entry in arguments.tasks or () for name in entry.split(",") if name]
    if not task_names and (arguments.tasks or arguments.limit or arguments.include_path):
        raise ValueError("name tasks with --tasks; to score less text, use --windows")
    dataset = arguments.dataset or (None if arguments.text or task_names else "wikitext2")
    has_text = bool(dataset or arguments.text)
    if not has_text and (arguments.windows or arguments.seq_len):
        raise ValueError("--windows and --seq-len need --text or --dataset; to shorten tasks, use --limit")
    if arguments.text_name is not None and not (arguments.update_card and has_text):
        raise ValueError("--text-name needs --update-card and a text")
    chunks, window_count = None, arguments.windows
    if dataset:
        chunks, window_count = read_corpus(CORPORA[dataset]), window_count or CORPORA[dataset].windows

    from ..evaluation.subject import Subject
    from ..evaluation.tasks import TaskSet
    from ..evaluation.text import evaluate_text

    if arguments.update_card:
        from ..publishing.evaluations import check_card_writable

        check_card_writable(Path(arguments.model))
    load_options = {"device": arguments.device, "dtype": arguments.dtype}
    subject = Subject(arguments.model, revision=arguments.revision, **load_options)
    if arguments.text:
        chunks = read_file(arguments.text, subject.tokenizer)
    reference = Subject(arguments.reference, **load_options) if arguments.reference else None
    tasks = (
        TaskSet(task_names, include_path=arguments.include_path, limit=arguments.limit)
        if task_names
        else None
    )

    report: dict[str, Any] = {"model": arguments.model, "reference": arguments.reference}
    tables = []
    if chunks is not None:
        report["text"] = dataset or str(arguments.text)
        report |= evaluate_text(
            subject, chunks, reference=reference, seq_len=arguments.seq_len, windows=window_count
        )
        tables.append(format_text_table(report))
    if tasks:
        report["tasks"] = tasks.evaluate(subject, batch_size=arguments.batch_size)
        if reference:
            report["reference_tasks"] = tasks.evaluate(reference, batch_size=arguments.batch_size)
        tables.append(format_task_table(report["tasks"], report.get("reference_tasks")))
    report["dtype"] = str(subject.model.dtype).removeprefix("torch.")
    print(json.dumps(report, indent=2) if arguments.json else "\n\n".join(tables))
    if arguments.update_card:
        _update_card(report, arguments)


def _update_card(report: dict[str, Any], arguments: argparse.Namespace) -> None:
    from ..publishing.evaluations import build_task_entries, build_text_entries, save_evaluations

    entries: dict[str, Any] = {}
    if "text" in report:
        entries |= build_text_entries(report, arguments.text, arguments.text_name)
    if "tasks" in report:
        entries |= build_task_entries(report, arguments.limit, own_tasks=arguments.include_path is not None)
    save_evaluations(Path(arguments.model), entries)
