"""The input and the result of a driver, passed as files in one directory, and helpers for drivers."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

PROBE_TOKENS = 256


@dataclass
class DriverResult:
    """The measurements that a driver returns with its dequantized tensors.

    Attributes:
        stored_bytes: The size of all data that replaces the decoder's linear weights.
        probe_loss: `compute_probe_loss` in the quantizer's runtime.
        cpu_seconds: The time to quantize, calibration included.
    """

    stored_bytes: int
    probe_loss: float
    cpu_seconds: float
    versions: dict[str, str]
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Job:
    """One model to quantize with one set of settings.

    Attributes:
        data: The directory of calibration text from which `tokens` was drawn.
        directory: Holds this job's files, and is deleted afterwards.
        cache_directory: Holds files that outlive the job; one per model and quantizer.
    """

    name: str
    model: str
    settings: dict[str, Any]
    data: str
    seed: int
    directory: str
    cache_directory: str

    def get_path(self, name: str) -> Path:
        return Path(self.directory, name)

    def write(self, tokens: Tensor) -> None:
        self.get_path("job.json").write_text(json.dumps(vars(self)))
        save_file({"tokens": tokens.contiguous()}, self.get_path("tokens.safetensors"))

    @classmethod
    def read(cls) -> "Job":
        return cls(**json.loads(Path(sys.argv[1], "job.json").read_text()))

    @property
    def tokens(self) -> Tensor:
        return load_file(self.get_path("tokens.safetensors"))["tokens"]

    @property
    def tokens_sha256(self) -> str:
        return hashlib.sha256(self.tokens.numpy().tobytes()).hexdigest()

    def write_result(self, tensors: dict[str, Tensor], driver_result: DriverResult) -> None:
        """`tensors` replace those of the same name and shape in the original model."""
        tensors = {name: tensor.detach().float().contiguous() for name, tensor in tensors.items()}
        save_file(tensors, self.get_path("dequantized.safetensors"))
        self.get_path("outcome.json").write_text(json.dumps(vars(driver_result)))

    def read_result(self) -> tuple[dict[str, Tensor], DriverResult]:
        driver_result = DriverResult(**json.loads(self.get_path("outcome.json").read_text()))
        return load_file(self.get_path("dequantized.safetensors")), driver_result


def load_original(model: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def find_decoder_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def transpose_if_conv1d(layer: nn.Linear | Conv1D, weight: Tensor) -> Tensor:
    """Convert `weight` between the layout of `layer` and [out_features, in_features]."""
    return weight.T if isinstance(layer, Conv1D) else weight


@torch.no_grad()
def extract_weights(original: PreTrainedModel, get_layer: Callable[[str], nn.Module]) -> dict[str, Tensor]:
    """Return each quantized layer's effective weight, by passing the identity matrix through it."""
    weights = {}
    for name, layer in find_decoder_layers(original).items():
        columns = transpose_if_conv1d(layer, layer.weight).shape[1]
        outputs = get_layer(name)(torch.eye(columns + 1, columns))  # the last row, all zeros, gives the bias
        weights[f"{name}.weight"] = transpose_if_conv1d(layer, (outputs[:-1] - outputs[-1]).T)
    return weights


def count_packed_bytes(original: PreTrainedModel, get_layer: Callable[[str], Any]) -> int:
    """Return the size of codes, zero points and scales in the layout that GPTQ and AutoRound share."""
    layers = map(get_layer, find_decoder_layers(original))
    return sum(layer.qweight.nbytes + layer.qzeros.nbytes + layer.scales.half().nbytes for layer in layers)


@torch.no_grad()
def compute_probe_loss(model: nn.Module, tokens: Tensor) -> float:
    """Return the mean loss over the second half of a short text, which is the half that llama.cpp reports."""
    probe = tokens[0, :PROBE_TOKENS]
    half = len(probe) // 2
    logits = model(probe[None], use_cache=False).logits[0]
    return nn.functional.cross_entropy(logits[half:-1].float(), probe[half + 1 :]).item()


def get_cpu_seconds() -> float:
    """Return the CPU seconds of this process and of its finished children."""
    return sum(os.times()[:4])


def get_versions(*packages: str) -> dict[str, str]:
    return {name: version(name) for name in (*packages, "torch", "transformers")}
