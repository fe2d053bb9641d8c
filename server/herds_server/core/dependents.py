"""Which of this node's recipes read a given address. Like a catalog, it is built when asked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from herds_proto.keys import Address
from herds_proto.ops import Selection
from herds_server.core.catalog import Catalog


class Dependents:
    def __init__(self, sources_of: Callable[[Address], Iterable[Address]]) -> None:
        self.fresh: list[Address] = []
        self._sources_of = sources_of
        self._sources = Catalog()
        # Most sources have one reader, which is not worth a dict of its own.
        self._readers: dict[Address, Address | dict[Address, None]] = {}

    def discard(self, reader: Address) -> None:
        """Call this while `reader` still has its sources."""
        self._index()
        for source in self._sources_of(reader):
            readers = self._readers.get(source)
            if isinstance(readers, dict):
                readers.pop(reader, None)
            if readers in (reader, {}):
                del self._readers[source]
                self._sources.discard(source)

    def of(self, selection: Selection, *, hidden: bool) -> Iterator[tuple[Address, Address]]:
        """Pairs of a source that the selection touches and a recipe that reads it."""
        self._index()
        for source in self._sources.select(selection, hidden=hidden):
            readers = self._readers[source]
            for reader in readers if isinstance(readers, dict) else (readers,):
                yield source, reader

    def _index(self) -> None:
        for reader in self.fresh:
            for source in self._sources_of(reader):
                readers = self._readers.get(source)
                if readers is None:
                    self._readers[source] = reader
                    self._sources.fresh.append(source)
                elif isinstance(readers, dict):
                    readers[reader] = None
                elif readers != reader:
                    self._readers[source] = {readers: None, reader: None}
        self.fresh.clear()
