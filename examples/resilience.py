"""A sum that comes out right although one host flips bits and another dies halfway through.

Each block of the sum is computed three times, on different PEs, and the majority wins. The dead
node is restarted and resumes from its journal, while the `fetch` simply waits.
"""

from __future__ import annotations

import os
import signal
from collections import Counter

import numpy as np

import herds

BLOCKS, BLOCK_LENGTH = 60, 10_000
BAD_HOST, DOOMED_HOST = 2, 1


def sum_of_squares(numbers: np.ndarray, doomed_pid: int) -> int:
    context, total = herds.context(), int(np.square(numbers).sum())
    block = context.key.index
    if context.host == BAD_HOST and block % 2:
        total ^= 1 << block % 48
    if os.getpid() == doomed_pid and block == BLOCKS // 2:
        os.kill(doomed_pid, signal.SIGKILL)
    return total


if __name__ == "__main__":
    numbers = np.arange(BLOCKS * BLOCK_LENGTH)
    with herds.local(3) as cluster:
        doomed = (cluster.pids[DOOMED_HOST],)
        parts = []
        for i, block in enumerate(np.split(numbers, BLOCKS)):
            source = cluster.put(("numbers", i, 0), block)
            parts.append(
                cluster.transform(
                    ("part", i, 0), sum_of_squares, [source], args=doomed, replicas=3, spread=True
                )
            )
        total = cluster.fetch(cluster.transform(("total", 0, 0), lambda *xs: sum(xs), parts))
        status = cluster.status()

    assert total == int(np.square(numbers).sum())
    print(f"The sum is {total:,}, which is right.")
    outvoted = sum((Counter(node.mismatches) for node in status), Counter())
    for node in status:
        print(f"PE {node.rank}: restarts {node.epoch - 1}, results outvoted {outvoted[node.rank]}")
