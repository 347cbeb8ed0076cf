"""Rounding scales to their stored dtype, and applying them to codewords."""

import torch
from torch import Tensor

from .codebook import AnyCodebook

FP16_MIN_SUBNORMAL = 2.0**-24
FP16_MAX = torch.finfo(torch.float16).max


def round_to_fp16(s: Tensor) -> Tensor:
    """Return the nearest positive, finite FP16 values, in the dtype of `s`."""
    return s.clamp(FP16_MIN_SUBNORMAL, FP16_MAX).half().to(s.dtype)


def expand_group_scales(scales: Tensor, group: int, position_count: int) -> Tensor:
    """Repeat each scale for the `group` positions that share it: [rows, groups] -> [rows, positions]."""
    return scales.repeat_interleave(group, dim=1)[:, :position_count]


def reconstruct_weights(indices: Tensor, scales: Tensor, group: int, codebook: AnyCodebook) -> Tensor:
    """Return Ŵ: indices [rows, positions], scales [rows, groups] -> [rows, positions · d]."""
    return (codebook[indices] * expand_group_scales(scales, group, indices.shape[1])[..., None]).flatten(1)
