"""Replication and replay: wrong results are caught, and right ones raise no alarm."""

import os
import struct
from collections import Counter

import numpy as np
import pytest

import herds

both_ways = pytest.mark.parametrize("spread", [False, True], ids=["local", "spread"])


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "runs")


class Runs:
    """Each run of a kernel, as (host, attempt, replica), whichever node it was on."""

    def __init__(self, path):
        self.path = str(path)
        path.touch()

    def note(self):
        context = herds.context()
        with open(self.path, "a") as file:
            file.write(f"{context.host} {context.attempt} {context.replica}\n")

    def all(self):
        with open(self.path) as file:
            return sorted(tuple(map(int, line.split())) for line in file)


@pytest.fixture
def counted(cluster):
    """What the nodes have counted since the test began."""

    def totals():
        counts = Counter()
        for node in cluster.status():
            counts.update({("retries", node.rank): node.retries})
            counts.update({("rejections", node.rank): node.rejections})
            counts.update({("mismatches", pe): n for pe, n in node.mismatches.items()})
        return counts

    before = totals()
    return lambda: totals() - before


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def test_replicas_run_where_they_are_asked_to(cluster, ns, runs):
    cluster.transform((ns, 1, 0), lambda: runs.note() or 7, replicas=3)
    cluster.transform((ns, 2, 0), lambda x: runs.note() or x, [(ns, 1, 0)], replicas=3, spread=True)
    assert cluster.fetch((ns, 2, 0)) == 7
    local, spread = [(1, 0, 0), (1, 0, 1), (1, 0, 2)], [(2, 0, 0), (0, 0, 1), (1, 0, 2)]
    assert runs.all() == sorted(local + spread)


def padded_records():
    dtype = np.dtype([("flag", "u1"), ("weight", "f8")], align=True)
    records = np.frombuffer(bytearray(os.urandom(4 * dtype.itemsize)), dtype)
    records["flag"], records["weight"] = 1, 2.5
    return records


def shuffled(items):
    return np.random.default_rng().permutation(items).tolist()


def any_nan():
    return struct.unpack("<d", os.urandom(6) + b"\xf8\x7f")[0]


WORDS = [f"word {i}" for i in range(50)]
EQUAL_BUT_LAID_OUT_DIFFERENTLY = {
    "set": lambda: set(shuffled(WORDS)),
    "large set": lambda: set(shuffled([f"word {i}" for i in range(30_000)])),
    "dict": lambda: {word: len(word) for word in shuffled(WORDS)},
    "nan": any_nan,
    "nans": lambda: np.array([1.0, any_nan()]),
    "padded records": padded_records,
    "nested": lambda: [{"words": frozenset(shuffled(WORDS))}, (any_nan(), padded_records())],
}


@both_ways
@pytest.mark.parametrize("kind", EQUAL_BUT_LAID_OUT_DIFFERENTLY)
def test_equal_values_raise_no_alarm(cluster, ns, counted, kind, spread):
    make = EQUAL_BUT_LAID_OUT_DIFFERENTLY[kind]
    options = {"replicas": 3, "spread": spread, "retries": 0}
    one = cluster.transform((ns, 0, 0), make, **options)
    several = cluster.transform([(ns, 1, 0), (ns, 2, 0)], lambda: (make(), make()), **options)
    assert {type(value) for value in cluster.fetch([one, *several])} == {type(make())}
    assert not counted()


FROM_EIGHT_BYTES = {
    "int": lambda data: int.from_bytes(data, signed=True),
    "float": lambda data: struct.unpack("<d", data)[0],
    "zero": lambda data: struct.unpack("<d", bytes(b ^ ord("a") for b in data))[0],
    "str": lambda data: data.decode("latin-1"),
    "array": lambda data: np.frombuffer(data, np.float32),
    "set in a dict": lambda data: {"members": {data, b"other"}},
}


@both_ways
@pytest.mark.parametrize("kind", FROM_EIGHT_BYTES)
def test_every_flipped_bit_is_outvoted(cluster, ns, counted, kind, spread):
    build, right = FROM_EIGHT_BYTES[kind], b"aaaaaaaa"

    def kernel(bit):
        return build(flipped(right, bit) if herds.context().replica == bit % 3 else right)

    refs = [
        cluster.transform((ns, bit, 0), kernel, args=(bit,), replicas=3, spread=spread)
        for bit in range(64)
    ]
    np.testing.assert_equal(cluster.fetch(refs), [build(right)] * 64)
    assert counted().total() == 64
    assert {what for what, _ in counted()} == {"mismatches"}


@both_ways
def test_a_flip_in_one_of_several_large_outputs_is_outvoted(cluster, ns, counted, spread):
    def kernel():
        large = np.arange(100_000)
        large[77_777] ^= herds.context().replica == 0
        return "small", large

    refs = cluster.transform([(ns, 1, 0), (ns, 2, 0)], kernel, replicas=3, spread=spread)
    small, large = cluster.fetch(refs)
    assert small == "small" and np.array_equal(large, np.arange(100_000))
    assert counted() == {("mismatches", 1): 1}


@both_ways
@pytest.mark.parametrize("vectorized", [False, True])
def test_a_map_is_guarded_too(cluster, ns, counted, spread, vectorized):
    def square(x):
        return x * x + (x == 40) * (herds.context().replica == 1)

    source = cluster.put(herds.KeyRange(ns, range(90)), np.arange(90))
    out = herds.KeyRange(ns, range(90), 1)
    cluster.map(out, square, [source], vectorized=vectorized, replicas=3, spread=spread)
    assert list(cluster.fetch(out)) == [i * i for i in range(90)]
    assert counted().total() == 1


