"""Matrices in files. Only the parsers and the text writer load Arrow, and no node needs it."""

from herds.sparse.files.parallel import read_parallel
from herds.sparse.files.reading import read, temporary
from herds.sparse.files.text import FormatError

__all__ = ["FormatError", "read", "read_parallel", "temporary"]
