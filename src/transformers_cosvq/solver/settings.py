"""The solver options after the defaults of the effort and the recipe are applied."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Self

from ..options import SolverOptions


class SolverSettings(SolverOptions):
    """`SolverOptions` in which no field is `None`."""

    beam_width: int
    sweeps: int
    mutable_positions: int
    probes: int
    slack: float
    output_aware: bool
    mix_rates: bool
    tuning_passes: int

    @classmethod
    def from_options(cls, options: SolverOptions, defaults: Mapping[str, Any]) -> Self:
        """Return `options` with each `None` replaced by the value in `defaults`."""
        overrides = {name: value for name, value in asdict(options).items() if value is not None}
        return cls(**{**defaults, **overrides})
