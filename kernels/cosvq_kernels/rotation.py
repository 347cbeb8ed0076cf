"""The Hadamard rotation (incoherence processing) that is applied to the inputs of a quantized matrix."""

from functools import cache

import torch
from torch import Tensor

from .layout import Layout


# Inference mode is off because autograd cannot save an inference tensor, and the cache outlives the mode.
@cache
@torch.inference_mode(False)
def get_hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """Return Sylvester's Hadamard matrix. It is orthonormal and symmetric, hence its own inverse."""
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return (matrix * size**-0.5).to(device)


@cache
@torch.inference_mode(False)
def get_hartley_matrix(size: int, device: torch.device) -> Tensor:
    """Return the Hartley matrix, which is orthonormal and symmetric for any `size`."""
    index = torch.arange(size, dtype=torch.float64, device="cpu")
    angle = 2 * torch.pi * index[:, None] * index / size
    return ((angle.cos() + angle.sin()) * size**-0.5).float().to(device)


def _rotate_blocks(x: Tensor, layout: Layout) -> Tensor:
    shape, hadamard_size, hartley_size = x.shape, layout.hadamard_size, layout.hartley_size
    # Sylvester's matrix is a Kronecker product of two smaller ones, which are cheaper to apply in sequence.
    inner_size = min(hadamard_size, 64)
    outer_size = hadamard_size // inner_size
    if inner_size > 1:
        x = x.reshape(-1, inner_size) @ get_hadamard_matrix(inner_size, x.device).to(x.dtype)
    if outer_size > 1:
        x = get_hadamard_matrix(outer_size, x.device).to(x.dtype) @ x.view(-1, outer_size, inner_size)
    if hartley_size > 1:
        x = get_hartley_matrix(hartley_size, x.device).to(x.dtype) @ x.reshape(
            -1, hartley_size, hadamard_size
        )
    return x.reshape(shape)


def rotate(x: Tensor, layout: Layout) -> Tensor:
    """Rotate `x` [..., columns] and pad it to [..., padded_columns]."""
    x = torch.nn.functional.pad(x, (0, layout.rotated_columns - layout.columns))
    x = _rotate_blocks(x, layout)
    return torch.nn.functional.pad(x, (0, layout.padded_columns - layout.rotated_columns))


def unrotate(x: Tensor, layout: Layout) -> Tensor:
    """Map `x` [..., padded_columns] to [..., columns] by the transpose of `rotate`, its left inverse."""
    return _rotate_blocks(x[..., : layout.rotated_columns], layout)[..., : layout.columns]
