"""The `Cluster` that `herds.local` returns: a connection that also owns its nodes."""

from __future__ import annotations

import contextlib
import time

from herds.cluster import Cluster
from herds.local import LocalNodes
from herds_proto.errors import Timeout
from herds_proto.peers import Peers

_SOCKET_CHECK_SECONDS = 0.003
_START_CHECK_SECONDS = 0.1


class LocalCluster(Cluster):
    """A cluster on this machine, whose nodes stop when it closes or this process ends."""

    def __init__(self, nodes: LocalNodes) -> None:
        super().__init__(Peers.load(nodes.peers_file))
        self._local_nodes = nodes
        try:
            self._wait_for_nodes()
        except BaseException:
            super().close()
            raise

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
