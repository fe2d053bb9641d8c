import collections
import dataclasses
import datetime
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from herds_proto.values import Codec, FileStore, Large, Packed, fingerprint, freeze, same, thaw

PADDED = np.dtype([("tag", "u1"), ("x", "f8"), ("pair", "i2", (2,))], align=True)
FILES = FileStore(None)
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@dataclasses.dataclass
class Box:
    content: Any


def arrays_of(n):
    grid = np.arange(n * 6.0).reshape(n, 6)
    return {
        "plain": grid,
        "transposed": grid.T,
        "stepped": grid[::2, ::2],
        "reversed": grid[::-1],
        "broadcast": np.broadcast_to(np.arange(6), (n, 6)),
        "big-endian": grid.astype(">i4"),
        "datetime": np.arange(n).astype("M8[ms]"),
        "text": np.arange(n).astype("U7"),
        "padded": np.ones(n, PADDED),
        "titled": np.ones(n, [(("title", "é"), "i8"), ("inner", PADDED)]),
        "metadata": np.ones(n, np.dtype("i8", metadata={"unit": "m"})),
        "objects": np.array([{"a": 1}, None] * n),
        "strings": np.array(["a", "bc"] * n, np.dtypes.StringDType()),
        "0-d": np.array(2.5),
        "empty": np.empty((0, 3), "f4"),
        "no fields": np.empty(3, []),
    }


@pytest.mark.parametrize("n", [4, 50_000])
@pytest.mark.parametrize("name", arrays_of(1))
@pytest.mark.parametrize("nested", [False, True])
def test_arrays_come_back_alike_writable_and_aligned(tmp_path, n, name, nested):
    array = arrays_of(n)[name]
    copy = thaw(freeze([b"x", array] if nested else array, FileStore(tmp_path)))
    copy = copy[1] if nested else copy
    assert type(copy) is np.ndarray
    assert (repr(copy.dtype), copy.dtype.metadata) == (repr(array.dtype), array.dtype.metadata)
    assert np.array_equal(copy, array)
    assert copy.flags.writeable and copy.flags.aligned


@pytest.mark.parametrize(
    "value",
    [
        *(2**63, -(2**63) - 1, 1 + 2j, "é" * 300, "\ud800", b"\0" * 257, bytearray(b"ab")),
        *(np.float32(1.5), np.bool_(True), np.str_("a\0"), np.bytes_(b"a\0"), np.str_("")),
        *(np.datetime64("2020-01-01"), np.ones(1, PADDED)[0], np.longdouble(1) / 3),
        *([], (1, [2]), {1: {2}}, collections.Counter("aab"), datetime.date(2020, 1, 1), Box(1)),
        pytest.param(b"ab" * 2**20, id="big bytes"),
        pytest.param("é" * 2**20, id="big str"),
        pytest.param({"a": bytearray(2**20)}, id="big bytearray"),
    ],
    ids=ascii,
)
def test_other_values_come_back_alike(value):
    stored = freeze(value, FILES)
    assert type(stored) in (Packed, Large)
    assert type(thaw(stored)) is type(value)
    assert thaw(stored) == value


def test_small_immutable_values_are_their_own_stored_form():
    for value in (None, True, 0.5, 2**63 - 1, -(2**63), "é" * 256, b"x" * 256):
        assert freeze(value, FILES) is value


def test_library_objects_and_closures_come_back():
    frame = pd.DataFrame({"a": [1.0, None], "b": ["x", None], "t": pd.to_datetime([0, 1])})
    matrix = scipy.sparse.random_array((9, 9), density=0.3, format="csr", rng=1)
    masked = np.ma.array([1, 2], mask=[0, 1])
    pd.testing.assert_frame_equal(thaw(freeze(frame, FILES)), frame)
    assert (thaw(freeze(matrix, FILES)) != matrix).nnz == 0
    assert thaw(freeze(masked, FILES)).tolist() == [1, None]
    assert thaw(freeze([lambda: masked[0]], FILES))[0]() == 1


