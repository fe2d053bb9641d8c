"""What ranks exchange in an alltoall, as buffers. Arrays are not copied on the way out.

Iterative programs send a few numbers and small arrays in each step, and pickling those would take
as long as the messages do. So they go as an outline, in which a list stands for an array.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from herds_proto.pickling import dumps

_ATOMS = frozenset([type(None), bool, int, float, str])
_OUTLINE = b"O"  # No pickle starts so.


class _Intricate(Exception):
    pass


def pack(parcel: Any) -> list[memoryview]:
    contents: list[pickle.PickleBuffer] = []
    try:
        first = _OUTLINE + pickle.dumps(_outline(parcel, contents))
    except _Intricate:
        contents.clear()
        first = dumps(parcel, contents.append)
    return [memoryview(first), *map(pickle.PickleBuffer.raw, contents)]


def unpack(buffers: Sequence[memoryview]) -> Any:
    first = buffers[0]
    contents = (bytearray(each) if each.readonly else each for each in buffers[1:])
    if first[:1] == _OUTLINE:
        return _filled(pickle.loads(first[1:]), contents)
    return pickle.loads(first, buffers=contents)


def _outline(x: Any, contents: list[pickle.PickleBuffer]) -> Any:
    kind = type(x)
    if kind in _ATOMS:
        return x
    if kind is tuple:
        return tuple([_outline(item, contents) for item in x])
    if kind is np.ndarray and x.flags.c_contiguous and x.dtype.isnative:
        dtype = x.dtype
        if dtype.kind in "biufc" and dtype.metadata is None:
            contents.append(pickle.PickleBuffer(x.data))
            return [x.shape, dtype.char]
    raise _Intricate


def _filled(outline: Any, contents: Iterator[Any]) -> Any:
    if type(outline) is tuple:
        return tuple([_filled(item, contents) for item in outline])
    if type(outline) is list:
        shape, dtype = outline
        return np.ndarray(shape, dtype, next(contents))
    return outline
