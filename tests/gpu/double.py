"""An accelerator that is NumPy underneath, and refuses all that a real one might get wrong.

    HERDS_DEVICE=tests.gpu.double:Double PYTHONPATH=. python examples/kmeans.py

Each stream, and the host, has a vector clock: how much of every stream's work it knows to be done.
Touching memory that another stream may still be using raises `Misuse`. Work is computed at once,
but nothing shows early: a copy to the host lands when the host has waited for it, and a fault
surfaces in some later call. `xp.fault()` injects one, and `DOUBLE_CAPACITY` sets the memory's size.
"""

import os
import sys
import threading
import weakref

import numpy as np

_GARBAGE = 0xAB
_LAUNCHES_BEFORE_A_FAULT_SHOWS = 3
_METHODS = {
    "all",
    "any",
    "argmin",
    "astype",
    "copy",
    "max",
    "mean",
    "min",
    "reshape",
    "sum",
    "view",
}


class Misuse(Exception):
    """On real hardware this would be a race, or an error."""


class IllegalAddress(RuntimeError):
    pass


class Chip:
    """The process's one device."""

    def __init__(self):
        self.capacity_bytes = int(os.environ.get("DOUBLE_CAPACITY", 1 << 30))
        self.used_bytes = 0
        self.make_room = lambda nbytes: False
        self.lock = threading.RLock()
        self.thread = threading.local()
        self.streams = []
        self.host = {}
        self.floor = {}  # What all later work waits for, whatever its stream.
        self.in_flight = []  # Copies, as (stream, tick, pinned memory, what to do at their end).
        self.pinned = []
        self.launches_until_fault = None

    @property
    def stream(self):
        return getattr(self.thread, "stream", MAIN)

    def launch(self, stream, reads=(), writes=()):
        if not getattr(self.thread, "active", False):
            raise Misuse("this thread has not made the device current")
        with self.lock:
            if self.launches_until_fault is not None:
                self.launches_until_fault -= 1
                if self.launches_until_fault < 0:
                    self.raise_fault()
            _merge(stream.clock, self.host)
            _merge(stream.clock, self.floor)
            for block in (*reads, *writes):
                earlier = block.written | block.read if block in writes else block.written
                if not all(stream.clock.get(other, 0) >= tick for other, tick in earlier.items()):
                    raise Misuse("another stream may still be using this memory")
            tick = stream.clock[stream] = stream.clock.get(stream, 0) + 1
            for block in reads:
                block.read[stream] = tick
            for block in writes:
                block.written, block.read = {stream: tick}, {}
            return tick

    def copy(self, stream, pinned, at_end, **access):
        if not any(np.shares_memory(pinned, memory) for memory in self.pinned):
            raise Misuse("an asynchronous copy needs pinned memory")
        if stream is MAIN:
            raise Misuse("a copy on the main stream holds up the kernels")
        with self.lock:
            for other, _, busy, _ in self.in_flight:
                if other is not stream and np.shares_memory(pinned, busy):
                    raise Misuse("two streams use this pinned memory at once")
            self.in_flight.append((stream, self.launch(stream, **access), pinned, at_end))

    def wait(self, clock):
        with self.lock:
            self.raise_fault()
            _merge(self.host, clock)
            copies, self.in_flight = self.in_flight, []
            for copy in copies:
                stream, tick, _, at_end = copy
                if self.host.get(stream, 0) >= tick:
                    at_end()
                else:
                    self.in_flight.append(copy)

    def raise_fault(self):
        if self.launches_until_fault is not None:
            raise IllegalAddress("an illegal memory access was encountered")


