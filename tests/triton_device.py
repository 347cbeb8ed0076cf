"""The device for tests of the Triton kernels: a GPU, or the CPU under TRITON_INTERPRET=1."""

import os
from dataclasses import replace

import pytest
import torch

from cosvq_kernels import gpu, reference, self_check
from matrices import compute_relative_error, make_random_matrix

pytest.importorskip("triton")
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from cosvq_kernels.gpu import launch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
needs_two_gpus = pytest.mark.skipif(INTERPRETED or torch.cuda.device_count() < 2, reason="needs two GPUs")
MARKS = (
    []
    if INTERPRETED
    else [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
)

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The interpreter truncates to BF16 where a GPU rounds.
TOLERANCE = {FP32: 3e-6, FP16: 8e-4, BF16: 6e-3}


def randn(*shape, dtype=FP32, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def make_matrix(*arguments, **options):
    return make_random_matrix(*arguments, **options, device=DEVICE)


def assert_matches_reference(kernel, x, matrix, bias=None, rounding_count=1):
    actual, expected = kernel(x, matrix, bias), reference.linear(x.float(), matrix, bias)
    assert (actual.shape, actual.dtype) == (expected.shape, x.dtype)
    for actual_token, expected_token in zip(actual.flatten(0, -2), expected.flatten(0, -2), strict=True):
        assert compute_relative_error(actual_token, expected_token) < rounding_count * TOLERANCE[x.dtype]


def clear_self_checks():
    self_check._checked_variants.clear()
    gpu._dispatch_cache.kernels.clear()


def speed_up_interpreter():
    # The interpreter checks every integer operation for overflow, and then discards the result.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    # It also patches `triton.language` on every nested call, although the launch has already patched it.
    original_call = InterpretedFunction.__call__

    def call(function, *arguments, **keywords):
        if function.fn.__module__.startswith("cosvq_kernels"):
            return function.rewrite()(*arguments, **keywords)
        return original_call(function, *arguments, **keywords)

    InterpretedFunction.__call__ = call


if INTERPRETED:
    speed_up_interpreter()
    gpu._load_kernels = lambda device: launch
