"""Copies between host and device: through pinned buffers, on streams of their own, and counted.

Each direction has two buffers, so that the host works on one while the device works on the other.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from herds_proto.reports import DeviceStatus
from herds_proto.values import LARGE_BYTES_MIN, FileStore, Stored, layout
from herds_proto.values.arrays import Array
from herds_server.devices.interface import Accelerator, DeviceArray, Event, Pinned

_BUFFER_BYTES = 4 << 20


@dataclass
class _Buffer:
    memory: Pinned
    idle: Event  # The end of the last copy that used it.


class _Lane:
    def __init__(self, device: Accelerator) -> None:
        self.lock = threading.Lock()
        self.stream = device.new_stream()
        self._buffers = deque(
            _Buffer(device.pin(_BUFFER_BYTES), device.record(self.stream)) for _ in range(2)
        )

    def next_buffer(self) -> _Buffer:
        self._buffers.rotate()
        return self._buffers[0]


class Copier:
    """Thread-safe."""

    def __init__(self, device: Accelerator, status: DeviceStatus) -> None:
        self._device, self._status = device, status
        self._in, self._out = _Lane(device), _Lane(device)

    def upload(self, array: Array) -> DeviceArray:
        """A copy that work on the main stream may read at once."""
        device, lane = self._device, self._in
        copy = device.xp.empty(array.shape, array.dtype)
        source = array.ravel().view(np.uint8)
        with lane.lock:
            # Kernels that are still queued may be using this memory for what it held before.
            lane.stream.wait_event(device.record(device.main))
            try:
                for offset in range(0, len(source), _BUFFER_BYTES):
                    piece, buffer = source[offset : offset + _BUFFER_BYTES], lane.next_buffer()
                    buffer.idle.synchronize()
                    buffer.memory[: len(piece)] = piece
                    device.copy_in(copy, offset, buffer.memory[: len(piece)], lane.stream)
                    buffer.idle = device.record(lane.stream)
            finally:
                device.main.wait_event(device.record(lane.stream))
            self._status.uploads += 1
            self._status.uploaded_bytes += array.nbytes
        return copy

    def download(self, array: DeviceArray, ready: Event) -> Array:
        """A contiguous array as it is after the event."""
        host = np.empty(array.shape, array.dtype)
        target, offset = host.reshape(-1).view(np.uint8), 0
        with self._out.lock:
            for piece in self._pieces(array, ready):
                target[offset : offset + len(piece)] = piece
                offset += len(piece)
        return host

    def freeze(self, array: DeviceArray, ready: Event, files: FileStore) -> Stored:
        """As `download`, into the stored form. A large array goes straight to its file."""
        (header, _), nbytes = layout.split(np.broadcast_to(np.zeros((), array.dtype), array.shape))
        if nbytes < LARGE_BYTES_MIN:
            return files.pack(layout.join([header, self.download(array, ready)]))
        with self._out.lock:
            return files.write(layout.stream(chain([header], self._pieces(array, ready))), nbytes)

    def _pieces(self, array: DeviceArray, ready: Event) -> Iterator[Pinned]:
        """Each is valid until the next is asked for."""
        device, lane = self._device, self._out
        device.activate()
        lane.stream.wait_event(ready)
        coming: deque[tuple[Pinned, Event]] = deque()

        def arrived() -> Pinned:
            piece, copied = coming.popleft()
            copied.synchronize()
            return piece

        for offset in range(0, array.nbytes, _BUFFER_BYTES):
            piece = lane.next_buffer().memory[: array.nbytes - offset]
            device.copy_out(array, offset, piece, lane.stream)
            coming.append((piece, device.record(lane.stream)))
            if len(coming) == 2:
                yield arrived()
        if coming:
            yield arrived()
        else:
            ready.synchronize()  # Even an empty result must not hide its kernel's fault.
        self._status.downloads += 1
        self._status.downloaded_bytes += array.nbytes
