"""Data that an earlier release, or another Python, has left behind."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import herds
from herds import KeyRange
from tests.cluster.nodes import Nodes
from tests.fixtures.make_format_1 import NPES, VALUES

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
FORMAT_1_PYTHON = (3, 11)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("format-1"), NPES) as nodes:
        shutil.copytree(FORMAT_1, nodes.data_dir(0))
        with nodes.start().connect() as cluster:
            yield cluster


@pytest.mark.parametrize("name", VALUES)
def test_format_1_holds_each_kind_of_value(old, name):
    value = old.fetch(("value", name, 0), pe=0)
    assert (type(value), repr(value)) == (type(VALUES[name]), repr(VALUES[name]))
    np.testing.assert_equal(value, VALUES[name])


def test_format_1_holds_blocks(old):
    def fetch(namespace, indices):
        return [np.asarray(v).tolist() for v in old.fetch(KeyRange(namespace, indices), pe=0)]

    assert fetch("rows", range(4)) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert fetch("mapped", range(1, 3)) == [[-2, -3], [-4, -5]]
    assert fetch("items", range(0, 3, 2)) == ["a", None]
    assert fetch("scalars", range(2)) == [1, 2]
    assert fetch("ragged", range(2)) == [[5], [6, 7]]
    assert old.fetch((-7, 2**40, "version"), pe=0) == "other fields"


def test_format_1_holds_results_and_what_kernels_defined(old):
    results = {"small": 21, "kept": 15, "quotient": 3, "remainder": 1, "alias": 7}
    results |= {"parent": "parent", "in flight": "parent", "deferred": VALUES["str"]}
    results |= {"large": VALUES["large"], "joined": np.arange(8)}
    fetched = {name: old.fetch(("result", name, 0), pe=0) for name in results}
    np.testing.assert_equal(fetched, results)
    assert old.fetch([("child", 0, 0), ("child", 1, 0)]) == ["spawned", "spawned"]
    with pytest.raises(herds.TransformError, match="on purpose"):
        old.fetch(("result", "failed", 0), pe=0)


def test_format_1_holds_deletions_and_refusals(old):
    gone = [("garbage", 0, 0), ("deleted", 0, 0), ("dropped", 0, 0), ("items", 1, 0)]
    assert not any(old.contains(key, pe=0) for key in gone)
    assert old.fetch(("seven", 0, 0)) == 7


def test_format_1_holds_recipes_and_names(old):
    same_python = sys.version_info[:2] == FORMAT_1_PYTHON
    named = old.transform(("new", 0, 0), "triple", [("seven", 0, 0)])
    for key in (("result", "lazy", 0), named):
        with contextlib.nullcontext() if same_python else pytest.raises(herds.VersionMismatch):
            assert old.fetch(key, pe=0) == 21


# Code is stamped with the version of Python that captured it. This client claims an older one.
ANOTHER_PYTHON = """
import sys, herds, numpy as np
from herds_proto.code import capturing
from herds_proto.pickling import functions

capturing.PYTHON_VERSION = functions.PYTHON_VERSION = bytes([3, 9])
with herds.connect(sys.argv[1]) as cluster:
    cluster.put(("data", 0, 0), {"numbers": np.arange(3)})
    cluster.put(("function", 0, 0), lambda: 1)
    cluster.put(("x", 0, 0), 4)
    cluster.transform(("lazy", 0, 0), np.negative, [("x", 0, 0)], retries=2)
"""


def test_another_pythons_values_are_served_and_only_its_code_is_refused(tmp_path):
    with Nodes(tmp_path, 1) as nodes:
        nodes.start()
        subprocess.run([sys.executable, "-c", ANOTHER_PYTHON, nodes.peers_file], check=True)
        with nodes.restart().connect() as cluster:
            assert cluster.fetch(("data", 0, 0))["numbers"].tolist() == [0, 1, 2]
            for key in (("lazy", 0, 0), ("function", 0, 0)):
                with pytest.raises(herds.VersionMismatch, match=r"under Python 3\.9"):
                    cluster.fetch(key)
            with pytest.raises(herds.VersionMismatch, match="nothing was deleted"):
                cluster.delete(("x", 0, 0))
            assert cluster.inspect(("lazy", 0, 0)).state == "lazy"
            assert (
                cluster.fetch(cluster.transform(("lazy", 0, 0), np.negative, [("x", 0, 0)])) == -4
            )
