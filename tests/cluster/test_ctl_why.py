"""`herdsctl why` finds root causes, `graph` stays small and inert, and `cancel` ends a wait."""

import operator
import re
import shutil
import xml.etree.ElementTree as xml

import numpy as np
import pytest

import herds
from benchmarks import inspection as benchmark
from examples import stuck_pipeline
from herds import inspection
from herds_proto.notation import spell
from tests.cluster.ctl import Ctl, meanwhile
from tests.cluster.signals import Gate, eventually

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@pytest.fixture
def ctl(cluster):
    return Ctl(cluster.peers_file)


def total(*values):
    return sum(values)


def refuse(*_):
    raise ValueError("no good")


def chain(cluster, ns, length, version=0):
    """Keys 1 to `length`, each on another PE than the one before. Key 0 is up to the caller."""
    for index in range(1, length + 1):
        cluster.transform((ns, index, version), operator.neg, [(ns, index - 1, version)])
    cluster.flush()
    return f"{ns},{length},{version}"


def causes(ctl, key):
    return [(cause["kind"], cause["culprit"]["key"]) for cause in ctl.json("why", key)["causes"]]


def boxes(ctl, key, *options):
    return {box["key"]: box for box in ctl.json("graph", key, *options)["boxes"]}


def test_a_failure_at_the_root_of_a_long_chain(ctl, cluster, ns):
    cluster.transform((ns, 0, 0), refuse)
    last = chain(cluster, ns, 3000)
    assert "Nobody has asked for it. A fetch would compute 3,001 keys" in ctl("why", last)
    with pytest.raises(herds.TransformError):
        cluster.fetch((ns, 0, 0))
    assert causes(ctl, last) == [("failed", f"{ns},0,0")]
    text = ctl("why", last)
    assert "2,993 more" in text and 'raise ValueError("no good")' in text
    assert not ctl.json("why", last, "--limit", 100)["is_complete"]
    drawn = boxes(ctl, last)
    assert list(drawn) == [last, f"{ns},1:3000,0", f"{ns},0,0"]
    middle = drawn[f"{ns},1:3000,0"]
    assert (middle["count"], middle["pes"], middle["is_chain"]) == (2999, [0, 1, 2], True)
    assert "failed  refuse  ValueError: no good" in ctl("graph", last)
    assert [e["key"] for e in ctl.json("keys", ns, "--state", "failed")["keys"]] == [f"{ns},0,0"]


def test_a_chain_through_many_namespaces(ctl, cluster, ns):
    for step in range(1, 300):
        source = (f"{ns}-{(step - 1) // 3}", step - 1, 0)
        cluster.transform((f"{ns}-{step // 3}", step, 0), abs, [source])
    cluster.flush()
    assert causes(ctl, f"{ns}-99,299,0") == [("undefined", f"{ns}-0,0,0")]
    assert boxes(ctl, f"{ns}-99,299,0")["*,1:299,0"]["count"] == 298


def test_a_wait_for_a_key_on_the_wrong_pe(ctl, cluster, ns):
    cluster.put((ns, 0, 0), 1, pe=1)
    last = chain(cluster, ns, 2)
    with meanwhile(cluster.fetch, (ns, 2, 0), wait=True) as fetch:
        eventually(lambda: cluster.inspect((ns, 1, 0)).state == "waiting")
        text = ctl("why", last)
        assert "Cancelled the work on 1 key." in ctl("cancel", last)
    assert isinstance(fetch.exception(), herds.Cancelled)
    assert text.count("waiting") == 2 and "The same key is on PE 1" in text
    cluster.put((ns, 0, 0), 1)
    assert cluster.fetch((ns, 2, 0)) == 1
    assert "It has its value" in ctl("why", last)


def test_a_cycle_but_not_a_diamond(ctl, cluster, ns):
    cluster.transform((ns, 0, 0), abs, [(ns, 2, 0)])
    (cause,) = ctl.json("why", chain(cluster, ns, 3))["causes"]
    assert cause["kind"] == "cycle"
    assert [step["key"] for step in cause["path"]] == [f"{ns},{i},0" for i in (3, 2, 1, 0, 2)]
    assert "(see above)" in ctl("graph", f"{ns},3,0")
    cluster.transform((ns, 0, 1), total)
    cluster.transform((ns, 9, 1), total, [(ns, 0, 1), (ns, 2, 1)])
    chain(cluster, ns, 2, version=1)
    assert causes(ctl, f"{ns},9,1") == []


def test_a_running_kernel_and_those_behind_it(ctl, cluster, ns, tmp_path):
    with Gate(tmp_path) as gate:
        cluster.transform((ns, 0, 0), lambda: gate.hold() or 1)
        last, other = chain(cluster, ns, 1), cluster.transform((ns, 3, 0), total)
        with meanwhile(cluster.fetch, (ns, 1, 0)) as held, gate:
            gate.arrivals.wait()
            assert causes(ctl, last) == [("running", f"{ns},0,0")]
            assert ctl.json("status")["ranks"][0]["running"]["key"] == f"{ns},0,0"
            assert f"{ns},0,0" in ctl("keys", "--state", "running")
            with meanwhile(cluster.fetch, other) as queued:
                eventually(lambda: cluster.inspect(other).state == "scheduled")
                text = ctl("why", f"{ns},3,0")
                ctl("cancel", f"{ns},0,0")
            assert "waits its turn" in text and f"running for {ns},0,0 on PE 0" in text
    assert queued.result() == 0 and isinstance(held.exception(), herds.Cancelled)
    assert cluster.fetch((ns, 1, 0)) == -1


