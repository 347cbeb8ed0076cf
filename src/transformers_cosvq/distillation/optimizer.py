"""The optimizer of distillation."""

import torch
from torch import Tensor

_BETA1, _BETA2 = 0.8, 0.98
_MAX_STEP_RATIO = 2.0  # to the step of the parameter with the median second moment


class DiagonalNewton:
    """Adam, but dividing by the second moment and not by its square root.

    The second moment is proportional to the curvature. A few channels have a thousand times the curvature of
    the rest, and would diverge at Adam's step size.
    """

    def __init__(self, is_expert: Tensor) -> None:
        """`is_expert` [parameters] marks those of experts, whose gradient may always be zero."""
        self._first_moment, self._second_moment = torch.zeros(2, len(is_expert), device=is_expert.device)
        self._is_expert = is_expert
        self._step_count = 0

    @property
    def state(self) -> tuple[Tensor, Tensor, int]:
        return self._first_moment, self._second_moment, self._step_count

    @state.setter
    def state(self, state: tuple[Tensor, Tensor, int]) -> None:
        self._first_moment, self._second_moment, self._step_count = state

    def step(self, gradient: Tensor) -> Tensor:
        """Return the update for a learning rate of 1. Its median magnitude is of order 1."""
        # Normalize, so that one batch with a large loss cannot dominate the moments.
        gradient = torch.nn.functional.normalize(gradient.double(), dim=0, eps=1e-300).float()
        self._step_count += 1
        mean = self._first_moment.lerp_(gradient, 1 - _BETA1) / (1 - _BETA1**self._step_count)
        mean_square = self._second_moment.lerp_(gradient.square(), 1 - _BETA2) / (
            1 - _BETA2**self._step_count
        )
        rms = mean_square.sqrt().clamp(min=torch.finfo().tiny)
        median_rms = rms[~self._is_expert | (mean_square > 0)].median()
        return -mean / rms * (median_rms / rms).clamp(max=_MAX_STEP_RATIO)
