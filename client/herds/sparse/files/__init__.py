"""Matrices in files. Arrow is loaded only to parse, to write text and to number scattered ids."""

from herds.sparse.files.parallel import read_parallel
from herds.sparse.files.reading import read
from herds.sparse.files.text import FormatError

__all__ = ["FormatError", "read", "read_parallel"]
