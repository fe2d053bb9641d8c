"""Runs a graph's groups: each near its inputs, in Dask's order, freeing values as it goes."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dask._task_spec import convert_legacy_graph
from dask.core import flatten
from dask.local import nested_get
from dask.utils import ensure_dict

from herds.calls import Context
from herds.dask_graphs.groups import Graph, Key, groups_of
from herds.dask_graphs.lowering import lower
from herds.dask_graphs.shuffles import pass_by_value
from herds.dask_graphs.steps import run_steps
from herds.tasks.dispatch import Dispatcher
from herds.tasks.jobs import Job, as_raised
from herds_proto.errors import HerdsError, Timeout
from herds_proto.keys import Address, ref_to

_AHEAD_BYTES_PER_PE = 64 << 20
_AHEAD_GROUPS_PER_PE = 2


def get(context: Context, graph: Any, keys: Any, timeout: float | None) -> Any:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout}")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    if not isinstance(graph, Mapping):
        graph = graph.__dask_graph__()
    graph = convert_legacy_graph(ensure_dict(graph))
    pass_by_value(graph)
    wanted = list(dict.fromkeys(flatten([keys])))  # type: ignore[no-untyped-call]
    run = _Run(context, graph, wanted)
    with run.dispatcher:
        while run.unfinished:
            if (seconds_left := deadline - time.monotonic()) <= 0:
                raise Timeout(
                    f"gave up on a Dask graph after {timeout:g} s. Its work is withdrawn, and its "
                    "values are freed."
                )
            run.dispatcher.turn(seconds_left)
        refs = [ref_to(run.values[key].address) for key in wanted]
        values = context.fetch(refs, timeout=max(deadline - time.monotonic(), 0))
    results = dict(zip(wanted, values, strict=True))
    return nested_get(keys, results)  # type: ignore[no-untyped-call]


@dataclass(slots=True)
class _Value:
    maker: int  # Groups go by their place in the order.
    readers: list[int] = field(default_factory=list)
    uses_left: int = 0
    address: Address = b""
    nbytes: int = 0
    holders: set[int] = field(default_factory=set)  # Its PE, and those that have pulled it.


class _Run:
    """A dispatcher's source. An error in any group ends it."""

    def __init__(self, context: Context, graph: Graph, wanted: list[Key]) -> None:
        self._context, self._graph = context, graph
        self._kernel = context.register(run_steps)
        self._groups = groups = groups_of(graph, wanted, context.npes)
        self.values = {key: _Value(at) for at, group in enumerate(groups) for key in group.outputs}
        self._inputs = [[self.values[key] for key in set(group.reads)] for group in groups]
        for at, inputs in enumerate(self._inputs):
            for value in inputs:
                value.readers.append(at)
                value.uses_left += 1
        for key in wanted:
            self.values[key].uses_left += 1
        self._absent = list(map(len, self._inputs))
        self._recalled: dict[int, Job] = {}
        # Heaps of the groups that can start: by the PE that has most of their input, and the rest.
        self._near: list[list[int]] = [[] for _ in range(context.npes)]
        self._anywhere = [at for at, absent in enumerate(self._absent) if not absent]
        self.backlog = len(self._anywhere)
        self.unfinished = len(groups)
        self._first_unfinished = 0
        self._ahead: dict[int, int] = {}  # The live bytes of each finished group after that one.
        self._ahead_bytes = 0
        self.dispatcher = Dispatcher(context, self, "dask", sizes=True)

    def take(self, pe: int, *, steal: bool) -> Job | None:
        heaps = [heap for heap in (self._near if steal else [self._near[pe]]) if heap]
        if self._anywhere and not self._is_too_far_ahead(self._anywhere[0]):
            heaps.append(self._anywhere)
        if not heaps:
            return None
        at = heapq.heappop(min(heaps, key=lambda heap: heap[0]))
        self.backlog -= 1
        return self._recalled.pop(at, None) or self._job(at, pe)

    def put_back(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._recalled[job.owner] = job
            self._offer(job.owner)

    def done(self, job: Job, results: list[Any]) -> None:
        at: int = job.owner
        outputs = self._groups[at].outputs
        if job.outputs:
            self.dispatcher.release(job.addresses[0])
        for value in self._inputs[at]:
            value.holders.add(job.pe)
            value.uses_left -= 1
            if not value.uses_left:
                self._free(value)
        addresses, sizes = job.addresses[-len(outputs) :], results[-len(outputs) :]
        for key, address, nbytes in zip(outputs, addresses, sizes, strict=True):
            value = self.values[key]
            value.address, value.nbytes, value.holders = address, nbytes, {job.pe}
            for reader in value.readers:
                self._absent[reader] -= 1
                if not self._absent[reader]:
                    self._offer(reader)
        self.unfinished -= 1
        self._ahead[at] = sum(sizes)
        self._ahead_bytes += self._ahead[at]
        while self._first_unfinished in self._ahead:
            self._ahead_bytes -= self._ahead.pop(self._first_unfinished)
            self._first_unfinished += 1

    def failed(self, job: Job, error: HerdsError) -> None:
        error.add_note(f"This was on the way to Dask's {self._groups[job.owner].members[-1]!r}.")
        raise as_raised(error)

    def lost(self, error: HerdsError) -> None:
        raise error

    def _is_too_far_ahead(self, at: int) -> bool:
        """Quick producers must not fill the nodes while their consumers wait for a slow task."""
        npes = len(self._near)
        return (
            self._ahead_bytes > _AHEAD_BYTES_PER_PE * npes
            and at > self._first_unfinished + _AHEAD_GROUPS_PER_PE * npes
        )

    def _offer(self, at: int) -> None:
        held: dict[int, int] = {}
        for value in self._inputs[at]:
            for pe in value.holders:
                held[pe] = held.get(pe, 0) + value.nbytes
        most = max(held.values(), default=0)
        best = [pe for pe, nbytes in held.items() if nbytes == most]
        heapq.heappush(self._near[best[0]] if len(best) == 1 else self._anywhere, at)
        self.backlog += 1

    def _free(self, value: _Value) -> None:
        self.dispatcher.release(value.address)
        if value.maker in self._ahead:
            self._ahead[value.maker] -= value.nbytes
            self._ahead_bytes -= value.nbytes

    def _job(self, at: int, pe: int) -> Job:
        group, context = self._groups[at], self._context
        try:
            args = context._freeze_all((lower(self._graph, group),), pe)
        except TypeError as error:
            error.add_note(f"This was on the way to Dask's {group.members[-1]!r}.")
            raise
        inputs = tuple([self.values[key].address for key in group.reads])
        outputs = len(group.outputs) if len(group.outputs) > 1 else 0
        baggage = context._weigh(args, sum(map(len, inputs)))
        return Job(at, self._kernel, args, baggage, inputs=inputs, outputs=outputs)
