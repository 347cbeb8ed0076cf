"""Estimate a run's duration from its operation counts and the device's measured throughput."""

from collections import Counter

import torch

from ...runtime import machine
from .workload import Workload

# Operations per weight and column, for the factorizations and for each sweep of the joint solver.
_FACTORIZATION_OPERATIONS, _SWEEP_OPERATIONS = 14, 14
# Operations per weight for the codebook search, and for each of its beams.
_SEARCH_OPERATIONS, _BEAM_OPERATIONS = 30_000, 6_000
_EFFICIENCY = 0.7  # relative to one large matrix product
_EXPERTS_PER_ACTIVE_EXPERT = 5  # a typical ratio, since configs have no common key for top-k


def estimate_seconds(workload: Workload) -> float:
    """Benchmark the device, and return the duration without text generation."""
    operations = Counter({workload.compute_dtype: _count_model_operations(workload)})
    operations += Counter({torch.float32: _count_solver_operations(workload)})
    seconds = sum(
        count / machine.measure_flops(workload.device, dtype) for dtype, count in operations.items()
    )
    return seconds / _EFFICIENCY


def _count_model_operations(workload: Workload) -> int:
    """Count the forward and backward passes of calibration, sensitivity and distillation."""
    active_weights = sum(
        max(1, experts / _EXPERTS_PER_ACTIVE_EXPERT) * rows * columns
        for experts, rows, columns in workload.matrices
    )
    forward_tokens = workload.calibration_tokens + workload.solver_tokens + 3 * workload.sensitivity_tokens
    train_tokens = workload.effort.solver_settings.tuning_passes * workload.calibration_tokens
    train_operations = train_tokens * (5 * active_weights + 6 * workload.table_weights)
    return int(2 * active_weights * forward_tokens + train_operations)


def _count_solver_operations(workload: Workload) -> int:
    settings, matrices = workload.effort.solver_settings, workload.matrices
    hessian_tokens = workload.solver_tokens + workload.sensitivity_tokens
    hessian_operations = 2 * hessian_tokens * sum(columns**2 for _, _, columns in matrices)
    product_factor = _FACTORIZATION_OPERATIONS + settings.sweeps * _SWEEP_OPERATIONS
    product_operations = product_factor * sum(
        experts * rows * columns**2 for experts, rows, columns in matrices
    )
    search_operations = workload.quantized_weights * (
        _SEARCH_OPERATIONS + _BEAM_OPERATIONS * settings.beam_width
    )
    return hessian_operations + product_operations + search_operations // workload.world_size
