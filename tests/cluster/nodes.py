"""Real `herds-node` processes on loopback ports, with mutual TLS, that a test can mistreat.

with Nodes(tmp_path, 3) as nodes, nodes.start().connect() as cluster:
    nodes.restart(1)
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import herds

_START_S = 60


class Nodes:
    """Nothing runs until `start`. Methods that take ranks mean all of them when given none."""

    def __init__(
        self,
        directory,
        npes,
        *,
        copies=2,
        share_files=False,
        node_timeout=None,
        options=(),
        env=None,
    ):
        self.directory, self.npes = directory, npes
        self.peers_file = directory / "peers.yaml"
        self.credentials = directory / ".herds" / "credentials.pem"
        self.processes = {}
        self._options, self._env = options, {**os.environ, **(env or {})}
        self._reservations = [_reserve_port() for _ in range(npes)]
        self.addresses = [f"127.0.0.1:{held.getsockname()[1]}" for held in self._reservations]
        self._fields = {"peers": self.addresses, "copies": min(copies, npes)}
        self._fields["share_files"] = share_files  # By default, as if each had its own host.
        if node_timeout is not None:
            self._fields["node_timeout"] = node_timeout
        directory.mkdir(parents=True, exist_ok=True)
        self.peers_file.write_text(json.dumps(self._fields))

    def command(self, rank):
        node = [sys.executable, "-P", "-m", "herds_cli.node"]
        return [*node, f"--rank={rank}", f"--peers={self.peers_file}", *self._options]

    def data_dir(self, rank):
        return self.directory / ".herds" / f"rank-{rank}"

    def log(self, rank):
        """All that this rank has printed, over all of its lives."""
        return self._log_file(rank).read_text()

    def start(self, *ranks):
        """Launch the processes, without waiting for them."""
        for rank in self._chosen(ranks):
            assert not self.running(rank), f"rank {rank} is running already"
            with self._log_file(rank).open("a") as log:
                self.processes[rank] = subprocess.Popen(
                    self.command(rank), stdout=log, stderr=log, env=self._env
                )
        return self

    def wait_until_ready(self):
        """Wait until every rank serves, and fail with its log if one has exited."""
        deadline = time.monotonic() + _START_S
        with herds.connect(self.peers_file, node_timeout=_START_S) as cluster:
            while True:
                for rank in range(self.npes):
                    assert self.running(rank), f"rank {rank} has exited:\n{self.log(rank)}"
                try:
                    cluster.wait_until_ready(0.5)
                    return self
                except herds.Timeout:
                    if time.monotonic() > deadline:
                        raise

    def connect(self, **options):
        """A new client, once every rank serves. `herds.connect(peers_file)` does not wait."""
        return herds.connect(self.wait_until_ready().peers_file, **options)

    def running(self, rank):
        return rank in self.processes and self.processes[rank].poll() is None

    def kill(self, *ranks):
        self._end(signal.SIGKILL, ranks)

    def terminate(self, *ranks):
        """Send SIGTERM, and return the exit statuses."""
        return self._end(signal.SIGTERM, ranks)

    def freeze(self, *ranks):
        for process in self._signal(signal.SIGSTOP, ranks):
            os.waitpid(process.pid, os.WUNTRACED)

    def thaw(self, *ranks):
        self._signal(signal.SIGCONT, ranks)

    def wipe(self, *ranks):
        """Kill the ranks and lose their disks."""
        self.kill(*ranks)
        for rank in self._chosen(ranks):
            shutil.rmtree(self.data_dir(rank))

    def move(self, rank):
        """Give the rank another address in the peers file, for its next start."""
        self._reservations.append(_reserve_port())
        self.addresses[rank] = f"127.0.0.1:{self._reservations[-1].getsockname()[1]}"
        self.peers_file.write_text(json.dumps(self._fields))

    def restart(self, *ranks):
        """Kill the ranks and launch them again, without waiting for them."""
        self.kill(*ranks)
        return self.start(*ranks)

    def close(self):
        self.kill()
        for held in self._reservations:
            held.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _chosen(self, ranks):
        return ranks or range(self.npes)

    def _log_file(self, rank):
        return self.directory / f"rank-{rank}.log"

    def _signal(self, number, ranks):
        processes = [self.processes[rank] for rank in self._chosen(ranks) if self.running(rank)]
        for process in processes:
            process.send_signal(number)
        return processes

    def _end(self, number, ranks):
        return [process.wait(_START_S) for process in self._signal(number, ranks)]


def _reserve_port():
    """Bound but not listening: a node can take the port, and the system gives it to nobody else."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held
