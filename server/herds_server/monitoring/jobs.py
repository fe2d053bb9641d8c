"""Users' code that is running on this node: a plan of kernels, or a rank of a program."""

from __future__ import annotations

import linecache
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from itertools import dropwhile

from herds.kernel import KernelContext
from herds_proto.keys import Address, parse
from herds_proto.monitoring import Frame, Output, Stack
from herds_proto.notation import spell
from herds_proto.ops import Builtin, Transform, Upload
from herds_server.core.plan import Plan
from herds_server.worker import Worker

_FRAMES_MAX = 200


class Job:
    """A plain one stands for threads that have outlived their kernel or program."""

    def __init__(self, worker: Worker | None = None) -> None:
        self.worker = worker
        self.began_ns = time.time_ns()

    def subject(self) -> Address:
        """The key in hand, if any."""
        return b""

    def origin(self) -> str:
        return ""

    def deliver(self, outputs: dict[Address, Output]) -> None:
        pass

    def hold_results_for(self, flush: Callable[[], object]) -> None:
        """See that `flush` is called before any later result leaves the node."""

    def frames(self) -> list[Frame]:
        frame = sys._current_frames().get(self.worker.ident) if self.worker else None
        calls = reversed(list(traceback.walk_stack(frame))) if frame else ()
        ours = ("threading", "herds_server.")
        theirs = dropwhile(lambda c: str(c[0].f_globals.get("__name__")).startswith(ours), calls)
        places = [(f.f_code, line or 0) for f, line in theirs][-_FRAMES_MAX:]
        return [
            Frame(_utf8(code.co_filename), line, code.co_qualname, _source(code.co_filename, line))
            for code, line in places
        ]


class KernelJob(Job):
    def __init__(
        self,
        worker: Worker,
        plan: Plan,
        context: KernelContext,
        codes: Mapping[int, Upload],
        deliver: Callable[[dict[Address, Output]], None],
    ) -> None:
        super().__init__(worker)
        self.plan, self._context, self._codes = plan, context, codes
        self.deliver = deliver  # type: ignore[method-assign,assignment]

    @property
    def recipe(self) -> Transform | None:
        plan, done = self.plan, len(self.plan.outcomes)
        return None if plan.finished or done == len(plan.recipes) else plan.recipes[done]

    @property
    def elements_done(self) -> int:
        """How far a map has come in the chunk in hand."""
        return len(self._context.elements_done or ())

    def subject(self) -> Address:
        recipe = self.recipe
        return recipe.out if recipe else b""

    def origin(self) -> str:
        if not (address := self.subject()):
            return ""
        place, done = parse(address), self._context.elements_done
        if done is not None and (element := place.indices[len(done) :][:1]):
            place = parse(place.at(element[0]))
        return spell(place.key)

    def hold_results_for(self, flush: Callable[[], object]) -> None:
        self.plan.flush_output = flush

    def name_of(self, recipe: Transform) -> str:
        code = recipe.args[0].recipe.code if recipe.code == Builtin.TRIAL else recipe.code
        upload = self._codes.get(int(code))
        return upload.name if upload else "kernel"

    def stack(self) -> Stack | None:
        if (recipe := self.recipe) is None:
            return None
        return Stack("kernel", self.name_of(recipe), self.origin(), self.frames())


class ProgramJob(Job):
    def __init__(self, worker: Worker, name: str, tell: Callable[[Output], None]) -> None:
        super().__init__(worker)
        self.name, self.tell = name, tell

    def origin(self) -> str:
        return self.name

    def deliver(self, outputs: dict[Address, Output]) -> None:
        for output in outputs.values():
            self.tell(output)

    def stack(self) -> Stack:
        return Stack("program", self.name, None, self.frames())


def _source(file: str, line: int) -> str:
    linecache.checkcache(file)
    return linecache.getline(file, line).strip()


def _utf8(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()
