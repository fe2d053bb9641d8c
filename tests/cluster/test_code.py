"""Code is captured at the call, with its closure, its globals and the user's own modules."""

import importlib
import subprocess
import sys

import pytest

import herds


def test_a_notebook_redefines_a_function_and_then_only_its_global(cluster, ns):
    notebook = {"__name__": "__main__"}
    refs = []
    for cell in ["K = 1\ndef f(): return K", "def f(): return -K", "K = 2", "K = [3][0]"]:
        exec(cell, notebook)
        refs.append(cluster.transform((ns, 0, len(refs)), notebook["f"]))
    assert cluster.fetch(refs) == [1, -1, -2, -3]


def test_a_captured_dict_is_copied_at_each_call(cluster, ns):
    settings, refs = {}, []
    for i in range(3):
        settings["i"] = i
        refs.append(cluster.transform((ns, 0, i), lambda: settings["i"]))
    assert cluster.fetch(refs) == [0, 1, 2]


def test_a_handle_is_frozen(cluster, ns):
    settings = {"i": 1}
    handle = cluster.register(lambda *_: settings["i"])
    settings["i"] = 2
    assert cluster.fetch(cluster.transform((ns, 0, 0), handle)) == 1
    assert cluster.run(handle) == [1] * 3


def test_a_module_beside_the_script_travels_and_its_edits_show(cluster, ns, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, herds, helper\n"
        "from helper import Box\n"
        "def kernel(box): return Box(helper.scale(box.x))\n"
        "with herds.connect(sys.argv[1]) as cluster:\n"
        "    box = cluster.put((sys.argv[2], 0, 0), Box(2))\n"
        "    out = cluster.fetch(cluster.transform((sys.argv[2], 1, 0), kernel, [box]))\n"
        "    print(type(out) is Box, out.x, cluster.run(lambda ctx: helper.scale(ctx.pe)))\n"
    )
    for factor in (3, 50):
        (tmp_path / "helper.py").write_text(
            f"def scale(x): return {factor} * x\nclass Box:\n  def __init__(self, x): self.x = x\n"
        )
        command = [sys.executable, script, cluster.peers_file, f"{ns} {factor}"]
        output = subprocess.check_output(command, text=True)
        assert output == f"True {2 * factor} {[0, factor, 2 * factor]}\n"


def test_a_package_that_a_node_lacks_is_named_with_the_node(cluster, ns):
    def kernel():
        return importlib.import_module("a_package_that_nobody_has")

    with pytest.raises(herds.TransformError, match=r"on PE 2, .*'a_package_that_nobody_has'"):
        cluster.fetch(cluster.transform((ns, 2, 0), kernel))


def test_another_python_is_turned_away_before_any_code_loads(cluster, ns, monkeypatch):
    monkeypatch.setattr("herds_proto.link.stream.PYTHON", "3.99")
    with (
        pytest.raises(herds.VersionMismatch, match=r"PE 1 runs Python 3\.\d+ and its caller 3\.99"),
        herds.connect(cluster.peers_file) as other,
    ):
        other.fetch(other.transform((ns, 1, 0), int))
    monkeypatch.undo()
    assert not cluster.contains((ns, 1, 0))
