"""A key has one value, computed once and only when needed, and callers read their own writes."""

import operator

import numpy as np
import pytest

import herds
from tests.cluster.signals import Tally, eventually


@pytest.mark.parametrize(
    "make",
    [lambda: 7, lambda: float("nan"), lambda: "é" * 999, lambda: b"x", lambda: np.arange(10**5)],
)
def test_putting_an_equal_value_again_is_a_no_op(cluster, ns, make):
    with herds.connect(cluster.peers_file) as other:
        for client in (cluster, other):
            client.put((ns, 0, 0), make())
            client.flush()
    np.testing.assert_equal(cluster.fetch((ns, 0, 0)), make())


def test_the_same_code_on_the_same_inputs_is_a_no_op(cluster, ns, tmp_path):
    runs = Tally(tmp_path / "runs")
    source = cluster.put((ns, 0, 0), 1)
    for filename in ("here.py", "there.py"):
        scope = {"__name__": "__main__"}
        exec(compile("def f(x, runs): return runs.add() or x + 1", filename, "exec"), scope)
        assert cluster.fetch(cluster.transform((ns, 1, 0), scope["f"], [source], args=[runs])) == 2
    assert runs.count == 1


@pytest.mark.parametrize(
    "again",
    [
        lambda ctx, key: ctx.put(key, 1),
        lambda ctx, key: ctx.transform(key, abs, args=(-2,)),
        lambda ctx, key: ctx.transform(key, operator.neg, args=(-1,)),
        lambda ctx, key: ctx.transform([key], lambda: [1]),
        lambda ctx, key: ctx.concat(key, []),
    ],
)
def test_any_other_definition_is_refused_once(cluster, ns, again):
    key = cluster.transform((ns, 1, 0), abs, args=(-1,))
    again(cluster, key)
    neighbour = cluster.put((ns, 4, 0), "stands")
    with pytest.raises(herds.DuplicateKey, match=rf"\('{ns}', 1, 0\) on PE 1 .* new version"):
        cluster.flush()
    cluster.flush()
    assert cluster.fetch([key, neighbour]) == [1, "stands"]


def leave_region(ctx):
    with ctx.comm_region():
        pass


@pytest.mark.parametrize(
    "wait",
    [
        lambda ctx, ns: ctx.fetch((ns, 0, 0)),
        lambda ctx, ns: ctx.flush(),
        lambda ctx, ns: leave_region(ctx),
        lambda ctx, ns: ctx.close(),
    ],
    ids=["fetch from another PE", "flush", "region", "close"],
)
def test_a_refusal_reaches_its_own_caller_at_the_next_wait(cluster, ns, wait):
    cluster.put((ns, 0, 0), 0)
    cluster.put((ns, 1, 0), 1)
    cluster.flush()
    with herds.connect(cluster.peers_file) as other:
        other.put((ns, 1, 0), 1.0)
        assert cluster.fetch((ns, 1, 0)) == 1
        with pytest.raises(herds.DuplicateKey):
            wait(other, ns)
    cluster.flush()


def test_a_programs_refusal_fails_that_run_only(cluster, ns):
    with pytest.raises(herds.HerdsError, match="already defined differently"):
        cluster.run(lambda ctx: ctx.put((ns, 0, 0), ctx.pe, pe=0))
    assert cluster.run(lambda ctx: ctx.flush()) == [None] * 3


@pytest.mark.parametrize("pe", [0, 1])
def test_a_kernels_refusal_reaches_whoever_needs_the_kernel(cluster, ns, pe):
    taken = cluster.put((ns, 9, 0), "first", pe=pe)
    cluster.flush()
    with pytest.raises(herds.HerdsError, match="already defined differently"):
        cluster.fetch(cluster.transform((ns, 0, 0), lambda: herds.context().put(taken, 2) and 1))
    assert cluster.fetch(taken) == "first"


