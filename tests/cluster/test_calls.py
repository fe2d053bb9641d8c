"""Every `Context` call, from a client, a program and a kernel."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import herds
from herds import Key, Ref
from tests.cluster.signals import Tally


@pytest.fixture(params=["client", "program", "kernel"])
def define(request, cluster, ns):
    """Call `body(context)` from each kind of caller; the last two live on PE 1."""

    def define(body):
        if request.param == "client":
            body(cluster)
        elif request.param == "program":
            cluster.run(lambda ctx: ctx.pe == 1 and body(ctx) and None)
        else:
            parent = (f"{ns} parent", 1, 0)
            cluster.fetch(cluster.transform(parent, lambda: body(herds.context()) and None))

    define.rank = None if request.param == "client" else 1
    return define


@pytest.fixture(params=["client", "program"])
def ask(request, cluster):
    """Return `body(context)` from each kind of caller that may wait."""
    if request.param == "client":
        return lambda body: body(cluster)
    return lambda body: cluster.run(lambda ctx: body(ctx) if ctx.pe == 1 else None)[1]


def test_where_a_bare_key_lives(cluster, ns, define):
    def body(ctx):
        refs = [ctx.put((ns, 5, 0), "bare"), ctx.put((ns, 5, 1), "placed", pe=0)]
        ctx.put((ns, "report", 0), (refs, ctx.pe, ctx.npes, ctx.home((ns, 5, 0))), pe=0)

    define(body)
    bare = 2 if define.rank is None else define.rank
    refs = [Ref((ns, 5, 0), bare), Ref((ns, 5, 1), 0)]
    assert cluster.fetch((ns, "report", 0), pe=0) == (refs, define.rank, 3, 2)
    assert cluster.fetch(refs) == ["bare", "placed"]


def test_a_key_is_unique_within_a_pe_only(cluster, ns):
    for pe in range(3):
        cluster.put((ns, 0, 0), pe, pe=pe)
        cluster.transform((ns, 0, 1), operator.neg, [(ns, 0, 0)], pe=pe)
    assert [cluster.fetch((ns, 0, 1), pe=pe) for pe in range(3)] == [0, -1, -2]


def test_homes_depend_on_the_index_alone(cluster):
    assert [cluster.home(("a", i, 9)) for i in (0, 4, -1, np.int8(5), 2**63 - 1)] == [0, 1, 2, 2, 1]
    names = [f"name {i}" for i in range(30)]
    homes = [cluster.home(("a", name, 0)) for name in names]
    assert set(homes) == {0, 1, 2}
    assert cluster.run(lambda ctx: [ctx.home((7, name, "v")) for name in names]) == [homes] * 3


def test_all_spellings_of_a_key_are_one_key(cluster, ns):
    ref = cluster.put((ns, 4, -(2**63)), "value")
    spellings = [ref, ref.key, Key(ns, 4, -(2**63)), (np.str_(ns), np.uint8(4), np.int64(-(2**63)))]
    assert cluster.fetch(spellings) == ["value"] * 4
    assert not cluster.contains((ns, "4", -(2**63)), pe=1)
    assert cluster.fetch([]) == []


def test_inputs_are_pulled_from_any_pe_and_args_follow_them(cluster, ns, define):
    def body(ctx):
        inputs = [ctx.put((ns, 0, 0), 10 * pe, pe=pe) for pe in (2, 0, 1)]
        ctx.transform((ns, 1, 0), lambda *all: all, [*inputs, inputs[0]], args=("x", [1]), pe=2)

    define(body)
    assert cluster.fetch((ns, 1, 0), pe=2) == (20, 0, 10, 20, "x", [1])


def test_several_outputs_on_several_pes_come_from_one_run(cluster, ns, define, tmp_path):
    runs = Tally(tmp_path / "runs")
    outs = [Ref((ns, i, 0), pe) for i, pe in enumerate([2, 0, 1, 2])]

    def split():
        runs.add()
        return herds.context().pe, np.arange(3), None, "last"

    define(lambda ctx: ctx.transform(outs, split))
    assert cluster.fetch(outs[1]).tolist() == [0, 1, 2]
    assert cluster.fetch([outs[3], outs[2], outs[0]]) == ["last", None, 2]
    assert runs.count == 1


def test_a_list_of_one_output_takes_a_sequence_of_one(cluster, ns):
    (ref,) = cluster.transform([(ns, 0, 0)], lambda: [[1, 2]])
    assert cluster.fetch(ref) == [1, 2]


def test_a_kernel_knows_its_key_and_inputs(cluster, ns):
    def describe(_):
        context = herds.context()
        return context.key, context.inputs, context.pe, context.xp.__name__

    source = cluster.put((ns, 0, 0), 1)
    out = cluster.transform((ns, 1, "v"), describe, [source])
    assert cluster.fetch(out) == (Key(ns, 1, "v"), [source], 1, "numpy")
    with pytest.raises(herds.HerdsError, match="inside a kernel"):
        herds.context()


def test_a_kernels_generator_is_seeded_by_key_and_pe(cluster, ns):
    def draw():
        return herds.context().rng.random()

    refs = [cluster.transform((ns, i, 0), draw, pe=pe) for i in range(2) for pe in range(2)]
    draws = cluster.fetch(refs)
    assert len(set(draws)) == 4
    cluster.delete(refs[3])
    assert cluster.fetch(cluster.transform(refs[3], draw)) == draws[3]


def test_nested_definitions_are_lazy_and_lost_with_a_failed_kernel(cluster, ns):
    def parent(fail):
        context = herds.context()
        context.transform((ns, "child", fail), operator.neg, args=(3,), pe=2)
        return 1 // (1 - fail)

    with pytest.raises(herds.TransformError):
        cluster.fetch(cluster.transform((ns, 0, 1), parent, args=(1,)))
    assert cluster.fetch(cluster.transform((ns, 0, 0), parent, args=(0,))) == 1
    assert cluster.inspect((ns, "child", 0), pe=2).state == "lazy"
    assert cluster.fetch((ns, "child", 0), pe=2) == -3
    assert not cluster.contains((ns, "child", 1), pe=2)


def test_recursion_by_returning_a_ref(cluster, ns):
    def fibonacci(n):
        if n < 2:
            return n
        context = herds.context()
        terms = [
            context.transform((ns, k, 0), fibonacci, args=(k,), pe=k % 3) for k in (n - 1, n - 2)
        ]
        return context.transform((ns, n, "sum"), operator.add, terms)

    assert cluster.fetch(cluster.transform((ns, 50, 0), fibonacci, args=(50,))) == 12586269025


def test_tail_recursion_deeper_than_pythons_stack(cluster, ns):
    def count_down(n):
        return herds.context().transform((ns, n - 1, 0), count_down, args=(n - 1,)) if n else "end"

    assert cluster.fetch(cluster.transform((ns, 1500, 0), count_down, args=(1500,))) == "end"


def test_one_of_several_outputs_may_be_a_ref(cluster, ns):
    far = cluster.put((ns, 2, 0), "far")
    outs = cluster.transform([(ns, 0, 0), (ns, 1, 0)], lambda: ([far], far))
    assert cluster.fetch(outs) == [[far], "far"]


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx: ctx.fetch((0, 0, 0)),
        lambda ctx: ctx.flush(),
        lambda ctx: ctx.delete((0, 0, 0)),
        lambda ctx: ctx.drop(0),
        lambda ctx: ctx.contains((0, 0, 0)),
        lambda ctx: ctx.keys(),
        lambda ctx: ctx.comm_region().__enter__(),
    ],
)
def test_a_kernel_may_not_wait_or_delete(cluster, ns, call):
    with pytest.raises(herds.TransformError, match="may not wait"):
        cluster.fetch(cluster.transform((ns, 0, 0), lambda: call(herds.context())))


def test_a_push_evaluates_at_once(cluster, ns, define, tmp_path):
    runs = Tally(tmp_path / "runs")

    def body(ctx):
        source = ctx.transform((ns, 1, 0), lambda: runs.add() or "pushed")
        ctx.transfer_to_remote(source, 0)
        ctx.transfer_to_remote((ns, 1, 0), 2, as_key=(ns, 9, 9))
        ctx.transfer_to_remote(source, 1)

    define(body)
    runs.wait()
    assert cluster.fetch([Ref((ns, 1, 0), 0), Ref((ns, 9, 9), 2)]) == ["pushed"] * 2
    assert runs.count == 1


def test_a_pull_is_lazy(cluster, ns, define):
    def body(ctx):
        ctx.transform((ns, 1, 0), lambda: "pulled", pe=0)
        ctx.transfer_from_remote((ns, 1, 0), 0)
        ctx.transfer_from_remote((ns, 1, 0), 0, as_key=(ns, 4, 0))

    define(body)
    assert cluster.inspect((ns, 1, 0), pe=0).state == "lazy"
    assert cluster.fetch([(ns, 1, 0), (ns, 4, 0)], pe=1) == ["pulled"] * 2


def test_concat_joins_local_and_remote_keys_in_order(cluster, ns, define):
    def body(ctx):
        parts = [np.array([1, 2]), 3, np.empty(0), np.arange(4, 6)]
        refs = [ctx.put((ns, i, 0), part, pe=-i % 3) for i, part in enumerate(parts)]
        ctx.concat((ns, 1, 1), refs)

    define(body)
    joined = cluster.fetch((ns, 1, 1))
    assert (joined.tolist(), joined.dtype) == ([1, 2, 3, 4, 5], np.int64)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([], np.empty(0)),
        ([1, 2.5], np.array([1, 2.5])),
        ([b"ab", b"", b"c" * 999], b"ab" + b"c" * 999),
        ([np.ones((1, 2), "f4"), np.ones((2, 2), "f4")], np.ones((3, 2), "f4")),
    ],
    ids=["nothing", "numbers", "bytes", "rows"],
)
def test_what_concat_gives(cluster, ns, parts, expected):
    refs = [cluster.put((ns, i, 0), part) for i, part in enumerate(parts)]
    joined = cluster.fetch(cluster.concat((ns, 0, 1), refs))
    assert type(joined) is type(expected)
    np.testing.assert_array_equal(joined, expected, strict=True)


def test_concat_names_what_it_cannot_join(cluster, ns):
    refs = [cluster.put((ns, 0, 0), b"a"), cluster.put((ns, 1, 0), 1)]
    with pytest.raises(herds.TransformError, match=f"(?s){ns}.*bytes, int"):
        cluster.fetch(cluster.concat((ns, 0, 1), refs))


def test_a_handle_and_a_name_stand_for_a_function(cluster, ns, define):
    handle = cluster.register(lambda x: x + 1, name=ns)

    def body(ctx):
        ctx.transform((ns, 0, 0), handle, args=(1,), pe=0)
        ctx.transform((ns, 0, 1), ns, [(ns, 0, 0)], pe=0)
        ctx.transform((ns, 0, 2), ctx.register(operator.neg), [(ns, 0, 1)], pe=0)

    define(body)
    assert cluster.fetch((ns, 0, 2)) == -3


def test_a_name_serves_other_clients_and_recipes_bind_its_code(cluster, ns, ask):
    ask(lambda ctx: ctx.register(lambda: "old", name=ns) and None)
    with herds.connect(cluster.peers_file) as other:
        before = [other.transform((ns, pe, 0), ns) for pe in range(3)]
        other.flush()
        cluster.register(lambda: "new", name=ns)
        after = [other.transform((ns, pe, 1), ns) for pe in range(3)]
        assert other.fetch(before + after) == ["old"] * 3 + ["new"] * 3


def test_an_unregistered_name_is_refused(cluster, ns):
    ref = cluster.transform((ns, 0, 0), "no such kernel")
    with pytest.raises(herds.MissingKey, match="'no such kernel', which is not registered"):
        cluster.fetch(ref)
    assert not cluster.contains(ref)


def test_contains_keys_and_inspect_evaluate_nothing(cluster, ns, ask):
    def body(ctx):
        source = ctx.put((ns, 0, 0), np.zeros(100), pe=0)
        pair = ctx.transform([Ref((ns, 1, 0), 1), Ref((ns, "two", 0), 2)], np.modf, [source])
        found = [ctx.contains(ref) for ref in (source, *pair, Ref((ns, 0, 0), 1))]
        return [source, *pair], found, list(ctx.keys(ns)), set(ctx.keys()), ctx.inspect(pair[0])

    refs, found, listed, everything, info = ask(body)
    assert found == [True, True, True, False]
    assert listed == refs
    assert everything >= set(refs)
    assert (info.state, info.kernel, info.inputs) == ("lazy", "modf", (refs[0],))
    assert cluster.inspect(refs[0]).nbytes >= 800


def test_keys_lists_more_than_a_page(cluster, ns):
    refs = {cluster.put((ns, i, 0), i, pe=1) for i in range(20_000)}
    listed = list(cluster.keys(ns))
    assert len(listed) == len(refs)
    assert set(listed) == refs
    cluster.drop(ns)


def test_threads_share_a_cluster(cluster, ns):
    def work(thread):
        total = 0
        for turn in range(10):
            with cluster.comm_region():
                last = cluster.put((ns, 0, f"{thread} {turn}"), thread)
                for i in range(1, 30):
                    last = cluster.transform((ns, i, last.key.version), lambda x: x + 1, [last])
            assert cluster.inspect(last).state == "stored"
            total += cluster.fetch(last)
        return total, cluster.run(lambda ctx: ctx.allreduce(thread))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [(10 * (t + 29), [3 * t] * 3) for t in range(8)]


def test_a_closed_cluster_says_so(cluster, ns):
    with herds.connect(cluster.peers_file) as other:
        other.put((ns, 0, 0), 1)
    for call in (
        lambda: other.put((ns, 1, 0), 1),
        lambda: other.transform((ns, 1, 0), abs),
        lambda: other.fetch((ns, 0, 0)),
        lambda: other.run(abs),
        other.flush,
    ):
        with pytest.raises(herds.HerdsError, match="has been closed"):
            call()
    assert cluster.fetch((ns, 0, 0)) == 1


def test_many_inputs_may_be_spelled_with_numpys_strings(cluster, ns):
    cluster.put((ns, 1, 0), 1)
    inputs = [(np.str_(ns), 1, 0)] * 100
    assert cluster.fetch(cluster.transform((ns, 0, 0), lambda *ones: sum(ones), inputs)) == 100


def test_a_check_runs_even_if_it_is_false_as_an_object(cluster, ns):
    class Allowed(set):
        __call__ = set.__contains__

    cluster.transform((ns, 0, 0), int)
    with pytest.raises(herds.ValidationFailed):
        cluster.fetch(cluster.transform((ns, 0, 1), int, validate=Allowed()))


@pytest.mark.parametrize("as_range", [False, True])
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [1, 0]]), [1, None, None, 4]),
        ([2**63 + 1, 1], [2**63 + 1, 1]),
        ([2**63 + 1, -1], [2**63 + 1, -1]),
        ([np.uint64(2**62 + 1), -1], [2**62 + 1, -1]),
        (np.zeros((2, 1, 0)), [[], []]),
    ],
)
def test_concat_changes_no_item(cluster, ns, parts, expected, as_range):
    keys = herds.KeyRange(ns, range(2))
    keys = cluster.put(keys, parts) if as_range else list(map(cluster.put, keys, parts))
    assert cluster.fetch(cluster.concat((ns, 0, 1), keys)).tolist() == expected


def test_a_timeout_may_be_any_real_number(cluster, ns):
    with pytest.raises(herds.Timeout, match=r"0\.125 s"):
        cluster.fetch((ns, 0, 0), wait=True, timeout=np.float32(0.125))


@pytest.mark.parametrize("args", ["ab", {"a": 1}, np.arange(2)])
def test_a_map_does_not_unpack_a_lone_argument(cluster, ns, args):
    with pytest.raises(TypeError, match="args must be a tuple or a list"):
        cluster.map(herds.KeyRange(ns, range(2)), print, args=args)
