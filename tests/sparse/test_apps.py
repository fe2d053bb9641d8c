"""The apps agree with NetworkX and SciPy, and their checkers tell right from wrong."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.sparse import csgraph

from herds import apps, sparse
from herds.apps import checks
from tests.sparse.samples import densities, from_edges, quick, random_matrix, seeds, sides


def as_networkx(matrix):
    graph = nx.DiGraph()
    graph.add_nodes_from(range(matrix.shape[0]))
    coo = matrix.tocoo()
    graph.add_edges_from(zip(coo.row.tolist(), coo.col.tolist(), strict=True))
    return graph


@quick
@given(sides, densities, seeds)
@example(0, 0, 0)
@example(300, 0.002, 1)
def test_whole_graph_apps(pes, fresh, n, density, seed):
    ours, matrix = random_matrix(pes, fresh(), (n, n), density, "int8", seed)
    theirs = as_networkx(matrix)

    count = apps.triangles(ours)
    assert count == sum(nx.triangles(nx.Graph(theirs)).values()) // 3
    assert checks.triangles(ours, count)

    firsts = apps.components(ours)
    wanted = {v: min(part) for part in nx.weakly_connected_components(theirs) for v in part}
    assert dict(enumerate(firsts)) == wanted
    assert checks.components(ours, firsts)

    ranks = apps.pagerank(ours, 0.6)
    wanted = nx.pagerank(theirs, 0.6, tol=1e-15, max_iter=1000)
    assert sum(abs(rank - wanted[v]) for v, rank in enumerate(ranks)) <= 1.1e-10
    assert len(ranks) == n and checks.pagerank(ours, ranks, 0.6)


@quick
@given(sides.filter(bool), densities, seeds, st.sampled_from([None, 1e-9, 3, np.inf]))
def test_paths(pes, fresh, n, density, seed, delta):
    rng = np.random.default_rng(seed)
    theirs = scipy.sparse.random_array((n, n), density=density, rng=rng).tocsr()
    theirs.data *= rng.choice([0, 1, 1, 1e6], theirs.nnz)  # A stored zero is an edge.
    ours, source = sparse.from_scipy(pes, fresh(), theirs), seed % n

    distances = apps.sssp(ours, source, delta=delta)
    np.testing.assert_array_equal(distances, csgraph.dijkstra(theirs, indices=source))
    assert checks.sssp(ours, source, distances)

    hops = apps.bfs(ours, source)
    wanted = nx.single_source_shortest_path_length(as_networkx(theirs), source)
    assert hops.tolist() == [wanted.get(v, -1) for v in range(n)]
    assert checks.bfs(ours, source, hops)


@quick
@given(sides, densities, seeds)
@example(0, 0, 0)
def test_toposort(pes, fresh, n, density, seed):
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.random((n, n)) < density) | np.eye(n, dtype=bool)
    shuffled = upper[rng.permutation(n)][:, rng.permutation(n)]
    ours = sparse.from_scipy(pes, fresh(), shuffled)
    rows, cols = apps.toposort(ours)
    assert sorted(rows) == sorted(cols) == list(range(n))
    result = shuffled[rows][:, cols]
    assert result.diagonal().all() and not np.tril(result, -1).any()
    assert checks.toposort(ours, rows, cols)


@pytest.mark.parametrize(
    ("dense", "reason"),
    [
        ([[1, 1, 0], [1, 1, 1], [0, 0, 1]], "none of the 3 columns"),
        ([[1, 1, 1], [0, 1, 1], [0, 1, 1]], "none of the 2 columns"),
        ([[1, 1], [0, 0]], "no row is left for .* column 1"),
        ([[0, 1], [0, 1]], "no row is left for .* column 0"),
        ([[0, 1, 0], [0, 1, 0], [1, 1, 1]], "no row is left for .* column 2"),
    ],
)
def test_toposort_says_when_there_is_no_triangle(pes, fresh, dense, reason):
    with pytest.raises(ValueError, match=f"no permutations.*{reason}"):
        apps.toposort(sparse.from_scipy(pes, fresh(), dense))


def test_triangles_of_triangular_matrices(pes, fresh):
    club = sparse.from_scipy(pes, fresh(), nx.to_scipy_sparse_array(nx.karate_club_graph()))
    assert apps.triangles(club.tril(fresh())) == apps.triangles(club.triu(fresh())) == 45
    full = sparse.from_scipy(pes, fresh(), np.ones((9, 9)))
    assert apps.triangles(full.tril(fresh())) == apps.triangles(full.triu(fresh(), 1)) == 84


def test_hubs_and_long_paths_cost_no_more_than_their_edges(cluster, fresh):
    """A wheel has 10**10 wedges at its hub, and its rim a diameter of 10**5."""
    n = 200_001
    rim = np.random.default_rng(0).permutation(np.delete(np.arange(n), n // 2))
    ring = np.column_stack([rim, np.roll(rim, 1)])
    edges = np.concatenate([ring, np.column_stack([rim, np.full(n - 1, n // 2)])])
    wheel = from_edges(cluster, fresh(), n, np.sort(edges))
    assert apps.triangles(wheel) == n - 1 and checks.triangles(wheel, n - 1)
    firsts = apps.components(from_edges(cluster, fresh(), n, ring))
    assert np.flatnonzero(firsts).tolist() == [n // 2]


def test_pagerank_stops_after_the_stated_iterations(pes, fresh):
    graph = from_edges(pes, fresh(), 3, [(0, 1), (0, 2), (1, 2)], [5, 0, -1])
    step = 0.15 / 3 + 0.85 * np.array([[0, 1 / 2, 1 / 2], [0, 0, 1], [1 / 3] * 3])
    for iterations in (0, 1, 2):
        ranks = apps.pagerank(graph, iterations=iterations)
        np.testing.assert_allclose(ranks, np.linalg.matrix_power(step, iterations).mean(axis=0))
        assert checks.pagerank(graph, ranks, iterations=iterations)


@pytest.mark.parametrize("weight", [-0.5, np.nan])
def test_sssp_refuses_a_negative_weight_anywhere(cluster, ns, weight):
    graph = from_edges(cluster, ns, 3, [(0, 1), (2, 1)], [1, weight], labels=["a", "b", "c"])
    with pytest.raises(ValueError, match=f"from 'c' to 'b' weighs {weight}"):
        apps.sssp(graph, "a")


def test_tables(pes):
    indices, table = np.random.default_rng(0).integers(50, size=999), np.arange(50) ** 2
    counts = apps.histogram(pes, indices, 53)
    np.testing.assert_array_equal(counts, np.bincount(indices, minlength=53))
    assert checks.histogram(pes, indices, counts)
    values = apps.index_gather(pes, table, indices)
    np.testing.assert_array_equal(values, indices**2)
    assert checks.index_gather(pes, table, indices, values)
    assert checks.randperm(pes, 100, apps.randperm(pes, 100))
    with pytest.raises(IndexError, match="index 7"):
        apps.histogram(pes, [7], 7)


def test_a_program_gets_its_share_of_each_result(pes, fresh):
    graph = sparse.rmat(pes, fresh(), 8, 600, seed=2, weighted=True)

    def results(graph):
        return apps.sssp(graph, 0), apps.components(graph), apps.pagerank(graph, iterations=5)

    def program(ctx, graph):
        assert checks.bfs(graph, 0, apps.bfs(graph, 0))
        return results(graph)

    wholes = results(graph)
    for pe, shares in enumerate(pes.run(program, graph)):
        for share, whole in zip(shares, wholes, strict=True):
            np.testing.assert_array_equal(share, whole[pe :: pes.npes])


def test_a_program_makes_its_inputs_and_checks_every_app(cluster, fresh):
    names = [fresh() for _ in range(6)]

    def program(ctx):
        graph = sparse.erdos_renyi(ctx, names[0], 1500, 0.01, seed=1, weighted=True)
        assert checks.sssp(graph, 0, apps.sssp(graph, 0))
        assert checks.components(graph, apps.components(graph))
        assert checks.pagerank(graph, apps.pagerank(graph))
        near = sparse.geometric(ctx, names[1], 1500, 0.05, seed=1)
        assert checks.triangles(near, apps.triangles(near))

        own = np.arange(ctx.pe, 1500, ctx.npes)
        order = np.concatenate(ctx.allgather(apps.randperm(ctx, 1500, seed=1)))[own]
        diagonal = sparse.from_coo(ctx, names[2], graph.shape, own, own)
        shuffled = near.triu(names[3]).add(names[4], diagonal).permute(names[5], order, order[::-1])
        assert checks.toposort(shuffled, *apps.toposort(shuffled))
        assert checks.histogram(ctx, order % 9, apps.histogram(ctx, order % 9, 9))
        assert checks.index_gather(ctx, own, order, apps.index_gather(ctx, own, order))

    cluster.run(program)


@pytest.mark.parametrize("delta", [None, 1e-9])
def test_sssp_with_many_vertices_pending_at_all_scales(cluster, ns, delta):
    rng = np.random.default_rng(0)
    theirs = scipy.sparse.random_array((20_000, 20_000), density=4e-4, rng=rng, format="csr")
    theirs.data = 10 ** (30 * theirs.data)
    distances = apps.sssp(sparse.from_scipy(cluster, ns, theirs), 1, delta=delta)
    np.testing.assert_array_equal(distances, csgraph.dijkstra(theirs, indices=1))


def test_checkers_refuse_wrong_results(cluster, fresh):
    graph = from_edges(cluster, fresh(), 5, [(0, 1), (1, 2), (0, 2), (3, 4)], [1, 1, 5, 1])
    upper = sparse.from_scipy(cluster, fresh(), np.triu(np.ones((3, 3))))
    heavier, inf = graph.add(fresh(), graph), np.inf
    for check, *wrong in [
        (checks.histogram, cluster, [0, 1, 1], [2, 1]),
        (checks.index_gather, cluster, [5, 6], [1, 0], [6, 6]),
        (checks.randperm, cluster, 3, [0, 2, 2]),
        (checks.randperm, cluster, 3, [0, 1]),
        (checks.same, graph, heavier),
        (checks.transpose, graph, graph),
        (checks.permute, graph, [1, 0, 2, 3, 4], None, graph),
        (checks.toposort, upper, [2, 1, 0], [2, 1, 0]),
        (checks.toposort, upper, [0, 0, 2], [0, 1, 2]),
        (checks.toposort, upper.triu(fresh(), 1), [0, 1, 2], [0, 1, 2]),
        (checks.triangles, graph, 2),
        (checks.bfs, graph, 0, [0, 1, 2, -1, -1]),
        (checks.sssp, graph, 0, [0, 1, 5, inf, inf]),
        (checks.components, graph, [0, 0, 0, 0, 0]),
        (checks.components, graph, [0, 0, 2, 3, 3]),
        (checks.pagerank, graph, [0.2] * 5),
        (checks.pagerank, graph, apps.pagerank(graph), 0.85, 2),
    ]:
        assert check(*wrong) is False, check.__name__
