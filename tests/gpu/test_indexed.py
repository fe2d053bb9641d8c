"""`herds.indexed`, compiled for the CPU, and as a CUDA grid on the device."""

import math
import sys

import numpy as np
import pytest

import herds
from tests.gpu.tools import Counts

DEVICES = ["cpu", "gpu"]


def add(i, a, b, out):
    out[i] = a[i] + b[i]


def compilations():
    return sys.modules["herds.indexing"]._compiled.cache_info().misses


@pytest.mark.parametrize("device", DEVICES)
def test_one_function_runs_on_either_device_and_is_compiled_once(gpus, ns, device):
    def run(version, length):
        x = gpus.put((ns, 0, f"{version} in"), np.arange(length))
        kernel = herds.indexed(add, length, np.int64)
        return gpus.fetch(gpus.transform((ns, 0, version), kernel, [x, x], device=device)).tolist()

    assert run(0, 5) == [0, 2, 4, 6, 8]
    before = gpus.fetch(gpus.transform((ns, 0, "before"), compilations))
    assert (run(1, 300), run(2, 0)) == (list(range(0, 600, 2)), [])
    assert gpus.fetch(gpus.transform((ns, 0, "after"), compilations)) == before > 0


@pytest.mark.parametrize("device", DEVICES)
def test_rows_numbers_and_closures(gpus, ns, device):
    def roots(shift):
        def body(i, x, scale, out):
            for j in range(1, x.shape[1]):
                out[i, j] = math.sqrt(x[i, j]) * scale + shift

        return herds.indexed(body, lambda x, scale: x.shape, np.float32)

    x = gpus.put((ns, 0, 0), np.array([[1.0, 4.0], [9.0, 16.0]]))
    for shift in (1, 2):
        key = gpus.transform((ns, 0, shift), roots(shift), [x], args=[10], device=device)
        expected = np.array([[0, 20 + shift], [0, 40 + shift]], np.float32)
        np.testing.assert_array_equal(gpus.fetch(key), expected, strict=True)


def test_a_chain_of_indexed_kernels_stays_on_the_device(gpus, ns):
    counts, last = Counts(gpus), gpus.put((ns, 0, 0), np.ones(3, np.int64))
    for step in range(1, 4):
        last = gpus.transform((ns, 0, step), herds.indexed(add, 3, int), [last, last], device="gpu")
    assert gpus.fetch(last).tolist() == [8, 8, 8]
    assert counts("uploads", "downloads", "waits") == (1, 1, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_an_input_cannot_be_assigned_to(gpus, ns, device):
    def vandal(i, x, out):
        x[i] = 0

    x = gpus.put((ns, 0, 0), np.ones(2))
    with pytest.raises(herds.TransformError, match=r"(?s)vandal.*(readonly|read-only)"):
        gpus.fetch(gpus.transform((ns, 0, 1), herds.indexed(vandal, 2, float), [x], device=device))


def test_on_the_cpu_an_index_out_of_bounds_is_an_error(gpus, ns):
    x = gpus.put((ns, 0, 0), np.arange(4))
    with pytest.raises(herds.TransformError, match=r"(?s)^add, computing.*IndexError"):
        gpus.fetch(gpus.transform((ns, 0, 1), herds.indexed(add, 5, int), [x, x]))


@pytest.mark.parametrize(
    ("call", "kind", "complaint"),
    [
        (lambda: herds.indexed(np.add, 1, int), TypeError, "a Python function"),
        (lambda: herds.indexed(add, (), int), ValueError, "one or more lengths"),
        (lambda: herds.indexed(add, -1, int), ValueError, "none negative"),
        (lambda: herds.indexed(add, 1, str), TypeError, "array of numbers"),
        (lambda: herds.indexed(add, 1, int)(np.ones(1)), TypeError, "i, 1 inputs and out"),
        (lambda: herds.indexed(add, 1, int)([1], [2]), TypeError, r"not \[1\]"),
    ],
)
def test_bad_arguments_are_named(call, kind, complaint):
    with pytest.raises(kind, match=complaint):
        call()
