"""Compresses the weight of the output head or the embeddings into a `Table`, in chunks of rows."""

from dataclasses import replace

import torch
from torch import Tensor

from cosvq_kernels import INT8, Layout, PackedMatrix
from cosvq_kernels.layout import TILE_ROWS
from cosvq_kernels.rotation import rotate

from ..format.table_spec import EMBEDDINGS, MEAN, MEAN_SCALES, TIED, TableSpec
from ..nn.table import Table
from ..runtime.numerics import check_finite
from ..solver.problem import Statistics, compute_column_scale
from ..solver.settings import SolverSettings
from .matrix_solver import quantize_matrix

_CHUNK_WEIGHTS = 1 << 24
# G has no token count, so the solver damps it as if it were estimated from this many tokens per column.
_TOKENS_PER_COLUMN = 32


def compress_table(
    weight: Tensor,
    spec: TableSpec,
    role: str,
    G: Tensor | None,
    options: SolverSettings,
    seed: int,
    device: torch.device,
) -> Table:
    """Compress `weight` on `device`. G is the Hessian of the head's inputs, if it was measured.

    Half of a row's squared norm can lie along the mean row, so that component is stored separately, in FP16.
    """
    chunks = weight.split(TILE_ROWS * max(1, _CHUNK_WEIGHTS // (TILE_ROWS * spec.columns)))
    row_sum = torch.stack([chunk.to(device, torch.float32).sum(0) for chunk in chunks]).sum(0)
    mean = torch.nn.functional.normalize(row_sum, dim=0).half()
    hessian = _build_hessian(role, G, spec.columns, device)
    column_scale = compute_column_scale(_subtract_mean(weight[:: len(chunks)], mean)[0], hessian, seed)

    # Each chunk is a multiple of the tile height, so the packed chunks can be concatenated.
    indices, scales, mean_scales = [], [], []
    for chunk in chunks:
        residual, coefficients = _subtract_mean(chunk, mean)
        layout = replace(spec.layout, rows=len(chunk))
        if spec.weight_format is INT8:
            matrix = INT8.quantize(rotate(residual / column_scale, layout), column_scale, layout)
        else:
            matrix = _quantize_chunk(residual, hessian, column_scale, layout, options)
            # A padding token's zero row must stay zero, but the solver's scales are always positive.
            matrix.scales[0, : len(chunk)] *= residual.any(1)
        indices.append(matrix.indices.to(weight.device))
        scales.append(matrix.scales)
        mean_scales.append(coefficients)
    matrix = replace(
        matrix,
        layout=spec.layout,
        indices=torch.cat(indices),
        scales=torch.cat(scales, 1),
        column_scale=column_scale,
    )
    tensors = spec.get_stored_tensors(matrix) | {MEAN: mean, MEAN_SCALES: torch.cat(mean_scales)}
    return Table(spec, {name: tensor.to(weight.device) for name, tensor in tensors.items()})


def _subtract_mean(rows: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float32 residual of `rows`, on the device of `mean`, and their coefficients along it."""
    rows, mean = rows.to(mean.device, torch.float32), mean.float()
    coefficients = (rows @ mean).half()
    return rows.addr(coefficients.float(), mean, alpha=-1), coefficients


def _build_hessian(role: str, G: Tensor | None, columns: int, device: torch.device) -> Tensor:
    """Return the matrix H for which a row's error e costs `eᵀH e`. For embeddings it is the identity."""
    identity = torch.eye(columns, device=device)
    if role == EMBEDDINGS or G is None:
        return identity
    G = G.to(identity)
    check_finite("the calibration activations at the output head", G)
    # Use the median, because a few outlier channels dominate the mean.
    return G + G.diagonal().median() * identity if role == TIED else G


def _quantize_chunk(
    weight: Tensor, hessian: Tensor, column_scale: Tensor, layout: Layout, options: SolverSettings
) -> PackedMatrix:
    statistics = Statistics(hessian, None, _TOKENS_PER_COLUMN * layout.columns)
    return quantize_matrix(weight, statistics, column_scale, layout, options)