def test_a_value_carries_the_class_from_the_users_own_module(tmp_path):
    (tmp_path / "shapes.py").write_text("class Square:\n    def area(self): return 4\n")
    prelude = "import sys; from herds_proto.values import *; "
    write = (
        "from shapes import *; sys.stdout.buffer.write(freeze(Square(), FileStore(None)).read())"
    )
    read = "print(thaw(Packed(sys.stdin.buffer.read())).area())"
    data = subprocess.check_output([sys.executable, "-c", prelude + write], cwd=tmp_path)
    assert subprocess.check_output([sys.executable, "-c", prelude + read], input=data) == b"4\n"


@pytest.mark.parametrize("n", [4, 50_000, 500_000])
@pytest.mark.parametrize("boxed", [False, True])
@pytest.mark.parametrize("on_node", [False, True])
def test_no_write_reaches_the_stored_value(tmp_path, n, boxed, on_node):
    array = np.zeros(n)
    stored = freeze(Box(array) if boxed else array, FileStore(tmp_path if on_node else None))
    array += 1
    for _ in range(2):
        copy = thaw(stored).content if boxed else thaw(stored)
        assert not copy.any()
        np.add.at(copy, [0, n - 1], 1)


def test_renaming_a_thawed_records_fields_changes_no_other():
    stored = freeze(np.ones(2, [("a", "i4")]), FILES)
    thaw(stored).dtype.names = ("b",)
    assert thaw(stored).dtype.names == ("a",)


@pytest.mark.parametrize(
    "wrap", [lambda v: v, lambda v: {"k": [v]}, Box], ids=["bare", "in", "box"]
)
@pytest.mark.parametrize("kind", ["bytes", "array", "stepped"])
def test_freezing_makes_no_copy_in_memory(wrap, kind):
    size = 32 << 20
    bulk = bytes(size) if kind == "bytes" else np.zeros(size // 4)[:: 2 if kind == "stepped" else 1]
    tracemalloc.start()
    try:
        freeze(wrap(bulk), FILES)
        assert tracemalloc.get_traced_memory()[1] < size // 4
    finally:
        tracemalloc.stop()


def test_bad_values_are_refused_by_cause():
    with pytest.raises(TypeError, match=r"cannot store this list.*lock"):
        freeze([threading.Lock()], FILES)
    endless = np.broadcast_to(0.0, (1 << 40,))
    for value in (endless, [endless]):
        with pytest.raises(ValueError, match="1 TiB"):
            freeze(value, FILES)


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (np.array([1, 2], "<i2"), b'A\x10\0\0\0["<i2",[2]]\1\0\2\0'),
        (np.uint8(7), b'G\x10\0\0\0["|u1",[]] \7'),
        (2**64, b"I" + bytes(8) + b"\1"),
        ("\ud800", b"S\xed\xa0\x80"),
        (2j, b"C" + bytes(15) + b"\x40"),
    ],
    ids=ascii,
)
def test_the_layout_is_the_documented_one(value, data):
    assert freeze(value, FILES).read() == data


def with_dirty_padding(array):
    dirty = np.full(array.nbytes, 0xAB, np.uint8).view(array.dtype)
    for name in array.dtype.names:
        dirty[name] = array[name]
    return dirty


@pytest.mark.parametrize("n", [2, 100_000])
def test_same_is_about_values_not_bits(n):
    grid, records, nans = np.arange(n * 2.0).reshape(n, 2), np.ones(n, PADDED), np.full(n, np.nan)
    alike = [(grid, np.asfortranarray(grid)), (records, with_dirty_padding(records))]
    alike += [(nans, -nans), (np.nan, np.nan), (complex(np.nan, 0.0), complex(np.nan, -0.0))]
    unlike = [(grid, grid.reshape(2, n, 1)), (grid, grid.astype("f4")), (grid, grid + 1)]
    unlike += [(1, 1.0), (1, True), (1.0, np.float64(1)), (np.float64(1), np.array(1.0))]
    unlike += [(nans + 1j, np.full(n, complex(np.nan, 2))), ("a" * 300, b"a" * 300), ([1], [2])]
    for pairs, expected in ((alike, True), (unlike, False)):
        for pair in pairs:
            a, b = (freeze(value, FILES) for value in pair)
            assert same(a, b) is expected
            assert same([0, a], [0, b]) is expected
    assert not same([1], [1, 1])


