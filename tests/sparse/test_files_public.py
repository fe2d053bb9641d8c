"""Published answers for public files, which are not ours to hand on.

HERDS_TEST_DATA names a folder with graphs/ (SNAP), mtx/ (LAGraph, fast_matrix_market), bale/ and
ldbc/ (Graphalytics).
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from click.testing import CliRunner
from scipy.sparse import csgraph

from herds import apps, sparse
from herds_cli.ctl import herdsctl

DATA = Path(os.environ.get("HERDS_TEST_DATA", ""))

pytestmark = pytest.mark.skipif(
    not os.environ.get("HERDS_TEST_DATA"), reason="HERDS_TEST_DATA names no folder of public files"
)


@pytest.fixture
def read(pes, fresh):
    return lambda name, **options: sparse.read(pes, fresh(), DATA / name, **options)


@pytest.fixture
def app(pes):
    """`herdsctl app`'s answer, with its table as columns."""

    def run(command, name, *options):
        line = ["--peers", pes.peers_file, "app", command, DATA / name, "--json", *options]
        result = CliRunner().invoke(herdsctl, list(map(str, line)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        answer = json.loads(result.stdout)
        rows = answer.pop("results", [{}])
        return answer | {name: [row[name] for row in rows] for name in rows[0]}

    return run


def distances_of(answer):
    return [np.inf if distance is None else distance for distance in answer["distance"]]


@pytest.mark.parametrize(
    ("name", "n", "edges", "loops", "simple", "triangles", "components", "largest"),
    [
        ("email-Eu-core.txt", 1005, 25_571, 642, 16_064, 105_461, 20, 986),
        ("facebook_combined.txt", 4039, 88_234, 0, 88_234, 1_612_010, 1, 4039),
    ],
)
def test_snap(read, app, name, n, edges, loops, simple, triangles, components, largest):
    graph = read(f"graphs/{name}")
    assert (graph.labels.tolist(), graph.nnz) == (list(range(n)), edges)
    assert graph.to_scipy().trace() == loops
    assert read(f"graphs/{name}", directed=False).nnz == 2 * simple + loops
    assert apps.triangles(graph) == triangles
    _, sizes = np.unique(apps.components(graph), return_counts=True)
    assert (len(sizes), sizes.max()) == (components, largest)
    counted = {"vertices": n, "entries": edges, "triangles": triangles}
    assert app("triangles", f"graphs/{name}") == counted
    answer = app("components", f"graphs/{name}", "--undirected")
    assert (answer["components"], answer["largest"]) == (components, largest)
    assert (answer["id"], answer["entries"]) == (list(range(n)), 2 * simple + loops)


def test_snap_edges_keep_their_direction(read):
    graph = read("graphs/email-Eu-core.txt").to_scipy()
    assert np.bincount(csgraph.connected_components(graph, connection="strong")[1]).max() == 803


@pytest.mark.parametrize(
    ("name", "shape", "entries", "triangles"),
    [
        ("mtx/karate.mtx", (34, 34), 156, 45),
        ("mtx/bcsstk13.mtx", (2003, 2003), 83_883, 342_300),
        ("mtx/lp_afiro.mtx", (27, 51), 102, None),
        ("mtx/skew_int32.mtx", (6, 6), 20, None),
        ("mtx/empty.mtx", (3, 4), 0, None),
        ("mtx/full_symmetric.mtx", (4, 4), 16, None),
        ("mtx/complex.mtx", (3, 3), 9, None),
        ("mtx/nist_ex1.mtx", (5, 5), 8, None),
        ("mtx/coordinate_hermitian_row.mtx", (3, 3), 5, None),
        ("mtx/matrix_coordinate_integer_general.mtx", (3, 3), 3, None),
        ("mtx/matrix_coordinate_real_general.mtx.gz", (3, 3), 3, None),
        ("bale/sparse100.mm", (100, 100), 196, None),
    ],
)
def test_matrices_that_scipy_reads_too(read, app, name, shape, entries, triangles):
    matrix = read(name)
    assert (matrix.shape, matrix.nnz) == (shape, entries)
    theirs = scipy.sparse.csr_array(scipy.io.mmread(DATA / name))
    assert not (matrix.to_scipy() != theirs).nnz
    if shape[0] == shape[1]:
        answer = app("triangles", name)
        assert (answer["vertices"], answer["entries"]) == (shape[0], entries)
        assert triangles is None or apps.triangles(matrix) == answer["triangles"] == triangles


def test_unusual_matrices(read):
    def dense(name):
        return read(f"mtx/{name}.mtx").to_scipy().toarray().tolist()

    assert dense("windows_lineendings_nist_ex1_more_freeformat") == dense("nist_ex1")
    assert dense("coordinate_hermitian_row") == dense("coordinate_hermitian_row_general")
    assert dense("array_skew-symmetric") == [[0, -22, -33], [22, 0, -44], [33, 44, 0]]
    assert dense("vector_coordinate") == [[101], [202], [0], [404]]
    huge = read("mtx/matrix_uint64.mtx")
    assert (huge.shape, huge.nnz, huge.row(0)[1].tolist()) == ((7, 7), 12, [2**64 - 1, 7])


@pytest.mark.parametrize(
    ("name", "n", "entries", "triangles"),
    [("kron_1_3x4x5.mm", 120, 346, 287), ("undirected_flat_100.mm", 100, 1063, 1687)],
)
def test_bale_triangles(read, app, fresh, name, n, entries, triangles):
    graph = read(f"bale/{name}")
    assert (graph.shape, graph.nnz, graph.tril(fresh(), -1).nnz) == ((n, n), entries, entries)
    assert apps.triangles(graph) == app("triangles", f"bale/{name}")["triangles"] == triangles


def test_bale_toposort(read, fresh):
    matrix = read("bale/toposort_input.mm")
    assert (matrix.shape, matrix.nnz, matrix.tril(fresh()).nnz) == ((1000, 1000), 3010, 3010)
    assert matrix.to_scipy().trace() == 1000
    assert apps.checks.toposort(matrix, *apps.toposort(matrix))


def test_bale_shortest_paths(read, app):
    distances = apps.sssp(read("bale/sparse100.mm"), 2)
    np.testing.assert_allclose(distances, np.loadtxt(DATA / "bale/sparse100.dst")[1:], 1e-14)
    assert np.isfinite(distances).sum() == 81
    answer = app("sssp", "bale/sparse100.mm", "--source", 3)  # The file counts from 1.
    assert (distances_of(answer), answer["reached"]) == (distances.tolist(), 81)


def reference(name):
    return np.loadtxt(DATA / f"ldbc/example-directed-{name}")[:, 1]


def test_graphalytics(read):
    graph = read("ldbc/example-directed.e")
    assert graph.nnz == 17
    np.testing.assert_array_equal(graph.labels, np.loadtxt(DATA / "ldbc/example-directed.v"))
    hops = reference("BFS")
    np.testing.assert_array_equal(apps.bfs(graph, 1), np.where(hops > 1e18, -1, hops))
    np.testing.assert_allclose(apps.sssp(graph, 1), reference("SSSP"), 1e-14)
    np.testing.assert_allclose(apps.pagerank(graph, iterations=2), reference("PR"), 1e-14)
    np.testing.assert_array_equal(graph.labels[apps.components(graph)], reference("WCC"))


def test_graphalytics_by_command(app):
    file, hops = "ldbc/example-directed.e", reference("BFS")
    assert app("bfs", file, "-s", 1)["hops"] == np.where(hops > 1e18, -1, hops).tolist()
    np.testing.assert_allclose(distances_of(app("sssp", file, "-s", 1)), reference("SSSP"), 1e-14)
    answer = app("pagerank", file, "--iterations", 2)
    np.testing.assert_allclose(answer["rank"], reference("PR")[np.array(answer["id"]) - 1], 1e-14)
    assert app("components", file)["component"] == reference("WCC").tolist()
