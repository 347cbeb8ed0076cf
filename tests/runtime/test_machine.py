import platform

import psutil
import pytest

from transformers_cosvq.runtime import machine


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has malloc_trim")
def test_trim_heap_releases_the_gaps_between_live_allocations():
    buffers = [bytearray(b"x") * 60_000 for _ in range(2000)]  # below the mmap threshold
    live_buffers = buffers[::20]
    del buffers
    rss_before = psutil.Process().memory_info().rss
    machine.trim_heap()
    assert rss_before - psutil.Process().memory_info().rss > 10 * sum(map(len, live_buffers))
