"""Blocks: the values of a span of keys, kept together.

A block is an array (one row for each key), a `Ragged` (one slice for each), `Scalars` or a list.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from herds_proto.keys import Address, parse
from herds_proto.spans import ascending, overlap, positions
from herds_proto.values import arrays


class Ragged:
    """Rows of different lengths: row `i` is `column[offsets[i]:offsets[i + 1]]`.

    With several columns, as for the indices and data of a sparse matrix, a row is a tuple.
    """

    def __init__(self, offsets: ArrayLike, *columns: ArrayLike) -> None:
        self.offsets: NDArray[np.int64] = np.asarray(offsets).astype(
            np.int64, casting="same_kind", copy=False
        )
        self.columns = tuple(np.asarray(column) for column in columns)
        bounds = self.offsets
        if bounds.ndim != 1 or not len(bounds) or bounds[0] or (bounds[1:] < bounds[:-1]).any():
            raise ValueError("a Ragged's offsets must start at 0 and never decrease")
        if not columns or any(column.shape[:1] != (bounds[-1],) for column in self.columns):
            raise ValueError(f"a Ragged needs columns of {bounds[-1]} items, its last offset")

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + sum(column.nbytes for column in self.columns)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, where: int | slice) -> Any:
        rows = range(len(self))[where]
        if isinstance(rows, int):
            row = tuple(c[self.offsets[rows] : self.offsets[rows + 1]] for c in self.columns)
            return row if len(row) > 1 else row[0]
        if rows and rows.step == 1:
            bounds = self.offsets[rows.start : rows.stop + 1]
            return Ragged(bounds - bounds[0], *(c[bounds[0] : bounds[-1]] for c in self.columns))
        return self.take(np.arange(rows.start, rows.stop, rows.step))

    def take(self, rows: NDArray[np.integer[Any]]) -> Ragged:
        """The given rows, in that order."""
        lengths = self.offsets[rows + 1] - self.offsets[rows]
        offsets = np.concatenate(([0], np.cumsum(lengths)))
        items = np.repeat(self.offsets[rows] - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Ragged(offsets, *(column[items] for column in self.columns))

    def __repr__(self) -> str:
        kinds = ", ".join(str(column.dtype) for column in self.columns)
        return f"<Ragged: {len(self):,} rows, {self.offsets[-1]:,} items of {kinds}>"


class Scalars:
    """A list of NumPy scalars of one type, as an array: pickled one by one they are 50x slower."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array)

    def __getitem__(self, where: int | slice) -> Any:
        return Scalars(self.array[where]) if isinstance(where, slice) else self.array[where]


Block: TypeAlias = NDArray[Any] | Ragged | Scalars | list[Any]
Pieces: TypeAlias = list[tuple[slice, Any]]
"""Blocks, each with its positions in a larger one."""


def block_of(values: list[Any]) -> Block:
    kinds = set(map(type, values))
    if len(kinds) == 1 and isinstance(values[0], np.generic) and values[0].dtype.kind in "biufc":
        return Scalars(np.fromiter(values, values[0].dtype, len(values)))
    return values


def to_plain(block: Block) -> Any:
    """A block without our classes, whose pickles would tie stored data to their names."""
    if isinstance(block, Ragged):
        return ("ragged", block.offsets, *block.columns)
    return ("scalars", block.array) if isinstance(block, Scalars) else block


def from_plain(plain: Any) -> Block:
    if isinstance(plain, tuple):
        return Ragged(*plain[1:]) if plain[0] == "ragged" else Scalars(plain[1])
    return plain  # type: ignore[no-any-return]


def assemble(wanted: range, sources: Sequence[Address], values: Sequence[Any]) -> Block:
    """The block for the indices `wanted`, from the values of the keys and spans that cover them."""
    return interleave(len(wanted), pieces_of(wanted, sources, values))


def pieces_of(wanted: range, sources: Sequence[Address], values: Sequence[Any]) -> Pieces:
    pieces: Pieces = []
    for source, value in zip(sources, values, strict=True):
        place = parse(source)
        common = overlap(wanted, place.indices)
        block = from_plain(value)[positions(place.indices, common)] if place.is_span else [value]
        pieces.append((positions(wanted, common), block))
    return pieces


def common_row(pieces: Pieces) -> NDArray[Any] | None:
    """A row like every other, if the pieces are plain arrays that make one."""
    layouts = {_layout(block) for _, block in pieces}
    if len(layouts) != 1 or type(first := pieces[0][1]) is not np.ndarray:
        return None
    return first[:1] if arrays.describe(first.dtype) else None


def windows(count: int, pieces: Pieces, rows: int) -> Iterator[Block]:
    """What `interleave` gives, so many rows at a time."""
    spans = [(range(count)[where], block) for where, block in pieces]
    waiting = sorted(spans, key=lambda span: ascending(span[0]).start, reverse=True)
    begun: list[tuple[range, Any]] = []
    for start in range(0, count, rows):
        window = range(start, min(start + rows, count))
        begun = [(held, block) for held, block in begun if ascending(held)[-1] >= start]
        while waiting and ascending(waiting[-1][0]).start < window.stop:
            begun.append(waiting.pop())
        parts = [
            (positions(window, common), block[positions(held, common)])
            for held, block in begun
            if (common := overlap(window, held))
        ]
        yield interleave(len(window), parts)


def interleave(count: int, pieces: Pieces) -> Block:
    if len(pieces) == 1 and pieces[0][0].step == 1:
        return pieces[0][1]  # type: ignore[no-any-return]
    blocks = [block for _, block in pieces]
    if len({_layout(block) for block in blocks}) == 1:
        if isinstance(blocks[0], np.ndarray):
            # Of the blocks' own class, or a masked array would lose its mask.
            array = np.empty_like(blocks[0], order="C", shape=(count, *blocks[0].shape[1:]))
            for where, block in pieces:
                array[where] = block
            return array
        if isinstance(blocks[0], Scalars):
            return Scalars(np.asarray(interleave(count, [(w, b.array) for w, b in pieces])))
        if isinstance(blocks[0], Ragged):
            return _interleave_ragged(count, pieces)
    items: list[Any] = [None] * count
    for where, block in pieces:
        items[where] = block
    return items


def _layout(block: Any) -> Any:
    """What blocks must share to be joined without changing any value's type."""
    if isinstance(block, np.ndarray):
        return type(block), block.dtype, block.shape[1:]
    if isinstance(block, Ragged):
        return Ragged, *map(_layout, block.columns)
    return (Scalars, block.array.dtype) if isinstance(block, Scalars) else list


def _interleave_ragged(count: int, pieces: list[tuple[slice, Ragged]]) -> Ragged:
    order, done = np.empty(count, np.int64), 0
    for where, block in pieces:
        order[where] = np.arange(done, done + len(block))
        done += len(block)
    lengths = np.concatenate([[0], *(np.diff(block.offsets) for _, block in pieces)])
    columns = map(np.concatenate, zip(*(block.columns for _, block in pieces), strict=True))
    joined = Ragged(np.cumsum(lengths), *columns)
    return joined if (order[1:] > order[:-1]).all() else joined.take(order)
