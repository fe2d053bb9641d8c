"""Hands the graph's queue to the evaluator, a plan at a time, and takes in the outcomes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice, repeat
from typing import Any

from herds_proto.errors import Fault
from herds_proto.keys import Address
from herds_proto.ops import Builtin, Transform
from herds_proto.values import Stored
from herds_server.core.graph import Graph
from herds_server.core.plan import Bounce, Failure, Irregular, Plan, Retry, Spawn
from herds_server.core.shard import Shard
from herds_server.core.trials import Trials

_IRREGULAR = frozenset(Irregular.__subclasses__())
_PLAN_RECIPES_MAX = 4096
_TRANSIENT_SLACK = 64


class Scheduler:
    def __init__(
        self, shard: Shard, graph: Graph, trials: Trials, spawn: Callable[[Spawn], None]
    ) -> None:
        self.kernels_run = 0
        self._shard, self._graph, self._trials, self._spawn = shard, graph, trials, spawn
        self._kernel_plan: Plan | None = None
        self._errand_plan: Plan | None = None
        # Bounced keys that follow from a failure, so that a long chain fails in linear time.
        self._doomed: dict[Address, Fault] = {}
        self._transient_max = _TRANSIENT_SLACK

    def plans(self) -> list[Plan]:
        """What the evaluator should start on now."""
        graph, plans = self._graph, []
        if graph.abandoned:
            self._prune()
        if graph.queue and self._kernel_plan is None:
            self._kernel_plan = Plan(self._take(graph.queue), errand=False)
            plans.append(self._kernel_plan)
        while graph.errands and self._errand_plan is None:
            if errands := self._live(self._take(graph.errands)):
                self._errand_plan = Plan(errands, errand=True)
                plans.append(self._errand_plan)
        if not graph.queued or len(self._shard.transient) > self._transient_max:
            self._tidy()
        return plans

    def _take(self, queue: deque[Transform]) -> list[Transform]:
        """A plan ends with a lost value, so that nothing reads it before it has been compared."""
        length = min(len(queue), _PLAN_RECIPES_MAX)
        if lost := self._shard.lost:
            ends = (n for n, recipe in enumerate(islice(queue, length), 1) if recipe.out in lost)
            length = next(ends, length)
        return list(map(deque.popleft, repeat(queue, length)))

    def _live(self, recipes: Iterable[Transform]) -> list[Transform]:
        """Without those that were deleted while they were queued."""
        queued = self._graph.queued
        return [recipe for recipe in recipes if queued.get(recipe.out) is recipe]

    def collect(self, plan: Plan) -> None:
        """Take in the outcomes that a plan has gained since the last call."""
        finished = plan.finished  # Read first: no outcome comes after it.
        first = plan.collected
        outcomes: list[Any] = plan.outcomes[first:]
        plan.collected += len(outcomes)
        if plan.flush_output:  # Only now is all that these kernels printed sure to be there.
            plan.flush_output()
        self.kernels_run += len(outcomes)
        queued = self._graph.queued
        results: dict[Address, Stored] = {}
        irregular: list[tuple[Transform, Irregular]] = []
        for recipe, outcome in zip(plan.recipes[first : plan.collected], outcomes, strict=True):
            address = recipe.out
            if queued.get(address) is not recipe:  # It was deleted meanwhile.
                continue
            if type(outcome) in _IRREGULAR:
                irregular.append((recipe, outcome))
            else:
                del queued[address]
                results[address] = outcome
        if finished and plan is self._kernel_plan:
            self._kernel_plan = None
            self._graph.queue.extendleft(reversed(plan.recipes[plan.collected :]))
        elif finished and plan is self._errand_plan:
            self._errand_plan = None
            self._graph.errands.extendleft(reversed(plan.recipes[plan.collected :]))
        self.publish(results)
        for recipe, surprise in irregular:
            if queued.pop(recipe.out, None):
                self._handle(recipe, surprise)

    def publish(self, results: dict[Address, Stored]) -> None:
        if results:
            diverged = self._shard.accept(results)
            self._trials.finish(results)
            self._graph.arrived(list(results))
            for address, fault in diverged.items():
                self._graph.fail([address], fault)

    def definitions_changed(self) -> None:
        self._doomed.clear()

    def refuse_queue(self, fault: Fault) -> None:
        """Fail all that is waiting to run."""
        queue, self._graph.queue = self._graph.queue, deque()
        addresses = [recipe.out for recipe in self._live(queue)]
        for address in addresses:
            del self._graph.queued[address]
        self._graph.fail(addresses, fault)

    def running(self) -> Address | None:
        """The key whose kernel the evaluator has in hand."""
        plan = self._kernel_plan
        if plan is None or (done := len(plan.outcomes)) == len(plan.recipes):
            return None
        recipe = plan.recipes[done]
        return recipe.out if self._graph.queued.get(recipe.out) is recipe else None

    def cancel(self, addresses: list[Address], fault: Fault) -> Plan | None:
        """Fail all that waits for these unfinished keys. Returns a plan that now runs in vain."""
        graph, doomed = self._graph, dict.fromkeys(addresses)
        for recipe in graph.queued.values():  # A queued key has no edges, and follows its inputs.
            if not doomed.keys().isdisjoint(recipe.inputs):
                doomed[recipe.out] = None
        if plan := self._kernel_plan:
            plan.cancelled = True  # First, so that an interrupt cannot hit the next kernel.
        running = self.running()
        was_needed = running in graph.needed([*graph.queued.values()])
        graph.fail(list(doomed), fault)
        graph.forget(list(doomed))
        for address in doomed:
            graph.undefined.pop(address, None)
        is_needed = running in graph.needed([*graph.queued.values()])
        return plan if running in doomed or (was_needed and not is_needed) else None

    def hold_back(self, addresses: list[Address]) -> list[Address]:
        """Pause after the kernel in hand, and name the keys that are still waiting for a turn."""
        queued, recipes = self._graph.queued, self._shard.recipes
        started: set[Address] = set()
        if plan := self._kernel_plan:
            plan.cancelled = True  # First, so that no later kernel starts.
            started = {r.out for r in plan.recipes[plan.collected : len(plan.outcomes) + 1]}
        waiting: dict[Address, None] = {}
        for address in addresses:
            recipe = queued.get(address)
            if recipe is None or recipe is not recipes.get(address) or address in started:
                continue
            if recipe.code != Builtin.PICK or recipe.inputs[0] in waiting:
                waiting[address] = None
        return list(waiting)

    def obstacle(self) -> Plan | None:
        """The running plan, if nobody needs the kernel in hand while others wait for it to end."""
        plan = self._kernel_plan
        if plan is None or not plan.cancelled or plan.collected == len(plan.recipes):
            return None
        current, *rest = queue = [*plan.recipes[plan.collected :], *self._graph.queue]
        live = self._live(queue)
        needed = self._graph.needed(live)
        if live and live[0] is current and current.out in needed:
            return None
        return plan if any(recipe.out in needed for recipe in rest) else None

    def _handle(self, recipe: Transform, outcome: Irregular) -> None:
        shard, graph, address = self._shard, self._graph, recipe.out
        match outcome:
            case Bounce():
                self.kernels_run -= 1
                faults = (shard.failures.get(i) or self._doomed.get(i) for i in recipe.inputs)
                if fault := next(filter(None, faults), None):
                    self._doomed[address] = fault
                    graph.note_failure(recipe)
                    graph.fail([address], fault)
                else:
                    graph.demand([address])
            case Retry():
                self._trials.retry(address)
                graph.demand([address])
            case Failure(fault, lasting):
                self._trials.finish([address])
                if lasting and address in shard.recipes:
                    fault = shard.fail(address, fault)
                else:
                    self._doomed[address] = fault
                    if address in shard.recipes:
                        shard.barren.add(address)
                graph.fail([address], fault)
            case Spawn():
                self._trials.finish([address])
                graph.deferring.add(recipe.code)
                self._spawn(outcome)

    def _prune(self) -> None:
        """Drop from the queue what nobody needs any more, once the evaluator has paused."""
        graph = self._graph
        if plan := self._kernel_plan:
            plan.cancelled = True
            return
        live = self._live(graph.queue)
        needed = graph.needed(live)
        graph.queue = deque(recipe for recipe in live if recipe.out in needed)
        for recipe in live:
            if recipe.out not in needed:
                del graph.queued[recipe.out]
        graph.abandoned = False

    def _tidy(self) -> None:
        """Free the views and ballots that have been used."""
        shard, graph = self._shard, self._graph
        if not graph.queued:
            self._doomed.clear()
            if graph.blocked and len(shard.transient) <= self._transient_max:
                return
            if not graph.blocked:
                graph.deferring.clear()
        if shard.transient:
            needed = graph.needed(list(graph.queued.values()))
            for address in shard.transient - needed - graph.queued.keys() - graph.blocked.keys():
                shard.transient.remove(address)
                shard.values.pop(address, None)
                self._trials.discard(address)
            self._transient_max = 2 * len(shard.transient) + _TRANSIENT_SLACK
