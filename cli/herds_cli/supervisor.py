"""The process that keeps a local cluster's nodes alive, and no longer than their owner.

A node cannot be trusted to notice that its owner has gone: it may be frozen, or inside a kernel
that holds the GIL. This process runs no user code, so it always can. It imports the node's code
once and forks each node from that, so they start at once and share the memory. That is safe because
it never starts gRPC itself.

    python -m herds_cli.supervisor OWNER_PID NPES GRACE_SECONDS RUN_DIR SOCKET_DIR NODE_OPTIONS...

It reports through files in RUN_DIR: `N.pid` is rank N's latest process, and `N.exit` the status
with which its last one ended. A node that writes `N.failure` before it exits is not restarted.
It stops on SIGTERM, when its standard input closes, or when the owner dies; then it removes both
directories.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import select
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial

_CHECK_SECONDS = 0.5
_SHORT_LIFE_SECONDS = 2.0
_SHORT_LIVES_FORGIVEN = 3
_BACKOFF_SECONDS_STEP = 0.25
_BACKOFF_SECONDS_MAX = 5.0
PR_SET_PDEATHSIG = 1
_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Node:
    """One rank, through all of its restarts."""

    def __init__(self, rank: int, run: Callable[[list[str]], object], run_dir: str) -> None:
        """`run` is called in each new process, with the options that are this rank's own."""
        self._report_stem = os.path.join(run_dir, str(rank))
        self._failure_file = f"{self._report_stem}.failure"
        self._run = partial(run, ["--rank", str(rank), "--failure-file", self._failure_file])
        self._started_at = 0.0
        self._short_lives = 0
        self.pid: int | None = None
        self.start_at = 0.0  # Infinite while it runs, and once it has been given up on.

    @property
    def is_given_up(self) -> bool:
        return self.pid is None and self.start_at == float("inf")

    def tend(self) -> None:
        """Notice a death, and start the node if that is due."""
        if (status := self.reap()) is not None:
            self._report("exit", status)
            if not os.path.exists(self._failure_file):
                self.start_at = time.monotonic() + self._backoff()
        if time.monotonic() >= self.start_at:
            self.pid = _spawn(self._run)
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


def _spawn(run: Callable[[], object]) -> int:
    """Call `run` in a new process and process group, which dies with this process."""
    supervisor = os.getpid()
    if pid := os.fork():
        with contextlib.suppress(OSError):  # The child got there first.
            os.setpgid(pid, pid)
        return pid
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        for signum in _SIGNALS:
            signal.signal(signum, signal.SIG_DFL)
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if random := sys.modules.get("numpy.random"):
            random.seed()  # Or every node would draw the same numbers.
        if os.getppid() == supervisor:
            run()
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def signal_pipe() -> int:
    """A descriptor that yields one byte, the signal's number, for each signal of interest."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for signum in _SIGNALS:
        signal.signal(signum, lambda *_: None)
    return reader


def supervise(
    nodes: list[Node], signals: int, *, while_true: Callable[[], bool], lifeline: int | None = None
) -> None:
    """Tend the nodes until a signal says to stop, or the descriptor `lifeline` closes."""
    watched = [signals] if lifeline is None else [signals, lifeline]
    while while_true():
        for node in nodes:
            node.tend()
        pause = min(_CHECK_SECONDS, *(node.start_at - time.monotonic() for node in nodes))
        ready, _, _ = select.select(watched, [], [], max(0, pause))
        if lifeline in ready or (ready and set(os.read(signals, 4096)) != {signal.SIGCHLD}):
            return


def stop(nodes: list[Node], grace_seconds: float, signals: int) -> None:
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


def _preload() -> None:
    gc.disable()  # All of this lives for good, and a collection would unshare its pages.
    import herds_server.node  # noqa: F401

    gc.freeze()
    gc.enable()


def main() -> None:
    from herds_cli import node as node_command  # `background` shares the above, and stays small.

    owner, npes, grace_seconds, run_dir, socket_dir, *options = sys.argv[1:]
    signals = signal_pipe()
    nodes = [
        Node(rank, lambda own: node_command.main([*options, *own], "herds-node"), run_dir)
        for rank in range(int(npes))
    ]
    try:
        node_command.cap_threads(int(npes))
        _preload()
        # The owner's forked children may hold standard input open, hence the look at the parent.
        supervise(nodes, signals, while_true=lambda: os.getppid() == int(owner), lifeline=0)
    finally:
        stop(nodes, float(grace_seconds), signals)
        shutil.rmtree(socket_dir, ignore_errors=True)
        shutil.rmtree(run_dir, ignore_errors=True)


if __name__ == "__main__":
    main()
