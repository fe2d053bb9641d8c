"""Capturing functions within one process: what is code, what is a capture, and what is new."""

import functools
import gc
import linecache
import operator
import os
import pickle
import random
import sys
import textwrap
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from herds_proto.code import Registered, capture, check_captures, load
from herds_proto.errors import VersionMismatch
from herds_proto.pickling import dumps


def define(source, namespace=None, file="<cell>"):
    """Run source as a notebook would, and give its globals."""
    namespace = {"__name__": "notebook"} if namespace is None else namespace
    exec(compile(textwrap.dedent(source), file, "exec"), namespace)
    return namespace


def shipped(fn):
    """Capture now, and give a function that makes each run as a node would."""
    code, captures = capture(fn)
    frozen, loaded = [dumps(value) for value in captures], load(code.payload)
    return lambda *args: loaded.bind([pickle.loads(value) for value in frozen])(*args)


def id_of(fn):
    return capture(fn)[0].id


def test_fresh_closures_share_one_code():
    def make(i, table):
        return lambda x, j=i + 1, *, k=i + 2: (x, i, table, j, k)

    tables = [[1], [2]]
    (first, _), (second, captures) = capture(make(1, tables[0])), capture(make(5, tables[1]))
    assert first is second
    assert captures == (5, [2], 6, 7)
    assert captures[1] is tables[1]
    assert load(first.payload).bind(captures)(0) == (0, 5, [2], 6, 7)


CARRIERS = """
    import functools

    class Line:
        def __init__(self, slope, offsets):
            self.slope, self.offsets, self.finish = slope, offsets, abs

        def __call__(self, x):
            self.slope += 1
            return self.finish(self.slope * x + sum(self.offsets))

    def line(slope, finish, x, *, offsets):
        return finish((slope + 1) * x + sum(offsets))

    partial = lambda slope, offsets: functools.partial(line, slope, abs, offsets=offsets)
    method = lambda *state: Line(*state).__call__
"""


@pytest.mark.parametrize("name", ["partial", "method", "Line"])
def test_fresh_partials_methods_and_objects_share_one_code(name):
    make = define(CARRIERS)[name]
    capture(make(0, []))  # Pickling leaves a note in a class, the first time.
    (first, _), (second, captures) = capture(make(1, [1])), capture(make(5, [2, 3]))
    assert first is second
    assert captures == (5, [2, 3])
    for offsets in [2, 3], np.arange(2, 4), (5,), {5: "a"}, {5}, [1, 4] + [0] * 99:
        run = shipped(make(-7, offsets))
        assert [run(10), run(10)] == [55, 55]


@pytest.mark.parametrize("name", ["partial", "method"])
def test_heavy_data_goes_with_the_code_whatever_came_before(name):
    make = define(CARRIERS)[name]
    sizes = [len(capture(make(1, np.zeros(n)))[1]) for n in (2, 9999, 2, 9999)]
    assert sizes == [2, 1, 2, 1]


@pytest.mark.parametrize(
    "source",
    [
        "ALL = [c]\nC.m = lambda self: self in ALL",
        "ALL = {1: [c]}\nC.m = lambda self: self in ALL[1]",
        "c.child = [[c]]\nC.m = lambda self: self.child[0][0] is self",
        "c.again = lambda: c\nC.m = lambda self: self.again() is self",
        "c.a = c.b = []\nC.m = lambda self: self.a is self.b",
        "L = c.a = []\nC.m = lambda self: self.a is L",
        "C.__setstate__ = lambda self, _: setattr(self, 'n', 7)\nC.m = lambda self: self.n == 7",
    ],
)
def test_an_object_arrives_as_its_pickle_would(source):
    cell = define(f"class C: pass\nc = C()\nc.n = 1\n{source}")
    assert shipped(cell["c"].m)() is True


def test_two_variables_that_hold_one_list_still_do():
    def make(a, b):
        return lambda: a is b

    one = []
    assert [shipped(make(one, other))() for other in ([], one, [])] == [False, True, False]


