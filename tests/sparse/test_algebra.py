"""Matrices agree with SciPy's on any number of PEs."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import example, given
from hypothesis import strategies as st

from herds import sparse
from herds.apps import checks
from herds.sparse.generators import scatter_points
from herds.sparse.routing import transposed
from herds.sparse.rows import Rows, compress
from tests.sparse.samples import assert_same, densities, dtypes, quick, random_matrix, seeds, sides
from tests.unit import ranks


@quick
@given(sides, sides, densities, dtypes, seeds, st.integers(-6, 6))
@example(0, 5, 0, "float32", 0, 0)
@example(5, 0, 0, None, 0, 0)
@example(3, 300, 1, "complex128", 0, 10**30)
def test_rearranging(pes, fresh, height, width, density, dtype, seed, k):
    ours, theirs = random_matrix(pes, fresh(), (height, width), density, dtype, seed)
    assert_same(ours, theirs)
    assert ours.dtype == (dtype and np.dtype(dtype))
    assert_same(flipped := ours.transpose(fresh()), theirs.T)
    assert checks.transpose(ours, flipped)
    assert_same(ours.tril(fresh(), k), scipy.sparse.tril(theirs, min(k, width)))
    assert_same(ours.triu(fresh(), k), scipy.sparse.triu(theirs, min(k, width)))
    rows, cols = map(np.random.default_rng(seed).permutation, (height, width))
    assert_same(permuted := ours.permute(fresh(), rows, cols), theirs[rows][:, cols])
    assert checks.permute(ours, rows, cols, permuted)


@quick
@given(sides, sides, sides, densities, dtypes, dtypes, seeds)
@example(5, 0, 5, 0, None, "int8", 0)
@example(23, 23, 23, 0.3, "bool", "bool", 0)
@example(23, 23, 23, 1, "int8", "int8", 0)
def test_arithmetic(pes, fresh, height, inner, width, density, first, second, seed):
    a, their_a = random_matrix(pes, fresh(), (height, inner), density, first, seed)
    b, their_b = random_matrix(pes, fresh(), (height, inner), density, second, seed + 1)
    c, their_c = random_matrix(pes, fresh(), (inner, width), density, second, seed + 2)
    assert_same(a.add(fresh(), b), their_a + their_b)
    assert_same(a.matmul(fresh(), c), their_a @ their_c)
    x = np.random.default_rng(seed).integers(9, size=(inner, 2)).astype(second)
    np.testing.assert_array_equal(a @ x, their_a @ x, strict=True)
    np.testing.assert_array_equal(a @ x[:, 0], their_a @ x[:, 0], strict=True)


@pytest.mark.parametrize("dtype", ["?", *"bBhHiIqQfdgFDG", ">i4"])
def test_every_type_of_value_is_kept(cluster, fresh, dtype):
    dense = np.random.default_rng(0).integers(3, size=(7, 4)).astype(dtype)
    places, native = dense.nonzero(), dense.astype(dense.dtype.newbyteorder("="))
    name, moved = fresh(), fresh()

    def program(ctx):
        mine = [part[ctx.pe :: ctx.npes] for part in (*places, dense[places])]
        sparse.from_coo(ctx, name, dense.shape, *mine).transpose(moved)

    cluster.run(program)
    assert_same(sparse.open(cluster, moved), native.T)


def test_permuting_one_side_leaves_the_other_and_the_original(pes, fresh):
    ours, theirs = random_matrix(pes, fresh(), (300, 300), 0.5, "float64", 1)
    order = np.random.default_rng(1).permutation(300)
    assert_same(ours.permute(fresh(), rows=order), theirs[order])
    assert_same(ours.permute(fresh(), cols=order), theirs[:, order])
    assert_same(ours, theirs)


def test_no_rank_sends_more_than_its_own_rows_to_transpose():
    whole = scipy.sparse.random_array((700, 2100), density=0.2, rng=0, format="csr")

    def program(ctx):
        share, wanted = whole[ctx.pe :: 7], whole.T.tocsr()[ctx.pe :: 7]
        rows = Rows(share.indptr.astype(np.int64), share.indices.astype(np.uint32))
        assert np.array_equal(transposed(ctx, rows, 2100).columns, wanted.indices)
        assert ctx.mailbox.bytes_sent < rows.columns.nbytes

    ranks.run(7, program)


def test_a_product_is_summed_in_batches(cluster, fresh):
    """Its 8M products would take 200 MB at once."""
    dense = np.random.default_rng(0).integers(1, 9, (200, 200))
    ours = sparse.from_scipy(cluster, fresh(), dense)
    assert_same(ours.matmul(fresh(), ours), dense @ dense)


@pytest.mark.parametrize("rule", ["sum", "min", "first"])
def test_rows_of_every_length_are_sorted_stably(rule):
    rng = np.random.default_rng(0)
    slots = rng.permutation(np.repeat(np.arange(140, dtype=np.uint32), np.arange(140)))
    columns = np.uint32(2**32 - 2) - rng.integers(50, size=len(slots), dtype=np.uint32)
    values, places = rng.integers(1000, size=len(slots)), {}
    for *place, value in zip(slots, columns, values, strict=True):
        places.setdefault(tuple(place), []).append(value)
    merge = {"sum": sum, "min": min, "first": lambda found: found[0]}[rule]
    rows = compress(140, slots, columns, values, rule)
    got = list(zip(rows.entry_rows(), rows.columns, rows.values, strict=True))
    assert got == [(*place, merge(found)) for place, found in sorted(places.items())]


def test_a_program_works_on_shares(pes, fresh):
    theirs = scipy.sparse.random_array((30, 20), density=0.3, rng=1).tocsr()
    order, x, names = np.random.default_rng(1).permutation(30), np.arange(20), [fresh(), fresh()]

    def program(ctx):
        mine = slice(ctx.pe, None, ctx.npes)
        moved = sparse.from_scipy(ctx, names[0], theirs).permute(names[1], order[mine])
        return moved @ x[mine], moved.local_rows()

    for pe, (y, rows) in enumerate(pes.run(program)):
        share = theirs[order][pe :: pes.npes]
        np.testing.assert_allclose(y, share @ x)
        assert all(map(np.array_equal, rows, (share.indptr, share.indices, share.data)))


@pytest.mark.parametrize(
    ("generate", "args"),
    [(sparse.erdos_renyi, (2000, 0.02)), (sparse.rmat, (11, 70_000))],
    ids=["erdos_renyi", "rmat"],
)
def test_a_seed_gives_one_graph_on_any_cluster(pes, cluster, fresh, generate, args):
    ours, other = (
        generate(each, fresh(), *args, seed=3, directed=False, weighted=True)
        for each in (pes, cluster)
    )
    assert_same(ours, matrix := other.to_scipy())
    assert_same(ours, matrix.T)
    assert not matrix.diagonal().any() and 0 < matrix.data.min() <= matrix.data.max() <= 1


@pytest.mark.parametrize(("n", "radius"), [(300, 0.1), (200, 0.01), (20, 2), (5, 0), (0, 1)])
def test_geometric_joins_exactly_the_near_points(pes, fresh, n, radius):
    points = pes.run(scatter_points, n, 4)[0][1]
    distances = np.hypot(*(points[:, None] - points).T)
    ours = sparse.geometric(pes, fresh(), n, radius, seed=4, weighted=True)
    assert_same(ours, distances * (distances < radius))


def test_erdos_renyi_has_the_stated_density(cluster, fresh):
    for directed in (True, False):
        graph = sparse.erdos_renyi(cluster, fresh(), 2000, 0.02, seed=1, directed=directed)
        assert graph.dtype is None and abs(graph.nnz - 2000 * 1999 * 0.02) < 1600  # 4 sigmas.
        assert 0.85 < graph.to_scipy().sum(axis=0).var() / (1999 * 0.02 * 0.98) < 1.15
    assert sparse.erdos_renyi(cluster, fresh(), 9, 1).nnz == 72
    assert sparse.erdos_renyi(cluster, fresh(), 9, 0).nnz == 0
    one, other = (sparse.erdos_renyi(cluster, fresh(), 50, 0.5, seed=seed) for seed in (1, 2))
    assert not checks.same(one, other)


def test_rmat_follows_its_quadrants(cluster, fresh):
    def matrix(*quadrants):
        return sparse.rmat(cluster, fresh(), 5, 20_000, quadrants=quadrants, seed=1).to_scipy()

    assert matrix(0.25, 0.25, 0.25, 0.25).nnz == 32 * 31  # So the scrambling loses no vertex.
    assert sorted(matrix(0.5, 0.5, 0, 0).sum(axis=1))[-2:] == [0, 31]
    assert sorted(matrix(0, 0.5, 0, 0.5).sum(axis=0))[-2:] == [0, 31]
    degrees = sparse.rmat(cluster, fresh(), 12, 50_000, seed=1).to_scipy().sum(axis=1)
    assert degrees.max() > 40 * degrees.mean() and 0.4 < degrees[::2].sum() / degrees.sum() < 0.6