@pytest.mark.parametrize("everything", [False, True])
def test_cancel_stops_the_input_that_is_running(ctl, cluster, ns, tmp_path, everything):
    with Gate(tmp_path) as gate:
        cluster.transform((ns, 0, 0), gate.hold)
        with meanwhile(cluster.fetch, cluster.transform((ns, 0, 1), str, [(ns, 0, 0)])) as held:
            gate.arrivals.wait()
            ctl("cancel", "--all" if everything else f"{ns},0,1")
        assert isinstance(held.exception(), herds.Cancelled)
        eventually(lambda: cluster.inspect((ns, 0, 0)).state == "lazy")


def test_cancel_a_program(ctl, cluster, tmp_path):
    assert "No program" in ctl("cancel", "--program")
    assert "--all" in ctl.error("cancel", code=2)
    with Gate(tmp_path) as gate, meanwhile(cluster.run, lambda _: gate.hold()) as run:
        gate.arrivals.wait(3)
        assert "Cancelled the program" in ctl("cancel", "--program")
    assert isinstance(run.exception(), herds.Cancelled)
    assert cluster.run(lambda ctx: ctx.pe) == [0, 1, 2]


def test_through_blocks_outputs_and_replicas(ctl, cluster, ns, tmp_path):
    _, second = cluster.transform([(ns, 0, 0), (ns, 1, 0)], refuse)
    cluster.map(herds.KeyRange(ns, range(3000), 1), abs, [second])
    cluster.transform((ns, 0, 2), total, [(ns, 5, 1)])
    with pytest.raises(herds.TransformError):
        cluster.fetch((ns, 0, 2))
    for key in (f"{ns},0,2", f"{ns},5,1", f"{ns},0:3000,1", f"{ns},0,0"):
        (cause,) = ctl.json("why", key)["causes"]
        assert cause["kind"] == "failed" and "no good" in cause["error"]
    top, block, *_ = boxes(ctl, f"{ns},0,2").values()
    assert top["inputs"] == [block["id"]] and block["count"] > 1 and block["pes"] == [2]

    gate = Gate(tmp_path)
    voted = cluster.transform((ns, 0, 3), lambda: gate.hold(), replicas=2, spread=True)
    with meanwhile(cluster.fetch, voted), gate:
        gate.arrivals.wait(2)
        found = inspection.why(cluster, voted).causes
    assert [(c.kind, c.culprit.pe, c.culprit.part) for c in found] == [
        ("running", 0, "replica"),
        ("running", 1, "replica"),
    ]


def test_a_wide_fan_in(ctl, cluster, ns):
    for index in range(15_000):
        if index not in (7, 10):
            cluster.put((ns, index, 0), 1)
    cluster.transform((ns, 0, 1), total, [(ns, index, 0) for index in range(15_000)])
    cluster.flush()
    drawn = boxes(ctl, f"{ns},0,1")
    assert sorted(box["count"] for box in drawn.values()) == [1, 1, 1, 4998, 5000, 5000]
    assert drawn[f"{ns},7,0"]["state"] == "undefined" and len(drawn[f"{ns},0,1"]["inputs"]) == 5
    assert len(boxes(ctl, f"{ns},0,1", "--boxes", 3)) == 3
    assert "1 more like it on PE 1" in ctl("why", f"{ns},0,1")


def test_a_million_keys_in_ranges(ctl, cluster, ns):
    inputs, outputs = (herds.KeyRange(ns, range(1_000_000), version) for version in (0, 1))
    cluster.put(inputs, np.zeros(len(inputs), np.int8))
    cluster.map(outputs, abs, [inputs])
    cluster.flush()
    graph = inspection.graph(cluster, outputs)
    assert len(graph.boxes) == 6 and sum(box.count for box in graph.boxes) == 2_000_000
    for root in map(graph.boxes.__getitem__, graph.roots):
        assert [graph.boxes[source].pes for source in root.inputs] == [root.pes]
    cluster.drop(ns, dependents=True)


@pytest.fixture
def hostile(cluster, ns):
    key = herds.Key(ns, '"]</b><script>&x;\\N`%%{', 0)
    cluster.transform(key, total, [(ns, 0, 0)])
    cluster.flush()
    return spell(key)


@needs_graphviz
def test_names_stay_text_in_svg(ctl, hostile, tmp_path):
    ctl("graph", hostile, "--output", tmp_path / "graph.svg")
    picture = xml.parse(tmp_path / "graph.svg")
    assert hostile in [text.text for text in picture.findall(".//{*}text")]
    assert len(picture.findall(".//{*}g[@class='node']")) == 2


def test_names_stay_text_in_mermaid(ctl, hostile):
    label = re.search(r'box0\("([\w #;,]*)<br>', ctl("graph", hostile, "--format", "mermaid"))[1]
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == hostile


def test_the_benchmark_gets_its_answers(capsys):
    benchmark.figure.main(["--only", "walks", "--scale", "0.001"])
    assert "graph, fan-in of 1,000" in capsys.readouterr().out
    with benchmark.busy_node(100) as busy:
        assert inspection.why(busy, ("spin", 0, 5)).causes[0].behind.kernel == "spin"


def test_the_example(ctl, cluster):
    ctl("run", stuck_pipeline.__file__)
    assert causes(ctl, "report,0,0") == [("failed", "scale,1,0"), ("undefined", "title,1,0")]
    assert ctl("graph", "report,0,0", "--format", "dot").count("subgraph") == 3
    for namespace in ("readings", "guess", "setting"):
        cluster.drop(namespace, dependents=True)
