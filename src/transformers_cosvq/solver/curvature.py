"""Block-diagonal approximations of a scale group's Hessian, which make the error separable by position."""

import torch
from torch import Tensor

_EPSILON = 1e-6  # relative to the mean of the diagonal


def get_diagonal_blocks(H: Tensor, d: int) -> Tensor:
    """Return the blocks H_ii: H [groups, n, n] -> [groups, positions, d, d]."""
    return _split_blocks(H, d).diagonal(dim1=1, dim2=2).movedim(-1, 1)


def compute_majorizer(H: Tensor, d: int) -> Tensor:
    """Return `D_i = H_ii + (Σ_{j≠i} ‖H_ij‖₂ + ε) I` [groups, positions, d, d], so `blockdiag(D) ⪰ H + εI`."""
    norms = torch.linalg.matrix_norm(_split_blocks(H, d), ord=2)
    slack = norms.sum(2) - norms.diagonal(dim1=1, dim2=2) + _EPSILON * H.diagonal(dim1=1, dim2=2).mean()
    return get_diagonal_blocks(H, d) + slack[..., None, None] * torch.eye(d, device=H.device)


def _split_blocks(H: Tensor, d: int) -> Tensor:
    return H.unflatten(1, (-1, d)).unflatten(3, (-1, d)).transpose(2, 3)
