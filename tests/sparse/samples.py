"""Random matrices, and their comparison with SciPy's."""

import numpy as np
import scipy.sparse
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from herds import sparse

DTYPES = [None, "bool", "int8", "int64", "uint64", "float32", "float64", "complex128"]

quick = settings(
    max_examples=5,  # For each size of cluster, and others for each.
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
seeds = st.integers(0, 2**32)
sides = st.sampled_from([40, 0, 1, 5, 23, 90])
densities = st.sampled_from([0.08, 0, 0.02, 0.3, 1])
dtypes = st.sampled_from(DTYPES)


def random_matrix(caller, name, shape, density, dtype, seed):
    """Ours and SciPy's, from entries with repeats. The values are whole, so sums are exact."""
    rng, count = np.random.default_rng(seed), int(shape[0] * shape[1] * density)
    rows, cols = (rng.integers(max(side, 1), size=count) for side in shape)
    values = rng.integers(0 if dtype in ("bool", "uint64") else -3, 9, count).astype(dtype or int)
    if dtype == "complex128":
        values *= 1 + 2j
    theirs = scipy.sparse.coo_array((values, (rows, cols)), shape).tocsr()
    if dtype is None:
        values, theirs.data = None, np.ones_like(theirs.data)
    return sparse.from_coo(caller, name, shape, rows, cols, values), theirs


def assert_same(ours, theirs):
    got, wanted = ours.to_scipy(), scipy.sparse.csr_array(theirs).sorted_indices()
    assert (ours.shape, ours.nnz, got.dtype) == (wanted.shape, wanted.nnz, wanted.dtype)
    for part in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(got, part), getattr(wanted, part))


def from_edges(caller, name, n, edges, weights=None, **options):
    tails, heads = np.array(edges, np.int64).reshape(-1, 2).T
    return sparse.from_coo(caller, name, (n, n), tails, heads, weights, **options)
