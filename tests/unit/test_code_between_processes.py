"""Code and classes going from a user's script to a process that lacks its files, and back."""

import os
import subprocess
import sys
import textwrap

import pytest

NODE = """
import pickle, sys
from herds_proto.code import capture, load
from herds_proto.errors import Fault, TransformError
from herds_proto.pickling import dumps

loaded = {}
while sys.stdin.buffer.peek():
    code, captures, args = pickle.load(sys.stdin.buffer)
    try:
        if code.id not in loaded:
            loaded[code.id] = load(code.payload)
        fn = loaded[code.id].bind(pickle.loads(captures))
        assert capture(fn)[0].id == code.id, "the id changed on the way"
        reply = fn(*pickle.loads(args))
    except Exception as error:
        reply = Fault.raised(TransformError, "the kernel", error)
    pickle.dump(dumps(reply), sys.stdout.buffer)
    sys.stdout.buffer.flush()
"""

CLIENT = f"""
import atexit, pickle, subprocess, sys
from herds_proto.code import capture
from herds_proto.errors import Fault, TransformError
from herds_proto.pickling import dumps

pipe = subprocess.PIPE
node = subprocess.Popen([sys.executable, "-P", "-c", {NODE!r}], stdin=pipe, stdout=pipe)
atexit.register(node.communicate)

def remote(fn, *args):
    code, captures = capture(fn)
    pickle.dump((code, dumps(captures), dumps(args)), node.stdin)
    node.stdin.flush()
    reply = pickle.loads(pickle.load(node.stdout))
    if isinstance(reply, Fault):
        raise reply.error()
    return reply

def failure(fn):
    try:
        remote(fn)
    except TransformError as error:
        return error
"""


