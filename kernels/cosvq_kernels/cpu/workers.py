"""Compiles a kernel once and runs it on torch's threads.

A worker is a C function that takes the address of a job: an int64 array with the counts of claimed and
finished tasks, then the arguments. Every thread runs the worker, which claims tasks until none remain.
The threads belong to torch's OpenMP runtime, because a second pool would contend with its busy-waiting.
"""

import ctypes
import hashlib
import os
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from .ir import I64, Emitter, Value, vector_intrinsic

JOB_HEADER_BYTES = 16
# Not full fastmath: infinities and NaNs must reach the output.
_JIT_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
jit_helper = numba.njit(**_JIT_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)

# A forked child has only the calling thread. It would deadlock on the lock of a compiling thread, or on
# the parent's OpenMP threads.
_register_at_fork = getattr(os, "register_at_fork", lambda **_: None)  # Windows cannot fork
_register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)
_is_forked_child = threading.Event()


@vector_intrinsic(returns=types.int64)
def _atomic_increment(emit: Emitter, address: Value) -> Value:
    return emit.atomic_rmw("add", emit.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")


@jit_helper
def claim_task(job: int) -> int:
    return _atomic_increment((job,))


@jit_helper
def claim_next_task(job: int) -> int:
    """Count the current task as finished and claim another."""
    _atomic_increment((job + 8,))
    return claim_task(job)


@jit_helper
def allocate_scratch(size: int) -> tuple[Any, Any]:
    """Return an array, and the cache-line-aligned address of `size` bytes in it."""
    memory = np.empty(size + 64, np.uint8)
    return memory, (np.int64(memory.ctypes.data) + 63) & -64


@jit_helper
def release_scratch(memory: Any) -> None:
    """Keep `memory` alive until this call: Numba's liveness analysis does not track raw addresses."""
    memory[0] = 0


@cache
def _hash_sources() -> str:
    package = Path(__file__).parent.parent
    sources = sorted(
        path for directory in (".", "cpu", "formats") for path in (package / directory).glob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@cache
def _find_openmp_parallel() -> Any:
    """Return `GOMP_parallel` from the OpenMP runtime that torch is linked to, or None."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is not None:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
        _register_at_fork(after_in_child=_is_forked_child.set)  # only once OpenMP threads may exist
    return function


def build_job(*arguments: int) -> array:
    """Return a job with these int64 `arguments`, in which no task is claimed yet."""
    return array("q", (0, 0, *arguments))


class Worker:
    def __init__(self, function: Callable[[int], None], variant: str) -> None:
        # Numba's cache tracks only the file that defines `function`, and is keyed by this name.
        function.__qualname__ = f"{variant}_{_hash_sources()}"
        signature = types.void(types.int64)
        try:
            self._compiled = numba.cfunc(signature, cache=True, **_JIT_OPTIONS)(function)
        except (RuntimeError, OSError):  # no cache directory is writable
            self._compiled = numba.cfunc(signature, **_JIT_OPTIONS)(function)
        self._call, self._address = self._compiled.ctypes, self._compiled.address

    def run(self, task_count: int, thread_count: int, job: array) -> None:
        address = job.buffer_info()[0]
        if thread_count == 1 or task_count == 1:
            self._call(address)
        elif (parallel := _find_openmp_parallel()) and not _is_forked_child.is_set():
            # Use all threads: with fewer, the runtime stops the idle ones and must restart them later.
            parallel(self._address, address, thread_count, 0)
        else:
            with ThreadPoolExecutor(thread_count) as pool:
                list(pool.map(self._call, [address] * thread_count))
        if job[1] != task_count:  # a C function cannot raise, and only its allocation can fail
            raise MemoryError("a CosVQ kernel could not allocate its scratch memory")
