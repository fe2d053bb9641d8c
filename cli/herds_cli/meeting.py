"""How the ranks of a job find each other, with nothing but a directory that they all see.

Each rank takes a free port and leaves a card with its address and a random ticket. Rank 0 first
throws all cards away, and the others put theirs back, so that none is from an earlier job. When it
has them all it writes the peers file, and then the roster. A rank believes only a roster that holds
its own ticket. No clocks are compared, and no job id is needed.

For NFS, every file appears whole by a rename, and its directory is opened before it is looked for:
that makes the client ask the server, where `stat` may repeat an old answer.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import secrets
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from herds_cli.launchers import Task
from herds_proto.address import TcpAddress, parse_address
from herds_proto.credentials import Credentials
from herds_proto.errors import ConfigError
from herds_proto.peers import Peers

T = TypeVar("T")

_MARK = "# Each job rewrites this line."
_OUR_LINE = re.compile(rf"^peers:.*{re.escape(_MARK)}\r?\n?".encode(), re.M)
_PAUSE_S_MIN, _PAUSE_S_MAX = 0.01, 1.0
_RANKS_NAMED_MAX = 8
_SIOCGIFADDR = 0x8915


class Card(msgspec.Struct, frozen=True):
    ticket: str
    address: str
    host: str
    cores: frozenset[int]  # Those that the launcher lets it run on.
    gpus: str | None  # Names what it can see; equal for ranks of a host that see the same.
    has_data: bool


class Roster(msgspec.Struct, frozen=True):
    cards: dict[int, Card]
    error: str | None = None

    def sharing_cores(self, rank: int) -> int:
        """How many ranks, this one included, may run on its cores."""
        return sum(bool(card.cores & self.cards[rank].cores) for card in self._beside(rank))

    def has_own_gpus(self, rank: int) -> bool:
        return sum(card.gpus == self.cards[rank].gpus for card in self._beside(rank)) == 1

    def _beside(self, rank: int) -> list[Card]:
        return [card for card in self.cards.values() if card.host == self.cards[rank].host]


@dataclass(frozen=True)
class Meeting:
    directory: Path

    @property
    def peers_file(self) -> Path:
        return self.directory / "peers.yaml"

    @property
    def state_dir(self) -> Path:
        return self.directory / ".herds"

    @property
    def _table(self) -> Path:
        return self.state_dir / "meeting"

    def attend(
        self, task: Task, host: str, data_root: Path | None, ticket: str, timeout: float
    ) -> None:
        """Return once the peers file lists this job's ranks, this one at `host`."""
        data_dir = (data_root or self.state_dir) / f"rank-{task.rank}"
        try:
            self.state_dir.mkdir(0o700, parents=True, exist_ok=True)
            self._table.mkdir(exist_ok=True)
            self._hold_rank(task.rank)
            card = _card(task.rank, ticket, host, data_dir)
            take_part = self._follow if task.rank else self._lead
            if error := take_part(task, card, timeout).error:
                raise ConfigError(error)
            data_dir.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"rank {task.rank} cannot join in {self.directory}: {error}"
            ) from None

    def roster(self, rank: int = 0, ticket: str | None = None) -> Roster | None:
        """The latest meeting's outcome. With a ticket: only if that is the one of `rank` in it."""
        roster = _read(self._table / "roster", Roster)
        if roster is None or ticket is None:
            return roster
        if rank not in roster.cards or roster.cards[rank].ticket != ticket:
            return None
        os.listdir(self.directory)  # So that the peers file is as new.
        return roster

    def _hold_rank(self, rank: int) -> None:
        lock = os.open(self._table / f"{rank}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ConfigError(
                f"rank {rank} of another job is running in {self.directory}; "
                "wait for that job, or give this one a directory of its own"
            ) from None
        os.set_inheritable(lock, True)  # A node restarts itself by exec.

    def _follow(self, task: Task, card: Card, timeout: float) -> Roster:
        for _ in _attempts(timeout):
            if roster := self.roster(task.rank, card.ticket):
                return roster
            if _read(self._card_file(task.rank), Card) != card:
                _write(self._card_file(task.rank), card)
        return Roster({}, self._absence(self._missing(task.size) or [0], task.size, timeout))

    def _lead(self, task: Task, card: Card, timeout: float) -> Roster:
        for stale in self._table.glob("*.card"):
            stale.unlink(missing_ok=True)
        _write(self._card_file(0), card)
        for _ in _attempts(timeout):
            if not (missing := self._missing(task.size)):
                break
        found = {r: _read(self._card_file(r), Card) for r in range(task.size) if r not in missing}
        cards = {rank: card for rank, card in found.items() if card}
        try:
            if missing:
                raise ConfigError(self._absence(missing, task.size, timeout))
            self._found_cluster(cards)
            roster = Roster(cards)
        except ConfigError as error:
            roster = Roster(cards, str(error))
        _write(self._table / "roster", roster)
        return roster

    def _found_cluster(self, cards: dict[int, Card]) -> None:
        draft = self.directory / f".peers-{cards[0].ticket}.yaml"
        listing = json.dumps([card.address for card in cards.values()])
        draft.write_bytes(self._settings() + f"peers: {listing}  {_MARK}\n".encode())
        try:
            peers = Peers.load(draft)
            self._require_earlier_data(cards, peers.copies)
            Credentials.load(self.state_dir)
            draft.replace(self.peers_file)
        except ConfigError as error:
            raise ConfigError(str(error).replace(draft.name, self.peers_file.name)) from None
        finally:
            draft.unlink(missing_ok=True)
        _write(self.state_dir / "size", len(cards))

    def _settings(self) -> bytes:
        """The peers file without its addresses: the rest is the user's, and is kept."""
        if self.peers_file.name not in os.listdir(self.directory):
            return b""
        settings = _OUR_LINE.sub(b"", self.peers_file.read_bytes())
        if re.search(rb"""(^|[{,\xbf])\s*["']?peers["']?\s*:""", settings, re.M):
            raise ConfigError(
                f"{self.peers_file} lists nodes by hand, and a job would replace them; "
                "remove its 'peers' key, or start the nodes with --peers"
            )
        return b"".join(line + b"\n" for line in settings.splitlines())

    def _require_earlier_data(self, cards: dict[int, Card], copies: int) -> None:
        if (size := _read(self.state_dir / "size", int)) is None:
            return
        if size != len(cards):
            raise ConfigError(
                f"the cluster in {self.directory} has {size} nodes, but this job has {len(cards)}; "
                f"start {size}, or use another directory"
            )
        for rank, card in cards.items():
            if not any(cards[(rank + step) % size].has_data for step in range(copies)):
                raise ConfigError(
                    f"rank {rank}, on {card.host}, finds none of the data that earlier jobs left "
                    "it; give it the same --data-dir, on a disk that it can still see. To start "
                    f"empty, remove {self.state_dir}"
                )

    def _card_file(self, rank: int) -> Path:
        return self._table / f"{rank}.card"

    def _missing(self, size: int) -> list[int]:
        names = set(os.listdir(self._table))
        return [rank for rank in range(size) if self._card_file(rank).name not in names]

    def _absence(self, ranks: list[int], size: int, timeout: float) -> str:
        named = ", ".join(map(str, ranks[:_RANKS_NAMED_MAX]))
        if len(ranks) > _RANKS_NAMED_MAX:
            named += f" and {len(ranks) - _RANKS_NAMED_MAX} more"
        return (
            f"of {size} ranks, {named} did not show up in {self.directory} within {timeout:g} s; "
            "every host must see that directory. If they are only slow, raise --join-timeout"
        )


