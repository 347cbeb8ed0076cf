"""Time `CosVQLinear` against torch's BF16 linear, on the CPU or a GPU, and against llama.cpp's ggml.

    python -m scripts.benchmark_linear [--bits 2] [--tokens 1] [--threads 1 2] [--peers BF16 IQ2_XXS Q2_K]
    python -m scripts.benchmark_linear --codebook chained --peers signed

Each implementation cycles through enough layers to exceed the cache, and they are interleaved so that noise
affects all alike. A time is the median over the rounds. CoS-VQ's includes the rotation and call overhead.
"""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cosvq_kernels import get_kernel_name
from cosvq_kernels.layout import ceil_div

from .markdown_tables import format_markdown_table, format_row
from .random_models import build_quantized_layer

CYCLED_BYTES = 256 << 20
CODEBOOKS = ("signed", "chained", "free")
DENSE_DTYPES = {"BF16": torch.bfloat16, "FP32": torch.float32}


class Benchmark(NamedTuple):
    run: Callable[[], object]
    layer_count: int

    def measure_seconds_per_layer(self) -> float:
        start = time.perf_counter()
        self.run()
        return (time.perf_counter() - start) / self.layer_count


def get_layer_count(layer_bytes: int, x: Tensor) -> int:
    """Return the number of layers to cycle through: fewer with many tokens, where compute dominates."""
    return ceil_div(CYCLED_BYTES, layer_bytes * ceil_div(len(x), 8))


def build_torch_benchmark(layer: nn.Linear, x: Tensor) -> Benchmark:
    layers = [copy.deepcopy(layer).to(x.device) for _ in range(get_layer_count(layer.weight.nbytes, x))]

    def run() -> float:
        for layer_copy in layers:
            y = layer_copy(x)
        return y[0, 0].item()  # synchronizes a GPU

    return Benchmark(run, len(layers))


@contextmanager
def open_ggml_benchmark(name: str, rows: int, x: Tensor) -> Iterator[Benchmark]:
    import gguf

    from .llama_cpp_peer.ggml import MatmulGraph, build_random_weights

    ggml_type = gguf.GGMLQuantizationType[name]
    layer_count = get_layer_count(build_random_weights(ggml_type, rows, x.shape[1]).nbytes, x)
    with closing(MatmulGraph(ggml_type, rows, x, layer_count)) as graph:
        graph.run(1)
        expected = x.numpy() @ gguf.dequantize(graph.packed_weights[:16], ggml_type).T
        if not np.linalg.norm(graph.read_output()[:, :16] - expected) < 0.05 * np.linalg.norm(expected):
            raise RuntimeError(f"ggml's {name} matmul differs from the dequantized result by more than 5%")
        yield Benchmark(lambda: graph.run(torch.get_num_threads()), layer_count)


def build_read_benchmark(size: int, device: str) -> Benchmark:
    """Return a benchmark that only reads `size` bytes per layer, to measure memory bandwidth."""
    values = torch.ones(CYCLED_BYTES // 4, device=device)
    return Benchmark(lambda: values.dot(values).item(), CYCLED_BYTES // size)


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["4096x4096", "14336x4096"], help="outputs x inputs")
    parser.add_argument("--bits", nargs="+", type=float, default=[2.0])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1])
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--peers", nargs="*", default=["BF16"], help="BF16, FP32, codebooks or ggml types")
    parser.add_argument("--dtype", default="bfloat16", help="of the quantized layer's activations")
    parser.add_argument("--codebook", choices=CODEBOOKS, default="signed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args(argv)

    header = ["shape", "bits", "tokens", "threads", "kernel", "µs", "of bandwidth", *options.peers]
    print("Each peer's column is the speedup of CoS-VQ over it.\n")
    print(format_markdown_table(header, "lrrrlrr" + "r" * len(options.peers)))
    for shape, bits, tokens in itertools.product(options.shapes, options.bits, options.tokens):
        rows, columns = map(int, shape.split("x"))
        dense = nn.Linear(columns, rows, bias=False, dtype=torch.bfloat16)
        layer = build_quantized_layer(dense, bits, options.codebook).to(options.device)
        x = torch.randn(tokens, columns, device=options.device)
        inputs = x.to(getattr(torch, options.dtype))
        with ExitStack() as stack:
            benchmarks = [
                build_torch_benchmark(layer, inputs),
                build_read_benchmark(layer.weight.nbytes, options.device),
            ]
            for name in options.peers:
                if name in CODEBOOKS:
                    peer = build_torch_benchmark(build_quantized_layer(dense, bits, name), inputs)
                elif name in DENSE_DTYPES:
                    dtype = DENSE_DTYPES[name]
                    peer = build_torch_benchmark(copy.deepcopy(dense).to(dtype), x.to(dtype))
                else:
                    peer = stack.enter_context(open_ggml_benchmark(name, rows, x))
                benchmarks.append(peer)
            for benchmark in benchmarks:
                benchmark.run()  # compiles
            for threads in options.threads:
                torch.set_num_threads(threads)
                rounds = [
                    [benchmark.measure_seconds_per_layer() for benchmark in benchmarks]
                    for _ in range(options.rounds)
                ]
                cosvq_seconds, read_seconds, *peer_seconds = map(statistics.median, zip(*rounds, strict=True))
                setting = (shape, f"{bits:g}", tokens, threads, get_kernel_name(layer.matrix))
                ratios = (f"{seconds / cosvq_seconds:.2f}×" for seconds in peer_seconds)
                cells = [
                    *setting,
                    f"{cosvq_seconds * 1e6:.0f}",
                    f"{read_seconds / cosvq_seconds:.0%}",
                    *ratios,
                ]
                print(format_row(cells), flush=True)


if __name__ == "__main__":
    main()
