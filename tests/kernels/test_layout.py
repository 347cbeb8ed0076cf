import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cosvq_kernels import Layout
from cosvq_kernels.codebook import MIRROR, are_levels_valid, expand_levels
from cosvq_kernels.layout import pack_indices, unpack_indices
from cosvq_kernels.rotation import rotate, unrotate
from matrices import DIMS
from transformers_cosvq.format.codebook import load_default_levels


@settings(max_examples=20)
@given(rows=st.integers(1, 99), positions=st.integers(1, 99), seed=st.integers(0, 2**32))
@example(rows=32, positions=4, seed=0)
def test_packing_round_trips_at_twelve_bits(rows, positions, seed):
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(4096, (rows, positions), generator=generator)
    packed = pack_indices(indices)
    unpacked = unpack_indices(packed, -(-positions // 4))
    assert torch.equal(unpacked[:rows, :positions].long(), indices)
    assert packed.dtype == torch.uint8 and 8 * len(packed) == 12 * unpacked.numel()
    assert torch.equal(pack_indices(unpacked), packed)


@pytest.mark.parametrize(
    ("columns", "rotation"), [(1, 1), (7, 7), (100, 32), (576, 576), (700, 384), (1000, 1024)]
)
def test_rotation_preserves_norms_and_is_invertible(columns, rotation):
    layout = Layout(1, columns, 6, rotation, 0)
    x = torch.randn(3, columns, generator=torch.Generator().manual_seed(0))
    rotated = rotate(x, layout)
    assert rotated.shape == (3, layout.padded_columns)
    torch.testing.assert_close(rotated.norm(dim=1), x.norm(dim=1))
    torch.testing.assert_close(unrotate(rotated, layout), x)


@pytest.mark.parametrize("dim", DIMS)
def test_default_codebooks_are_valid_distinct_and_mirrored(dim):
    levels = load_default_levels(dim)
    codewords = expand_levels(levels)
    assert are_levels_valid(levels)
    assert len(codewords.unique(dim=0)) > 4050
    assert torch.equal(codewords[torch.arange(4096) ^ MIRROR], -codewords)
