"""A stored tensor that distillation trains, with straight-through rounding."""

from collections.abc import Callable

import torch
from torch import Tensor


class TrainableTensor:
    """`value` receives the gradients, and always equals `round_values(initial + step_scale · offset)`.

    Attributes:
        targets: The model's tensors that `save` overwrites. The layers of an input group share one instance.
    """

    def __init__(
        self,
        target: Tensor,
        device: torch.device,
        step_scale: Tensor,
        round_values: Callable[[Tensor], Tensor],
    ) -> None:
        self.targets, self._round_values = [target], round_values
        self._initial = target.detach().to(device, torch.float32)
        self._step_scale = step_scale.to(device, torch.float32)
        self.value = self._initial.clone()

    def set_offset(self, offset: Tensor) -> None:
        values = self._initial + self._step_scale * offset.view_as(self._step_scale)
        self.value.data.copy_(self._round_values(values))

    def pop_gradient(self) -> Tensor:
        """Return the flat gradient with respect to the offset, and clear it."""
        gradient, self.value.grad = self.value.grad, None
        return (self._step_scale * (0 if gradient is None else gradient)).flatten()

    def save(self) -> None:
        for target in self.targets:
            target.data = self.value.detach().to(target, copy=True)
