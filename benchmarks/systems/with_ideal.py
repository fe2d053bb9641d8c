"""Not a system but a bound: the time that tasks of known length take if shared out perfectly."""

from __future__ import annotations

from benchmarks import executors
from benchmarks.harness import Suite
from benchmarks.rows import NPES


def makespan(seconds):
    return max(sum(seconds) / NPES, *seconds)


suite = Suite()
for name, durations in executors.DURATIONS.items():
    suite.row(name, executors.UNEVEN_TASKS)(lambda _, n, of=durations: makespan(of(n)))

if __name__ == "__main__":
    suite.run(None)