def public_host(interface: str | None) -> str:
    """Where the other hosts reach this one."""
    if interface is None:
        try:
            socket.getaddrinfo(name := socket.gethostname(), None)
            parse_address(f"{name}:1")
        except (OSError, ValueError):
            raise ConfigError(
                f"this host's name, {name!r}, leads to no address; pick a network with --interface"
            ) from None
        return name
    with socket.socket() as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(interface)))
        except OSError:
            names = ", ".join(name for _, name in socket.if_nameindex())
            raise ConfigError(
                f"{socket.gethostname()} has no IPv4 address on {interface!r}; it has {names}"
            ) from None
    return socket.inet_ntoa(answer[20:24])


def _card(rank: int, ticket: str, host: str, data_dir: Path) -> Card:
    # Slurm numbers each task's own GPUs from 0, so their names do not tell tasks apart.
    is_dealt = "SLURM_GPUS_PER_TASK" in os.environ
    return Card(
        ticket=ticket,
        address=str(TcpAddress(host, _reserve_port())),
        host=socket.gethostname(),
        cores=frozenset(os.sched_getaffinity(0)),
        gpus=f"task {rank}" if is_dealt else os.environ.get("CUDA_VISIBLE_DEVICES"),
        has_data=data_dir.is_dir(),
    )


def _reserve_port() -> int:
    """Bound for good but never listening: gRPC can take it, and the system gives it to no other."""
    dual = socket.has_dualstack_ipv6()
    held = socket.socket(socket.AF_INET6 if dual else socket.AF_INET)
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if dual:
        held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    held.bind(("", 0))
    held.set_inheritable(True)
    port: int = held.getsockname()[1]
    held.detach()
    return port


def _attempts(timeout: float) -> Iterator[None]:
    """Quick at first, then gentle with the file server."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout:
        time.sleep(min(max(waited / 20, _PAUSE_S_MIN), _PAUSE_S_MAX))
        yield


def _read(path: Path, kind: type[T]) -> T | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):  # Absent, stale, or cut by a crash.
        os.close(os.open(path.parent, os.O_RDONLY))
        return msgspec.json.decode(path.read_bytes(), type=kind)
    return None


def _write(path: Path, content: object) -> None:
    draft = path.with_name(f".{path.name}-{secrets.token_hex(8)}")
    draft.write_bytes(msgspec.json.encode(content))
    draft.replace(path)
