"""One quantized matrix per expert of an MoE layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import cosvq_kernels
from cosvq_kernels import PackedMatrix
from cosvq_kernels.ops import flatten_matrix, unflatten_matrix
from cosvq_kernels.reference import compute_input_gradient

from ..format.layer_spec import StackSpec
from .packed import PackedModule


class CosVQStack(PackedModule):
    """The tensors of a `PackedMatrix`. All but the codebook have a leading expert dimension."""

    spec: StackSpec
    weight: Tensor

    def __init__(self, spec: StackSpec, matrix: PackedMatrix | None = None) -> None:
        super().__init__(spec, None if matrix is None else spec.get_stored_tensors(matrix))

    def forward(self, input: Tensor, experts: Tensor) -> Tensor:
        """Multiply row i of `input` by the matrix of expert `experts[i]`. Other experts are not read."""
        return _multiply_stack(input, experts, *flatten_matrix(self.matrix), False)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the dense weights [experts, rows, columns]."""
        spec = self.spec
        weight = self.weight.new_empty((spec.experts, spec.rows, spec.columns), dtype=dtype)
        for expert in range(spec.experts):
            weight[expert] = cosvq_kernels.dequantize(get_expert_matrix(self.matrix, expert), dtype)
        return weight

    def extra_repr(self) -> str:
        spec = self.spec
        return f"experts={spec.experts}, rows={spec.rows}, columns={spec.columns}, bits={spec.bits:g}"


def stack_matrices(matrices: Sequence[PackedMatrix]) -> PackedMatrix:
    """Stack `matrices`, which must have the same layout and codebook."""
    first = matrices[0]
    tensors = {
        name: torch.stack([getattr(matrix, name) for matrix in matrices])
        for name in first.format.tensor_names
        if name != "codebook"
    }
    return type(first)(first.format, first.layout, codebook=first.codebook, **tensors)


def get_expert_matrix(stack: PackedMatrix, expert: int) -> PackedMatrix:
    return stack.map_tensors(lambda tensor: tensor if tensor is stack.codebook else tensor[expert])


def apply_per_expert(function: Callable[[int, Tensor], Tensor], x: Tensor, experts: Tensor) -> Tensor:
    """Call `function(expert, rows)` on each run of equal `experts`. Sorted rows take the fewest calls."""
    expert_indices, counts = (tensor.tolist() for tensor in experts.unique_consecutive(return_counts=True))
    return (
        torch.cat(list(map(function, expert_indices, x.split(counts)))) if expert_indices else function(0, x)
    )


# A custom operator, so that `torch.compile` does not trace the data-dependent loop.
@torch.library.custom_op("cosvq::stack_multiply", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _multiply_stack(
    x: Tensor,
    experts: Tensor,
    format_name: str,
    sizes: list[int],
    tensors: list[Tensor],
    backward: bool,
) -> Tensor:
    stack = unflatten_matrix(format_name, sizes, tensors)
    kernel: Any = compute_input_gradient if backward else cosvq_kernels.linear
    return apply_per_expert(lambda expert, rows: kernel(rows, get_expert_matrix(stack, expert)), x, experts)


@_multiply_stack.register_fake
def _fake_multiply_stack(
    x: Tensor, experts: Tensor, format_name: str, sizes: list[int], tensors: list[Tensor], backward: bool
) -> Tensor:
    layout = unflatten_matrix(format_name, [int(size) for size in sizes], tensors).layout
    return x.new_empty((x.shape[0], layout.columns if backward else layout.rows))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, experts, ctx.format_name, ctx.sizes, tensors, ctx.is_backward = inputs
    ctx.save_for_backward(experts, *tensors)


def _compute_input_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    experts, *tensors = ctx.saved_tensors
    x_gradient = _multiply_stack(gradient, experts, ctx.format_name, ctx.sizes, tensors, not ctx.is_backward)
    return x_gradient, None, None, None, [None] * len(tensors), None


_multiply_stack.register_autograd(_compute_input_gradient, setup_context=_setup_context)
