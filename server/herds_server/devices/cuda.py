"""NVIDIA GPUs, through CuPy."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from herds.device import Loop
from herds_proto.errors import DeviceUnavailable
from herds_server.devices.interface import DeviceArray, Event, Pinned, Seat, Stream


class Cuda:
    xp: Any = cupy
    elementwise: tuple[type, ...] = (cupy.ufunc, cupy.ElementwiseKernel)
    # The default stream, which numba and CUDA's libraries use too unless they are told otherwise.
    main: Stream = cupy.cuda.Stream.null

    def __init__(self, seat: Seat, ordinal: int | None = None) -> None:
        count = cupy.cuda.runtime.getDeviceCount()
        ordinal = seat.local_rank % count if ordinal is None else ordinal
        if ordinal >= count:
            raise DeviceUnavailable(f"the last GPU that it can see is cuda:{count - 1}")
        self.name = f"cuda:{ordinal}"
        self._device = cupy.cuda.Device(ordinal)
        self.activate()
        self._pool = cupy.get_default_memory_pool()
        _, total_bytes = self._device.mem_info
        sharers = math.ceil(seat.nodes_on_host / count)
        self.capacity_bytes: int = self._pool.get_limit() or total_bytes // sharers
        warnings.filterwarnings("ignore", ".*Grid size")  # numba's, of each small indexed kernel.

    def activate(self) -> None:
        self._device.use()

    def when_full(self, make_room: Callable[[int], bool]) -> None:
        def allocate(nbytes: int) -> Any:
            while True:
                try:
                    return self._pool.malloc(nbytes)
                except cupy.cuda.memory.OutOfMemoryError:
                    if not make_room(nbytes):
                        raise

        cupy.cuda.set_allocator(allocate)

    def new_stream(self) -> Stream:
        stream: Stream = cupy.cuda.Stream(non_blocking=True)
        return stream

    def record(self, stream: Any) -> Event:
        event: Event = stream.record(cupy.cuda.Event(disable_timing=True))
        return event

    def pin(self, nbytes: int) -> Pinned:
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def copy_in(self, array: DeviceArray, offset: int, source: Pinned, stream: Any) -> None:
        (array.data + offset).copy_from_host_async(source.ctypes.data, source.nbytes, stream)

    def copy_out(self, array: DeviceArray, offset: int, target: Pinned, stream: Any) -> None:
        (array.data + offset).copy_to_host_async(target.ctypes.data, target.nbytes, stream)

    def synchronize(self) -> None:
        self._device.synchronize()

    def compile(self, body: Callable[..., None], arguments: Any) -> Loop:
        from herds_server.devices.grid import compile_grid, cuda

        launch = compile_grid(body, arguments)

        def view(value: Any) -> Any:
            # Both libraries use one stream, so the host need not wait.
            is_array = isinstance(value, cupy.ndarray)
            return cuda.as_cuda_array(value, sync=False) if is_array else value

        return lambda count, values: launch(count, tuple(map(view, values)))
