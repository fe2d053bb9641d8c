"""`cluster.executor()`: the standard library's `Executor`, on a cluster."""

from __future__ import annotations

import concurrent.futures
import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from functools import partial
from typing import Any, Literal, TypeVar

from herds.calls import Context
from herds.recipes import Function
from herds.session.fetching import fetch
from herds.tasks.dispatch import Dispatcher
from herds.tasks.jobs import Job, as_raised
from herds_proto.errors import Cancelled, HerdsError
from herds_proto.ops import Options
from herds_proto.values import Large, thaw

T = TypeVar("T")

_LINGER_S = 0.1  # How long the thread outlives the last task, in case another comes.


class Executor(concurrent.futures.Executor):
    """Runs each call once, on whichever PE is free. Thread-safe.

    It has a thread, and keys on the nodes, only while it has work.
    """

    def __init__(self, context: Context, options: Options | None, validate: Function | None):
        self._context, self._options = context, options
        self._validate = None if validate is None else context._frozen(validate, 0)
        self._max_workers = context.npes  # The standard pools' name, which libraries read.
        self._lock = threading.Lock()
        self._shift: _Shift | None = None
        self._is_shut_down = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Capture the call as it is now, and queue it. If it won't pickle, its future fails."""
        context = self._context
        future: Future[T] = Future()
        self._check()
        callee: Any = fn
        while type(callee) is partial:  # As arguments, these need no new code for each call.
            callee, args, kwargs = callee.func, callee.args + args, callee.keywords | kwargs
        try:
            function = context._frozen(callee, 0)
            values = context._freeze_all((*args, *kwargs.values()) if kwargs else args, 0)
            captures = () if isinstance(function, str) else function.captures
            job = Job(future, function, values, context._weigh(values + captures), tuple(kwargs))
        except Exception as error:
            future.set_exception(error)
            return future
        with self._lock:
            self._check()
            if self._shift is None:
                self._shift = _Shift(self, job)
            else:
                self._shift.add(job)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """As the built-in. Tiny calls travel together anyway; `chunksize` spares their futures."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if chunksize == 1 or self._validate or not callable(fn):
            return super().map(self._once(fn), *iterables, timeout=timeout, **options)
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        results = super().map(self._once(_Chunked(fn)), chunks, timeout=timeout, **options)
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels all that have not started."""
        self._end("cancel" if cancel_futures else "finish", wait)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Literal[False]:
        try:
            self._end("abort" if kind is KeyboardInterrupt else "finish", wait=True)
        except KeyboardInterrupt:
            self._end("abort", wait=False)
            raise
        return False

    def _once(self, fn: Any) -> Any:
        """`fn`, frozen for many calls. If it cannot be, each of them will say why."""
        try:
            return self._context._frozen(fn, 0)
        except TypeError:
            return fn

    def _end(self, how: _Ending, wait: bool) -> None:
        with self._lock:
            self._is_shut_down, shift = True, self._shift
        if shift:
            shift.end(how, wait)

    def _check(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        self._context._session.check()


_Ending = Literal["finish", "cancel", "abort"]


class _Chunked:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn

    def __call__(self, rows: list[tuple[Any, ...]]) -> list[Any]:
        return [self._fn(*row) for row in rows]


class _Shift:
    """A thread that feeds a dispatcher and settles futures, until it runs out of work."""

    def __init__(self, executor: Executor, first: Job) -> None:
        self._executor, self._session = executor, executor._context._session
        self._queue = deque([first])
        self._endings: set[_Ending] = set()
        self._is_awake = True
        self._over = threading.Event()
        self._dispatcher = Dispatcher(
            executor._context,
            self,
            "executor",
            options=executor._options,
            validate=executor._validate,
        )
        # No daemon: as with the standard pools, a script waits at its end for what it submitted.
        self._thread = threading.Thread(target=self._run, name="herds-executor", daemon=False)
        self._thread.start()

    def add(self, job: Job) -> None:
        self._queue.append(job)
        if not self._is_awake:
            self._is_awake = True
            self._dispatcher.wake()

    def end(self, how: _Ending, wait: bool) -> None:
        self._endings.add(how)
        if how != "finish":
            self._cancel_queue()
        self._dispatcher.wake()
        if wait and threading.current_thread() is not self._thread:
            self._over.wait()  # Ctrl-C during a `join` would mark the thread as ended.

    def _run(self) -> None:
        try:
            with self._dispatcher:
                self._serve()
        except BaseException as error:  # Whatever it is, no future may be left waiting.
            with self._executor._lock:
                if self._executor._shift is self:
                    self._executor._shift = None
            for job in itertools.chain(self._dispatcher.jobs, iter(self.take, None)):
                job.owner.set_exception(error)
        finally:
            self._over.set()

    def _serve(self) -> None:
        dispatcher, endings = self._dispatcher, self._endings
        busy_at, recalled = time.monotonic(), False
        while True:
            self._is_awake = False
            if "abort" in endings or _script_was_interrupted():
                self._cancel_queue()
                raise Cancelled("the task was withdrawn after Ctrl-C")
            if "cancel" in endings:
                self._cancel_queue()
                if not recalled:
                    dispatcher.recall_all()
                    recalled = True
            if self._queue or not dispatcher.is_idle:
                busy_at = time.monotonic()
            elif endings or time.monotonic() - busy_at >= _LINGER_S:
                with self._executor._lock:
                    if not self._queue:
                        self._executor._shift = None
                        return
            dispatcher.turn(_LINGER_S)

    def _cancel_queue(self) -> None:
        while job := self._pop():
            job.owner.cancel()
            job.owner.set_running_or_notify_cancel()

    def _pop(self) -> Job | None:
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    # The dispatcher's source

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def take(self, pe: int = 0, *, steal: bool = False) -> Job | None:
        while job := self._pop():
            if job.owner.set_running_or_notify_cancel():
                return job
        return None

    def put_back(self, jobs: list[Job]) -> None:
        for job in jobs:
            with job.owner._condition:
                job.owner._state = PENDING  # So that it can be cancelled again.
        self._queue.extendleft(reversed(jobs))

    def done(self, job: Job, results: list[Any]) -> None:
        (stored,), pe, session = results, job.pe, self._session
        try:
            if type(stored) is Large and not session.network.download(pe, stored, None):
                (stored,) = fetch(session, {pe: job.addresses})[pe]
            value = thaw(stored)
        except BaseException as error:
            job.owner.set_exception(error)
        else:
            job.owner.set_result(value)
        self._dispatcher.release(job.addresses[0])

    def failed(self, job: Job, error: HerdsError) -> None:
        job.owner.set_exception(as_raised(error))

    def lost(self, error: HerdsError) -> None:
        """Its tasks are put back, and need nothing that it held."""


def _script_was_interrupted() -> bool:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    return interrupted and not threading.main_thread().is_alive()
