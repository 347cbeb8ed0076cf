"""Threads, forked processes and read-only installs."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import cosvq_kernels
from checkpoints import TOKENS, compute_logits, save_random_checkpoint
from cosvq_kernels import cpu, dispatch
from matrices import make_random_matrix

TIMEOUT = 60  # seconds, after which a process counts as hung
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX permissions")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoint")
    save_random_checkpoint(
        directory, intermediate_size=2048, num_hidden_layers=1
    )  # large enough to use OpenMP
    return directory


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def read_only_run(checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("read_only")
    install, package = directory / "install", Path(cosvq_kernels.__file__).parent
    shutil.copytree(package, install / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    paths = [install, *install.rglob("*")]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG"))}
    python_path = os.pathsep.join(filter(None, [str(install), os.environ.get("PYTHONPATH")]))
    try:
        for path in paths:
            path.chmod(0o555)
        subprocess.run(
            [
                sys.executable,
                Path(__file__).with_name("read_only_run.py"),
                checkpoint,
                directory / "results.pt",
            ],
            env=inherited | {"HOME": str(install), "PYTHONPATH": python_path, "OMP_NUM_THREADS": "2"},
            cwd=install,
            check=True,
            timeout=10 * TIMEOUT,
        )
    finally:
        for path in paths:
            path.chmod(0o755)
    assert sorted([install, *install.rglob("*")]) == sorted(paths)
    return torch.load(directory / "results.pt")


@needs_posix
def test_a_read_only_install_with_no_home_gives_the_same_logits(checkpoint, read_only_run):
    assert read_only_run["writable"] == []
    last = read_only_run["sequential"][-1]
    expected = AutoModelForCausalLM.from_pretrained(checkpoint)(last["tokens"][:, :4]).logits
    torch.testing.assert_close(last["logits"], expected, atol=1e-3, rtol=0)


@needs_posix
def test_concurrent_first_calls_compile_once_and_match_sequential_calls(read_only_run):
    torch.testing.assert_close(read_only_run["concurrent"], read_only_run["sequential"], atol=1e-3, rtol=0)
    kernels = [name for name in read_only_run["compiled"] if not name.startswith("_")]
    assert len(kernels) == 1


@pytest.mark.parametrize(("model_type", "head_bits"), [("llama", 8), ("gpt2", 4)])
def test_threads_share_a_model_while_the_dispatch_cache_is_cleared(
    model_type, head_bits, tmp_path, monkeypatch
):
    save_random_checkpoint(tmp_path, model_type, head_bits=head_bits, num_hidden_layers=1)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)

    def generate_logits(length):
        output = model.generate(
            TOKENS[:1, :length], max_new_tokens=4, output_logits=True, return_dict_in_generate=True
        )
        return torch.cat(output.logits)

    expected = list(map(generate_logits, range(1, 13)))
    monkeypatch.setattr(dispatch, "_MAX_CACHE_SIZE", 2)
    monkeypatch.setattr(cpu._dispatch_cache, "kernels", {})
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(generate_logits, range(1, 13))), expected, atol=1e-3, rtol=0)


def run_in_forked_workers(function):
    """Return the results of `function` in two forked data loader workers."""
    loader = DataLoader(
        range(2),
        num_workers=2,
        collate_fn=lambda _: function(),
        multiprocessing_context="fork",
        timeout=TIMEOUT,
    )
    return list(loader)


@needs_posix
def test_data_loader_workers_run_a_model_that_the_parent_has_used(checkpoint, two_threads):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    expected = compute_logits(model)
    torch.testing.assert_close(
        run_in_forked_workers(lambda: compute_logits(model)), [expected] * 2, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(compute_logits(model), expected, atol=1e-3, rtol=0)


@needs_posix
def test_multithreaded_forked_child_does_not_deadlock(two_threads):
    matrix, x = make_random_matrix(512, 512), torch.linspace(-1, 1, 512)
    expected = cosvq_kernels.linear(x, matrix)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not torch.equal(cosvq_kernels.linear(x, matrix), expected))
    )
    child.start()
    child.join(TIMEOUT)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


@needs_posix
def test_workers_forked_while_a_thread_compiles_can_compile():
    matrix, x = make_random_matrix(40, 64), torch.linspace(-1, 1, 64)
    expected, compiling = cosvq_kernels.linear(x, matrix), threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            compiling.set()
            time.sleep(0.5)

    def compile_and_multiply():
        cpu._workers.clear()
        cpu._dispatch_cache.kernels.clear()
        return cosvq_kernels.linear(x, matrix)

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    compiling.wait()
    torch.testing.assert_close(run_in_forked_workers(compile_and_multiply), [expected] * 2, atol=0, rtol=0)
    thread.join()
