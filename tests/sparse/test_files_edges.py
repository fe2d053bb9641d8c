"""Edge lists as people save and type them: the right graph, or an error that names the line."""

import bz2
import gzip
import lzma
import os
import pty
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import herds
from herds import sparse
from herds.sparse.files import text

RING = {(1, 2): 1, (2, 30): 1, (30, 1): 1}
WEIGHED = {(1, 2): 0.5, (2, 30): 4, (30, 1): 1.25}
TOWNS = {("New York", "Zürich"): 1, ("Zürich", "NA"): 1, ("NA", "New York"): 1}


def edges_of(graph):
    coo, ids = graph.to_scipy().tocoo(), graph.labels.tolist()
    assert ids == sorted(set(ids))
    return {(ids[i], ids[j]): w for i, j, w in zip(*coo.coords, coo.data, strict=True)}


@pytest.fixture
def read(cluster, ns, tmp_path):
    def read(content, **options):
        (tmp_path / "g.txt").write_bytes(content.encode() if type(content) is str else content)
        return edges_of(sparse.read(cluster, ns, tmp_path / "g.txt", **options))

    return read


@pytest.mark.parametrize(
    ("content", "edges"),
    [
        ("1 2\n2 30\n30 1\n1 2", RING),
        ("# Undirected\n# FromNodeId\tToNodeId\n1\t2\r\n2\t30\r\n% more\r\n30\t1\r\n", RING),
        ("\ufeff1,2\r2,30\r30,1\r", RING),
        ("  1 \t 2  # first\n\n  2   30\n 30    1 \n\n", RING),
        ("My small graph\n\nsource;target\n1;2\n;\n2;30\n30;1\n", RING),
        ("Graph,\nleft,right\n1,2\n2,30\nleft,right\n30,1\n", RING),
        ('"target","source"\n"2","1"\n"30", "2"\n"1","30"\n', RING),
        (",0,1\n0,1,2\n1,2,30\n2,30,1\n", RING),
        (",0,1,2\n0,1,2,.5\n1,2,30,4\n2,30,1,1.25\n", WEIGHED),
        ("0,1\nNew York,Zürich\nZürich,NA\nNA,New York\n", TOWNS),
        ("0\t1\t2\nx\ty\t5\n", {("x", "y"): 5}),
        ("1.0,2.0,\n2.0,3e+01,\n+30,1,\n", RING),
        ("1 2 {}\n2 30 {}\n30 1 {}\n", RING),
        ("src,dst,timestamp\n1,2,9\n2,30,9\n30,1,9\n", RING),
        ("1 2 {'weight': 0.5}\n2 30 {'weight': 4}\n30 1 {'weight': 1.25}\n", WEIGHED),
        ("1 2 0.5\n2 30 4\n30 1 1.25\n2 30 9\n", WEIGHED),
        ("source, target, weight\n1, 2, 0.5\n2, 30, 4\n30, 1, 1.25\n", WEIGHED),
        ("% asym positive\n% 3 3 3\n1 2 .5 1082040961\n2 30  4 1\n30 1 1.25 2\n", WEIGHED),
        ('\ufeffsep=;\r\n"From";"To"\r\n1;2\r\n2;30\r\n30;1\r\n;\r\n\r\n', RING),
        ("\ufefffrom,to\n1,2\n\ufefffrom,to\n2,30\n30,1\n", RING),
        ("1;2;0,5\n2;30;4\n30;1;1,25\n", WEIGHED),
        (",Weight,From,To,Type\n0,.5,1,2,x\n1,4,2,30,\n2,1.25,30,1,y\n", WEIGHED),
        ("New York\tZürich\nZürich\tNA\nNA\tNew York\n", TOWNS),
        ("from, to\nNew York, Zürich\nZürich, NA\nNA, New York\n", TOWNS),
        ('"New York" Zürich\nZürich NA\nNA "New York"\n', TOWNS),
        ('a,"b, ""c"""\n', {("a", 'b, "c"'): 1}),
        ("New York,Zürich\nZu\u0308rich,NA\nNA,New York\n", TOWNS),
        ('# c\n"a  b"\t"a b"\n# c\n', {("a  b", "a b"): 1}),
        ("1e5,null\nnull,100000\n", {("1e5", "null"): 1, ("null", "100000"): 1}),
        ("007 010\n010 123\n", {("007", "010"): 1, ("010", "123"): 1}),
        (f"{2**64 - 1} 0\n0 {2**53 + 1}\n", {(2**64 - 1, 0): 1, (0, 2**53 + 1): 1}),
        (f"{-(2**63)} {2**63 - 1}\n", {(-(2**63), 2**63 - 1): 1}),
        (f"{2**64} 1\n", {(str(2**64), "1"): 1}),
    ],
)
def test_layouts(read, content, edges):
    assert read(content) == edges


