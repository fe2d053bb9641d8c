"""A thread for users' code, which can be interrupted."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from queue import SimpleQueue

_raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc


class Interrupted(BaseException):
    """Nobody waits for this work any more. Not an `Exception`, so that users' code lets it pass."""


class Worker:
    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[object, Callable[[], None], Callable[[], None]]] = (
            SimpleQueue()
        )
        self._lock = threading.Lock()
        self._current: object = None
        self._interrupted = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def submit(self, token: object, job: Callable[[], None], then: Callable[[], None]) -> None:
        """Run `job`, which `interrupt(token)` can cut short, and then `then` in any case."""
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((token, job, then))

    def interrupt(self, token: object) -> None:
        """Raise `Interrupted` in the job, if it is running. Native code first has to return."""
        with self._lock:
            if self._current is token:
                self._interrupted = True
                _raise_in_thread(self._id, ctypes.py_object(Interrupted))

    @property
    def _id(self) -> ctypes.c_ulong:
        return ctypes.c_ulong(self._thread.ident or 0)

    def _serve(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, token: object, job: Callable[[], None], then: Callable[[], None]) -> None:
        try:
            self._current = token
            job()
            self._leave()
        except Interrupted:
            self._leave()
        then()

    def _leave(self) -> None:
        with self._lock:
            self._current = None
            if self._interrupted:
                self._interrupted = False
                _raise_in_thread(self._id, None)  # In case it has not been raised yet.
