"""Where values live, when they move, and that they are the same wherever they are."""

import numpy as np
import pytest

import herds
from tests.cluster.signals import Gate, Tally, eventually
from tests.gpu.tools import Counts, alias, dawdle, has_fences, is_on_device, used_bytes

MIB = 1 << 20


def on_gpu(cluster, key, fn, *inputs, **options):
    return cluster.transform(key, fn, list(inputs), device="gpu", **options)


def chain(cluster, ns, source, length, fn=lambda x: x + 1):
    links = [source]
    for step in range(1, length + 1):
        links.append(on_gpu(cluster, (ns, 0, step), fn, links[-1]))
    return links


@pytest.mark.parametrize("fn", [lambda x: x + 1, lambda x: np.add(x, 1)], ids=["reader", "any"])
def test_a_chain_copies_once_each_way_and_never_waits(gpus, ns, fn):
    calls_something = bool(fn.__code__.co_names)
    if calls_something and not gpus.fetch(on_gpu(gpus, (ns, 0, "fences"), has_fences)):
        pytest.skip("under this driver the host waits for kernels that might use streams")
    counts, data = Counts(gpus), np.arange(100_000) + id(fn)  # Equal values would share a copy.
    links = chain(gpus, ns, gpus.put((ns, 0, 0), data), 100, fn)
    assert np.array_equal(gpus.fetch(links[-1]), data + 100)
    assert counts("kernels", "uploads", "downloads", "waits") == (100, 1, 1, 0)
    assert counts("uploaded_bytes", "downloaded_bytes") == (data.nbytes, data.nbytes)

    # What has been fetched is on both sides, and what has not is still there to be had.
    gpus.fetch(links[-1])
    doubled = on_gpu(gpus, (ns, 0, "sum"), np.add, links[-1], links[0])
    assert np.array_equal(gpus.fetch([doubled, links[50]]), [2 * data + 100, data + 50])
    assert counts("kernels", "uploads", "downloads") == (101, 1, 3)


def test_a_region_waits_for_the_device_and_copies_nothing_back(gpus, ns):
    counts = Counts(gpus)
    with gpus.comm_region():
        links = chain(gpus, ns, gpus.put((ns, 0, 0), np.ones(8)), 3)
    assert counts("kernels", "downloads") == (3, 0)
    assert counts("waits") > (0,)
    assert gpus.fetch(links[-1])[0] == 4


