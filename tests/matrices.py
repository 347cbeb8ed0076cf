"""Random quantized matrices for tests."""

import torch

from cosvq_kernels import CHAINED, FREE, INT8, SIGNED, Layout, PackedMatrix
from cosvq_kernels.codebook import MAX_MAGNITUDE_SUM, NIBBLES, SIGNED_STRUCTURE
from cosvq_kernels.layout import CODEWORDS

DIMS = sorted(SIGNED_STRUCTURE)


def make_random_levels(dim, generator):
    """Return valid levels that reach the format's limits, where a kernel would overflow first."""
    levels = torch.zeros(len(NIBBLES), dim, 16, dtype=torch.int8)
    for j, coordinate in enumerate(SIGNED_STRUCTURE[dim]):
        limit = int(MAX_MAGNITUDE_SUM / dim - 0.5) // len(coordinate.nibbles)
        for nibble in coordinate.nibbles:
            levels[nibble, j] = torch.randint(-limit, limit + 1, (16,), generator=generator)
            levels[nibble, j, 0] = limit
    return levels


def make_random_chained_levels(dim, generator):
    """Return valid levels in which every coordinate reaches its limit, with both signs."""
    limit = int(MAX_MAGNITUDE_SUM / dim - 0.5)
    levels = torch.randint(-limit - 1, limit + 1, (dim, 16), dtype=torch.int8, generator=generator)
    levels[:, 0], levels[:, 15] = limit, -limit - 1
    return levels


CODEBOOK_FACTORIES = {
    CHAINED: make_random_chained_levels,
    SIGNED: make_random_levels,
    FREE: lambda dim, generator: torch.randn(CODEWORDS, dim, generator=generator).half(),
    INT8: lambda dim, generator: torch.empty(0, dtype=torch.int8),
}


def make_random_matrix(
    rows, columns, dim=6, rotation=32, group=0, weight_format=SIGNED, seed=0, device="cpu"
):
    generator = torch.Generator().manual_seed(seed)
    layout = Layout(rows, columns, dim, rotation, group)
    shapes = {name: shape for name, (shape, _) in weight_format.get_tensor_specs(layout).items()}
    signs = torch.randint(2, (columns,), generator=generator) * 2 - 1
    return PackedMatrix(
        weight_format,
        layout,
        indices=torch.randint(256, shapes["indices"], dtype=torch.uint8, generator=generator),
        codebook=CODEBOOK_FACTORIES[weight_format](dim, generator),
        scales=(torch.rand(shapes["scales"], generator=generator) * 0.1 + 0.05).half(),
        column_scale=((torch.rand(columns, generator=generator) + 0.5) * signs).half(),
    ).to(device)


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
