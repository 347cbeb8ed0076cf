"""Keep tests and their subprocesses offline, and distribute the test files over xdist workers."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Read once, when the libraries are first imported.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# An inherited timeout above 2**31 ms overflows the HTTP client.
os.environ["HF_HUB_ETAG_TIMEOUT"] = os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] = "10"

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

WORKER_COUNT = 2
CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@pytest.hookimpl(tryfirst=True)  # before xdist reads its options
def pytest_cmdline_main(config):
    """Set the xdist defaults here, not in `addopts`, so that pytest also runs where xdist is missing."""
    option = config.option
    if not hasattr(option, "numprocesses") or hasattr(config, "workerinput"):
        return
    files = {Path(argument.partition("::")[0]) for argument in config.args}
    is_one_file = len(files) == 1 and files.pop().is_file()
    if option.numprocesses is None and CORE_COUNT > 1 and not is_one_file and not option.usepdb:
        option.numprocesses = WORKER_COUNT
    if option.numprocesses and option.dist == "no":
        # Each module's fixtures are built once. Reordering would leave the few, long tests for last.
        option.dist, option.loadscopereorder = "loadfile", False


def pytest_configure(config):
    """Divide the CPU threads among the workers; their subprocesses inherit the limit."""
    if worker_count := len(config.getoption("tx", [])):
        thread_count = max(1, int(os.environ.get("OMP_NUM_THREADS") or CORE_COUNT) // worker_count)
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(thread_count)
