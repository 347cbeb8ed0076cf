import torch
from hypothesis import given, strategies

from transformers_cosvq.sequential.hessian import HessianAccumulator


@given(columns=strategies.integers(1, 600), split=strategies.integers(1, 8))
def test_the_panels_add_up_to_the_whole_hessian(columns, split):
    x = torch.randn(9, columns, generator=torch.Generator().manual_seed(0))
    accumulator = HessianAccumulator()
    for batch in x.split(split):
        accumulator.add(batch)
    assert accumulator.token_count == 9
    torch.testing.assert_close(accumulator.finalize(), x.T @ x)
