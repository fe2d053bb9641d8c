"""Values on their way between the cluster and a terminal, JSON or a file."""

from __future__ import annotations

import base64
import json
import math
import pprint
from pathlib import Path
from typing import Any, BinaryIO

import click

from herds_cli.ctl.terminal import json_text, lines


def readable(value: Any) -> str:
    return lines(
        value
        if isinstance(value, str)
        else pprint.pformat(value, 1, 100, compact=True, sort_dicts=False)
    )


def plain(value: Any) -> Any:
    """What JSON can hold. As in protobuf's JSON, bytes are base64, and NaN and infinity text."""
    import numpy as np

    match value:
        case np.ndarray() | np.generic():
            items = value.tolist()
            if value.dtype.kind in "biu":
                return items
            return str(items) if isinstance(items, np.generic) else plain(items)  # A long double.
        case None | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case bytes():
            return base64.b64encode(value).decode()
        case list() | tuple() | set() | frozenset():
            return list(map(plain, value))
        case dict():
            return {k if isinstance(k, str) else repr(k): plain(v) for k, v in value.items()}
    return str(value)


def save(value: Any, file: BinaryIO, suffix: str) -> None:
    import numpy as np

    if suffix == ".npy":
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise TypeError(f"this {type(value).__name__} is no plain array; write a .json file")
        np.save(file, array, allow_pickle=False)
    elif isinstance(value, bytes):
        file.write(json_text(plain(value)).encode() if suffix == ".json" else value)
    elif suffix == ".json":
        file.write(json_text(plain(value)).encode() + b"\n")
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
