"""Follows inputs from PE to PE, breadth first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from itertools import islice

from herds.inspection.inquiry import ROWS_PER_CALL, Inquiry, scan_numbers
from herds_proto import ops
from herds_proto.keys import Address, Field, parse
from herds_proto.reports import Row

KEYS_MAX = 2_000_000

_SHALLOW_ROUNDS = 16
_SCANS_MAX = 8  # Well below what a node keeps for a caller.


class Walk:
    """The rows of `roots` and of their ancestors, nearest first, short of the `final` states'."""

    def __init__(
        self,
        inquiry: Inquiry,
        roots: list[Address],
        inputs: ops.Inputs,
        *,
        final: Container[str] = (),
        limit: int = KEYS_MAX,
    ) -> None:
        self._inquiry, self._inputs = inquiry, inputs
        self._ahead: dict[Address, Row] = {}
        self._scans: dict[Field | None, tuple[int, list[int]]] = {}  # With the PEs that have more.
        self._rounds: Counter[Field | None] = Counter()  # By the namespace that they were spent on.
        self.rows = inquiry.blocks(roots, inputs)
        self.roots = list(self.rows)
        self.readers: dict[Address, Address] = {}  # For each ancestor, the next key towards a root.
        self.is_tree = True  # Whether no key was reached twice.
        self.is_complete = True
        level = list(self.rows.values())
        while level and self.is_complete:
            level = self._descend(
                [row for row in level if row.is_view or row.state not in final], limit
            )

    def path_to(self, address: Address) -> list[Address]:
        path = [address]
        while reader := self.readers.get(path[-1]):
            path.append(reader)
        return path[::-1]

    def _descend(self, level: list[Row], limit: int) -> list[Row]:
        rows, fresh = self.rows, {}
        for row in level:
            for address in row.inputs:
                if address in rows:
                    self.is_tree = False
                else:
                    fresh[address] = row.address
        if len(rows) + len(fresh) > limit:
            fresh = dict(islice(fresh.items(), max(limit - len(rows), 0)))
            self.is_complete = False
        if unknown := [address for address in fresh if address not in self._ahead]:
            self._ahead |= self._inquiry.rows(unknown, self._inputs)
            self._read_ahead(parse(unknown[0]).namespace)
        self.readers |= fresh
        found = list(map(self._ahead.pop, fresh))
        rows.update(zip(fresh, found, strict=True))
        return found

    def _read_ahead(self, namespace: Field) -> None:
        """A chain costs a round trip for each key, so a deep walk also reads keys in bulk.

        It reads no more at once than it has needed so far, in case they are the wrong ones.
        """
        self._rounds[namespace] += 1
        has_room = namespace in self._scans or len(self._scans) < _SCANS_MAX
        scope = namespace if self._rounds[namespace] > 1 and has_room else None
        self._rounds[None] += 1
        if self._rounds[None] <= _SHALLOW_ROUNDS:
            return
        resume = scope in self._scans
        number, pes = self._scans.get(scope) or (next(scan_numbers), range(self._inquiry.npes))
        limit = min(len(self.rows), ROWS_PER_CALL)
        request = (ops.Scan, number, resume, limit, scope, (), self._inputs, True)
        pages = self._inquiry.ask_for_pages(dict.fromkeys(pes, request))
        self._scans[scope] = number, [pe for pe, page in pages.items() if page.more]
        for page in pages.values():
            self._ahead |= {row.address: row for row in page.rows}
