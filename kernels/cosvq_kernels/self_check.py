"""Compares every compiled kernel with the reference on first use, since it is built for the user's hardware.

The reference runs on the CPU. On a GPU it would allocate cached tensors, which `torch.compile` forbids in
the memory pool of a CUDA graph.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor

from . import reference
from .layout import TILE_ROWS, get_tile_rows
from .packed import LinearKernel, PackedMatrix, RowKernel

# A relative error: well above the rounding of BF16 and of int8 activations, well below a decoding error.
_TOLERANCE = 0.03
_SAMPLE_TOKENS = 8
_SAMPLE_TILES = 4
_PADDING_ROWS = 27  # in the last tile of a test matrix
_checked_variants: set[Hashable] = set()


def check_once(
    name: str,
    variant: Hashable,
    device: torch.device,
    measure_error: Callable[[], float],
    tolerance: float = _TOLERANCE,
) -> bool:
    """Raise `RuntimeError` unless `measure_error() <= tolerance`. A `variant` is checked only once.

    Return False if the check is deferred because a CUDA graph is being captured.
    """
    if (name, variant, device) not in _checked_variants:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        if not (error := measure_error()) <= tolerance:
            raise RuntimeError(
                f"the {name} kernel disagrees with the PyTorch reference on this machine: the error is "
                f"{error:.2g} and the limit is {tolerance:g}; please report this with your hardware"
            )
        _checked_variants.add((name, variant, device))
    return True


def build_test_matrix(matrix: PackedMatrix) -> PackedMatrix:
    """Return a matrix like the CPU `matrix` with 69 rows of random indices, for kernels of any row count."""
    sample = matrix.format.select_tiles(matrix, _sample_evenly(matrix.layout.tile_count, 3))
    indices = torch.empty_like(sample.indices).random_(generator=torch.Generator("cpu").manual_seed(0))
    return replace(sample, layout=replace(sample.layout, rows=3 * TILE_ROWS - _PADDING_ROWS), indices=indices)


def measure_linear_error(kernel: LinearKernel, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> float:
    """Return the relative error of `kernel` on sampled tokens and tiles.

    The inputs, scales and bias are replaced by random values that fit every dtype. The shapes and indices
    are unchanged, so the same binary runs.
    """
    generator = torch.Generator(x.device).manual_seed(0)

    def sample_like(tensor: Tensor, low: float, high: float) -> Tensor:
        empty = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        return empty.uniform_(low, high, generator=generator)

    x, bias_limit = sample_like(x, -0.5, 0.5), x.shape[-1] ** 0.5 / 4
    bias = None if bias is None else sample_like(bias, -bias_limit, bias_limit)
    matrix = replace(
        matrix,
        scales=sample_like(matrix.scales, 0.5, 1.5),
        column_scale=sample_like(matrix.column_scale, 0.5, 1.5),
    )
    tokens = _sample_evenly(x.shape[:-1].numel(), _SAMPLE_TOKENS).unique()
    rows, sample = _sample_tiles(matrix)
    inputs = x.view(-1, x.shape[-1])[tokens].float().cpu()
    expected = reference.linear(inputs, sample, None if bias is None else bias[rows].cpu())
    actual = kernel(x, matrix, bias).view(-1, matrix.layout.rows)[tokens[:, None], rows]
    return _compute_relative_error(actual, expected)


def measure_row_error(kernel: RowKernel, rows: Tensor, matrix: PackedMatrix) -> float:
    """Return the relative error of `kernel` on sampled tiles. `rows` gives the index dtype and device."""
    sample_rows, sample = _sample_tiles(matrix)
    return _compute_relative_error(kernel(sample_rows.to(rows), matrix), reference.dequantize(sample))


def measure_shortlist_error(kernel: Callable[..., Tensor], codewords: Tensor, mirrored: bool) -> float:
    """Return the fraction of wrong indices on a random problem with a codebook of the same shape."""
    (codeword_count, dim), generator = codewords.shape, torch.Generator("cpu").manual_seed(0)
    h, a, random_codewords, scales = problem = [
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in ((2, 5, dim), (2, codeword_count), (codeword_count, dim), (2, 5, 2))
    ]
    actual = kernel(*(tensor.to(codewords.device) for tensor in problem), 3, mirrored).cpu()
    return float((actual != reference.shortlist(h, a, random_codewords, scales, 3, mirrored)).float().mean())


def _sample_evenly(count: int, sample_count: int) -> Tensor:
    """Return `sample_count` evenly spaced indices from 0 to `count - 1`, which may repeat."""
    return torch.arange(sample_count, device="cpu") * (count - 1) // (sample_count - 1)


def _sample_tiles(matrix: PackedMatrix) -> tuple[Tensor, PackedMatrix]:
    """Return the row indices of evenly spaced tiles, and a CPU matrix of those rows."""
    tiles = _sample_evenly(matrix.layout.tile_count, _SAMPLE_TILES).unique()
    rows, sample = get_tile_rows(tiles), matrix.format.select_tiles(matrix, tiles).to("cpu")
    rows = rows[rows < matrix.layout.rows]
    return rows, replace(sample, layout=replace(sample.layout, rows=len(rows)))


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    norm = expected.norm().clamp(min=torch.finfo(expected.dtype).tiny)
    return float((actual.cpu() - expected).norm() / norm)
