"""Compiles, without a GPU, the kernels that a range of calls select. Prints one JSON line per launch.

Usage: python gpu_compile.py CAPABILITY
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from cosvq_kernels import CHAINED, FREE, INT8, SIGNED
from cosvq_kernels.gpu import beam, envelope, expand, launch, search
from matrices import make_random_matrix

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
# tokens, dtype, bias dtype; the matrix: rows, columns, dim, rotation, group, format
LINEAR_CASES = [
    (1, BF16, None, (4096, 14336, 6, 7168, 0, SIGNED)),
    (1, FP16, FP16, (1024, 576, 8, 576, 16, SIGNED)),
    (1, FP16, None, (33, 576, 1, 576, 0, INT8)),
    (2, BF16, FP32, (33, 100, 5, 7, 0, SIGNED)),
    (1, BF16, None, (1, 1, 3, 1, 0, SIGNED)),
    (1, FP16, None, (1024, 4096, 6, 1, 21, FREE)),
    (8, BF16, BF16, (4096, 4096, 6, 1024, 0, SIGNED)),
    (100, FP16, None, (33, 100, 5, 10, 0, FREE)),
    (100, BF16, None, (1024, 576, 4, 48, 0, SIGNED)),
    (1024, BF16, None, (33, 96, 6, 96, 0, SIGNED)),
    (512, BF16, BF16, (4096, 15360, 8, 15360, 7, SIGNED)),
    (2, BF16, None, (8192, 4096, 1, 1024, 0, INT8)),
    (1, FP32, FP32, (1, 1, 3, 1, 0, SIGNED)),
    (2048, FP32, None, (1024, 576, 3, 64, 0, SIGNED)),
    # These reuse the input transforms above. The batch has the chained format's largest shared memory.
    (1, BF16, None, (4096, 14336, 6, 7168, 0, CHAINED)),
    (1, BF16, None, (1, 1, 3, 1, 0, CHAINED)),
    (100, BF16, None, (1024, 576, 4, 48, 0, CHAINED)),
    (512, BF16, BF16, (4096, 15360, 8, 15360, 7, CHAINED)),
]


class FakeDriver:
    """The part of a CUDA driver that Triton calls. It prints every launch instead of running it."""

    def __init__(self):
        properties = {"max_shared_mem": sys.maxsize}
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: properties,
            # The binary is the function handle, so every launch receives it.
            load_binary=lambda name, cubin, shared, device: (None, cubin, 0, 0, 1024),
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def launcher_cls(self, source, metadata):
        def describe_launch(x, y, z, stream, cubin, packed, launch_metadata, on_enter, on_exit, *arguments):
            for argument, compiled_type in zip(arguments, source.signature.values(), strict=True):
                assert_type_matches(argument, compiled_type)
            usage, ptx = get_resource_usage(cubin), PTX[cubin]
            words = set(ptx.replace(".", " ").split())
            description = {
                "name": metadata.name,
                "shared_bytes": metadata.shared,
                "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),  # registers spill to it
                "float32": getattr(arguments[0], "dtype", None) == FP32,
                "instructions": sorted(words & {"atom", "red", "dp2a", "mma", "wgmma", "tf32"}),
            }
            print(json.dumps(description))

        return describe_launch


def assert_type_matches(argument, compiled_type):
    """A direct launch must pass the types that the kernel was compiled for."""
    assert compiled_type == "constexpr" or mangle_type(argument) == compiled_type


def get_resource_usage(cubin):
    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )


def compile_and_store_ptx(*arguments, **options):
    kernel = compile_kernel(*arguments, **options)
    PTX[kernel.asm["cubin"]] = kernel.asm["ptx"]
    return kernel


PTX = {}
triton.runtime.driver.set_active(FakeDriver())
compile_kernel, triton.compiler.compile = triton.compiler.compile, compile_and_store_ptx

launch.launch_empty_kernel()
for token_count, dtype, bias_dtype, matrix_arguments in LINEAR_CASES:
    matrix = make_random_matrix(*matrix_arguments)
    x = torch.zeros(token_count, matrix.layout.columns, dtype=dtype)
    launch.choose_kernel(x, matrix)(
        x, matrix, bias_dtype and torch.zeros(matrix.layout.rows, dtype=bias_dtype)
    )
for dim, weight_format in [(3, SIGNED), (5, CHAINED)]:
    expand.select_rows(
        torch.zeros(1, dtype=torch.int64), make_random_matrix(64, 2560, dim, 2560, 0, weight_format)
    )
for dim, count, mirrored, width in [(6, 2048, True, 8), (8, 4096, False, 256)]:
    tensors = map(torch.empty, [(2, 5, dim), (2, count), (count, dim), (2, 5, 3)])
    search.shortlist(*tensors, 4, mirrored)
    n = 16 * dim
    beam.extend_beams(*map(torch.empty, [(2, width, n), (2, width), (n, n), (2, 16), (4096, dim)]), mirrored)
lines, constants = torch.empty(5, 8, 4).double(), torch.empty(5).double()
envelope.minimize(lines, lines, constants, constants, 2.0**-24, 65504.0)
