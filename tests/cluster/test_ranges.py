"""Ranges of keys: stored as blocks, yet each key in one is an ordinary key."""

import functools
import threading

import numpy as np
import pytest

import herds
from herds import KeyRange, Ragged, Ref
from herds.ranges import ARRAY_CHUNK_KEYS, LIST_CHUNK_KEYS


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, Ragged):
        assert_same([actual.offsets, *actual.columns], [expected.offsets, *expected.columns])
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def ragged(count, columns=1):
    offsets = np.concatenate([[0], np.cumsum(np.arange(count) % 4)])
    items = np.arange(offsets[-1], dtype=np.int32)
    return Ragged(offsets, *[items, items / 2][:columns])


def kernels_run(cluster):
    return sum(node.kernels_run for node in cluster.status())


BLOCKS = {
    "numbers": np.arange(20, dtype=np.int16),
    "rows": np.arange(60.0).reshape(20, 3),
    "records": np.array([(i, i / 2) for i in range(20)], "i4,f8"),
    "strings": np.array([f"word {i}" for i in range(20)]),
    "objects": [1, "two", None, 4.0, (5,), [6], b"7", {"8": 8}, True, np.float32(10)] * 2,
    "scalars": list(np.arange(20, dtype=np.uint8)),
    "ragged": ragged(20),
    "ragged pairs": ragged(20, columns=2),
}


@pytest.mark.parametrize("pe", [None, 1])
@pytest.mark.parametrize("indices", [range(20), range(-7, 113, 6), range(40, 0, -2)], ids=str)
@pytest.mark.parametrize("values", BLOCKS.values(), ids=BLOCKS)
def test_a_range_comes_back_whole_in_slices_and_key_by_key(cluster, ns, values, indices, pe):
    keys = KeyRange(ns, indices)
    cluster.put(keys, values, pe=pe)
    for part in (slice(None), slice(3, 17), slice(1, None, 3), slice(None, None, -1), slice(4, 5)):
        assert_same(cluster.fetch(keys[part], pe=pe), values[part])
    assert_same(cluster.fetch(list(keys), pe=pe), list(values))


def test_a_key_in_a_range_is_an_ordinary_key(cluster, ns):
    cluster.put(KeyRange(ns, range(10)), np.arange(10) * 10)
    total = cluster.transform((ns, 0, 1), lambda a, b: a + b, [(ns, 3, 0), (ns, 8, 0)])
    assert cluster.fetch(total) == 110
    assert cluster.contains((ns, 9, 0))
    assert not cluster.contains((ns, 10, 0))
    assert not cluster.contains(KeyRange(ns, range(11)))
    assert cluster.inspect((ns, 4, 0)).state == "stored"
    assert set(cluster.keys(ns)) == {
        total,
        *(Ref((ns, i, 0), i % 3) for i in range(10)),
    }


def test_single_keys_can_be_read_as_a_range(cluster, ns):
    for i in range(7):
        cluster.transform((ns, i, 0), lambda i: i * i, args=(i,))
    cluster.put(KeyRange(ns, range(7, 10)), [49, 64, 81])
    keys = KeyRange(ns, range(10))
    assert cluster.fetch(keys) == [i * i for i in range(10)]
    roots = cluster.map(KeyRange(ns, range(10), 1), np.sqrt, [keys], vectorized=True)
    assert_same(cluster.fetch(roots), np.arange(10.0))


@pytest.mark.parametrize("second", [range(9, 12), range(0, 100, 9), range(4, 5)], ids=str)
def test_an_overlap_is_refused(cluster, ns, second):
    cluster.put(KeyRange(ns, range(10)), np.arange(10))
    cluster.put(KeyRange(ns, second), np.full(len(second), -1))
    with pytest.raises(herds.DuplicateKey, match=ns):
        cluster.flush()
    assert_same(cluster.fetch(KeyRange(ns, range(10))), np.arange(10))


def test_putting_a_range_again_is_a_no_op(cluster, ns):
    for _ in range(2):
        keys = cluster.put(KeyRange(ns, range(10)), np.arange(10))
        cluster.map(KeyRange(ns, range(10), 1), abs, [keys])
    cluster.flush()


def test_a_hole_in_a_range_is_missing(cluster, ns):
    cluster.put(KeyRange(ns, range(10)), np.arange(10))
    with pytest.raises(herds.MissingKey, match=ns):
        cluster.fetch(KeyRange(ns, range(11)))
    out = cluster.map(KeyRange(ns, range(11), 1), abs, [KeyRange(ns, range(11))])
    with pytest.raises(herds.MissingKey, match=ns):
        cluster.fetch(out)
    cluster.put((ns, 10, 0), -10)
    assert cluster.fetch(out) == list(range(11))


