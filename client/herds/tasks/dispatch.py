"""Deals jobs out to the PEs as fast as each gets through them.

Every job is a key of its own, in a namespace that is leased from the nodes, so that nothing
outlives a client that dies. Each PE has a window, as a TCP connection does: it grows while
shipments come back quickly, so tiny jobs travel by the thousand. When a shipment is late, all of
it that has not started is recalled and dealt out afresh, so no job waits long behind a slow one.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import threading
from dataclasses import dataclass, field
from queue import Empty
from typing import Any, NamedTuple, Self

import msgspec

from herds.calls import Context
from herds.recipes import Function
from herds.session.calls import Calls
from herds.session.diagnosis import Stall, find_stall
from herds.tasks.jobs import Job, Source
from herds_proto import ops
from herds_proto.errors import Fault, HerdsError, NodeLost
from herds_proto.keys import Address, owner, pack
from herds_proto.ops import Builtin, Options, Transform

_LATE_S = 0.1
_LATE_BESIDE_IDLE_S = 0.008  # While another PE has nothing to do.
_WINDOW_MAX = 4096
_RESERVE_MAX = 6
_RENEWAL_S = 1.0
_SURVEY_S = 0.02
_EVICTION_S = 2.0


class _Shipment(NamedTuple):
    sent_at: float
    weight: int
    finished_before: int


@dataclass(eq=False, slots=True)
class _Lane:
    """What one PE has in hand. All amounts are sums of jobs' weights."""

    pe: int
    window: int = 1
    load: int = 0
    finished: int = 0
    jobs: dict[Address, Job] = field(default_factory=dict)  # By their last address, oldest first.
    siblings: dict[Address, Job] = field(default_factory=dict)  # By their other addresses.
    shipments: dict[int, _Shipment] = field(default_factory=dict)  # By call.
    released: list[Address] = field(default_factory=list)
    recalled_at: float = 0
    window_if_late: int = 0  # Not 0 while a recall is under way.
    has_lease: bool = False
    is_away: bool = False

    @property
    def waiting_since(self) -> float:
        """Since when jobs have been in line behind another; never, if none can be recalled."""
        if len(self.jobs) < 2 or self.window_if_late or not self.shipments:
            return float("inf")
        return max(next(iter(self.shipments.values())).sent_at, self.recalled_at)

    def add(self, job: Job) -> None:
        self.jobs[job.addresses[-1]] = job
        self.load += job.weight
        if job.outputs:
            self.siblings.update(dict.fromkeys(job.addresses[:-1], job))

    def pop(self, address: Address) -> Job | None:
        if job := self.jobs.pop(address, None):
            self.load -= job.weight
            for sibling in job.addresses[:-1] if job.outputs else ():
                del self.siblings[sibling]
        return job


