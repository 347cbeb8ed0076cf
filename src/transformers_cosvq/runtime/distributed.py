"""Collective operations among the processes of one run. With a single process they are no-ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor, distributed

from .terminal import get_first_line

# The main process can generate calibration text, or save, for hours. A process that exits is still detected
# at once, by its closed connections and by the launcher.
_COLLECTIVE_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class DistributedContext:
    """A torch.distributed process group. Every process must call the collectives in the same order."""

    rank: int = 0
    world_size: int = 1
    process_group: Any = None

    @classmethod
    def from_process_group(cls, on_gpus: bool) -> Self:
        """Create a group of all processes, with NCCL for CUDA tensors if `on_gpus`."""
        if not distributed.is_available() or not distributed.is_initialized():
            raise ValueError(
                "distributed=True needs a process group; start the program with `accelerate launch`, "
                "and create an `accelerate.PartialState()` first"
            )
        process_group = distributed.new_group(
            backend="cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=_COLLECTIVE_TIMEOUT
        )
        return cls(distributed.get_rank(), distributed.get_world_size(), process_group)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def shard[T](self, items: Sequence[T]) -> list[T]:
        return list(items[self.rank :: self.world_size])

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all processes, in place."""
        self._run_collective(distributed.all_reduce, tensor)
        return tensor

    def gather[T](self, value: T) -> list[T]:
        """Return every process's `value`, by rank. Any tensors in it must be on the CPU."""
        values = [value] * self.world_size
        self._run_collective(distributed.all_gather_object, values, value)
        return values

    def broadcast[T](self, value: T) -> T:
        """Return the main process's `value`. Machines round differently, and must agree on one result."""
        if isinstance(value, Tensor):
            value = value.contiguous()  # type: ignore[assignment]
            self._run_collective(distributed.broadcast, value, 0)
            return value
        values = [value]
        self._run_collective(distributed.broadcast_object_list, values, 0)
        return values[0]

    def map_row_shards(self, function: Callable[[slice], Sequence[Tensor]], row_count: int) -> list[Tensor]:
        """Return `function(slice(row_count))`, of which each process computes one range of rows."""
        if self.world_size == 1 or row_count < self.world_size:
            return [self.broadcast(tensor) for tensor in function(slice(row_count))]
        start, stop = (row_count * rank // self.world_size for rank in (self.rank, self.rank + 1))
        results = []
        for shard in function(slice(start, stop)):
            result = shard.new_zeros((row_count, *shard.shape[1:]))
            result[start:stop] = shard
            results.append(self.all_reduce(result))
        return results

    def _run_collective(self, collective: Callable[..., Any], *arguments: Any) -> None:
        if self.world_size == 1:
            return
        try:
            collective(*arguments, group=self.process_group)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ConnectionError(f"lost another process of this run: {get_first_line(error)}") from error


SINGLE_PROCESS = DistributedContext()
