"""`cluster.executor()` against what code that was written for the standard pools expects."""

import asyncio
import concurrent.futures as cf
import functools
import gc
import operator
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import herds
from tests.cluster.leftovers import anonymous_keys, eventually, wait_for_file
from tests.cluster.nodes import Nodes


class Refusal(Exception):
    pass


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class WillNotLoad:
    def __reduce__(self):
        return operator.truediv, (1, 0)


def throw(kind, *args):
    raise kind(*args)


def note(log, word):
    with open(log, "a") as file:
        print(word, file=file)
    return word


def hold(gate, name):
    """Show that this has started, and wait for the gate."""
    gate.with_name(str(name)).touch()
    wait_for_file(gate)
    return herds.context().pe


@pytest.fixture
def executor(cluster):
    with cluster.executor() as fresh:
        yield fresh
    assert anonymous_keys(cluster) == []


@pytest.fixture
def gate(tmp_path, executor):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def occupy(executor, gate, count):
    futures = [executor.submit(hold, gate, name) for name in range(count)]
    for name in range(count):
        wait_for_file(gate.with_name(str(name)))
    return futures


def warm(executor):
    """Open the windows wide, so that the next tasks are shipped together."""
    assert sum(executor.map(abs, range(3000))) == sum(range(3000))


def test_arguments_of_every_kind(executor):
    def call(*args, **kwargs):
        return args, kwargs

    assert isinstance(executor, cf.Executor)
    future = executor.submit(call, 1, [2], fn="f", self=None, timeout={3})
    assert type(future) is cf.Future
    assert future.result() == ((1, [2]), {"fn": "f", "self": None, "timeout": {3}})
    bound = functools.partial(call, 1, a=2, b=3)
    assert executor.submit(bound, 4, b=5).result() == ((1, 4), {"a": 2, "b": 5})
    assert executor.submit(lambda f: f(2), lambda x: x * 21).result() == 42
    assert executor.submit("a-b".split, sep="-").result() == ["a", "b"]


def test_registered_functions_and_names(cluster, executor, ns):
    handle = cluster.register(lambda x, by=1: x + by, name=ns)
    assert executor.submit(handle, 1, by=2).result() == 3
    assert list(executor.map(ns, range(3), chunksize=2)) == [1, 2, 3]
    with pytest.raises(herds.MissingKey, match="not registered"):
        executor.submit("nobody's", 1).result()
    cluster.flush()


def test_a_call_is_captured_when_submitted(cluster, executor, gate):
    occupy(executor, gate, cluster.npes)
    items, futures = [], []
    for item in range(3):
        items.append(item)
        futures += [executor.submit(sum, items), executor.submit(lambda: len(items))]
    gate.touch()
    assert [future.result() for future in futures] == [0, 1, 1, 2, 3, 3]


def test_equal_submissions_each_run_once(executor, tmp_path):
    log = tmp_path / "log"

    def uneven(i):
        time.sleep(0.15 if i % 150 == 149 else 0)  # Long enough for its followers to be recalled.
        return note(log, i % 300)

    assert list(executor.map(uneven, [*range(300)] * 2)) == [*range(300)] * 2
    assert sorted(map(int, log.read_text().split())) == sorted([*range(300)] * 2)


def test_large_arguments_and_results(executor):
    arrays = [np.arange(500_000) + i for i in range(7)]
    results = list(executor.map(np.negative, arrays + arrays))
    assert all(np.array_equal(r, -a) for r, a in zip(results, arrays + arrays, strict=True))
    results[0] += 1
    assert np.array_equal(results[7], -arrays[0])


@pytest.mark.parametrize("chunksize", [1, 7, 1000])
def test_map(executor, chunksize):
    powers = executor.map(pow, range(100), iter([2] * 90), chunksize=chunksize)
    assert list(powers) == [i**2 for i in range(90)]
    assert list(executor.map(abs, [], chunksize=chunksize)) == []
    with pytest.raises(ZeroDivisionError):
        list(executor.map(lambda x: 1 / x, [2, 1, 0], chunksize=chunksize))
    with pytest.raises(ValueError, match="chunksize"):
        executor.map(abs, [1], chunksize=0)


def test_map_times_out_and_cancels_the_rest(cluster, executor, gate):
    results = executor.map(hold, [gate] * 20, range(20), timeout=0.1)
    with pytest.raises(TimeoutError):
        next(results)
    gate.touch()
    executor.shutdown()
    assert not gate.with_name("19").exists()


def test_a_task_raises_its_own_exception(executor):
    with pytest.raises(Refusal) as raised:
        executor.submit(throw, Refusal, "no", 7).result()
    assert raised.value.args == ("no", 7)
    assert isinstance(raised.value.__cause__, herds.TransformError)
    assert "in throw\n    raise kind(*args)" in str(raised.value.__cause__)
    assert type(executor.submit(sys.exit, 3).exception()) is SystemExit
    assert executor.submit(open, "/no/such/file").exception().filename == "/no/such/file"


