"""Captured code, and what its payload holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from herds_proto.pickling.reducers import Sealed


@dataclass(frozen=True, slots=True)
class Code(Sealed):
    """A function with all that it reads, except its captures."""

    id: int  # Signed 64 bits, outside -1000..1000. The same code has the same id everywhere.
    name: str = field(compare=False)
    payload: bytes = field(compare=False, repr=False)  # Python's version, a pickled `Template`.

    def essence(self) -> object:
        return self.id


@dataclass(frozen=True, slots=True, eq=False)
class Registered(Sealed):
    """A function that has been frozen, captures and all, and can stand in for it."""

    code: Code
    captures: tuple[Any, ...]

    def essence(self) -> object:
        return self.code.id, self.captures

    def __repr__(self) -> str:
        return f"<herds function {self.code.name!r}, code {self.code.id % 2**64:016x}>"


class Holes(NamedTuple):
    """Where a callable's captures go, in this order."""

    cells: tuple[int, ...] = ()
    defaults: tuple[int, ...] = ()
    kwdefaults: tuple[str, ...] = ()
    args: tuple[int, ...] = ()  # Of a `functools.partial`, like the next.
    keywords: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()  # Of a callable object, or a method's.


class Template(NamedTuple):
    """A callable with None in place of each capture."""

    function: Callable[..., Any]
    holes: Holes
    stateful: bool  # It holds mutable data that is neither global nor a capture.
