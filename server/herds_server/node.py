"""A running node: the core, on an event loop, with real streams, threads, time and disk."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
from functools import partial
from typing import Any

import uvloop

from herds.session.session import Session
from herds_proto import ops
from herds_proto.errors import ConfigError, Fault, HerdsError, TransformError
from herds_proto.keys import describe
from herds_proto.link.channels import listen
from herds_proto.v1.link_pb2_grpc import add_LinkServicer_to_server
from herds_proto.v1.store_pb2_grpc import add_StoreServicer_to_server
from herds_proto.values import Codec, FileStore
from herds_server import allowance
from herds_server.config import NodeConfig
from herds_server.core.administration import ProcessRequest
from herds_server.core.connection import Connection
from herds_server.core.core import Core
from herds_server.core.peer import Peer
from herds_server.core.plan import Plan
from herds_server.devices.slot import Slot
from herds_server.evaluation.evaluator import Evaluator
from herds_server.facts import node_facts
from herds_server.lanes import Lanes
from herds_server.monitoring.monitor import Monitor
from herds_server.net.discovery import Health, Reflection
from herds_server.net.files import add_file_service
from herds_server.net.link import LinkService
from herds_server.net.peers import InsideNetwork, PeerStream
from herds_server.net.store import StoreService
from herds_server.programs import Programs
from herds_server.storage.durability import Durability
from herds_server.storage.memory import Spiller
from herds_server.storage.running import STRIKES_MAX, Running
from herds_server.tuning import Heap, tune_interpreter

_TICK_S = 0.5
_KEY_BYTES = 500  # What a key may take of the memory limit, since keys cannot spill.

_logger = logging.getLogger(__name__)


def serve(config: NodeConfig) -> None:
    """Run a node until SIGTERM or SIGINT. Raises HerdsError if it cannot start or go on."""
    restart = uvloop.run(_serve(config))
    # A kernel may still be running, in native code that would crash or hold up a normal exit.
    sys.stdout.flush()
    if restart and config.command:
        os.execv(sys.executable, config.command)
    os._exit(0)


async def _serve(config: NodeConfig) -> bool:
    node = Node(config)
    await node.run()
    return node.wants_restart


class Node:
    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._monitor = Monitor(config, self.turn)
        self._stopping: asyncio.Future[HerdsError | None] = self._loop.create_future()
        self._recovered: asyncio.Future[Core] = self._loop.create_future()
        self._memory_limit = config.memory_limit or allowance.memory_bytes(
            config.nodes_on_host, contained=config.peers.one_host
        )
        self._heap = Heap(self._memory_limit)
        try:
            self._files = FileStore(config.data_dir / "values", spare_bytes=self._memory_limit // 8)
        except OSError as error:
            raise ConfigError(f"cannot use the data directory {config.data_dir}: {error}") from None
        self._journal = Durability(
            config.data_dir,
            rank=config.rank,
            peers=config.peers,
            scratch=config.scratch,
            files=self._files,
            on_progress=self._on_journal_progress,
            on_fatal=self._stop,
        )
        self._spiller = Spiller(config.data_dir, self._memory_limit // 4)
        self._spiller.attach(self._files)
        self._running = Running(config.data_dir)
        self._slot = Slot(
            config, self._files, partial(self._loop.call_soon_threadsafe, self._restart)
        )
        self._streams: list[PeerStream] = []
        self._networks: dict[Session, InsideNetwork] = {}
        self._compaction: asyncio.Future[None] | None = None
        self._turning = False
        self._started_at = self._loop.time()
        self.wants_restart = False

    async def run(self) -> None:
        config = self._config
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stop, None)
        server = listen(config.peers, config.rank, config.bind)
        self._monitor.serve_metrics()
        link = LinkService(config.rank, config.npes, self._files, self._recovered, self.turn)
        add_LinkServicer_to_server(link, server)
        add_file_service(server, self._files)
        self._journal.add_service(server)
        add_StoreServicer_to_server(StoreService(self, self._recovered), server)
        server.add_generic_rpc_handlers([Reflection()])
        health = Health(server)
        await health.report(serving=False)
        await server.start()
        life = asyncio.create_task(self._live(health))
        try:
            endings: list[asyncio.Future[Any]] = [life, self._stopping]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if life.done():
                life.result()
        finally:
            life.cancel()
            self._running.clear()
            await self._journal.close()
            await server.stop(None)
            await asyncio.gather(
                *(stream.close() for stream in self._streams),
                *(network.aclose() for network in self._networks.values()),
            )
            self._running.clear()
            self._spiller.close()
        if error := self._stopping.result():
            raise error

    async def _live(self, health: Health) -> None:
        await self._recover()
        await health.report(serving=True)
        _logger.info("serving %d keys, epoch %d", self._core.shard.key_count, self._journal.epoch)
        while True:
            await asyncio.sleep(_TICK_S)
            self._core.tick()
            self._spiller.reclaim()
            self._slot.reclaim()
            self._heap.tick()
            self._collect_files()
            self._decay_spares()
            self.turn()
            self._compact()

    async def _recover(self) -> None:
        config = self._config
        payloads = await self._journal.recover()
        tune_interpreter()
        core = self._core = Core(
            config.rank,
            config.npes,
            host=self,
            journal=self._journal,
            codec=Codec(self._files),
            node_timeout=config.peers.node_timeout,
            keys_max=self._memory_limit // _KEY_BYTES,
        )
        self._lanes = Lanes(self._new_evaluator, self._monitor, core.collect, self.turn)
        core.recover(payloads)
        self._files.sweep()
        if culprit := self._running.culprit():
            message = (
                f"the kernel of {describe(culprit)} was running each of the {STRIKES_MAX} times "
                f"that PE {config.rank} died, so it is not tried again. It may crash, or need too "
                "much memory; mend it and define the key anew."
            )
            _logger.warning("%s", message)
            core.give_up(culprit, Fault.of(TransformError(message)))
        if blamed := self._slot.start(core.tally.gpu):
            core.give_up(*blamed)
        self._monitor.core = core
        self._programs = Programs(config.rank, self.open_session(), self._monitor, self.turn)
        self._recovered.set_result(core)
        self.turn()

    def open_session(self) -> Session:
        network = InsideNetwork(self._config, self._files, self._core, self.turn)
        session = Session(self._config.npes, network)
        self._networks[session] = network
        return session

    async def close_session(self, session: Session) -> None:
        await self._networks.pop(session).aclose()

    def turn(self) -> None:
        if not self._turning and not self._stopping.done():
            self._turning = True
            try:
                self._core.turn()
                if self._lanes.await_quick_plan():
                    self._core.turn()
                if self._files.has_garbage:
                    self._loop.call_soon(self._collect_files)
            finally:
                self._turning = False

    def _on_journal_progress(self) -> None:
        if self._recovered.done():
            self._loop.call_soon(self.turn)

    def _stop(self, error: HerdsError | None) -> None:
        if not self._stopping.done():
            self._stopping.set_result(error)

    def _restart(self) -> None:
        self.wants_restart = not self._stopping.done() or self.wants_restart
        self._stop(None)

    def _collect_files(self) -> None:
        """Unlink the files of deleted values, once no journal that could be replayed needs them."""
        if digests := self._files.garbage():
            self.turn()
            self._journal.release(digests)
            collect = partial(self._loop.run_in_executor, None, self._files.collect, digests)
            self._core.gate.once_durable.append(collect)  # type: ignore[arg-type]
            self.turn()

    def _decay_spares(self) -> None:
        if (spares := self._files.spares) and spares.any:
            self._loop.run_in_executor(None, spares.decay)

    def _compact(self) -> None:
        if self._compaction and self._compaction.done():
            compaction, self._compaction = self._compaction, None
            compaction.result()
        if self._compaction is None and self._core.wants_compaction:
            self._compaction = asyncio.ensure_future(self._journal.compact(self._core.snapshot()))

    # The core's host

    def connect(self, peer: Peer) -> PeerStream:
        self._streams.append(PeerStream(peer, self._config, self._files, self.turn))
        return self._streams[-1]

    def program(self, connection: Connection, request: ops.Run | ops.Abort | ops.Mail) -> None:
        self._programs.handle(connection, request)

    def administer(self, connection: Connection, request: ProcessRequest) -> None:
        match request:
            case ops.Identify():
                uptime_s = self._loop.time() - self._started_at
                facts = node_facts(uptime_s, self._memory_limit, self._slot.name)
                connection.answer(request.id, [facts])
            case ops.Monitor():
                self._monitor.serve(connection, request)
            case ops.CancelRun():
                connection.answer(request.id, [self._programs.cancel()])
            case ops.Restart():
                connection.answer(request.id)
                if request.epoch == self._journal.epoch:  # Else this was resent after the restart.
                    self._loop.call_soon(self._restart)
            case ops.Stop():
                connection.answer(request.id)
                self._loop.call_soon(self._stop, None)

    def execute(self, plan: Plan) -> None:
        self._lanes.execute(plan)

    def interrupt(self, plan: Plan) -> None:
        self._lanes.interrupt(plan)

    def _new_evaluator(self, errand: bool) -> Evaluator:
        marker = bytearray(len(self._running.marker)) if errand else self._running.marker
        core = self._core
        return Evaluator(core.shard, self._config.npes, self._files, core.tally, marker, self._slot)
