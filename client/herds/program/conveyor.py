"""The conveyor that programs use: pushes of any size go in, and full batches come out."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from herds.program.belt import Belt, belt
from herds.program.columns import (
    Array,
    Columns,
    Layout,
    check_rows,
    describe,
    layout_of,
    private,
)
from herds.program.traffic import LANES, Traffic
from herds_proto.errors import ProgramError

_STRUCT_CODES = {np.dtype(code): code for code in "?bBhHiIqQfd"}
_PYTHON_NUMBERS = (bool, int, float, complex)


class Conveyor:
    """Carries rows to the PEs' handlers. All rows of one conveyor have the same column types."""

    _belt: Belt

    def __init__(self, traffic: Traffic, handler: Callable[..., object]) -> None:
        self._traffic = traffic
        self._handler = handler
        self._open = False
        self._piles: list[_Pile] = []  # By lane, from the first push on.
        self._layout: Layout | None = None
        self._layout_rank = traffic.pe  # Who pushed the first rows that were seen here.
        self._scalar_types: tuple[type, ...] | None = None  # Of a push known to fit the layout.

    def push(self, pes: ArrayLike, *columns: ArrayLike) -> None:
        """Copy row i of `columns` to PE `pes[i]`, or all rows to one PE. Scalars make one row.

        In the program this may wait for credit and run handlers; in a handler it does neither.
        """
        lane = self._traffic.lane
        if (type(pes), *map(type, columns)) == self._scalar_types:
            pile = self._piles[lane]
            if pile.add_row(pes, columns):
                if pile.rows >= pile.rows_max:
                    self._ship(lane)
                return
        self._push_arrays(lane, pes, columns)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Conveyor]:
        try:
            with belt(self._traffic, "conveyor()", self._handle, flush=self._flush) as self._belt:
                self._open = True
                yield self
                self._ship(0)
        finally:
            self._open = False
            self._scalar_types = None

    def _push_arrays(self, lane: int, targets: ArrayLike, values: Sequence[ArrayLike]) -> None:
        self._traffic.check()
        if not self._open:
            raise ValueError("this conveyor has ended; push inside its `with` block")
        pes, columns = check_rows(targets, self._adapt(values), self._traffic.npes)
        if not len(columns[0]):
            return
        self._check_layout(self._traffic.pe, layout_of(columns))
        if not self._piles:
            rows_max = self._belt.round_rows(columns)
            self._piles = [_Pile(columns, rows_max, self._traffic.npes) for _ in range(LANES)]
        pile = self._piles[lane]
        if pile.packs and all(map(np.isscalar, (targets, *values))):
            self._scalar_types = (type(targets), *map(type, values))
        if len(columns[0]) >= pile.rows_max // (2 if pes.ndim else 2 * self._traffic.npes):
            self._ship(lane)
            self._belt.route(lane, pes, columns)
        else:
            pile.add(pes, columns)
            if pile.rows >= pile.rows_max:
                self._ship(lane)

    def _adapt(self, values: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
        """Give Python numbers the dtypes of this rank's earlier pushes, as NumPy would."""
        if not self._piles or not self._layout or len(values) != len(self._layout):
            return values
        return [
            _as_dtype(value, dtype) if type(value) in _PYTHON_NUMBERS else value
            for value, (dtype, _) in zip(values, self._layout, strict=True)
        ]

    def _check_layout(self, rank: int, layout: Layout) -> None:
        if self._layout is None:
            self._layout, self._layout_rank = layout, rank
        elif layout != self._layout:
            first = self._traffic.pe if self._piles else self._layout_rank
            raise (TypeError if rank == first else ProgramError)(
                f"rank {rank} pushed columns ({describe(layout)}) to a conveyor to which rank "
                f"{first} pushed ({describe(self._layout)}); use one conveyor for each kind of row"
            )

    def _handle(self, source: int, columns: Columns) -> None:
        self._check_layout(source, layout_of(columns))
        self._handler(*map(private, columns))

    def _ship(self, lane: int) -> bool:
        if not self._piles or not self._piles[lane].rows:
            return False
        self._traffic.check()
        self._belt.route(lane, *self._piles[lane].take())
        return True

    def _flush(self) -> bool:
        return any(self._ship(lane) for lane in range(1, LANES))


class _Pile:
    """Small pushes in their order, kept as bytes until there are enough to be worth routing."""

    def __init__(self, like: Columns, rows_max: int, npes: int) -> None:
        self.rows = 0
        self.rows_max = rows_max
        self._npes = npes
        self._pe_dtype = np.min_scalar_type(npes - 1)
        self._layout: Layout = ((self._pe_dtype, ()), *layout_of(like))
        self._columns = [bytearray() for _ in self._layout]
        # Rows of plain numbers are first packed whole, which costs no NumPy call.
        self._packed = bytearray()
        codes = [None if shape else _STRUCT_CODES.get(dtype) for dtype, shape in self._layout]
        self.packs = all(codes)
        self._pack = struct.Struct("=" + "".join(filter(None, codes))).pack

    def add_row(self, pe: Any, values: Sequence[Any]) -> bool:
        """Add one row of scalars, unless something in it is out of range."""
        if pe >= self._npes:
            return False
        try:
            self._packed += self._pack(pe, *values)
        except (struct.error, OverflowError):
            return False
        self.rows += 1
        return True

    def add(self, pes: Array, columns: Columns) -> None:
        self._unpack()
        rows = len(columns[0])
        self._columns[0] += pes.astype(self._pe_dtype).tobytes() * (1 if pes.ndim else rows)
        for index, column in enumerate(columns, 1):
            self._columns[index] += column.tobytes()
        self.rows += rows

    def take(self) -> tuple[Array, Columns]:
        self._unpack()
        pes, *columns = (
            np.ndarray((self.rows, *shape), dtype, content)
            for (dtype, shape), content in zip(self._layout, self._columns, strict=True)
        )
        self._columns = [bytearray() for _ in self._layout]
        self.rows = 0
        return pes, columns

    def _unpack(self) -> None:
        if self._packed:
            rows = np.frombuffer(self._packed, [("", dtype) for dtype, _ in self._layout])
            for index in range(len(self._columns)):
                self._columns[index] += rows[f"f{index}"].tobytes()
            self._packed = bytearray()


def _as_dtype(number: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind not in "biufc" or np.result_type(dtype, number) != dtype:
        return number
    try:
        return dtype.type(number)
    except OverflowError:
        raise ValueError(f"{number} does not fit this conveyor's {dtype} column") from None
