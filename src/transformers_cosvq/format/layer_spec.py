"""The spec of a quantized layer: its entry in `config.json`, and the tensors that the entry implies."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Self

from torch import Tensor

from cosvq_kernels import CHAINED, FREE, SIGNED, Layout, PackedMatrix, WeightFormat
from cosvq_kernels.packed import TensorSpec

from .fields import check_number, choice_field, constrained_field, range_field, validate_fields

# The values of a layer's `codebook` field.
LAYER_FORMATS = {weight_format.name: weight_format for weight_format in (SIGNED, CHAINED, FREE)}
MAX_WIDTH = 1 << 24
_MAX_METRIC_INTEGER = 1 << 63  # a JSON integer can be too large to convert to a float


def _get_metric_limit(value: Any) -> float:
    return _MAX_METRIC_INTEGER if isinstance(value, int) else math.inf


def check_metric(name: str, value: Any, low: float) -> None:
    """Raise a `ValueError` unless `value` is a number of at least `low` that can be printed as a float."""
    limit = _get_metric_limit(value)
    check_number(name, value, max(low, -limit), limit)


@dataclass(frozen=True)
class MatrixSpec(ABC):
    """The shape, weight format and stored tensors of one matrix."""

    _INDICES_KEY: ClassVar[str] = "cosvq_indices"

    rows: int = range_field(1, MAX_WIDTH)
    columns: int = range_field(1, MAX_WIDTH)

    @classmethod
    def from_dict(cls, values: Any) -> Self:
        names = [field.name for field in fields(cls)]
        if not isinstance(values, dict) or set(values) != set(names):
            actual = list(values) if isinstance(values, dict) else type(values).__name__
            raise ValueError(f"a spec must have exactly the fields {', '.join(names)}, got {actual}")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def get_stored_name(cls, name: str) -> str:
        """Return the checkpoint's name for the tensor `name` of a `PackedMatrix`."""
        return cls._INDICES_KEY if name == "indices" else f"cosvq_{name}"

    @classmethod
    def list_stored_names(cls, weight_formats: Iterable[WeightFormat]) -> list[str]:
        names = dict.fromkeys(name for weight_format in weight_formats for name in weight_format.tensor_names)
        return list(map(cls.get_stored_name, names))

    @classmethod
    def get_stored_tensors(cls, matrix: PackedMatrix) -> dict[str, Tensor]:
        return {cls.get_stored_name(name): tensor for name, tensor in matrix.named_tensors.items()}

    @property
    @abstractmethod
    def weight_format(self) -> WeightFormat: ...

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    def tensor_specs(self) -> dict[str, TensorSpec]:
        """The shape and dtype of every tensor that decoding needs, by stored name."""
        specs = self.weight_format.get_tensor_specs(self.layout)
        return {self.get_stored_name(name): spec for name, spec in specs.items()}

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """The subset of `tensor_specs` that is stored under this matrix's name."""
        return self.tensor_specs

    @property
    def weight_count(self) -> int:
        return self.rows * self.columns

    @property
    def stored_bytes(self) -> int:
        """The size of everything that replaces the dense weight: indices, padding, scales and codebook."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors.values())


@dataclass(frozen=True)
class LayerSpec(MatrixSpec):
    # The indices take the dense weight's name: without this package, transformers then raises on the shape
    # mismatch, whereas an unknown name would leave it running on random weights.
    _INDICES_KEY = "weight"

    bits: float = constrained_field("a number")
    rotation: int = range_field(1, MAX_WIDTH)
    # In columns; a multiple of the codeword length.
    group_size: int | None = range_field(1, MAX_WIDTH, default=None)
    codebook: str = choice_field(LAYER_FORMATS, default=SIGNED.name)
    # The layer that stores this layer's codebook, if it is shared.
    codebook_from: str | None = constrained_field("a layer name", default=None)
    # The relative squared output error on the calibration tokens.
    error: float | None = constrained_field(
        f"a non-negative float, or an integer up to {_MAX_METRIC_INTEGER}",
        lambda value: 0 <= value <= _get_metric_limit(value),
        default=None,
    )

    def __post_init__(self) -> None:
        validate_fields(self)
        dims = self.weight_format.dims
        if self.bits not in dims:
            raise ValueError(f"bits must be one of {list(dims)}, got {self.bits!r}")
        if self.group_size is not None and self.group_size % dims[self.bits]:
            raise ValueError(f"group_size must be a multiple of {dims[self.bits]}, got {self.group_size}")
        self.weight_format.check_layout(self.layout)

    @property
    def weight_format(self) -> WeightFormat:
        return LAYER_FORMATS[self.codebook]

    @property
    def layout(self) -> Layout:
        dim = self.weight_format.dims[self.bits]
        return Layout(self.rows, self.columns, dim, self.rotation, (self.group_size or 0) // dim)

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        shared_name = None if self.codebook_from is None else "cosvq_codebook"
        return {name: spec for name, spec in self.tensor_specs.items() if name != shared_name}


# Every tensor name that a quantized layer can have.
TENSOR_NAMES = LayerSpec.list_stored_names(LAYER_FORMATS.values())


@dataclass(frozen=True)
class StackSpec(LayerSpec):
    """One matrix per expert of an MoE layer. `rows`, `columns` and `layout` describe a single expert."""

    experts: int = range_field(1, MAX_WIDTH, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.codebook_from is not None:
            raise ValueError(f"codebook_from must be null for experts, got {self.codebook_from!r}")

    @property
    def weight_count(self) -> int:
        return self.experts * super().weight_count

    @property
    def tensor_specs(self) -> dict[str, TensorSpec]:
        return {
            name: (shape if name == "cosvq_codebook" else (self.experts, *shape), dtype)
            for name, (shape, dtype) in super().tensor_specs.items()
        }

    def get_expert_spec(self) -> LayerSpec:
        return LayerSpec(**{field.name: getattr(self, field.name) for field in fields(LayerSpec)})


def get_spec_class(values: Any) -> type[LayerSpec]:
    """Return the spec class for `values`, an entry of the config's `layers`."""
    return StackSpec if isinstance(values, dict) and "experts" in values else LayerSpec


def parse_layer_specs(layers: Mapping[str, Any]) -> dict[str, LayerSpec]:
    """Validate the config's `layers`, and return their specs in block order."""
    if not layers:
        raise ValueError("the checkpoint's quantization_config lists no quantized layers")
    specs = {}
    # JSON is saved with sorted keys, which puts block 10 before block 2.
    for name in sorted(layers, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)):
        try:
            specs[name] = get_spec_class(layers[name]).from_dict(layers[name])
        except ValueError as error:
            raise ValueError(f"the spec of layer {name!r} is invalid: {error}") from error
    for name, spec in specs.items():
        if spec.codebook_from is not None:
            owner = specs.get(spec.codebook_from)
            if owner is None or owner.tensors.get("cosvq_codebook") != spec.tensor_specs["cosvq_codebook"]:
                raise ValueError(
                    f"layer {name!r} needs a codebook that {spec.codebook_from!r} does not store"
                )
    return specs