# Two replicas can only tie, which counts against both.
@pytest.mark.parametrize(("replicas", "blame"), [(3, {1: 30}), (2, {0: 10, 1: 30, 2: 20})])
def test_a_bad_host_stands_out(cluster, ns, counted, replicas, blame):
    def kernel(i):
        return i ^ (herds.context().host == 1)

    refs = [
        cluster.transform((ns, i, 0), kernel, args=(i,), replicas=replicas, spread=True)
        for i in range(30)
    ]
    assert cluster.fetch(refs) == list(range(30))
    blamed = {pe: n for (what, pe), n in counted().items() if what == "mismatches"}
    assert blamed == blame


@both_ways
def test_a_tie_is_run_again(cluster, ns, counted, spread):
    def kernel():
        context = herds.context()
        return context.replica if context.attempt < 2 else "settled"

    assert cluster.fetch(cluster.transform((ns, 0, 0), kernel, replicas=2, spread=spread)) == (
        "settled"
    )
    assert counted()["retries", 0] == 2


@both_ways
def test_replicas_that_never_agree_fail_the_key_alone(cluster, ns, runs, spread):
    ref = cluster.transform(
        (ns, 0, 0), lambda: runs.note() or os.urandom(8), replicas=3, spread=spread
    )
    reader = cluster.transform((ns, 1, 0), len, [ref])
    for key in (reader, ref):
        with pytest.raises(herds.ValidationFailed, match=rf"'{ns}', 0, 0.*4 attempts.*1 of 3"):
            cluster.fetch(key)
    assert len(runs.all()) == 4 * 3
    cluster.put(ref, b"mended")
    assert cluster.fetch(reader) == 6


@both_ways
def test_a_replica_that_raises_is_outvoted(cluster, ns, spread):
    def kernel():
        return 1 // bool(herds.context().replica)

    ref = cluster.transform((ns, 0, 0), kernel, replicas=3, spread=spread, retries=0)
    assert cluster.fetch(ref) == 1


@both_ways
def test_replicas_share_their_random_numbers_but_not_their_inputs(cluster, ns, counted, spread):
    def kernel(items, extra):
        items.append(extra.pop())
        return items, herds.context().rng.random()

    source = cluster.put((ns, 1, 0), [1])
    ref = cluster.transform((ns, 0, 0), kernel, [source], args=([2],), replicas=3, spread=spread)
    assert cluster.fetch(ref)[0] == [1, 2]
    assert not counted()


def test_validate_has_the_work_repeated(cluster, ns, counted):
    def attempt():
        return herds.context().attempt

    assert cluster.fetch(cluster.transform((ns, 1, 0), attempt, validate=lambda n: n == 3)) == 3
    assert counted() == {("retries", 1): 3, ("rejections", 1): 3}
    with pytest.raises(herds.ValidationFailed, match="validate refused"):
        cluster.fetch(cluster.transform((ns, 2, 0), attempt, validate=lambda n: n == 3, retries=2))


@both_ways
def test_validate_sees_all_outputs_and_cannot_change_them(cluster, ns, spread):
    def check(outputs):
        outputs[1].append("checked")
        return outputs[0] == 1

    refs = cluster.transform(
        [(ns, 0, 0), (ns, 1, 0)],
        lambda: (herds.context().attempt, []),
        validate=check,
        replicas=2,
        spread=spread,
    )
    assert cluster.fetch(refs) == [1, []]


def test_an_exception_is_retried_only_on_request(cluster, ns):
    def flaky():
        if herds.context().attempt < 2:
            raise OSError("not yet")
        return "at last"

    assert cluster.fetch(cluster.transform((ns, 0, 0), flaky, retries=2)) == "at last"
    with pytest.raises(herds.TransformError, match="not yet"):
        cluster.fetch(cluster.transform((ns, 1, 0), flaky))
    with pytest.raises(herds.ValidationFailed, match="last of 2 attempts") as caught:
        cluster.fetch(cluster.transform((ns, 2, 0), flaky, retries=1))
    assert isinstance(caught.value.__cause__, OSError)


@both_ways
def test_only_the_accepted_result_defines_keys(cluster, ns, runs, spread):
    def parent():
        context = herds.context()
        # One replica of each attempt is wrong in nothing but what it defines.
        name = f"attempt {context.attempt}" if context.replica else "wrong"
        context.transform((ns, name, 0), lambda: runs.note() or np.ones(50_000), pe=2)
        return context.attempt

    with cluster.comm_region():
        cluster.transform((ns, 0, 0), parent, replicas=3, spread=spread, validate=bool)
    children = [ref for ref in cluster.keys(ns) if ref.key.index != 0]
    assert children == [herds.Ref((ns, "attempt 1", 0), 2)]
    assert cluster.fetch(children[0]).sum() == 50_000
    assert runs.all() == [(2, 0, 0)]


@both_ways
def test_a_replicated_kernel_may_return_a_ref(cluster, ns, spread):
    def countdown(n):
        if not n:
            return "done"
        return herds.context().transform(
            (ns, n - 1, 0), countdown, args=(n - 1,), replicas=3, spread=spread
        )

    ref = cluster.transform((ns, 5, 0), countdown, args=(5,), replicas=3, spread=spread)
    assert cluster.fetch(ref) == "done"
    assert {ref.pe for ref in cluster.keys(ns)} == {2}
