"""The bytes of a frozen value. Journals hold them, so kinds may be added but never changed.

The first byte names the kind. Numbers are little-endian.

    B   bytes         the bytes
    S   str           UTF-8, with lone surrogates encoded like other code points
    I   int           two's complement
    C   complex       two float64
    b   numpy.bytes_  as B
    s   numpy.str_    as S
    A   plain array   a uint32 offset of the data; JSON `[dtype, shape]`, padded with spaces up to
                      that offset, a multiple of 16; the elements in C order
    G   NumPy scalar  as A, with shape `[]`
    P   other object  a protocol 5 pickle
    Q   other object  a uint32 count; that many uint64 lengths; that many sections, each starting
                      at a multiple of 16: a pickle, then its out-of-band buffers

A dtype is its `dtype.str`; `[dtype, shape]` for a subarray; or, for a record, an object of `names`,
`formats` (dtypes), `offsets`, `titles`, `itemsize` and `aligned`, as `numpy.dtype` takes them.
Only P and Q depend on the version of Python or of any library.
"""

from __future__ import annotations

import functools
import json
import math
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from herds_proto.values import arrays, objects
from herds_proto.values.arrays import Array, DType

VALUE_BYTES_MAX = 1 << 40

Blob = bytes | memoryview
Part = bytes | Array
"""A stretch of a frozen value, not yet copied. An array stands for its elements in C order."""

ARRAY, SCALAR, COMPLEX, _BYTES, _PICKLE, _SECTIONS = b"AGCBPQ"
_ALIGNMENT = 16
_PAGE_BYTES = 4096
_PAGE_ALIGNED_BYTES_MIN = 16 << 20  # A long copy is fastest to the start of a page.
_PREFIX = struct.Struct("<BI")


def split(value: object) -> tuple[list[Part], int]:
    """The parts that make up the frozen value, and their total size."""
    if type(value) is np.ndarray:
        if header := _header(ARRAY, value.dtype, value.shape):
            return [header, value], len(header) + value.nbytes
    elif write := _WRITERS.get(type(value)):
        data = write(value)
        return [_KINDS[type(value)], data], 1 + len(data)
    elif (
        isinstance(value, np.generic)
        and type(value).__module__ == "numpy"
        and (header := _header(SCALAR, value.dtype, ()))
    ):
        return [header, np.asarray(value)], len(header) + value.nbytes
    return _split_object(value)


def join(parts: list[Part]) -> bytes:
    return b"".join([part if isinstance(part, bytes) else part.tobytes() for part in parts])


def stream(parts: Iterable[Part]) -> Iterator[memoryview]:
    """What `join` gives, piece by piece and without copying what is contiguous."""
    for part in parts:
        if isinstance(part, bytes):
            yield memoryview(part)
        elif part.nbytes:
            for block in [part.reshape(-1)] if part.flags.c_contiguous else arrays.blocks(part):
                yield block.view(np.uint8).data


def load(blob: Blob) -> Any:
    """The value. It may alias a memoryview, which must be the caller's own, but never bytes."""
    kind = blob[0]
    if kind == ARRAY:
        return view_array(blob).copy() if type(blob) is bytes else view_array(blob)
    if kind == SCALAR:
        return view_array(blob).copy()[()]
    if kind == _SECTIONS:
        if type(blob) is bytes:
            blob = np.frombuffer(blob, np.uint8).copy().data
        pickled, *buffers = (blob[extent] for extent in _extents(blob))
        return pickle.loads(pickled, buffers=buffers)
    if kind not in _READERS:
        raise ValueError(f"unknown kind of frozen value: {kind:#x}")
    return _READERS[kind](memoryview(blob)[1:])


def view_array(blob: Blob) -> Array:
    """The elements of an A or G, in place."""
    offset = _PREFIX.unpack_from(blob)[1]
    header = bytes(blob[:offset])
    # A record's dtype is not shared between values, since its names can be assigned to.
    dtype, shape, nbytes = (_parse_simple if header[6:7] == b'"' else _parse)(header)
    if offset + nbytes != len(blob):
        raise ValueError(f"an array of {nbytes} bytes has {len(blob) - offset}")
    return np.ndarray(shape, dtype, blob, offset)


