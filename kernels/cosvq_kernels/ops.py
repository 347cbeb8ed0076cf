"""The `torch.library` operators, and the functions that call them.

An operator receives a `PackedMatrix` as its format's name, its layout's fields and its tensors.
A *backend* is a module with `linear`, `select_rows`, `shortlist` and `get_kernel_name`.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import reference
from .formats import WeightFormat, get_format
from .layout import Layout
from .packed import PackedMatrix, validate_matrix

MAX_TOP_K = 8

_MATRIX = "str format, int[] layout, Tensor[] tensors"
# `Library` rather than `custom_op`, which adds several microseconds to every call.
_library = torch.library.Library("cosvq", "DEF")
_library.define(f"linear(Tensor x, Tensor? bias, {_MATRIX}) -> Tensor")
_library.define(f"input_gradient(Tensor gradient, {_MATRIX}) -> Tensor")
_library.define(f"select_rows(Tensor rows, {_MATRIX}) -> Tensor")
_library.define(
    "shortlist(Tensor h, Tensor a, Tensor codewords, Tensor scales, int top_k, bool mirrored) -> Tensor"
)


def flatten_matrix(matrix: PackedMatrix) -> tuple[str, list[int], list[Tensor]]:
    """Return the operator arguments that represent `matrix`."""
    return matrix.format.name, matrix.layout.to_list(), list(matrix.tensors)


def unflatten_matrix(format_name: str, sizes: Sequence[int], tensors: Sequence[Tensor]) -> PackedMatrix:
    """Invert `flatten_matrix`."""
    weight_format, layout = _get_format_and_layout(format_name, *sizes)
    return weight_format.matrix_class(weight_format, layout, *tensors)


@lru_cache(maxsize=1024)  # a `Layout` instance caches its derived sizes
def _get_format_and_layout(format_name: str, *sizes: int) -> tuple[WeightFormat, Layout]:
    weight_format = get_format(format_name)
    return weight_format, weight_format.layout_class(*sizes)


@cache
def _import_backend(name: str) -> Any:
    """Import on first use: Numba and Triton are slow to import, and most programs need only one."""
    return import_module(name, __package__)


def get_kernel_name(matrix: PackedMatrix) -> str:
    """Return the name of the kernel that multiplies by `matrix` on its current device."""
    backend = {"cpu": ".cpu", "cuda": ".gpu"}.get(matrix.indices.device.type, ".fallback")
    return _import_backend(backend).get_kernel_name(matrix)


def _register_backend(dispatch_key: str, backend: str) -> None:
    def run_linear(x: Tensor, bias: Tensor | None, *flat_matrix: Any) -> Tensor:
        return _import_backend(backend).linear(x, unflatten_matrix(*flat_matrix), bias)

    def run_select_rows(rows: Tensor, *flat_matrix: Any) -> Tensor:
        return _import_backend(backend).select_rows(rows, validate_matrix(unflatten_matrix(*flat_matrix)))

    def run_shortlist(*arguments: Any) -> Tensor:
        return _import_backend(backend).shortlist(*arguments)

    _library.impl("linear", run_linear, dispatch_key)
    _library.impl("select_rows", run_select_rows, dispatch_key)
    _library.impl("shortlist", run_shortlist, dispatch_key)


def _run_input_gradient(gradient: Tensor, *flat_matrix: Any) -> Tensor:
    return reference.compute_input_gradient(gradient, validate_matrix(unflatten_matrix(*flat_matrix)))


_register_backend("CompositeExplicitAutograd", ".fallback")
_register_backend("CPU", ".cpu")
_register_backend("CUDA", ".gpu")
_library.impl("input_gradient", _run_input_gradient, "CompositeExplicitAutograd")


@torch.library.register_fake("cosvq::linear", lib=_library)
def _fake_linear(x: Tensor, bias: Tensor | None, *flat_matrix: Any) -> Tensor:
    matrix = unflatten_matrix(*flat_matrix)
    for tensor in matrix.tensors:
        if tensor.device != x.device:
            raise ValueError(f"the input is on {x.device} but the quantized weight is on {tensor.device}")
    return x.new_empty((*x.shape[:-1], matrix.layout.rows))


@torch.library.register_fake("cosvq::input_gradient", lib=_library)
def _fake_input_gradient(gradient: Tensor, *flat_matrix: Any) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], unflatten_matrix(*flat_matrix).layout.columns))


@torch.library.register_fake("cosvq::select_rows", lib=_library)
def _fake_select_rows(rows: Tensor, *flat_matrix: Any) -> Tensor:
    return rows.new_empty((*rows.shape, unflatten_matrix(*flat_matrix).layout.columns), dtype=torch.float32)


_linear = torch.ops.cosvq.linear.default


class _DifferentiableLinear(torch.autograd.Function):
    """Autograd is not registered on the operator, where it would also slow down calls without gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, format_name: str, sizes: list[int], *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.format_name, ctx.sizes = format_name, sizes
        return _linear(x, bias, format_name, sizes, tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, x_gradient, bias_gradient = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            x_gradient = torch.ops.cosvq.input_gradient(gradient, ctx.format_name, ctx.sizes, tensors)
        if ctx.needs_input_grad[1]:
            bias_gradient = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return x_gradient, bias_gradient, None, None, *(None for _ in tensors)


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None) -> Tensor:
    """Return x · Ŵᵀ + bias [..., rows] for `x` [..., columns], in the dtype of `x`."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _DifferentiableLinear.apply(
            x, bias, matrix.format.name, matrix.layout.to_list(), *matrix.tensors
        )
    if _is_eager(x):  # bypass the dispatcher, which costs as much as a small layer's arithmetic
        if x.is_cuda:
            return _import_backend(".gpu").linear(x, matrix, bias)
        if _are_on_cpu(x, matrix, bias):
            return _import_backend(".cpu").linear(x, matrix, bias)
    return _linear(x, bias, *flatten_matrix(matrix))


def select_rows(rows: Tensor, matrix: PackedMatrix) -> Tensor:
    """Return Ŵ[rows] [..., columns] in float32 for the row indices `rows` [...], decoding only those rows."""
    return torch.ops.cosvq.select_rows(rows, *flatten_matrix(matrix))


def _is_eager(x: Tensor) -> bool:
    """Return whether no tracer, tensor subclass or dispatch mode intercepts operators."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    return not is_in_torch_dispatch_mode() and not torch.jit.is_tracing()


