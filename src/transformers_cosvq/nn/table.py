"""A compressed matrix with one row for each token, which the embeddings and the head can share."""

from typing import Any

import torch
from torch import Tensor, nn

import cosvq_kernels

from ..format.table_spec import MEAN, MEAN_SCALES, TableSpec
from .packed import PackedModule

_CHUNK_WEIGHTS = 1 << 22


class Table(PackedModule):
    """`W = Ŵ + mean_scales · meanᵀ`, for a packed Ŵ."""

    spec: TableSpec

    def forward(self, input: Tensor, bias: Tensor | None = None, *, look_up: bool = False) -> Tensor:
        """Return `input · Wᵀ + bias` or, with `look_up`, the float32 rows of W at the indices `input`.

        Both go through `forward`, so that accelerate's hooks load offloaded tensors.
        """
        buffers: dict[str, Any] = self._buffers
        mean, mean_scales = buffers[MEAN], buffers[MEAN_SCALES]
        if look_up:
            rows = cosvq_kernels.select_rows(input, self.matrix)
            return rows.addcmul_(nn.functional.embedding(input, mean_scales[:, None]), mean)
        mean_projection = (input.float() * mean).sum(-1, keepdim=True)
        return cosvq_kernels.linear(input, self.matrix, bias).addcmul_(mean_projection, mean_scales)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the dense weight [rows, columns]."""
        rows, columns = self.spec.rows, self.spec.columns
        weight = self.matrix.indices.new_empty((rows, columns), dtype=dtype)
        for row_indices in torch.arange(rows, device=weight.device).split(max(1, _CHUNK_WEIGHTS // columns)):
            weight[row_indices] = self(row_indices, look_up=True).to(dtype)
        return weight

    def extra_repr(self) -> str:
        return f"bits={self.spec.bits}"
