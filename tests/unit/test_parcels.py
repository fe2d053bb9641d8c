import pickle
from collections import namedtuple

import numpy as np
import pytest

from herds.program.parcels import pack, unpack

Pair = namedtuple("Pair", "a b")
GRID = np.arange(12).reshape(3, 4)

ARRAYS = [
    *(GRID.astype(dtype) for dtype in ("?", "u1", ">i4", "f2", "g", "c16", "M8[s]", "U3", "O")),
    *(GRID.T, GRID[::2, 1:], GRID[:0], GRID[:, :0], np.array(5), np.broadcast_to(1.0, 3)),
    np.zeros(2, "i4,f8"),
    np.zeros(2, np.dtype("i4", metadata={"unit": "m"})),
    np.ma.masked_equal(GRID, 3),
    pickle.loads(pickle.dumps(GRID)),
]


def sent(parcel):
    return unpack([memoryview(bytes(buffer)) for buffer in pack(parcel)])


@pytest.mark.parametrize("array", ARRAYS)
def test_an_array_arrives_as_it_was(array):
    for got in sent(array), sent((1.5, (array,)))[1][0], sent((GRID, array, []))[1]:
        assert (type(got), got.shape, got.dtype) == (type(array), array.shape, array.dtype)
        assert got.dtype.metadata == array.dtype.metadata
        assert got.flags.f_contiguous or not array.flags.f_contiguous
        assert got.tolist() == array.tolist()
        assert got.flags.aligned and (got.flags.writeable or not array.flags.writeable)


@pytest.mark.parametrize(
    "parcel",
    [None, (), (True, 2**80, -0.0, "\ud800"), [1], ([(3,), "<i8"],), (np.int8(1),), {1: 2}],
)
def test_other_values_keep_their_types(parcel):
    assert repr(sent(parcel)) == repr(parcel)


def test_an_array_that_has_no_buffer_format_arrives():
    assert sent(GRID.astype(">g")).tolist() == GRID.tolist()


def test_a_named_tuple_stays_one():
    assert repr(sent((Pair(1, 2),))) == "(Pair(a=1, b=2),)"
