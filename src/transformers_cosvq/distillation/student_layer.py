"""The forward pass of a quantized layer, differentiable in its scales."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cosvq_kernels import PackedMatrix, dequantize
from cosvq_kernels.reference import decode_rotated_weight
from cosvq_kernels.rotation import rotate

from ..nn.stack import apply_per_expert, get_expert_matrix


class StudentLayer:
    """Replaces the `forward` of `layer`, a `CosVQLinear` or `CosVQStack`, with these trainable scales."""

    def __init__(self, layer: Any, scales: Tensor, column_scale: Tensor, caches_weights: bool) -> None:
        self._layer, self._scales, self._column_scale = layer, scales, column_scale
        self._caches_weights = caches_weights
        self._weight_cache: dict[int, Tensor] = {}  # by expert index

    def __call__(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        matrix = self._layer.matrix
        if experts is None:
            y = self._multiply(0, matrix, self._scales, x * self._column_scale, x.dtype)
            return (y if self._layer.bias is None else y + self._layer.bias).to(x.dtype)
        # Indexing would allocate a gradient the size of the whole stack for every expert.
        scales, column_scales = self._scales.unbind(), self._column_scale.unbind()

        def run_expert(index: int, rows: Tensor) -> Tensor:
            expert_matrix = get_expert_matrix(matrix, index)
            return self._multiply(index, expert_matrix, scales[index], rows * column_scales[index], x.dtype)

        return apply_per_expert(run_expert, x, experts).to(x.dtype)

    def _multiply(
        self, cache_key: int, matrix: PackedMatrix, scales: Tensor, x: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Multiply `x`, which includes the column scales, by `matrix` with its scales replaced."""
        layout = matrix.layout
        if layout.group_count > 1:
            return rotate(x, layout) @ decode_rotated_weight(replace(matrix, scales=scales)).T
        # Decode with the initial scales and rescale the output, so that the weight needs no gradient.
        weight = self._weight_cache.get(cache_key)
        if weight is None:
            weight = dequantize(replace(matrix, column_scale=torch.ones_like(matrix.column_scale)), dtype)
            if self._caches_weights:
                self._weight_cache[cache_key] = weight
        return (x.to(dtype) @ weight.T) * (scales[0, : layout.rows] / matrix.scales[0, : layout.rows])
