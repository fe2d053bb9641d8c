"""One job: a launcher's nodes and a script, neither of which outlives the other or this process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import herds
from herds.inspection.nodes import stop
from herds_cli import launchers
from herds_cli.meeting import Meeting
from herds_cli.supervisor import PR_SET_PDEATHSIG
from herds_proto.errors import HerdsError, NodeLost, Timeout

_CHECK_S = 0.05
_GRACE_S = 10  # Before a process that was asked to end is made to. Slurm's own is 30.
_IMPATIENT_S = 0.001
_ENDINGS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_SI_KERNEL = 0x80  # The origin of a terminal's Ctrl-C.


class _Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


def run_job(start_nodes: Sequence[str], directory: Path, command: Sequence[str]) -> int:
    """The command's exit status, as a shell reports it. Raises HerdsError if the nodes fail."""
    # Signals are taken when we ask for them, so that none cuts the teardown short.
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_ENDINGS, signal.SIGCHLD})
    meeting, ticket = Meeting(directory), secrets.token_hex(16)
    with _child(
        [*start_nodes, f"--shared-dir={directory}", f"--ticket={ticket}"],
        env=launchers.defaults() | os.environ,
        stdin=subprocess.DEVNULL,  # A launcher would pass the script's input to rank 0.
        start_new_session=True,  # After Ctrl-C, the script needs the nodes to flush.
    ) as launcher:
        try:
            _wait_for_nodes(launcher, meeting, ticket)
        except _Interrupted as interruption:
            return 128 + interruption.number
        try:
            with _child(
                command, env=os.environ | {"HERDS_PEERS": str(meeting.peers_file)}
            ) as script:
                _wait_for_script(script, launcher)
        finally:
            _stop_nodes(launcher, meeting)
    return script.returncode if script.returncode >= 0 else 128 - script.returncode


@contextlib.contextmanager
def _child(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    with subprocess.Popen(command, preexec_fn=prepare, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            _allow_to_end(process)
            process.kill()


def _allow_to_end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_S)


def _wait_for_nodes(launcher: subprocess.Popen[bytes], meeting: Meeting, ticket: str) -> None:
    """No deadline: the job may be in a queue, or a node may be replaying a long journal."""

    def pause() -> None:
        if received := signal.sigtimedwait(_ENDINGS, _CHECK_S):
            raise _Interrupted(received.si_signo)
        _require_running(launcher, "before the nodes were ready")

    while not (roster := meeting.roster(0, ticket)):
        pause()
    if roster.error:
        raise HerdsError(roster.error)
    with herds.connect(meeting.peers_file) as cluster:
        while True:
            with contextlib.suppress(NodeLost, Timeout):
                return cluster.wait_until_ready(10 * _CHECK_S)
            pause()


def _wait_for_script(script: subprocess.Popen[bytes], launcher: subprocess.Popen[bytes]) -> None:
    while script.poll() is None:
        _require_running(launcher, "while the script was running")
        received = signal.sigwaitinfo({*_ENDINGS, signal.SIGCHLD})
        # Ctrl-C has reached the script too, which may well go on, as a shell does.
        is_ctrl_c = (received.si_signo, received.si_code) == (signal.SIGINT, _SI_KERNEL)
        if received.si_signo in _ENDINGS and not is_ctrl_c:
            script.send_signal(received.si_signo)
            _allow_to_end(script)
            return


def _require_running(launcher: subprocess.Popen[bytes], when: str) -> None:
    if (status := launcher.poll()) is not None:
        raise HerdsError(f"the launcher ended with status {status} {when}; see its output above")


def _stop_nodes(launcher: subprocess.Popen[bytes], meeting: Meeting) -> None:
    """Ask the nodes themselves: told to end, a launcher kills them and reports a failure."""
    if launcher.poll() is None:
        with (
            contextlib.suppress(HerdsError),
            herds.connect(meeting.peers_file, node_timeout=_IMPATIENT_S) as cluster,
        ):
            stop(cluster)
        _allow_to_end(launcher)
