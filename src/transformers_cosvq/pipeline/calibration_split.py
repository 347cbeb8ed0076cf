"""Split the calibration sequences into this process's training, validation and held-out batches."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.context import RunContext
from .effort import MIN_BATCH_COUNT, ResolvedEffort, get_batch_tokens

_MIN_VALIDATION_TOKENS = 2048  # unless that exceeds an eighth of the sequences


@dataclass(frozen=True)
class CalibrationSplit:
    """This process's batches of tokens. The solver and sensitivity read a prefix of `train_batches`."""

    train_batches: list[Tensor]
    solver_batch_count: int
    sensitivity_batch_count: int
    validation_batches: list[Tensor]  # for early stopping
    held_out_batches: list[Tensor]
    runs_distillation: bool

    @property
    def all_batches(self) -> list[Tensor]:
        return [*self.train_batches, *self.validation_batches, *self.held_out_batches]

    def partition[T](self, items: Iterable[T]) -> list[list[T]]:
        """Split `items`, one for each of `all_batches`, into training, validation and held-out lists."""
        iterator = iter(items)
        subsets = self.train_batches, self.validation_batches, self.held_out_batches
        return [[next(iterator) for _ in subset] for subset in subsets]


def split_calibration(
    tokens: Tensor, held_out: Tensor | None, effort: ResolvedEffort, seed: int, context: RunContext
) -> CalibrationSplit:
    """Shuffle `tokens` [sequences, seq_len] first, so that every subset has every kind of text."""
    distributed, world_size = context.distributed, context.distributed.world_size
    sequence_count, seq_len = tokens.shape
    tokens = tokens[torch.randperm(sequence_count, generator=torch.Generator().manual_seed(seed))]
    max_batch_size = sequence_count // max(MIN_BATCH_COUNT, 2 * world_size)
    batch_size = max(1, min(get_batch_tokens(context.device) // seq_len, max_batch_size))
    validation_count = 0
    if effort.solver_settings.tuning_passes and sequence_count > 1:
        validation_count = max(_MIN_VALIDATION_TOKENS // seq_len, sequence_count // 64)
        validation_count = max(1, min(validation_count, sequence_count // 8))
    train_batches = tokens[validation_count:].split(batch_size)
    if len(train_batches) < world_size:
        raise ValueError(
            f"{sequence_count} calibration sequences give {len(train_batches)} batches, "
            f"too few for {world_size} processes; raise num_samples"
        )

    def count_local_batches(token_limit: int | None) -> int:
        limit = None if token_limit is None else max(world_size, token_limit // (batch_size * seq_len))
        return len(distributed.shard(train_batches[:limit]))

    return CalibrationSplit(
        distributed.shard(train_batches),
        count_local_batches(effort.solver_tokens),
        count_local_batches(effort.sensitivity_tokens),
        distributed.shard(tokens[:validation_count].split(batch_size) if validation_count else []),
        distributed.shard([] if held_out is None else [held_out]),
        runs_distillation=validation_count > 0,
    )
