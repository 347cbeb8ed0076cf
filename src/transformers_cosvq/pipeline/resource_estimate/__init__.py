"""The memory, disk space and time that a run will need.

The factors are counts and estimates; `docs/large-models.md` compares them with measured runs.
"""

from dataclasses import dataclass
from pathlib import Path

from ...runtime import machine
from ...runtime.mapped_weights import MappedWeights
from ...runtime.terminal import format_size
from .disk import DiskEstimate, estimate_disk
from .duration import estimate_seconds
from .memory import CPU, MemoryEstimate, estimate_memory, format_memory
from .workload import Workload

_MAX_MEMORY_STORE_FRACTION = 0.8  # of the free RAM, for a run whose store is in memory


@dataclass(frozen=True)
class ResourceEstimate:
    """In every method, a `store_path` of `None` means a store in memory."""

    workload: Workload
    memory: MemoryEstimate  # without the store
    disk: DiskEstimate

    def get_memory(self, store_path: Path | None) -> MemoryEstimate:
        return self.memory.add_host_bytes(self.disk.peak_store_bytes) if store_path is None else self.memory

    @property
    def store_fits_in_memory(self) -> bool:
        required_bytes = self.workload.local_world_size * self.get_memory(None).bytes_by_device[CPU]
        return required_bytes < _MAX_MEMORY_STORE_FRACTION * machine.get_free_memory(CPU)

    def check_capacity(self, store_path: Path | None) -> None:
        """Raise a `MemoryError` or an `OSError` if the run will not fit."""
        self.get_memory(store_path).check_capacity()
        if store_path is not None:
            self.disk.check_capacity(store_path)

    def describe(self, store_path: Path | None) -> str:
        memory_sizes = self.get_memory(store_path).bytes_by_device
        disk_sizes = {} if store_path is None else self.disk.get_bytes_by_path(store_path)
        requirements = [format_memory(size, device) for device, size in memory_sizes.items()]
        requirements += [f"{format_size(size)} of disk in {path.parent}" for path, size in disk_sizes.items()]
        minutes = max(1, round(estimate_seconds(self.workload) / 60))
        duration = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} hours"
        return f"Expect about {', '.join(requirements)} and {duration} for the whole run."


def estimate_resources(
    workload: Workload, mapped_weights: MappedWeights, output_directory: Path | None
) -> ResourceEstimate:
    memory = estimate_memory(workload)
    if not mapped_weights:  # the finished blocks stay in RAM, as the source does
        memory = memory.add_host_bytes(workload.packed_bytes)
    converted_bytes = sum(
        weight.numel() * dtype.itemsize for weight, dtype in mapped_weights.unconverted.items()
    )
    return ResourceEstimate(workload, memory, estimate_disk(workload, converted_bytes, output_directory))
