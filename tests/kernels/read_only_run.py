"""A program whose first use of a checkpoint comes from several threads, and which can write no cache.

Arguments: the checkpoint, and a file for the results.
"""

import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if sys.platform == "linux":
    # Root ignores permissions until it drops its capabilities. Another user may lack access to this Python.
    version_3 = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert ctypes.CDLL(None).capset(version_3, (ctypes.c_uint32 * 6)()) == 0

import torch
from numba.core import event
from transformers import AutoModelForCausalLM

import cosvq_kernels

THREAD_COUNT = 4


def run_model(model, thread_index):
    """Half of the threads start with `generate`. Every prompt has a different length."""
    prompt = torch.arange(thread_index + 1)[None] * 7

    def generate():
        return model.generate(prompt, min_new_tokens=6, max_new_tokens=6, do_sample=False)

    with torch.no_grad():
        if thread_index % 2:
            return {"tokens": generate(), "logits": model(prompt).logits}
        return {"logits": model(prompt).logits, "tokens": generate()}


def main(checkpoint, output_path):
    directories = [Path(cosvq_kernels.__file__).parent / "cpu", Path.home(), Path.cwd()]
    writable = [str(directory) for directory in directories if os.access(directory, os.W_OK)]
    model, barrier = AutoModelForCausalLM.from_pretrained(checkpoint), threading.Barrier(THREAD_COUNT)

    def run_after_barrier(thread_index):
        barrier.wait()
        return run_model(model, thread_index)

    with event.install_recorder("numba:run_pass") as passes, ThreadPoolExecutor(THREAD_COUNT) as pool:
        concurrent_results = list(pool.map(run_after_barrier, range(THREAD_COUNT)))
    lowered = [
        entry.data for _, entry in passes.buffer if entry.is_end and "native_lowering" in entry.data["name"]
    ]
    results = {
        "writable": writable,
        "compiled": [data["qualname"] for data in lowered if data["module"].endswith(("shuffle", "lookup"))],
        "concurrent": concurrent_results,
        "sequential": [run_model(model, thread_index) for thread_index in range(THREAD_COUNT)],
    }
    torch.save(results, output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