def test_an_instance_carries_its_class_as_that_is_now():
    class Shape:
        sides = 3

        def __call__(self):
            return self.sides

        count = lambda self: self.sides  # noqa: E731

    def called_elsewhere(value):
        script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
        pickled = freeze(value, FILES).read()[1:]
        return int(subprocess.check_output([sys.executable, "-c", script], input=pickled))

    assert type(thaw(freeze(Shape(), FILES))) is Shape
    Shape.sides = 4
    assert [called_elsewhere(Shape()), called_elsewhere(Shape().count)] == [4, 4]


def test_same_never_unpickles():
    assert not same(Packed(b"Pnot a pickle"), Packed(b"Pnor is this!"))


@quick
@given(hnp.arrays(hnp.nested_dtypes(max_leaves=4), hnp.array_shapes(min_dims=0, min_side=0)))
def test_any_plain_array_survives_without_pickle(array):
    stored = freeze(array, FILES)
    assert stored.read()[:1] == b"A"
    copy = thaw(stored)
    assert (copy.dtype, copy.shape) == (array.dtype, array.shape)
    assert fingerprint(copy) == fingerprint(array.copy("F"))


def ring(*contents):
    boxes = [Box([content]) for content in contents]
    for i, box in enumerate(boxes):
        box.content += [boxes[i - 1], boxes[(i + 1) % len(boxes)]]
    return boxes[0]


def test_equal_values_share_a_fingerprint():
    shared, records, grid = [1], np.ones(3, PADDED), np.arange(6.0).reshape(2, 3)
    thirds = np.ones(3, np.longdouble) / 3
    dirty_thirds = thirds.copy()
    if np.finfo(np.longdouble).nmant == 63:
        dirty_thirds.view(np.uint8).reshape(3, -1)[:, 10:] ^= 0xFF
    frame = pd.DataFrame({"a": [1.0, 2.0]})
    frame["b"] = [3.0, 4.0]
    csr = scipy.sparse.csr_array
    masked = [pd.arrays.IntegerArray(np.array([n]), np.array([True])) for n in (1, 2)]
    for a, b in [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (collections.defaultdict(list, a=1, b=2), collections.defaultdict(list, b=2, a=1)),
        (Box({0, 8}), Box({8, 0})),
        ([shared, shared], [[1], [1]]),
        ([np.nan, np.array([np.nan], "c8")], [-np.nan, np.array([-np.nan], "c8")]),
        (records, with_dirty_padding(records)),
        (thirds, dirty_thirds),
        (grid, np.asfortranarray(grid)),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 3], mask=[0, 1])),
        (csr(([1, 2], [0, 1], [0, 2])), csr(([2, 1], [1, 0], [0, 2]))),
        (frame, pd.DataFrame([[1.0, 3.0], [2.0, 4.0]], columns=["a", "b"])),
        (pd.Series(masked[0]), pd.Series(masked[1])),
        (ring(*range(40)), pickle.loads(pickle.dumps(ring(*range(40))))),
        ([grid, 2**70], [freeze(grid, FILES), freeze(2**70, FILES)]),
    ]:
        assert fingerprint(a) == fingerprint(b), a


def test_fingerprints_agree_across_hash_seeds():
    program = """
from herds_proto.values import fingerprint
class Tags(set): ...
words = set("the quick brown fox jumps over a lazy dog".split())
value = [words, Tags(words), dict.fromkeys(words), lambda w: w in {"a", "b", "c"} | words]
print(fingerprint(value))
"""
    run = [sys.executable, "-c", program]
    outputs = {subprocess.check_output(run, env=os.environ | {"PYTHONHASHSEED": s}) for s in "12"}
    assert len(outputs) == 1


