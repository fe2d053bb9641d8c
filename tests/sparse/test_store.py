"""A matrix is keys: it appears whole, keeps its name, and outlives clients and nodes."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import herds
from herds import apps, sparse
from tests.sparse.samples import assert_same, from_edges, random_matrix

DENSE = np.array([[0, 2, 0], [0, 0, 0], [5, 0, 7]])


def test_common_slips_are_named(cluster, ns, tmp_path):
    for slip in (
        lambda: sparse.read(ns, "edges.txt", cluster),
        lambda: sparse.from_scipy(ns, cluster, DENSE),
        lambda: sparse.open(ns, cluster),
        lambda: apps.randperm(5, 5),
    ):
        with pytest.raises(TypeError, match="first argument is a Cluster"):
            slip()
    matrix = sparse.from_scipy(cluster, ns, DENSE)
    with pytest.raises(TypeError, match="goes on the left"):
        np.ones(3) @ matrix
    with pytest.raises(TypeError, match="must be dense"):
        matrix @ matrix.to_scipy()
    with pytest.raises(ValueError, match="use to_scipy"):
        matrix.write(tmp_path / "matrix.npz")


def test_each_row_is_a_key(cluster, ns):
    matrix = sparse.from_scipy(cluster, ns, DENSE)
    np.testing.assert_array_equal(cluster.fetch((ns, 2, 0), pe=2), [[0, 2], [5, 7]])
    np.testing.assert_array_equal(matrix.row(2), [[0, 2], [5, 7]])
    total = cluster.transform((f"{ns} sum", 0, 0), lambda row: row[1].sum(), [(ns, 2, 0)])
    assert cluster.fetch(total) == 12
    matrix.drop()
    assert cluster.fetch(total) == 12 and not list(cluster.keys(ns))


def test_a_name_holds_one_matrix(cluster, ns):
    first = sparse.from_scipy(cluster, ns, DENSE)
    sparse.from_scipy(cluster, ns, DENSE)
    with pytest.raises(herds.DuplicateKey, match="holds a different matrix"):
        sparse.from_scipy(cluster, ns, DENSE * 2)
    assert_same(sparse.open(cluster, ns), DENSE)
    first.drop()
    with pytest.raises(herds.MissingKey, match="no matrix named"):
        sparse.open(cluster, ns)
    sparse.from_scipy(cluster, ns, np.eye(9))
    for use in (first.to_scipy, first.drop, lambda: apps.bfs(first, 0)):
        with pytest.raises(herds.MissingKey, match="another took its name"):
            use()
    assert_same(sparse.open(cluster, ns), np.eye(9))


def test_a_users_keys_are_left_alone(cluster, ns):
    cluster.put((ns, 1, 0), "mine")
    with pytest.raises(herds.DuplicateKey, match="holds other keys"):
        sparse.from_scipy(cluster, ns, DENSE)
    assert [cluster.fetch(ref) for ref in cluster.keys(ns)] == ["mine"]


@pytest.mark.parametrize("error", [herds.OutOfSpace, SystemError])
def test_a_failed_build_leaves_no_matrix(cluster, ns, error):
    def program(ctx):
        def fail():
            del ctx.flush
            raise error("this rank got no further")

        if ctx.pe == 1:
            ctx.flush = fail
        sparse.from_scipy(ctx, ns, np.ones((9, 9)))

    with pytest.raises(herds.ProgramError, match="no further"):
        cluster.run(program)
    with pytest.raises(herds.MissingKey):
        sparse.open(cluster, ns)
    assert bool(list(cluster.keys(ns))) == (error is SystemError)  # Only a crash leaves remains.
    assert_same(sparse.from_scipy(cluster, ns, DENSE), DENSE)
    assert not cluster.contains((ns, 4, 0))


def test_a_matrix_outlives_a_client_that_is_killed(cluster, ns):
    script = f"""
import os, herds, herds.sparse
herds.sparse.from_coo(herds.connect({str(cluster.peers_file)!r}), {ns!r}, (2, 2), [1], [0], [7])
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert_same(sparse.open(cluster, ns), np.array([[0, 0], [7, 0]]))


