"""Quantize and score the entries that have no result yet. With no names, that is every peer.

python -m scripts.scoreboard.run --data DATA --text wiki.test.raw
python -m scripts.scoreboard.run cosvq-standard-2.0 --again --data DATA --text wiki.test.raw
"""

import argparse
import json
import math
import sys
from pathlib import Path
from subprocess import CalledProcessError

from transformers_cosvq.checkpoint.files import write_json
from transformers_cosvq.evaluation.corpora import read_file
from transformers_cosvq.pipeline.text import check_dataset

from .drivers.job import get_cpu_seconds
from .entries import MODELS, Entry, select_runs
from .measure import BenchmarkSettings, measure_entry
from .results import RESULTS, get_result_path


def has_result(path: Path, entry: Entry) -> bool:
    return path.exists() and json.loads(path.read_text())["settings"] == entry.settings


def run_queue(
    runs: list[tuple[str, Entry]], benchmark: BenchmarkSettings, cache: Path, results: Path, seconds: float
) -> int:
    """Run `runs` until `seconds` of CPU time are used, continuing after failures. Return their count."""
    start, failure_count = get_cpu_seconds(), 0
    for model, entry in runs:
        label, entry_start = f"{entry.name} on {model}", get_cpu_seconds()
        if entry_start - start >= seconds:
            print(f"{label}: skipped: --cpu-minutes is used up", flush=True)
            continue
        print(f"{label}: running", flush=True)
        try:
            result = measure_entry(model, entry, benchmark, cache)
        except (ValueError, OSError, CalledProcessError) as error:
            print(f"{label}: failed: {error}", flush=True)
            failure_count += 1
            continue
        write_json(get_result_path(results, model, entry.name), result)
        summary = f"{result['bits_per_weight']:.3f} bits, KL {result['scores']['kl']:.4f}"
        print(f"{label}: {summary}, {get_cpu_seconds() - entry_start:.0f} CPU seconds in total", flush=True)
    return failure_count


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="such as gptq-2, llama.cpp-IQ2_XS or cosvq-fast-2.0")
    parser.add_argument("--data", type=Path, required=True, help="a directory of calibration text")
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's wiki.test.raw")
    parser.add_argument("--model", action="append", choices=MODELS, help="default: both")
    parser.add_argument("--again", action="store_true", help="also run entries that have a result")
    parser.add_argument("--cpu-minutes", type=float, default=math.inf, help="start no entry after this")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path.home() / ".cache" / "cosvq-scoreboard",
        help="for the peers' environments, the logs and the CoS-VQ checkpoints",
    )
    arguments = parser.parse_args(argv)
    try:
        runs = select_runs(arguments.names, arguments.model or list(MODELS))
        check_dataset(arguments.data)
        read_file(arguments.text)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    pending = [
        (model, entry)
        for model, entry in runs
        if arguments.again or not has_result(get_result_path(arguments.results, model, entry.name), entry)
    ]
    print(f"{len(pending)} to run, {len(runs) - len(pending)} already done", flush=True)
    benchmark, cache = BenchmarkSettings(arguments.data, arguments.text), arguments.cache.resolve()
    return 1 if run_queue(pending, benchmark, cache, arguments.results, 60 * arguments.cpu_minutes) else 0


if __name__ == "__main__":
    sys.exit(main())
