"""`exchange`, `gather` and `scatter_add`: whole-array operations, each on a belt of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from herds.program.belt import Belt, belt
from herds.program.columns import (
    Array,
    Columns,
    check_rows,
    describe,
    fixed_width,
    integers,
    layout_of,
    row_bytes,
    unmasked,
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
    copied = 0

    def serve(pe: int, batch: Columns) -> None:
        nonlocal copied
        if run := _as_run(batch, local):
            whole[pe :: traffic.npes][run[0]] = run[1]
            copied += len(run[1])
        elif traffic.lane == 1:  # The batch came from a program, not from this handler.
            rows.send(1, pe, [_take(local, _aligned(batch[0]))])
        else:
            _put(out, awaited[pe].popleft(), _aligned(batch[0]))

    call = f"gather({describe(layout_of([local]))})"
    share = len(local), indices.size
    with traffic.paused(), belt(traffic, call, serve, share=share, awaited=True) as rows:
        lengths = [length for length, _ in rows.shared]
        copies = [_is_words(out) and _is_dense(count, lengths) for _, count in rows.shared]
        whole = np.empty(sum(lengths) * copies[traffic.pe], local.dtype)
        _send_runs(traffic, rows, {pe: local for pe, copy in enumerate(copies) if copy})
        capacity = traffic.batch_bytes // max(4, row_bytes([local]))
        routed = np.empty(0, int) if copies[traffic.pe] else indices
        for pe, slots, positions in _deal(routed, lengths, capacity, with_positions=True):
            if pe == traffic.pe:
                _put(out, positions, _take(local, slots))
            else:
                awaited[pe].append(positions.copy())
                rows.send(0, pe, [slots])
        traffic.serve_until(lambda: copied == len(whole) and not any(awaited))
    if copies[traffic.pe]:
        _take_all(whole, indices, out, lengths)
    return out.reshape(indices.shape + local.shape[1:])


def scatter_add(traffic: Traffic, local: Array, targets: ArrayLike, addends: ArrayLike) -> None:
    if not isinstance(local, np.ndarray):
        raise TypeError(f"local must be an array to add into, not {type(local).__name__}")
    if not _table(fixed_width(local, "local")).flags.writeable:
        raise ValueError("local is read-only; add into a copy of it")
    indices = _apart(integers(targets, "indices"), local)
    values, repeated = _addends(addends, indices, local)

    def add(source: int, batch: Columns) -> None:
        value = rows.shared[source][1]
        if run := _as_run(batch, local):
            where, sums = run
            local[where] += sums.astype(local.dtype) * value if _counts(local, value) else sums
        else:
            slots, *columns = map(_aligned, batch)
            _add(local, slots, columns[0] if columns else value)

    # A repeated value travels once, at the opening.
    call = f"scatter_add({describe(layout_of([local]))})"
    share = len(local), values if repeated else None
    with traffic.paused(), belt(traffic, call, add, share=share) as rows:
        lengths = [length for length, _ in rows.shared]
        if _is_compiled(local) and _is_dense(indices.size, lengths):
            sums = _sum_all(local, indices, values, lengths)
            _send_runs(traffic, rows, {pe: sums[pe :: traffic.npes] for pe in range(traffic.npes)})
            return
        capacity = traffic.batch_bytes // (4 if repeated else 4 + row_bytes([local]))
        for pe, slots, positions in _deal(indices, lengths, capacity, with_positions=not repeated):
            rows.send(0, pe, [slots] if repeated else [slots, _take(values, positions)])


# A rank with more indices than the array has elements does its work on a whole array of its own.
# That is less to send, and no more to hold, than the indices.


def _is_dense(count: int, lengths: list[int]) -> bool:
    total, npes = sum(lengths), len(lengths)
    return 0 < total <= count and lengths == [len(range(pe, total, npes)) for pe in range(npes)]


def _send_runs(traffic: Traffic, rows: Belt, shares: dict[int, Array]) -> None:
    """Send each PE an array, as batches of one row: where a run starts, and the run."""
    order = sorted(shares, key=lambda pe: (pe - traffic.pe - 1) % traffic.npes)
    step = traffic.batch_bytes // max((share.itemsize for share in shares.values()), default=1)
    for start in range(0, max(map(len, shares.values()), default=0), step):
        for pe in order:
            rows.send(0, pe, [np.array([start]), shares[pe][np.newaxis, start : start + step]])


def _as_run(batch: Columns, local: Array) -> tuple[slice, Array] | None:
    if len(batch) < 2 or batch[1].ndim == local.ndim:
        return None
    start, run = int(batch[0][0]), batch[1][0]
    return slice(start, start + len(run)), run


def _counts(local: Array, value: Array | None) -> bool:
    """Whether a run holds how often to add `value`. Only for integers is that the same."""
    return value is not None and not value.ndim and local.dtype.kind in "iu"


def _sum_all(local: Array, indices: Array, values: Array, lengths: list[int]) -> Array:
    if counting := _counts(local, values):
        sums = np.zeros(sum(lengths), np.promote_types(np.min_scalar_type(indices.size), "u4"))
        values = np.ones((), sums.dtype)
    else:
        sums = -np.zeros(sum(lengths), local.dtype)  # Adding -0.0 leaves every float as it is.
    for start, chunk in _chunks(indices):
        done = _add(sums, chunk, values[start : start + len(chunk)] if values.ndim else values)
        if done < len(chunk):
            raise _out_of_range(indices, start + done, lengths)
    return sums.astype(np.min_scalar_type(sums.max())) if counting else sums


def _take_all(whole: Array, indices: Array, out: Array, lengths: list[int]) -> None:
    from herds.program import loops

    for start, chunk in _chunks(indices):
        done = loops.take(_read_only(_words(whole)), chunk, _words(out[start:]))
        if done < len(chunk):
            raise _out_of_range(indices, start + done, lengths)


def _table(local: Array) -> Array:
    if not local.ndim:
        raise ValueError("local must have at least one dimension")
    return local


def _addends(addends: ArrayLike, indices: Array, local: Array) -> tuple[Array, bool]:
    """The rows to add, in `local`'s dtype, and whether there is just one for all indices."""
    values = unmasked(addends, "values")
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

    npes = len(lengths)
    narrow = np.uint32 if max(indices.size, *lengths) <= 1 << 32 else np.uint64
    slots = np.empty((npes, max(1, min(capacity, indices.size))), narrow)
    positions = np.empty((npes, slots.shape[1] if with_positions else 0), narrow)
    fill = np.zeros(npes, np.uint64)
    state = np.array(lengths, np.uint64), slots, positions if with_positions else None, fill
    for start, chunk in _chunks(indices):
        at = 0
        while at < len(chunk):
            dealt, full = loops.deal(chunk[at:], start + at, *state)
            at += dealt
            if full >= 0:
                yield full, slots[full], positions[full]
                fill[full] = 0
            elif at < len(chunk):
                raise _out_of_range(indices, start + at, lengths)
    for pe, count in enumerate(fill.tolist()):
        if count:
            yield pe, slots[pe, :count], positions[pe, :count]


def _chunks(indices: Array) -> Iterator[tuple[int, Array]]:
    flat = indices.reshape(-1)
    for start in range(0, len(flat), _CHUNK_INDICES):
        yield (
            start,
            _read_only(np.require(flat[start : start + _CHUNK_INDICES], np.int64, ["C", "A"])),
        )


def _out_of_range(indices: Array, position: int, lengths: list[int]) -> IndexError:
    return IndexError(
        f"index {indices.flat[position]} is out of range for an array of "
        f"{sum(lengths)} elements dealt over {len(lengths)} PEs"
    )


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


def _add(local: Array, slots: Array, values: Array) -> int:
    from herds.program import loops

    if not _is_compiled(local):
        np.add.at(local, slots, values)
        return len(slots)
    if values.ndim:
        return loops.add_values(np.asarray(local), slots, values)
    return loops.add_one_value(np.asarray(local), slots, values[()])


def _is_compiled(local: Array) -> bool:
    return local.ndim == 1 and local.dtype in _COMPILED_DTYPES and local.flags.aligned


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
