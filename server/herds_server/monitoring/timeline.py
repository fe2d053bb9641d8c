"""Records when each kernel ran and each value moved, up to a limit."""

from __future__ import annotations

import time
from collections.abc import Mapping

from herds_proto.keys import Address
from herds_proto.monitoring import EVENTS_MAX, Event, Recording, Transfer
from herds_proto.values import Stored
from herds_server.core.inspection import nbytes
from herds_server.core.plan import Bounce, Outcome
from herds_server.monitoring.jobs import KernelJob, ProgramJob


class _TimedOutcomes(list[Outcome]):
    """Takes the place of a plan's outcomes, so that the evaluator needs no clock of its own."""

    def __init__(self) -> None:
        self.times_ns: list[int] = []

    def append(self, outcome: Outcome) -> None:
        self.times_ns.append(time.time_ns())
        super().append(outcome)


class Timeline:
    def __init__(self, limit: int, values: Mapping[Address, Stored], job: KernelJob | None) -> None:
        """`job` is under way, so of its kernels only the one in hand can be told."""
        self._limit, self._values = min(limit, EVENTS_MAX), values
        self._began_ns = time.time_ns()
        self._events: list[Event] = []
        self._dropped = 0
        self._already_done = len(job.plan.outcomes) if job else 0

    def time(self, job: KernelJob) -> None:
        """Call before the evaluator gets the plan."""
        job.plan.outcomes = _TimedOutcomes()

    def add_kernels(self, job: KernelJob) -> None:
        recipes, outcomes = job.plan.recipes, job.plan.outcomes
        if not isinstance(outcomes, _TimedOutcomes) or job.began_ns < self._began_ns:
            self._add_untimed(job)
            return
        done, start = len(outcomes), job.began_ns
        timed = list(zip(recipes, outcomes[:done], outcomes.times_ns, strict=False))
        for recipe, outcome, end in timed[: self._room(done)]:
            if not isinstance(outcome, Bounce):
                name = job.name_of(recipe)
                self._events.append(Event("kernel", start, end - start, name, recipe.out))
            start = end
        # It is still running, or was interrupted.
        if done < len(recipes) and (job.plan.cancelled or not job.plan.finished) and self._room(1):
            recipe, duration = recipes[done], time.time_ns() - start
            event = Event("kernel", start, duration, job.name_of(recipe), recipe.out, partial=True)
            self._events.append(event)

    def add_program(self, job: ProgramJob, *, ended: bool) -> None:
        if self._room(1):
            start = max(job.began_ns, self._began_ns)
            partial = not ended or start > job.began_ns
            event = Event("program", start, time.time_ns() - start, job.name, partial=partial)
            self._events.append(event)

    def add_transfers(self, kind: Transfer, addresses: list[Address]) -> None:
        now = time.time_ns()
        for address in addresses[: self._room(len(addresses))]:
            size = nbytes(self._values.get(address, b""))
            self._events.append(Event(kind, now, address=address, nbytes=size))

    def recording(self) -> Recording:
        return Recording(self._events, self._dropped)

    def _add_untimed(self, job: KernelJob) -> None:
        recipes = job.plan.recipes[self._already_done : len(job.plan.outcomes) + 1]
        if recipes and self._room(1):
            more = f" and {len(recipes) - 1:,} more" if len(recipes) > 1 else ""
            name, duration = job.name_of(recipes[0]) + more, time.time_ns() - self._began_ns
            event = Event("kernel", self._began_ns, duration, name, recipes[0].out, partial=True)
            self._events.append(event)

    def _room(self, wanted: int) -> int:
        """How many of these events fit. The others are counted."""
        fitting = max(min(wanted, self._limit - len(self._events)), 0)
        self._dropped += wanted - fitting
        return fitting
