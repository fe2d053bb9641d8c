"""Lets a collective, written once for a program, be called from a client too.

A vector with an item for each row is dealt like the rows: a program passes and gets its PE's
share, `whole[pe::npes]`, and a client the whole.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from herds.sparse.rows import Array
from herds_proto.errors import DuplicateKey, HerdsError, MissingKey, NodeLost, ProgramError

if TYPE_CHECKING:
    from herds import Cluster
    from herds.program.context import ProgramContext

Caller: TypeAlias = "Cluster | ProgramContext"
T = TypeVar("T")

_REFUSALS = (ValueError, TypeError, IndexError, OSError, DuplicateKey, MissingKey)


class Dealt(NamedTuple):
    """Marks an argument of which each PE is to get its share."""

    vector: Array


def check_caller(caller: Caller) -> None:
    if not hasattr(caller, "npes"):
        kind = type(caller).__name__
        raise TypeError(f"the first argument is a Cluster or a program's ctx, not {kind}")


def call(caller: Caller, collective: Callable[..., T], *args: Any) -> T:
    """`collective(ctx, *args)`, whose result is the same on every PE."""
    return _results(caller, collective, args)[0]


def call_dealt(caller: Caller, collective: Callable[..., Array], *args: Any) -> Array:
    """`collective(ctx, *args)`, whose result is this PE's share of a vector."""
    return interleave(_results(caller, collective, args))


def _results(caller: Caller, collective: Callable[..., T], args: Sequence[Any]) -> list[T]:
    check_caller(caller)
    if caller.pe is not None:
        return [collective(caller, *(a.vector if type(a) is Dealt else a for a in args))]
    try:
        return caller.run(_rank, collective, *args)
    except ProgramError as error:
        if isinstance(error.__cause__, _REFUSALS):  # The same error as a program would get.
            raise error.__cause__ from None
        raise


def _rank(ctx: ProgramContext, collective: Callable[..., T], *args: Any) -> T:
    mine = slice(ctx.pe, None, ctx.npes)
    return collective(ctx, *(a.vector[mine] if type(a) is Dealt else a for a in args))


def interleave(shares: Sequence[Array], dtype: DTypeLike | None = None) -> Array:
    """The vector that was dealt into these shares."""
    if len(shares) == 1:
        return np.asarray(shares[0], dtype)
    whole = np.empty((sum(map(len, shares)), *shares[0].shape[1:]), dtype or shares[0].dtype)
    for pe, share in enumerate(shares):
        whole[pe :: len(shares)] = share
    return whole


def own(ctx: ProgramContext, count: int) -> range:
    """The indices below `count` that this PE holds."""
    return range(ctx.pe, count, ctx.npes)


def own_array(ctx: ProgramContext, count: int) -> Array:
    return np.arange(ctx.pe, max(count, ctx.pe), ctx.npes)


def agree(ctx: ProgramContext, check: Callable[[], T]) -> list[T]:
    """Every PE's `check()`. If one refuses, all raise its error, and so stay in step."""
    outcome: T | Exception
    try:
        outcome = check()
    except _REFUSALS as error:
        outcome = error
    outcomes = ctx.allgather(outcome)
    for each in outcomes:
        if isinstance(each, Exception):
            raise each
    return cast(list[T], outcomes)


def once(caller: Caller, act: Callable[[], T]) -> T:
    """`act()` in the client, or on PE 0 for all."""
    if caller.pe is None:
        return act()
    return cast(T, agree(cast("ProgramContext", caller), lambda: caller.pe or act())[0])


@contextlib.contextmanager
def temporary(caller: Caller, purpose: str) -> Iterator[str]:
    """A new namespace, dropped at the end come what may. In a program, PE 0's counts."""
    namespace = f"{purpose} {secrets.token_hex(8)}"
    try:
        yield namespace
    except BaseException as error:
        # A second wait for a lost node would be in vain, and the error under way matters more.
        if not caller.pe and not isinstance(error, NodeLost):
            with contextlib.suppress(HerdsError):
                caller.drop(namespace)
        raise
    if not caller.pe:
        caller.drop(namespace)


def dealt(caller: Caller, vector: Any, count: int, name: str) -> Dealt:
    """A vector of `count` items from a client, or its share from a program."""
    array = np.asarray(vector)

    def check() -> None:
        wanted = count if caller.pe is None else len(range(caller.pe, count, caller.npes))
        if array.shape[:1] != (wanted,):
            share = "" if caller.pe is None else f", PE {caller.pe}'s share of {count:,}"
            raise ValueError(f"{name} needs {wanted:,} items{share}, but has shape {array.shape}")

    if caller.pe is None:
        check()
    else:
        agree(cast("ProgramContext", caller), check)
    return Dealt(array)
