"""Build an environment for each peer, once, from the pins in `requirements/`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

REQUIREMENTS = Path(__file__).with_name("requirements")
# Installed first, so that no peer selects another torch build.
TORCH = "torch==2.13.0"
# That torch release has no Python 3.15 build.
PYTHON = "python=3.12"


def prepare_interpreter(driver: str, cache: Path) -> Path:
    """Return the interpreter for `driver`, building its environment if needed. CoS-VQ uses this one."""
    pins, conda_pins = REQUIREMENTS / f"{driver}.txt", REQUIREMENTS / f"{driver}.conda.txt"
    if not pins.exists():
        return Path(sys.executable)
    directory = cache / "environments" / driver
    python, stamp = directory / "bin" / "python", directory / "installed.txt"
    expected = PYTHON + TORCH + "".join(path.read_text() for path in (pins, conda_pins) if path.exists())
    if stamp.exists() and stamp.read_text() == expected:
        return python

    print(f"Building the environment for {driver}", flush=True)
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
    shutil.rmtree(directory, ignore_errors=True)
    subprocess.run([*create, "--prefix", directory, PYTHON, "pip"], check=True)
    install = [str(python), "-m", "pip", "install", "--quiet", "--no-compile", TORCH]
    subprocess.run(install, check=True)
    # Otherwise hqq's setup script tries to compile CUDA kernels.
    subprocess.run([*install, "-r", pins], check=True, env=os.environ | {"DISABLE_CUDA": "1"})
    if conda_pins.exists():
        subprocess.run([*create, "--prefix", directory / "conda", "--file", conda_pins], check=True)
    stamp.write_text(expected)
    return python
