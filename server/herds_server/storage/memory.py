"""Keeps a node within its memory by moving cold `Packed` values to a scratch file.

`Large` values need no help: they are files, whose pages the kernel drops when memory is short.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections import OrderedDict, deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

from herds_proto.values import FileStore, Packed

if TYPE_CHECKING:
    import sqlite3

_BATCH_BYTES_MAX = 1 << 20  # What one spill frees beyond the excess.
_SETUP = """
    PRAGMA auto_vacuum = FULL;     -- The file shrinks as values die.
    PRAGMA journal_mode = MEMORY;  -- Enough to roll back on a full disk; a crash keeps nothing.
    PRAGMA synchronous = OFF;
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA secure_delete = OFF;
    CREATE TABLE IF NOT EXISTS spilled (id INTEGER PRIMARY KEY, data BLOB);
"""


class _Entry(weakref.ref[Packed]):
    __slots__ = ("id", "nbytes")
    id: int
    nbytes: int


class Spiller:
    """Holds the bytes of a store's resident `Packed` values under a budget. Thread-safe.

    The thread that goes over the budget does the spilling, which is what slows a producer down.
    A spilled value is read back on each use. If the disk is full, values stay in memory.
    """

    def __init__(self, directory: Path, budget_bytes: int) -> None:
        self._path = directory / "spill.sqlite"
        self._path.unlink(missing_ok=True)
        self._budget_bytes = budget_bytes
        self._batch_bytes = min(budget_bytes // 8, _BATCH_BYTES_MAX)
        self._spill_above_bytes = budget_bytes
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._ids = itertools.count()
        self._resident: OrderedDict[int, _Entry] = OrderedDict()  # Coldest first.
        self._spilled: dict[int, _Entry] = {}
        self._resident_bytes = self._spilled_bytes = 0
        self._deaths: deque[Any] = deque()  # Lock-free: an object can die at any point.
        self._dead_rows: list[tuple[int]] = []

    def attach(self, store: FileStore) -> None:
        store.packed_hook = self._admit

    @property
    def resident_bytes(self) -> int:
        self.reclaim()
        return self._resident_bytes

    @property
    def spilled_bytes(self) -> int:
        self.reclaim()
        return self._spilled_bytes

    def reclaim(self) -> None:
        """Free the share of dead values now, without waiting for the next new one."""
        with self._lock:
            self._forget_dead()

    def close(self) -> None:
        """Remove the scratch file. Spilled values cannot be read afterwards."""
        with self._lock:
            if self._database is not None:
                self._database.close()
            self._path.unlink(missing_ok=True)

    def _admit(self, packed: Packed) -> None:
        entry = _Entry(packed, self._deaths.append)
        entry.nbytes = packed.nbytes
        with self._lock:
            entry.id = next(self._ids)
            self._resident[entry.id] = entry
            self._resident_bytes += entry.nbytes
            self._forget_dead()
            if self._resident_bytes <= self._budget_bytes:
                self._spill_above_bytes = self._budget_bytes
            elif self._resident_bytes > self._spill_above_bytes:
                self._spill()

    def _forget_dead(self) -> None:
        while self._deaths:
            entry = self._deaths.popleft()
            if self._resident.pop(entry.id, None) is not None:
                self._resident_bytes -= entry.nbytes
            else:
                del self._spilled[entry.id]
                self._spilled_bytes -= entry.nbytes
                self._dead_rows.append((entry.id,))
        if self._dead_rows and self._commit("DELETE FROM spilled WHERE id = ?", self._dead_rows):
            self._dead_rows.clear()

    def _spill(self) -> None:
        while self._resident_bytes > self._budget_bytes:
            victims = self._coldest()
            if not victims:  # All that is left has just died.
                return
            rows = [(id_, packed.read()) for id_, packed in victims.items()]
            if not self._commit("INSERT INTO spilled VALUES (?, ?)", rows):
                self._spill_above_bytes = self._resident_bytes + self._batch_bytes
                return
            for id_, packed in victims.items():
                packed.evict(functools.partial(self._read_back, id_))
                self._spilled[id_] = self._resident.pop(id_)
                self._resident_bytes -= packed.nbytes
                self._spilled_bytes += packed.nbytes
        self._spill_above_bytes = self._budget_bytes

    def _coldest(self) -> dict[int, Packed]:
        """A batch to spill, by the clock algorithm: a value read since its last turn is spared."""
        victims: dict[int, Packed] = {}
        nbytes = 0
        for _ in range(2 * len(self._resident)):
            id_, entry = next(iter(self._resident.items()))
            self._resident.move_to_end(id_)
            if (packed := entry()) is None or id_ in victims:
                continue
            if packed.used:
                packed.used = False
                continue
            victims[id_] = packed
            nbytes += packed.nbytes
            if nbytes >= self._batch_bytes:
                break
        return victims

    def _commit(self, statement: str, rows: list[Any]) -> bool:
        """Apply the statement to all the rows, or to none if the disk refuses."""
        import sqlite3

        try:
            if self._database is None:
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self._path.touch(0o600)
                with contextlib.ExitStack() as on_failure:
                    database = sqlite3.connect(self._path, check_same_thread=False)
                    on_failure.callback(database.close)
                    database.executescript(_SETUP)
                    on_failure.pop_all()
                self._database = database
            with self._database:
                self._database.executemany(statement, rows)
        except (OSError, sqlite3.OperationalError):
            return False
        return True

    def _read_back(self, id_: int) -> bytes:
        assert self._database is not None
        with self._lock:
            query = self._database.execute("SELECT data FROM spilled WHERE id = ?", (id_,))
            data: bytes = query.fetchall()[0][0]
        return data