@pytest.mark.parametrize("vectorized", [False, True])
def test_map_lines_up_ranges_wherever_they_live(cluster, ns, vectorized):
    a = cluster.put(KeyRange(ns, range(50), "a"), np.arange(50))
    b = cluster.put(KeyRange(ns, range(200, 100, -2), "b"), np.arange(50) * 100, pe=2)
    scale = cluster.put((ns, 1, "scale"), 2)
    out = cluster.map(
        KeyRange(ns, range(1, 151, 3), "out"),
        lambda a, b, scale, shift: (a + b) * scale + shift,
        [a, b, scale],
        args=(1,),
        vectorized=vectorized,
    )
    expected = np.arange(50) * 202 + 1
    assert_same(cluster.fetch(out), expected if vectorized else list(expected))


def test_a_mapped_kernel_knows_its_keys(cluster, ns):
    each = cluster.map(KeyRange(ns, range(5, 25)), lambda: herds.context().key.index)
    blocks = cluster.map(
        KeyRange(ns, range(5, 25), 1), lambda: np.array(herds.context().key.range), vectorized=True
    )
    assert cluster.fetch(each) == list(cluster.fetch(blocks)) == list(range(5, 25))


def test_a_map_may_read_its_own_earlier_keys(cluster, ns):
    keys = KeyRange(ns, range(30))
    cluster.put(keys[:2], [0, 1])
    cluster.map(keys[2:], lambda a, b: a + b, [keys[:-2], keys[1:-1]])
    assert cluster.fetch(keys[-1]) == 514229


def test_maps_take_and_give_ragged_blocks(cluster, ns):
    rows = cluster.put(KeyRange(ns, range(20)), ragged(20))
    sums = cluster.map(KeyRange(ns, range(20), 1), lambda row: int(row.sum()), [rows])
    assert cluster.fetch(sums) == [row.sum() for row in ragged(20)]
    halves = cluster.map(
        KeyRange(ns, range(20), 2),
        lambda block: Ragged(block.offsets, block.columns[0], block.columns[0] / 2),
        [rows],
        vectorized=True,
    )
    assert_same(cluster.fetch(halves), ragged(20, columns=2))


@pytest.mark.parametrize("options", [{"replicas": 3}, {"replicas": 3, "spread": True}])
@pytest.mark.parametrize("vectorized", [False, True])
def test_map_outvotes_a_bad_replica(cluster, ns, options, vectorized):
    source = cluster.put(KeyRange(ns, range(30)), np.arange(30))
    out = cluster.map(
        KeyRange(ns, range(30), 1),
        lambda x: x + (herds.context().replica == 1),
        [source],
        vectorized=vectorized,
        validate=lambda x: x >= 0,
        **options,
    )
    assert list(cluster.fetch(out)) == list(range(30))


def test_an_error_in_a_map_names_its_key(cluster, ns):
    source = cluster.put(KeyRange(ns, range(10)), range(-7, 3))
    out = cluster.map(KeyRange(ns, range(10), 1), lambda x: 1 / x, [source])
    with pytest.raises(herds.TransformError, match=rf"'{ns}', 7, 1"):
        cluster.fetch(out)
    short = cluster.map(KeyRange(ns, range(10), 2), lambda x: x[1:], [source], vectorized=True)
    with pytest.raises(herds.TransformError, match="must return"):
        cluster.fetch(short)


def test_a_stop_iteration_in_a_map_is_an_error(cluster, ns):
    source = cluster.put(KeyRange(ns, range(10)), [[1]] * 9 + [[]])
    out = cluster.map(KeyRange(ns, range(10), 1), lambda items: next(iter(items)), [source])
    with pytest.raises(herds.TransformError, match="StopIteration"):
        cluster.fetch(out)


@pytest.mark.parametrize("options", [{}, {"replicas": 3}, {"replicas": 3, "spread": True}])
def test_a_write_in_one_call_of_a_map_shows_in_no_other(cluster, ns, options):
    def scribble(row, table, seen):
        for written in (row, seen, captured):
            written.append(0)
        np.add.at(table, 0, 1)
        return len(row), len(seen), len(captured), int(table[0])

    captured = []
    rows = cluster.put(KeyRange(ns, range(9)), [[]] * 9)
    table = cluster.put((ns, 0, "table"), np.zeros(2))
    out = cluster.map(KeyRange(ns, range(9), 1), scribble, [rows, table], args=([],), **options)
    assert cluster.fetch(out) == [(1, 1, 1, 1)] * 9
    lengths = cluster.map(KeyRange(ns, range(9), 2), lambda row: row.append(0) or len(row), [rows])
    assert cluster.fetch(lengths) == [1] * 9


class Counter:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self):
        self.calls = getattr(self, "calls", 0) + 1
        return self.calls

    def append(self):
        self.log.append(0)
        return len(self.log) - 100

    def lock(self):
        self.locks = [*getattr(self, "locks", ()), threading.Lock()]
        return len(self.locks)


