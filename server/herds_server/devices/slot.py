"""The one accelerator that a node may own: which it is, and when it is opened."""

from __future__ import annotations

import ctypes
import importlib.util
import pkgutil
import re
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from herds_proto.errors import ConfigError, DeviceUnavailable, Fault, TransformError
from herds_proto.keys import Address, describe
from herds_proto.reports import DeviceStatus
from herds_proto.values import FileStore
from herds_server.config import NodeConfig
from herds_server.devices.faults import Faults, Testament
from herds_server.devices.interface import Accelerator, Seat

if TYPE_CHECKING:
    from herds_server.devices.memory import Memory

_CHOICE = re.compile(r"auto|cpu|cuda:[0-9]+|(?!cuda:)[\w.]+:[\w.]+")


def choose(option: str, seat: Seat) -> str:
    """This node's part of `--device`, which has one choice for all or one for each local rank."""
    choices = [choice.strip() for choice in option.split(",")]
    for choice in choices:
        if not _CHOICE.fullmatch(choice):
            raise ConfigError(
                f"a device is auto, cpu, cuda:N or package.module:Class, not {choice!r:.80}"
            )
    if len(choices) not in (1, seat.nodes_on_host):
        raise ConfigError(
            f"{len(choices)} devices are named, but the nodes on this host are {seat.nodes_on_host}"
        )
    return choices[seat.local_rank % len(choices)]


class Slot:
    """Under `auto` nothing is loaded until a transform asks for a GPU. Thread-safe."""

    def __init__(self, config: NodeConfig, files: FileStore, restart: Callable[[], object]) -> None:
        self.memory: Memory | None = None  # Set once the device is open.
        self._rank = config.rank
        seat = Seat(config.peers.local_rank(config.rank), config.nodes_on_host)
        self._seat = Seat() if config.has_own_gpus else seat
        self._choice = choose(config.device, seat)
        self._files, self._restart = files, restart
        self._testament_file = config.data_dir / "device-fault"
        self._careful_kernels = 0
        self._status = DeviceStatus()
        self._absence = "its node was started with --device cpu" if self._choice == "cpu" else ""
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        if self.memory:
            return self.memory.device.name
        return "cpu" if self._is_absent() else "cuda (unused)"

    def start(self, status: DeviceStatus) -> tuple[Address, Fault] | None:
        """Open a device that was named. Returns the key to blame if the last process lost it."""
        testament = Testament.take(self._testament_file)
        self._status, self._careful_kernels = status, testament.careful_kernels
        if self._choice not in ("auto", "cpu") and not self.open():
            raise ConfigError(f"cannot use the device {self._choice}: {self._absence}")
        if testament.culprit is None:
            return None
        message = (
            f"the kernel of {describe(testament.culprit)} made its device fail: {testament.error}. "
            "Look for an index that is out of bounds; mend it and define the key anew."
        )
        return testament.culprit, Fault.of(TransformError(message))

    def open(self) -> Memory | None:
        if self.memory or self._absence:
            return self.memory
        with self._lock:
            if not (self.memory or self._is_absent()):
                try:
                    self.memory = self._open()
                except Exception as error:
                    self._absence = f"{type(error).__name__}: {error}"
        return self.memory

    def unavailable(self) -> DeviceUnavailable:
        return DeviceUnavailable(
            f'PE {self._rank} has no GPU ({self._absence}). Define the key with device="auto" or '
            '"cpu", or on a PE that has one.'
        )

    def reclaim(self) -> None:
        if self.memory:
            self.memory.reclaim()

    def _is_absent(self) -> bool:
        if not self._absence and self._choice.partition(":")[0] in ("auto", "cuda"):
            self._absence = _why_no_cuda()
        return bool(self._absence)

    def _open(self) -> Memory:
        from herds_server.devices.memory import Memory

        device, status = self._new_device(), self._status
        faults = Faults(device, status, self._testament_file, self._restart)
        faults.careful_kernels = self._careful_kernels
        memory = Memory(device, self._files, faults, status)
        status.capacity_bytes = device.capacity_bytes
        return memory

    def _new_device(self) -> Accelerator:
        kind, _, ordinal = self._choice.partition(":")
        if kind not in ("auto", "cuda"):
            plugged: Accelerator = pkgutil.resolve_name(self._choice)(self._seat)
            return plugged
        from herds_server.devices.cuda import Cuda

        return Cuda(self._seat, int(ordinal) if ordinal else None)


def _why_no_cuda() -> str:
    """What can be told without importing CuPy, which takes a second and much memory."""
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed; install herds-kv[cuda12] or herds-kv[cuda13]"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "NVIDIA's driver is not installed"
    return ""
