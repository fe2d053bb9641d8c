"""Which of this node's recipes read a given address. Like a catalog, it is built when asked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from herds_proto.keys import Address
from herds_proto.ops import Selection
from herds_server.core.catalog import Catalog


class Dependents:
    def __init__(self, sources_of: Callable[[Address], Iterable[Address]], keys: Catalog) -> None:
        self.fresh: list[Address] = []
        self._sources_of, self._keys = sources_of, keys
        # Each source's note is its readers. Most have one, which is not worth a dict of its own.
        self._sources = Catalog()

    def discard(self, reader: Address) -> None:
        """Call this while `reader` still has its sources."""
        self._index()
        for source in self._sources_of(reader):
            readers = self._sources.note(source)
            if isinstance(readers, dict):
                readers.pop(reader, None)
            if readers in (reader, {}):
                self._sources.discard(source)

    def of(self, selection: Selection, *, hidden: bool) -> Iterator[tuple[Address, Address]]:
        """Pairs of a source that the selection touches and a recipe that reads it."""
        self._index()
        for source in self._sources.select(selection, hidden=hidden):
            readers = self._sources.note(source)
            for reader in readers if isinstance(readers, dict) else (readers,):
                yield source, reader

    def _index(self) -> None:
        for reader in self.fresh:
            for source in self._sources_of(reader):
                notes = self._sources.file(source)
                readers = notes.get(source)
                if readers is None:
                    notes[self._keys.note(source) or source] = reader  # One object for both.
                elif isinstance(readers, dict):
                    readers[reader] = None
                elif readers != reader:
                    notes[source] = {readers: None, reader: None}
        self.fresh.clear()