def counting():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def wrapping(inner):
    return lambda: inner()


@pytest.mark.parametrize(
    "fn",
    [
        *(counting(), wrapping(counting()), functools.partial(counting())),
        *(Counter(), Counter(calls=0), Counter(other=1), wrapping(Counter())),
        *(Counter(log=[0] * 100).append, Counter(other=1).lock),
    ],
)
def test_a_mapped_function_keeps_no_state_from_call_to_call(cluster, ns, fn):
    assert cluster.fetch(cluster.map(KeyRange(ns, range(30)), fn, chunk=5)) == [1] * 30


def test_a_mapped_function_that_only_reads_its_state_runs_once_for_each_key(cluster, ns, tmp_path):
    class Model:
        def __init__(self):
            self.weights, self.names = np.ones(10_000), {"a", "b"}
            self.caching = np.vectorize(abs, otypes=[float])

        def __call__(self):
            with (tmp_path / "calls").open("a") as file:
                return file.write("x") * self.caching(self.weights[0]).item()

    assert cluster.fetch(cluster.map(KeyRange(ns, range(30)), Model(), chunk=5)) == [1] * 30
    assert (tmp_path / "calls").read_text() == "x" * 30


SEEN = []


def note():
    SEEN.append(0)
    return len(SEEN)


def test_the_globals_of_a_function_that_is_an_argument_are_part_of_it(cluster, ns):
    keys = cluster.map(KeyRange(ns, range(30)), lambda fn: fn(), args=(note,), chunk=5)
    assert cluster.fetch(keys) == [1] * 30


def test_one_key_of_a_lazy_range_evaluates_one_chunk(cluster, ns):
    keys = KeyRange(ns, range(30 * LIST_CHUNK_KEYS))
    cluster.map(keys, lambda: herds.context().key.index)
    before = kernels_run(cluster)
    assert cluster.fetch(keys[50_000]) == 50_000
    assert kernels_run(cluster) - before <= 2  # The chunk, and the cut.
    assert cluster.inspect(keys[0]).state == "lazy"


@pytest.mark.parametrize(("count", "chunk", "most"), [(48, None, 1), (3000, 100, 100)])
def test_a_short_range_has_short_chunks_and_any_size_can_be_asked_for(
    cluster, ns, count, chunk, most
):
    keys = cluster.map(KeyRange(ns, range(count)), lambda: 1, chunk=chunk)
    assert cluster.fetch(keys[0]) == 1
    assert cluster.inspect(keys[3 * (most - 1)]).state == "stored"
    assert cluster.inspect(keys[3 * most]).state == "lazy"
    assert cluster.fetch(keys) == [1] * count


def test_a_map_freezes_its_arguments_once_for_each_pe(cluster, ns):
    frozen = []

    class Counted:
        def __reduce__(self):
            frozen.append(self)
            return int, (7,)

    keys = cluster.map(KeyRange(ns, range(30)), abs, args=[Counted()], chunk=1)
    assert cluster.fetch(keys) == [7] * 30
    assert len(frozen) == cluster.npes


def test_a_masked_array_keeps_its_mask(cluster, ns):
    masked = np.ma.masked_equal(np.arange(30) % 4, 0)
    keys = cluster.put(KeyRange(ns, range(30)), masked)
    doubled = cluster.map(KeyRange(ns, range(29), 1), np.add, [keys[1:]] * 2, vectorized=True)
    assert cluster.fetch(keys).tolist() == masked.tolist()
    assert cluster.fetch(doubled).tolist() == (2 * masked[1:]).tolist()
    assert cluster.fetch(cluster.concat((ns, 0, 2), keys)).tolist() == masked.tolist()


def test_pandas_objects_are_put_row_by_row_whatever_their_labels(cluster, ns):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame([[1, 2], [3, 4]], index=[1, 0])
    assert cluster.fetch(cluster.put(KeyRange(ns, range(2)), frame[0])) == [1, 3]
    rows = cluster.fetch(cluster.put(KeyRange(ns, range(2), 1), frame))
    assert [list(row) for row in rows] == [[1, 2], [3, 4]]
    with pytest.raises(TypeError, match="a sequence or an array"):
        cluster.put(KeyRange(ns, range(2), 2), {1: "a", 0: "b"})


def test_a_file_mapped_by_numpy_is_put_as_a_plain_array(cluster, ns, tmp_path):
    np.save(tmp_path / "rows.npy", BLOCKS["rows"])
    keys = cluster.put(KeyRange(ns, range(20)), np.load(tmp_path / "rows.npy", mmap_mode="r"))
    assert_same(cluster.fetch(keys), BLOCKS["rows"])


