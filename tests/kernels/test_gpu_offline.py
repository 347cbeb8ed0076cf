"""Tests of the GPU backend that need no GPU."""

import ast
import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from packaging.version import Version

from cosvq_kernels import gpu, reference
from matrices import make_random_matrix

TEST_DIRECTORY = Path(__file__).parent
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def run_python(*arguments, **environment):
    """Triton decides between compiling and interpreting on import, so each mode needs a process."""
    process = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def list_interpretable_tests(path):
    """Return (module, function) for the tests in `path` that have no decorator that requires a GPU."""
    return {
        (path.stem, node.name)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef)
        and node.name.startswith("test_")
        and not {"needs_gpu", "needs_two_gpus"} & set(map(ast.unparse, node.decorator_list))
    }


@needs_triton
def test_kernels_in_the_interpreter(tmp_path):
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("Triton 3.6's interpreter cannot run loops with NumPy 2.4")
    report = tmp_path / "report.xml"
    options = (
        "-q",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        f"--junitxml={report}",
        "-ojunit_family=xunit1",
    )
    paths = [TEST_DIRECTORY / name for name in ("test_gpu.py", "test_gpu_rows.py", "test_gpu_solver.py")]
    run_python("-m", "pytest", *options, *paths, TRITON_INTERPRET="1", PYTEST_ADDOPTS="")

    passed, skipped = set(), set()
    for case in ElementTree.parse(report).iter("testcase"):
        test = Path(case.get("file")).stem, case.get("name").partition("[")[0]
        (passed if case.find("skipped") is None else skipped).add(test)
    expected = set().union(*map(list_interpretable_tests, paths))
    assert {module for module, _ in expected} == {path.stem for path in paths}
    assert passed - skipped == expected


# Consumer cards take the sm_80 code paths with only 99 KiB of shared memory for a program.
@needs_triton
@pytest.mark.parametrize(("capability", "shared_kib", "tensor_cores"), [(80, 99, "mma"), (90, 227, "wgmma")])
def test_kernels_compile(capability, shared_kib, tensor_cores, tmp_path):
    output = run_python(
        TEST_DIRECTORY / "gpu_compile.py",
        str(capability),
        TRITON_INTERPRET="0",
        TRITON_DISABLE_LINE_INFO="1",
        TRITON_CACHE_DIR=str(tmp_path),
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    transforms = {"_to_int16", "_to_float", "_rotate"}
    linear_kernels = {"_decode", "_multiply", "_add_splits", "_expand"}
    names = {"_empty_kernel", "_shortlist", "_extend_beams", "_minimize", *transforms, *linear_kernels}
    assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["shared_bytes"] <= shared_kib * 1024
        if kernel["name"] in transforms:
            assert kernel["stack_bytes"] <= 64  # Triton 3.6 spills a few registers at rare rotations
        # No atomics anywhere, and no tensor cores, hence no TF32, for float32.
        expected = {"_decode": ["dp2a"], "_multiply": [] if kernel["float32"] else [tensor_cores]}
        assert kernel["instructions"] == expected.get(kernel["name"], [])


def test_operands_on_another_device_are_rejected():
    x, matrix = torch.ones(1, 24), make_random_matrix(8, 24)
    with pytest.raises(ValueError, match="on cpu but another operand is on meta"):
        gpu.linear(x, replace(matrix, scales=matrix.scales.to("meta")), None)
    with pytest.raises(ValueError, match="on cpu but another operand is on meta"):
        gpu.linear(x, matrix, torch.ones(8, device="meta"))


def remove_triton(monkeypatch):
    monkeypatch.delitem(sys.modules, "cosvq_kernels.gpu.launch", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)


def remove_compiler(monkeypatch):
    def fail():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("cosvq_kernels.gpu.launch.launch_empty_kernel", fail)


def simulate_old_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))


def simulate_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")


@pytest.fixture
def supported_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    yield
    gpu._load_kernels.cache_clear()
    gpu._dispatch_cache.kernels.clear()
    gpu._fall_back.cache_clear()


@pytest.mark.parametrize(
    ("set_up", "reason"),
    [
        (remove_triton, "ModuleNotFoundError"),
        pytest.param(remove_compiler, "C compiler", marks=needs_triton),
        (simulate_old_gpu, "capability 8.0"),
        (simulate_rocm, "NVIDIA"),
    ],
)
def test_falls_back_with_one_warning(set_up, reason, supported_gpu, monkeypatch):
    set_up(monkeypatch)
    x, matrix = torch.ones(2, 24), make_random_matrix(8, 24)
    problem = (
        torch.ones(1, 2, 3),
        torch.arange(2048.0)[None],
        torch.ones(2048, 3),
        torch.ones(1, 2, 1),
        2,
        True,
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert torch.equal(gpu.linear(x, matrix, None), reference.linear(x, matrix, None))
        torch.testing.assert_close(gpu.select_rows(torch.tensor(3), matrix), reference.dequantize(matrix)[3])
        cuda_tensor = SimpleNamespace(is_cuda=True, get_device=lambda: -1)
        assert gpu.get_kernel_name(replace(matrix, indices=cuda_tensor)) == "PyTorch"
        assert torch.equal(gpu.shortlist(*problem), reference.shortlist(*problem))
    (message,) = (str(warning.message) for warning in caught if warning.category is RuntimeWarning)
    assert reason in message
    assert "Falling back to the PyTorch reference" in message
