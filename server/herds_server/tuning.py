"""Settings for a process that holds millions of small objects and passes many big buffers."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
import time
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_KEPT_BYTES_MAX = 1 << 30
_GROWTH_BYTES_MIN = 32 << 20
_IDLE_CPU_S = 0.02  # Between two ticks.
_IDLE_TICKS = 4


def tune_interpreter() -> None:
    # A busy kernel would hold the network thread up for 5 ms at each of its steps.
    sys.setswitchinterval(0.0005)
    # The shard's entries hold no cycles, yet by default each 700 of them start a collection.
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


class Heap:
    """Keeps freed memory for the next big array, and gives it back when idle or short of it.

    By default each big buffer is mapped afresh, and faulting it in takes longer than most of what
    is then done with it. Make this before any thread starts. It needs glibc, or does nothing.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._libc = ctypes.CDLL(None)
        self._cpu_s = 0.0
        self._idle_ticks = 0
        self._collected_at_bytes = private_bytes()
        if hasattr(self._libc, "malloc_trim"):
            self._libc.mallopt(_M_ARENA_MAX, 1)  # Only the first arena can hold over 64 MiB.
            self._libc.mallopt(_M_MMAP_MAX, 0)
            self._libc.mallopt(_M_TRIM_THRESHOLD, min(limit_bytes // 16, _KEPT_BYTES_MAX))

    def tick(self) -> None:
        previous, self._cpu_s = self._cpu_s, time.process_time()
        self._idle_ticks = self._idle_ticks + 1 if self._cpu_s - previous < _IDLE_CPU_S else 0
        used_bytes = private_bytes()
        # Python counts objects, not bytes, and a few dead cycles can hold large arrays.
        if used_bytes > self._collected_at_bytes * 5 // 4 + _GROWTH_BYTES_MIN:
            gc.collect()
            self._collected_at_bytes = used_bytes
        self._collected_at_bytes = min(self._collected_at_bytes, used_bytes)
        due = self._idle_ticks == _IDLE_TICKS or used_bytes > self._limit_bytes // 2
        if due and hasattr(self._libc, "malloc_trim"):
            self._libc.malloc_trim(0)


def private_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
