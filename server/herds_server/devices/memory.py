"""Which values are on the device: each result made there, and a copy of each input used there.

An array lives as long as the value that it belongs to, unless the device fills. Then the coldest
go: a copy is dropped, and a result moves to the host first.
"""

from __future__ import annotations

import copyreg
import threading
import weakref
from collections import OrderedDict, deque
from typing import Any

import numpy as np

from herds_proto.reports import DeviceStatus
from herds_proto.values import FROZEN, FileStore, Stored, thaw
from herds_server.core.residents import Resident
from herds_server.devices.copies import Copier
from herds_server.devices.faults import Faults
from herds_server.devices.interface import Accelerator, DeviceArray, Event

_RESIDENT_SHARE = 0.75  # The rest is for kernels, since an allocation that fails is slow.
_DTYPES = frozenset(map(np.dtype, "?bhilqBHILQefdFD"))


class _Entry(weakref.ref[Any]):
    """An array, under the `Resident`, `Packed` or `Large` that it belongs to."""

    __slots__ = ("array", "id", "nbytes", "ready")
    array: DeviceArray
    id: int
    nbytes: int
    ready: Event | None  # Set as long as the device has the only copy.


class Memory:
    """Thread-safe."""

    def __init__(
        self, device: Accelerator, files: FileStore, faults: Faults, status: DeviceStatus
    ) -> None:
        self.device, self.faults = device, faults
        self._files, self._status = files, status
        self._copier = Copier(device, status)
        self._budget_bytes = int(device.capacity_bytes * _RESIDENT_SHARE)
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # Coldest first.
        self._deaths: deque[_Entry] = deque()  # Lock-free: an object can die at any point.
        self._lock = threading.Lock()  # Never held while waiting for the device.
        self._downloading = threading.Lock()
        device.when_full(self._make_room)
        copyreg.pickle(device.xp.ndarray, self._reduce)

    def holds(self, value: Any) -> bool:
        """Whether this is a device array that can be a value as it is."""
        return type(value) is self.device.xp.ndarray and value.dtype in _DTYPES

    def lend(self, value: Any) -> Any:
        """A value, thawed. An array of numbers is on the device, and must not be written to."""
        if type(value) is not Resident and type(value) not in FROZEN:
            return self._copier.upload(value) if _can_move(value) else value
        with self._lock:
            if type(value) is Resident and value.stored is not None:
                value = value.stored
            if entry := self._find(value):
                self._entries.move_to_end(entry.id)
                return entry.array
        host = thaw(value)
        if not _can_move(host):
            return host
        self._shrink(self._budget_bytes - host.nbytes)
        array = self._copier.upload(host)
        with self._lock:
            self._add(value, array, None)
        return array

    def keep(self, array: DeviceArray) -> Resident:
        """Make a value of a contiguous array that nobody else refers to."""
        resident = Resident(self, array.shape, array.nbytes)
        ready = self.device.record(self.device.main)
        self._shrink(self._budget_bytes - array.nbytes)
        with self._lock:
            self._add(resident, array, ready)
        return resident

    def finish(self, resident: Resident) -> None:
        with self._lock:
            entry = self._find(resident)
        if entry and entry.ready and not resident.finished:
            self._status.waits += 1
            with self.faults:
                self.device.activate()
                entry.ready.synchronize()
        resident.finished = True

    def download(self, resident: Resident) -> Stored:
        """The array stays too, from now on as a copy of what this returns."""
        with self._downloading:
            if resident.stored is None:
                with self._lock:
                    entry = self._entries[id(resident)]
                assert entry.ready is not None
                with self.faults:
                    stored = self._copier.freeze(entry.array, entry.ready, self._files)
                with self._lock:
                    self._add(stored, entry.array, None)
                    resident.stored, resident.finished = stored, True
                    self._remove(entry)
        return resident.stored

    def equal(self, a: Resident, b: Resident) -> bool:
        """Bit for bit. Only the answer comes to the host."""
        with self.faults:
            x, y = self.lend(a), self.lend(b)
            if (x.shape, x.dtype) != (y.shape, y.dtype):
                return False
            self._status.waits += 1
            bits = np.dtype(f"u{min(x.dtype.itemsize, 8)}")
            return bool((x.reshape(-1).view(bits) == y.reshape(-1).view(bits)).all())

    def reclaim(self) -> None:
        """Bring the count of resident bytes up to date."""
        with self._lock:
            self._forget_dead()

    def _reduce(self, array: DeviceArray) -> tuple[Any, ...]:
        """An array inside another value pickles as NumPy's, since its reader may have no GPU."""
        with self.faults:
            self.device.activate()
            if not array.flags.c_contiguous:
                self.faults.synchronize()  # Any stream may have written it.
                array = array.copy("C")
            self.faults.join()
            return np.asarray, (self._copier.download(array, self.device.record(self.device.main)),)

    # Eviction

    def _make_room(self, nbytes: int) -> bool:
        self.reclaim()
        held = self._status.resident_bytes
        if not held or nbytes > self.device.capacity_bytes:
            return False
        self._shrink(held - nbytes)
        return True

    def _shrink(self, target_bytes: int) -> None:
        target_bytes = max(target_bytes, 0)
        while self._status.resident_bytes > target_bytes:
            with self._lock:
                self._forget_dead()
                if self._status.resident_bytes <= target_bytes:
                    return
                owner = next(iter(self._entries.values()))()
            if type(owner) is Resident:
                owner = self.download(owner)
            with self._lock:
                if entry := self._find(owner):
                    self._remove(entry)
                    self._status.evictions += 1

    # The table, under its lock

    def _find(self, owner: object) -> _Entry | None:
        self._forget_dead()  # First, since a new object may have a dead one's id.
        return self._entries.get(id(owner))

    def _add(self, owner: Any, array: DeviceArray, ready: Event | None) -> None:
        if self._find(owner):  # Equal large values are one object.
            return
        entry = _Entry(owner, self._died)
        entry.id, entry.array, entry.nbytes, entry.ready = id(owner), array, array.nbytes, ready
        self._entries[entry.id] = entry
        self._status.resident_bytes += entry.nbytes

    def _remove(self, entry: _Entry) -> None:
        if self._entries.get(entry.id) is entry:
            del self._entries[entry.id]
            self._status.resident_bytes -= entry.nbytes

    def _died(self, entry: Any) -> None:
        self._deaths.append(entry)
        entry.array = None

    def _forget_dead(self) -> None:
        while self._deaths:
            self._remove(self._deaths.popleft())


def _can_move(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype in _DTYPES
