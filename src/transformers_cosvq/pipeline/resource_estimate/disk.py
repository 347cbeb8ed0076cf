"""Estimate the size of a run's store and of its checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from ...runtime import machine
from ...runtime.store import DiskStore
from ...runtime.terminal import format_size
from ...sequential.gradient_collector import get_metric_rank
from ...sequential.sensitivity import MAX_BLOCK_INPUT_BYTES
from ..text.sequences import HELD_OUT_TOKENS
from .workload import ESTIMATE_TOLERANCE, Workload


@dataclass(frozen=True)
class DiskEstimate:
    peak_store_bytes: int  # of one process: activations and finished blocks
    final_store_bytes: int  # of one process, while the checkpoint is saved
    checkpoint_bytes: int
    output_directory: Path | None  # `None` if unknown
    local_world_size: int

    def get_bytes_by_path(self, store_path: Path) -> dict[Path, int]:
        """Return each file system's peak for all local processes, keyed by the store or the output on it."""
        peak_bytes = self.local_world_size * self.peak_store_bytes
        if self.output_directory is None:
            return {store_path: peak_bytes}
        if machine.is_same_filesystem(store_path, self.output_directory):
            final_bytes = self.local_world_size * self.final_store_bytes + self.checkpoint_bytes
            return {store_path: max(peak_bytes, final_bytes)}
        return {store_path: peak_bytes, self.output_directory: self.checkpoint_bytes}

    def check_capacity(self, store_path: Path) -> None:
        for path, required_bytes in self.get_bytes_by_path(store_path).items():
            hint = "choose an output on another disk"
            if path == store_path:
                required_bytes -= self.local_world_size * DiskStore(store_path).stored_bytes
                hint = "choose a work directory on another disk, or lower num_samples"
            if required_bytes > ESTIMATE_TOLERANCE * (free_bytes := machine.get_free_disk(path)):
                raise OSError(
                    f"this run needs about {format_size(required_bytes)} more in {path.parent}, "
                    f"and {format_size(free_bytes)} is free; {hint}"
                )


def estimate_disk(workload: Workload, converted_bytes: int, output_directory: Path | None) -> DiskEstimate:
    """`converted_bytes` is the size of the source weights that the store holds in another dtype."""
    stream_tokens = workload.calibration_tokens + workload.solver_tokens + HELD_OUT_TOKENS
    stream_bytes = stream_tokens * workload.bytes_per_token
    block_input_bytes = workload.sensitivity_tokens * workload.bytes_per_token * workload.block_count
    persistent_bytes = converted_bytes
    if workload.sensitivity_tokens:  # the output metrics
        persistent_bytes += sum(4 * rows * get_metric_rank(rows) for _, rows, _ in workload.matrices)
    # The streams are stored twice while a block is quantized: its inputs and its outputs.
    peak_bytes = max(2 * stream_bytes + workload.packed_bytes, min(block_input_bytes, MAX_BLOCK_INPUT_BYTES))
    dense_weights = workload.total_weights - workload.quantized_weights - workload.compressed_table_weights
    dense_bytes = max(0, dense_weights) * workload.model_dtype.itemsize
    return DiskEstimate(
        peak_store_bytes=peak_bytes + persistent_bytes,
        final_store_bytes=stream_bytes + workload.packed_bytes + persistent_bytes,
        checkpoint_bytes=workload.packed_bytes + workload.compressed_table_bytes + dense_bytes,
        output_directory=output_directory,
        local_world_size=workload.local_world_size,
    )
