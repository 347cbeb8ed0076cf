"""Run one entry on one model: pass the calibration tokens to its driver, then score the returned weights."""

import hashlib
import os
import platform
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import PreTrainedModel

from transformers_cosvq.evaluation.corpora import read_file
from transformers_cosvq.evaluation.subject import Subject
from transformers_cosvq.evaluation.text import evaluate_text
from transformers_cosvq.options import CPU_EFFORTS
from transformers_cosvq.pipeline.text import load_calibration

from .drivers.job import Job, compute_probe_loss, find_decoder_layers
from .entries import Entry
from .environments import prepare_interpreter
from .results import ROOT, Result, get_short_name

# In nats. Native kernels round their inputs to 8 bits; a misread weight changes the loss by several nats.
PROBE_TOLERANCE = 0.05


@dataclass(frozen=True)
class BenchmarkSettings:
    """The data and sizes that all entries share."""

    data: Path
    text: Path
    sequences: int = 128
    seq_len: int = 512
    seed: int = 0
    windows: int = 8
    window_len: int = 1024


def measure_entry(model: str, entry: Entry, benchmark: BenchmarkSettings, cache: Path) -> Result:
    if entry.settings.get("effort") == "fast":  # this effort is defined by its small calibration set
        fast = CPU_EFFORTS["fast"]
        benchmark = replace(
            benchmark,
            sequences=min(benchmark.sequences, fast.num_samples),
            seq_len=min(benchmark.seq_len, fast.seq_len),
        )
    reference, subject = (Subject(model, dtype="float32", device="cpu") for _ in range(2))
    calibration = load_calibration(
        benchmark.data,
        reference.tokenizer,
        reference.model,
        num_samples=benchmark.sequences,
        seq_len=benchmark.seq_len,
        seed=benchmark.seed,
        device="cpu",
    )
    cache_directory = cache / get_short_name(model) / entry.driver
    cache_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache_directory) as directory:
        job = Job(
            entry.name,
            model,
            entry.settings,
            str(benchmark.data.resolve()),
            benchmark.seed,
            directory,
            str(cache_directory),
        )
        job.write(calibration.tokens)
        _run_driver(entry.driver, job, cache)
        tensors, driver_result = job.read_result()
        replace_weights(subject.model, tensors)

    loss = compute_probe_loss(subject.model, calibration.tokens)
    if not abs(loss - driver_result.probe_loss) <= PROBE_TOLERANCE:
        raise ValueError(
            f"the dequantized weights give a loss of {loss:.4f}, but the quantizer's runtime "
            f"gives {driver_result.probe_loss:.4f}; the tolerance is {PROBE_TOLERANCE}"
        )
    scores = evaluate_text(
        subject,
        read_file(benchmark.text),
        reference=reference,
        seq_len=benchmark.window_len,
        windows=benchmark.windows,
    )
    weight_count = sum(layer.weight.numel() for layer in find_decoder_layers(reference.model).values())
    return {
        "name": entry.name,
        "method": entry.method,
        "model": model,
        "command": f"python -m {__package__}.run {entry.name} --model {model} --data DATA --text TEXT",
        "settings": entry.settings,
        "versions": driver_result.versions,
        "hardware": {"machine": platform.machine(), "isa": torch.backends.cpu.get_cpu_capability()},
        "calibration": calibration.description | {"seed": benchmark.seed},
        "evaluation": {
            "sha256": hashlib.sha256(benchmark.text.read_bytes()).hexdigest(),
            "windows": benchmark.windows,
            "seq_len": benchmark.window_len,
        },
        "cpu_seconds": round(driver_result.cpu_seconds, 1),
        "weights": weight_count,
        "stored_bytes": driver_result.stored_bytes,
        "bits_per_weight": 8 * driver_result.stored_bytes / weight_count,
        "probe_loss": {"own_model": driver_result.probe_loss, "dequantized": loss},
        "details": driver_result.details,
        "scores": scores,
    }


def _run_driver(driver: str, job: Job, cache: Path) -> None:
    command = [
        str(prepare_interpreter(driver, cache)),
        "-m",
        f"{__package__}.drivers.{driver}",
        job.directory,
    ]
    log = Path(job.cache_directory, f"{job.name}.log")
    with log.open("w") as file:
        # Peers write log files to the working directory.
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        process = subprocess.run(command, cwd=job.directory, env=environment, stdout=file, stderr=file)
    if process.returncode:
        raise OSError(f"the driver exited with status {process.returncode}; see {log}")


def replace_weights(model: PreTrainedModel, tensors: dict[str, Tensor]) -> None:
    """Load `tensors`, which must replace every decoder linear layer and neither head nor embeddings."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    protected_weights = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    for name in tensors:
        if name not in parameters or any(parameters[name] is protected for protected in protected_weights):
            raise ValueError(f"{name} may not be replaced")
    for name, layer in find_decoder_layers(model).items():
        if torch.equal(tensors.get(f"{name}.weight", layer.weight), layer.weight):
            raise ValueError(f"{name} was not quantized")
    model.load_state_dict(tensors, strict=False)