def test_a_range_of_many_chunks(cluster, ns):
    count = 4 * ARRAY_CHUNK_KEYS + 5
    source = cluster.put(KeyRange(ns, range(count)), np.arange(count))
    steps = cluster.map(
        KeyRange(ns, range(count - 1), 1), np.add, [source[1:], source[:-1]], vectorized=True
    )
    assert_same(cluster.fetch(steps), np.arange(count - 1) * 2 + 1)
    assert_same(cluster.fetch(cluster.concat((ns, 0, 2), source)), np.arange(count))


@pytest.mark.parametrize(
    ("values", "joined"),
    [
        (np.arange(12).reshape(6, 2), np.arange(12)),
        ([b"a", b"bc", b"", b"d", b"e", b"f"], b"abcdef"),
        (ragged(6), ragged(6).columns[0]),
        (range(6), np.arange(6)),
        ([], np.array([])),
    ],
)
def test_concat_joins_a_range_in_order(cluster, ns, values, joined):
    keys = cluster.put(KeyRange(ns, range(len(values))), values)
    assert_same(cluster.fetch(cluster.concat((ns, 0, 1), keys)), joined)


def test_ranges_can_be_transferred(cluster, ns):
    keys = cluster.put(KeyRange(ns, range(10)), np.arange(10))
    assert_same(cluster.fetch(cluster.transfer_to_remote(keys, 1)), np.arange(10))
    assert cluster.fetch((ns, 3, 0), pe=1) == 3
    back = cluster.transfer_from_remote(keys, 1, as_key=KeyRange(ns, range(5, 15), 1))
    assert_same(cluster.fetch(back), np.arange(10))


def test_deleting_part_of_a_range_keeps_the_rest_and_its_dependents(cluster, ns):
    source = cluster.put(KeyRange(ns, range(20)), np.arange(20))
    out = cluster.map(KeyRange(ns, range(20), 1), lambda x: -x, [source], vectorized=True)
    cluster.delete([source[4], source[10:15]])
    cluster.put(source[4], 400)
    assert cluster.fetch(source[:10]) == [0, 1, 2, 3, 400, 5, 6, 7, 8, 9]
    assert not cluster.contains(source[12])
    assert_same(cluster.fetch(out), -np.arange(20))


def test_dependents_of_a_range_go_element_by_element(cluster, ns):
    source = cluster.put(KeyRange(ns, range(20)), np.arange(20))
    out = cluster.map(KeyRange(ns, range(1, 21), 1), lambda x: -x, [source])
    cluster.delete(source[5:8], dependents=True)
    assert [key.index for key in out if not cluster.contains(key)] == [6, 7, 8]
    assert cluster.fetch(out[8:]) == list(range(-8, -20, -1))


@pytest.mark.parametrize("count", [2, 50, 200_000])
def test_programs_put_and_fetch_their_share(cluster, ns, count):
    def program(ctx):
        def share(pe):
            return KeyRange(ns, range(pe, count, ctx.npes))

        with ctx.comm_region():
            ctx.put(share(ctx.pe), whole[ctx.pe :: ctx.npes])
        following = (ctx.pe + 1) % ctx.npes
        return ctx.fetch(share(following), pe=following)

    whole = ragged(count, columns=2)
    for pe, block in enumerate(cluster.run(program)):
        if len(expected := whole[(pe + 1) % 3 :: 3]):
            assert_same(block, expected)
    assert_same(cluster.fetch(KeyRange(ns, range(count))), whole)
    assert_same(cluster.fetch((ns, 1, 0)), whole[1])


def test_a_kernel_can_define_ranges(cluster, ns):
    def spread():
        context = herds.context()
        source = context.put(KeyRange(ns, range(10), 1), np.arange(10))
        out = context.map(KeyRange(ns, range(10), 2), np.square, [source], vectorized=True)
        return context.concat((ns, 0, 3), out)

    assert_same(cluster.fetch(cluster.transform((ns, 0, 0), spread)), np.arange(10) ** 2)


def test_malformed_calls_are_refused_at_once(cluster, ns):
    keys = KeyRange(ns, range(3))
    with pytest.raises(ValueError, match="3 keys, but there are 2 values"):
        cluster.put(keys, [1, 2])
    with pytest.raises(TypeError, match="sequence or an array"):
        cluster.put(keys, 1)
    with pytest.raises(ValueError, match="equally long"):
        cluster.map(keys, abs, [keys[1:]])
    with pytest.raises(ValueError, match="offsets"):
        Ragged([0, 2, 1], [1])
    assert not list(cluster.keys(ns))


def test_a_range_can_replace_a_key_whose_kernel_failed(cluster, ns):
    with pytest.raises(herds.TransformError):
        cluster.fetch(cluster.transform((ns, 4, 0), divmod, args=(1, 0)))
    assert cluster.fetch(cluster.put(KeyRange(ns, range(9)), range(9))) == list(range(9))