def test_a_bad_task_fails_only_its_own_future(executor):
    warm(executor)
    lock = threading.Lock()
    bad = [
        ((throw, KeyError, 1), KeyError),
        ((throw, NeedsTwo, 1, 2), herds.TransformError),
        ((id, lock), TypeError),
        ((lambda: lock,), TypeError),
        ((threading.Lock,), TypeError),
        ((id, WillNotLoad()), ZeroDivisionError),
        ((WillNotLoad,), ZeroDivisionError),
        ((None,), TypeError),
    ]
    pairs = [(executor.submit(*call), executor.submit(abs, -1)) for call, _ in bad * 20]
    assert [type(first.exception()) for first, _ in pairs] == [kind for _, kind in bad * 20]
    assert {second.result() for _, second in pairs} == {1}


def test_the_standard_ways_to_wait(executor, gate):
    (slow,) = occupy(executor, gate, 1)
    quick = [executor.submit(abs, -i) for i in range(50)]
    assert {future.result() for future in cf.as_completed(quick)} == set(range(50))
    failing = executor.submit(throw, Refusal)
    assert cf.wait([slow, failing], return_when=cf.FIRST_EXCEPTION) == ({failing}, {slow})
    assert slow.running()

    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(executor, pow, i, 2) for i in range(9)))

    assert asyncio.run(main()) == [i**2 for i in range(9)]


def test_a_callback_may_submit(executor):
    last = cf.Future()

    def step(future):
        if (count := future.result()) == 20:
            last.set_result(count)
        else:
            executor.submit(operator.add, count, 1).add_done_callback(step)

    executor.submit(int).add_done_callback(step)
    assert last.result() == 20


def test_cancel(cluster, executor, gate, tmp_path):
    running = occupy(executor, gate, cluster.npes)
    first, second = (executor.submit(note, tmp_path / "log", word) for word in "ab")
    assert first.cancel()
    assert not any(future.cancel() for future in running)
    gate.touch()
    assert not cf.wait([first, second]).not_done
    assert (tmp_path / "log").read_text() == "b\n"


def test_no_task_stays_behind_a_slow_one(cluster, executor, gate):
    """Nor do slow ones stay together, though they come in one shipment after many quick ones."""
    warm(executor)
    slow = [executor.submit(hold, gate, name) for name in range(cluster.npes - 1)]
    quick = [executor.submit(abs, i) for i in range(2000)]
    assert [future.result() for future in quick] == list(range(2000))
    for name in range(cluster.npes - 1):
        wait_for_file(gate.with_name(str(name)))
    gate.touch()
    assert len({future.result() for future in slow}) == cluster.npes - 1


def test_shutdown_cancels_even_what_was_shipped(cluster, executor, gate):
    warm(executor)
    futures = [executor.submit(hold, gate, name) for name in range(300)]
    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    eventually(lambda: sum(not future.cancelled() for future in futures) <= cluster.npes)
    gate.touch()
    assert not cf.wait(futures).not_done
    assert all(f.cancelled() != gate.with_name(str(i)).exists() for i, f in enumerate(futures))


def test_ctrl_c_in_the_block_withdraws_everything(cluster, gate):
    with pytest.raises(KeyboardInterrupt), cluster.executor() as executor:
        running = occupy(executor, gate, cluster.npes)
        waiting = executor.submit(abs, 1)
        raise KeyboardInterrupt
    assert waiting.cancelled()
    assert {type(future.exception()) for future in running} == {herds.Cancelled}
    assert anonymous_keys(cluster) == []


def test_a_task_that_waits_for_nothing_fails(executor, ns):
    future = executor.submit(lambda: herds.Ref((ns, 0, 0), 0))
    assert isinstance(future.exception(), herds.MissingKey)


def test_an_idle_executor_holds_nothing(cluster):
    executor = cluster.executor()
    future = executor.submit(np.ones, 3)
    result = weakref.ref(future.result())
    del future
    eventually(lambda: all(thread.name != "herds-executor" for thread in threading.enumerate()))
    gc.collect()
    assert result() is None
    assert anonymous_keys(cluster) == []
    assert executor.submit(abs, -1).result() == 1


def test_resilience_options_apply_to_each_task(cluster):
    def flaky(x, *, until):
        if herds.context().attempt < until:
            raise Refusal
        return x

    def corrupt(x):
        return x + (herds.context().replica == 1)

    with cluster.executor(retries=2, device="auto") as executor:
        assert executor.submit(flaky, 5, until=2).result() == 5
        assert type(executor.submit(flaky, 5, until=3).exception()) is Refusal
    for spread in (False, True):
        with cluster.executor(replicas=3, spread=spread) as executor:
            assert list(executor.map(corrupt, range(60))) == list(range(60))
    with cluster.executor(validate=lambda value: value >= 0) as executor:
        assert list(executor.map(abs, [-1, 2], chunksize=2)) == [1, 2]
        assert isinstance(executor.submit(int, -1).exception(), herds.ValidationFailed)
    with pytest.raises(ValueError, match="replicas"):
        cluster.executor(replicas=0)
    assert anonymous_keys(cluster) == []