class Dispatcher:
    """For one thread, apart from `wake`. Leaving its block ends its jobs and frees its keys."""

    def __init__(
        self,
        context: Context,
        source: Source,
        name: str,
        *,
        sizes: bool = False,
        options: Options | None = None,
        validate: Function | None = None,
    ) -> None:
        self._context, self._session, self._source = context, context._session, source
        self._sizes, self._options, self._validate = sizes, options, validate
        self._namespace = f"{name}-{secrets.token_hex(6)}"
        self._indices = itertools.count()
        self._calls = Calls(self._session)
        self._lanes = [_Lane(pe) for pe in range(context.npes)]
        self._now = self._session.network.now
        self._renewed_at = self._heard_at = self._now()
        self._stall: Stall | None = None
        self._left = threading.Event()
        self._session.tenants.add(self._evict)

    def __enter__(self) -> Self:
        self._calls.__enter__()
        lost = [pe for pe, line in list(self._session.lines.items()) if line.is_lost]
        for pe in lost if len(lost) < len(self._lanes) else ():
            self._await_return(self._lanes[pe])
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.__exit__()
        for lane in self._lanes:
            if lane.has_lease:
                self._tell(lane, ops.Release(ops.Selection([], [self._namespace])))
        self._session.tenants.discard(self._evict)
        self._left.set()

    def _evict(self, reason: HerdsError) -> None:
        """From another thread, so that no job follows the session's goodbye."""
        self._calls.inbox.replies.put(reason)
        self._left.wait(_EVICTION_S)

    @property
    def jobs(self) -> list[Job]:
        """Those that the PEs have."""
        return [job for lane in self._lanes for job in lane.jobs.values()]

    @property
    def is_idle(self) -> bool:
        return not any(lane.jobs for lane in self._lanes)

    def wake(self) -> None:
        """End the wait in `turn`."""
        self._calls.inbox.replies.put(ops.Answer(-1, 0, 0, []))

    def release(self, address: Address) -> None:
        self._lanes[owner(address)].released.append(address)

    def turn(self, patience: float) -> None:
        """Ship what there is room for, wait for up to `patience` seconds, and take in the news."""
        self._deal()
        for lane in self._lanes:
            self._send_releases(lane)
        any_idle = any(not (lane.jobs or lane.is_away) for lane in self._lanes)
        late_s = _LATE_BESIDE_IDLE_S if any_idle else _LATE_S
        late_at = min(lane.waiting_since for lane in self._lanes) + late_s
        due = min(self._renewed_at + _RENEWAL_S, late_at)
        replies = self._calls.inbox.replies
        try:
            reply = self._session.network.get(replies, max(min(patience, due - self._now()), 0))
        except Empty:
            pass
        else:
            self._handle(reply)
            for _ in range(replies.qsize()):
                self._handle(replies.get())
            if self.is_idle:
                self._calls.show_dropped()
        now = self._now()
        for lane in self._lanes:
            if lane.waiting_since + late_s <= now and replies.empty():
                # While the others have work, it keeps a few to go on with, and fewer each time.
                reserve = min(len(lane.jobs) // 2, self._source.backlog, _RESERVE_MAX)
                self._recall(lane, keep=max(reserve, 1))
        if now >= self._renewed_at + _RENEWAL_S:
            self._renew()

    def recall_all(self) -> None:
        """Have every job that has not started put back."""
        for lane in self._lanes:
            if lane.jobs and lane.shipments:
                self._recall(lane, keep=0)

    # Out

    def _deal(self) -> None:
        source = self._source
        if not source.backlog:
            return
        lanes = sorted((lane for lane in self._lanes if not lane.is_away), key=_load)
        share = -(-(source.backlog + sum(len(lane.jobs) for lane in lanes)) // len(lanes))
        for steal in (False, True):
            for lane in lanes:
                if source.backlog and lane.load <= (0 if steal else lane.window // 2):
                    self._fill(lane, share, steal)

    def _fill(self, lane: _Lane, share: int, steal: bool) -> None:
        take, pe = self._source.take, lane.pe
        jobs: list[Job] = []
        room = lane.window - lane.load
        for _ in range(share - len(lane.jobs)):
            if room <= 0 or (job := take(pe, steal=steal)) is None:
                break
            if job.files and (jobs or lane.jobs) and job.weight > room:
                self._source.put_back([job])
                break
            jobs.append(job)
            room -= job.weight
        if jobs:
            try:
                self._ship(lane, jobs)
            except NodeLost as error:
                self._lose(lane, error)
            except HerdsError as error:
                self._fail([job.addresses[-1] for job in jobs], Fault.of(error))

    def _ship(self, lane: _Lane, jobs: list[Job]) -> None:
        pe, namespace, indices = lane.pe, self._namespace, self._indices
        context, session = self._context, self._session
        load_before = lane.load
        for job in jobs:
            job.pe, job.addresses = pe, [pack((pe, namespace, next(indices), 0))]
            if job.outputs:
                job.addresses += [
                    pack((pe, namespace, next(indices), 0)) for _ in range(job.outputs)
                ]
                job.results = {}
            lane.add(job)
        lane.has_lease = True
        session.emit(pe, ops.Lease(namespace))
        self._send_releases(lane)
        usual = context._completed(self._options, self._validate, pe)
        addresses: list[Address] = []
        for job in jobs:
            function, options, kernel = job.function, usual, job.addresses[0]
            if job.keywords or job.outputs:
                options = msgspec.structs.replace(
                    usual or Options(), keywords=job.keywords, outputs=job.outputs
                )
            if isinstance(function, str):
                recipe = Transform(kernel, function, job.inputs, job.args, (), options)
            else:
                context._send_code(pe, function.code)
                code, captures = function.code.id, function.captures
                recipe = Transform(kernel, code, job.inputs, job.args, captures, options)
            session.emit_heavy(pe, recipe, job.nbytes, job.files)
            for position in range(job.outputs):
                output = job.addresses[1 + position]
                session.emit(pe, Transform(output, Builtin.PICK, (kernel,), (position,)))
            addresses += job.addresses
        call = self._calls.ask(pe, ops.Collect, addresses, self._sizes)
        lane.shipments[call] = _Shipment(self._now(), lane.load - load_before, lane.finished)

    def _recall(self, lane: _Lane, keep: int) -> None:
        jobs = list(lane.jobs.values())[keep:]
        oldest = next(iter(lane.shipments.values()))
        pace = (lane.finished - oldest.finished_before) / max(self._now() - oldest.sent_at, 1e-3)
        lane.window_if_late = min(max(int(pace * _LATE_S / 2), keep, 1), lane.window)
        self._calls.ask(lane.pe, ops.Recall, [address for job in jobs for address in job.addresses])

    def _send_releases(self, lane: _Lane) -> None:
        if lane.released:
            released, lane.released = lane.released, []
            self._tell(lane, ops.Release(ops.Selection(released, [])))

    def _tell(self, lane: _Lane, definition: ops.Definition) -> None:
        with contextlib.suppress(HerdsError):  # If it never arrives, the lease runs out.
            self._session.emit(lane.pe, definition)

    def _renew(self) -> None:
        """Show a restarted node that we are alive, and end the jobs that wait for nothing."""
        self._renewed_at = self._now()
        for lane in self._lanes:
            if lane.has_lease and not lane.is_away:
                self._tell(lane, ops.Lease(self._namespace))
        previous, self._stall = self._stall, None
        if not self.is_idle and self._renewed_at - self._heard_at >= _RENEWAL_S:
            self._stall = stall = find_stall(self._calls, _SURVEY_S)
            if stall and previous and stall.reached == previous.reached:
                self._fail(sorted(stall.roots), Fault.of(stall.error))

    # In

    def _handle(self, reply: object) -> None:
        if isinstance(reply, BaseException):
            raise reply
        call: int = reply.id  # type: ignore[attr-defined]
        if call not in self._calls.open:
            return
        self._heard_at = self._now()
        pe, request = self._calls.open[call]
        lane = self._lanes[pe]
        match reply:
            case ops.Collected():
                self._collected(lane, reply)
            case ops.Unsettled() if reply.fault.kind == "MissingKey":
                self._vanished(lane, reply.addresses)
            case ops.Unsettled():
                self._fail(reply.addresses, reply.fault)
            case ops.Printed():
                self._calls.show(reply.output)
            case ops.Failure() if reply.fault.kind == "NodeLost":
                del self._calls.open[call]
                self._lose(lane, reply.fault.error())
            case ops.Failure():  # The node refuses us. Another try would go the same way.
                del self._calls.open[call]
                self._fail(getattr(request, "addresses", []), reply.fault)
                self._answered(lane, request, [])
            case ops.Answer():
                del self._calls.open[call]
                self._answered(lane, request, reply.items)

    def _collected(self, lane: _Lane, reply: ops.Collected) -> None:
        for address, result in zip(reply.addresses, reply.values, strict=True):
            if (job := lane.jobs.get(address) or lane.siblings.get(address)) is None:
                continue  # A new stream has repeated it.
            results = [result]
            if job.outputs:
                job.results[address] = result
                if len(job.results) < len(job.addresses):
                    continue
                results = [job.results[address] for address in job.addresses]
            lane.pop(job.addresses[-1])
            lane.finished += job.weight
            self._source.done(job, results)

    def _answered(self, lane: _Lane, request: Any, items: list[Address]) -> None:
        if type(request) is ops.Ping:
            lane.is_away = False
        elif type(request) is ops.Recall:
            if self._put_back(lane, items):
                lane.window = max(lane.window_if_late, 1)
                lane.shipments = {call: s._replace(weight=0) for call, s in lane.shipments.items()}
            lane.window_if_late, lane.recalled_at = 0, self._now()
        elif (shipment := lane.shipments.pop(request.id, None)) and (
            2 * shipment.weight >= lane.window  # Else it says nothing of a wider window.
        ):
            quick = self._now() - shipment.sent_at < _LATE_S / 2
            growth = lane.window if quick else lane.window // 4 + 1
            lane.window = min(lane.window + growth, _WINDOW_MAX)

    def _take_back(self, lane: _Lane, addresses: list[Address]) -> list[Job]:
        jobs = list(filter(None, map(lane.pop, addresses)))
        for job in jobs:
            lane.released += job.addresses
        return jobs

    def _put_back(self, lane: _Lane, addresses: list[Address]) -> bool:
        jobs = self._take_back(lane, addresses)
        self._source.put_back(jobs)
        return bool(jobs)

    def _fail(self, addresses: list[Address], fault: Fault) -> None:
        for address in addresses:
            for job in self._take_back(self._lanes[owner(address)], [address]):
                self._source.failed(job, fault.error())

    def _vanished(self, lane: _Lane, addresses: list[Address]) -> None:
        """Keys were refused; or else they were deleted, as when we were away for too long."""
        if ours := [address for address in addresses if address in lane.jobs]:
            try:
                self._session.raise_refusal()
            except HerdsError as refusal:
                self._fail(ours[:1], Fault.of(refusal))  # The others may fare better.
            self._put_back(lane, ours)

    def _lose(self, lane: _Lane, error: HerdsError) -> None:
        self._session.check()
        if not lane.is_away:
            self._source.lost(error)
        self._put_back(lane, list(lane.jobs))
        lane.shipments, lane.window, lane.window_if_late = {}, 1, 0
        if all(other.is_away or other is lane for other in self._lanes):
            raise error
        self._await_return(lane)

    def _await_return(self, lane: _Lane) -> None:
        lane.is_away = True
        if all(pe != lane.pe for pe, _ in self._calls.open.values()):
            self._calls.ask(lane.pe, ops.Ping)


def _load(lane: _Lane) -> int:
    return lane.load
