"""Inside one system's process: run its workloads, and hand their samples to the parent."""

from __future__ import annotations

import json
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# Takes the system's handle and a size; does the work once, checks it, and returns one sample.
Workload = Callable[[Any, int], float]

# An object store is several times slower until it has touched the pages that it goes on to reuse.
_WARM_UPS = {"large-in": 10, "large-out": 10}


class WrongResult(Exception):
    pass


def check(right: object) -> None:
    if not right:
        raise WrongResult("the workload gave a wrong result")


class Stopwatch:
    def __enter__(self) -> Stopwatch:
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start


@dataclass
class Job:
    """What the parent asks of a child process."""

    rows: list[str]
    repeats: int
    scale: float
    output: str
    durable: bool

    @classmethod
    def from_command_line(cls) -> Job:
        return cls(**json.loads(sys.argv[1]))

    def record(self, row: str, sample: float | None) -> None:
        with open(self.output, "a") as file:
            print(json.dumps([row, sample]), file=file)


@dataclass
class Suite:
    """One system's workloads. A slow system gets smaller sizes where rows compare rates."""

    _workloads: dict[str, tuple[Workload, int]] = field(default_factory=dict)

    def row(self, name: str, size: int) -> Callable[[Workload], Workload]:
        def register(workload: Workload) -> Workload:
            self._workloads[name] = workload, size
            return workload

        return register

    def run(
        self, handle: object, *, records: bool = True, on_failure: Callable[[], None] = lambda: None
    ) -> None:
        """Run the parent's job. A row that fails gets the one sample None."""
        job = Job.from_command_line()
        for name, (workload, full_size) in self._workloads.items():
            if name not in job.rows:
                continue
            size = max(2, round(full_size * job.scale))
            try:
                warm_ups = _WARM_UPS.get(name, 1)
                samples = [workload(handle, size) for _ in range(warm_ups + job.repeats)][warm_ups:]
            except Exception:
                traceback.print_exc()
                on_failure()
                samples = [None]
            for sample in samples if records else ():
                job.record(name, sample)
