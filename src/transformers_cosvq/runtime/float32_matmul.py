"""Run a 16-bit model on a CPU at the speed of float32 matrix products."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten.addmm.default)
_BATCHED_MATMULS = (aten.bmm.default, aten.baddbmm.default, aten.convolution.default)
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_CHUNK_ELEMENTS = 1 << 22  # of the right operand, converted at one time


class Float32Matmul(TorchDispatchMode):
    """Compute the CPU's 16-bit products in float32, and round each result to its 16-bit dtype.

    The native kernels also accumulate in float32, so results round and overflow alike. They are many times
    slower on a CPU without 16-bit multiply instructions.
    """

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = operator in (*_MATMULS, *_BATCHED_MATMULS, _ATTENTION)
        if not (is_product and args[0].is_cpu and args[0].dtype in (torch.float16, torch.bfloat16)):
            return operator(*args, **kwargs)
        if operator in _MATMULS:
            return _multiply_in_chunks(operator, args, kwargs)
        float_args, float_kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        output = operator(*float_args, **float_kwargs)
        if operator is _ATTENTION:  # the second output, the log-sum-exp, is always float32
            return output[0].to(args[0].dtype), output[1]
        return output.to(args[0].dtype)


def _multiply_in_chunks(operator: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Tensor:
    """Run `mm` or `addmm` without a float32 copy of the whole right operand, which may be the head."""
    *bias, left, right = args
    output = left.new_empty((left.shape[0], right.shape[1]))
    left, chunk_size = left.float(), max(1, _CHUNK_ELEMENTS // max(1, right.shape[0]))
    for start in range(0, right.shape[1], chunk_size):
        columns = slice(start, start + chunk_size)
        bias_chunk = [tensor.expand_as(output)[:, columns].float() for tensor in bias]
        output[:, columns] = operator(*bias_chunk, left, right[:, columns].float(), **kwargs)
    return output
