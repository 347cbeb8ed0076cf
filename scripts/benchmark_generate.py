"""Time `generate` on the CPU against BF16 and llama.cpp, with random weights at the widths of real models.

    python -m scripts.benchmark_generate Llama-3.1-8B --peers IQ2_XXS Q2_K --head-bits 4

Implementations are interleaved in one process with the same thread count. A speed is the median of rounds.
"""

import argparse
import copy
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from transformers_cosvq.evaluation.speed import compute_decode_speed, measure_token_times

from .markdown_tables import format_markdown_table, format_row
from .random_models import MODEL_CONFIGS, build_dense_model, build_quantized_model

Runner = Callable[[int, int, int], list[float]]  # (threads, prompt tokens, new tokens) -> token times


def time_transformers(model: Any, threads: int, prompt_tokens: int, new_tokens: int) -> list[float]:
    torch.set_num_threads(threads)
    return measure_token_times(model, prompt_tokens, new_tokens)


def load_peer(name: str, config: Any, max_length: int, directory: Path) -> Runner:
    if name == "BF16":
        return partial(time_transformers, build_dense_model(config))
    from .llama_cpp_peer.model import Model, write_gguf

    write_gguf(directory / name, config, name)
    return Model(directory / name, max_length).measure_token_times


def print_speeds(runners: dict[str, Runner], threads: int, options: argparse.Namespace) -> None:
    """Print prefill and decode rows. Decoding follows the prompt, so it includes attention over it."""
    for prompt_tokens in options.prompt_tokens:
        rounds = [
            [runner(threads, prompt_tokens, options.new_tokens) for runner in runners.values()]
            for _ in range(options.rounds)
        ]
        by_runner = list(zip(*rounds, strict=True))
        prefill = [prompt_tokens / statistics.median(times[0] for times in runs) for runs in by_runner]
        decode = [statistics.median(map(compute_decode_speed, runs)) for runs in by_runner]
        for phase, (cosvq_speed, *peer_speeds) in (("prefill", prefill), ("decode", decode)):
            cells = (f"{speed:.2f} ({cosvq_speed / speed:.2f}×)" for speed in peer_speeds)
            print(format_row([phase, prompt_tokens, threads, f"{cosvq_speed:.2f}", *cells]), flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("widths", choices=MODEL_CONFIGS)
    parser.add_argument("--peers", nargs="*", default=["BF16"], help="BF16, or llama.cpp's types")
    parser.add_argument("--bits", type=float, default=2.0)
    parser.add_argument("--head-bits", type=int, default=8)
    parser.add_argument("--blocks", type=int, help="default: the real model's")
    parser.add_argument("--prompt-tokens", nargs="+", type=int, default=[128])
    parser.add_argument("--new-tokens", type=int, default=9)
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    config = copy.deepcopy(MODEL_CONFIGS[options.widths])
    config.num_hidden_layers = options.blocks or config.num_hidden_layers
    max_length = options.new_tokens + max(options.prompt_tokens)
    with tempfile.TemporaryDirectory() as directory:
        runners = {
            "CoS-VQ": partial(
                time_transformers, build_quantized_model(config, options.bits, options.head_bits)
            )
        }
        runners |= {name: load_peer(name, config, max_length, Path(directory)) for name in options.peers}
        for runner in runners.values():
            runner(options.threads[0], 1, 2)
        print("Tokens per second and, in parentheses, the speedup of CoS-VQ.\n")
        print(format_markdown_table(["phase", "prompt", "threads", *runners], "lrr" + "r" * len(runners)))
        for threads in options.threads:
            print_speeds(runners, threads, options)


if __name__ == "__main__":
    main()
