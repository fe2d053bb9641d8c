"""Between the Store service's typed messages and Python's keys and values."""

from __future__ import annotations

from typing import Any

import numpy as np

from herds_proto.keys import INT64_MAX, KeyRange, Ref, check_key, check_pe, home_of
from herds_proto.link.channels import MESSAGE_BYTES_MAX
from herds_proto.v1 import store_pb2 as pb

_FIELDS = (("namespace_number", "namespace"), ("index", "index_text"), ("version", "version_text"))
_KINDS = {bool: "boolean", int: "integer", float: "real", str: "text", bytes: "data"}
_PLAIN_DTYPE_KINDS = "biufcmMSU"
_LIST_DEPTH_MAX = 32  # Protobuf parsers give up at 100 nested messages.


class NotRepresentable(Exception):
    """A value has no typed message."""


class TooLarge(Exception):
    """A value does not fit in one message."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(f"takes {nbytes:,} bytes, and a message at most {MESSAGE_BYTES_MAX:,}")


def read_key(message: pb.Key, npes: int) -> Ref:
    chosen = (
        message.WhichOneof("namespace_field") or "namespace_number",
        message.WhichOneof("index_field") or "index",
        message.WhichOneof("version_field") or "version",
    )
    key = check_key(tuple(getattr(message, field) for field in chosen))
    pe = check_pe(message.pe, npes) if message.HasField("pe") else home_of(key.index, npes)
    return Ref(key, pe)


def write_key(ref: Ref) -> pb.Key:
    message = pb.Key(pe=ref.pe)
    for (number, text), field in zip(_FIELDS, ref.key, strict=True):
        setattr(message, text if isinstance(field, str) else number, field)
    return message


def write_input(ref: Ref) -> pb.Input:
    keys = ref.key
    if not isinstance(keys, KeyRange):
        return pb.Input(key=write_key(ref))
    first = Ref((keys.namespace, keys.range.start, keys.version), ref.pe)
    return pb.Input(key=write_key(first), count=len(keys), step=keys.range.step)


def read_value(message: pb.Value) -> Any:
    match message.WhichOneof("kind"):
        case None:
            return None
        case "array":
            return _read_array(message.array)
        case "list":
            return [read_value(item) for item in message.list.items]
        case kind:
            return getattr(message, kind)


def write_value(value: Any, message: pb.Value, *, raw_arrays: bool, depth: int = 0) -> None:
    """Fill `message` in place, which saves copying a large array from parent to parent."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        value = value.item()
    if kind := _KINDS.get(type(value)):
        if type(value) is int and not -INT64_MAX - 1 <= value <= INT64_MAX:
            raise NotRepresentable("holds an integer of more than 64 bits")
        try:
            setattr(message, kind, value)
        except UnicodeEncodeError:
            raise NotRepresentable("holds a str that is not valid Unicode") from None
    elif type(value) is np.ndarray:
        _write_array(value, message.array, raw_arrays)
    elif isinstance(value, list | tuple):
        if depth == _LIST_DEPTH_MAX:
            raise NotRepresentable(f"holds lists that nest more than {_LIST_DEPTH_MAX} deep")
        message.list.SetInParent()
        for item in value:
            write_value(item, message.list.items.add(), raw_arrays=raw_arrays, depth=depth + 1)
    elif value is not None:
        raise NotRepresentable(f"holds a {type(value).__name__}")


def _read_array(message: pb.Array) -> np.ndarray[Any, Any]:
    data = message.data  # Each read would copy it.
    if sum(map(bool, (message.integers, message.reals, data))) > 1:
        raise ValueError("an array takes only one of integers, reals and data")
    if data and not message.dtype:
        raise ValueError("an array that is given as data needs a dtype")
    given = np.array(message.integers, np.int64) if message.integers else np.array(message.reals)
    dtype = _read_dtype(message.dtype) if message.dtype else given.dtype
    flat = np.frombuffer(data, dtype) if data else _converted(given, dtype)
    return flat.reshape(tuple(message.shape)) if message.shape else flat


def _read_dtype(name: str) -> np.dtype[Any]:
    try:
        dtype = np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        raise ValueError(f"{name!r:.80} is not a NumPy dtype, such as 'int32'") from None
    if dtype.kind not in _PLAIN_DTYPE_KINDS:
        raise ValueError(f"an array holds numbers, times or strings, not {name!r:.80}")
    return dtype


def _converted(given: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Rounding to a narrower float is expected. Any other change to a number is an error."""
    if dtype.kind in "SU" and given.size:
        raise ValueError(f"give an array of {dtype} as data")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
        if dtype.kind in "fc":
            wrong = np.isfinite(given) & ~np.isfinite(array)
        else:
            wrong = (array.astype(np.int64) if dtype.kind in "mM" else array) != given
    if wrong.any():
        raise ValueError(f"{given[wrong][0]} does not fit in an array of {dtype}")
    return array


def _write_array(array: np.ndarray[Any, Any], message: pb.Array, raw: bool) -> None:
    dtype = array.dtype
    if dtype.kind not in _PLAIN_DTYPE_KINDS:
        raise NotRepresentable(f"holds an array of {dtype}")
    if array.nbytes > MESSAGE_BYTES_MAX:
        raise TooLarge(array.nbytes)
    message.dtype = str(dtype)
    message.shape.extend(array.shape)
    if not raw and dtype.kind in "iu" and np.can_cast(dtype, np.int64):
        message.integers.extend(array.ravel().tolist())
    elif not raw and dtype.kind == "f" and np.can_cast(dtype, np.float64):
        message.reals.extend(array.ravel().tolist())
    else:
        message.data = array.tobytes()
