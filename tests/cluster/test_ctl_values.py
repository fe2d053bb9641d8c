"""`herdsctl` reads, writes, lists and runs, and users' text stays text."""

import json
import operator
import subprocess
import sys

import numpy as np
import pytest

import herds
from herds_proto.notation import spell
from herds_server.core.catalog import chunks
from tests.cluster.ctl import Ctl

HOSTILE = '\x1b]0;x\x07[red]\u202e\n"a,b"\x9b'


@pytest.fixture
def ctl(cluster):
    return Ctl(cluster.peers_file)


@pytest.mark.parametrize(
    ("words", "value"),
    [
        (["7"], 7),
        (["--", "-1.5"], -1.5),
        (["-1.5"], -1.5),
        (["-1", "--text"], "-1"),
        (["007"], "007"),
        ([""], ""),
        (["7", "--text"], "7"),
        (['{"a": [1, null]}'], {"a": [1, None]}),
    ],
)
def test_put_and_get(ctl, cluster, ns, words, value):
    ctl("put", f"{ns},1,0", *words)
    assert repr(cluster.fetch((ns, 1, 0))) == repr(value)
    assert ctl.json("get", f"{ns},1,0")["value"] == value
    assert ctl("get", f"{ns},1,0") == f"{value}\n"


def test_files_and_ranges(ctl, cluster, ns, tmp_path):
    rows = np.arange(20, dtype=np.float32).reshape(10, 2)
    np.save(tmp_path / "in.npy", rows)
    ctl("put", f"{ns},0:10,0", "--file", tmp_path / "in.npy")
    ctl("get", f"{ns},2:10:2,0", "-o", tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), rows[2::2], strict=True)
    ctl("put", f"{ns},raw,0", "--file", "-", input=b"\x00\xff")
    ctl("get", f"{ns},raw,0", "-o", tmp_path / "raw")
    assert (tmp_path / "raw").read_bytes() == b"\x00\xff"
    assert "neither bytes nor text" in ctl.error("get", f"{ns},1,0", "-o", tmp_path / "raw")
    assert (tmp_path / "raw").read_bytes() == b"\x00\xff"
    (tmp_path / "in.json").write_text("[1, 2]\r\n", encoding="utf-8-sig")
    ctl("put", f"{ns},json,0", "-f", tmp_path / "in.json", "--dtype", "int8")
    np.testing.assert_array_equal(cluster.fetch((ns, "json", 0)), np.int8([1, 2]), strict=True)


def test_json_of_what_json_lacks(ctl, cluster, ns):
    cluster.put((ns, 0, 0), {1: np.array([np.nan, -np.inf]), "b": (b"hi", np.int8(3), 1j)})
    cluster.flush()
    expected = {"1": ["NaN", "-Infinity"], "b": ["aGk=", 3, "1j"]}
    assert ctl.json("get", f"{ns},0,0")["value"] == expected


def test_negative_fields_are_no_options(ctl, cluster):
    ctl("put", "--pe", 1, "-7001,-5,f", -2, "--dtype", "int8")
    assert ctl.json("get", "-7001,-5,f", "--pe", 1)["value"] == -2
    assert "-7001,-5,f" in ctl("keys", -7001)
    assert "No such option" in ctl.error("keys", -7001, "--jsno", code=2)
    ctl("drop", -7001)


def test_saving_loses_nothing(ctl, cluster, ns, tmp_path):
    import pandas as pd

    values = [
        pd.DataFrame({"a": range(100)}),  # Its text leaves rows out.
        np.array(["2020-01-02"], "M8[ns]"),
        np.float64(1.5),
        {1: "a", "1": "b"},
        [slice(3)],
        np.ma.array([1, 2], mask=[0, 1]),
    ]
    for index, value in enumerate(values):
        cluster.put((ns, index, 0), value)
    cluster.flush()
    ctl("get", f"{ns},0,0", "-o", out := tmp_path / "out.json")
    assert json.loads(out.read_text())["data"] == [[row] for row in range(100)]
    assert ctl.json("get", f"{ns},1,0")["value"][0].startswith("2020-01-02T")
    assert ctl("get", f"{ns},2,0") == "1.5\n"
    assert "two keys" in ctl.error("get", f"{ns},3,0", "--json")
    assert "cannot hold this slice" in ctl.error("get", f"{ns},4,0", "-o", out)
    assert "mask" in ctl.error("get", f"{ns},5,0", "-o", tmp_path / "out.npy")


def test_a_script_that_exits_while_it_loads(ctl, tmp_path):
    (tmp_path / "job.py").write_text("def job(ctx): pass\nraise SystemExit(0)")
    assert "line 2, raised SystemExit" in ctl.error("run", f"{tmp_path}/job.py:job")


