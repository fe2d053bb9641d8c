"""Sparse matrices whose rows are keys. Each call takes a `Cluster`, or collectively a ctx."""

from herds.sparse.build import from_coo, from_scipy
from herds.sparse.matrix import Matrix, open
from herds.sparse.rows import Rows

__all__ = ["Matrix", "Rows", "from_coo", "from_scipy", "open"]