def test_a_matrix_survives_its_client_and_its_nodes(tmp_path):
    with herds.local(2, data_dir=tmp_path) as first:
        ours, theirs = random_matrix(first, "A", (900, 900), 0.3, "float64", 1)
        from_edges(first, "G", 3, [(0, 2)], labels=["x", "y", "z"])
        for pid in first.pids:
            os.kill(pid, signal.SIGKILL)
        assert_same(ours, theirs)
    with herds.local(2, data_dir=tmp_path) as second:
        assert_same(sparse.open(second, "A").transpose("T"), theirs.T)
        assert apps.bfs(sparse.open(second, "G"), "x").tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    "labels",
    [[-7, 2**62, 5], np.array([2**64 - 1, 3, 2**64 - 2], np.uint64), ["a", "a\0", "naïve"]],
    ids=["int64", "uint64", "text"],
)
def test_labels_name_the_vertices(pes, fresh, labels):
    graph = from_edges(pes, fresh(), 3, [(2, 1)], labels=labels)
    assert graph.labels.tolist() == list(labels)
    assert apps.bfs(graph, labels[2]).tolist() == [-1, 1, 0]
    both_ways = graph.add(fresh(), graph.transpose(fresh()))
    assert apps.sssp(both_ways, labels[1]).tolist() == [np.inf, 0, 1]
    for absent in (0, -1, 2**70, "b"):
        with pytest.raises(ValueError, match="there is no vertex"):
            apps.bfs(graph, absent)
    with pytest.raises(ValueError, match="different labels"):
        graph.add(fresh(), from_edges(pes, fresh(), 3, [], labels=labels[::-1]))


def test_ranks_pass_any_share(cluster, ns):
    def program(ctx):
        entries = [([], [], []), ([0], [1], [4]), ([0, 1], [1, 1], [9, 2])][ctx.pe]
        sparse.from_coo(ctx, ns, (2, 2), *entries, duplicates="first")
        with pytest.raises(ValueError, match="row 2 is outside"):  # On every rank.
            sparse.from_coo(ctx, f"{ns} bad", (2, 2), [ctx.pe], [0])
        with pytest.raises(ValueError, match="the same name, shape"):
            sparse.from_coo(ctx, f"{ns} bad", (2, 2 + ctx.pe), [], [])

    cluster.run(program)
    assert_same(sparse.open(cluster, ns), np.array([[0, 4], [0, 2]]))


def test_the_widest_matrix_takes_no_room(cluster, fresh):
    last = 2**32 - 2
    wide = sparse.from_coo(cluster, fresh(), (2, last + 1), [1, 1], [last, 0], [3, 4])
    swap = sparse.from_scipy(cluster, fresh(), [[0, 2], [1, 0]])
    np.testing.assert_array_equal(swap.matmul(fresh(), wide).row(0), [[0, last], [8, 6]])


def test_bad_arguments_are_named(cluster, ns, fresh):
    a, wide = (sparse.from_scipy(cluster, fresh(), dense) for dense in (DENSE, DENSE[:2]))
    for error, message, call in [
        (ValueError, "4,294,967,295", lambda: sparse.from_coo(cluster, ns, (2**32, 1), [], [])),
        (ValueError, "column -1", lambda: sparse.from_coo(cluster, ns, (2, 2), [0], [-1])),
        (TypeError, "integers", lambda: sparse.from_coo(cluster, ns, (2, 2), [0.5], [1])),
        (ValueError, "equally long", lambda: sparse.from_coo(cluster, ns, (2, 2), [0], [1], [])),
        (TypeError, "numbers", lambda: sparse.from_coo(cluster, ns, (2, 2), [0], [1], ["a"])),
        (ValueError, "labels needs 2", lambda: from_edges(cluster, ns, 2, [], labels=[1])),
        (ValueError, "rows is not a permutation: it lacks 1", lambda: a.permute(ns, [0, 2, 2])),
        (ValueError, "cols is not a permutation", lambda: a.permute(ns, cols=[0, 1, 3])),
        (ValueError, "x needs 3", lambda: a @ [1, 2]),
        (TypeError, "A.matmul", lambda: a @ a),
        (ValueError, "cannot add", lambda: a.add(ns, wide)),
        (ValueError, "cannot multiply", lambda: a.matmul(ns, wide)),
        (IndexError, "row 3", lambda: a.row(3)),
        (ValueError, "must be square", lambda: apps.triangles(wide)),
        (ValueError, "probability", lambda: sparse.erdos_renyi(cluster, ns, 5, 2)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not list(cluster.keys(ns))
