"""The resources of one quantization run."""

from dataclasses import dataclass, field

import torch

from .distributed import SINGLE_PROCESS, DistributedContext
from .mapped_weights import MappedWeights
from .store import MemoryStore, Store


@dataclass(frozen=True)
class RunContext:
    """What every phase of a run computes with.

    Attributes:
        device: The compute device. The model's own tensors stay where they were loaded.
        store: Holds activations and finished blocks. A run resumes from a `DiskStore`.
        distributed: The processes that share the run.
        mapped_weights: The model's memory-mapped weights, which are released after each use.
        free_bytes: Memory on `device` beyond the estimate. Caches may use it; no result depends on it.
    """

    device: torch.device
    store: Store = field(default_factory=MemoryStore)
    distributed: DistributedContext = SINGLE_PROCESS
    mapped_weights: MappedWeights = field(default_factory=MappedWeights)
    free_bytes: int = 0