def test_what_may_be_pandas_header_is_warned_of(read):
    with pytest.warns(UserWarning, match="line 1: '0,1' is read as an edge"):
        assert read("0,1\n5,6\n") == {(0, 1): 1, (5, 6): 1}


@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
def test_compressed(read, codec):
    packed = codec.compress(b"1 2\n2 30\n30 1\n", 1)
    with pytest.raises(sparse.FormatError, match="cut short or damaged"):
        read(packed[:-9])
    assert read(packed) == RING


@pytest.mark.parametrize(
    ("content", "options", "edges"),
    [
        ("1 2 3\n2 1 5\n1 1 7\n", {"directed": False}, {(1, 2): 3, (2, 1): 3, (1, 1): 7}),
        ("1 2 3\n1 2 5\n", {"duplicates": "sum"}, {(1, 2): 8}),
        ("1 2 x y\n", {"weighted": False}, {(1, 2): 1}),
        ("1 2 3 4\n", {"columns": [2, 1, 4]}, {(2, 1): 4}),
        ("p,q,r\nx,y,4\n", {"columns": ["Q", "p", "r"]}, {("y", "x"): 4}),
        ("0,1\n5,6\n", {"header": True}, {(5, 6): 1}),
        ("0,1\n5,6\n", {"header": False}, {(0, 1): 1, (5, 6): 1}),
        ("from,to\nx,y\n", {"header": False}, {("from", "to"): 1, ("x", "y"): 1}),
        ("1 01\n", {"ids": "text"}, {("1", "01"): 1}),
        ("1 01\n", {"ids": "integer"}, {(1, 1): 1}),
        ("1e2 3\n", {"ids": "integer"}, {(100, 3): 1}),
        ("30 3\n1 2\n2 30\n30 1\n", {"header": True}, RING),
        ("% bip unweighted\n1 1\n", {"ids": "integer"}, {(1, 1): 1}),
        ("a b 0,5\n", {"separator": " "}, {("a", "b"): 0.5}),
        ("é\tü\r\n".encode("utf-16"), {"encoding": "utf-16"}, {("é", "ü"): 1}),
        ("é;€\r\n".encode("cp1252"), {"encoding": "cp1252"}, {("é", "€"): 1}),
    ],
)
def test_options(read, content, options, edges):
    assert read(content, **options) == edges


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "the file is empty"),
        ("# nothing\nsource,target\n", "holds no edges"),
        ("1 x\n1 2\n2 3\n", "line 1: the target 'x' is not an integer"),
        ("x 1\n1 2\n2 3\n", "line 1: the source 'x' is not an integer"),
        ("1\n1 2\n2 3\n", "line 1: expected 2 fields"),
        ("1 2\n\n# c\n3\n4 5\n", "line 4: expected 2 fields, as on line 1, but found 1 field"),
        ("1,2\n3,\n4,5\n", "line 2: the target is missing"),
        ("1 2 1\n2 3 nan\n", "line 2: the weight 'nan' is not a finite number"),
        ("1;2;1,250\n2;3;4\n", "line 1: .* decimals or thousands"),
        ("1,2\n1.23457E+15,2\n", "line 2: .* may have lost digits"),
        ("1 2\n01 3\n", "line 2: the source '01' may be a code or a number"),
        ("100000 2\n2 1e5\n", "line 2: the target '1e5' may be a code or a number"),
        ("1;2\n1.000;2\n", "line 2: the source '1.000' may be a code or a number"),
        ("1;2;980\n2;3;1.250\n", "line 2: .* decimals or thousands"),
        ("1,2\n#N/A,3\n3,4\n", "line 2: the source '#N/A' is not an integer"),
        ("#REF!,3\n1,2\n3,4\n", "line 1: the source '#REF!' is not an integer"),
        ("from,to\na,b\nb,#N/A\n", "line 3: the target '#N/A' is a spreadsheet's error"),
        ("1 2 1082040961\n2 3 1082155839\n", "line 1: .* weights or times"),
        ("% bip unweighted\n1 1\n", "line 1: the graph is bipartite"),
        ("3 2\n1 2\n2 3\n", "line 1: .* counts the vertices and edges"),
        ("3 3 2\n1 2 .5\n2 3 .5\n", "line 1: .* counts the vertices and edges"),
        ('"V1" "V2"\n"1" 5 6\n"2" 6 7\n', "line 1: expected 3 fields"),
        ("node1,node2\nann,bob\n", "line 1: cannot tell whether this is an edge or a header"),
        ("a b 0,5\n", "line 1: .* set the `separator` option"),
        ("(1, 2)\n(2, 3)\n", "line 1: this looks like JSON or a list"),
        ("1 -> 2\n", "line 1: this looks like a graph drawn with arrows"),
        ("1: 2 3\n2: 3 1\n", "line 1: this looks like an adjacency list"),
        ("<!DOCTYPE html>\n<html lang=en>\n", "line 1: this looks like HTML"),
        ("1 2 3 4\n", "line 1: .* the weight could be any"),
        ("from,to,age\n1,2,3\n", "line 1: cannot tell whether 'age' is the weight"),
        ("who,whom\nann,bob\nbob,ann\n", "line 1: cannot tell whether this is an edge or a header"),
        ("a,b\n#c,a\nb,a\n", "line 2: cannot tell whether '#c,a' is an edge or a comment"),
        ('a,b\nb,"c\nc,a\n', "line 2: a quote is not closed"),
        ("a,b\nb,é\n".encode("latin-1"), "line 2: this is not UTF-8"),
        ("1,2\n".encode("utf-16"), "line 1: this is not UTF-8 .* `encoding`"),
        ("1 2\n2 3\n3 \x1b[2J\n", r"line 3: the target '\\x1b\[2J'"),
        pytest.param("1 2\n" + "3" * (6 << 20), "line 2: the line is longer", id="endless line"),
    ],
)
def test_bad_and_unclear_files(read, content, complaint):
    with pytest.raises(sparse.FormatError, match=complaint):
        read(content)


