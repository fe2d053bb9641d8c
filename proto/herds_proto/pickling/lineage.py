"""One copy of each version of a class in a process, so that `isinstance` survives travel.

A version is a digest of the class, its module's name included. A process that is sent a version
which it has sent out or built before uses that class, untouched; an edited class is a new version
and gets a copy of its own. Numba dispatchers are shared likewise, so that each compiles once.
"""

from __future__ import annotations

import contextlib
import contextvars
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from herds_proto.pickling.classes import blueprint_of, has_blueprint
from herds_proto.pickling.guards import Guards
from herds_proto.pickling.identity import Unpicklable, digest
from herds_proto.pickling.origins import find_imported
from herds_proto.pickling.reducers import Reduction
from herds_proto.pickling.watch import Watch

_lock = threading.RLock()
_versions = Guards()
_by_version: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
# For each copy built here, the version that its original had when it left home.
_origins: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_pickles: weakref.WeakKeyDictionary[type, tuple[bytes, bytes]] = weakref.WeakKeyDictionary()
_unfilled: weakref.WeakSet[Any] = weakref.WeakSet()
# While code loads, the versions that are settled.
_settled: contextvars.ContextVar[set[bytes] | None] = contextvars.ContextVar(
    "settled", default=None
)


@contextlib.contextmanager
def exact_versions() -> Iterator[None]:
    """Unpickle code: unlike a value, it must not be given a class that was edited meanwhile."""
    token = _settled.set(set())
    try:
        yield
    finally:
        _settled.reset(token)


def reduce_versioned(obj: Any) -> Reduction:
    make, args, fill, state = blueprint_of(obj)
    return _find_or_make, (*_introduce(obj), make, args), (fill, state), None, None, _fill_new


def reduce_sealed(cls: type, dumps: Callable[[type], bytes]) -> Reduction:
    """For data: each version is pickled once, and unpickled only by a process that lacks it."""
    version, origin, name = _introduce(cls)
    pickled_version, pickled = _pickles.get(cls, (None, b""))
    if pickled_version != version:
        pickled = dumps(cls)
        _pickles[cls] = version, pickled
    return find_or_load, (version, origin, name, pickled)


def find_or_load(version: bytes, origin: bytes, name: tuple[str, str], pickled: bytes) -> Any:
    with _lock:
        found = _find(version, origin, name)
    return pickle.loads(pickled) if found is None or found in _unfilled else found


def _introduce(obj: Any) -> tuple[bytes, bytes, tuple[str, str]]:
    version = _version_of(obj)
    with _lock:
        _by_version[version] = obj
        return version, _origins.get(obj, version), (obj.__module__, obj.__qualname__)


def _version_of(obj: Any) -> bytes:
    version: bytes | None = _versions.find(id(obj), obj)
    if version is None:
        version = digest(obj)
        watch = Watch()
        watch.visit(obj, "v0")
        _versions.add(id(obj), watch.compile(watch.constant(version)), 0)
    return version


def _find_or_make(
    version: bytes,
    origin: bytes,
    name: tuple[str, str],
    make: Callable[..., Any],
    args: tuple[Any, ...],
) -> Any:
    with _lock:
        found = _find(version, origin, name)
        if found is None:
            found = make(*args)
            _origins[found] = origin
            _unfilled.add(found)
        if found in _origins or _settled.get() is not None:
            _by_version[version] = found
    if (settled := _settled.get()) is not None:
        settled.add(version)
    return found


def _find(version: bytes, origin: bytes, name: tuple[str, str]) -> Any:
    settled, known = _settled.get(), _by_version.get(version)
    if settled is None:
        original = _by_version.get(origin)
        if original is not None and original not in _origins:
            return original
    if known is not None and (
        settled is None or version in settled or known in _unfilled or _is_at(known, version)
    ):
        return known
    # Another run of the same script may have sent it.
    namesake = find_imported(*name)
    return (
        namesake
        if has_blueprint(namesake) and _is_at(namesake, origin if settled is None else version)
        else None
    )


def _is_at(obj: Any, version: bytes) -> bool:
    try:
        return _version_of(obj) == version
    except Unpicklable:  # It has come to hold something that the version sent cannot have held.
        return False


def _fill_new(obj: Any, filling: tuple[Callable[[Any, Any], None], Any]) -> None:
    fill, state = filling
    with _lock:
        if obj in _unfilled:
            fill(obj, state)
            _unfilled.discard(obj)
