"""`Context`: every call that a client, a program and a kernel have in common."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from threading import get_ident
from typing import Any

import msgspec

from herds.definitions import Definitions
from herds.locating import KeyLike
from herds.ranges import Placed, as_range, chunks
from herds.session import deletion, fetching, regions
from herds.session.calls import Calls
from herds.session.session import Session
from herds_proto import ops
from herds_proto.blocks import Scalars, assemble
from herds_proto.code import Code, Registered
from herds_proto.keys import Address, Field, KeyRange, Ref, by_owner, check_field, parse, ref_to
from herds_proto.reports import KeyInfo
from herds_proto.values import FROZEN, FileStore, Large, freeze, thaw


class Context(Definitions):
    """Adds the calls that wait. A kernel has no session, and so cannot make them."""

    _session: Session

    def _use(self, session: Session) -> None:
        self._session, self._uploaded = session, session.uploaded
        self._emit = session.emit  # type: ignore[method-assign]  # One call fewer for each key.

    def fetch(
        self,
        key: KeyLike | KeyRange | list[Any],
        *,
        pe: int | None = None,
        wait: bool = False,
        timeout: float | None = None,
        progress: bool = False,
    ) -> Any:
        """Evaluate what is needed, and return a private copy of the value or values.

        `wait` also waits for keys that nobody has defined yet. After `timeout` seconds, or Ctrl-C,
        the work is withdrawn. `progress` draws a bar, on a terminal or in a notebook.
        """
        if progress:
            from herds.progress import progress_bar

            with progress_bar(self._session):
                return self.fetch(key, pe=pe, wait=wait, timeout=timeout)
        session = self._session
        if not (isinstance(key, list) or _is_range(key)):
            ref = self._locate(key, pe)
            stored = fetching.fetch(session, {ref.pe: [ref.address]}, wait=wait, timeout=timeout)
            return thaw(stored[ref.pe][0])
        wanted: defaultdict[int, list[Address]] = defaultdict(list)
        owners: list[Any] = []
        for item in key if isinstance(key, list) else (key,):
            if _is_range(item):
                placed = self._range(item, pe)
                spans = [chunk for _, (chunk,) in chunks([placed], self.npes)]
                for chunk in spans:
                    wanted[chunk.pe].append(chunk.address)
                owners.append((placed, spans))
            else:
                ref = self._locate(item, pe)
                wanted[ref.pe].append(ref.address)
                owners.append(ref.pe)
        stored = fetching.fetch(session, wanted, wait=wait, timeout=timeout)
        values = {where: iter(_thawed(share)) for where, share in stored.items()}
        results = [next(values[o]) if type(o) is int else _range_value(values, *o) for o in owners]
        return results if isinstance(key, list) else results[0]

    @contextlib.contextmanager
    def comm_region(self) -> Iterator[None]:
        """On exit, all that this thread defined inside, and all that this spawned, is evaluated."""
        session, thread = self._session, get_ident()
        outer = self._regions.get(thread)
        region = self._regions[thread] = defaultdict(list)
        try:
            yield
        except BaseException:
            regions.abandon(session, region)
            raise
        finally:
            if outer is None:
                del self._regions[thread]
            else:
                self._regions[thread] = outer
        self._end_region(session, region)

    def flush(self) -> None:
        """Wait until this caller's definitions are durable, and raise any that was refused."""
        self._session.sync()
        self._session.raise_refusal()

    def contains(self, key: KeyLike | KeyRange, *, pe: int | None = None) -> bool:
        """Whether the key, or every key of the range, is defined. It evaluates nothing."""
        with Calls(self._session) as calls:
            for where, share in by_owner(self._spans([key], pe)).items():
                calls.ask_about(where, ops.Contains, share)
            calls.finish()
            return all(map(all, calls.answers.values()))

    def keys(self, namespace: Field | None = None) -> Iterator[Ref]:
        """Every defined key, PE by PE, a page at a time. It evaluates nothing."""
        checked = None if namespace is None else check_field(namespace, "namespace")
        return _list_keys(self._session, checked)

    def inspect(self, key: KeyLike, *, pe: int | None = None) -> KeyInfo:
        """A key's state, kernel, inputs and size. It evaluates nothing."""
        ref = self._locate(key, pe)
        info = msgspec.convert(self._session.ask(ref.pe, ops.Inspect, [ref.address])[0], KeyInfo)
        return msgspec.structs.replace(info, inputs=tuple(map(ref_to, info.inputs)))

    def delete(
        self,
        keys: KeyLike | KeyRange | Iterable[KeyLike | KeyRange],
        *,
        pe: int | None = None,
        dependents: bool = False,
    ) -> None:
        """Remove keys now, and with `dependents` all that derives from them.

        A dependent that stays is first evaluated and stored by value.
        """
        session = self._session
        items = [keys] if isinstance(keys, tuple | Ref | KeyRange) else keys
        if addresses := self._spans(items, pe):
            deletion.delete(session, addresses, [], dependents=dependents)

    def drop(self, namespace: Field, *, dependents: bool = False) -> None:
        """`delete` every key of a namespace, on every PE."""
        namespace = check_field(namespace, "namespace")
        deletion.delete(self._session, [], [namespace], dependents=dependents)

    def _spans(self, keys: Iterable[Any], pe: int | None) -> list[Address]:
        addresses = []
        for key in keys:
            if placed := as_range(key, pe, self.npes) if _is_range(key) else None:
                addresses += [chunk.address for _, (chunk,) in chunks([placed], self.npes)]
            else:
                addresses.append(self._locate(key, pe).address)
        return addresses

    def _end_region(self, session: Session, region: regions.Region) -> None:
        regions.settle(session, region, lambda state: [state])
        session.sync()

    # What `Definitions` needs

    def _emit(self, pe: int, definition: Any) -> None:
        self._session.emit(pe, definition)

    def _emit_heavy(self, pe: int, definition: Any, nbytes: int, files: list[Large]) -> None:
        self._session.emit_heavy(pe, definition, nbytes, files)

    def _staging(self, pe: int) -> FileStore:
        return self._session.staging(pe)

    def _send_code(self, pe: int, code: Code) -> None:
        if code.id not in self._uploaded[pe]:
            self._session.upload(pe, self._upload_of(code, pe))

    def _upload_of(self, code: Code, pe: int) -> ops.Upload:
        return ops.Upload(code.id, code.name, freeze(code.payload, self._staging(pe)))

    def _register_name(self, name: str, handle: Registered) -> None:
        for pe in range(self.npes):
            self._send_code(pe, handle.code)
            self._emit_weighed(pe, ops.Name(name, handle.code.id, handle.captures), handle.captures)
        self._session.publish()


def _is_range(key: Any) -> bool:
    return key.is_range if type(key) is Ref else type(key) is KeyRange


def _thawed(values: list[Any]) -> list[Any]:
    return values if FROZEN.isdisjoint(map(type, values)) else list(map(thaw, values))


def _range_value(values: dict[int, Iterator[Any]], placed: Placed, spans: list[Any]) -> Any:
    blocks = [next(values[chunk.pe]) for chunk in spans]
    block = assemble(placed.keys.range, [chunk.address for chunk in spans], blocks)
    return list(block) if isinstance(block, Scalars) else block


def _list_keys(session: Session, namespace: Field | None) -> Iterator[Ref]:
    for pe in range(session.npes):
        page = session.ask(pe, ops.ListKeys, namespace, b"")
        while page:
            for address in page:
                key = parse(address).key
                for single in key if isinstance(key, KeyRange) else (key,):
                    yield Ref(single, pe)
            page = session.ask(pe, ops.ListKeys, namespace, page[-1])