def check(blob: Blob) -> None:
    """Raise ValueError unless `blob` is framed as a frozen value. Nothing is unpickled."""
    try:
        kind = blob[0]
        if kind in (ARRAY, SCALAR):
            view_array(blob)
        elif kind == _SECTIONS:
            if _extents(blob)[-1].stop != len(blob):
                raise ValueError("its sections do not add up to its size")
        elif kind not in (_PICKLE, _BYTES):
            load(blob)
    except (LookupError, TypeError, OverflowError, RecursionError, SyntaxError, struct.error) as e:
        raise ValueError(str(e)) from e


def _header(kind: int, dtype: DType, shape: tuple[int, ...]) -> bytes | None:
    # Equal dtypes can differ in their metadata or their fields' details, so those skip the cache.
    simple = dtype.names is None and dtype.metadata is None
    return (_format_simple if simple else _format)(kind, dtype, shape)


def _format(kind: int, dtype: DType, shape: tuple[int, ...]) -> bytes | None:
    description = arrays.describe(dtype)
    if description is None:
        return None
    text = json.dumps([description, shape], separators=(",", ":")).encode()
    is_long = dtype.itemsize * math.prod(shape) >= _PAGE_ALIGNED_BYTES_MIN
    offset = _aligned(_PREFIX.size + len(text), _PAGE_BYTES if is_long else _ALIGNMENT)
    return (_PREFIX.pack(kind, offset) + text).ljust(offset)


def _parse(header: bytes) -> tuple[DType, tuple[int, ...], int]:
    description, shape = json.loads(header[_PREFIX.size :])
    if not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"{shape} is not a shape")
    dtype = arrays.rebuild(description)
    return dtype, tuple(shape), dtype.itemsize * math.prod(shape)


_format_simple = functools.lru_cache(1024)(_format)
_parse_simple = functools.lru_cache(1024)(_parse)


def _split_object(value: object) -> tuple[list[Part], int]:
    pickled, buffers = objects.dump(value)
    if not buffers:
        return [b"P", *pickled], 1 + sum(map(len, pickled))
    lengths = [sum(map(len, pickled)), *[buffer.nbytes for buffer in buffers]]
    table = struct.pack(f"<BI{len(lengths)}Q", _SECTIONS, len(lengths), *lengths)
    parts: list[Part] = [table]
    end = len(table)
    sections: list[list[Part]] = [[buffer] for buffer in buffers]
    for section, extent in zip([pickled, *sections], _extents(table), strict=True):
        parts += [bytes(extent.start - end), *section]
        end = extent.stop
    return parts, end


def _extents(blob: Blob) -> list[slice]:
    count = _PREFIX.unpack_from(blob)[1]
    end = _PREFIX.size + 8 * count
    extents = []
    for length in struct.unpack_from(f"<{count}Q", blob, _PREFIX.size):
        start = _aligned(end)
        end = start + length
        extents.append(slice(start, end))
    return extents


def _aligned(offset: int, alignment: int = _ALIGNMENT) -> int:
    return offset + -offset % alignment


def _write_text(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _read_text(data: Blob) -> str:
    return str(data, "utf-8", "surrogatepass")


_Atom = tuple[type, bytes, Callable[[Any], bytes], Callable[[Blob], Any]]
_ATOMS: list[_Atom] = [
    (bytes, b"B", bytes, bytes),
    (str, b"S", _write_text, _read_text),
    (
        int,
        b"I",
        lambda n: n.to_bytes(n.bit_length() // 8 + 1, "little", signed=True),
        lambda data: int.from_bytes(data, "little", signed=True),
    ),
    (
        complex,
        b"C",
        lambda z: struct.pack("<dd", z.real, z.imag),
        lambda data: complex(*struct.unpack("<dd", data)),
    ),
    # As elements of an array, these two would lose their trailing zeros.
    (np.bytes_, b"b", bytes, lambda data: np.bytes_(bytes(data))),
    (np.str_, b"s", _write_text, lambda data: np.str_(_read_text(data))),
]
_KINDS = {cls: kind for cls, kind, _, _ in _ATOMS}
_WRITERS = {cls: write for cls, _, write, _ in _ATOMS}
_READERS = {kind[0]: read for _, kind, _, read in _ATOMS} | {_PICKLE: pickle.loads}
