"""Measure a model's load time, generation speed and memory use."""

import sys
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

import psutil
import torch
from transformers import GenerationConfig
from transformers.generation import BaseStreamer

import cosvq_kernels

from ..nn import CosVQLinear
from .subject import Subject

SHORT_PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int
    rounds: int
    threads: int | None  # `None` keeps torch's default


class _TimestampStreamer(BaseStreamer):
    """Records a timestamp for the prompt and for each token, after `generate` copies it to the CPU."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure_token_times(model: Any, prompt_tokens: int, new_tokens: int, **options: Any) -> list[float]:
    """Return the seconds from the `generate` call to each new token, for a random prompt, greedily."""
    vocab_size, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    prompt = torch.randint(vocab_size, (1, prompt_tokens), generator=generator).to(model.device)
    # The model's generation config could enable sampling, beam search or an early stop.
    original_config, model.generation_config = model.generation_config, GenerationConfig()
    streamer, start = _TimestampStreamer(), time.perf_counter()
    try:
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=new_tokens,
            streamer=streamer,
            **options,
        )
    finally:
        model.generation_config = original_config
    return [timestamp - start for timestamp in streamer.times[1:]]


def compute_decode_speed(times: list[float]) -> float:
    """Return tokens per second, excluding the first token."""
    return (len(times) - 1) / (times[-1] - times[0])


def list_kernel_names(model: torch.nn.Module) -> list[str]:
    layers = (module for module in model.modules() if isinstance(module, CosVQLinear))
    return sorted({cosvq_kernels.get_kernel_name(layer.matrix) for layer in layers})


def check_workload(subject: Subject, workload: Workload) -> None:
    max_length = max(workload.prompt_tokens, SHORT_PROMPT_TOKENS + workload.new_tokens)
    if subject.context_length and max_length > subject.context_length:
        raise ValueError(
            f"--prompt-tokens and --new-tokens need a context of {max_length} tokens; "
            f"the context length of {subject.name} is {subject.context_length}"
        )


def measure_speed(subject: Subject, workload: Workload) -> dict[str, Any]:
    """Run `workload`. Load time and memory are valid only in a process that has not run a model before."""
    if workload.threads:
        torch.set_num_threads(workload.threads)
    subject.import_architecture()  # takes seconds for any checkpoint, so it is not timed
    baseline_bytes, start = _get_memory_usage(subject.device)[0], time.perf_counter()
    model = subject.model
    load_end = time.perf_counter()
    measure_token_times(model, 1, 2)  # pages in the memory-mapped weights and loads the kernels
    warm_up_end, used_bytes = time.perf_counter(), _get_memory_usage(subject.device)[0]

    if subject.device.type != "cpu":  # GPU kernels are compiled per input length
        for length in (SHORT_PROMPT_TOKENS, workload.prompt_tokens):
            measure_token_times(model, length, 1)
    rounds = range(workload.rounds)
    decode_times = [measure_token_times(model, SHORT_PROMPT_TOKENS, workload.new_tokens) for _ in rounds]
    prefill_seconds = [measure_token_times(model, workload.prompt_tokens, 1)[0] for _ in rounds]
    return {
        "model": subject.name,
        "device": str(subject.device),
        "dtype": str(model.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "kernels": list_kernel_names(model),
        "decode_tokens_per_second": median(map(compute_decode_speed, decode_times)),
        "prefill_tokens_per_second": workload.prompt_tokens / median(prefill_seconds),
        "first_token_seconds": median(times[0] for times in decode_times),
        "load_seconds": load_end - start,
        "warm_up_seconds": warm_up_end - load_end,
        "memory_bytes": used_bytes - baseline_bytes,
        "peak_memory_bytes": _get_memory_usage(subject.device)[1] - baseline_bytes,
    }


def _get_memory_usage(device: torch.device) -> tuple[int, int]:
    """Return the current and the peak bytes in use on `device`."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device), torch.accelerator.max_memory_allocated(device)
    usage = psutil.Process().memory_info()
    if sys.platform == "win32":
        return usage.rss, usage.peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return usage.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