def test_unequal_values_differ_in_fingerprint():
    values = [0, 0.0, -0.0, False, None, "", b"", "0", [], (), {}, set(), [[]], [0], [0, 1], [1, 0]]
    values += [{0: 1}, {1: 0}, {(0, 1)}, Box(0), Box(1), np.int64(0), np.array(0), np.array([0])]
    values += [np.array([0], object), np.str_("a"), np.str_("b"), int, float, np.add, np.multiply]
    values += [collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)]
    values += [ring(*range(9)), ring(*range(4), -1, *range(5, 9)), lambda: 1, lambda: 2]
    values += [pd.Series(["a", None]), pd.Series([None, "a"]), pd.Series(["a", None], index=[1, 2])]
    assert len({fingerprint(value) for value in values}) == len(values)


@pytest.mark.parametrize("dtype", ["i8", "f4", "c16", "M8[s]", "S3", "?", "i2,f8"])
@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: Box({"k": [a]})])
def test_every_flipped_bit_changes_the_fingerprint(dtype, wrap):
    array = np.zeros(2, dtype)
    raw, seen = array.view(np.uint8), {fingerprint(wrap(array))}
    for bit in range(array.nbytes * 8):
        raw[bit // 8] ^= 1 << bit % 8
        seen.add(fingerprint(wrap(array)))
        raw[bit // 8] ^= 1 << bit % 8
    assert len(seen) == 1 + array.nbytes * 8


def test_a_flipped_sparse_index_is_caught_without_a_crash():
    matrix = scipy.sparse.csr_array(np.eye(3))
    before = fingerprint(matrix)
    matrix.indptr[1] ^= 1 << 30
    assert fingerprint(matrix) != before


def test_fingerprint_takes_any_depth_and_any_sharing():
    deep = []
    for _ in range(5_000):
        deep = [deep, deep]
    assert fingerprint(deep) != fingerprint(deep[0])


class Message(msgspec.Struct, array_like=True):
    value: Any


def test_codec_carries_stored_values_and_lists_the_large(tmp_path):
    large = freeze(np.ones(1 << 16), FILES)
    bundle = [None, 1, "a", b"b", freeze([1], FILES), [large, large]]
    data, mentioned = Codec(FILES).encode(Message(bundle))
    assert mentioned == [large]
    node = FileStore(tmp_path)
    decode = Codec(node).decoder(Message)
    message, (arrived,) = decode(memoryview(data))
    assert message.value == bundle
    assert arrived is node.get(large.digest, large.nbytes) and not arrived.present
    assert decode(msgspec.msgpack.encode([1])) == (Message(1), [])


@pytest.mark.parametrize(
    ("code", "data"),
    [
        (9, b"B"),
        (1, b""),
        (1, b"?"),
        (1, b"S\xff"),
        (1, b"Q\xff\xff\xff\xff"),
        (1, b'A\x10\0\0\0["<i2",[2]]\1'),
        (1, b'A\x10\0\0\0["O",[1]]  ' + bytes(8)),
        (2, b"../../etc/passwd"),
        (2, bytes(16) + b"\xff" * 8),
    ],
)
def test_a_malformed_extension_is_a_validation_error(code, data):
    with pytest.raises(msgspec.ValidationError):
        Codec(FILES).decoder(Any)(msgspec.msgpack.encode(msgspec.msgpack.Ext(code, data)))


@quick
@given(st.sampled_from([np.ones(2, PADDED), np.ones(2), [np.ones(2)]]), st.data())
def test_a_damaged_packed_is_refused_or_safe_to_compare(value, data):
    good = freeze(value, FILES)
    damaged = bytearray(good.read())
    damaged[data.draw(st.integers(0, good.nbytes - 1))] = data.draw(st.integers(0, 255))
    codec = Codec(FILES)
    try:
        decoded, _ = codec.decoder(Any)(codec.encode(Packed(bytes(damaged)))[0])
    except msgspec.ValidationError:
        return
    assert same(decoded, good) == same(good, decoded)


def test_a_python_without_memfd_create_stores_large_values(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # As conda's are built.
    assert thaw(freeze(np.arange(1 << 17), FILES))[-1] == (1 << 17) - 1
