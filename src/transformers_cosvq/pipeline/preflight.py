"""Check a run's resources and source weights, and open its `RunContext`."""

import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import is_progress_bar_enabled

from ..config import CosVQConfig
from ..runtime.context import RunContext
from ..runtime.mapped_weights import MappedWeights
from ..runtime.numerics import check_finite
from ..runtime.store import MemoryStore, Store, get_store_path, open_disk_store
from .identity import hash_weights
from .resource_estimate import estimate_resources
from .resource_estimate.workload import describe_workload
from .run_plan import RunPlan


@contextmanager
def open_run_context(
    model: PreTrainedModel,
    selected: list[str],
    config: CosVQConfig,
    plan: RunPlan,
    mapped_weights: MappedWeights,
) -> Iterator[RunContext]:
    """Open the store in `config.work_dir`, else in memory if it fits, else in a temporary directory."""
    distributed = plan.distributed
    workload = describe_workload(model, selected, config, plan.effort, plan.device, distributed.world_size)
    if dtype := mapped_weights.unconverted.get(next(model.parameters())):
        workload = replace(workload, model_dtype=dtype)
    output_directory = config.output_directory if distributed.is_main_process else None
    estimate = estimate_resources(workload, mapped_weights, output_directory)
    with ExitStack() as stack:
        work_dir, store_path = config.work_dir, None
        if work_dir is None and (mapped_weights or not estimate.store_fits_in_memory):
            work_dir = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        if work_dir is not None:
            store_path = get_store_path(work_dir, distributed.rank)
        estimate.check_capacity(store_path)
        if is_progress_bar_enabled() and distributed.is_main_process:
            print(estimate.describe(store_path), file=sys.stderr)

        identity = _check_weights(model, mapped_weights, plan)
        free_bytes = estimate.get_memory(store_path).get_free_bytes()
        store: Store = MemoryStore()
        if store_path is not None:
            store = stack.enter_context(open_disk_store(store_path, identity))
            mapped_weights.convert_dtypes(model, store)
        yield RunContext(plan.device, store, distributed, mapped_weights, free_bytes)


def _check_weights(model: PreTrainedModel, mapped_weights: MappedWeights, plan: RunPlan) -> dict[str, Any]:
    """Check that the weights are finite and equal in all processes, and return the run's full identity.

    One pass does both, since reading a large model takes minutes.
    """
    weights = _iter_finite_weights(model, mapped_weights)
    if plan.identity is None:
        deque(weights, maxlen=0)
        return {}
    identity = plan.identity | {"source weights": hash_weights(weights)}
    for other_identity in plan.distributed.gather(identity):
        if differing := [name for name in identity if other_identity[name] != identity[name]]:
            raise ValueError(f"the processes of this run differ in their {differing[0]}")
    return identity


def _iter_finite_weights(
    model: PreTrainedModel, mapped_weights: MappedWeights
) -> Iterator[tuple[str, Tensor]]:
    """Check the weights that stay dense too, since loading refuses a checkpoint with a NaN."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, tensor in mapped_weights.iter_tensors(model):
        if name in parameters and tensor.is_floating_point() and tensor.numel():
            check_finite(f"the weights of {name.removesuffix('.weight')}", tensor, model_dtype=tensor.dtype)
        yield name, tensor
