"""A client's connection to a cluster."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import math
import os
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from herds import notebook
from herds.calls import Context
from herds.recipes import Function
from herds.session import runs
from herds.session.echo import echo
from herds.session.network import GrpcNetwork, client_loop
from herds.session.session import Session
from herds_proto import ops
from herds_proto.code import Registered
from herds_proto.errors import ConfigError, HerdsError
from herds_proto.peers import Peers
from herds_proto.reports import NodeStatus
from herds_proto.values import FileStore, thaw

if TYPE_CHECKING:
    from herds.tasks.executor import Executor

_GOODBYE_S = 0.5
_FLUSH_ON_ERROR_S = 2.0


def connect(
    peers_file: str | os.PathLike[str] | None = None, *, node_timeout: float | None = None
) -> Cluster:
    """Connect to the cluster that a peers file, by default `$HERDS_PEERS`, describes.

    A node is first contacted when a call needs it. `node_timeout` overrides how many seconds such
    a call waits for a node that is away.
    """
    peers_file = peers_file or os.environ.get("HERDS_PEERS")
    if not peers_file:
        raise ConfigError("give the path of the cluster's peers.yaml, or set HERDS_PEERS")
    peers = Peers.load(peers_file)
    if node_timeout is not None:
        if not 0 < node_timeout < math.inf:
            raise ValueError(f"node_timeout must be a positive number, not {node_timeout}")
        peers = dataclasses.replace(peers, node_timeout=node_timeout)
    return Cluster(peers)


class Cluster(Context):
    """Thread-safe. Closing it, or leaving its `with` block, flushes."""

    def __init__(self, peers: Peers) -> None:
        super().__init__(len(peers.addresses), None)
        self.peers_file: Path = peers.path
        self._network = GrpcNetwork(peers, client_loop(), FileStore(None))
        self._use(Session(self.npes, self._network))
        self._session.on_output = echo
        self._flush_timeout: float | None = None
        _clusters.add(self)
        atexit.register(self._close_at_exit)

    def run(self, program: Function, *args: Any, timeout: float | None = None) -> list[Any]:
        """Run `program(ctx, *args)` on every PE, and return the results by rank."""
        handle = self._frozen(program, 0)
        if not isinstance(handle, Registered):
            raise TypeError("a program is a function or a registered handle, not a name")
        upload, frozen_args = self._upload_of(handle.code, 0), self._freeze_all(args, 0)
        self._weigh((*handle.captures, *frozen_args))
        results = runs.run(self._session, upload, handle.captures, frozen_args, timeout)
        return [thaw(result) for result in results]

    def executor(
        self,
        *,
        device: str = "cpu",
        replicas: int = 1,
        spread: bool = False,
        validate: Function | None = None,
        retries: int | None = None,
    ) -> Executor:
        """A `concurrent.futures.Executor` whose every task has these options of `transform`."""
        from herds.tasks.executor import Executor

        options = self._options(device, replicas, spread, retries)
        is_plain = options == ops.Options(retries=-1) and validate is None
        return Executor(self, None if is_plain else options, validate)

    def get(self, graph: Any, keys: Any, *, timeout: float | None = None, **_: Any) -> Any:
        """A scheduler for Dask, as in `dask.compute(x, scheduler=cluster.get)`.

        Like Dask's own, it ignores the options of other schedulers.
        """
        if not isinstance(graph, Mapping) and not hasattr(graph, "__dask_graph__"):
            raise TypeError(f"get runs a Dask graph, not {graph!r:.80}; to read a key, use fetch")
        from herds.dask_graphs import scheduler

        return scheduler.get(self, graph, keys, timeout)

    def status(self, *, timeout: float | None = None) -> list[NodeStatus]:
        """Each node's state and counters, by rank."""
        answers = self._session.ask_all(ops.Status, timeout=timeout)
        return [msgspec.convert(status, NodeStatus) for (status,) in answers]

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Wait until every node answers."""
        self._session.ask_all(ops.Ping, timeout=timeout)

    def close(self) -> None:
        """Flush and disconnect. The cluster and its keys stay."""
        session = self._session
        if session.halt:
            return
        atexit.unregister(self._close_at_exit)
        try:
            for evict in list(session.tenants):
                evict(HerdsError("this cluster has been closed"))
            session.sync(self._flush_timeout)
            session.say_goodbye(_GOODBYE_S)
            session.raise_refusal()
        finally:
            session.stop(lambda: HerdsError("this cluster has been closed"))
            self._network.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close_after(failure=kind is not None)

    def _close_at_exit(self) -> None:
        # An uncaught exception, Ctrl-C above all, sets `last_value`; at a prompt, so does any.
        self._close_after(failure=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))

    def _close_after(self, *, failure: bool) -> None:
        if not failure:
            self.close()
            return
        self._flush_timeout = _FLUSH_ON_ERROR_S
        with contextlib.suppress(HerdsError):  # The error that is under way matters more.
            self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Cluster cannot be sent to a node; use herds.context() there")

    def __repr__(self) -> str:
        state = "closed" if self._session.halt else "open"
        return f"<herds.Cluster: {self.npes} PEs, {state}, {self.peers_file}>"

    def _repr_html_(self) -> str:
        return notebook.card("herds.Cluster", self._facts())

    def _facts(self) -> dict[str, object]:
        """Only what is known here: showing an object must not wait for a node."""
        state = "closed" if self._session.halt else "open"
        return {"PEs": self.npes, "State": state, "Peers file": self.peers_file}


_clusters: weakref.WeakSet[Cluster] = weakref.WeakSet()


def _disown_after_fork() -> None:
    """The network's thread stays with the parent, so the child's calls would wait for ever."""
    message = (
        "a Cluster does not work in a forked process. Start processes with multiprocessing's "
        '"spawn" method, and call herds.connect(cluster.peers_file) in each.'
    )
    for cluster in _clusters:
        cluster._session.stop(lambda: HerdsError(message))


os.register_at_fork(after_in_child=_disown_after_fork)
