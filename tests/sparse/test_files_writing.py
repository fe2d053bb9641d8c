"""What is written, as text or by all PEs at once, is read back the same."""

import csv

import numpy as np
import pytest
import scipy.io

from herds import sparse
from herds.apps import checks
from herds.sparse.files import pieces, writing
from tests.sparse.samples import DTYPES, assert_same, from_edges, random_matrix

AWKWARD = sorted(["=1+1", "@x", "'=y", "-z", "a,b", 'say "hi"', "#tag", "é;\tü", "O'Hara"])


def ring(caller, name, ids):
    n = len(ids)
    edges = [(i, (i + 1) % n) for i in range(n)]
    return from_edges(caller, name, n, edges, np.arange(n) / 3, labels=ids)


@pytest.mark.parametrize("dtype", DTYPES)
def test_matrix_market(cluster, fresh, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(pieces, "_PIECE_ENTRIES", 50)
    matrix, theirs = random_matrix(cluster, fresh(), (23, 40), 0.3, dtype, 1)
    matrix.write(path := tmp_path / "m.mtx.gz")
    np.testing.assert_array_equal(scipy.io.mmread(path).toarray(), theirs.toarray())
    assert checks.same(matrix, sparse.read(cluster, fresh(), path))


@pytest.mark.parametrize("shape", [(0, 0), (5, 0), (2, 3)])
def test_no_entries(cluster, fresh, tmp_path, shape):
    matrix, theirs = random_matrix(cluster, fresh(), shape, 0, "float64", 1)
    matrix.write(tmp_path / "m")
    matrix.write_parallel(tmp_path / "folder")
    assert_same(sparse.read(cluster, fresh(), tmp_path / "m"), theirs)
    assert_same(sparse.read_parallel(cluster, fresh(), tmp_path / "folder"), theirs)


def test_reals_lose_no_digit(cluster, fresh, tmp_path):
    values = np.array([[0.1, 1 / 3, 5e-324, 1.7976931348623157e308, -np.inf, np.nan, 1e22]])
    sparse.from_scipy(cluster, fresh(), values).write(tmp_path / "m.mtx")
    assert_same(sparse.read(cluster, fresh(), tmp_path / "m.mtx"), values)


@pytest.mark.parametrize("name", ["g.csv", "g.tsv.bz2", "g.txt.xz"])
@pytest.mark.parametrize("ids", [AWKWARD, [-5, 7, 2**62]], ids=["text", "integers"])
def test_an_edge_list_keeps_its_ids(cluster, fresh, tmp_path, name, ids):
    graph = ring(cluster, fresh(), ids)
    graph.write(tmp_path / name)
    copy = sparse.read(cluster, fresh(), tmp_path / name)
    assert copy.labels.tolist() == ids and checks.same(graph, copy)


def test_no_id_becomes_a_formula(cluster, ns, tmp_path):
    ring(cluster, ns, AWKWARD).write(tmp_path / "g.csv")
    with (tmp_path / "g.csv").open() as file:
        sources = {row["source"] for row in csv.DictReader(file)}
    assert {"'=1+1", "'@x", "''=y", "'-z", "O'Hara"} < sources


def test_a_failed_write_keeps_the_old_file(cluster, ns, tmp_path, monkeypatch):
    (path := tmp_path / "g.csv").write_text("old")
    monkeypatch.setattr(writing, "_numbers", lambda values: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ring(cluster, ns, [1, 2]).write(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_parallel_files_move_between_clusters(pes, cluster, fresh, tmp_path):
    matrix, theirs = random_matrix(pes, fresh(), (90, 40), 0.1, "complex128", 2)
    matrix.write_parallel(tmp_path / "numbers")
    assert_same(sparse.read_parallel(cluster, fresh(), tmp_path / "numbers"), theirs)
    assert checks.same(matrix, sparse.read_parallel(pes, fresh(), tmp_path / "numbers"))
    ring(cluster, fresh(), AWKWARD).write_parallel(tmp_path / "ids")
    assert sparse.read_parallel(pes, fresh(), tmp_path / "ids").labels.tolist() == AWKWARD


def test_the_checker_sees_a_changed_value_or_id(cluster, fresh):
    graph = ring(cluster, fresh(), [1, 2])
    assert not checks.same(graph, ring(cluster, fresh(), [1, 3]))
    other = from_edges(cluster, fresh(), 2, [(0, 1), (1, 0)], [0, 0.5], labels=[1, 2])
    assert not checks.same(graph, other)


def test_parallel_files_are_guarded(cluster, fresh, ns, tmp_path):
    matrix, _ = random_matrix(cluster, fresh(), (90, 90), 0.3, "float64", 3)
    with pytest.raises(FileNotFoundError, match="must have finished"):
        sparse.read_parallel(cluster, ns, tmp_path)
    matrix.write_parallel(tmp_path)
    with pytest.raises(FileExistsError, match="not empty"):
        matrix.write_parallel(tmp_path)
    last = max(tmp_path.glob("*.npz"))
    content = bytearray(last.read_bytes())
    content[len(content) // 2] ^= 1
    last.write_bytes(content)
    with pytest.raises(sparse.FormatError, match=f"{last.name} is damaged"):
        sparse.read_parallel(cluster, ns, tmp_path)
    assert not list(cluster.keys(ns))


def test_in_a_program(cluster, ns, tmp_path):
    def copy(ctx, ns, folder):
        with pytest.raises(sparse.FormatError, match="line 2"):
            sparse.read(ctx, ns, folder / "bad.txt")
        sparse.read(ctx, ns, folder / "in.txt").write_parallel(folder / "all")
        sparse.read_parallel(ctx, f"{ns} copy", folder / "all").write(folder / "out.csv")

    (tmp_path / "bad.txt").write_text("1 2\n3\n")
    (tmp_path / "in.txt").write_text("7 5\n5 9\n")
    cluster.run(copy, ns, tmp_path)
    assert (tmp_path / "out.csv").read_text() == "source,target\n5,9\n7,5\n"
