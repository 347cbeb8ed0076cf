"""Estimate a run's peak memory."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from ...distillation.student import ACTIVATION_COPIES
from ...runtime import machine
from ...runtime.terminal import format_size
from ..effort import get_batch_tokens
from .workload import ESTIMATE_TOLERANCE, Workload

CPU = torch.device("cpu")
# The float32 arrays that the solver holds at once, of a Hessian's size and of a weight's size.
_HESSIAN_COPIES, _WEIGHT_COPIES = 5, 7
_RUNTIME_BYTES = 400_000_000  # JIT compilers, one batch, and allocator overhead


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes that one process will allocate beyond what it holds already."""

    device: torch.device
    device_bytes: int  # the peak, at the widest layer or at the head
    host_bytes: int  # in RAM; if `device` is the CPU, in addition to `device_bytes`
    local_world_size: int

    @property
    def bytes_by_device(self) -> dict[torch.device, int]:
        sizes = {CPU: self.host_bytes}
        return sizes | {self.device: sizes.get(self.device, 0) + self.device_bytes}

    def add_host_bytes(self, byte_count: int) -> Self:
        return replace(self, host_bytes=self.host_bytes + byte_count)

    def get_free_bytes(self) -> int:
        """Return this process's share of the device's free memory, beyond the estimate."""
        process_count = self.local_world_size if self.device == CPU else 1
        free_bytes = machine.get_free_memory(self.device) // process_count
        return max(0, free_bytes - self.bytes_by_device[self.device])

    def check_capacity(self) -> None:
        for device, required_bytes in self.bytes_by_device.items():
            free_bytes = machine.get_free_memory(device)
            if device == CPU:
                required_bytes *= self.local_world_size
                free_bytes += machine.get_free_swap()
            if required_bytes > ESTIMATE_TOLERANCE * free_bytes:
                raise MemoryError(
                    f"this run needs about {format_memory(required_bytes, device)}, "
                    f"and {format_size(free_bytes)} is free"
                )


def estimate_memory(workload: Workload) -> MemoryEstimate:
    """Return the minimum: for a store on the disk, from which the finished blocks are mapped."""
    matrices, itemsize = workload.matrices, workload.compute_dtype.itemsize
    solver_bytes = max(
        4 * (_HESSIAN_COPIES * columns**2 + _WEIGHT_COPIES * rows * columns) for _, rows, columns in matrices
    )
    routed_bytes = 0
    if any(shape.experts > 1 for shape in matrices):
        # The original and quantized inputs from all processes, before and after concatenation.
        routed_bytes = 4 * workload.solver_tokens * workload.world_size * workload.bytes_per_token
    # A block and the head are each held twice: the original and the dequantized weights.
    block_peak = 2 * workload.largest_block_weights * itemsize + solver_bytes
    head_peak = 2 * workload.table_weights * itemsize + workload.compressed_table_bytes
    if workload.effort.solver_settings.tuning_passes:
        head_peak += _estimate_step_bytes(workload)
    if workload.device == CPU:
        device_bytes, host_bytes = max(block_peak + routed_bytes, head_peak), 0
    else:
        device_bytes, host_bytes = (
            max(block_peak, head_peak),
            max(routed_bytes, workload.compressed_table_bytes),
        )
    return MemoryEstimate(
        workload.device, device_bytes, _RUNTIME_BYTES + host_bytes, workload.local_world_size
    )


def _estimate_step_bytes(workload: Workload) -> int:
    """A distillation step holds every block's input, and one block's activations."""
    features = sum(rows + columns for _, rows, columns in workload.matrices)
    activation_count = ACTIVATION_COPIES * features // workload.block_count
    batch_tokens = max(get_batch_tokens(workload.device), workload.effort.seq_len)
    bytes_per_token = workload.block_count * workload.bytes_per_token + 4 * activation_count
    return min(workload.calibration_tokens, batch_tokens) * bytes_per_token


def format_memory(byte_count: int, device: torch.device) -> str:
    return f"{format_size(byte_count)} of memory" + ("" if device == CPU else f" on {device}")
