"""Sparse matrices whose rows are keys. Each call takes a `Cluster`, or collectively a ctx."""

from herds.sparse.build import from_coo, from_scipy
from herds.sparse.files import FormatError, read, read_parallel
from herds.sparse.generators import erdos_renyi, geometric, rmat
from herds.sparse.matrix import Matrix, open
from herds.sparse.rows import Rows

__all__ = [
    "FormatError",
    "Matrix",
    "Rows",
    "erdos_renyi",
    "from_coo",
    "from_scipy",
    "geometric",
    "open",
    "read",
    "read_parallel",
    "rmat",
]
