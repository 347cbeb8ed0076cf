"""The spec of a compressed embedding table or output head: its entry in `config.json`, and its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from cosvq_kernels import INT8, SIGNED, Layout, WeightFormat
from cosvq_kernels.packed import TensorSpec

from .fields import choice_field, range_field, validate_fields
from .layer_spec import MAX_WIDTH, MatrixSpec

# A table is keyed by its role, because module names differ between a model and its base model.
EMBEDDINGS, HEAD, TIED = "embeddings", "head", "tied"
TABLE_FORMATS = {8: INT8, 4: SIGNED}  # by the `bits` field
MEAN, MEAN_SCALES = "cosvq_mean", "cosvq_mean_scales"  # the two factors of the rank-1 mean component
# Every tensor name that a table can have.
TABLE_TENSOR_NAMES = [*MatrixSpec.list_stored_names(TABLE_FORMATS.values()), MEAN, MEAN_SCALES]


@dataclass(frozen=True)
class TableSpec(MatrixSpec):
    """A matrix with one row for each token."""

    bits: int = choice_field(TABLE_FORMATS)
    rotation: int = range_field(1, MAX_WIDTH)

    def __post_init__(self) -> None:
        validate_fields(self)
        self.weight_format.check_layout(self.layout)

    @property
    def weight_format(self) -> WeightFormat:
        return TABLE_FORMATS[self.bits]

    @property
    def layout(self) -> Layout:
        return Layout(self.rows, self.columns, self.weight_format.dims[self.bits], self.rotation, 0)

    @property
    def tensor_specs(self) -> dict[str, TensorSpec]:
        mean_specs = {MEAN: ((self.columns,), torch.float16), MEAN_SCALES: ((self.rows,), torch.float16)}
        return super().tensor_specs | mean_specs


def parse_table_specs(tables: Mapping[str, Any]) -> dict[str, TableSpec]:
    roles = set(tables)
    if roles != {TIED} and not roles <= {EMBEDDINGS, HEAD}:
        raise ValueError(
            f"tables must be {TIED!r} alone, or {EMBEDDINGS!r} and {HEAD!r}, got {sorted(roles)}"
        )
    specs = {}
    for role in sorted(roles):
        try:
            specs[role] = TableSpec.from_dict(tables[role])
        except ValueError as error:
            raise ValueError(f"the spec of table {role!r} is invalid: {error}") from error
    return specs
