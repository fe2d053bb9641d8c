"""The nodes that `herdsctl up` leaves running, each under a small keeper process of its own.

    python -m herds_cli.background RANK RUN_DIR LOG NODE_OPTIONS...

A keeper restarts its node as `supervisor` does, and reports through the same files in RUN_DIR. It
also holds a lock on `RANK.lock` there. The system names a lock's holder, so there is no pid file
that could go stale and have `down` signal a stranger.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

from herds_cli.supervisor import Node, signal_pipe, stop, supervise

LOG_NAME = "node.log"
LOG_BYTES_MAX = 16 << 20

# -P: a stray `random.py` in the working directory must not shadow the real one.
_PYTHON = (sys.executable, "-P", "-u", "-m")
_STOP_GRACE_SECONDS = 10
_STOP_CHECK_SECONDS = 0.01
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length, pid.


class Keeper:
    """The handle on one rank's keeper, whether or not there is one."""

    def __init__(self, state_dir: Path, rank: int) -> None:
        self._rank, self._run_dir = rank, state_dir / "run"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        """Its process, if that runs on this host."""
        try:
            with self._file("lock").open("rb") as lock:
                query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
                *_, pid = _FLOCK.unpack(fcntl.fcntl(lock, fcntl.F_GETLK, query))
        except FileNotFoundError:
            return None
        return int(pid) if pid > 0 else None

    def start(self, log: Path, options: list[str]) -> None:
        self._run_dir.mkdir(0o700, parents=True, exist_ok=True)
        for kind in ("exit", "failure"):
            self._file(kind).unlink(missing_ok=True)
        with open(_open_log(log), "wb") as output:
            self._process = subprocess.Popen(
                [*_PYTHON, __name__, str(self._rank), self._run_dir, log, *options],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C and hang-up.
            )

    def failure(self) -> str | None:
        """After `start`: why the node has ended, if it has."""
        assert self._process is not None
        if self._file("exit").exists():
            if self._file("failure").exists():
                return os.fsdecode(self._file("failure").read_bytes())
            return f"it ended with status {self._file('exit').read_text()}"
        if status := self._process.poll():
            return f"its keeper ended with status {status}"
        return None

    def stop(self) -> bool:
        """Tell it to stop its node and end. False if there is none."""
        if pid := self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        return bool(pid)

    def wait(self) -> None:
        while self.pid:
            time.sleep(_STOP_CHECK_SECONDS)

    def _file(self, kind: str) -> Path:
        return self._run_dir / f"{self._rank}.{kind}"


def _open_log(log: Path) -> int:
    log.parent.mkdir(0o700, parents=True, exist_ok=True)
    return os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _rotate(log: Path) -> None:
    """Move a full log's end to `node.log.1`. The node keeps the file open, so it is copied."""
    with contextlib.suppress(OSError), log.open("r+b") as full:
        if (size := full.seek(0, os.SEEK_END)) > LOG_BYTES_MAX:
            full.seek(size - LOG_BYTES_MAX)
            end = full.read()
            full.truncate(0)  # At once: a line written between these two calls is lost.
            with open(_open_log(log.with_suffix(".log.1")), "wb") as older:
                older.truncate(0)
                older.write(end)


def main() -> None:
    rank, run_dir, log, *options = sys.argv[1:]
    signals = signal_pipe()
    try:
        lock = os.open(Path(run_dir, f"{rank}.lock"), os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return  # Another `up` was quicker.

    def become_node(own_options: list[str]) -> None:
        output = _open_log(Path(log))  # Afresh, in case the directory has been replaced.
        os.dup2(output, 1)
        os.dup2(output, 2)
        # A new interpreter, so that a restart loads whatever is installed by then.
        os.execv(sys.executable, [*_PYTHON, "herds_cli.node", *options, *own_options])

    node = Node(int(rank), become_node, run_dir)

    def keep_on() -> bool:
        _rotate(Path(log))
        return not node.is_given_up

    try:
        supervise([node], signals, while_true=keep_on)
    finally:
        stop([node], _STOP_GRACE_SECONDS, signals)


if __name__ == "__main__":
    main()
