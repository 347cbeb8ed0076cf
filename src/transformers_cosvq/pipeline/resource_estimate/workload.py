"""The sizes of a run from which its memory, disk space and time are estimated. They need no weights."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from ...config import CosVQConfig
from ...modeling.blocks import find_blocks
from ...nn.dense import get_dense_weight
from ...nn.experts import get_dense_stack, get_stack_names, is_fused
from ...runtime.numerics import get_compute_dtype
from ..effort import ResolvedEffort

ESTIMATE_TOLERANCE = 1.1  # a run is refused only if its estimate exceeds this multiple of the free capacity


class MatrixShape(NamedTuple):
    experts: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Workload:
    """Token counts are per process. `*_weights` are element counts."""

    config: CosVQConfig
    effort: ResolvedEffort
    device: torch.device
    world_size: int
    model_dtype: torch.dtype
    matrices: list[MatrixShape]  # those to quantize
    block_count: int
    hidden_size: int
    total_weights: int
    largest_block_weights: int
    table_weights: int
    table_count: int  # 1 if the head and the embeddings are tied, else 2

    @property
    def compute_dtype(self) -> torch.dtype:
        return get_compute_dtype(self.device) or self.model_dtype

    @property
    def local_world_size(self) -> int:
        """The number of the run's processes on this machine."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if self.world_size > 1 else 1

    @property
    def calibration_tokens(self) -> int:
        return self.effort.num_samples * self.effort.seq_len // self.world_size

    @property
    def solver_tokens(self) -> int:
        limit = self.effort.solver_tokens
        return min(self.calibration_tokens, limit // self.world_size) if limit else self.calibration_tokens

    @property
    def sensitivity_tokens(self) -> int:
        settings = self.effort.solver_settings
        if not (settings.output_aware or settings.mix_rates):
            return 0
        return min(self.calibration_tokens, self.effort.sensitivity_tokens)

    @property
    def bytes_per_token(self) -> int:
        """The size of one hidden state."""
        return self.hidden_size * self.compute_dtype.itemsize

    @property
    def quantized_weights(self) -> int:
        return sum(experts * rows * columns for experts, rows, columns in self.matrices)

    @property
    def packed_bytes(self) -> int:
        return int(self.quantized_weights * self.config.bits / 8)

    @property
    def compressed_table_weights(self) -> int:
        return self.table_count * self.table_weights if self.config.head_bits < 16 else 0

    @property
    def compressed_table_bytes(self) -> int:
        return self.compressed_table_weights * self.config.head_bits // 8


def describe_workload(
    model: PreTrainedModel,
    layer_names: Iterable[str],
    config: CosVQConfig,
    effort: ResolvedEffort,
    device: torch.device,
    world_size: int,
) -> Workload:
    blocks = find_blocks(model).values()
    matrices = [shape for name in layer_names for shape in _get_shapes(model.get_submodule(name))]
    embeddings: Any = model.get_input_embeddings()
    return Workload(
        config,
        effort,
        device,
        world_size,
        model_dtype=next(model.parameters()).dtype,
        matrices=matrices,
        block_count=len(blocks),
        hidden_size=getattr(embeddings, "embedding_dim", min(shape.columns for shape in matrices)),
        total_weights=_count_weights(model),
        largest_block_weights=max(map(_count_weights, blocks)),
        table_weights=_count_weights(embeddings),
        table_count=1 if model.all_tied_weights_keys else 2,
    )


def _count_weights(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _get_shapes(layer: torch.nn.Module) -> list[MatrixShape]:
    if is_fused(layer):
        return [MatrixShape(*get_dense_stack(layer, name).shape) for name in get_stack_names(layer)]
    return [MatrixShape(1, *get_dense_weight(layer).shape)]
