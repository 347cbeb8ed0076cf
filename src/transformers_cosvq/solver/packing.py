"""The solver's inputs and outputs: the default codebooks, the packed result and its output error."""

from functools import cache

import torch
from torch import Tensor

from cosvq_kernels import CHAINED, Layout, PackedMatrix, WeightFormat
from cosvq_kernels.chained_search import INDEX_MASK, ChainedCodebook
from cosvq_kernels.codebook import expand_levels
from cosvq_kernels.layout import pack_indices

from ..format.codebook import load_default_levels
from .codebook import AnyCodebook, Codebook

_SKETCH_ROWS = 256


@cache
def build_default_codebook(name: str, dim: int, device: torch.device) -> tuple[Tensor, AnyCodebook]:
    """Return the default "signed" or "chained" codebook as stored levels, and prepared for search."""
    levels = load_default_levels(dim, name).to(device)
    return levels, ChainedCodebook(levels) if name == CHAINED.name else Codebook(expand_levels(levels))


def pack_matrix(
    weight_format: WeightFormat,
    layout: Layout,
    indices: Tensor,
    scales: Tensor,
    codebook: Tensor,
    column_scale: Tensor,
) -> PackedMatrix:
    scales = torch.nn.functional.pad(scales.T.half(), (0, layout.padded_rows - layout.rows)).contiguous()
    packed = pack_indices(indices & INDEX_MASK)  # a context has the preceding indices in its higher bits
    # Clone, because safetensors cannot save tensors that share storage.
    return PackedMatrix(weight_format, layout, packed, codebook.clone(), scales, column_scale.clone())


def compute_output_error(weight: Tensor, approximation: Tensor, G: Tensor) -> float:
    """Return `‖(Ŵ − W) X‖² / ‖W X‖²` for the Hessian `G = X Xᵀ`. A tall matrix gets a randomized estimate."""
    matrices = [approximation - weight, weight]
    if len(weight) > 2 * _SKETCH_ROWS:
        signs = torch.randint(2, (_SKETCH_ROWS, len(weight)), generator=torch.Generator().manual_seed(0))
        matrices = [(2.0 * signs - 1).to(weight) @ matrix for matrix in matrices]
    error, output_power = (((matrix @ G) * matrix).sum(dtype=torch.float64) for matrix in matrices)
    return float(error.clamp(min=0) / output_power) if output_power > 0 else 0.0
