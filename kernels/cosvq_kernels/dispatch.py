"""Caches validation and kernel selection, which cost more than a small layer's arithmetic."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .packed import LinearKernel, PackedMatrix, check_operands, validate_matrix

_MAX_CACHE_SIZE = 4096  # every prompt length adds one entry per layer shape


class DispatchCache:
    """Maps the signature of a `linear` call to one backend's kernel.

    Args:
        choose_kernel: Called on a cache miss, with valid and contiguous operands. The kernel that it
            returns must not keep a reference to them.
        get_cache_key: Returns what the choice depends on besides the format, layout, shapes and dtypes.
    """

    def __init__(
        self,
        choose_kernel: Callable[[Tensor, PackedMatrix, Tensor | None], LinearKernel],
        get_cache_key: Callable[[Tensor, PackedMatrix, Tensor | None], Hashable] = lambda *_: None,
    ) -> None:
        self._choose_kernel, self._get_cache_key = choose_kernel, get_cache_key
        self.kernels: dict[Hashable, LinearKernel] = {}

    def linear(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
        signature = [
            matrix.format, matrix.layout.cache_key, self._get_cache_key(x, matrix, bias),
            x.shape, x.dtype, x.is_contiguous(),
            bias is None or (bias.shape, bias.dtype, bias.is_contiguous()),
        ]  # fmt: skip
        for tensor in matrix.tensors:
            signature += tensor.shape, tensor.dtype, tensor.is_contiguous()
        key = tuple(signature)
        kernel = self.kernels.get(key)
        if kernel is None:
            if len(self.kernels) >= _MAX_CACHE_SIZE:
                self.kernels.clear()
            kernel = self.kernels[key] = self._validate_and_choose(x, matrix, bias)
        return kernel(x, matrix, bias)

    def _validate_and_choose(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> LinearKernel:
        check_operands(x, matrix, bias)
        if (
            validate_matrix(matrix) is matrix
            and x.is_contiguous()
            and (bias is None or _is_bias_supported(bias, x))
        ):
            return self._choose_kernel(x, matrix, bias)
        return self._convert_and_multiply

    def _convert_and_multiply(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
        if bias is not None and not _is_bias_supported(bias, x):
            bias = bias.float().contiguous()
        return self.linear(x.contiguous(), validate_matrix(matrix), bias)


def _is_bias_supported(bias: Tensor, x: Tensor) -> bool:
    return bias.is_contiguous() and bias.dtype in (x.dtype, torch.float32)
