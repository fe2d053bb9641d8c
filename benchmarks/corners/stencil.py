"""A 1-D stencil: each task reads its own column and both neighbours, one step earlier.

Task Bench (Slaughter et al., SC20) runs it with one column for each core. Its METG(50%) is the
smallest time per task, overhead included, at which half of the cores' time is useful work.
"""

from __future__ import annotations

import time

import numpy as np

from benchmarks.harness import Stopwatch, check
from benchmarks.rows import NPES

_WIDE = 16  # Columns for each PE.
_DOUBLINGS_MAX = 7
_MODULUS = 1_000_003


def point(*inputs):
    """The last input is the seconds of work: of CPU time, so that a wait for a core is not work."""
    *neighbours, seconds = inputs
    if seconds:
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass
    return (sum(neighbours) + 1) % _MODULUS


def _around(row, column):
    return row[max(column - 1, 0) : column + 2]


def seconds_per_step(tasks, width, steps, work_seconds):
    refs = expected = []
    with Stopwatch() as clock:
        for _ in range(steps):
            refs = [
                tasks.submit(point, _around(refs, at), (work_seconds,), near=at * NPES // width)
                for at in range(width)
            ]
        values = tasks.get(refs)
    for _ in range(steps):
        expected = [point(*_around(expected, at), 0) for at in range(width)]
    check(values == expected)
    return clock.seconds / steps


def tasks_per_second(tasks, n):
    width = _WIDE * NPES
    return width / seconds_per_step(tasks, width, max(n // width, 2), 0.0)


def metg(tasks, steps):
    """Doubles the work until it is half of the time, and interpolates."""
    periods, efficiencies = [seconds_per_step(tasks, NPES, steps, 0.0)], [0.0]
    work_seconds = periods[0] * 0.6
    while efficiencies[-1] < 0.5:
        if len(periods) > _DOUBLINGS_MAX:
            raise RuntimeError(f"{NPES} workers never reach 50%: METG needs a free core for each")
        periods.append(seconds_per_step(tasks, NPES, steps, work_seconds))
        efficiencies.append(work_seconds / periods[-1])
        work_seconds *= 2
    return float(np.interp(0.5, efficiencies[-2:], periods[-2:]))