def test_a_late_error_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARS", 1000)
    path = tmp_path / "g.txt"
    path.write_text("# c\n" + "1 2\n\n3 4\n" * 2000 + "5 six\n" + "7 8\n" * 2000 + "9\n")
    with herds.local(2) as cluster:
        with pytest.raises(sparse.FormatError, match="line 6002: the target 'six'"):
            sparse.read(cluster, "A", path)
        assert not list(cluster.keys())
        path.write_text("1 2\n")
        sparse.read(cluster, "A", path).drop()
        assert not list(cluster.keys())


@pytest.mark.parametrize(
    "spell", [lambda i: 3 * i + 5, lambda i: 2**64 - 1 - i * 10**15, "v{}".format]
)
def test_ids_are_numbered_across_chunks_and_pes(pes, fresh, tmp_path, monkeypatch, spell):
    monkeypatch.setattr(text, "CHUNK_CHARS", 3000)
    ends = np.random.default_rng(0).zipf(1.2, (1500, 2)) % 500
    edges = {(spell(i), spell(j)): w for w, (i, j) in enumerate(ends.tolist())}
    (tmp_path / "g").write_text("".join(f"{i} {j} {w}\n" for (i, j), w in edges.items()))
    assert edges_of(sparse.read(pes, fresh(), tmp_path / "g")) == edges


def test_a_pipe(cluster, ns, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as writer:
        writer.submit(pipe.write_text, "1 2\n2 30\n30 1\n")
        assert edges_of(sparse.read(cluster, ns, pipe)) == RING


def test_the_reader_holds_only_a_few_chunks(cluster, ns, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARS", 1 << 16)
    path = tmp_path / "g.txt"
    path.write_text(f"1000000,2000000,{'x' * 80}\n" * 300_000)
    sparse.read(cluster, f"{ns} imports", path, weighted=False)
    tracemalloc.start()
    try:
        assert sparse.read(cluster, ns, path, weighted=False).nnz == 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3


def test_a_progress_bar_only_on_a_terminal(read, monkeypatch, capsys):
    read("1 2\n")
    assert capsys.readouterr() == ("", "")
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(screen, "rb", 0) as shown:
        with open(terminal, "w") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            read("1 2\n")
        assert b"Reading 'g.txt'" in shown.read(4096)