def _merge(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Stream:
    def __init__(self, non_blocking=True):
        self.clock = {}
        CHIP.streams.append(self)

    def use(self):
        CHIP.thread.stream = self

    def wait_event(self, event):
        with CHIP.lock:
            _merge(self.clock, event.clock)

    def synchronize(self):
        Event(self).synchronize()

    def __enter__(self):
        self._previous = CHIP.stream
        self.use()

    def __exit__(self, *_):
        self._previous.use()


class Event:
    def __init__(self, stream):
        with CHIP.lock:
            self.clock = dict(stream.clock)

    def synchronize(self):
        CHIP.wait(self.clock)


CHIP = Chip()
MAIN = Stream()


class Block:
    """An allocation. As with a pool, earlier work on the current stream may still be using it."""

    def __init__(self, nbytes):
        while CHIP.used_bytes + nbytes > CHIP.capacity_bytes:
            if not CHIP.make_room(nbytes):
                raise MemoryError(f"out of memory allocating {nbytes:,} bytes")
        _account(nbytes)
        weakref.finalize(self, _account, -nbytes)
        self.read = {}
        self.written = {CHIP.stream: CHIP.launch(CHIP.stream)}


def _account(nbytes):
    with CHIP.lock:
        CHIP.used_bytes += nbytes


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    """Like CuPy's, it has no read-only flag, and does not mix with NumPy's."""

    def __init__(self, data, base=None):
        self._data, self.base = data, base
        self._block = Block(data.nbytes) if base is None else base._block

    def __getattr__(self, name):
        if name in ("dtype", "flags", "nbytes", "ndim", "shape", "size"):
            return getattr(self._data, name)
        if name == "T":
            return _run(np.transpose, self)
        if name in _METHODS:
            return lambda *args, **named: _run(getattr(np.ndarray, name), self, *args, **named)
        raise AttributeError(name)

    def __array__(self, *args, **kwargs):
        raise TypeError("the host cannot read device memory")

    def __reduce__(self):
        raise Misuse("this pickle would need a device to load")

    def __array_ufunc__(self, ufunc, method, *args, **named):
        writes = args[:1] if method == "at" else named.get("out", ())
        return _run(getattr(ufunc, method), *args, _writes=writes, **named)

    def __array_function__(self, function, types, args, named):
        return _run(function, *args, **named)

    def __getitem__(self, where):
        if type(where) is slice:  # A view, for which no kernel is launched.
            return ndarray(self._data[where], self if self.base is None else self.base)
        return _run(np.ndarray.__getitem__, self, where)

    def __setitem__(self, where, value):
        _run(np.ndarray.__setitem__, self, where, value, _writes=[self])

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def item(self):
        CHIP.launch(CHIP.stream, reads=[self._block])
        CHIP.stream.synchronize()
        return self._data.item()

    def __bool__(self):
        return bool(self.item())

    def __int__(self):
        return int(self.item())

    def __float__(self):
        return float(self.item())


def _run(function, *args, _writes=(), **named):
    operands = []
    args, values = _unwrapped(args, operands), _unwrapped([*named.values()], operands)
    CHIP.launch(CHIP.stream, [a._block for a in operands], [a._block for a in _writes])
    result = function(*args, **dict(zip(named, values, strict=True)))
    if not isinstance(result, np.ndarray | np.generic):
        return result
    for operand in operands:
        if result is operand._data:
            return operand
        if np.may_share_memory(result, operand._data):
            return ndarray(result, operand if operand.base is None else operand.base)
    return ndarray(np.asarray(result))


def _unwrapped(value, operands):
    if type(value) in (tuple, list):
        return type(value)(_unwrapped(item, operands) for item in value)
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) is ndarray:
        operands.append(value)
        return value._data
    return value


class Xp:
    __name__ = "double"
    ndarray = ndarray
    Stream = Stream

    def __getattr__(self, name):
        found = getattr(np, name)
        if isinstance(found, type) or not callable(found):
            return found
        return lambda *args, **named: _run(found, *args, **named)

    def empty(self, shape, dtype):
        data = np.empty(shape, dtype)
        _bytes_of(data)[:] = _GARBAGE
        return ndarray(data)

    def asarray(self, value, **named):
        if type(value) is ndarray:
            return _run(np.asarray, value, **named)
        return ndarray(np.array(value, **named))

    def alias(self, array):
        alias = ndarray(array._data, array)
        alias.base = None
        return alias

    def fault(self):
        CHIP.launches_until_fault = _LAUNCHES_BEFORE_A_FAULT_SHOWS

    def used_bytes(self):
        return CHIP.used_bytes


def _bytes_of(data):
    if not data.flags.c_contiguous:
        raise Misuse("a raw copy ignores strides")
    return data.reshape(-1).view(np.uint8)


class Double:
    xp = Xp()
    main = MAIN
    capacity_bytes = CHIP.capacity_bytes
    new_stream = Stream
    record = Event

    def __init__(self, seat):
        self.name = f"double:{seat.local_rank}"
        os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
        self.activate()

    def activate(self):
        CHIP.thread.active = True

    def when_full(self, make_room):
        CHIP.make_room = make_room

    def fork(self):
        with CHIP.lock:
            _merge(CHIP.floor, MAIN.clock)
        return True

    def join(self):
        for stream in list(CHIP.streams):
            MAIN.wait_event(Event(stream))
        return True

    def owns(self, array):
        return array.base is None and sys.getrefcount(array._block) == 2

    def pin(self, nbytes):
        CHIP.pinned.append(np.full(nbytes, _GARBAGE, np.uint8))
        return CHIP.pinned[-1]

    def copy_in(self, array, offset, source, stream):
        sent = source.copy()

        def check():
            if not np.array_equal(source, sent):
                raise Misuse("pinned memory was written while the device was reading it")

        CHIP.copy(stream, source, check, writes=[array._block])
        _bytes_of(array._data)[offset : offset + len(source)] = source

    def copy_out(self, array, offset, target, stream):
        content = _bytes_of(array._data)[offset : offset + len(target)].copy()
        CHIP.copy(stream, target, lambda: np.copyto(target, content), reads=[array._block])
        target[:] = _GARBAGE

    def synchronize(self):
        for stream in list(CHIP.streams):
            stream.synchronize()

    def compile(self, body, arguments):
        """The real grid, under numba's simulator."""
        from herds_server.devices.grid import compile_grid

        launch = compile_grid(body, arguments)

        def simulate(count, *values):
            views = [v.view() if isinstance(v, np.ndarray) else v for v in values]
            for view, kind in zip(views, arguments, strict=True):
                if isinstance(view, np.ndarray):
                    view.flags.writeable = kind.mutable
            launch(count, tuple(views))

        return lambda count, values: _run(simulate, count, *values, _writes=values[-1:])


class Unfenced(Double):
    """As under a driver older than CUDA 12.5."""

    def fork(self):
        return False

    join = fork
