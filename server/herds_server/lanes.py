"""Runs the core's plans on threads, and brings their outcomes back to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from herds_server.core.plan import Plan
from herds_server.evaluation.evaluator import Evaluator
from herds_server.monitoring.monitor import Monitor
from herds_server.worker import Worker

_POLL_S_MIN, _POLL_S_MAX = 0.001, 0.016
_QUICK_S = 0.0002
_QUICK_RECIPES_MAX = 16


class Lanes:
    """One lane for kernels and one for errands. Its public methods run on the event loop."""

    def __init__(
        self,
        new_evaluator: Callable[[bool], Evaluator],
        monitor: Monitor,
        collect: Callable[[Plan], None],
        turn: Callable[[], None],
    ) -> None:
        self._new_evaluator, self._monitor = new_evaluator, monitor
        self._collect, self._turn = collect, turn
        self._loop = asyncio.get_running_loop()
        self._lanes: dict[bool, tuple[Worker, Evaluator]] = {}
        self._polls: dict[Plan, asyncio.TimerHandle] = {}
        self._finished: SimpleQueue[Plan] = SimpleQueue()
        self._was_quick = False  # Of the last plan.
        self._expects_quick = self._is_awaited = False

    def execute(self, plan: Plan) -> None:
        if plan.errand not in self._lanes:
            name = "herds-errands" if plan.errand else "herds-kernels"
            self._lanes[plan.errand] = Worker(name), self._new_evaluator(plan.errand)
        worker, evaluator = self._lanes[plan.errand]
        self._monitor.begin_plan(plan, worker, evaluator.context)
        if len(plan.recipes) > 1:
            self._polls[plan] = self._loop.call_later(_POLL_S_MIN, self._poll, plan, _POLL_S_MIN)
        self._expects_quick = self._was_quick and len(plan.recipes) <= _QUICK_RECIPES_MAX
        worker.submit(plan, partial(self._run, evaluator, plan), partial(self._hand_back, plan))

    def interrupt(self, plan: Plan) -> None:
        worker, _ = self._lanes[plan.errand]
        if worker.interrupt(plan):  # The abandoned thread keeps its evaluator.
            self._lanes[plan.errand] = worker, self._new_evaluator(plan.errand)

    def await_quick_plan(self) -> bool:
        """Wait a moment for a plan that should be over by then. True if one was collected.

        The evaluator then has the GIL at once, and its answer spares the loop a round.
        """
        if not self._expects_quick:
            return False
        self._expects_quick, self._is_awaited = False, True
        with contextlib.suppress(Empty):
            self._finished.put(self._finished.get(timeout=_QUICK_S))
        self._is_awaited = False  # First, so that a plan that ends later calls the loop.
        return self._collect_finished()

    def _poll(self, plan: Plan, delay: float) -> None:
        """Pick up early outcomes, which would otherwise wait for a slow kernel after them."""
        fresh = len(plan.outcomes) - plan.collected
        # Look soon again if kernels take about that long, and seldom if much less or much more.
        delay = _POLL_S_MIN if 0 < fresh < 64 else min(2 * delay, _POLL_S_MAX)
        self._polls[plan] = self._loop.call_later(delay, self._poll, plan, delay)
        if fresh:
            self._collect(plan)
            self._turn()

    def _on_finished(self) -> None:
        if self._collect_finished():
            self._turn()

    def _collect_finished(self) -> bool:
        any_finished = not self._finished.empty()
        while not self._finished.empty():
            plan = self._finished.get()
            if poll := self._polls.pop(plan, None):
                poll.cancel()
            plan.finished, self._expects_quick = True, False
            self._monitor.end_plan(plan)
            self._collect(plan)
        return any_finished

    # A lane's thread

    def _run(self, evaluator: Evaluator, plan: Plan) -> None:
        self._was_quick, began = False, time.monotonic()
        evaluator.run(plan)
        self._was_quick = time.monotonic() - began < _QUICK_S / 2

    def _hand_back(self, plan: Plan) -> None:
        self._finished.put(plan)
        if not self._is_awaited:
            self._loop.call_soon_threadsafe(self._on_finished)
