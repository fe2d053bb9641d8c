"""NVIDIA GPUs, through CuPy."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import runtime

from herds.device import Loop
from herds_proto.errors import DeviceUnavailable
from herds_server.devices.interface import DeviceArray, Pinned, Seat, Stream

_CONTEXT_EVENTS_VERSION_MIN = 12050  # CUDA 12.5, which is driver 555.
_ONE_REFERENCE = 2  # `getrefcount` counts its argument too.


class _Event:
    """Handles are used again, and never destroyed as CuPy's are.

    An event dies on any thread. A CUDA call on one that has chosen no device opens GPU 0.
    """

    __slots__ = ("_spares", "ptr")

    def __init__(self, ptr: int, spares: list[int]) -> None:
        self.ptr, self._spares = ptr, spares

    def synchronize(self) -> None:
        runtime.eventSynchronize(self.ptr)

    def __del__(self) -> None:
        self._spares.append(self.ptr)


class Cuda:
    xp: Any = cupy
    # The default stream, which numba and CUDA's libraries use too unless they are told otherwise.
    main: Stream = cupy.cuda.Stream.null

    def __init__(self, seat: Seat, ordinal: int | None = None) -> None:
        count = runtime.getDeviceCount()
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
        self._context = cupy.cuda.driver.ctxGetCurrent()
        self._has_context_events: bool = runtime.driverGetVersion() >= _CONTEXT_EVENTS_VERSION_MIN
        self._spare_events: list[int] = []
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

    def record(self, stream: Any) -> _Event:
        event = self._new_event()
        runtime.eventRecord(event.ptr, stream.ptr)
        return event

    def fork(self) -> bool:
        event = self.record(self.main)
        return self._has_context_events and _ok(driver.cuCtxWaitEvent(self._context, event.ptr))

    def join(self) -> bool:
        event = self._new_event()
        if self._has_context_events and _ok(driver.cuCtxRecordEvent(self._context, event.ptr)):
            self.main.wait_event(event)
            return True
        return False

    def owns(self, array: DeviceArray) -> bool:
        # An array from `as_strided`, DLPack or a pointer shares memory, and yet has no base.
        return (
            array.base is None
            and type(array.data.mem) is cupy.cuda.memory.PooledMemory
            and sys.getrefcount(array.data) == sys.getrefcount(array.data.mem) == _ONE_REFERENCE
        )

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

    def _new_event(self) -> _Event:
        try:
            ptr = self._spare_events.pop()
        except IndexError:
            ptr = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        return _Event(ptr, self._spare_events)


def _ok(returned: tuple[int]) -> bool:
    return bool(returned[0] == driver.CUresult.CUDA_SUCCESS)
