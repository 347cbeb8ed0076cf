"""No stored value makes a kernel read out of bounds. Such a read crashes, so a child process runs them."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version


@pytest.mark.skipif(sys.platform != "linux", reason="guards memory with mprotect")
@pytest.mark.parametrize(("backend", "case_count"), [("cpu", 20), ("triton", 6)])
def test_kernels_read_in_bounds(backend, case_count):
    if backend == "triton" and Version(version("triton")) < Version("3.7"):
        pytest.skip("Triton 3.6's interpreter cannot run loops with NumPy 2.4")
    command = [sys.executable, "-X", "faulthandler", Path(__file__).with_name("guarded_run.py"), backend]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("passed") == case_count
