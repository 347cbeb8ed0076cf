"""The base class of quantized layers, expert stacks and tables."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from cosvq_kernels import PackedMatrix

from ..format.layer_spec import MatrixSpec


class PackedModule(nn.Module):
    """Holds the tensors of one spec. Indices named `weight` are a parameter; all others are buffers."""

    def __init__(self, spec: MatrixSpec, tensors: Mapping[str, Tensor] | None = None) -> None:
        """`tensors` has the keys of `spec.tensor_specs`. If it is None, create meta tensors for a loader."""
        nn.Module.__init__(self)  # not `super()`, which may be `nn.Linear`
        self.spec, self.layout, self.weight_format = spec, spec.layout, spec.weight_format
        self._matrix_tensor_names = spec.list_stored_names([self.weight_format])
        for name, (shape, dtype) in spec.tensor_specs.items():
            tensor = torch.empty(shape, dtype=dtype, device="meta") if tensors is None else tensors[name]
            if name == "weight":
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
            else:
                self.register_buffer(name, tensor, persistent=name in spec.tensors)

    @property
    def packed(self) -> tuple[Any, ...]:
        """The tensors, in the order of `spec.tensor_specs`."""
        weight, buffers = self._parameters.get("weight"), self._buffers.values()
        return tuple(buffers) if weight is None else (weight, *buffers)

    @property
    def matrix(self) -> PackedMatrix:
        # Reading the dictionaries skips `nn.Module.__getattr__`, a large fraction of a small layer's time.
        parameters, buffers, weight_format = self._parameters, self._buffers, self.weight_format
        tensors: list[Any] = [
            buffers[name] if name in buffers else parameters[name] for name in self._matrix_tensor_names
        ]
        return weight_format.matrix_class(weight_format, self.layout, *tensors)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move packed tensors, but do not cast them: `.to(torch.bfloat16)` would round the scales."""
        packed = self.packed

        def convert_tensor(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype != tensor.dtype and any(tensor is packed_tensor for packed_tensor in packed):
                return tensor.to(converted.device)
            return converted

        return super()._apply(convert_tensor, recurse)
