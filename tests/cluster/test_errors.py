"""What a user sees when a kernel fails, or when a call is malformed."""

import ctypes
import sys
import threading

import numpy as np
import pytest

import herds
from herds import Ref


class Picky(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} because {why}")


class Plain(Exception):
    pass


def throw(make):
    raise make()


@pytest.mark.parametrize(
    ("make", "summary", "cause"),
    [
        (lambda: Plain("mine"), "Plain: mine", Plain),
        (lambda: Picky("failed", "so"), "Picky: failed because so", type(None)),
        (lambda: ValueError(threading.Lock()), "ValueError: <unlocked", type(None)),
        (lambda: ValueError("\ud800" + "x" * 10**7), r"ValueError: \\ud800xxx", type(None)),
        (lambda: SystemExit(3), "SystemExit: 3", SystemExit),
        (KeyboardInterrupt, "KeyboardInterrupt", KeyboardInterrupt),
        (StopIteration, "StopIteration", StopIteration),
    ],
    ids=lambda case: case[:12] if isinstance(case, str) else "",
)
def test_a_kernels_exception_comes_with_its_key_and_traceback(cluster, ns, make, summary, cause):
    failing = cluster.transform((ns, 1, 0), throw, args=[make])
    heading = rf"^throw, computing key \('{ns}', 1, 0\) on PE 1, raised [\w.]*{summary}"
    with pytest.raises(herds.TransformError, match=heading) as caught:
        cluster.fetch(cluster.transform((ns, 0, 0), abs, [failing]))
    assert "in throw" in str(caught.value)
    assert "herds_server" not in str(caught.value)
    assert cause is type(None) or type(caught.value.__cause__) is cause
    assert cluster.inspect(failing).state == "failed"


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda: (1, 2, 3), "returned 3 values for 2 outputs"),
        (lambda: 1, "2 outputs need a tuple or list, not int"),
        (lambda: "ab", "not str"),
        (lambda: np.array(1), "not a 0-d array"),
        (lambda: (1, threading.Lock()), "lock"),
        (lambda: (1, Ref((0, 0, 0), 7)), "PE 7 is out of range"),
    ],
)
def test_a_wrong_result_fails_every_output(cluster, ns, result, cause):
    for out in cluster.transform([(ns, 0, 0), (ns, 1, 0)], result):
        with pytest.raises(herds.TransformError, match=f"'{ns}'.*{cause}"):
            cluster.fetch(out)


def test_a_programs_unpicklable_result_names_its_rank(cluster):
    with pytest.raises(herds.ProgramError, match=r"on rank 2, .*lock"):
        cluster.run(lambda ctx: threading.Lock() if ctx.pe == 2 else None)
    with pytest.raises(herds.ProgramError, match=r"on rank 0, raised SystemExit"):
        cluster.run(lambda ctx: ctx.pe or sys.exit())


KEY = ("malformed", 0, 0)
OTHER = ("malformed", 1, 0)
RANGE = herds.KeyRange("malformed", range(3))


def capturing(value):
    return lambda: value


