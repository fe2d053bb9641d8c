"""`herdsctl app` answers in the file's own ids."""

import json
import subprocess
import sys

import networkx as nx
import pytest
from click.testing import CliRunner

from herds_cli.ctl import herdsctl

ROADS = "from,to,km\nLyon,Paris,4\nParis,Nice,9\nLyon,Nice,20\nOslo,=Bergen,5\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "roads.csv").write_text(ROADS)
    return tmp_path / "roads.csv"


@pytest.fixture
def app(cluster):
    def run(*words, code=0):
        line = ["--peers", cluster.peers_file, "app", *words]
        result = CliRunner().invoke(herdsctl, list(map(str, line)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in words else result.output

    return run


def column(answer, name):
    return {row["id"]: row[name] for row in answer["results"]}


def test_on_a_cluster_of_its_own(file):
    command = [sys.executable, "-m", "herds_cli.ctl", "app", "triangles", file, "--local", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["vertices:", "5", "entries:", "4", "triangles:", "1"]
    assert not done.stderr


def test_paths_and_components(app, file):
    hops = column(app("bfs", file, "--source", "Nice", "--undirected", "--json"), "hops")
    assert hops == {"Nice": 0, "Lyon": 1, "Paris": 1, "Oslo": -1, "=Bergen": -1}
    distances = column(app("sssp", file, "-s", "Lyon", "--json"), "distance")
    assert distances == {"Lyon": 0, "Paris": 4, "Nice": 13, "Oslo": None, "=Bergen": None}
    answer = app("components", file, "--json")
    assert (answer["components"], answer["largest"]) == (2, 3)
    assert column(answer, "component")["Paris"] == "Lyon"


def test_pagerank_comes_highest_first(app, file):
    graph = nx.DiGraph(line.split(",")[:2] for line in ROADS.splitlines()[1:])
    ranks = column(app("pagerank", file, "--damping", 0.5, "--json"), "rank")
    assert ranks == pytest.approx(nx.pagerank(graph, 0.5, tol=1e-12))
    assert list(ranks.values()) == sorted(ranks.values(), reverse=True)
    assert list(column(app("pagerank", file, "--top", 1, "--json"), "rank")) == ["Nice"]


@pytest.mark.parametrize(
    ("content", "hops"),
    [
        ("%%MatrixMarket matrix coordinate pattern\n3 3 1\n2 1\n", {1: 1, 2: 0, 3: -1}),
        (f"2 {2**64 - 1}\n", {2: 0, 2**64 - 1: 1}),
        ("2 a\na b\n", {"2": 0, "a": 1, "b": 2}),
    ],
)
def test_ids_are_the_files_own(app, file, content, hops):
    file.write_text(content)
    assert column(app("bfs", file, "-s", 2, "--json"), "hops") == hops


def test_output_files(app, file, tmp_path):
    assert "reached:" in app("sssp", file, "-s", "Oslo", "-o", tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[:3] == ["id,distance", '"\'=Bergen",5.0', '"Lyon",inf']
    app("triangles", file, "-o", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["triangles"] == 1


def test_an_id_cannot_steer_the_terminal(app, file, tmp_path):
    file.write_text("from,to\nx\x1b[2J,y\n")
    assert r"x\x1b[2J" in app("components", file)
    app("components", file, "-o", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == r'"x\x1b[2J","x\x1b[2J"'
    assert column(app("components", file, "--json"), "component")["y"] == "x\x1b[2J"


def test_the_options_for_unclear_files(app, file):
    file.write_text("p q r s\n9 é y 0,5\n", "utf-16")
    form = "--encoding", "utf-16", "--separator", "space", "--header", "--columns", "q,3,s"
    answer = app("sssp", file, *form, "--ids", "text", "-s", "e\u0301", "--json")
    assert column(answer, "distance") == {"é": 0, "y": 0.5}


def test_randperm(app):
    answer = app("randperm", 70_000, "--json")
    assert answer["permutation"] != sorted(answer["permutation"]) == list(range(70_000))
    assert app("randperm", 70_000, "--seed", answer["seed"], "--json") == answer
    assert "... and 80 more" in app("randperm", 100)


def test_errors_name_their_cause_and_harm_nothing(app, cluster, file, tmp_path):
    (old := tmp_path / "old.csv").write_text("old")
    assert "no vertex 'Rome'" in app("bfs", file, "-s", "Rome", "-o", old, code=1)
    assert "would overwrite FILE" in app("bfs", file, "-o", file, code=2)
    assert "No such file" in app("bfs", file, "-o", tmp_path / "no" / "out.csv", code=1)
    assert (old.read_text(), file.read_text()) == ("old", ROADS)
    for content, complaint in {
        "1 2 1\n2 3 far\n": "line 2: the weight 'far'",
        "1 2 -1\n": "negative",
        "%%MatrixMarket matrix coordinate pattern\n2 3 0\n": "square, not 2 x 3",
    }.items():
        file.write_text(content)
        assert complaint in app("sssp", file, code=1)
    assert not [ref for ref in cluster.keys() if "herdsctl app" in str(ref.key.namespace)]
