"""HERDS in a real IPython kernel, driven as Jupyter drives it; and the bar on a terminal."""

import os
import pty
import re
import subprocess
import sys
from collections import defaultdict

import psutil
import pytest
from jupyter_client.manager import KernelManager

from herds import KeyRange, Ref
from tests.cluster.signals import eventually


class Notebook:
    def __init__(self, directory):
        self.manager = KernelManager(transport="ipc", connection_file=str(directory / "k.json"))
        self.manager.ip = str(directory / "k")
        env = os.environ | {"IPYTHONDIR": str(directory)}
        self.manager.start_kernel(cwd=directory, env=env)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, cell, *, error=None, watch=lambda outputs: None):
        """The cell's outputs, by stream or MIME type."""
        outputs = defaultdict(str)

        def note(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                outputs[content["name"]] += content["text"]
            for kind, text in content.get("data", {}).items():
                outputs[kind] += text
            if message["msg_type"] == "error":
                outputs["error"] = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            watch(outputs)

        reply = self.client.execute_interactive(cell, output_hook=note, stop_on_error=False)
        assert reply["content"].get("ename") == error, outputs["error"]
        return outputs

    def value(self, cell):
        return self.run(cell)["text/plain"]

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("nb"))
    notebook.run("import os, time, herds\ncluster = herds.local(2)")
    yield notebook
    notebook.close()


def test_a_cell_can_be_run_again(notebook):
    cell = """
def double(x):
    print("doubling", x)
    return 2 * x
cluster.put(("again", 0, 0), 21)
cluster.fetch(cluster.transform(("again", 1, 0), double, [("again", 0, 0)]))
"""
    first, second = notebook.run(cell), notebook.run(cell)
    assert (first["stdout"], first["text/plain"]) == ("[PE 1] doubling 21\n", "42")
    assert (second["stdout"], second["text/plain"]) == ("", "42")
    edited = cell.replace("2 * x", "3 * x")
    assert "delete the key" in notebook.run(edited, error="DuplicateKey")["error"]
    assert notebook.value('cluster.drop("again")' + edited) == "63"


def test_each_call_takes_the_current_definitions(notebook):
    define = "class Box:\n    def size(self): return {} * SCALE\ndef make(): return Box()"
    use = "box = cluster.fetch(cluster.transform(('box', 0, {}), make))\n"
    use += (
        "type(box) is Box, cluster.fetch(cluster.transform(('size', 1, {}), lambda: Box().size()))"
    )
    for version, (change, size) in enumerate(
        [("SCALE = 1\n" + define.format(1), 1), (define.format(2), 2), ("SCALE = 10", 20)]
    ):
        notebook.run(change)
        assert notebook.value(use.format(version, version)) == f"(True, {size})"


def test_a_failed_kernel_can_be_mended(notebook):
    cell = """
def mean(values):
    return sum(values) / len(values{})
cluster.transform(("mend", 0, 0), mean, args=([2, 4],))
cluster.fetch(cluster.transform(("mend", 1, 0), round, [("mend", 0, 0)]))
"""
    error = notebook.run(cell.format("[:0]"), error="TransformError")["error"]
    assert "ZeroDivisionError" in error and "return sum(values) / len(values[:0])" in error
    assert notebook.value(cell.format("")) == "3"


@pytest.mark.parametrize(
    "call", ["fetch(cluster.transform(('spin', 0, 0), spin), progress=True)", "run(spin)"]
)
def test_an_interrupt_leaves_the_cluster_usable(notebook, call, ns):
    def interrupt(outputs):
        if "spinning" in outputs["stdout"] and not outputs["interrupted"]:
            outputs["interrupted"] = "yes"
            notebook.manager.interrupt_kernel()

    pids = notebook.value("cluster.pids")
    notebook.run("def spin(*_):\n    print('spinning')\n    while True: time.sleep(0.01)")
    notebook.run(f"cluster.{call}", error="KeyboardInterrupt", watch=interrupt)
    assert notebook.value(f"cluster.fetch(cluster.transform(('{ns}', 0, 0), lambda: 7))") == "7"
    assert notebook.value("cluster.run(lambda ctx: ctx.pe)") == "[0, 1]"
    assert notebook.value("cluster.pids") == pids


def test_starting_a_cluster_again_ends_the_old_one(notebook):
    def start(arguments):
        return int(notebook.value(f"other = herds.local({arguments})\nother.pids[0]"))

    scratch = start("1")
    kept = start("1, data_dir='kept'")
    eventually(lambda: not psutil.pid_exists(scratch))
    notebook.run("other.put((0, 0, 0), 'safe')")
    start("1, data_dir='kept'")
    assert not psutil.pid_exists(kept)
    assert notebook.value("other.fetch((0, 0, 0))") == "'safe'"
    notebook.run("other.close()")


def test_objects_show_themselves(notebook):
    shown = notebook.run("cluster")
    assert "2 PEs, open" in shown["text/plain"] and "scratch" in shown["text/html"]
    assert "'abs'" in notebook.value("cluster.register(abs)")
    notebook.run("from herds.sparse import Matrix, store")
    shown = notebook.run("Matrix(cluster, '<b>', store.Header((2000, 5), 100, None, None, 0))")
    assert "2,000 x 5, 100 entries" in shown["text/plain"]
    assert "&lt;b&gt;" in shown["text/html"] and "<b>" not in shown["text/html"]
    assert ">1%<" in shown["text/html"]


@pytest.mark.parametrize("thing", [KeyRange("a", range(9), 1), Ref(("a", 1, "v"), 2)])
def test_refs_and_ranges_read_as_they_are_written(thing):
    assert eval(repr(thing)) == thing and "namespace" not in repr(thing)


# The map waits at its 8th of 10 elements, until the bar has shown that.
SLOW_MAP = """
def slow(i):
    while (i, os.path.exists(gate)) in ((0, False), (7, True)):
        time.sleep(0.01)
numbers = cluster.put(herds.KeyRange("slow", range(10)), list(range(10)), pe=0)
results = cluster.map(herds.KeyRange("slow", range(10), 1), slow, [numbers], pe=0)
cluster.fetch(results, progress=True)
"""


def steer(gate, screen):
    if "70%, 3 to go" in screen:
        gate.unlink(missing_ok=True)
    elif "0%, 10 to go" in screen:
        gate.touch()


def test_progress_in_a_notebook(notebook, tmp_path):
    gate = tmp_path / "gate"
    cell = f"gate = {str(gate)!r}{SLOW_MAP}"
    html = notebook.run(cell, watch=lambda outputs: steer(gate, outputs["text/html"]))["text/html"]
    assert '<progress value="0.700"' in html
    assert "100%, done" in html.rpartition("</progress>")[2]


def test_progress_on_a_terminal_and_nowhere_else(cluster, tmp_path, capsys):
    gate, (ours, theirs) = tmp_path / "gate", pty.openpty()
    script = f"import os, time, herds\ncluster = herds.local(1)\ngate = {str(gate)!r}{SLOW_MAP}"
    env = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen([sys.executable, "-c", script], stderr=theirs, env=env)
    os.close(theirs)
    try:
        screen = b""
        while b"100%, done" not in screen:
            screen += os.read(ours, 4096)
            steer(gate, screen.decode(errors="ignore"))
        assert process.wait() == 0
    finally:
        process.kill()
        os.close(ours)
    assert cluster.fetch([], progress=True) == [] and capsys.readouterr() == ("", "")
