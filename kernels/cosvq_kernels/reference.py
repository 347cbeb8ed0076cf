"""Every operator in plain PyTorch. These functions define the expected result of the compiled kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .layout import TILE_ROWS
from .packed import PackedMatrix
from .rotation import rotate, unrotate

# The maximum number of weights or scores that are materialized in floating point at once.
_CPU_CHUNK_ELEMENTS = 1 << 20
_GPU_CHUNK_ELEMENTS = 1 << 25  # larger, to amortize kernel launches


def _get_chunk_elements(tensor: Tensor) -> int:
    return _CPU_CHUNK_ELEMENTS if tensor.is_cpu else _GPU_CHUNK_ELEMENTS


def _iterate_chunks(matrix: PackedMatrix) -> Iterator[tuple[slice, Tensor]]:
    """Iterate over (row range, float32 weights in the rotated basis), in chunks of whole tiles."""
    layout = matrix.layout
    chunk_rows = TILE_ROWS * max(
        1, _get_chunk_elements(matrix.indices) // (TILE_ROWS * layout.padded_columns)
    )
    chunks = [
        slice(start, min(start + chunk_rows, layout.rows)) for start in range(0, layout.rows, chunk_rows)
    ]
    return zip(chunks, matrix.format.decode_chunks(matrix, chunks), strict=True)


def decode_rotated_weight(matrix: PackedMatrix) -> Tensor:
    """Return the weight [rows, padded_columns] for rotated inputs. It is differentiable in the scales."""
    (weight,) = matrix.format.decode_chunks(matrix, [slice(0, matrix.layout.rows)])
    return weight


def dequantize(matrix: PackedMatrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the dense weight Ŵ [rows, columns]."""
    layout = matrix.layout
    weight = matrix.indices.new_empty((layout.rows, layout.columns), dtype=dtype)
    with torch.autocast(weight.device.type, enabled=False):
        for rows, chunk in _iterate_chunks(matrix):
            weight[rows] = unrotate(chunk, layout) * matrix.column_scale
    return weight


def select_rows(rows: Tensor, matrix: PackedMatrix) -> Tensor:
    """Return Ŵ[rows] [..., columns] in float32 for the row indices `rows` [...]."""
    layout, weights = matrix.layout, matrix.format.decode_rows(matrix, rows.flatten())
    with torch.autocast(rows.device.type, enabled=False):
        return (unrotate(weights, layout) * matrix.column_scale).reshape(*rows.shape, layout.columns)


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
    """Return x · Ŵᵀ + bias [..., rows] for `x` [..., columns], accumulated in float32."""
    y = x.new_empty((*x.shape[:-1], matrix.layout.rows))
    with torch.autocast(x.device.type, enabled=False):
        rotated = rotate(x.float() * matrix.column_scale, matrix.layout)
        for rows, chunk in _iterate_chunks(matrix):
            y[..., rows] = torch.nn.functional.linear(
                rotated, chunk, None if bias is None else bias[rows].float()
            )
    return y


def compute_input_gradient(gradient: Tensor, matrix: PackedMatrix) -> Tensor:
    """Return gradient · Ŵ [..., columns] for the output `gradient` [..., rows]."""
    total = gradient.new_zeros((*gradient.shape[:-1], matrix.layout.padded_columns), dtype=torch.float32)
    with torch.autocast(gradient.device.type, enabled=False):
        for rows, chunk in _iterate_chunks(matrix):
            total += gradient[..., rows].float() @ chunk
        return (unrotate(total, matrix.layout) * matrix.column_scale).to(gradient.dtype)


def shortlist(h: Tensor, a: Tensor, codewords: Tensor, scales: Tensor, top_k: int, mirrored: bool) -> Tensor:
    """See `cosvq_kernels.shortlist`."""
    codeword_count = len(codewords)
    chunk_rows = max(1, _get_chunk_elements(h) // (codeword_count * scales.shape[0] * scales.shape[2]))
    chunks = []
    for h_chunk, s in zip(h.split(chunk_rows, 1), scales.split(chunk_rows, 1), strict=True):
        b = (h_chunk @ codewords.T)[:, :, None]
        scores = a[:, None, None] * s[..., None] - 2 * (b.abs() if mirrored else b)
        best = scores.topk(top_k, largest=False).indices
        if mirrored:
            best += codeword_count * (b.expand_as(scores).gather(-1, best) < 0)
        chunks.append(best)
    return torch.cat(chunks, 1)
