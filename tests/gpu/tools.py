"""What the tests need of either device, in the test's process and inside kernels."""

import os
from pathlib import Path

import msgspec

import herds

DOUBLE = "tests.gpu.double:Double"
DEVICE = os.environ.get("HERDS_TEST_DEVICE", DOUBLE)
ROOT = Path(__file__).parents[2]


def environment(capacity_bytes=1 << 30):
    return {
        "PYTHONPATH": str(ROOT),
        "DOUBLE_CAPACITY": str(capacity_bytes),
        "CUPY_GPU_MEMORY_LIMIT": str(capacity_bytes),
    }


class Counts:
    """How much a PE's counters have grown since this was made."""

    def __init__(self, cluster, pe=0):
        self._read = lambda: msgspec.structs.asdict(cluster.status()[pe].gpu)
        self._start = self._read()

    def __call__(self, *names):
        now = self._read()
        return tuple(now[name] - self._start[name] for name in names)


def is_on_device(value):
    xp = herds.context().xp
    return xp.__name__ != "numpy" and isinstance(value, xp.ndarray)


def ruin_the_context():
    """Launch a kernel that writes to a wild address. Nothing is raised yet."""
    xp = herds.context().xp
    if xp.__name__ == "double":
        return xp.fault()
    source = 'extern "C" __global__ void wild() { *(volatile int*)8 = 1; }'
    return xp.RawKernel(source, "wild")((1,), (1,), ())


def alias(array):
    """Another array on the same memory, which does not name this one as its base."""
    xp = herds.context().xp
    if xp.__name__ == "double":
        return xp.alias(array)
    return xp.ndarray(array.shape, array.dtype, array.data)


def dawdle():
    """Keep the current stream busy for tens of milliseconds, so that a race is lost."""
    xp = herds.context().xp
    if xp.__name__ != "double":
        spin = "for (long long start = clock64(); clock64() - start < 100000000;);"
        xp.RawKernel(f'extern "C" __global__ void spin() {{ {spin} }}', "spin")((1,), (1,), ())


def has_fences():
    return herds.context().device.join()


def used_bytes():
    xp = herds.context().xp
    return xp.used_bytes() if xp.__name__ == "double" else xp.get_default_memory_pool().used_bytes()
