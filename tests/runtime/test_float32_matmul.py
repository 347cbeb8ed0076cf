import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from transformers_cosvq.runtime import float32_matmul
from transformers_cosvq.runtime.float32_matmul import Float32Matmul

PRODUCTS = {
    "linear": lambda x: functional.linear(x, x[0, 0]),
    "linear with bias": lambda x: functional.linear(x, x[0, 0], x[0, 0, 0]),
    "batched": lambda x: x @ x,
    "convolution": lambda x: functional.conv1d(x[0], x[1].mT),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x, attn_mask=x),
}


class DtypeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(name in operator.name() for name in ("mm", "convolution", "attention")):
            self.dtypes.add(args[0].dtype)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_run_in_float32_and_are_rounded(name, dtype, monkeypatch):
    monkeypatch.setattr(float32_matmul, "_CHUNK_ELEMENTS", 3 * 8)
    x = torch.randn(2, 2, 8, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    with DtypeRecorder() as recorder, Float32Matmul():
        actual = PRODUCTS[name](x)
    assert recorder.dtypes == {torch.float32}
    torch.testing.assert_close(actual, PRODUCTS[name](x.float()).to(dtype))


def test_a_float16_product_still_overflows():
    x = torch.full((2, 2), 200.0, dtype=torch.float16)
    with Float32Matmul():
        assert (x @ x).isinf().all()
