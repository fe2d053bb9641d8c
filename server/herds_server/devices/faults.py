"""Finds the key behind a fault that ruins the device for this process.

Such a fault shows long after its launch, in whichever call comes next, and only a new process can
use the device again. So the node restarts, and for a while waits for each kernel to finish. The
work is asked for again, and a kernel that faults then is the culprit. A fault that does not recur
costs one restart and fails nothing.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from herds_proto.errors import OutOfSpace
from herds_proto.keys import Address
from herds_proto.reports import DeviceStatus
from herds_server.devices.interface import Accelerator
from herds_server.worker import Interrupted

_CAREFUL_KERNELS_MIN = 1000

_logger = logging.getLogger(__name__)


class DeviceLost(Interrupted):
    """The node is about to restart, and the work in hand has no outcome."""


class Testament(msgspec.Struct):
    """What a process that lost its device leaves to the next."""

    careful_kernels: int = 0
    culprit: Address | None = None
    error: str = ""

    @classmethod
    def take(cls, path: Path) -> Testament:
        try:
            content = path.read_bytes()
            path.unlink()
            return msgspec.msgpack.decode(content, type=cls)
        except (OSError, msgspec.DecodeError):
            return cls()


class Faults:
    """A context manager for all that touches the device."""

    def __init__(
        self, device: Accelerator, status: DeviceStatus, path: Path, restart: Callable[[], object]
    ) -> None:
        self.careful_kernels = 0  # Until so many have run, each is waited for.
        self._device, self._status, self._path, self._restart = device, status, path, restart
        self._suspect: Address | None = None
        self._lost = threading.Lock()

    def before_kernel(self, address: Address) -> None:
        self._status.kernels += 1
        self._suspect = None
        if self._status.kernels <= self.careful_kernels:
            self.synchronize()
            self._suspect = address

    def after_kernel(self) -> None:
        if self._suspect is not None:
            self.synchronize()
            self._suspect = None

    def fork(self) -> None:
        if not self._device.fork():
            self.synchronize()

    def join(self) -> None:
        if not self._device.join():
            self.synchronize()

    def synchronize(self) -> None:
        self._status.waits += 1
        try:
            self._device.synchronize()
        except Exception as error:
            if self._lost.acquire(blocking=False):
                self._give_up(f"{type(error).__name__}: {error}")
            raise DeviceLost from None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self.synchronize()  # The error may only be the symptom of an earlier kernel's fault.
        if isinstance(error, MemoryError):
            raise OutOfSpace(
                f"there is no room for it on {self._device.name}, even with other values moved to "
                f"the host: {error}. Split the data over more keys."
            ) from None

    def _give_up(self, error: str) -> None:
        _logger.warning("restarting, since %s has failed: %s", self._device.name, error)
        if self._suspect is None:
            # A replay may be longer than this life was; doubling reaches its end.
            testament = Testament(2 * self._status.kernels + _CAREFUL_KERNELS_MIN)
        else:
            testament = Testament(culprit=self._suspect, error=error)
        with contextlib.suppress(OSError):
            self._path.write_bytes(msgspec.msgpack.encode(testament))
        self._restart()
