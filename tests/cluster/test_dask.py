"""`cluster.get` against Dask's own scheduler."""

import collections
import operator
import os
import random
import signal
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor, wait

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask import delayed

import herds
from herds_proto import ops
from tests.cluster.leftovers import anonymous_keys, wait_for_file
from tests.cluster.nodes import Nodes

Point = collections.namedtuple("Point", "x y")


class Refusal(Exception):
    pass


def refuse(*_):
    raise Refusal("no")


@pytest.fixture(autouse=True)
def no_keys_are_left(cluster):
    yield
    assert anonymous_keys(cluster) == []


def both(cluster, collection):
    return collection.compute(scheduler=cluster.get), collection.compute(scheduler="synchronous")


ARRAYS = {
    "shared": lambda x: (x + x.T) - x.mean(axis=0),
    "product": lambda x: x @ x.T,
    "rechunk": lambda x: x.rechunk((60, 4)).cumsum(axis=1),
    "overlap": lambda x: x.map_overlap(lambda b: b + np.roll(b, 1, 0), depth=1, boundary="reflect"),
    "fancy": lambda x: x[[5, 50, 2]][:, ::-2],
    "mask": lambda x: x[x > 0.5],
    "svd": lambda x: da.linalg.svd(x[:, :5].rechunk((20, 5)))[1],
    "masked": lambda x: da.ma.masked_less(x, 0.5).std(axis=0),
    "argmax": lambda x: x.argmax(),
    "large": lambda x: da.tile(x, (8, 8)).rechunk((480, 120)).rechunk((120, 480)).max(axis=1),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays(cluster, name):
    x = da.from_array(np.random.default_rng(0).random((60, 60)), chunks=(13, 30))
    ours, theirs = both(cluster, ARRAYS[name](x))
    assert (type(ours), ours.dtype) == (type(theirs), theirs.dtype)
    np.testing.assert_allclose(ours, theirs)


BAGS = {
    "lazy": lambda b: b.map(lambda x: x * 2).filter(lambda x: x % 3).map(range).flatten(),
    "frequencies": lambda b: b.map(lambda x: f"w{x % 7}").frequencies(),
    "foldby": lambda b: b.foldby(lambda x: str(x % 3), operator.add),
    "groupby": lambda b: b.groupby(lambda x: str(x % 9)).starmap(lambda k, v: (k, sorted(v))),
    "groupby in tasks": lambda b: b.groupby(str, shuffle="tasks", max_branch=2),
    "product": lambda b: b.product(b.topk(2)),
}


@pytest.mark.parametrize("partitions", [1, 5])
@pytest.mark.parametrize("name", BAGS)
def test_bags(cluster, name, partitions):
    ours, theirs = both(cluster, BAGS[name](db.range(40, npartitions=partitions)))
    assert sorted(ours) == sorted(theirs) != []


FRAMES = {
    "aggregate": lambda d: d.groupby("name").x.agg(["mean", "count"]),
    "apply": lambda d: d.groupby("id").x.apply(lambda s: s.max() - s.min(), meta=("x", float)),
    "merge": lambda d: d.merge(d[d.x > 0.9], on="id", broadcast=False),
    "set_index": lambda d: d.set_index("x"),
    "shuffle": lambda d: d.astype({"name": "category"}).shuffle("id", npartitions=30),
    "shuffle in tasks": lambda d: d.shuffle("name", shuffle_method="tasks"),
    "rolling": lambda d: d.x.rolling(3).sum().cumsum(),
}


@pytest.mark.parametrize("name", FRAMES)
def test_dataframes(cluster, name):
    rng = np.random.default_rng(0)
    columns = {"id": rng.integers(20, size=200), "name": [*"abcde"] * 40, "x": rng.random(200)}
    with dask.config.set(scheduler=cluster.get):  # Some compute a little while they are built.
        frame = FRAMES[name](dd.from_pandas(pd.DataFrame(columns), npartitions=4))
    ours, theirs = (pd.DataFrame(result) for result in both(cluster, frame))
    ours, theirs = (frame.sort_values(list(frame.columns)) for frame in (ours, theirs))
    if name == "merge":  # Its index counts the rows in the order of their arrival.
        ours, theirs = ours.reset_index(drop=True), theirs.reset_index(drop=True)
    pd.testing.assert_frame_equal(ours, theirs, check_categorical=False)


def test_a_shuffle_does_not_meet_in_a_directory(cluster, tmp_path):
    """Nodes on several hosts have none in common."""
    with dask.config.set(temporary_directory=str(tmp_path / "absent"), scheduler=cluster.get):
        assert len(db.range(40, npartitions=4).groupby(lambda x: x % 9).compute()) == 9
        frame = dd.from_pandas(pd.DataFrame({"x": range(40)}), npartitions=4)
        assert sorted(frame.shuffle("x").compute().x) == list(range(40))
    assert os.listdir(tmp_path) == []


def test_persist_and_the_default_scheduler(cluster):
    where = da.zeros(64, chunks=1).map_blocks(lambda b: b + herds.context().pe, meta=np.zeros(0))
    with dask.config.set(scheduler=cluster.get):
        kept, bag = dask.persist(where, db.range(5, npartitions=2).map(str))
        assert dask.compute({"sum": kept.sum()}, bag, 1)[1:] == (list("01234"), 1)
    assert set(kept.compute(scheduler="synchronous")) == set(range(cluster.npes))


@pytest.mark.parametrize(
    "value",
    [(), (1, [2]), (len, "abc"), [], [b"ab"], [[1], [2]], None, "", Point(1, 2), Refusal, 1 << 70],
)
def test_odd_values_pass_between_tasks(cluster, value):
    for odd in (value, herds.Ref((0, 0, 0), 1)):
        made = delayed(lambda odd=odd: odd)()
        pair = delayed(lambda x: (x, x), nout=2)(made)
        results = dask.compute(made, *pair, delayed(type)(made), scheduler=cluster.get)
        assert results == (odd, odd, odd, type(odd))


def test_a_task_may_write_to_its_inputs(cluster):
    def consume(array, items):
        array += 1
        items.append(0)
        return array.sum() + len(items)

    for size in (4, 200_000):
        array, items = delayed(np.zeros)(size), delayed(list)()
        sums = [delayed(sum)([delayed(consume)(array, items) for _ in "ab"]) for _ in range(30)]
        *totals, original = dask.compute(*sums, array, scheduler=cluster.get)
        assert (set(totals), original.sum()) == ({2 * (size + 1)}, 0)


def test_plain_graphs_and_nested_keys(cluster):
    graph = {"a": 1, ("b", 0): (operator.add, "a", (abs, -2)), "c": ["a", ("b", 0)], 4: "c"}
    graph["unneeded"] = (refuse,)
    for keys in ("a", ("b", 0), [], [["a", "a"], [4, ["c"]]]):
        assert cluster.get(graph, keys, num_workers=9) == dask.get(graph, keys)
    chain = {f"n{i + 1}": (operator.add, f"n{i}", 1) for i in range(5000)}
    assert cluster.get({"n0": (int,), **chain}, "n5000") == 5000


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(cluster, seed):
    def mix(*parts):
        return [zlib.crc32(repr((parts, i)).encode()) for i in range(3)]

    rng, graph, lists = random.Random(seed), {}, []
    unread = []
    for i in range(600):
        if lists and rng.random() < 0.2:
            graph["pick", i] = (operator.getitem, rng.choice(lists), slice(rng.randrange(2), None))
            lists.append(("pick", i))
        else:
            reads = [unread.pop() for _ in range(min(rng.choice([0, 0, 1, 2, 3]), len(unread)))]
            reads += rng.choices(lists, k=rng.random() < seed / 8) if lists else []
            graph["mix", i] = (mix, i, *reads)
            lists.append(("mix", i))
        unread.append(lists[-1])
    wanted = unread + rng.sample(lists, 5)
    assert cluster.get(graph, wanted) == dask.get(graph, wanted)


def test_bad_graphs(cluster):
    with pytest.raises(RuntimeError, match="Cycle"):
        cluster.get({"a": (abs, "b"), "b": (abs, "a")}, "a")
    with pytest.raises(KeyError, match="'b' is not a key"):
        cluster.get({"a": 1}, "b")
    with pytest.raises(TypeError, match="use fetch"):
        cluster.get((0, 0, 0), None)
    for unpicklable in (delayed(id)(threading.Lock()), delayed(threading.Lock)()):
        with pytest.raises(TypeError, match="cannot pickle"):
            unpicklable.compute(scheduler=cluster.get)


def test_a_task_raises_its_own_exception(cluster):
    x = da.ones(100, chunks=1)
    with pytest.raises(Refusal) as raised:
        delayed(refuse)(x + x[::-1]).compute(scheduler=cluster.get)
    assert "in refuse" in str(raised.value.__cause__)


def test_a_timeout_and_ctrl_c_withdraw_the_graph(cluster, tmp_path):
    def interrupt(pid, _):
        os.kill(pid, signal.SIGINT)
        wait_for_file(tmp_path / "gate")

    x = delayed(np.ones)(100_000)
    try:
        with pytest.raises(KeyboardInterrupt):
            dask.compute(x, delayed(interrupt)(os.getpid(), x), scheduler=cluster.get)
        assert anonymous_keys(cluster) == []
        with pytest.raises(herds.Timeout):
            stuck = delayed(wait_for_file)(tmp_path / "gate")
            dask.compute(x, stuck, scheduler=cluster.get, timeout=0.2)
    finally:
        (tmp_path / "gate").touch()


def test_slow_tasks_run_side_by_side_among_many_quick_ones(cluster, tmp_path):
    npes = cluster.npes

    def meet(name):
        (tmp_path / str(name)).touch()
        for other in range(npes):
            wait_for_file(tmp_path / str(other))
        return 1

    slow = delayed(sum)([delayed(meet)(name) for name in range(cluster.npes)])
    total = delayed(operator.add)(slow, da.ones(1000, chunks=1).sum())
    assert total.compute(scheduler=cluster.get) == 1000 + cluster.npes


def test_a_task_runs_where_its_input_is(cluster):
    def make():
        return np.full(100_000, herds.context().pe)

    def is_near(array, _):
        return array[0] == herds.context().pe

    arrays = [("array", at) for at in range(6)]
    graph = dict.fromkeys(arrays, (make,))
    graph |= {("first", at): (operator.getitem, array, 0) for at, array in enumerate(arrays)}
    previous = [("first", at) for at in range(6)]
    for at, array in enumerate(arrays):  # One at a time, or an idle PE would rightly take some.
        graph["turn", at] = (len, [previous])
        graph["near", at] = (is_near, array, ("turn", at))
        previous = ("near", at)
    assert all(cluster.get(graph, [(name, at) for name in ("near", "turn") for at in range(6)]))


def test_a_large_reduction_keeps_few_values(cluster, monkeypatch):
    """The chunks are made far faster than the chain that adds them up can take them."""

    def add(total, chunk):
        time.sleep(0.002)
        return total + chunk.sum()

    def make():
        return np.ones(1000)

    monkeypatch.setattr("herds.dask_graphs.scheduler._AHEAD_BYTES_PER_PE", 10 * 8000)
    monkeypatch.setattr("herds.tasks.dispatch._WINDOW_MAX", 16)
    graph = {("total", 0): 0}
    for i in range(300):
        graph["chunk", i] = (make,)
        graph["total", i + 1] = (add, ("total", i), ("chunk", i))
    peak = 0
    with ThreadPoolExecutor() as threads:
        result = threads.submit(cluster.get, graph, ("total", 300))
        while not wait([result], 0.05).done:
            stored = cluster._session.ask_all(
                ops.Inspect, [r.address for r in anonymous_keys(cluster)]
            )
            peak = max(peak, sum(info["nbytes"] >= 8000 for infos in stored for info in infos))
    assert result.result() == 300_000
    assert 0 < peak < 120


def test_a_graph_survives_a_restart(tmp_path):
    def crash_once(block, block_id=None):
        if block_id == (1, 1) and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    def revive(nodes):
        wait_for_file(tmp_path / "crashed")
        nodes.restart()

    x = da.random.default_rng(0).random((800, 800), chunks=(200, 800)).rechunk(400)
    with Nodes(tmp_path, 2) as nodes, nodes.start().connect() as cluster:
        reviver = threading.Thread(target=revive, args=(nodes,))
        reviver.start()
        result = (x.map_blocks(crash_once, meta=x._meta) + x.T).compute(scheduler=cluster.get)
        reviver.join()
        assert anonymous_keys(cluster) == []
    np.testing.assert_array_equal(result, (x + x.T).compute(scheduler="synchronous"))


def test_neither_herds_nor_the_kernel_needs_dask():
    modules = "herds.cluster, herds.tasks.executor, herds.dask_graphs.steps"
    script = f"import sys, {modules}; sys.exit('dask' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_store_that_would_fill_only_a_copy_is_refused(cluster):
    for size in (4, 400_000):  # Dask makes a key of a large target.
        with pytest.raises(TypeError, match="only the nodes' copies"):
            da.store(da.ones(size, chunks=size // 2), np.zeros(size), scheduler=cluster.get)
