"""Join the other processes that `accelerate launch` or `torchrun` has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..runtime.distributed import DistributedContext


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_main_process(distributed: bool) -> bool:
    return not distributed or os.environ.get("RANK", "0") == "0"


@contextmanager
def join_process_group(distributed: bool, device: str) -> Iterator["DistributedContext"]:
    import torch
    from transformers.utils.logging import disable_progress_bar

    from ..runtime.distributed import SINGLE_PROCESS, DistributedContext

    if not distributed:
        yield SINGLE_PROCESS
        return
    if not is_launched():
        raise ValueError("--distributed needs several processes; start it with `accelerate launch`")
    if device.startswith("cuda:"):
        raise ValueError(
            f"several processes cannot share --device {device}; omit it to select GPUs by LOCAL_RANK"
        )
    if device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    torch.distributed.init_process_group("gloo")
    # The pipeline creates another context for its device.
    context = DistributedContext.from_process_group(on_gpus=False)
    if not context.is_main_process:
        disable_progress_bar()
    yield context
    torch.distributed.destroy_process_group()
