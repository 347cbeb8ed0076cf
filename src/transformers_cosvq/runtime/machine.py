"""The machine's free memory, free disk space and arithmetic throughput."""

import ctypes
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: v2 and v1


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate. Mapped files count as free."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        cached_bytes = backend.memory_reserved(device) - backend.memory_allocated(device)
        return backend.mem_get_info(device)[0] + cached_bytes
    usage = psutil.Process().memory_info()
    private_bytes = usage.rss - getattr(usage, "shared", 0)
    return min(
        [psutil.virtual_memory().available, *(limit - private_bytes for limit in _read_cgroup_limits())]
    )


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits of this process's cgroups and their ancestors, which psutil ignores."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, cgroup = line.split(":", 2)
            if file_name := _CGROUP_LIMIT_FILES.get(controller):
                for directory in (Path(cgroup), *Path(cgroup).parents):
                    path = _CGROUP_ROOT / controller / directory.relative_to("/") / file_name
                    with suppress(OSError, ValueError):  # the cgroup is not mounted, or the limit is "max"
                        limits.append(int(path.read_text()))
    return limits


def trim_heap() -> None:
    """Return free heap pages to the system. Fragmentation makes glibc retain over 1 GB at 8B widths."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def get_free_swap() -> int:
    return psutil.swap_memory().free


def get_free_disk(directory: Path) -> int:
    return shutil.disk_usage(_find_existing_ancestor(directory)).free


def is_same_filesystem(first: Path, second: Path) -> bool:
    return _find_existing_ancestor(first).stat().st_dev == _find_existing_ancestor(second).stat().st_dev


def _find_existing_ancestor(path: Path) -> Path:
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the floating-point operations per second of a square matrix product."""
    size = 512 if device.type == "cpu" else 4096
    matrix, durations = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)