MALFORMED = [
    (lambda c: c.put("name", 1), TypeError, "a key is a tuple"),
    (lambda c: c.put((1, 2), 1), TypeError, "a key is a tuple"),
    (lambda c: c.put(list(KEY), 1), TypeError, "a key is a tuple"),
    (lambda c: c.put((0, 1.0, 0), 1), TypeError, "index must be an int or a str"),
    (lambda c: c.put((True, 0, 0), 1), TypeError, "namespace must be an int or a str"),
    (lambda c: c.put((0, 0, None), 1), TypeError, "version must be an int or a str"),
    (lambda c: c.put((0, 2**63, 0), 1), ValueError, "64 signed bits"),
    (lambda c: c.put(("n" * 2000, 0, 0), 1), ValueError, "2,000 characters"),
    (lambda c: c.put(("\ud800", 0, 0), 1), ValueError, "surrogates"),
    (lambda c: c.put(KEY, 1, pe=3), ValueError, "PE 3 is out of range: .* 0 to 2"),
    (lambda c: c.put(KEY, 1, pe=-1), ValueError, "PE -1 is out of range"),
    (lambda c: c.put(KEY, 1, pe="0"), TypeError, "a PE is an int"),
    (lambda c: c.put(Ref(KEY, 3), 1), ValueError, "PE 3 is out of range"),
    (lambda c: c.put(KEY, threading.Lock()), TypeError, "lock"),
    (lambda c: c.put(KEY, c), TypeError, r"use herds.context\(\)"),
    (lambda c: c.transform(KEY, 5), TypeError, "expected a function"),
    (lambda c: c.transform([], abs), ValueError, "one or more different keys"),
    (lambda c: c.transform([KEY, KEY], abs), ValueError, "one or more different keys"),
    (lambda c: c.transform(KEY, abs, OTHER), TypeError, "inputs must be a list of keys"),
    (lambda c: c.transform(KEY, abs, Ref(OTHER, 0)), TypeError, "inputs must be a list of keys"),
    (lambda c: c.transform(KEY, sum, RANGE), TypeError, "Use map .* concat"),
    (lambda c: c.transform(KEY, sum, [RANGE]), TypeError, "Use map .* concat"),
    (lambda c: c.transform(KEY, abs, [OTHER, 5]), TypeError, "a key is a tuple"),
    (lambda c: c.transform(KEY, abs, None), TypeError, "inputs must be a list of keys"),
    (lambda c: c.transform(KEY, abs, np.zeros((2, 3), int)), TypeError, "a key is a tuple"),
    (lambda c: c.transform(KEY, abs, validate=False), TypeError, "expected a function"),
    (lambda c: c.transform(KEY, abs, args="ab"), TypeError, "args must be a tuple or a list"),
    (lambda c: c.transform(KEY, abs, args=[threading.Lock()]), TypeError, "lock"),
    (lambda c: c.transform(KEY, capturing(threading.Lock())), TypeError, "variable 'value'"),
    (lambda c: c.transform(KEY, capturing(c)), TypeError, r"use herds.context\(\)"),
    (lambda c: c.transform(KEY, abs, device="tpu"), ValueError, "device must be"),
    (lambda c: c.transform(KEY, abs, replicas=0), ValueError, "at least 1"),
    (lambda c: c.transfer_to_remote(KEY, 3), ValueError, "PE 3 is out of range"),
    (lambda c: c.transfer_from_remote(KEY, None), TypeError, "a PE is an int"),
    (lambda c: c.concat(KEY, OTHER), TypeError, "keys must be a list of keys"),
    (lambda c: c.register(abs, name=""), ValueError, "a name is a str"),
    (lambda c: c.fetch([KEY, 5]), TypeError, "a key is a tuple"),
    (lambda c: c.fetch(KEY, timeout=-1), ValueError, "timeout"),
    (lambda c: c.fetch(KEY, timeout=float("nan")), ValueError, "timeout"),
    (lambda c: c.fetch(KEY, timeout="1"), TypeError, "timeout must be a number"),
    (lambda c: c.run(abs, timeout=-1), ValueError, "timeout"),
    (lambda c: c.run(None), TypeError, "expected a function"),
    (lambda c: c.keys(1.5), TypeError, "namespace must be"),
]


@pytest.mark.parametrize(("call", "kind", "cause"), MALFORMED)
def test_a_malformed_call_raises_at_once_and_defines_nothing(cluster, call, kind, cause):
    with pytest.raises(kind, match=cause):
        call(cluster)
    cluster.flush()
    assert not list(cluster.keys("malformed"))


def test_an_endless_timeout_is_no_timeout(cluster, ns):
    ref = cluster.put((ns, 0, 0), np.ones(10**6))
    assert [cluster.fetch(ref, timeout=t).sum() for t in (float("inf"), 1e300)] == [10**6] * 2
    assert cluster.run(lambda ctx: ctx.pe, timeout=1e300) == [0, 1, 2]


def test_a_kernel_that_always_crashes_is_named_and_the_rest_survives():
    with herds.local(2) as cluster:
        kept = [cluster.put(("kept", pe, 0), pe) for pe in range(2)]
        crash = cluster.transform(("crash", 1, 0), lambda: ctypes.string_at(0))
        with pytest.raises(herds.TransformError, match=r"\('crash', 1, 0\) on PE 1"):
            cluster.fetch(cluster.transform(("reader", 0, 0), abs, [crash]))
        assert cluster.status()[1].epoch <= 5
        assert cluster.fetch([*kept, cluster.transform(crash, int)]) == [0, 1, 0]
