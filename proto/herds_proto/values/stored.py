"""A value's stored form: the value itself if it is small and immutable, else frozen bytes."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from herds_proto.values import arrays, layout
from herds_proto.values.packed import Packed
from herds_proto.values.store import FileStore, Large

Stored: TypeAlias = "bool | int | float | str | bytes | Packed | Large | list[Stored] | None"
"""A list is a bundle of stored values. A user's list is frozen like any other object."""

FROZEN = frozenset({Packed, Large})
LARGE_BYTES_MIN = 256 << 10

_INLINE_LENGTH_MAX = 256


def freeze(value: Any, files: FileStore) -> Stored:
    """Capture `value` as it is now.

    Raises TypeError if it cannot be pickled, ValueError if it is past `VALUE_BYTES_MAX`, and
    OutOfSpace if its file does not fit.
    """
    kind = type(value)
    stored: Stored = value
    if kind is int:
        if -(1 << 63) <= value < 1 << 63:
            return stored
    elif kind is float or kind is bool or value is None:
        return stored
    elif kind is str:
        if len(value) <= _INLINE_LENGTH_MAX and (value.isascii() or _is_encodable(value)):
            return stored
    elif kind is bytes and len(value) <= _INLINE_LENGTH_MAX:
        return stored
    parts, nbytes = layout.split(value)
    if nbytes < LARGE_BYTES_MIN:
        return files.pack(layout.join(parts))
    if nbytes > layout.VALUE_BYTES_MAX:
        raise ValueError(
            f"this {kind.__name__} takes {nbytes:,} bytes and a value's limit is 1 TiB; "
            "split it over several keys"
        )
    return files.write(layout.stream(parts), nbytes)


def thaw(stored: Stored) -> Any:
    """A private, writable copy of the value; of a bundle, a list of them."""
    if type(stored) is Packed or type(stored) is Large:
        return layout.load(stored.read())
    if type(stored) is list:
        return [thaw(item) for item in stored]
    return stored


def same(a: Stored, b: Stored) -> bool:
    """Whether defining a key as `a` and then as `b` defines it once. Runs no user code.

    Numbers and plain arrays are compared by type and value, NaN matching NaN; other objects by
    their pickles. A `Large` that is not present here is known only by its digest.
    """
    if isinstance(a, Packed | Large) and isinstance(b, Packed | Large):
        return a == b or _same_numbers(a, b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) is type(b) and (a == b or (a != a and b != b))


def is_canonical(large: Large) -> bool:
    """Whether an equal value, made by another process, freezes to the same bytes.

    A pickle records the order of a set, and records and long doubles have padding.
    """
    try:
        blob = large.read()
        if blob[0] != layout.ARRAY:
            return blob[0] in b"BSI"
        layout.check(blob)
    except (FileNotFoundError, ValueError):
        return False
    dtype = layout.view_array(blob).dtype
    return dtype.names is None and dtype.char not in "gG"


def _same_numbers(a: Packed | Large, b: Packed | Large) -> bool:
    """Equal numbers can differ in their bits: in a NaN, the sign of a zero, or padding."""
    try:
        x, y = a.read(), b.read()
        if type(a) is type(b) is Large and x == y:  # One is named by its whole digest.
            return True
        if x[0] == y[0] == layout.COMPLEX:
            return arrays.equal(np.array(layout.load(x)), np.array(layout.load(y)))
        if x[0] != y[0] or x[0] not in (layout.ARRAY, layout.SCALAR):
            return False
        layout.check(x)
        layout.check(y)
    except (FileNotFoundError, ValueError):
        return False
    return arrays.equal(layout.view_array(x), layout.view_array(y))


def _is_encodable(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
