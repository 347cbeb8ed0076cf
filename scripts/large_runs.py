"""Measure `cosvq quantize` on models with random weights: memory, time, and resuming after a kill.

    python -m scripts.large_runs scaling DIR     # against depth and tokens, on a narrow model
    python -m scripts.large_runs wide DIR        # Llama-3.1-8B's widths; the same command resumes
    python -m scripts.large_runs kills DIR       # killed at random times, and resumed each time

Peak memory is the maximum resident set size, which includes memory-mapped files. Needs Linux.
"""

import argparse
import json
import random
import shutil
import string
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from transformers_cosvq.checkpoint.files import list_weight_files

from .markdown_tables import format_markdown_table, format_row
from .random_models import MODEL_CONFIGS, build_meta_model
from .tiny_models import build_tokenizer

_SHARD_BYTES = 1 << 30
_USAGE_HEADER = ("Peak GB", "Seconds", "CPU seconds")
# A process inherits its parent's peak RSS, so a small intermediate process starts the command.
_USAGE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print([usage.ru_maxrss, usage.ru_utime + usage.ru_stime], file=open(sys.argv[1], "w"))
"""


class Usage(NamedTuple):
    peak_gb: float
    seconds: float
    cpu_seconds: float

    def format_cells(self) -> list[str]:
        return [f"{self.peak_gb:.2f}", f"{self.seconds:.0f}", f"{self.cpu_seconds:.0f}"]


def build_narrow_config(width: int, depth: int) -> LlamaConfig:
    sizes = {"hidden_size": width, "intermediate_size": 7 * width // 2, "num_hidden_layers": depth}
    return LlamaConfig(vocab_size=8192, num_attention_heads=8, num_key_value_heads=2, **sizes)


def write_source(config: LlamaConfig, directory: Path) -> Path:
    """Write a random BF16 model, one shard at a time, and calibration text. An existing model is reused."""
    if (directory / SAFE_WEIGHTS_INDEX_NAME).exists():
        return directory
    model, generator = build_meta_model(config), torch.Generator().manual_seed(0)
    model.config.save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    (directory / "text.txt").write_text(
        "".join(random.Random(0).choices(string.ascii_letters + " ", k=1 << 20))
    )
    shapes, files, shard = {name: weight.shape for name, weight in model.named_parameters()}, {}, {}
    for tensor_number, (name, shape) in enumerate(shapes.items(), 1):
        tensor = torch.ones(shape, dtype=torch.bfloat16)
        shard[name] = tensor.normal_(0, 0.02, generator=generator) if len(shape) > 1 else tensor
        if tensor_number == len(shapes) or sum(weight.nbytes for weight in shard.values()) >= _SHARD_BYTES:
            save_file(shard, directory / (file := f"model-{tensor_number:05}.safetensors"), {"format": "pt"})
            files, shard = files | dict.fromkeys(shard, file), {}
    (directory / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return directory


def build_command(source: Path, output: Path, flags: list[str]) -> list[str]:
    path_arguments = [str(source), "--output", str(output), "--dataset", str(source / "text.txt")]
    return [sys.executable, "-m", "transformers_cosvq.cli", "quantize", *path_arguments, *flags]


def measure_usage(source: Path, output: Path, flags: list[str]) -> Usage:
    shutil.rmtree(output, ignore_errors=True)
    start, report = time.perf_counter(), output.with_suffix(".usage")
    wrapper = [sys.executable, "-c", _USAGE_SCRIPT, str(report)]
    subprocess.run([*wrapper, *build_command(source, output, flags)], stdout=sys.stderr, check=True)
    kilobytes, cpu_seconds = json.loads(report.read_text())
    return Usage(kilobytes * 1024 / 1e9, time.perf_counter() - start, cpu_seconds)


def get_source_gb(source: Path) -> float:
    return sum(file.stat().st_size for file in list_weight_files(source)) / 1e9


def measure_scaling(options: argparse.Namespace, flags: list[str]) -> None:
    print(format_markdown_table(["Blocks", "Tokens", "Source GB", *_USAGE_HEADER], "r" * 6))
    min_depth = options.blocks or 2
    for depth, sequences in (
        (min_depth, 8),
        (5 * min_depth, 8),
        (10 * min_depth, 8),
        (min_depth, 64),
        (min_depth, 128),
    ):
        source = write_source(
            build_narrow_config(options.width, depth), options.directory / f"narrow-{options.width}-{depth}"
        )
        calibration_flags = ["--effort=fast", "--seq-len=256", f"--num-samples={sequences}"]
        usage = measure_usage(source, options.directory / "quantized", [*calibration_flags, *flags])
        cells = [depth, f"{256 * sequences:,}", f"{get_source_gb(source):.2f}", *usage.format_cells()]
        print(format_row(cells), flush=True)


def measure_wide_model(options: argparse.Namespace, flags: list[str]) -> None:
    full = MODEL_CONFIGS["Llama-3.1-8B"]
    depth = options.blocks or full.num_hidden_layers
    config = LlamaConfig.from_dict(full.to_dict() | {"num_hidden_layers": depth})
    source = write_source(config, options.directory / f"wide-{depth}")
    calibration_flags = ["--effort=fast", "--seq-len=64", "--num-samples=4"]
    usage = measure_usage(source, options.directory / f"wide-{depth}-quantized", [*calibration_flags, *flags])
    cells = [depth, f"{get_source_gb(source):.2f}", *usage.format_cells()]
    print(format_markdown_table(["Blocks", "Source GB", *_USAGE_HEADER], "r" * 5, [cells]))


def check_resume_after_kills(options: argparse.Namespace, flags: list[str]) -> None:
    """Kill each attempt at a random time after it opens its work directory, and compare the results."""
    depth = options.blocks or 8
    source = write_source(
        build_narrow_config(options.width, depth), options.directory / f"narrow-{options.width}-{depth}"
    )
    flags = ["--seq-len=64", "--num-samples=128", "--overwrite", *flags]
    expected, output = options.directory / "uninterrupted", options.directory / "resumed"
    seconds = measure_usage(source, expected, flags).seconds
    rng, kill_count, finished_count = random.Random(0), 0, 0
    while kill_count < options.kills or output.with_suffix(".partial").exists():
        with subprocess.Popen(
            build_command(source, output, flags), stdout=sys.stderr, stderr=subprocess.PIPE
        ) as process:
            assert process.stderr is not None
            next(line for line in process.stderr if line.startswith(b"Expect about"))
            try:
                process.communicate(
                    timeout=rng.uniform(0, seconds / 2) if kill_count < options.kills else None
                )
            except subprocess.TimeoutExpired:
                process.kill()
                kill_count += 1
                print(f"Kill {kill_count}: {_parse_stage(process.communicate()[1])}", flush=True)
                continue
        if process.returncode or not _is_same_checkpoint(output, expected):
            raise SystemExit(
                f"the run that ended after kill {kill_count} failed or differs from the uninterrupted one"
            )
        finished_count += 1
    print(
        f"{kill_count} kills; all {finished_count} finished runs equal the uninterrupted one, byte for byte."
    )


def _parse_stage(progress: bytes) -> str:
    bar = progress.decode(errors="replace").strip().rpartition("\r")[2]
    return f"{bar.partition(':')[0]} {bar.rpartition('|')[2].partition('[')[0].strip()}".strip() or "starting"


def _is_same_checkpoint(actual: Path, expected: Path) -> bool:
    names = ["config.json", *(file.name for file in list_weight_files(expected))]
    return all((actual / name).read_bytes() == (expected / name).read_bytes() for name in names)


def main(argv: list[str] | None = None) -> None:
    jobs = {"scaling": measure_scaling, "wide": measure_wide_model, "kills": check_resume_after_kills}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("directory", type=Path, help="where the models are written")
    parser.add_argument("--blocks", type=int, help="the block count; for scaling, the minimum")
    parser.add_argument("--width", type=int, default=1024, help="the hidden size of the narrow model")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument(
        "--flags", nargs=argparse.REMAINDER, default=[], help="remaining arguments, passed to cosvq quantize"
    )
    options = parser.parse_args(argv)
    jobs[options.job](options, options.flags)


if __name__ == "__main__":
    main()