def test_a_cell_may_hold_data_at_one_call_and_code_at_the_next():
    def make(held):
        return lambda: held(-2) if callable(held) else held

    for held, expected in [(3, 3), (abs, 2), ([1], [1]), (lambda x: x * 2, -4), (4, 4)] * 2:
        assert shipped(make(held))() == expected


def test_fresh_helpers_are_told_apart_by_what_they_hold():
    def make(scale):
        def helper(x):
            return x * scale

        return lambda x: helper(x)

    assert [repr(shipped(make(s))(1)) for s in (1, 1.0, True, 2, -0.0, 0.0)] == [
        *("1", "1.0", "1", "2", "-0.0", "0.0")
    ]
    assert capture(make(10**6))[0] is capture(make(int("1000000")))[0]


EDITS = {
    "rebind": ("S = 1\nf = lambda: S", "S = 2"),
    "rebind to an equal float": ("S = 1\nf = lambda: repr(S)", "S = 1.0"),
    "dict": ("D = {'a': [1]}\nf = lambda: D['a'][0]", "D['a'][0] = 2"),
    "dict order": ("D = {1: 0, 2: 0}\nf = lambda: list(D)", "D[1] = D.pop(1)"),
    "array": ("import numpy\nA = numpy.zeros(9)\nf = lambda: A.sum()", "A[4] = 1"),
    "strided": ("import numpy\nB = numpy.zeros(9)\nA = B[::2]\nf = lambda: A.sum()", "B[4] = 1"),
    "dates": ("import numpy\nA = numpy.zeros(2, 'M8[s]')\nf = lambda: str(A)", "A[1] = 1"),
    "array in a list": (
        "import numpy\nL = [numpy.zeros(10**5)]\nf = lambda: L[0][7]",
        "L[0][7] = 1",
    ),
    "list in a tuple": ("T = (1, [2])\nf = lambda: len(T[1])", "T[1].append(3)"),
    "helper": ("h = lambda: 1\nf = lambda: h()", "h = lambda: 2"),
    "helper's global": ("S = 1\nh = lambda: S\nf = lambda: h()", "S = 2"),
    "helper's default": ("h = lambda x=1: x\nf = lambda: h()", "h.__defaults__ = (2,)"),
    "helper's attribute": ("h = lambda: 0\nh.n = 1\nf = lambda: h.n", "h.n = 2"),
    "helper's name": ("def h(): 0\nf = lambda: h.__name__", "def g(): 0\nh = g"),
    "helper in a dict": ("S = 1\nD = {0: lambda: S}\nf = lambda: D[0]()", "S = 2"),
    "slice": ("f = lambda: 'abc'[1:]", "f = lambda: 'abc'[:1]"),
    "nested slices": (
        "import numpy\nf = lambda: (lambda: numpy.eye(3)[1:, ::2].sum())()",
        "f = lambda: (lambda: numpy.eye(3)[0:, ::2].sum())()",
    ),
    "annotation": ("class C: n: int\nf = lambda: str(C.__annotations__)", "class C: n: str"),
    "comprehension": ("S = 1\nf = lambda: [S for _ in 'ab']", "S = 2"),
    "class body": ("S = 1\ndef f():\n class C: s = S\n return C.s", "S = 2"),
    "shadowed builtin": ("f = lambda: abs(-1)", "abs = str"),
    "class attribute": ("class C: n = 1\nf = lambda: C.n", "C.n = 2"),
    "base's attribute": ("class B: n = 1\nclass C(B): pass\nf = lambda: C.n", "B.n = 2"),
    "override": ("class B: n = 1\nclass C(B): pass\nf = lambda: C.n", "C.n = 2"),
    "method's global": ("S = 1\nclass C:\n p = property(lambda c: S)\nf = lambda: C().p", "S = 2"),
    "instance": ("class C: pass\nc = C()\nc.n = 1\nf = lambda: c.n", "c.n = 2"),
    "instance's class": ("class C: n = 1\nc = C()\nf = lambda: c.n", "C.n = 2"),
    "bound method": ("class C:\n n = 1\n def m(c): return c.n\nc = C()\nf = c.m", "c.n = {2}"),
    "partial": ("import functools\nL = [1] * 99\nf = functools.partial(sum, L)", "L.append(2)"),
    "setting": ("D = {'a': [1.5], 'b': abs}\nf = lambda: D['a'][0]", "D['a'][0] = 2.5"),
    "new setting": ("D = {'a': 1}\nf = lambda: len(D)", "D['b'] = 1"),
    "setting's type": ("L = [1]\nf = lambda: repr(L)", "L[0] = True"),
    "cached": ("import functools\nS = 1\nf = functools.lru_cache(0)(lambda: S)", "S = 2"),
    "sentinel": ("A, B = object(), object()\nX = A\nf = lambda: (A, B).index(X)", "X = B"),
    "cycle": ("L = [1]\nL.append(L)\nf = lambda: L[1][1][0]", "L[0] = 2"),
}


