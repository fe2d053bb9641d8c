"""`exchange`, `gather` and `scatter_add`: whole-array operations, each on a belt of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from herds.program.belt import belt
from herds.program.columns import (
    Array,
    Columns,
    check_rows,
    describe,
    fixed_width,
    integers,
    layout_of,
    row_bytes,
)
from herds.program.traffic import Traffic

_CHUNK_INDICES = 1 << 18  # How many are converted to int64 at a time.
_COMPILED_DTYPES = frozenset(map(np.dtype, "bBhHiIqQfdFD"))


def exchange(traffic: Traffic, targets: ArrayLike, values: Sequence[ArrayLike]) -> Columns:
    pes, columns = check_rows(targets, values, traffic.npes)
    layout = layout_of(columns)
    by_sender: list[list[Columns]] = [[] for _ in range(traffic.npes)]

    def keep(source: int, batch: Columns) -> None:
        by_sender[source].append(batch)

    with traffic.paused(), belt(traffic, f"exchange({describe(layout)})", keep) as rows:
        rows.route(0, pes, columns)

    batches = [batch for sent in by_sender for batch in sent]
    total = sum(len(batch[0]) for batch in batches)
    joined = [np.empty((total, *shape), dtype) for dtype, shape in layout]
    if batches:
        for out, pieces in zip(joined, zip(*batches, strict=True), strict=True):
            np.concatenate(pieces, out=out)
    return joined


def gather(traffic: Traffic, source: ArrayLike, wanted: ArrayLike) -> Array:
    local = _table(fixed_width(source, "local"))
    indices = integers(wanted, "indices")
    out = np.empty((indices.size, *local.shape[1:]), local.dtype)
    # Each PE answers in order, so the positions that its rows go to need not travel.
    awaited = [deque[Array]() for _ in range(traffic.npes)]

    def serve(pe: int, batch: Columns) -> None:
        if traffic.lane == 1:  # The batch came from a program, not from this handler.
            rows.send(1, pe, [_take(local, _aligned(batch[0]))])
        else:
            _put(out, awaited[pe].popleft(), _aligned(batch[0]))

    call = f"gather({describe(layout_of([local]))})"
    with traffic.paused(), belt(traffic, call, serve, share=len(local)) as rows:
        capacity = traffic.batch_bytes // max(4, row_bytes([local]))
        for pe, slots, positions in _deal(indices, rows.shared, capacity, with_positions=True):
            if pe == traffic.pe:
                _put(out, positions, _take(local, slots))
            else:
                awaited[pe].append(positions.copy())
                rows.send(0, pe, [slots])
    return out.reshape(indices.shape + local.shape[1:])


def scatter_add(traffic: Traffic, local: Array, targets: ArrayLike, addends: ArrayLike) -> None:
    if not isinstance(local, np.ndarray):
        raise TypeError(f"local must be an array to add into, not {type(local).__name__}")
    if not _table(fixed_width(local, "local")).flags.writeable:
        raise ValueError("local is read-only; add into a copy of it")
    indices = _apart(integers(targets, "indices"), local)
    values, repeated = _addends(addends, indices, local)

    def add(source: int, batch: Columns) -> None:
        slots, *columns = map(_aligned, batch)
        _add(local, slots, columns[0] if columns else rows.shared[source][1])

    # A repeated value travels once, at the opening.
    call = f"scatter_add({describe(layout_of([local]))})"
    share = len(local), values if repeated else None
    with traffic.paused(), belt(traffic, call, add, share=share) as rows:
        lengths = [length for length, _ in rows.shared]
        capacity = traffic.batch_bytes // (4 if repeated else 4 + row_bytes([local]))
        for pe, slots, positions in _deal(indices, lengths, capacity, with_positions=not repeated):
            rows.send(0, pe, [slots] if repeated else [slots, _take(values, positions)])


def _table(local: Array) -> Array:
    if not local.ndim:
        raise ValueError("local must have at least one dimension")
    return local


def _addends(addends: ArrayLike, indices: Array, local: Array) -> tuple[Array, bool]:
    """The rows to add, in `local`'s dtype, and whether there is just one for all indices."""
    values = np.asarray(addends)
    weak = addends if isinstance(addends, int | float | complex) else values
    if values.size and not np.can_cast(np.result_type(local, weak), local.dtype, "same_kind"):
        raise TypeError(f"cannot add {values.dtype} values into an array of {local.dtype}")
    try:
        values = np.asarray(weak, local.dtype)
    except OverflowError:
        raise ValueError(f"{addends!r} does not fit an array of {local.dtype}") from None
    row = local.shape[1:]
    repeated = values.ndim <= len(row)
    shape = row if repeated else indices.shape + row
    try:
        values = np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(
            f"values of shape {values.shape} do not fit indices of shape {indices.shape} "
            f"and rows of shape {row}"
        ) from None
    if repeated:
        return values, True
    return _apart(values.reshape(indices.size, *row), local), False


