"""What a cluster holds: its keys, one key in detail, and its code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

import msgspec

from herds.calls import Context
from herds.inspection.inquiry import ROWS_PER_CALL, Entry, Inquiry, entry_of, scan_numbers
from herds.locating import KeyLike
from herds_proto import ops
from herds_proto.errors import HerdsError
from herds_proto.keys import Field, KeyRange, check_field, check_pe
from herds_proto.reports import CodeInfo, ListedState, Page

_FIRST_PAGE_ROWS = 128
_INPUTS_SHOWN = 20


class Listing:
    """Entries, PE by PE, read a page at a time as they are iterated over."""

    def __init__(
        self, inquiry: Inquiry, pes: Iterable[int], namespace: Field | None, states: tuple[str, ...]
    ) -> None:
        self.missing = inquiry.missing
        self._inquiry, self._pes, self._filter = inquiry, pes, (namespace, states)

    def __iter__(self) -> Iterator[Entry]:
        scan, rows = next(scan_numbers), _FIRST_PAGE_ROWS
        # All are asked at first, so that even a reader who stops early learns which are missing.
        start = dict.fromkeys(self._pes, (ops.Scan, scan, False, rows, *self._filter))
        page: Page | None
        for pe, page in self._inquiry.ask_for_pages(start).items():
            while page:
                yield from map(entry_of, page.rows)
                if not page.more:
                    break
                rows = min(2 * rows, ROWS_PER_CALL) if page.rows else rows
                resume = {pe: (ops.Scan, scan, True, rows, *self._filter)}
                page = self._inquiry.ask_for_pages(resume).get(pe)


@dataclass(frozen=True)
class Description:
    entry: Entry
    inputs: list[Entry]  # The first few.
    input_count: int
    error: str  # If it has failed.
    elsewhere: tuple[int, ...]  # If it is undefined: the PEs that do have such a key.


@dataclass(frozen=True)
class Descriptions:
    found: list[Description]
    missing: dict[int, HerdsError]


@dataclass(frozen=True)
class Transforms:
    pes: dict[CodeInfo, list[int]]  # Each function, and the PEs that hold its code.
    missing: dict[int, HerdsError]


def keys(
    cluster: Context,
    namespace: Field | None = None,
    *,
    pe: int | None = None,
    states: Iterable[ListedState] = (),
) -> Listing:
    """The defined keys, or those that match. A block of a range is one entry."""
    wanted = tuple(states)
    if not set(wanted) <= set(known := get_args(ListedState)):
        raise ValueError(f"states must be a list of some of {', '.join(known)}")
    pes = range(cluster.npes) if pe is None else [check_pe(pe, cluster.npes)]
    checked = None if namespace is None else check_field(namespace, "namespace")
    return Listing(Inquiry(cluster), pes, checked, wanted)


def describe(cluster: Context, key: KeyLike | KeyRange, *, pe: int | None = None) -> Descriptions:
    """The key; for a range, or a key of one, each block that holds it."""
    inquiry = Inquiry(cluster)
    rows = inquiry.blocks(inquiry.addresses([key], pe), "all").values()
    inputs = inquiry.rows([a for row in rows for a in row.inputs[:_INPUTS_SHOWN]], "none")
    found = [
        Description(
            entry_of(row),
            [entry_of(inputs[address]) for address in row.inputs[:_INPUTS_SHOWN]],
            len(row.inputs),
            inquiry.error(row.address) if row.state == "failed" else "",
            inquiry.elsewhere(row.address) if row.state == "undefined" else (),
        )
        for row in rows
    ]
    return Descriptions(found, inquiry.missing)


def transforms(cluster: Context) -> Transforms:
    """The functions that recipes use, or that are registered under a name."""
    inquiry = Inquiry(cluster)
    pes: dict[CodeInfo, list[int]] = {}
    for pe, codes in inquiry.ask_all(range(cluster.npes), ops.ListCode).items():
        for code in msgspec.convert(codes, list[CodeInfo]):
            pes.setdefault(code, []).append(pe)
    return Transforms(pes, inquiry.missing)
