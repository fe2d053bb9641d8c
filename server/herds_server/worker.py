"""A thread for users' code, which can be interrupted."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from queue import SimpleQueue

_raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc

_INTERRUPTS_MAX = 2
_ABANDONED_THREADS_MAX = 16


class Interrupted(BaseException):
    """Nobody waits for this work any more. Not an `Exception`, so that users' code lets it pass."""


class Worker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[tuple[object, Callable[[], None], Callable[[], None]]] = (
            SimpleQueue()
        )
        self._lock = threading.Lock()
        self._current: tuple[object, Callable[[], None]] | None = None  # A token and its `then`.
        self._interrupts = 0
        self._thread: threading.Thread | None = None
        self._abandoned: list[threading.Thread] = []

    @property
    def ident(self) -> int:
        """Of the thread in charge; 0 before the first job."""
        return (self._thread and self._thread.ident) or 0

    def submit(self, token: object, job: Callable[[], None], then: Callable[[], None]) -> None:
        """Run `job`, which `interrupt(token)` can cut short, and then `then` in any case."""
        if self._thread is None:
            self._start(lambda: None)
        self._jobs.put((token, job, then))

    def interrupt(self, token: object) -> bool:
        """Raise `Interrupted` in the job, if it is running. True if its thread was abandoned.

        A job that sleeps, blocks or is in native code feels nothing until that call returns. If
        repeated interrupts do not end it, it is left to die by itself, and a new thread goes on.
        """
        with self._lock:
            if self._current is None or self._current[0] is not token:
                return False
            assert self._thread is not None
            _raise_in_thread(ctypes.c_ulong(self.ident), ctypes.py_object(Interrupted))
            self._interrupts += 1
            self._abandoned = [thread for thread in self._abandoned if thread.is_alive()]
            if (
                self._interrupts <= _INTERRUPTS_MAX
                or len(self._abandoned) >= _ABANDONED_THREADS_MAX
            ):
                return False
            self._abandoned.append(self._thread)
            (_, then), self._current, self._interrupts = self._current, None, 0
            self._start(then)
            return True

    def _start(self, first: Callable[[], None]) -> None:
        self._thread = threading.Thread(
            target=self._serve, args=(first,), name=self._name, daemon=True
        )
        self._thread.start()

    def _serve(self, first: Callable[[], None]) -> None:
        first()
        while self._run(*self._jobs.get()):
            pass

    def _run(self, token: object, job: Callable[[], None], then: Callable[[], None]) -> bool:
        try:
            self._current = token, then
            job()
            in_charge = self._leave()
        except Interrupted:
            in_charge = self._leave()
        if in_charge:
            then()
        return in_charge

    def _leave(self) -> bool:
        """False on a thread that was abandoned."""
        with self._lock:
            if self._thread is not threading.current_thread():
                return False
            self._current = None
            if self._interrupts:
                self._interrupts = 0
                # In case it has not been raised yet.
                _raise_in_thread(ctypes.c_ulong(threading.get_ident()), None)
            return True
