"""The output of a quantization run, apart from its tensors."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class QuantizationResult:
    """JSON values that `build_saved_config` stores. Module names are relative to the base model.

    Attributes:
        layers: The `LayerSpec` of every quantized layer, as a dict.
        tables: The `TableSpec` of the head and the embeddings, as a dict, by role.
        input_groups: Names of the layers that read one input and have equal column scales.
        skipped: The reason for every matrix that stays dense.
        calibration: A description of the calibration tokens, without text or paths.
        held_out: KL divergence, top-1 agreement and token count on held-out text.
    """

    layers: dict[str, dict[str, Any]] = field(default_factory=dict)
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    input_groups: list[list[str]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    calibration: dict[str, Any] = field(default_factory=dict)
    held_out: dict[str, float] = field(default_factory=dict)
