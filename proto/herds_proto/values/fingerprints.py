"""A digest of what a value is, whatever process built it and however it lies in memory.

Pickles will not do: they record hash order, object sharing and padding. Here a value is a graph
whose vertices have a label and children. A vertex is hashed after its children. Those that lead
into a cycle are instead rehashed in rounds, until a round tells no more of them apart.
"""

from __future__ import annotations

import copyreg
import struct
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from herds_proto.pickling import dumps
from herds_proto.values import arrays
from herds_proto.values.arrays import Array
from herds_proto.values.stored import FROZEN, thaw

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_X87_BYTES = 10  # What an x86 long double uses of its 16.
_X87_MANTISSA_BITS = 63


class _Vertex(NamedTuple):
    label: bytes
    children: Sequence[Any] = ()
    ordered: bool = True


def fingerprint(value: Any) -> bytes:
    """16 bytes that equal values share and that any changed bit of content changes.

    All NaNs count as one value. A `Packed` or `Large` counts as the value that it holds.
    """
    if type(value) in FROZEN:
        value = thaw(value)
    if type(value) in _ATOMS:
        return _atom(value)
    # Holding each object keeps its id from being reused.
    seen: dict[int, tuple[object, _Vertex]] = {}
    digests: dict[int, bytes] = {}
    cyclic: dict[int, _Vertex] = {}
    stack: list[tuple[object, bool]] = [(value, False)]
    while stack:
        item, children_done = stack.pop()
        if children_done:
            vertex = seen[id(item)][1]
            try:
                digests[id(item)] = _combine(vertex, digests)
            except KeyError:
                cyclic[id(item)] = vertex
        elif id(item) not in seen:
            vertex = _expand(item)
            if not FROZEN.isdisjoint(map(type, vertex.children)):
                thawed = [thaw(c) if type(c) in FROZEN else c for c in vertex.children]
                vertex = vertex._replace(children=thawed)
            seen[id(item)] = item, vertex
            stack.append((item, True))
            stack += [(child, False) for child in vertex.children if type(child) not in _ATOMS]
    if not cyclic:
        return digests[id(value)]
    digests |= dict.fromkeys(cyclic, bytes(16))
    distinct: set[bytes] = set()
    while True:
        refined = {key: _combine(vertex, digests) for key, vertex in cyclic.items()}
        digests |= refined
        previous, distinct = distinct, set(refined.values())
        if len(distinct) == len(previous):
            return xxh3_128_digest(digests[id(value)] + b"".join(sorted(distinct)))


def _combine(vertex: _Vertex, digests: dict[int, bytes]) -> bytes:
    children = [_atom(c) if type(c) in _ATOMS else digests[id(c)] for c in vertex.children]
    if not vertex.ordered:
        children.sort()
    return xxh3_128_digest(xxh3_128_digest(vertex.label) + b"".join(children))


def _atom(value: Any) -> bytes:
    kind = type(value)
    if kind is float:
        return xxh3_128_digest(b"f" + struct.pack("<d", value) if value == value else b"nan")
    if kind is int:
        return xxh3_128_digest(b"i%x" % value)
    if kind is complex:
        return xxh3_128_digest(b"c" + _atom(value.real) + _atom(value.imag))
    if kind is str:
        return xxh3_128_digest(value.encode(errors="surrogatepass"), seed=1)
    if kind is bytes:
        return xxh3_128_digest(value, seed=2)
    return xxh3_128_digest(repr(value).encode())


def _expand(value: Any) -> _Vertex:
    kind = type(value)
    if kind is list or kind is tuple:
        return _Vertex(kind.__name__.encode(), value)
    if kind is dict:
        return _Vertex(b"dict", list(value.items()), ordered=False)
    if kind is set or kind is frozenset:
        return _Vertex(kind.__name__.encode(), list(value), ordered=False)
    if kind is np.ndarray:
        return _expand_array(value)
    if kind is bytearray or kind is memoryview:
        return _Vertex(b"buffer", [kind, bytes(value)])
    return _Vertex(b"object", [kind, *_contents(value)])


def _expand_array(array: Array) -> _Vertex:
    hasher = xxh3_128(repr((array.dtype, array.shape)).encode())
    objects = []
    for column in arrays.columns(array):
        if column.dtype.hasobject:
            objects += column.ravel().tolist()
        else:
            for block in arrays.blocks(column):
                hasher.update(_significant_bytes(block).data)
    return _Vertex(hasher.digest(), objects)


def _significant_bytes(block: Array) -> Array:
    if block.dtype.kind == "f":
        block = block.astype(block.dtype.newbyteorder("="), copy=False)
        if (nans := np.isnan(block)).any():
            block = np.where(nans, block.dtype.type("nan"), block)
        if np.finfo(block.dtype).nmant == _X87_MANTISSA_BITS:
            return block.view(np.uint8).reshape(len(block), -1)[:, :_X87_BYTES].ravel()
    return block.view(np.uint8)


def _contents(value: Any) -> Iterable[Any]:
    """What, besides its type, makes an object the value that it is."""
    if isinstance(value, type):
        return value.__module__, value.__qualname__
    if isinstance(value, types.ModuleType):
        return (value.__name__,)
    if isinstance(value, types.FunctionType):
        state = value.__defaults__, value.__kwdefaults__, value.__closure__
        return value.__module__, value.__qualname__, value.__code__, *state
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.CellType):
        return () if value == types.CellType() else (value.cell_contents,)
    if isinstance(value, set | frozenset):
        return set(value), value.__getstate__()
    if isinstance(value, np.ma.MaskedArray):
        return value.filled(), np.ma.getmaskarray(value), value.fill_value
    if isinstance(value, np.ndarray):
        return np.asarray(value), getattr(value, "__dict__", None)
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return (np.asarray(value),)
    return _sparse_contents(value) or _pandas_contents(value) or _pickled_contents(value)


def _sparse_contents(value: Any) -> tuple[Any, ...] | None:
    """A SciPy matrix also holds cached flags, and its entries in any order."""
    sparse = sys.modules.get("scipy.sparse")
    if sparse is None or not sparse.issparse(value):
        return None
    try:
        matrix = value.copy()
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # Converting one with a flipped index could crash.
        matrix = matrix.tocoo()
    except ValueError:
        return None
    matrix.has_canonical_format = False
    matrix.sum_duplicates()
    return matrix.shape, np.array(matrix.coords, np.int64), matrix.data


def _pandas_contents(value: Any) -> tuple[Any, ...] | None:
    """A pandas object also holds its grouping into blocks, and leftovers under missing values."""
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return None
    if isinstance(value, pandas.DataFrame):
        return value.index, value.columns, value.attrs, [c.array for _, c in value.items()]
    if isinstance(value, pandas.Series):
        return value.index, value.name, value.attrs, value.array
    if isinstance(value, pandas.Index):
        return list(value.names), [value.get_level_values(i).array for i in range(value.nlevels)]
    if isinstance(value, pandas.Categorical):
        return value.categories, value.ordered, value.codes
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        missing = np.asarray(value.isna())
        return str(value.dtype), missing, np.asarray(value[~missing])
    return None


def _pickled_contents(value: Any) -> tuple[Any, ...]:
    reducer = copyreg.dispatch_table.get(type(value))
    try:
        # Protocol 4, because 5 may wrap contents in buffers that cannot be taken apart in turn.
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except TypeError:
        return (dumps(value),)
    if isinstance(reduced, str):
        return (reduced,)
    build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    mapping = list if isinstance(value, OrderedDict) else dict
    return build, arguments, state, list(items or ()), mapping(pairs or ())