def test_prints_stay_out_of_results(ctl, cluster, ns, tmp_path):
    cluster.transform((ns, 0, 0), lambda: print("noise") or 5)
    cluster.flush()
    shown = ctl.result("get", f"{ns},0,0")
    assert shown.stdout == "5\n" and "noise" in shown.stderr
    (tmp_path / "job.py").write_text("print('loading')\ndef main(ctx): print('noise')")
    assert ctl.json("run", tmp_path / "job.py") == {"results": [None] * 3}


def test_errors(ctl, cluster, ns, tmp_path):
    def divide(x):
        return 1 / x

    ctl("put", f"{ns},0,0", 0, "--pe", 2)
    assert "already defined" in ctl.error("put", f"{ns},0,0", 1, "--pe", 2)
    assert "The same key is on PE 2" in ctl.error("get", f"{ns},0,0")
    assert "The same key is on PE 2" in ctl.error("describe", f"{ns},0,0")
    assert "namespace,index,version" in ctl.error("get", "a,b", code=2)
    assert ".svg" in ctl.error("graph", "a,0,0", "-o", tmp_path / "graph.png", code=2)
    assert "holds no key" in ctl.error("graph", "a,5:5,0")
    assert "PEs 0 to 2" in ctl.error("why", "a,0,0", "--pe", 3)
    assert "gave up" in ctl.error("get", f"{ns},9,0", "--wait", "--timeout", 0.01)
    assert "exactly" in ctl.error("put", f"{ns},9,0", 1.5, "--dtype", "int8")
    np.save(tmp_path / "objects.npy", np.array([{}]))
    assert "objects.npy" in ctl.error("put", f"{ns},9,0", "-f", tmp_path / "objects.npy")
    cluster.transform((ns, 1, 0), divide, [(ns, 0, 0)], pe=2)
    cluster.flush()
    message = ctl.error("get", f"{ns},1,0", "--pe", 2)
    assert "ZeroDivisionError" in message and "test_ctl_values.py, line" in message


def test_delete_and_drop(ctl, cluster, ns):
    cluster.put(herds.KeyRange(ns, range(6)), list(range(6)))
    kept = cluster.transform((ns, 0, 1), operator.neg, [(ns, 1, 0)])
    doomed = cluster.transform((ns, 0, 2), operator.neg, [(ns, 2, 0)])
    cluster.flush()
    assert "Nothing was deleted" in ctl.error("delete", f"{ns},1,0", f"{ns},99,0")
    assert cluster.contains((ns, 1, 0))
    ctl("delete", f"{ns},1,0")
    ctl("delete", f"{ns},2:5,0", "--dependents")
    assert cluster.fetch(kept) == -1 and not cluster.contains(doomed)
    assert len(list(cluster.keys(ns))) == 3
    ctl("drop", ns)
    assert not list(cluster.keys(ns))
    assert "has no keys" in ctl.error("drop", ns)


def test_keys_are_paged_and_filtered(ctl, cluster, ns):
    for index in range(1000):
        cluster.put((ns, index, 0), index)
    cluster.put(herds.KeyRange(ns, range(300), 1), np.arange(300), pe=1)
    cluster.transform((ns, 0, 2), abs, [(ns, 0, 0)])
    cluster.flush()

    def names(*options):
        return [entry["key"] for entry in ctl.json("keys", ns, *options)["keys"]]

    pages = [ctl.json("keys", ns, "--limit", 501, "--page", page) for page in (1, 2)]
    assert [page["more"] for page in pages] == [True, False]
    everything = [entry["key"] for page in pages for entry in page["keys"]]
    assert everything == names("--all") and len(set(everything)) == 1002
    assert names("--state", "lazy") == [f"{ns},0,2"]
    assert names("--state", "failed", "--state", "waiting") == []
    assert len(names("--pe", 1, "--all")) == 334 and f"{ns},0:300,1" in everything
    shown = ctl.result("keys", ns)
    assert len(shown.stdout.splitlines()) == 101 and "--page 2" in shown.stderr


def test_a_listing_outlasts_a_deletion(cluster, ns):
    for index in range(5000):
        cluster.put((ns, index, 0), index, pe=0)
    listing = iter(herds.inspection.keys(cluster, ns))
    first = next(listing)
    cluster.delete((ns, 4999, 0), pe=0)  # This has the node index its keys.
    assert [entry.key.index for entry in (first, *listing)] == list(range(4999))


@pytest.mark.parametrize("backwards", [False, True])
def test_a_search_skips_only_what_cannot_match(backwards):
    rare = {0, 2047, 2048, 131_072, 199_999}
    addresses = [b"rare%d" % i if i in rare else b"%d" % i for i in range(200_000)]
    kept = [a for chunk in chunks(lambda: addresses, b"rare", backwards) for a in chunk]
    assert len(kept) < 10_000
    assert [int(a[4:]) for a in kept if a.startswith(b"rare")] == sorted(rare, reverse=backwards)


