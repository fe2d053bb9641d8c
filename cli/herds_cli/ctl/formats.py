"""Values on their way between the cluster and a terminal, JSON or a file."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import json
import math
import numbers
import pprint
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import click

from herds_cli.ctl.terminal import json_text, lines


def readable(value: Any) -> str:
    if isinstance(value, str | numbers.Number):
        return lines(str(value))
    return lines(pprint.pformat(value, 1, 100, compact=True, sort_dicts=False))


def plain(value: Any, otherwise: Callable[[Any], str] = str) -> Any:
    """What JSON can hold. As in protobuf's JSON, bytes are base64, and NaN and infinity text.

    An object that has no such form becomes `otherwise(object)`.
    """
    import numpy as np

    def inner(item: Any) -> Any:
        return plain(item, otherwise)

    match value:
        case np.ndarray() | np.generic() if value.dtype.kind in "mM":
            return value.astype(str).tolist()  # Else nanoseconds would be bare integers.
        case np.ndarray() | np.generic():
            items = value.tolist()
            if value.dtype.kind in "biu":
                return items
            return str(items) if isinstance(items, np.generic) else inner(items)  # A long double.
        case None | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case numbers.Number() | datetime.date() | datetime.time() | datetime.timedelta():
            return str(value)
        case list() | tuple() | set() | frozenset():
            return list(map(inner, value))
        case Mapping():
            members = {k if isinstance(k, str) else repr(k): inner(v) for k, v in value.items()}
            if len(members) < len(value):
                raise ValueError("JSON cannot tell two keys of this dict apart, as with 1 and '1'")
            return members
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: inner(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if (pandas := sys.modules.get("pandas")) and isinstance(
        value, pandas.DataFrame | pandas.Series
    ):
        return inner(pandas.DataFrame(value).to_dict("split"))
    return otherwise(value)


def _refuse(value: Any) -> str:
    raise TypeError(f"JSON cannot hold this {type(value).__name__}; fetch it from Python")


def save(value: Any, file: BinaryIO, suffix: str) -> None:
    import numpy as np

    if suffix == ".npy":
        if np.ma.is_masked(value):
            raise TypeError("a .npy file cannot hold this array's mask; write a .json file")
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise TypeError(f"this {type(value).__name__} is no plain array; write a .json file")
        np.save(file, array, allow_pickle=False)
    elif suffix == ".json":
        file.write(json_text(plain(value, _refuse)).encode() + b"\n")
    elif isinstance(value, bytes | bytearray):
        file.write(value)
    elif isinstance(value, str):
        file.write(value.encode(errors="surrogateescape"))
    else:
        kind = type(value).__name__
        raise TypeError(f"this {kind} is neither bytes nor text; write a .npy or .json file")


def load(path: Path, *, as_text: bool) -> Any:
    import numpy as np

    suffix = path.suffix.lower()
    with click.open_file(path, "rb") as file:
        try:
            if as_text:
                return file.read().decode("utf-8-sig")
            if suffix == ".npy":
                return np.lib.format.read_array(file, allow_pickle=False)
            return json.load(file) if suffix == ".json" else file.read()
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def as_array(value: Any, dtype: str) -> Any:
    import numpy as np

    try:
        array = np.array(value, dtype)
    except OverflowError as error:
        raise ValueError(str(error)) from None
    if array.dtype.kind in "biu" and not np.array_equal(array, value):
        raise ValueError(f"{dtype} cannot hold this value exactly")
    return array