def test_a_failed_key_may_be_defined_anew_and_its_error_is_not_cached(cluster, ns):
    root = cluster.transform((ns, 0, 0), operator.floordiv, args=(1, 0))
    readers = [cluster.transform((ns, pe, 1), operator.neg, [root]) for pe in range(3)]
    for reader in readers:
        with pytest.raises(herds.TransformError, match=rf"\('{ns}', 0, 0\) on PE 0"):
            cluster.fetch(reader)
    cluster.put(readers[1], "a reader's own kernel has not failed")
    with pytest.raises(herds.DuplicateKey):
        cluster.flush()
    cluster.put(root, 5)
    assert cluster.fetch(readers) == [-5] * 3


def test_failed_outputs_may_be_defined_anew(cluster, ns):
    outs = cluster.transform([(ns, pe, 0) for pe in range(3)], lambda: 1 // 0)
    with pytest.raises(herds.TransformError):
        cluster.fetch(outs[1])
    assert cluster.fetch(cluster.transform(outs, lambda: (1, 2, 3))) == [1, 2, 3]


@pytest.mark.parametrize("fetched", [0, 1])
def test_failed_outputs_may_be_put(cluster, ns, fetched):
    outs = cluster.transform([(ns, pe, 0) for pe in range(3)], lambda: 1 // 0)
    with pytest.raises(herds.TransformError):
        cluster.fetch(outs[fetched])
    assert cluster.fetch(cluster.put(outs[fetched], "mended")) == "mended"


def test_a_kernel_runs_only_when_needed_and_once(cluster, ns, tmp_path):
    runs = Tally(tmp_path / "runs")
    root = cluster.transform((ns, 0, 0), lambda: runs.add() or 1)
    sides = [cluster.transform((ns, pe, 1), operator.neg, [root]) for pe in range(3)]
    total = cluster.transform((ns, 1, 2), lambda *all: sum(all), sides)
    cluster.transform((ns, 0, 3), lambda x: runs.add(), [root])
    cluster.flush()
    assert runs.count == 0
    assert cluster.run(lambda ctx: ctx.fetch([total, root])) == [[-3, 1]] * 3
    assert cluster.fetch(total) == -3
    assert runs.count == 1


def test_a_chain_of_100_000_with_a_missing_a_failing_and_a_good_root(cluster, ns):
    step = cluster.register(lambda x: x + 1)
    for version in range(1, 100_001):
        tip = cluster.transform((ns, 0, version), step, [(ns, 0, version - 1)])
    with pytest.raises(herds.MissingKey, match=rf"\('{ns}', 0, 0\) on PE 0 is not defined"):
        cluster.fetch(tip)
    cluster.transform((ns, 0, 0), operator.floordiv, args=(1, 0))
    with pytest.raises(herds.TransformError, match=rf"\('{ns}', 0, 0\) on PE 0"):
        cluster.fetch(tip)
    cluster.put((ns, 0, 0), 0)
    assert cluster.fetch(tip) == 100_000
    cluster.drop(ns)


def test_a_chain_that_changes_pe_at_every_step(cluster, ns):
    cluster.transform((ns, 0, 0), operator.floordiv, args=(1, 0))
    for index in range(1, 1201):
        tip = cluster.transform((ns, index, 0), lambda x: x + 1, [(ns, index - 1, 0)])
    with pytest.raises(herds.TransformError, match="ZeroDivisionError"):
        cluster.fetch(tip)
    cluster.put((ns, 0, 0), 0)
    assert cluster.fetch(tip) == 1200


def test_a_caller_reads_its_writes_across_pes(cluster, ns):
    def round_trips(ctx, name):
        for turn in range(100):
            out = ctx.transform((ns, name, turn), len, [herds.Ref((ns, name, turn), 2)], pe=0)
            ctx.put((ns, name, turn), b"x" * 3000 * turn, pe=2)
            assert ctx.fetch(out) == 3000 * turn

    round_trips(cluster, "client")
    cluster.run(lambda ctx: round_trips(ctx, ctx.pe))


def test_definitions_reach_others_without_a_flush(cluster, ns):
    with herds.connect(cluster.peers_file) as other:
        ref = other.put((ns, 0, 0), "seen")
        eventually(lambda: cluster.contains(ref))
        assert cluster.fetch(other.transform((ns, 1, 0), str.upper, [ref]), wait=True) == "SEEN"
