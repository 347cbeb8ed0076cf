"""Run lm-eval tasks through its Python API."""

import random
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..format.fields import check_number
from .subject import Subject

_SEED = 0
_FEW_SHOT_SEED = 1234  # as in the `lm_eval` command
# lm-eval's default of 100,000 takes minutes and only adds precision to the standard error.
_BOOTSTRAP_ITERATIONS = 1000
_MAX_REASONING_TOKENS = 32_768


class TaskSet:
    """Tasks with their data loaded, so that an invalid name or file fails before any weights load.

    Args:
        specs: Names of tasks, groups or tags, or task definitions as dictionaries.
        include_path: A directory of task definitions to add to lm-eval's built-in ones.
        limit: The sample size per task. The random sample is the same for every model.
    """

    def __init__(
        self,
        specs: Sequence[str | dict[str, Any]],
        *,
        include_path: Path | None = None,
        limit: int | None = None,
    ) -> None:
        if find_spec("lm_eval") is None:
            raise ValueError("tasks need lm-eval: pip install 'lm-eval[hf]'")
        if limit is not None:
            check_number("limit", limit, 1, 2**31, integer=True)
        if include_path is not None and not include_path.is_dir():
            raise NotADirectoryError(f"include_path {include_path} is not a directory")
        names = [spec for spec in specs if isinstance(spec, str)]
        manager = _get_task_manager(include_path, include_defaults=False)
        if not set(names) <= set(manager.all_subtasks):
            manager = _get_task_manager(include_path, include_defaults=True)
        for name in names:
            if name not in manager.all_tasks:
                similar = ", ".join(get_close_matches(name, manager.all_tasks)) or "see `lm-eval ls`"
                raise ValueError(f"lm-eval has no task {name!r} (similar: {similar})")
        set_seed(_SEED)  # some tasks shuffle their choices as they load
        try:
            with redirect_stdout(sys.stderr):
                self._loaded = manager.load(list(specs))
        except Exception as error:  # YAML, template, file and Hub errors have no common base class
            raise ValueError(f"cannot load {', '.join(names) or 'a local task'}: {error}") from error
        self._tasks = self._loaded["tasks"]
        for name, task in self._tasks.items():
            if getattr(task, "UNSAFE_CODE", False):
                raise ValueError(f"{name} runs code that the model writes; use the `lm_eval` command for it")
        self._samples = {
            name: sample_items(len(task.eval_docs), limit) for name, task in self._tasks.items() if limit
        }

    def evaluate(
        self, subject: Subject, *, batch_size: int = 1, reasoning: bool = False
    ) -> dict[str, dict[str, Any]]:
        """Return {task: {"samples": n, "metrics": {metric: {"value": x, "stderr": s or None}}}}.

        With `reasoning`, the chat template is applied, the generation limit is raised, and only the text
        after `</think>` is graded.
        """
        check_number("batch_size", batch_size, 1, 2**31, integer=True)
        from lm_eval import evaluate
        from lm_eval.models.huggingface import HFLM

        # lm-eval prints some of its progress, and the caller's stdout may be reserved for JSON.
        with redirect_stdout(sys.stderr):
            model = HFLM(
                subject.model,
                tokenizer=subject.tokenizer,
                backend="causal",
                batch_size=batch_size,
                think_end_token="</think>" if reasoning else None,
            )
            for task in self._tasks.values():
                task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
                task.set_fewshot_seed(_FEW_SHOT_SEED)
                if reasoning:
                    max_new_tokens = min(_MAX_REASONING_TOKENS, model.max_length * 3 // 4)
                    task.set_config("generation_kwargs", {"max_gen_toks": max_new_tokens}, update=True)
            set_seed(_SEED)
            output = evaluate(
                model,
                self._loaded,
                samples=self._samples or None,
                apply_chat_template=reasoning and subject.tokenizer.chat_template is not None,
                bootstrap_iters=_BOOTSTRAP_ITERATIONS,
                log_samples=False,
            )
        return {
            name: {"samples": row["sample_len"], "metrics": metrics}
            for name, row in output["results"].items()
            if (metrics := _read_metrics(row))
        }


@cache
def _get_task_manager(include_path: Path | None, include_defaults: bool) -> Any:
    """Return a cached `TaskManager`. `stock` adds lm-eval's built-in tasks, whose index takes seconds."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=include_path, include_defaults=include_defaults)


def sample_items(item_count: int, limit: int) -> list[int]:
    """Return up to `limit` random indices. A prefix would be biased: HellaSwag is sorted by source."""
    return sorted(random.Random(_SEED).sample(range(item_count), min(limit, item_count)))


def _read_metrics(row: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """Parse `row`, keyed by "metric,filter" and "metric_stderr,filter". "N/A" marks a missing value."""
    metrics = {}
    for key, value in row.items():
        metric, comma, answer_filter = key.partition(",")
        if comma and not metric.endswith("_stderr"):
            stderr = row.get(f"{metric}_stderr,{answer_filter}", "N/A")
            metrics[key.removesuffix(",none")] = {
                "value": float(value),
                "stderr": None if stderr == "N/A" else float(stderr),
            }
    return metrics
