"""Options and defaults of `CosVQConfig` that import neither torch nor transformers."""

from dataclasses import dataclass
from typing import NamedTuple

from .format.fields import choice_field, constrained_field, range_field, validate_fields

# Index bits per weight -> weights per 12-bit index.
DIMS = {1.5: 8, 2.0: 6, 2.4: 5, 3.0: 4, 4.0: 3}
# With fewer hypotheses, a chained codebook has about as much error as the signed one, or more.
MIN_CHAINED_BEAM_WIDTH = 8


class Effort(NamedTuple):
    num_samples: int
    seq_len: int
    solver_tokens: int  # the solver's token limit when distillation follows, which reads all tokens
    sensitivity_tokens: int
    beam_width: int
    sweeps: int
    tuning_passes: int
    chained_beam_width: int = 16


# Defaults by effort level and device type.
CPU_EFFORTS = {
    "fast": Effort(40, 256, 1 << 14, 1 << 12, 4, 1, 0),
    "standard": Effort(184, 512, 1 << 16, 1 << 13, 16, 1, 1, 32),
    "max": Effort(512, 512, 1 << 17, 1 << 14, 32, 1, 1, 64),
}
GPU_EFFORTS = {
    "fast": Effort(64, 2048, 1 << 17, 1 << 14, 4, 1, 0),
    "standard": Effort(320, 2048, 1 << 18, 1 << 15, 8, 1, 1),
    "max": Effort(1280, 2048, 1 << 20, 1 << 16, 32, 2, 2, 32),
}

# Defaults of `recipe="paper"`.
PAPER_SAMPLES = 320
PAPER_GROUP_SIZE = 128
PAPER_SOLVER = {
    "beam_width": 1,
    "sweeps": 2,
    "mutable_positions": 8,
    "probes": 3,
    "slack": 1.0,
    "output_aware": False,
    "mix_rates": False,
    "tuning_passes": 0,
}


@dataclass(frozen=True)
class SolverOptions:
    """Expert settings of the solver. `docs/method.md` explains each step.

    `None` selects the default of the effort and the recipe.

    Attributes:
        beam_width: Hypotheses that error feedback keeps for each row.
        sweeps: Passes of the joint solver over each matrix.
        mutable_positions: Positions of a group whose indices may change in one joint update (m).
        pool_size: Maximum candidates per position (K_max). With 1, only scales change.
        probes: Scales at which the codebook is ranked to fill the pools.
        slack: Curvature, from 0 (the Hessian's diagonal blocks) to 1 (the published majorizer).
        damping: Added to the Hessian's diagonal, as a fraction of it. Few tokens per column add more.
        correction: Fraction, from 0 to 1, by which the target moves toward the original model's outputs.
            The paper's recipe ignores it.
        output_aware: Weight tokens and rows by their effect on the model's predictions.
        mix_rates: Allocate each layer's bit width by its sensitivity. Otherwise all get `bits`.
        tuning_passes: Passes of distillation over the calibration text.
        codebook: `"signed"`, or `"chained"`, a trellis code with less error that needs format version 2.
            It applies to the decoder's layers.
    """

    beam_width: int | None = range_field(1, 256, default=None)
    sweeps: int | None = range_field(0, 100, default=None)
    mutable_positions: int | None = range_field(1, 64, default=None)
    pool_size: int = range_field(1, 16, default=4)
    probes: int | None = range_field(1, 16, default=None)
    slack: float | None = range_field(0, 1.0, default=None)
    damping: float = range_field(1e-6, 10.0, default=0.01)
    correction: float = range_field(0, 1.0, default=0.5)
    output_aware: bool | None = constrained_field("True or False", default=None)
    mix_rates: bool | None = constrained_field("True or False", default=None)
    tuning_passes: int | None = range_field(0, 100, default=None)
    codebook: str = choice_field(["signed", "chained"], default="signed")

    def __post_init__(self) -> None:
        validate_fields(self, prefix="solver.")
        if self.codebook == "chained" and self.beam_width and self.beam_width < MIN_CHAINED_BEAM_WIDTH:
            raise ValueError(
                f"solver.beam_width must be at least {MIN_CHAINED_BEAM_WIDTH} with the chained codebook, "
                f"got {self.beam_width}"
            )
