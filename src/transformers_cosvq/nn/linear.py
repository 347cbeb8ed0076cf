"""The quantized linear layer."""

import torch
from torch import Tensor, nn

import cosvq_kernels
from cosvq_kernels import PackedMatrix

from ..format.layer_spec import LayerSpec
from .packed import PackedModule


class CosVQLinear(PackedModule, nn.Linear):
    """`y = x · Ŵᵀ + bias`, computed directly from packed indices.

    It subclasses `nn.Linear` and stores the indices as `weight`, because PEFT and the weight initialization
    of many architectures require both.
    """

    spec: LayerSpec

    def __init__(
        self,
        spec: LayerSpec,
        bias: nn.Parameter | None = None,
        matrix: PackedMatrix | None = None,
        was_conv1d: bool = False,
    ) -> None:
        super().__init__(spec, None if matrix is None else spec.get_stored_tensors(matrix))
        self.in_features, self.out_features = spec.columns, spec.rows
        self.was_conv1d = was_conv1d  # GPT-2's transposed layer, which `dequantize` must rebuild
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        return cosvq_kernels.linear(input, self.matrix, self._parameters["bias"])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the dense weight [out_features, in_features]."""
        return cosvq_kernels.dequantize(self.matrix, dtype)

    def reset_parameters(self) -> None:
        """Do nothing: indices have no random initialization."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.spec.bits:g}"
