"""Values never change, and come back as they went in, wherever they have been."""

import collections
import dataclasses
import operator

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import herds

SMALL, LARGE = 6, 600_000  # Elements: in a message, and in a file.


@dataclasses.dataclass
class Point:
    x: int


def grid(size):
    return np.arange(size).reshape(2, 3, -1)


ARRAYS = {
    "transposed": lambda n: grid(n).transpose(1, 2, 0),
    "fortran": lambda n: np.asfortranarray(grid(n)),
    "stepped": lambda n: np.arange(2 * n)[::2],
    "reversed": lambda n: np.arange(n)[::-1],
    "broadcast": lambda n: np.broadcast_to(np.arange(3), (n, 3)),
    "0-d": lambda n: np.array(1.5, "f2"),
    "empty": lambda n: np.empty((n, 0), "i1"),
    "big-endian": lambda n: np.arange(n, dtype=">i4"),
    "structured": lambda n: np.ones(n, [("a", "i1"), ("b", "f8", 2), ("c", "U2")]),
    "datetime": lambda n: np.arange(n).astype("M8[ms]"),
    "object": lambda n: np.array([None, "a", (1, 2)] * (n // 30 + 1), object),
    "masked": lambda n: np.ma.masked_less(np.arange(n), 2),
}


def round_trip(cluster, ns, value):
    """Client, node, kernel, peer, kernel, client; as an input, an argument and a capture."""
    first = cluster.transform((ns, 1, 0), lambda x: x, [cluster.put((ns, 0, 0), value)])
    as_input = cluster.transform((ns, 2, 0), lambda x: x, [first])
    as_argument = cluster.transform((ns, 0, 1), lambda x: x, args=[value])
    as_capture = cluster.transform((ns, 1, 1), lambda: value)
    values = cluster.fetch([as_input, as_argument, as_capture])
    values.append(cluster.run(lambda ctx, x: ctx.broadcast(x), value)[1])
    cluster.drop(ns)
    assert {type(copy) for copy in values} == {type(value)}
    return values


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("layout", ARRAYS)
def test_arrays_keep_their_type_dtype_shape_and_content(cluster, ns, layout, size):
    array = ARRAYS[layout](size)
    for copy in round_trip(cluster, ns, array):
        assert (copy.dtype, copy.shape) == (array.dtype, array.shape)
        assert np.array_equal(copy, array)
        assert np.array_equal(np.ma.getmask(copy), np.ma.getmask(array))


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, -0.0, 2**64, 1j, "\ud800", "", bytearray(b"a"), np.float32(1), np.str_("a")),
        *(
            (1, [2]),
            {1: {"a"}},
            collections.OrderedDict(a=1),
            Point(1),
            range(3),
            herds.Key(1, 2, 3),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_objects_keep_their_type(cluster, ns, value):
    assert list(map(repr, round_trip(cluster, ns, value))) == [repr(value)] * 4


def test_scipy_and_pandas_objects(cluster, ns):
    matrix = scipy.sparse.random_array((300, 300), density=0.5, format="csr", rng=1)
    assert all((copy != matrix).nnz == 0 for copy in round_trip(cluster, ns, matrix))
    frame = pd.DataFrame({"n": [1, 2], "s": ["a", None], "t": pd.to_datetime([0, 1], utc=True)})
    source = cluster.put((ns, 0, 0), frame)
    pd.testing.assert_frame_equal(cluster.fetch(cluster.transfer_to_remote(source, 1)), frame)


WRITES = {
    "+=": lambda value: operator.iadd(value, 1),
    "add.at": lambda value: np.add.at(value, [0], 1),
    "view": lambda value: value.view(np.uint8).fill(1),
}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("write", WRITES)
def test_no_write_reaches_a_stored_array(cluster, ns, write, size):
    write = WRITES[write]
    array = np.zeros(size)
    ref = cluster.put((ns, 0, 0), array)
    write(array)
    write(cluster.fetch(ref))
    cluster.run(lambda ctx: write(ctx.fetch(ref)) is None)

    def vandal(first, second):
        write(first)
        return second.any()

    vandals = [cluster.transform((ns, i, 1), vandal, [ref, ref]) for i in range(6)]
    assert not any(cluster.fetch(vandals))
    first, second = cluster.fetch([ref, ref])
    write(first)
    assert not second.any()
    cluster.drop(ns)


def test_no_write_reaches_a_stored_list_an_argument_or_a_capture(cluster, ns):
    items = [1]
    ref = cluster.put((ns, 0, 0), items)

    def vandal(stored, argument):
        for victim in (stored, argument, items):
            victim.append(2)
        return stored, argument, items

    handle = cluster.register(vandal)
    outs = [cluster.transform((ns, 0, i), handle, [ref], args=[items]) for i in (1, 2)]
    items.append(3)
    cluster.fetch(ref).append(4)
    assert cluster.fetch([*outs, ref]) == [([1, 2],) * 3] * 2 + [[1]]


def test_a_kernel_cannot_change_what_it_has_put_or_returned(cluster, ns):
    def reuse_buffer():
        buffer = vars(np).setdefault("_herds_test_buffer", np.zeros(LARGE))
        buffer += 1
        context = herds.context()
        context.put((ns, "copy", context.key.version), buffer)
        buffer += 1
        return buffer

    outs = [cluster.transform((ns, 0, version), reuse_buffer) for version in range(2)]
    assert [value[-1] for value in cluster.fetch(outs)] == [2, 4]
    assert [cluster.fetch((ns, "copy", version), pe=0)[-1] for version in range(2)] == [1, 3]
    cluster.drop(ns)


def test_a_value_of_2_gib_and_a_byte(cluster, ns):
    size = (2 << 30) + 1

    def make():
        array = np.zeros(size, np.uint8)
        array[[0, size // 2, -1]] = 1, 2, 3
        return array

    huge = cluster.transform((ns, 0, 0), make)
    probe = cluster.transform((ns, 1, 0), lambda x: (len(x), int(x[-1])), [huge])
    assert cluster.fetch(probe) == (size, 3)
    assert cluster.fetch(huge)[[0, 1, size // 2, -1]].tolist() == [1, 0, 2, 3]
    cluster.drop(ns)


def test_200_mb_in_a_closure(cluster, ns):
    table = np.arange(25_000_000)
    assert cluster.fetch(cluster.transform((ns, 0, 0), lambda: int(table[-1]))) == len(table) - 1
    cluster.drop(ns)