@pytest.mark.parametrize(("source", "edit"), EDITS.values(), ids=EDITS)
def test_an_edit_neither_leaks_in_nor_goes_stale(source, edit):
    cell = define(source)
    old_result, old = cell["f"](), capture(cell["f"])[0]
    assert id_of(cell["f"]) == old.id
    define(edit, cell)
    new_result, new = cell["f"](), capture(cell["f"])[0]
    assert new_result != old_result
    assert new.id != old.id
    runs = [load(code.payload).function for code in (old, new)]
    assert [run() for run in runs] == [old_result, new_result]
    assert [id_of(run) for run in runs] == [old.id, new.id]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("f = lambda x: x + 1", "\n\ndef g(x):\n    return x + 1\nf = g"),
        ("def f(n): return n and f(n - 1)", "def g(n): return n and g(n - 1)\nf = g"),
        ("f = lambda: 1", "def outer():\n    return lambda: 1\nf = outer()"),
        ("a = [1]\nL = [a, a]\nf = lambda: L", "L = [[1], [1]]\nf = lambda: L"),
        ("S = {0, 8, (1, 2)}\nf = lambda: S", "S = {(1, 2), 8, 0}\nf = lambda: S"),
    ],
)
def test_the_same_code_has_one_id(one, other):
    elsewhere = define(other, {"__name__": "other"}, "other.py")
    assert id_of(define(one)["f"]) == id_of(elsewhere["f"])


def test_different_code_has_different_ids():
    sources = [f"lambda x: x + {n}" for n in ("1", "1.0", "True", "2", "'1'", "b'1'", "(1,)")]
    sources += ["lambda y: y + 1", "lambda *x: x + 1", "lambda x: x.a", "lambda x: x.b"]
    sources += ["lambda x: min(x)", "lambda x: max(x)", "lambda: lambda: 1", "lambda: lambda: 2"]
    functions = [define(f"f = {source}")["f"] for source in sources]
    functions += [np.add, np.subtract, min, max, np.add.reduce, np.multiply.reduce, int, float]
    ids = {id_of(fn) for fn in functions}
    assert len(ids) == len(functions)
    assert all(1000 < abs(number) <= 2**63 for number in ids)


def test_installed_functions_go_by_name():
    for fn in (np.add, np.sum, len, operator.add, textwrap.dedent, random.random, np.random.rand):
        code, captures = capture(fn)
        assert captures == ()
        assert load(code.payload).function is fn


def test_recursive_closures():
    base = 1

    def factorial(n):
        return n * factorial(n - 1) if n else base

    def even(n):
        return n == 0 or odd(n - 1)

    def odd(n):
        return n != 0 and even(n - 1)

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert shipped(factorial)(5) == 120
    assert (shipped(even)(10), shipped(odd)(10)) == (True, False)
    assert shipped(fibonacci)(80) == 23416728348467685