def test_closing_the_cluster_fails_what_is_left(cluster, gate):
    with herds.connect(cluster.peers_file) as client:
        executor = client.executor()
        futures = [*occupy(executor, gate, cluster.npes), executor.submit(abs, 1)]
    assert all("closed" in str(future.exception()) for future in futures)
    assert anonymous_keys(cluster) == []
    with pytest.raises(herds.HerdsError, match="closed"):
        executor.submit(abs, 1)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("executor"), 2, node_timeout=1).start() as started:
        yield started


def test_a_long_loop_leaves_journals_and_disks_flat(nodes):
    def stored_bytes():
        return sum(
            file.stat().st_size
            for rank in range(2)
            for file in (nodes.data_dir(rank) / "values").iterdir()
            if len(file.name) == 32
        )

    with nodes.connect() as cluster, cluster.executor() as executor:
        for size in [20_000] * 6 + [300_000]:
            blobs = [os.urandom(size) for _ in range(2_000_000 // size)]
            assert list(executor.map(bytes.swapcase, blobs)) == [b.swapcase() for b in blobs]
        eventually(lambda: sum(node.keys for node in cluster.status()) == 0)
        eventually(lambda: max(node.journal_bytes for node in cluster.status()) < 3 << 20)
        eventually(lambda: stored_bytes() == 0)


def test_a_restart_repeats_only_the_task_in_hand(tmp_path):
    gate, log = tmp_path / "gate", tmp_path / "log"
    with (
        Nodes(tmp_path, 2) as nodes,  # The shared ones give up on each other after a second.
        nodes.start().connect() as cluster,
        cluster.executor() as executor,
    ):
        running = occupy(executor, gate, 2)
        waiting = [executor.submit(note, log, i) for i in range(100)]
        nodes.restart(1).wait_until_ready()
        gate.touch()
        assert {future.result() for future in running} == {0, 1}
        assert [future.result() for future in waiting] == list(range(100))
    assert sorted(map(int, log.read_text().split())) == list(range(100))


def test_the_others_carry_on_without_a_lost_node(nodes, tmp_path):
    gate = tmp_path / "gate"
    with nodes.connect(node_timeout=0.3) as cluster, cluster.executor() as executor:
        running = occupy(executor, gate, 2)
        nodes.kill(1)
        gate.touch()
        assert [future.result() for future in running] == [0, 0]
        nodes.start(1)
        eventually(lambda: 1 in executor.map(lambda _: herds.context().pe, range(8)))
        nodes.kill()
        assert isinstance(executor.submit(abs, 1).exception(), herds.NodeLost)
        nodes.start().wait_until_ready()
        eventually(lambda: executor.submit(abs, 1).exception() is None)


def test_a_dead_clients_keys_go_even_across_a_restart(nodes, tmp_path):
    script = (
        "import herds, sys, time\n"
        "herds.connect(sys.argv[1]).executor().submit(time.sleep, 600).result()"
    )
    with nodes.connect(node_timeout=60) as cluster:
        eventually(lambda: anonymous_keys(cluster) == [])
        with subprocess.Popen([sys.executable, "-c", script, nodes.peers_file]) as client:
            try:
                eventually(lambda: anonymous_keys(cluster))
            finally:
                client.send_signal(signal.SIGKILL)
        nodes.restart(0)
        assert anonymous_keys(cluster)
        eventually(lambda: anonymous_keys(cluster) == [])


def test_a_script_waits_for_its_tasks_unless_interrupted(cluster, tmp_path):
    script = (
        "import herds, pathlib, sys, time\n"
        "executor = herds.connect(sys.argv[1]).executor()\n"
        "executor.submit(lambda f: time.sleep(0.2) or f.touch(), pathlib.Path(sys.argv[2]))\n"
    )
    subprocess.run([sys.executable, "-c", script, cluster.peers_file, tmp_path / "a"], check=True)
    assert (tmp_path / "a").exists()
    script = script.replace("time.sleep(0.2)", "[time.sleep(0.01) for _ in range(99999)]")
    command = [sys.executable, "-c", f"{script}raise KeyboardInterrupt", cluster.peers_file, "b"]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGINT
    assert anonymous_keys(cluster) == []


def test_a_script_that_ends_before_its_first_contact_still_flushes(cluster, ns):
    script = "import herds, sys; herds.connect(sys.argv[1]).put((sys.argv[2], 0, 0), 7)"
    subprocess.run([sys.executable, "-c", script, cluster.peers_file, ns], check=True)
    assert cluster.fetch((ns, 0, 0)) == 7
