"""Accumulate an input group's Hessian, and the GPTAQ-style correction toward the original model's outputs.

With x [columns] a layer's input in the quantized model, W [rows, columns] its weight and y [rows] its
target output, the Hessian is `G = E[x xᵀ]` and the drift is `E[(y − W x) xᵀ]`.
"""

import torch
from torch import Tensor

from ..runtime.distributed import DistributedContext
from ..solver.problem import Statistics

_PANEL_COUNT, _MIN_PANEL_ROWS = 6, 192
_FIRST_TOKEN_SCALE = 4.0


class HessianAccumulator:
    """Accumulates `Σ x xᵀ`. Computing only the lower block triangle saves nearly half of the operations."""

    def __init__(self) -> None:
        self.token_count = 0

    def add(self, x: Tensor) -> None:
        """Add the float32 rows of x [tokens, columns]."""
        columns = x.shape[1]
        if not self.token_count:
            self._lower = x.new_zeros(columns, columns)
            self._panel_rows = max(_MIN_PANEL_ROWS, columns // _PANEL_COUNT)
        self.token_count += len(x)
        for start in range(0, columns, self._panel_rows):
            end = start + self._panel_rows
            self._lower[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])

    def finalize(self) -> Tensor:
        """Return the sum, symmetrized in place. `add` must not be called afterwards."""
        hessian = self._lower
        for start in range(0, len(hessian), self._panel_rows):
            panel = slice(start, start + self._panel_rows)
            hessian[:start, panel] = hessian[panel, :start].T
            hessian[panel, panel] = hessian[panel, panel].tril() + hessian[panel, panel].tril(-1).T
        return hessian


class StatisticsAccumulator:
    """Accumulates the Hessian and the drift in float32. Use one of the `add_*` methods throughout.

    Arguments are [sequences, tokens, features]. `inputs` come from the quantized model.
    """

    def __init__(self, weight: Tensor, with_drift: bool = True) -> None:
        self._weight, self._with_drift, self._hessian = weight, with_drift, HessianAccumulator()
        self._cross_moment: Tensor | None = None
        self._has_targets = False

    def add_inputs(self, inputs: Tensor) -> None:
        """Target `W · inputs`, as GPTQ does, with equal token weights."""
        self._hessian.add(inputs.flatten(0, 1).float())

    def add_input_pairs(self, inputs: Tensor, original_inputs: Tensor) -> None:
        """Target `W · original_inputs`."""
        x, difference = inputs.to(torch.float32, copy=True), original_inputs.float() - inputs
        # Every later token attends to the first, so its errors spread through the whole sequence.
        x[:, 0] *= _FIRST_TOKEN_SCALE
        difference[:, 0] *= _FIRST_TOKEN_SCALE
        self._accumulate(x, difference)

    def add_targets(self, inputs: Tensor, targets: Tensor, residual: Tensor) -> None:
        """Target `targets`, the outputs that would make the residual stream equal `residual`."""
        self._has_targets = True
        # A norm follows the residual stream, so an error matters less where the stream is large.
        norms = residual.float().norm(dim=-1, keepdim=True)
        token_scales = (norms / norms.median().clamp(min=torch.finfo().tiny)).clamp(min=0.25).rsqrt()
        self._accumulate(inputs * token_scales, targets * token_scales)

    def add_routed(self, inputs: Tensor, original_inputs: Tensor | None, token_scales: Tensor) -> None:
        """Add an expert's unordered `inputs` [tokens, columns], multiplied by `token_scales` [tokens]."""
        x = (inputs.float() * token_scales[:, None])[None]
        if original_inputs is None:
            self.add_inputs(x)
        else:
            self._accumulate(x, original_inputs.float() * token_scales[:, None] - x)

    def _accumulate(self, x: Tensor, y: Tensor) -> None:
        x, y = x.flatten(0, 1), y.flatten(0, 1)
        self._hessian.add(x)
        if self._with_drift:
            self._cross_moment = y.T @ x if self._cross_moment is None else self._cross_moment.addmm_(y.T, x)

    def finalize(self) -> Statistics:
        """Return the means over all tokens. Call it only once."""
        token_count = self._hessian.token_count
        hessian = self._hessian.finalize().div_(token_count)
        if self._cross_moment is None:
            return Statistics(hessian, None, token_count)
        cross_moment = self._cross_moment.div_(token_count)
        drift = cross_moment - self._weight @ hessian if self._has_targets else self._weight @ cross_moment
        return Statistics(hessian, drift, token_count)


def reduce_statistics(local: Statistics, distributed: DistributedContext) -> Statistics:
    """Average the `local` statistics over the tokens of all processes, in place."""
    token_count = sum(distributed.gather(local.token_count))
    for mean in local.tensors:
        distributed.all_reduce(mean.mul_(local.token_count / token_count))
    return Statistics(local.G, local.drift, token_count)