@pytest.fixture
def run(tmp_path):
    def run(script, files=None, *, folder="project", seed=0):
        for name, text in {"main.py": script, "client.py": CLIENT, **(files or {})}.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        done = subprocess.run(
            [sys.executable, "-B", "main.py"],
            cwd=tmp_path / folder,
            env={**os.environ, "PYTHONHASHSEED": str(seed)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


MODULES = {
    "helper.py": """
        import threading
        LOCK = threading.Lock()  # Unpicklable, and read by no kernel.
        SCALE = 2
        def scale(x): return x * SCALE
        def set_scale(value):
            global SCALE
            SCALE = value
    """,
    "pack/__init__.py": "",
    "pack/deep/leaf.py": """
        def twice(x):
            from .. import sibling
            return sibling.TWO * x
    """,
    "pack/sibling.py": "TWO = 2",
    "optional.py": "import a_package_that_nobody_has",
}


def test_the_users_modules_travel(run):
    script = """
        from client import remote
        import concurrent.futures, helper

        def plain():
            import helper
            return [helper.scale(x) for x in (1, 2)]
        def names():
            from helper import SCALE, scale as s
            return s(SCALE)
        def dotted():
            import pack.deep.leaf
            import pack.deep.leaf as leaf
            return pack.deep.leaf.twice(leaf.twice(1))
        def whole(name):
            from pack import sibling
            return getattr(sibling, name)
        def guarded():
            try:
                import optional
            except ImportError as error:
                return error.name
        def installed():
            import json
            return json.dumps(concurrent.futures.FIRST_COMPLETED)

        assert remote(plain) == [2, 4]
        assert remote(names) == remote(dotted) == 4
        assert remote(whole, "TWO") == 2
        assert remote(guarded) == "a_package_that_nobody_has"
        assert remote(installed) == '"FIRST_COMPLETED"'
        assert remote(helper.scale, 4) == 8
        assert remote(lambda: (helper.set_scale(7), helper.SCALE)[1]) == 7
        assert remote(plain) == [2, 4]
    """
    run(script, MODULES)


def test_versions_of_a_module_coexist(run):
    script = """
        from client import remote
        import helper, importlib, pathlib, sys

        def inside():
            from helper import scale
            return scale(1)
        results = lambda: {remote(f) for f in (inside, lambda: helper.scale(1))}

        assert results() == {2}
        helper.SCALE = 3
        assert results() == {3}
        pathlib.Path("helper.py").write_text("scale = lambda x: 40")
        importlib.reload(helper)
        assert results() == {40}
        pathlib.Path("helper.py").write_text("SCALE = 2\\ndef scale(x): return x * SCALE")
        del sys.modules["helper"]
        assert remote(inside) == 2
        assert remote(lambda: helper.scale(1)) == 40
    """
    run(script, MODULES)


SHAPES = """
    import abc, collections, contextlib, dataclasses, enum, functools, typing

    T = typing.TypeVar("T")
    Id = typing.NewType("Id", int)

    class Shape(abc.ABC):
        kinds = []
        def __init_subclass__(cls): Shape.kinds.append(cls)
        @abc.abstractmethod
        def area(self): ...

    class Square(Shape):
        def __init__(self, side):
            super().__init__()
            self.side = side
        def area(self): return self.side ** 2
        def __eq__(self, other): return type(other) is Square and self.side == other.side
        @functools.cached_property
        def around(self): return 4 * self.side
        @classmethod
        def unit(cls): return cls(1)

    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        x: Id
        tags: list[str] = dataclasses.field(default_factory=list)

    @dataclasses.dataclass
    class Box(typing.Generic[T]):
        item: T

    class Planet(enum.Enum):
        EARTH = (1, 2)
        HOME = (1, 2)
        MARS = (3, 4)
        def __init__(self, mass, radius): self.mass = mass

    class Mode(enum.IntFlag):
        R = enum.auto()
        W = enum.auto()

    class Pair(typing.NamedTuple):
        a: int
        b: int = 2

    class Row(typing.TypedDict):
        a: int

    class Sized(typing.Protocol):
        def size(self): ...

    class Refused(ValueError): pass

    Old = collections.namedtuple("Old", "a")
    NAMES = {"ant", "bee", "cat", "dog"}
    PLANETS = frozenset(Planet)

    @functools.singledispatch
    def kind(x): return "other"
    kind.register(Square, lambda x: "square")

    @contextlib.contextmanager
    def opened(): yield "open"

    def everything(word):
        with opened() as state:
            return [
                word in NAMES, word in {"eel", "fox", "gnu"}, Planet.HOME in PLANETS, state,
                Square.unit().around, len(Shape.kinds), dataclasses.asdict(Point(1)), repr(Box(1)),
                Planet.MARS.mass, Mode.R | Mode.W, Pair(1), Row(a=1), Old(1), Sized.__name__,
            ]
"""


def test_instances_come_back_as_the_same_class(run):
    script = """
        from client import failure, remote
        from shapes import *

        class Local(Square): pass

        values = [Square(2), Point(1), Box(2), Planet.MARS, Mode.R | Mode.W, Pair(1), Old(1)]
        area = Square.area
        for value in values:
            cls = type(value)
            back = remote(lambda x: x, value)
            assert type(back) is cls and back == value
            assert remote(lambda x: isinstance(x, cls), value)
        assert Square.area is area
        assert type(remote(lambda: Local(1))) is Local
        assert remote(everything, "ant") == everything("ant")
        assert remote(lambda x: (kind(x), kind(1)), Square(1)) == ("square", "other")
        assert "abstract" in str(failure(lambda: Shape()))

        def refuse(): raise Refused("no")
        assert type(failure(refuse).__cause__) is Refused
    """
    run(script, {"shapes.py": SHAPES})


def test_versions_of_a_class_coexist_and_the_original_is_left_alone(run):
    script = """
        import cloudpickle, pickle
        from client import remote
        from herds_proto.pickling import dumps

        class Config:
            scale = 1

        def patch():
            Config.scale = 99
            return Config()

        before = dumps(Config())
        assert type(remote(patch)) is Config and Config.scale == 1
        assert remote(lambda: Config.scale) == 1
        Config.scale = 2
        assert remote(lambda: Config.scale) == 2
        assert type(pickle.loads(before)) is Config and Config.scale == 2

        for _ in range(2):  # As when a notebook's cell runs again.
            class Again: pass
            assert type(remote(lambda: Again())) is Again
            assert remote(lambda x: isinstance(x, Again), Again())
        assert not cloudpickle.list_registry_pickle_by_value()
    """
    run(script)


def test_a_later_run_of_the_script_gets_its_own_class(run, tmp_path):
    prelude = f"""
        import pathlib, pickle, shapes
        from herds_proto.pickling import dumps
        file = pathlib.Path({str(tmp_path / "value")!r})
    """
    files = {"shapes.py": SHAPES}
    run(prelude + "    file.write_bytes(dumps(shapes.Point(1)))", files)
    run(prelude + "    assert pickle.loads(file.read_bytes()) == shapes.Point(1)", files, seed=1)


def test_ids_do_not_depend_on_the_process_or_the_place(run):
    script = """
        import numpy, shapes
        from herds_proto.code import capture
        print([capture(f)[0].id for f in (shapes.everything, shapes.Square(2).area, numpy.add)])
    """
    ids = {
        run(script, {"shapes.py": "\n" * seed + SHAPES}, folder=f"place{seed}", seed=seed)
        for seed in (1, 2, 3)
    }
    assert len(ids) == 1


NEWER_SYNTAX = {
    (3, 12): """
        type Items[T] = list[T | Items[T]]
        class Box[T: int, *Rest]:
            items: Items[T]
            def first[U](self, items: list[U]) -> U: return items[0]
        assert remote(lambda: Box[int]().first([7])) == 7
        assert remote(lambda: repr(Items.__value__)) == repr(Items.__value__)
    """,
    (3, 14): """
        import dataclasses
        @dataclasses.dataclass
        class Tree:
            left: Tree | None
        class Checked:
            frame: OnlyForTypeCheckers
        assert remote(lambda: Tree(Tree(None))) == Tree(Tree(None))
        assert type(remote(lambda: Checked())) is Checked
    """,
    (3, 15): """
        lazy import fractions, helper
        assert remote(lambda: helper.colorsys.ONE_THIRD + fractions.Fraction(2, 3)) == 1
    """,
}


@pytest.mark.parametrize("version", NEWER_SYNTAX, ids=str)
def test_newer_syntax(run, version):
    if sys.version_info < version:
        pytest.skip("needs Python {}.{}".format(*version))
    script = "from client import remote" + textwrap.dedent(NEWER_SYNTAX[version])
    run(script, {"helper.py": "lazy import colorsys"})


def test_a_missing_installed_package_is_named(run):
    script = """
        import sys
        sys.path.append("site-packages")
        import only_here
        from client import failure

        for fn in (only_here.f, lambda: only_here.f()):
            cause = failure(fn).__cause__
            assert type(cause) is ModuleNotFoundError and cause.name == "only_here"
    """
    run(script, {"site-packages/only_here.py": "def f(): pass"})


def test_numba_functions(run):
    script = """
        import numba, numpy
        from client import remote
        from herds_proto.code import capture
        import helper

        @numba.njit
        def scaled(x): return x * helper.SCALE

        @numba.njit("int64(int64)")
        def factorial(n): return 1 if n == 0 else n * factorial(n - 1)

        @numba.vectorize
        def halved(x): return x / 2

        before = capture(scaled)[0].id
        assert scaled(1) == remote(scaled, 1) == 2
        assert capture(scaled)[0].id == before
        helper.SCALE = 5
        assert remote(scaled, 1) == 5
        assert remote(lambda: len(scaled.signatures)) == 1  # Another kernel finds it compiled.
        assert remote(factorial, 5) == 120
        assert remote(halved, numpy.array([4])) == remote(halved, numpy.array([4])) == 2
    """
    run(script, MODULES)
