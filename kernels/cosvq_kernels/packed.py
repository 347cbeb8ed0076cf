"""A quantized matrix as the kernels receive it, and the validation of a kernel's operands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from .layout import Layout

if TYPE_CHECKING:
    from .formats import WeightFormat

ACTIVATION_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(slots=True, eq=False)  # not frozen: a layer builds one per call, and that triples the cost
class PackedMatrix:
    """Ŵ = (scales ⊙ codebook[indices]) · Rᵀ · diag(column_scale), where R is the rotation.

    `format.get_tensor_specs(layout)` gives the shapes and dtypes. A format with more tensors subclasses
    this class, adds them as fields and extends `tensors`.
    """

    format: "WeightFormat"
    layout: Layout
    indices: Tensor
    codebook: Tensor
    scales: Tensor
    column_scale: Tensor

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor field, in the constructor's order."""
        return self.indices, self.codebook, self.scales, self.column_scale

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.format.tensor_names, self.tensors, strict=True))

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(self.format, self.layout, *map(function, self.tensors))

    def to(self, device: torch.device | str) -> Self:
        return self.map_tensors(lambda tensor: tensor.to(device))


LinearKernel = Callable[[Tensor, PackedMatrix, Tensor | None], Tensor]  # (x, matrix, bias) -> y
RowKernel = Callable[[Tensor, PackedMatrix], Tensor]  # (rows, matrix) -> those rows of Ŵ
TensorSpec = tuple[tuple[int, ...], torch.dtype]  # (shape, dtype)


def check_operands(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> None:
    layout = matrix.layout
    if x.dtype not in ACTIVATION_DTYPES:
        raise TypeError(f"activations must be float32, bfloat16 or float16, got {x.dtype}")
    if x.shape[-1:] != (layout.columns,):
        raise ValueError(f"expected inputs of width {layout.columns}, got shape {list(x.shape)}")
    if bias is not None and (bias.shape != (layout.rows,) or not bias.is_floating_point()):
        raise ValueError(f"bias must hold {layout.rows} floats, got {bias.dtype} {list(bias.shape)}")


@lru_cache(maxsize=1024)
def _get_checked_specs(weight_format: "WeightFormat", layout: Layout) -> list[TensorSpec]:
    weight_format.check_layout(layout)
    specs = weight_format.get_tensor_specs(layout)
    return [specs[name] for name in weight_format.tensor_names]


def validate_matrix(matrix: PackedMatrix) -> PackedMatrix:
    """Return `matrix`, or a contiguous copy. Raise `ValueError` if a tensor differs from its spec.

    Kernels read raw memory, so every matrix must pass through this function first.
    """
    tensors, expected = matrix.tensors, _get_checked_specs(matrix.format, matrix.layout)
    if [(tensor.shape, tensor.dtype) for tensor in tensors] != expected:
        for (name, tensor), (shape, dtype) in zip(matrix.named_tensors.items(), expected, strict=True):
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                raise ValueError(
                    f"{name} must be {dtype} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
                )
    return matrix if all(map(Tensor.is_contiguous, tensors)) else matrix.map_tensors(Tensor.contiguous)
