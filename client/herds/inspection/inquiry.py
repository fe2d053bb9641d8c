"""A series of questions to the nodes, which goes on without those that fail to answer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from herds.calls import Context
from herds.locating import KeyLike
from herds.session.polling import Poll, poll_each
from herds_proto import ops
from herds_proto.errors import HerdsError
from herds_proto.keys import Address, Key, KeyRange, by_owner, pack, parse
from herds_proto.reports import KeyInfo, Page, Row, RowState

ROWS_PER_CALL = 4096  # A node makes these in a few milliseconds.

scan_numbers = itertools.count()
_decode_page = msgspec.msgpack.Decoder(Page).decode


@dataclass(frozen=True)
class Entry:
    """A key, or a block of keys that are computed together."""

    key: Key | KeyRange
    pe: int
    state: RowState
    kernel: str = ""  # Empty for a key that is defined by value.
    nbytes: int = 0
    part: str = ""  # For a step on the way to the key's value: "replica" or "output".

    @property
    def count(self) -> int:
        return len(self.key) if isinstance(self.key, KeyRange) else 1


def entry_of(row: Row) -> Entry:
    place = parse(row.address)
    part = place.tag and ("replica" if place.tag.startswith("trial") else "output")
    return Entry(place.key, place.pe, row.state, row.kernel, row.nbytes, part)


def page_of(pieces: list[bytes]) -> Page:
    return _decode_page(b"".join(pieces))


class Inquiry:
    def __init__(self, cluster: Context) -> None:
        self.npes = cluster.npes
        self.missing: dict[int, HerdsError] = {}  # These are not asked again.
        self.pages: dict[int, Page] = {}  # Each PE's latest, which says what it was doing.
        self._cluster = cluster

    def ask(self, requests: Mapping[int, Sequence[Any]]) -> dict[int, list[Any]]:
        answers, missing = self._poll(requests)
        self.missing |= missing
        return answers

    def ask_all(
        self, pes: Iterable[int], request: Callable[..., Any], *fields: Any
    ) -> dict[int, list[Any]]:
        return self.ask(dict.fromkeys(pes, (request, *fields)))

    def ask_for_pages(self, requests: Mapping[int, Sequence[Any]]) -> dict[int, Page]:
        pages = {pe: page_of(pieces) for pe, pieces in self.ask(requests).items()}
        self.pages |= pages
        return pages

    def addresses(self, keys: Iterable[KeyLike | KeyRange], pe: int | None) -> list[Address]:
        if not (addresses := self._cluster._spans(keys, pe)):
            raise ValueError("the range or list holds no key")
        return addresses

    def rows(self, addresses: list[Address], inputs: ops.Inputs) -> dict[Address, Row]:
        """A row for each address. Those of a missing PE are "unreachable"."""
        shares = {pe: s for pe, s in by_owner(addresses).items() if 0 <= pe < self.npes}
        found: dict[Address, Row] = {}
        for first in range(0, max(map(len, shares.values()), default=0), ROWS_PER_CALL):
            requests = {
                pe: (ops.Describe, share[first : first + ROWS_PER_CALL], inputs)
                for pe, share in shares.items()
                if len(share) > first
            }
            for page in self.ask_for_pages(requests).values():
                found |= {row.address: row for row in page.rows}
        return {address: found.get(address) or Row(address, "unreachable") for address in addresses}

    def blocks(self, addresses: list[Address], inputs: ops.Inputs) -> dict[Address, Row]:
        """`rows`, but in place of a key or span that is cut from blocks, those blocks."""
        rows = self.rows(addresses, inputs)
        if not (views := self.rows([a for a, row in rows.items() if row.is_view], "all")):
            return rows
        held = (views[a].inputs if a in views and views[a].is_view else [a] for a in rows)
        return self.rows(list(itertools.chain.from_iterable(held)), inputs)

    def error(self, address: Address) -> str:
        """What a failed key's kernel raised, as text."""
        answers = self.ask_all([parse(address).pe], ops.Inspect, [address])
        return next((msgspec.convert(info, KeyInfo).error for (info,) in answers.values()), "")

    def elsewhere(self, address: Address) -> tuple[int, ...]:
        """The other PEs on which the same key is defined."""
        place = parse(address)
        requests = {
            pe: (ops.Contains, [pack((pe, place.namespace, place.index, place.version))])
            for pe in range(self.npes)
            if pe != place.pe
        }
        # Only a hint, so a PE that gives none does not count as missing.
        answers = self._poll(requests).answers
        return tuple(pe for pe, (is_defined,) in answers.items() if is_defined)

    def _poll(self, requests: Mapping[int, Sequence[Any]]) -> Poll:
        present = {pe: request for pe, request in requests.items() if pe not in self.missing}
        return poll_each(self._cluster._session, present)
