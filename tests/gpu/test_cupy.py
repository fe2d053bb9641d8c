"""What needs the `cuda12` or `cuda13` extra. Only the tests marked so need a GPU too."""

import importlib
import pickle

import numpy as np
import pytest

from herds_proto.code import capture
from herds_proto.pickling import dumps
from herds_server.devices.readers import only_reads
from tests.gpu.tools import DEVICE

cupy = pytest.importorskip("cupy")
Cuda = importlib.import_module("herds_server.devices.cuda").Cuda
needs_gpu = pytest.mark.skipif(not DEVICE.startswith("cuda:"), reason="run `make test-gpu`")

SHIFT = cupy.ElementwiseKernel("T x, raw float64 by", "T y", "y = x + by[0]", "shift")
CLEAR = cupy.RawKernel('extern "C" __global__ void clear(double* x) { x[0] = 0; }', "clear")


def test_kernels_travel_as_their_source():
    original = cupy.ElementwiseKernel(
        "T x, raw _non_const int8 y", "T z", "z = f(x)", "k", preamble="#define f", options=("-DA",)
    )
    identity, _ = capture(original)
    original._elementwise_kernel_memo[0] = (compiled for compiled in ())  # This will not pickle.
    assert capture(original)[0] == identity
    copy = pickle.loads(dumps(original))
    for name in ("params", "operation", "name", "preamble", "kwargs", "return_tuple"):
        assert getattr(copy, name) == getattr(original, name)
    assert pickle.loads(dumps(cupy.add)) is cupy.add


def test_cupys_ufuncs_are_trusted_and_no_cuda_c_is():
    vandal = cupy.ElementwiseKernel("T x", "T y", "y = (T&)x = 0")
    assert only_reads(cupy.negative, [1], Cuda)
    assert not only_reads(cupy.negative, [1, 2], Cuda)
    assert not only_reads(vandal, [1], Cuda)


def test_an_array_without_a_base_may_still_share_its_memory():
    memory, device = cupy.cuda.memory, Cuda.__new__(Cuda)  # All this needs no GPU.
    pooled = memory.PooledMemory.__new__(memory.PooledMemory)
    array = cupy.ndarray(0, float, memory.MemoryPointer(pooled, 0))
    del pooled
    assert device.owns(array)
    for pointer in (lambda: array.data, lambda: array.data + 0):
        alias = cupy.ndarray(0, float, pointer())
        assert alias.base is None
        assert not device.owns(alias)
        del alias
    assert device.owns(array)


@needs_gpu
def test_cupys_kernels_run_and_leave_their_inputs_alone(gpus, ns):
    def clear(x):
        CLEAR((1,), (1,), (x,))
        return x

    SHIFT(cupy.ones(1), cupy.ones(1))  # Having been used here must not matter.
    x = gpus.put((ns, 0, 0), np.array([1.0, 2.0]))
    cleared = gpus.transform((ns, 0, 1), clear, [x], device="gpu")
    shifted = gpus.transform((ns, 0, 2), SHIFT, [cleared, x], device="gpu")
    total = gpus.transform((ns, 0, 3), cupy.add, [shifted, x], device="gpu")
    assert gpus.fetch(total).tolist() == [2, 5]
