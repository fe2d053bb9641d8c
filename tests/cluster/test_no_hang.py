"""Whatever can never finish ends with an error, and whatever is withdrawn gets out of the way."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import herds
from tests.cluster.signals import Gate, Tally, eventually


def spin(started):
    started.add()
    while True:
        pass


def nap(started):
    started.add()
    time.sleep(10**6)


def test_a_missing_key_is_named_with_its_reader_and_the_remedy(cluster, ns):
    with pytest.raises(herds.MissingKey, match=rf"key \('{ns}', 2, 0\) on PE 2 .*wait=True"):
        cluster.fetch((ns, 2, 0))
    cluster.transform((ns, 1, 0), abs, [(ns, 2, 0)])
    tip = cluster.transform((ns, 0, 0), abs, [(ns, 1, 0)])
    with pytest.raises(herds.MissingKey, match=r"2, 0\) on PE 2 .* 1, 0\) on PE 1 needs"):
        cluster.fetch(tip)
    with pytest.raises(herds.ProgramError, match="MissingKey"):
        cluster.run(lambda ctx: ctx.fetch(tip))
    cluster.put((ns, 2, 0), -4)
    assert cluster.fetch(tip) == 4


def test_a_returned_ref_to_nothing_is_missing(cluster, ns):
    with pytest.raises(herds.MissingKey, match="'nowhere'"):
        cluster.fetch(cluster.transform((ns, 0, 0), lambda: herds.Ref((ns, "nowhere", 0), 1)))


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("pes", [[0], [0, 0, 0], [0, 1], [0, 1, 2] * 40], ids=len)
def test_cycles(cluster, ns, pes, wait):
    ring = [herds.Ref((ns, i, 0), pe) for i, pe in enumerate(pes)]
    for i, ref in enumerate(ring):
        cluster.transform(ref, abs, [ring[i - 1]])
    with pytest.raises(herds.CycleError, match=rf"\('{ns}', \d+, 0\) on PE"):
        cluster.fetch(cluster.transform((ns, 2, 1), abs, [ring[0]]), wait=wait)


def test_a_cycle_entered_from_both_ends_at_once(cluster, ns):
    ends = [cluster.transform((ns, pe, 0), abs, [(ns, 1 - pe, 0)]) for pe in (0, 1)]
    with ThreadPoolExecutor() as pool:
        for fetch in [pool.submit(cluster.fetch, end) for end in ends]:
            assert isinstance(fetch.exception(), herds.CycleError)


def test_a_cycle_through_returned_refs(cluster, ns):
    for pe in (0, 1):
        cluster.transform(
            (ns, pe, 0), lambda other: herds.Ref((ns, other, 0), other), args=[1 - pe]
        )
    with pytest.raises(herds.CycleError):
        cluster.fetch((ns, 0, 0))


def test_a_cycle_can_be_mended_as_its_error_says(cluster, ns):
    ends = [cluster.transform((ns, pe, 0), abs, [(ns, 1 - pe, 0)]) for pe in (0, 1)]
    with pytest.raises(herds.CycleError, match="Delete one of them"):
        cluster.fetch(ends[0])
    cluster.delete(ends[0])
    assert cluster.fetch([cluster.put(ends[0], -1), ends[1]]) == [-1, 1]


def test_wait_waits_for_ancestors(cluster, ns):
    tip = cluster.transform((ns, 0, 0), abs, [(ns, 1, 0)])
    with ThreadPoolExecutor() as pool, herds.connect(cluster.peers_file) as other:
        waiter = pool.submit(cluster.fetch, tip, wait=True)
        eventually(lambda: other.contains(tip) and other.inspect(tip).state == "waiting")
        middle = other.transform((ns, 1, 0), abs, [(ns, 2, 0)])
        eventually(lambda: other.inspect(middle).state == "waiting")
        other.put((ns, 2, 0), -3)
        assert waiter.result() == 3


def test_a_timeout_withdraws_the_work_on_every_pe(cluster, ns):
    middle = cluster.transform((ns, 1, 0), abs, [(ns, 2, 0)])
    tip = cluster.transform((ns, 0, 0), abs, [middle])
    with pytest.raises(herds.Timeout, match=rf"0.1 s .*\('{ns}', 0, 0\) on PE 0"):
        cluster.fetch(tip, wait=True, timeout=0.1)
    eventually(lambda: {cluster.inspect(ref).state for ref in (tip, middle)} == {"lazy"})


def test_a_kernel_that_outlasts_a_timeout_still_runs_once(cluster, ns, tmp_path):
    with Gate(tmp_path) as gate:
        slow = cluster.transform((ns, 0, 0), lambda: gate.hold() or "done")
        while not gate.arrivals.count:
            with pytest.raises(herds.Timeout):
                cluster.fetch(slow, timeout=0.05)
    assert cluster.fetch(slow) == "done"
    assert gate.arrivals.count == 1


@pytest.mark.parametrize("endless", [spin, nap])
def test_ctrl_c_withdraws_an_endless_kernel(cluster, ns, tmp_path, endless):
    started = Tally(tmp_path / "started")
    stuck = cluster.transform((ns, 1, 0), endless, args=[started])
    threading.Thread(target=lambda: started.wait() or os.kill(os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        cluster.fetch(cluster.transform((ns, 0, 0), abs, [stuck]))
    assert cluster.fetch(cluster.transform((ns, 1, 1), int), timeout=20) == 0
    assert cluster.inspect(stuck).state == "lazy"


@pytest.mark.parametrize("endless", [spin, nap])
def test_a_timeout_ends_an_endless_program(cluster, tmp_path, endless):
    started = Tally(tmp_path / "started")
    while not started.count:
        with pytest.raises(herds.Timeout):
            cluster.run(lambda ctx: ctx.barrier() if ctx.pe else endless(started), timeout=0.2)
    assert cluster.run(lambda ctx: ctx.allreduce(1), timeout=20) == [3] * 3


def test_closing_a_cluster_ends_its_waiters(cluster, ns):
    tip = cluster.transform((ns, 0, 0), abs, [(ns, 1, 0)])
    cluster.flush()
    with ThreadPoolExecutor() as pool:
        with herds.connect(cluster.peers_file) as other:
            waiter = pool.submit(other.fetch, tip, wait=True)
            eventually(lambda: cluster.inspect(tip).state == "waiting")
        assert "has been closed" in str(waiter.exception())
    eventually(lambda: cluster.inspect(tip).state == "lazy")


def test_finished_values_are_read_while_a_kernel_runs(cluster, ns, tmp_path):
    small, large = cluster.transform((ns, 0, 0), int), cluster.put((ns, 3, 0), np.ones(10**6))
    cluster.fetch(small)
    with ThreadPoolExecutor() as pool, Gate(tmp_path) as gate:
        slow = cluster.transform((ns, 0, 1), gate.hold)
        pool.submit(cluster.fetch, slow)
        gate.arrivals.wait()
        assert cluster.fetch(small) == 0
        assert cluster.fetch(cluster.transform((ns, 1, 0), np.sum, [large])) == 10**6
        assert cluster.inspect(slow).state == "scheduled"
        assert len(list(cluster.keys(ns))) == 4
        assert [status.rank for status in cluster.status()] == [0, 1, 2]


def in_barrier(ctx, act):
    act() if ctx.pe == 1 else ctx.barrier()


def in_region(ctx, act):
    with ctx.comm_region():
        if ctx.pe == 1:
            act()


def in_conveyor(ctx, act):
    with ctx.conveyor(lambda _: act()) as conveyor:
        conveyor.push(1, 0)


def in_fetch(ctx, act):
    act() if ctx.pe == 1 else ctx.fetch(("never defined", 0, 0), wait=True)


@pytest.mark.parametrize("where", [in_barrier, in_region, in_conveyor, in_fetch])
def test_a_failed_rank_is_named_and_ends_the_others(cluster, ns, where):
    def program(ctx):
        ctx.put((ns, 0, 0), "kept", pe=ctx.pe) if ctx.pe == 1 else None
        where(ctx, lambda: {}["oops"])

    with pytest.raises(herds.ProgramError, match="on rank 1, raised KeyError: 'oops'") as caught:
        cluster.run(program)
    assert type(caught.value.__cause__) is KeyError
    assert cluster.fetch((ns, 0, 0), pe=1) == "kept"
    assert cluster.run(lambda ctx: ctx.allgather(ctx.pe)) == [[0, 1, 2]] * 3


def test_a_rank_that_skips_a_region_is_named(cluster):
    def program(ctx):
        if ctx.pe != 1:
            with ctx.comm_region():
                pass

    with pytest.raises(herds.ProgramError, match="rank 1 reached the end of the program"):
        cluster.run(program)


def test_runs_queue(cluster, tmp_path):
    with ThreadPoolExecutor() as pool, herds.connect(cluster.peers_file) as other:
        with Gate(tmp_path) as gate:
            first = pool.submit(cluster.run, lambda ctx: gate.hold())
            gate.arrivals.wait(3)
            with pytest.raises(herds.Timeout):
                other.run(lambda ctx: gate.arrivals.add(), timeout=0.1)
            second = pool.submit(other.run, lambda ctx, x: ctx.pe + x, 10)
        assert (first.result(), second.result()) == ([None] * 3, [10, 11, 12])
    assert gate.arrivals.count == 3
