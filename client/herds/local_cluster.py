"""The `Cluster` that `herds.local` returns: a connection that also owns its nodes."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
import weakref
from pathlib import Path

from herds import notebook
from herds.cluster import Cluster
from herds.local import LocalNodes
from herds_proto.errors import Timeout
from herds_proto.peers import Peers

_SOCKET_CHECK_SECONDS = 0.003
_START_CHECK_SECONDS = 0.1


class LocalCluster(Cluster):
    """A cluster on this machine, whose nodes stop when it closes or this process ends."""

    _closes_when_dropped = False

    def __init__(self, nodes: LocalNodes) -> None:
        super().__init__(Peers.load(nodes.peers_file))
        self._local_nodes = nodes
        try:
            self._wait_for_nodes()
        except BaseException:
            super().close()
            raise
        if notebook.shell():
            # A cell that is run again drops its cluster, whose nodes must not pile up.
            atexit.unregister(self._close_at_exit)
            _in_notebook.add(self)
            self._closes_when_dropped = True

    @property
    def pids(self) -> tuple[int, ...]:
        """Each rank's latest process id; none once closed."""
        return self._local_nodes.pids()

    def close(self) -> None:
        """Flush, disconnect and stop the nodes. In a forked child, leave them to their owner."""
        if not self._local_nodes.owned:
            return
        try:
            super().close()
        finally:
            self._local_nodes.stop()

    def __del__(self) -> None:
        if self._closes_when_dropped and not self._session.halt:
            # The collector may be on the network's thread, which closing waits for.
            threading.Thread(target=lambda: self._close_after(failure=True), daemon=True).start()

    def _facts(self) -> dict[str, object]:
        data = self._local_nodes.data_dir or "scratch, until it closes"
        return super()._facts() | {"Data": data}

    def _wait_for_nodes(self) -> None:
        # No deadline: a node that is alive may be replaying a long journal. Sockets first, because
        # after one refused connection gRPC waits 100 ms.
        while not self._local_nodes.listening():
            self._local_nodes.check_started()
            time.sleep(_SOCKET_CHECK_SECONDS)
        while True:
            self._local_nodes.check_started()
            with contextlib.suppress(Timeout):
                self.wait_until_ready(_START_CHECK_SECONDS)
                return


_in_notebook: weakref.WeakSet[LocalCluster] = weakref.WeakSet()


def make_way(data_dir: Path) -> None:
    """Close the cluster that an earlier cell started on this directory."""
    for cluster in list(_in_notebook):
        if cluster._local_nodes.data_dir == data_dir:
            cluster._close_after(failure=True)


@atexit.register
def _close_at_exit() -> None:
    for cluster in list(_in_notebook):
        cluster._close_at_exit()
