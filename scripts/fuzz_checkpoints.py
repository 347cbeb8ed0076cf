"""Load seeded mutations of tiny checkpoints, with a memory limit and a timeout.

    python -m scripts.fuzz_checkpoints --count 1000

Each is passed to `from_pretrained`, followed by a forward pass, and to the reader of `cosvq inspect`.
Needs Linux.
"""

import argparse
import io
import json
import logging
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .markdown_tables import format_markdown_table
from .mutations import CORRUPT, CORRUPT_HEADER, HARMLESS, MAYBE_VALID, NEW_VALUES, write_mutation

CHECKPOINT_ROOT = Path(__file__).parents[1] / "tests" / "format"
MEMORY_LIMIT_BYTES, TIMEOUT_SECONDS, SETUP_TIMEOUT_SECONDS = 2 << 30, 30, 900


# These functions run in the worker process. Lazy imports keep the code under test out of the parent.


def silence_output() -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


def make_originals(root: Path) -> list[Path]:
    from transformers import AutoModelForCausalLM

    from transformers_cosvq import CosVQConfig

    from .tiny_models import build_tokenizer, save_tiny_model

    load = AutoModelForCausalLM.from_pretrained
    load(CHECKPOINT_ROOT / "version_1" / "head_8").save_pretrained(root / "sharded", max_shard_size="20KB")
    save_tiny_model("mixtral", AutoModelForCausalLM, root / "dense")
    calibration = {
        "dataset": [str(list(range(500)))] * 8,
        "num_samples": 4,
        "seq_len": 32,
        "tokenizer": build_tokenizer(),
    }
    config = CosVQConfig(effort="fast", device="cpu", solver={"mix_rates": False}, **calibration)
    with redirect_stderr(io.StringIO()):  # discards the summary
        load(root / "dense", quantization_config=config).save_pretrained(root / "experts")
    return [
        *sorted(path for path in CHECKPOINT_ROOT.glob("version_*/*") if path.is_dir()),
        root / "sharded",
        root / "experts",
    ]


def limit_memory(extra_bytes: int) -> None:
    limit = psutil.Process().memory_info().vms + extra_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def run_model(directory: Path) -> np.ndarray | str:
    """Return the logits, "refused", or the description of a failure."""
    import torch
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained(directory)
    except Exception as error:
        # transformers may raise any exception type before it calls this package.
        frames = traceback.walk_tb(error.__traceback__)
        is_from_package = any(
            frame.f_globals["__name__"].startswith("transformers_cosvq") for frame, _ in frames
        )
        is_memory = isinstance(error, MemoryError) or "allocate memory" in str(error)
        is_failure = is_memory or (is_from_package and not isinstance(error, ValueError | OSError))
        return f"loading raised {error!a:.150}" if is_failure else "refused"
    try:
        with torch.no_grad():
            return model(torch.arange(3, 243, 40)[None]).logits.float().numpy()
    except Exception as error:
        return f"the forward pass raised {error!a:.150}"


def run_inspect(directory: Path) -> str:
    from transformers_cosvq.checkpoint.remote import summarize_checkpoint
    from transformers_cosvq.checkpoint.summary import format_layer_table, format_summary

    try:
        summary, _ = summarize_checkpoint(str(directory))
        (json.dumps(summary, indent=2) + format_layer_table(summary) + format_summary(summary)).encode()
    except Exception as error:
        return "refused" if isinstance(error, ValueError | OSError) else f"inspect raised {error!a:.150}"
    return "accepted"


def _serve_calls(connection: Any) -> None:
    silence_output()
    while True:
        function, arguments = connection.recv()
        connection.send(function(*arguments))


class Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_calls, args=(child_connection,), daemon=True)
        self._process.start()
        child_connection.close()

    def call(self, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
        self._connection.send((function, arguments))
        if not self._connection.poll(timeout):
            raise ChildProcessError(f"timed out after {timeout} s")
        try:
            return self._connection.recv()
        except EOFError:
            raise ChildProcessError("the process died") from None

    def warm_up(self, originals: list[Path]) -> dict[Path, np.ndarray]:
        """Import and compile, then apply the memory limit. Return the logits of each of `originals`."""
        logits = {path: self.call(SETUP_TIMEOUT_SECONDS, run_model, path) for path in originals}
        self.call(TIMEOUT_SECONDS, limit_memory, MEMORY_LIMIT_BYTES)
        return logits

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def find_failure(
    effect: str, result: np.ndarray | str, inspect_result: str, expected: np.ndarray
) -> str | None:
    if inspect_result not in ("accepted", "refused"):
        return inspect_result
    if inspect_result != {CORRUPT_HEADER: "refused", HARMLESS: "accepted", NEW_VALUES: "accepted"}.get(
        effect, inspect_result
    ):
        return f"inspect {inspect_result} it"
    if isinstance(result, str):
        return None if result == "refused" and effect not in (HARMLESS, NEW_VALUES) else result
    if effect in (CORRUPT, CORRUPT_HEADER):
        return "it loaded"
    if effect == HARMLESS and not np.array_equal(result, expected):
        return "the logits changed"
    return None if effect == NEW_VALUES or np.isfinite(result).all() else "the logits are not finite"


def fuzz_checkpoints(
    seed: int, mutation_count: int, root: Path
) -> tuple[Counter[tuple[str, str]], list[str]]:
    """Return the count of each (effect, outcome) pair, and the failures."""
    worker, directory, outcomes, failures = Worker(), root / "mutated", Counter[tuple[str, str]](), []
    try:
        originals = worker.call(SETUP_TIMEOUT_SECONDS, make_originals, root)
        logits = worker.warm_up(originals)
        for index in range(mutation_count):
            original, effect, description = write_mutation(f"{seed}/{index}", originals, directory)
            try:
                result, inspect_result = (
                    worker.call(TIMEOUT_SECONDS, function, directory) for function in (run_model, run_inspect)
                )
                failure = find_failure(effect, result, inspect_result, logits[original])
            except ChildProcessError as error:
                failure = str(error)
                worker.stop()
                worker = Worker()
                worker.warm_up(originals)
            outcomes[effect, "failure" if failure else "refused" if isinstance(result, str) else "ran"] += 1
            if failure:
                failures.append(f"{index} ({description}; {effect}): {failure}")
            shutil.rmtree(directory)
    finally:
        worker.stop()
    return outcomes, failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        outcomes, failures = fuzz_checkpoints(options.seed, options.count, Path(root))
    rows = [
        [effect, *(outcomes[effect, outcome] for outcome in ("refused", "ran", "failure"))]
        for effect in (CORRUPT_HEADER, CORRUPT, MAYBE_VALID, NEW_VALUES, HARMLESS)
    ]
    print(
        *failures, format_markdown_table(["Mutation", "Refused", "Ran", "Failures"], "lrrr", rows), sep="\n"
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