def test_describe_and_transforms(ctl, cluster, ns):
    def halve(x):
        return x / 2

    cluster.put((ns, 1, 0), np.zeros(1000))
    cluster.transform((ns, 0, 0), cluster.register(halve, name=ns), [(ns, 1, 0)])
    cluster.put(herds.KeyRange(ns, range(30), 1), np.arange(30))
    cluster.flush()
    (found,) = ctl.json("describe", f"{ns},0,0")["keys"]
    assert found["state"] == "lazy" and found["kernel"].endswith("halve")
    assert found["inputs"][0]["key"] == f"{ns},1,0" and found["inputs"][0]["nbytes"] >= 8000
    assert f"{ns},1:29:3,1" in ctl("describe", f"{ns},4,1")
    (code,) = [code for code in ctl.json("transforms")["transforms"] if ns in code["names"]]
    assert code["function"].endswith("halve") and code["pes"] == [0, 1, 2]
    assert code["id"] in ctl("transforms")


def test_looking_neither_evaluates_nor_unpickles(ctl, cluster, ns, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    cluster.put((ns, 1, 0), Trap())
    cluster.transform((ns, 0, 0), lambda _: (tmp_path / "evaluated").touch(), [(ns, 1, 0)])
    cluster.flush()
    for key in (f"{ns},0,0", f"{ns},1,0"):
        for words in (["keys", ns], ["describe", key], ["graph", key], ["why", key], ["status"]):
            ctl(*words)
    assert not any(tmp_path.iterdir())
    ctl("get", f"{ns},0,0")
    assert len(list(tmp_path.iterdir())) == 2


def test_no_command_passes_on_an_escape(ctl, cluster, ns):
    def fail(text):
        raise ValueError(text)

    fail.__name__ = fail.__qualname__ = HOSTILE
    source, result = herds.Key(ns, HOSTILE, 0), herds.Key(ns, HOSTILE, 1)
    cluster.put(source, HOSTILE)
    cluster.transform(result, cluster.register(fail, name=HOSTILE), [source])
    cluster.flush()
    outputs = [ctl.result("get", spell(result), code=1, color=True).stderr]
    looks = [[command, spell(result)] for command in ("describe", "graph", "why")]
    for words in [*looks, ["keys", ns], ["transforms"], ["get", spell(source)]]:
        outputs += ctl(*words, color=True), ctl(*words, "--json")
    for output in outputs:
        assert "[red]" in output
        assert not any(part in output for part in ("\x1b]", "\x07", "\u202e", "\x9b"))


def test_run(ctl, cluster, ns, tmp_path):
    (tmp_path / "beside_the_script.py").write_text("def twice(x): return 2 * x")
    script = tmp_path / "job.py"
    script.write_text(
        "from beside_the_script import twice\n"
        "def main(ctx, text): return twice(text), ctx.allreduce(ctx.pe)\n"
        "def fail(ctx): return 1 / (ctx.pe - 1)\n"
    )
    assert ctl.json("run", script, "a")["results"] == [["aa", 3]] * 3
    assert "Rank 2: ('bb', 3)" in ctl("run", f"{script}:main", "b")
    message = ctl.error("run", f"{script}:fail")
    assert "rank 1" in message and "job.py, line 3" in message
    assert "no function 'other'" in ctl.error("run", f"{script}:other")
    assert "No such file" in ctl.error("run", tmp_path / "absent.py")
    script.write_text("\nimport absent_module")
    assert "line 2, raised ModuleNotFoundError" in ctl.error("run", f"{script}:main")
    script.write_text(
        "import sys, herds\n"
        "with herds.connect() as cluster: cluster.put((sys.argv[1], 0, 0), __name__)\n"
        "sys.exit(7)"
    )
    ctl("run", script, ns, code=7)
    assert cluster.fetch((ns, 0, 0)) == "__main__"


def test_completion_in_bash(ctl, cluster, ns):
    for index in (10, 11, 2, "1 $(x)"):
        cluster.put((ns, index, 0), 0)
    cluster.flush()
    line = ["herdsctl", "--peers", str(cluster.peers_file), "why", f"{ns},1"]
    script = f"""{ctl("completion", "bash")}
        COMP_WORDS=({" ".join(map(json.dumps, line))}) COMP_CWORD=4
        _herdsctl_completion {sys.prefix}/bin/herdsctl
        echo "${{COMPREPLY[@]}}"
    """
    offered = subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout
    assert offered.split() == [f"{ns},10,0", f"{ns},11,0"]
