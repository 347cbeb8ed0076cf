"""llama.cpp's presets with an importance matrix, for models of GPT-2's architecture."""

import json
import math
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .job import (
    PROBE_TOKENS,
    DriverResult,
    Job,
    find_decoder_layers,
    get_cpu_seconds,
    get_versions,
    load_original,
    transpose_if_conv1d,
)

CONDA_PREFIX = Path(sys.prefix, "conda")
THREADS = str(torch.get_num_threads())
FP32_FLAGS = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", THREADS)


def run_program(program: str, *arguments: str | Path) -> str:
    process = subprocess.run([CONDA_PREFIX / "bin" / program, *arguments], capture_output=True, text=True)
    if process.returncode:
        raise OSError(f"{program} failed: {process.stderr[-2000:]}")
    return process.stdout + process.stderr


def format_token(token: int) -> str:
    return f"{token:06},"


def get_gguf_name(model: PreTrainedModel, name: str) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, model.config.n_layer)
    return names.get_name(name, try_suffixes=(".weight", ".bias"))


def write_gguf(model: PreTrainedModel, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.GPT2])
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    # llama.cpp reads text, and decoded tokens do not tokenize back to themselves. With numerals for a
    # vocabulary and the longest-match tokenizer, it reads exactly the tokens that the other methods get.
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list([format_token(token) for token in range(config.vocab_size)])

    layers = {f"{name}.weight": layer for name, layer in find_decoder_layers(model).items()}
    for name, tensor in model.named_parameters():
        values = transpose_if_conv1d(layers[name], tensor.data) if name in layers else tensor.data
        writer.add_tensor(get_gguf_name(model, name), values.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_text(tokens: Tensor, path: Path) -> Path:
    path.write_text("".join(map(format_token, tokens.flatten().tolist())))
    return path


def compute_importance_matrix(job: Job, source: Path) -> tuple[Path, float]:
    """Return the importance matrix, cached for all presets, and the CPU seconds that it took."""
    tokens = job.tokens
    matrix = Path(job.cache_directory, f"imatrix-{job.tokens_sha256[:16]}.gguf")
    seconds = matrix.with_suffix(".seconds")  # written last: llama.cpp also saves unfinished matrices
    if not seconds.exists():
        text, length = write_text(tokens, job.get_path("calibration.txt")), str(tokens.shape[1])
        output = run_program("llama-tokenize", "-m", source, "-f", text, "--ids", "--log-disable")
        if json.loads(output.splitlines()[0]) != tokens.flatten().tolist():
            raise ValueError("llama.cpp does not read the calibration tokens as they were written")
        start = get_cpu_seconds()
        sizes = ("--ctx-size", length, "--batch-size", length)
        run_program("llama-imatrix", "-m", source, "-f", text, "-o", matrix, "--no-ppl", *sizes, *FP32_FLAGS)
        seconds.write_text(str(get_cpu_seconds() - start))
    return matrix, float(seconds.read_text())


def compute_native_probe_loss(job: Job, quantized: Path) -> float:
    probe = job.tokens[0, :PROBE_TOKENS]
    text = write_text(probe.repeat(2), job.get_path("probe.txt"))  # it refuses less than two contexts of text
    sizes = ("--ctx-size", str(len(probe)), "--batch-size", str(len(probe)), "--chunks", "1")
    output = run_program("llama-perplexity", "-m", quantized, "-f", text, *sizes, *FP32_FLAGS)
    return math.log(float(re.findall(r"Final estimate: PPL = (\S+)", output)[0]))


def main(job: Job) -> None:
    model = load_original(job.model)
    source, quantized = job.get_path("original.gguf"), job.get_path("quantized.gguf")
    write_gguf(model, source)
    matrix, seconds = compute_importance_matrix(job, source)
    start = get_cpu_seconds()
    options = ("--imatrix", matrix, "--token-embedding-type", "f32", "--leave-output-tensor")
    run_program("llama-quantize", *options, source, quantized, job.settings["preset"], THREADS)
    seconds += get_cpu_seconds() - start

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(quantized).tensors}
    weights, stored_bytes, types = {}, 0, Counter[str]()
    for name, layer in find_decoder_layers(model).items():
        tensor = stored[get_gguf_name(model, f"{name}.weight")]
        # A preset mixes types with blocks of 256 by design. Every fallback type has smaller blocks.
        if gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] != gguf.QK_K:
            raise ValueError(f"{tensor.name} fell back to {tensor.tensor_type.name}")
        values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
        weights[f"{name}.weight"] = transpose_if_conv1d(layer, values)
        stored_bytes += int(tensor.n_bytes)
        types[tensor.tensor_type.name] += 1

    (package,) = CONDA_PREFIX.glob("conda-meta/llama.cpp-*.json")
    package_versions = {"llama.cpp": json.loads(package.read_text())["version"]} | get_versions("gguf")
    job.write_result(
        weights,
        DriverResult(
            stored_bytes,
            compute_native_probe_loss(job, quantized),
            seconds,
            package_versions,
            {"types": types},
        ),
    )


if __name__ == "__main__":
    main(Job.read())
