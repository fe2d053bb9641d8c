"""Pickles that carry the user's own code, and a stable identity for what they hold.

origins    whose code it is: the user's, which travels, or an installed package's, which is named
bytecode   which outside names a function reads
functions  functions and modules, taken apart and put together
classes    the same for classes and numba dispatchers
reducers   the same for everything else
identity   a digest of an object graph
watch      a cheap proof that a graph has not changed, with `fingerprint` and `guards`
lineage    one copy of each version of a class in a process
pickler    all of these, as a pickler
"""

from herds_proto.pickling.pickler import dumps

__all__ = ["dumps"]
