"""Collectives as rounds of dissemination: rank r tells rank r + 1, then r + 2, r + 4 and so on.

Every collective starts with the same round and every note names its call. So ranks that disagree
find out instead of waiting for each other, and no rank returns before all have made the same call.
"""

from __future__ import annotations

import functools
import numbers
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from herds.program.parcels import pack, unpack
from herds.program.traffic import Traffic
from herds_proto.pickling import dumps

_GATHERED_ITEMS_MAX = 1 << 16  # Above this, no rank holds every rank's array in an allreduce.


def barrier(traffic: Traffic, call: str) -> None:
    for distance in _distances(traffic.npes):
        _shift(traffic, call, distance, ())


def broadcast(traffic: Traffic, call: str, x: Any, root: int) -> Any:
    offset = (traffic.pe - root) % traffic.npes
    held: Sequence[memoryview] = () if offset else [memoryview(dumps(x))]
    for distance in _distances(traffic.npes):
        wanted = offset + distance < traffic.npes
        held = _shift(traffic, call, distance, held if wanted else ()) or held
    return pickle.loads(held[0])


def allgather(traffic: Traffic, call: str, x: Any) -> list[Any]:
    pe, npes = traffic.pe, traffic.npes
    held = [memoryview(dumps(x))]  # held[i] is from rank pe - i.
    for distance in _distances(npes):
        held += _shift(traffic, call, distance, held[: npes - distance])
    return [pickle.loads(held[(pe - rank) % npes]) for rank in range(npes)]


def alltoall(traffic: Traffic, call: str, parcels: Sequence[Any]) -> list[Any]:
    """The first note that each rank hears is its predecessor's, as in a round of dissemination."""
    pe, npes = traffic.pe, traffic.npes
    for distance in range(1, npes):
        target = (pe + distance) % npes
        if distance == 1 or parcels[target] is not parcels[target - 1]:
            packed = pack(parcels[target])
        traffic.tell(target, call, packed)
    arrived = list(parcels)
    for distance in range(1, npes):
        source = (pe - distance) % npes
        arrived[source] = unpack(traffic.hear(source, call))
    return arrived


def allreduce(traffic: Traffic, call: str, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Fold the ranks' values from left to right, which gives all of them the same bits."""
    npes = traffic.npes
    if npes <= 2 or type(x) is not np.ndarray or x.size * npes <= _GATHERED_ITEMS_MAX:
        return functools.reduce(combine, allgather(traffic, call, x))
    call = f"{call} in slices"  # Each rank folds one.
    mine = alltoall(traffic, call, np.array_split(x.reshape(-1), npes))
    folded = allgather(traffic, call, functools.reduce(combine, mine))
    return np.concatenate(folded).reshape(x.shape)


def reduction(op: str, x: Any) -> Callable[[Any, Any], Any]:
    """The function that `op` names, once it is clear that `x` can be reduced."""
    if op not in _REDUCTIONS:
        raise ValueError(f"op must be 'sum', 'min' or 'max', not {op!r}")
    if not isinstance(x, numbers.Number | np.generic | np.ndarray):
        raise TypeError(f"allreduce takes a number or an array, not {type(x).__name__}")
    return _REDUCTIONS[op]


def _extreme(ufunc: np.ufunc, beats: Callable[[Any, Any], bool], a: Any, b: Any) -> Any:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return ufunc(a, b)
    return b if beats(b, a) or b != b else a  # NaN wins, as it does in arrays.


_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "min": functools.partial(_extreme, np.minimum, operator.lt),
    "max": functools.partial(_extreme, np.maximum, operator.gt),
}


def _distances(npes: int) -> Iterator[int]:
    return (1 << bit for bit in range((npes - 1).bit_length()))


def _shift(
    traffic: Traffic, call: str, distance: int, buffers: Sequence[memoryview]
) -> Sequence[memoryview]:
    traffic.tell((traffic.pe + distance) % traffic.npes, call, buffers)
    return traffic.hear((traffic.pe - distance) % traffic.npes, call)
