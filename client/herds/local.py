"""A cluster of real nodes on this machine, as child processes that never outlive their owner.

This module imports neither gRPC nor NumPy, so that the nodes can load theirs while we load ours.
"""

from __future__ import annotations

import json
import math
import operator
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from herds import notebook
from herds_proto.address import SOCKET_PATH_BYTES_MAX
from herds_proto.errors import ConfigError
from herds_proto.sizes import parse_bytes

if TYPE_CHECKING:
    from herds.local_cluster import LocalCluster

# -P: a stray `random.py` in the working directory must not shadow the real one.
_SUPERVISOR = (sys.executable, "-P", "-u", "-m", "herds_cli.supervisor")
_STOP_GRACE_SECONDS = 3  # For nodes whose data is kept. Killing them would lose nothing either.


def local(
    npes: int,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    memory_limit: str | int | None = None,
    node_timeout: float | None = None,
    devices: str | Sequence[str] | None = None,
) -> LocalCluster:
    """Start `npes` nodes on this machine and connect to them. A node that dies is restarted.

    With `data_dir` the keys are kept there, and a later call reopens them; without it they go when
    the cluster closes. `memory_limit` is per node, in bytes or like `"8GiB"`. `node_timeout` is
    how many seconds a call waits for a node to come back. `devices` is one of `"auto"`, `"cpu"`
    and `"cuda:N"` for all nodes, or a list with one for each.
    """
    npes = operator.index(npes)
    if npes < 1:
        raise ValueError(f"npes must be at least 1, not {npes}")
    if node_timeout is not None and not 0 < node_timeout < math.inf:
        raise ValueError(f"node_timeout must be a positive number of seconds, not {node_timeout}")
    if devices is not None and not isinstance(devices, str):
        if len(devices) != npes or not all(isinstance(device, str) for device in devices):
            raise ValueError(f'devices must be {npes} names such as "cuda:0", not {devices!r:.80}')
        devices = ",".join(devices)
    limit = None if memory_limit is None else parse_bytes(memory_limit)
    directory = None if data_dir is None else Path(data_dir).expanduser().absolute()
    if directory and notebook.shell():
        from herds.local_cluster import make_way

        make_way(directory)
    nodes = LocalNodes(
        npes, data_dir=directory, memory_limit=limit, node_timeout=node_timeout, devices=devices
    )
    try:
        from herds.local_cluster import LocalCluster

        return LocalCluster(nodes)
    except BaseException:
        nodes.stop()
        raise


class LocalNodes:
    """The owner's handle on a supervisor process (see `herds_cli.supervisor`) and its nodes."""

    def __init__(
        self,
        npes: int,
        *,
        data_dir: Path | None,
        memory_limit: int | None,
        node_timeout: float | None,
        devices: str | None,
    ) -> None:
        self.data_dir = data_dir
        self._npes = npes
        self._owner = os.getpid()
        self._run_dir = Path(tempfile.mkdtemp(prefix="herds-")).absolute()
        self._socket_dir = self._run_dir
        self.peers_file = self._run_dir / "peers.yaml"

        options = [f"--peers={self.peers_file}", "--quiet"]
        options.append("--scratch" if data_dir is None else f"--data-dir={data_dir}")
        if memory_limit is not None:
            options.append(f"--memory-limit={memory_limit}")
        if devices is not None:
            options.append(f"--device={devices}")
        grace_seconds = 0 if data_dir is None else _STOP_GRACE_SECONDS
        try:
            if len(os.fsencode(self._socket(npes))) > SOCKET_PATH_BYTES_MAX:
                self._socket_dir = Path(tempfile.mkdtemp(prefix="herds-", dir="/tmp"))
            self._write_peers_file(node_timeout)
            arguments = (self._owner, npes, grace_seconds, self._run_dir, self._socket_dir)
            self._supervisor = subprocess.Popen(
                [*_SUPERVISOR, *map(str, arguments), *options],
                stdin=subprocess.PIPE,
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            )
        except BaseException:
            self._remove_directories()
            raise

    @property
    def owned(self) -> bool:
        """False in a forked child of the process that started the nodes."""
        return os.getpid() == self._owner

    def pids(self) -> tuple[int, ...]:
        if self._supervisor.returncode is not None:
            return ()
        return tuple(int(self._report(rank, "pid").read_text()) for rank in range(self._npes))

    def listening(self) -> bool:
        return all(self._socket(rank).exists() for rank in range(self._npes))

    def check_started(self) -> None:
        """Raise ConfigError if any process has ended, which none should while starting."""
        for rank in range(self._npes):
            if (ended := self._report(rank, "exit")).exists():
                cause = f"it ended with status {ended.read_text()}; see its output"
                if (failure := self._report(rank, "failure")).exists():
                    cause = os.fsdecode(failure.read_bytes())
                raise ConfigError(f"PE {rank} could not start: {cause}")
        if (status := self._supervisor.poll()) is not None:
            raise ConfigError(f"the nodes' supervisor ended with status {status}; see its output")

    def stop(self) -> None:
        """End the nodes and remove what is scratch. Idempotent."""
        assert self._supervisor.stdin is not None
        self._supervisor.stdin.close()
        self._supervisor.terminate()
        self._supervisor.wait()
        self._remove_directories()  # The supervisor has done so, unless it was killed.

    def _socket(self, rank: int) -> Path:
        return self._socket_dir / f"{rank}.sock"

    def _report(self, rank: int, kind: str) -> Path:
        return self._run_dir / f"{rank}.{kind}"

    def _write_peers_file(self, node_timeout: float | None) -> None:
        addresses = [f"unix:{self._socket(rank)}" for rank in range(self._npes)]
        fields: dict[str, object] = {"peers": addresses, "copies": 1}
        if node_timeout is not None:
            fields["node_timeout"] = float(node_timeout)
        text = json.dumps(fields, ensure_ascii=False, indent=2)  # JSON is YAML.
        self.peers_file.write_text(text, encoding="utf-8")

    def _remove_directories(self) -> None:
        shutil.rmtree(self._socket_dir, ignore_errors=True)
        shutil.rmtree(self._run_dir, ignore_errors=True)