def _apart(array: Array, local: Array) -> Array:
    """`array`, copied if adding into `local` could change it before it has been read."""
    return array.copy() if np.may_share_memory(array, local) else array


def _deal(
    indices: Array, lengths: list[int], capacity: int, *, with_positions: bool
) -> Iterator[tuple[int, Array, Array]]:
    """Split indices into batches of (PE, slots there, positions in `indices`), each one lent."""
    if not indices.size:
        return
    from herds.program import loops

    indices = indices.reshape(-1)
    npes = len(lengths)
    narrow = np.uint32 if max(len(indices), *lengths) <= 1 << 32 else np.uint64
    slots = np.empty((npes, max(1, min(capacity, len(indices)))), narrow)
    positions = np.empty((npes, slots.shape[1] if with_positions else 0), narrow)
    fill = np.zeros(npes, np.uint64)
    state = np.array(lengths, np.uint64), slots, positions if with_positions else None, fill
    for start in range(0, len(indices), _CHUNK_INDICES):
        chunk = _read_only(
            np.require(indices[start : start + _CHUNK_INDICES], np.int64, ["C", "A"])
        )
        at = 0
        while at < len(chunk):
            dealt, full = loops.deal(chunk[at:], start + at, *state)
            at += dealt
            if full >= 0:
                yield full, slots[full], positions[full]
                fill[full] = 0
            elif at < len(chunk):
                raise IndexError(
                    f"index {indices[start + at]} is out of range for an array of "
                    f"{sum(lengths)} elements dealt over {npes} PEs"
                )
    for pe, count in enumerate(fill.tolist()):
        if count:
            yield pe, slots[pe, :count], positions[pe, :count]


def _take(source: Array, slots: Array) -> Array:
    from herds.program import loops

    if not _is_words(source):
        return source[slots]
    out = np.empty(len(slots), source.dtype)
    loops.take(_read_only(_words(source)), slots, _words(out))
    return out


def _put(out: Array, positions: Array, rows: Array) -> None:
    from herds.program import loops

    if _is_words(out):
        loops.put(_words(out), positions, _words(rows))
    else:
        out[positions] = rows


def _add(local: Array, slots: Array, values: Array) -> None:
    from herds.program import loops

    if local.ndim > 1 or local.dtype not in _COMPILED_DTYPES or not local.flags.aligned:
        np.add.at(local, slots, values)
    elif values.ndim:
        loops.add_values(np.asarray(local), slots, values)
    else:
        loops.add_one_value(np.asarray(local), slots, values[()])


def _is_words(array: Array) -> bool:
    return array.ndim == 1 and array.itemsize in (1, 2, 4, 8) and _words(array).flags.aligned


def _words(array: Array) -> Array:
    """Copying needs only the width, so all dtypes of one width share a compiled loop."""
    return array.view(f"u{array.itemsize}")


def _aligned(array: Array) -> Array:
    """A column as the compiled loops want it; only those that came in a letter need a copy."""
    return array if array.flags.writeable and array.flags.aligned else array.copy()


def _read_only(array: Array) -> Array:
    """numba compiles a loop once for writable arrays and once for others; ask for one only."""
    view = array.view()
    view.flags.writeable = False
    return view
