"""The process that keeps a local cluster's nodes alive, and no longer than their owner.

A node cannot be trusted to notice that its owner has gone: it may be frozen, or inside a kernel
that holds the GIL. This process runs no user code, so it always can. It is run as a script with
`python -I -S`, and imports only a little of the standard library, to start fast and stay small.

    supervisor.py OWNER_PID NPES GRACE_SECONDS RUN_DIR SOCKET_DIR NODE_COMMAND...

It reports through files in RUN_DIR: `N.pid` is rank N's latest process, and `N.exit` the status
with which its last one ended. A node that writes `N.failure` before it exits is not restarted.
It stops on SIGTERM, when its standard input closes, or when the owner dies; then it removes both
directories.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import time

_OWNER_CHECK_SECONDS = 0.5
_SHORT_LIFE_SECONDS = 2.0
_SHORT_LIVES_FORGIVEN = 3
_BACKOFF_SECONDS_STEP = 0.25
_BACKOFF_SECONDS_MAX = 5.0
_PR_SET_PDEATHSIG = 1


class Node:
    """One rank, through all of its restarts."""

    def __init__(self, rank: int, command: list[str], run_dir: str) -> None:
        self._report_stem = os.path.join(run_dir, str(rank))
        self._failure_file = f"{self._report_stem}.failure"
        self._command = [*command, "--rank", str(rank), "--failure-file", self._failure_file]
        self._started_at = 0.0
        self._short_lives = 0
        self.pid: int | None = None
        self.start_at = 0.0  # Infinite while it runs, and once it has been given up on.

    def tend(self) -> None:
        """Notice a death, and start the node if that is due."""
        if (status := self.reap()) is not None:
            self._report("exit", status)
            if not os.path.exists(self._failure_file):
                self.start_at = time.monotonic() + self._backoff()
        if time.monotonic() >= self.start_at:
            self.pid = _spawn(self._command)
            self._started_at, self.start_at = time.monotonic(), float("inf")
            self._report("pid", self.pid)

    def reap(self, *, block: bool = False) -> int | None:
        """The exit status, if the process has just ended."""
        if self.pid is None:
            return None
        ended, status = os.waitpid(self.pid, 0 if block else os.WNOHANG)
        if not ended:
            return None
        self.send(signal.SIGKILL)  # For whatever its kernels left running.
        self.pid = None
        return os.waitstatus_to_exitcode(status)

    def send(self, signum: int) -> None:
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signum)

    def _backoff(self) -> float:
        short = time.monotonic() - self._started_at < _SHORT_LIFE_SECONDS
        self._short_lives = self._short_lives + 1 if short else 0
        excess = max(0, self._short_lives - _SHORT_LIVES_FORGIVEN)
        return min(excess * _BACKOFF_SECONDS_STEP, _BACKOFF_SECONDS_MAX)

    def _report(self, kind: str, number: int) -> None:
        draft = f"{self._report_stem}.draft"
        with contextlib.suppress(OSError):  # A full disk must not bring down the other nodes.
            with open(draft, "w") as file:
                file.write(str(number))
            os.replace(draft, f"{self._report_stem}.{kind}")


def _spawn(command: list[str]) -> int:
    """Start `command` in a process group of its own, to die with this process."""
    supervisor = os.getpid()
    if pid := os.fork():
        with contextlib.suppress(OSError):  # The child got there first.
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if os.getppid() == supervisor:
            os.execv(command[0], command)
    finally:
        os._exit(127)


def _signal_pipe() -> int:
    """A descriptor that yields one byte, the signal's number, for each signal of interest."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for signum in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, lambda *_: None)
    return reader


def _supervise(nodes: list[Node], owner: int, signals: int) -> None:
    # The owner's forked children may hold standard input open, hence the look at the parent too.
    while os.getppid() == owner:
        for node in nodes:
            node.tend()
        pause = min(_OWNER_CHECK_SECONDS, *(node.start_at - time.monotonic() for node in nodes))
        ready, _, _ = select.select([0, signals], [], [], max(0, pause))
        if 0 in ready or (ready and set(os.read(signals, 4096)) != {signal.SIGCHLD}):
            return


def _stop(nodes: list[Node], grace_seconds: float, signals: int) -> None:
    deadline = time.monotonic() + grace_seconds
    for node in nodes:
        node.send(signal.SIGTERM)
        node.send(signal.SIGCONT)
    while any(node.pid for node in nodes) and (left := deadline - time.monotonic()) > 0:
        if select.select([signals], [], [], left)[0]:
            os.read(signals, 4096)
        for node in nodes:
            node.reap()
    for node in nodes:
        node.send(signal.SIGKILL)
    for node in nodes:
        node.reap(block=True)


def main() -> None:
    owner, npes, grace_seconds, run_dir, socket_dir, *command = sys.argv[1:]
    signals = _signal_pipe()
    nodes = [Node(rank, command, run_dir) for rank in range(int(npes))]
    try:
        _supervise(nodes, int(owner), signals)
    finally:
        _stop(nodes, float(grace_seconds), signals)
        import shutil  # Only now: it loads three compression libraries.

        shutil.rmtree(socket_dir, ignore_errors=True)
        shutil.rmtree(run_dir, ignore_errors=True)


if __name__ == "__main__":
    main()
