"""Settings for a process that holds millions of small objects and passes many big buffers."""

from __future__ import annotations

import ctypes
import gc
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def tune_process() -> None:
    # A busy kernel would hold the network thread up for 5 ms at each of its steps.
    sys.setswitchinterval(0.0005)
    # The shard's entries hold no cycles, yet by default each 700 of them start a collection.
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)
    # By default each batch's buffer is mapped afresh, and faults in page by page.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