def test_data_shared_with_a_helper_stays_shared_and_each_run_starts_afresh():
    seen, count = [], 0
    remember = seen.append

    def note(x):
        seen.append(x)

    def bump():
        nonlocal count
        count += 1

    def peek():
        return count

    def rebinding():
        nonlocal count
        count += 5
        return peek()

    cases = [
        (lambda: (note(1), list(seen))[1], [1]),
        (lambda: (remember(2), list(seen))[1], [2]),
        (lambda: (bump(), count)[1], 1),
        (rebinding, 5),
    ]
    for fn, expected in cases:
        run = shipped(fn)
        assert [run(), run()] == [expected, expected]


def test_a_default_that_is_also_a_global_stays_the_same_object():
    for value in ("object()", "[]"):
        cell = define(f"UNSET = {value}\nf = lambda x=UNSET: x is UNSET")
        assert shipped(cell["f"])() is True


def test_a_cell_that_is_not_yet_set():
    def fn():
        return late

    early = shipped(fn)
    late = 3
    assert shipped(fn)() == 3
    with pytest.raises(NameError):
        early()


def test_what_cannot_be_captured_is_named():
    guard = threading.Lock()

    def closes_over():
        return guard

    with pytest.raises(TypeError, match="callable, not int"):
        capture(3)
    with pytest.raises(TypeError, match=r"closes_over.*'guard'.*lock"):
        capture(closes_over)
    cell = define("import threading\nL = [threading.Lock()]\ndef h(): L\ndef kernel(): h()")
    with pytest.raises(TypeError, match=r"kernel: global 'L' of h .*lock"):
        capture(cell["kernel"])


def test_a_capture_that_turns_unpicklable_is_named_on_request():
    items = []

    def fn():
        return items

    capture(fn)
    items.append(threading.Lock())
    with pytest.raises(TypeError, match=r"fn.*'items'"):
        check_captures(fn)


def test_the_clients_environment_stays_behind(monkeypatch):
    monkeypatch.setenv("PASSWORD", "open sesame")
    code, _ = capture(define("from os import environ\nf = lambda: environ")["f"])
    assert b"open sesame" not in code.payload
    assert load(code.payload).function() is os.environ


def test_another_python_is_refused_before_unpickling():
    major, minor = sys.version_info[:2]
    with pytest.raises(VersionMismatch, match=rf"{major}\.{minor + 1}.*{major}\.{minor}"):
        load(bytes([major, minor + 1]) + b"not a pickle")


def test_tracebacks_keep_files_and_lines():
    with pytest.raises(ZeroDivisionError) as caught:
        shipped(lambda: 1 / 0)()
    frame = traceback.extract_tb(caught.tb)[-1]
    assert frame.filename == __file__
    assert "1 / 0" in linecache.getline(frame.filename, frame.lineno)


def test_a_registered_function_is_known_by_its_code_and_captures():
    def reader(*captures, fn=abs):
        handle = pickle.loads(pickle.dumps(Registered(capture(fn)[0], captures)))
        return lambda: handle

    assert capture(reader(b"1"))[1] == ()
    assert id_of(reader(b"1")) == id_of(reader(b"1"))
    assert len({id_of(reader(b"1")), id_of(reader(b"2")), id_of(reader(b"1", fn=min))}) == 3
    assert shipped(reader(b"1"))().code.id == id_of(abs)


def test_a_large_global_travels_and_is_not_kept_alive():
    cell = define(
        "import numpy\nA = numpy.ones(25_000_000)\nclass C: a = A[:1]\nf = lambda: C and A.sum()"
    )
    assert shipped(cell["f"])() == 25_000_000
    array = weakref.ref(cell["A"])
    cell.clear()
    gc.collect()
    assert array() is None


def test_threads_get_their_own_versions():
    def work(n):
        def helper():
            return n % 20

        return shipped(lambda: (helper(), n))()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(200))) == [(n % 20, n) for n in range(200)]
