"""Measure a model's load time, generation speed and memory, optionally against a reference."""

import argparse
import json
import multiprocessing
import os
import sys
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

from ..evaluation.tables import format_speed_table
from ..runtime.terminal import escape_control_characters
from .arguments import add_comparison_arguments, add_device_arguments, parse_positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_comparison_arguments(parser)
    for flag, default, help_text in (
        ("--prompt-tokens", 512, "length of the prompt that measures prefill"),
        ("--new-tokens", 32, "number of generated tokens that measure decoding"),
        ("--rounds", 3, "each speed is the median of this many runs"),
    ):
        parser.add_argument(
            flag,
            type=parse_positive_int,
            default=default,
            metavar="N",
            help=f"{help_text} (default: {default})",
        )
    parser.add_argument(
        "--threads", type=parse_positive_int, metavar="N", help="CPU threads (default: torch's default)"
    )
    add_device_arguments(parser, "the stored dtype")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> None:
    if arguments.new_tokens < 2:
        raise ValueError(
            f"--new-tokens is {arguments.new_tokens}; it must be at least 2, because decoding is timed "
            "from the first token"
        )
    models = {"model": (arguments.model, arguments.revision)}
    if arguments.reference:
        models["reference"] = (arguments.reference, None)
    report = {}
    for role, (name, _) in models.items():
        print(f"Measuring {escape_control_characters(name)}", file=sys.stderr)
        # One process per model, so that one's memory and imports do not affect the other's results.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent) as pool:
            try:
                report[role] = pool.submit(_measure_model, role, models, arguments).result()
            except BrokenExecutor:
                raise OSError(
                    f"the process that ran {name} was terminated; the model may not fit in memory"
                ) from None
    print(json.dumps(report, indent=2) if arguments.json else format_speed_table(*report.values()))


def _exit_with_parent() -> None:
    """Exit when the parent does. A pool worker otherwise outlives a killed parent and holds the model."""

    def wait_and_exit(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, args=[multiprocessing.parent_process()], daemon=True).start()


def _measure_model(role: str, models: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    import torch

    from ..evaluation.speed import Workload, check_workload, measure_speed
    from ..evaluation.subject import Subject

    dtype = None if arguments.dtype == "auto" else arguments.dtype
    workload = Workload(arguments.prompt_tokens, arguments.new_tokens, arguments.rounds, arguments.threads)
    subjects = {
        model_role: Subject(
            name, revision=revision, device=arguments.device, dtype=dtype, needs_tokenizer=False
        )
        for model_role, (name, revision) in models.items()
    }
    for subject in subjects.values():  # both, so that an invalid reference fails before the first measurement
        check_workload(subject, workload)
    try:
        return measure_speed(subjects[role], workload)
    except torch.OutOfMemoryError:
        raise OSError(
            f"{subjects[role].name} does not fit in the memory of {subjects[role].device}"
        ) from None