def _are_on_cpu(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> bool:
    for tensor in matrix.tensors:
        if not tensor.is_cpu:
            return False
    return x.is_cpu and (bias is None or bias.is_cpu)


def shortlist(h: Tensor, a: Tensor, codewords: Tensor, scales: Tensor, top_k: int, mirrored: bool) -> Tensor:
    """Return the `top_k` codewords with the lowest `a_k · s − 2 c_kᵀh`, best first, per probe scale `s`.

    h [positions, rows, d], a [positions, K], codewords [K, d] and scales [positions, rows, probes] are
    float32, with K = 2048 or 4096. The result is int64 [positions, rows, probes, keep]. With `mirrored`, the
    negative of codeword k is a candidate with index `K + k`, and only the better of the two is returned.
    """
    codeword_count, dim = codewords.shape
    if h.shape != (*scales.shape[:2], dim) or a.shape != (len(h), codeword_count) or scales.ndim != 3:
        shapes = [list(tensor.shape) for tensor in (h, a, codewords, scales)]
        raise ValueError(f"the shapes of h, a, codewords and scales do not match: {shapes}")
    if codeword_count not in (2048, 4096):
        raise ValueError(f"codewords must have 2048 or 4096 rows, got {codeword_count}")
    if not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"top_k must be from 1 to {MAX_TOP_K}, got {top_k}")
    tensors = (tensor.to(h.device, torch.float32).contiguous() for tensor in (h, a, codewords, scales))
    return torch.ops.cosvq.shortlist(*tensors, top_k, mirrored)
