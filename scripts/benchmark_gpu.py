"""Time whole models on a GPU. Their weights are random, so nothing is downloaded.

    python -m scripts.benchmark_gpu generate [--widths Llama-3.1-8B] [--bits 2] [--head-bits 8]
    python -m scripts.benchmark_gpu quantize [--widths Qwen3-4B] [--blocks 2 4]

`generate` runs the BF16 and the quantized model alternately, with the same settings, and prints medians.
`quantize` runs the whole pipeline on two shallow models, and extrapolates linearly to the real depth.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from transformers import CompileConfig, PreTrainedModel

from transformers_cosvq import CosVQConfig
from transformers_cosvq.distillation import student, trainer
from transformers_cosvq.evaluation.speed import (
    SHORT_PROMPT_TOKENS,
    compute_decode_speed,
    list_kernel_names,
    measure_token_times,
)
from transformers_cosvq.pipeline.effort import resolve_effort
from transformers_cosvq.pipeline.quantize import quantize_model
from transformers_cosvq.pipeline.run_plan import RunPlan, resolve_compute_device
from transformers_cosvq.pipeline.text import Calibration

from .random_models import MODEL_CONFIGS, build_dense_model, build_quantized_model

# The first tokens of each call record the CUDA graph again, for a new cache.
UNTIMED_TOKENS = 4
WARM_UP_SEQUENCES = 4


def measure_decode_speed(model: PreTrainedModel, token_count: int, **settings: Any) -> float:
    times = measure_token_times(model, SHORT_PROMPT_TOKENS, UNTIMED_TOKENS + token_count + 1, **settings)
    # `generate` may stream each token one step late, and so the last two together.
    return compute_decode_speed(times[UNTIMED_TOKENS - 1 : -1])


def measure_prefill_speed(model: PreTrainedModel, token_count: int) -> float:
    return token_count / measure_token_times(model, token_count, 1)[0]


def benchmark_generation(options: argparse.Namespace) -> None:
    config, device = MODEL_CONFIGS[options.widths], options.device
    models = (
        build_dense_model(config, device),
        build_quantized_model(config, options.bits, options.head_bits, device),
    )
    # On a CPU, which only tests this script, the model is traced but no code is generated.
    compile_config = CompileConfig() if device.type == "cuda" else CompileConfig(backend="eager", mode=None)
    compile_config._compile_all_devices = True
    measure_decode = partial(measure_decode_speed, token_count=options.new_tokens)
    benchmarks: dict[str, Callable[[PreTrainedModel], float]] = {
        f"prefill, {options.prompt_tokens} tokens": partial(
            measure_prefill_speed, token_count=options.prompt_tokens
        ),
        "decode, eager": measure_decode,
        "decode, compiled": partial(
            measure_decode, cache_implementation="static", compile_config=compile_config
        ),
    }

    kernel = ", ".join(list_kernel_names(models[1]))
    print(f"{options.widths} widths, bits={options.bits:g}, head_bits={options.head_bits}, kernel: {kernel}")
    print("| phase | BF16 tokens/s | CosVQ tokens/s | ratio |\n" + "|---" * 4 + "|")
    for name, measure_speed in benchmarks.items():
        _, *rounds = ([measure_speed(model) for model in models] for _ in range(options.rounds + 1))
        dense_speed, speed = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {dense_speed:.0f} | {speed:.0f} | {speed / dense_speed:.2f}× |", flush=True)


def measure_quantize_seconds(options: argparse.Namespace, block_count: int, sequence_count: int) -> float:
    """Time a run on a model in CPU memory, where `from_pretrained` loads it by default."""
    full_config = MODEL_CONFIGS[options.widths]
    overrides = {"num_hidden_layers": block_count, "layer_types": None}
    model_config = type(full_config).from_dict(full_config.to_dict() | overrides)
    model = build_dense_model(model_config, options.device).cpu()
    config = CosVQConfig(
        options.bits, head_bits=options.head_bits, num_samples=sequence_count, seq_len=options.seq_len
    )
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(
        model_config.vocab_size, (sequence_count + 1, options.seq_len), generator=generator
    )
    effort = resolve_effort(model, config, options.device)
    plan = RunPlan(options.device, effort, lambda: Calibration(tokens[1:], tokens[:1], {}))
    start = perf_counter()
    # Disable early stopping, which random weights would trigger, and the cache of decoded blocks, which
    # would not fit at the real depth.
    with (
        patch.object(trainer, "_EARLY_STOPPING_CHECKS", sys.maxsize),
        patch.object(student, "_MEMORY_FRACTION", 0),
    ):
        quantize_model(model, config, plan)
    return perf_counter() - start


def benchmark_quantization(options: argparse.Namespace) -> None:
    (min_depth, max_depth), full_depth = options.blocks, MODEL_CONFIGS[options.widths].num_hidden_layers
    print(f"{options.widths} widths, {options.sequences} sequences of {options.seq_len} tokens")
    print("| blocks | seconds |\n|---|---|")
    measure_quantize_seconds(options, 1, WARM_UP_SEQUENCES)
    seconds = {}
    for depth in (max_depth, min_depth):  # in this order, a late kernel compilation overestimates the time
        seconds[depth] = measure_quantize_seconds(options, depth, options.sequences)
        print(f"| {depth} | {seconds[depth]:.1f} |", flush=True)
    seconds_per_block = (seconds[max_depth] - seconds[min_depth]) / (max_depth - min_depth)
    total_seconds = seconds[max_depth] + (full_depth - max_depth) * seconds_per_block
    print(f"| {full_depth}, extrapolated | {total_seconds:.0f} |")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def add_command(
        name: str, run: Callable[[argparse.Namespace], None], widths: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        command.add_argument("--widths", choices=MODEL_CONFIGS, default=widths)
        command.add_argument("--bits", type=float, default=2.0)
        command.add_argument("--head-bits", type=int, choices=[4, 8, 16], default=8)
        command.add_argument("--device", type=resolve_compute_device, default="cuda")
        return command

    command = add_command("generate", benchmark_generation, "Llama-3.1-8B")
    command.add_argument("--prompt-tokens", type=int, default=2048)
    command.add_argument("--new-tokens", type=int, default=48)
    command.add_argument("--rounds", type=int, default=3)
    command = add_command("quantize", benchmark_quantization, "Qwen3-4B")
    command.add_argument("--blocks", type=int, nargs=2, default=[2, 4], help="two increasing depths")
    command.add_argument("--sequences", type=int, default=320)
    command.add_argument("--seq-len", type=int, default=2048)

    options = parser.parse_args(arguments)
    if options.run is benchmark_quantization and not 0 < options.blocks[0] < options.blocks[1]:
        parser.error(f"--blocks must be two positive, increasing depths, got {options.blocks}")
    options.run(options)


if __name__ == "__main__":
    main()
