"""What is decided before the weights load: a run's device, effort, calibration text and identity."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from ..config import CosVQConfig
from ..modeling.blocks import find_blocks
from ..modeling.selection import select_layers
from ..runtime.device import resolve_device
from ..runtime.distributed import SINGLE_PROCESS, DistributedContext
from ..runtime.store import CALIBRATION, get_store_path, open_disk_store
from .effort import ResolvedEffort, resolve_effort
from .identity import describe_run
from .resource_estimate.memory import estimate_memory
from .resource_estimate.workload import describe_workload
from .text import Calibration, prepare_calibration
from .text.dataset_kind import DiscoveredFiles, InMemoryDataset, parse_dataset


class RunPlan(NamedTuple):
    device: torch.device
    effort: ResolvedEffort
    load_calibration: Callable[[], Calibration]  # call it once the weights are loaded
    distributed: DistributedContext = SINGLE_PROCESS
    identity: dict[str, Any] | None = None  # without the weights; only if resumable or distributed

    @property
    def is_main_process(self) -> bool:
        return self.distributed.is_main_process


def plan_run(model: PreTrainedModel, config: CosVQConfig, tokenizer: Any) -> RunPlan:
    """Validate `config` against `model`, which may be on the meta device, and read the dataset."""
    device, distributed = resolve_compute_device(config.device), SINGLE_PROCESS
    if config.distributed:
        distributed = DistributedContext.from_process_group(on_gpus=device.type == "cuda")
    effort = resolve_effort(model, config, device)
    selected, _ = select_layers(model, find_blocks(model), config)
    workload = describe_workload(model, selected, config, effort, device, distributed.world_size)
    estimate_memory(workload).check_capacity()
    read_dataset = partial(
        prepare_calibration,
        config.dataset,
        tokenizer,
        model,
        num_samples=effort.num_samples,
        seq_len=effort.seq_len,
        seed=config.seed,
        device=device,
        adds_chats=config.recipe != "paper",
    )
    if config.work_dir is None and distributed.world_size == 1:
        return RunPlan(device, effort, read_dataset(), distributed)

    # The user's own text is read again and identified by its digest. A Hub dataset is identified by name.
    dataset = parse_dataset(config.dataset) if distributed.is_main_process else None
    deferred = read_dataset() if isinstance(dataset, DiscoveredFiles | InMemoryDataset) else None
    identity = describe_run(model, config, effort, tokenizer, device, distributed.world_size)
    identity["dataset"] = distributed.broadcast(deferred.digest if deferred else repr(dataset))

    needs_dataset = distributed.is_main_process
    if config.work_dir is not None:
        with open_disk_store(get_store_path(config.work_dir, distributed.rank), identity) as store:
            needs_dataset &= CALIBRATION not in store
    if deferred is None and needs_dataset:
        deferred = read_dataset()
    return RunPlan(device, effort, deferred or (lambda: read_dataset()()), distributed, identity)


def resolve_compute_device(name: str) -> torch.device:
    return resolve_device(name, torch.float64)  # the solver needs float64, which rules out MPS