@pytest.mark.parametrize(
    "array",
    [
        np.array(2.5),
        np.empty((0, 3), np.float32),
        np.array([True, False]),
        np.arange(12, dtype=np.uint16).reshape(3, 4).T,
        np.array([1 + 2j, np.nan], np.complex64),
        np.arange(5, dtype=np.float16),
        np.arange(9 * MIB // 8 + 1),  # More than both buffers hold.
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_an_array_comes_back_as_it_went(gpus, ns, array):
    source = gpus.put((ns, 0, 0), array)
    same, turned = on_gpu(gpus, [(ns, 0, 1), (ns, 0, 2)], lambda x: (x, x.T), source)
    np.testing.assert_array_equal(gpus.fetch(same), array, strict=True)
    np.testing.assert_array_equal(gpus.fetch(turned), array.T, strict=True)


def test_arrays_of_numbers_go_to_the_device_and_nothing_else_does(gpus, ns):
    values = [np.ones(2), 3, np.array(["a"]), np.ones(2, ">f8"), {"x": np.ones(2)}]
    inputs = [gpus.put((ns, 0, i), value) for i, value in enumerate(values)]
    where = on_gpu(
        gpus, (ns, 0, "at"), lambda *xs: [*map(is_on_device, xs)], *inputs, args=[np.ones(1), 2]
    )
    assert gpus.fetch(where) == [True, False, False, False, False, True, False]


def test_device_arrays_inside_other_values_arrive_as_numpy(gpus, ns):
    def nest(x):
        herds.context().put((ns, 1, "child"), x * 2, pe=2)
        return {"pair": (x[::2], x.sum())}

    nested = gpus.fetch(on_gpu(gpus, (ns, 0, 1), nest, gpus.put((ns, 0, 0), np.arange(4))))
    assert [(type(a), a.tolist()) for a in nested["pair"]] == [
        (np.ndarray, [0, 2]),
        (np.ndarray, 6),
    ]
    assert gpus.fetch((ns, 1, "child"), pe=2).tolist() == [0, 2, 4, 6]


def test_a_kernel_that_defines_keys_may_return_a_device_array(gpus, ns):
    def parent(x):
        herds.context().transform((ns, 0, "child"), np.negative, [(ns, 0, 1)], device="gpu")
        return x + 1

    with gpus.comm_region():
        on_gpu(gpus, (ns, 0, 1), parent, gpus.put((ns, 0, 0), np.arange(2)))
    assert gpus.fetch((ns, 0, "child")).tolist() == [-1, -2]


def test_every_kind_of_reader_gets_a_device_value(gpus, ns):
    counts = Counts(gpus)
    *_, made = chain(gpus, ns, gpus.put((ns, 0, 0), np.zeros(40_000)), 2)
    readers = [
        gpus.transform((ns, 0, "cpu"), lambda x: type(x) is np.ndarray and x, [made]),
        gpus.transform((ns, 0, "guarded"), np.copy, [made], replicas=2),
        on_gpu(gpus, (ns, 1, "other gpu"), np.positive, made),
        gpus.transfer_to_remote(made, 2),
        gpus.concat((ns, 0, "joined"), [made]),
    ]
    assert np.array_equal(gpus.fetch(readers), np.full((5, 40_000), 2))
    assert gpus.run(lambda ctx: ctx.fetch(made).sum()) == [80_000] * 3
    assert counts("kernels", "downloads") == (2, 1)


def test_several_outputs_stay_on_the_device_each_by_itself(gpus, ns):
    counts, source = Counts(gpus), gpus.put((ns, 0, 0), np.arange(3))
    keys = [(ns, 0, 1), (ns, 0, 2), (ns, 1, 3)]
    plus, minus, length = on_gpu(gpus, keys, lambda x: (x + 1, x - 1, len(x)), source)
    product = on_gpu(gpus, (ns, 0, 4), np.multiply, plus, minus)
    assert (gpus.fetch(product).tolist(), gpus.fetch(length)) == ([-1, 0, 3], 3)
    assert counts("uploads", "downloads") == (1, 1)


def test_a_vectorized_map_keeps_its_blocks_on_the_device(gpus, ns):
    counts, rows = Counts(gpus), np.arange(60.0).reshape(20, 3)
    a, b, c = (herds.KeyRange(ns, range(20), version) for version in range(3))
    options = {"vectorized": True, "device": "gpu", "pe": 0}
    gpus.put(a, rows, pe=0)
    gpus.map(b, lambda x: x * 2, [a], **options)
    gpus.map(c, lambda x, y: (x + y).sum(axis=1), [a, b], **options)
    assert np.array_equal(gpus.fetch(c, pe=0), 3 * rows.sum(axis=1))
    assert counts("uploads", "downloads") == (1, 1)
    assert np.array_equal(gpus.fetch((ns, 7, 1), pe=0), 2 * rows[7])

    short = gpus.map(herds.KeyRange(ns, range(20), 3), lambda x: x[1:], [b], **options)
    with pytest.raises(herds.TransformError, match=r"must return 20 rows.*\(19, 3\)"):
        gpus.fetch(short)


def test_a_map_by_element_runs_on_whatever_each_pe_has(gpus, ns):
    rows = gpus.put(herds.KeyRange(ns, range(6)), np.arange(12).reshape(6, 2))
    shift = on_gpu(gpus, (ns, 0, "shift"), lambda: herds.context().xp.ones(2, int))
    out = herds.KeyRange(ns, range(6), 1)
    gpus.map(out, lambda x, s: x + s * is_on_device(x), [rows, shift], device="auto", replicas=2)
    assert np.array_equal(gpus.fetch(out), [[1, 2], [3, 4], [4, 5], [7, 8], [9, 10], [10, 11]])


def add_in_place(x):
    x += 1
    return x


def assign(x):
    x[0] = 9


def augment_a_slice(x):
    x[:1] *= 9


class Meddler:
    def __rmul__(self, x):
        x[0] = 9

    __array_ufunc__ = None


class MeddlingNumber(Meddler, float):
    pass


@pytest.mark.parametrize(
    "write",
    [
        add_in_place,
        assign,
        augment_a_slice,
        lambda x: np.add.at(x, 0, 9),
        lambda x: np.add(x, 1, x),
        lambda x, meddler=Meddler(): x * meddler,  # noqa: B008
        lambda x, number=MeddlingNumber(): x * number,  # noqa: B008
    ],
)
def test_a_kernel_writes_only_to_its_own_copy(gpus, ns, write):
    put, made = chain(gpus, ns, gpus.put((ns, 0, 0), np.ones(3, np.int32)), 1)
    gpus.fetch([on_gpu(gpus, (ns, 0, f"write {i}"), write, x) for i, x in enumerate([put, made])])
    assert gpus.fetch(on_gpu(gpus, (ns, 0, "sum"), np.add, put, made)).tolist() == [3, 3, 3]


def test_a_ufunc_cannot_take_an_input_for_its_output(gpus, ns):
    _, made = chain(gpus, ns, gpus.put((ns, 0, 0), np.ones(1)), 1)
    assert gpus.fetch(on_gpu(gpus, (ns, 0, "out"), np.negative, made, made)) == -2
    assert gpus.fetch(made) == 2


SCRATCH = {}


@pytest.mark.parametrize("show", [lambda x: x, lambda x: x[:], alias])
def test_a_result_is_safe_from_a_kernel_that_reuses_its_buffer(gpus, ns, show):
    def fill(value):
        buffer = SCRATCH.setdefault("buffer", herds.context().xp.zeros(2))
        buffer[:] = value
        return show(buffer)

    results = [on_gpu(gpus, (ns, 0, i), fill, args=[i]) for i in range(3)]
    gpus.fetch(on_gpu(gpus, (ns, 0, "all"), lambda *_: None, *results))
    assert np.array_equal(gpus.fetch(results), [[0, 0], [1, 1], [2, 2]])


def test_only_a_kernel_that_might_write_pays_for_a_copy(gpus, ns):
    source = gpus.put((ns, 0, 0), np.ones(MIB // 8))
    gpus.fetch(on_gpu(gpus, (ns, 0, 1), np.negative, source))
    alone = gpus.fetch(on_gpu(gpus, (ns, 0, 2), used_bytes))
    assert gpus.fetch(on_gpu(gpus, (ns, 0, 3), lambda x: used_bytes(), source)) == alone + MIB


def slowly(x):
    with herds.context().device.new_stream():
        dawdle()
        x += 1
    return x


def check_that_streams_are_ordered(cluster, ns):
    links = chain(cluster, ns, cluster.put((ns, 0, 0), np.zeros(1000, np.int32)), 3, slowly)
    assert (cluster.fetch(on_gpu(cluster, (ns, 0, "next"), np.negative, links[-1])) == -3).all()
    assert (cluster.fetch(links[1]) == 1).all()


def test_readers_see_all_that_a_kernel_did_on_a_stream_of_its_own(gpus, ns):
    check_that_streams_are_ordered(gpus, ns)


def test_the_host_waits_where_the_device_cannot_order_streams(start):
    with start(devices="tests.gpu.double:Unfenced") as cluster:
        check_that_streams_are_ordered(cluster, "x")
        assert cluster.status()[0].gpu.waits == 6


def test_a_kernel_may_put_part_of_what_its_own_stream_is_writing(gpus, ns):
    def parent(x):
        herds.context().put((ns, 0, "child"), slowly(x)[::2])

    with gpus.comm_region():
        on_gpu(gpus, (ns, 0, 1), parent, gpus.put((ns, 0, 0), np.arange(4)))
    assert gpus.fetch((ns, 0, "child")).tolist() == [1, 3]


def test_a_finished_value_is_read_while_a_kernel_runs(gpus, ns, tmp_path):
    with gpus.comm_region():
        _, made = chain(gpus, ns, gpus.put((ns, 0, 0), np.ones(2)), 1)
    with Gate(tmp_path) as gate:
        gpus.transfer_to_remote(on_gpu(gpus, (ns, 0, "slow"), gate.hold), 1)
        gate.arrivals.wait()
        assert gpus.fetch(made).tolist() == [2, 2]


def test_a_full_device_evicts_the_coldest_and_runs_nothing_twice(start, tmp_path):
    runs = Tally(tmp_path / "runs")

    def step(x):
        runs.add()
        return x + 1

    def greedy(x):
        runs.add()
        return x + float(herds.context().xp.ones(5 * MIB // 8).max())

    with start(capacity_bytes=8 * MIB) as cluster:
        counts = Counts(cluster)
        links = chain(cluster, "x", cluster.put(("x", 0, 0), np.zeros(MIB // 8)), 20, step)
        assert cluster.fetch(links[-1])[0] == 20
        assert counts("uploads", "evictions", "resident_bytes") == (1, 15, 6 * MIB)

        # This needs more than is kept free, so room is made while it runs.
        assert cluster.fetch(on_gpu(cluster, ("x", 0, "greedy"), greedy, links[1]))[0] == 2
        assert [value[-1] for value in cluster.fetch(links)] == list(range(21))
        assert runs.count == 21

        huge = on_gpu(cluster, ("x", 0, "huge"), lambda: herds.context().xp.ones(2 * MIB))
        with pytest.raises(herds.OutOfSpace, match="no room for it on"):
            cluster.fetch(huge)

        cluster.drop("x")
        eventually(lambda: counts("resident_bytes") == (0,))
        assert cluster.fetch(on_gpu(cluster, ("y", 0, 0), used_bytes)) == 0
