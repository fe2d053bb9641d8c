"""How a matrix lies in its namespace.

    (name, i, 0)         row i: its columns, or (columns, values)
    (name, i, "label")   row i's id, if the matrix has ids
    (name, "claim", 0)   the header on every PE, written first: the keys beside it are a matrix's
    (name, "header", 0)  written last, when the rest is durable: the matrix exists

So a build that was cut short leaves no matrix, and the next can tell its remains from a user's
keys.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from herds import DuplicateKey, HerdsError, KeyRange, MissingKey, Ragged, Ref
from herds.sparse import spmd
from herds.sparse.rows import Array, Rows

if TYPE_CHECKING:
    from herds import Context
    from herds.program.context import ProgramContext

Name = str | int


class Header(NamedTuple):
    shape: tuple[int, int]
    nnz: int
    dtype: str | None
    label_dtype: str | None
    digest: int


def save(
    ctx: ProgramContext, name: Name, shape: tuple[int, int], rows: Rows, labels: Array | None
) -> Header:
    """Collectively store every PE's rows, unless the name holds the same matrix already."""
    shares = spmd.agree(
        ctx, lambda: (len(rows.columns), _digest(rows, labels), ctx.pe or _make_room(ctx, name))
    )
    counts, digests, (existing, *_) = zip(*shares, strict=True)
    header = Header(
        shape,
        sum(counts),
        None if rows.values is None else rows.values.dtype.name,
        None if labels is None else labels.dtype.name,
        xxhash.xxh3_64_intdigest(b"".join(digests)) >> 1,
    )
    if existing == header:
        return header
    if existing:
        raise DuplicateKey(f"{name!r} holds a different matrix; drop it, or choose another name")
    if failure := next(filter(None, ctx.allgather(_write(ctx, name, header, rows, labels))), None):
        spmd.once(ctx, lambda: ctx.drop(name))
        raise failure
    if ctx.pe == 0:
        ctx.put(_header_key(name), tuple(header))
    ctx.barrier()
    return header


def _write(
    ctx: ProgramContext, name: Name, header: Header, rows: Rows, labels: Array | None
) -> HerdsError | None:
    mine = spmd.own(ctx, header.shape[0])
    try:
        ctx.put((name, "claim", 0), tuple(header))
        ctx.put(KeyRange(name, mine), Ragged(*(part for part in rows if part is not None)))
        if labels is not None:
            ctx.put(KeyRange(name, mine, "label"), labels)
        ctx.flush()
    except HerdsError as error:
        return error
    return None


def _make_room(ctx: Context, name: Name) -> Header | None:
    """The header of the matrix that has this name; else see that the namespace is empty."""
    found = next(ctx.keys(name), None)
    if found is None:
        return None
    if ctx.contains(_header_key(name)):
        return read_header(ctx, name)
    if not ctx.contains((name, "claim", 0), pe=found.pe):
        raise DuplicateKey(
            f"the namespace {name!r} holds other keys, such as {found.key}; a matrix needs its own"
        )
    ctx.drop(name)
    return None


def _digest(rows: Rows, labels: Array | None) -> bytes:
    digest = xxhash.xxh3_128()
    for part in (*rows, labels):
        if part is not None:
            is_text = part.dtype.hasobject
            digest.update(ascii(part.tolist()).encode() if is_text else part.view(np.uint8).data)
    return digest.digest()


def remove(ctx: Context, name: Name) -> None:
    ctx.delete(_header_key(name))
    ctx.drop(name)


def read_header(ctx: Context, name: Name) -> Header:
    try:
        return Header(*ctx.fetch(_header_key(name)))
    except MissingKey:
        raise MissingKey(f"there is no matrix named {name!r}") from None


def fetch(ctx: Context, name: Name, header: Header, keys: Any) -> Any:
    """The value of `keys`, provided that the name still holds the matrix with this header."""
    # A rank asks its own PE, or every rank's every read would wait for PE 0.
    witness = _header_key(name) if ctx.pe is None else (name, "claim", 0)
    try:
        stored, value = ctx.fetch([witness, keys])
    except MissingKey:
        if read_header(ctx, name) == header:
            raise
        stored = None
    if stored != header:
        raise MissingKey(f"the matrix {name!r} was dropped and another took its name; open it anew")
    return value


def load(ctx: Context, name: Name, header: Header, indices: range) -> Rows:
    block = fetch(ctx, name, header, KeyRange(name, indices))
    if not indices:
        values = None if header.dtype is None else np.empty(0, header.dtype)
        return Rows(np.zeros(1, np.int64), np.empty(0, np.uint32), values)
    return Rows(
        *(np.require(part, None, ["C", "A", "W"]) for part in (block.offsets, *block.columns))
    )


def load_labels(ctx: Context, name: Name, header: Header, indices: range) -> Array:
    if header.label_dtype is None:
        return np.arange(indices.start, max(indices.start, indices.stop), indices.step)
    labels = fetch(ctx, name, header, KeyRange(name, indices, "label"))
    return np.asarray(labels, header.label_dtype)


def _header_key(name: Name) -> Ref:
    return Ref((name, "header", 0), 0)
