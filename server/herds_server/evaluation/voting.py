"""Replication and replay: which result of several runs to accept, and when to try again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from herds_proto.errors import DeviceUnavailable, OutOfSpace, VersionMismatch
from herds_proto.keys import Address
from herds_proto.ops import Options, Upload
from herds_proto.values import fingerprint
from herds_server.core.plan import Tally
from herds_server.core.records import Nested
from herds_server.core.residents import Resident
from herds_server.worker import Interrupted

# These are not the kernel's doing, and another attempt would not help.
NOT_THE_KERNELS_FAULT = (DeviceUnavailable, Interrupted, OutOfSpace, VersionMismatch)


@dataclass
class Result:
    value: Any  # In its stored form.
    forward: Address | None
    definitions: list[Nested]
    uploads: list[Upload]

    def digest(self, distinct: list[Resident]) -> bytes:
        """Arrays on a device are compared there, with the `distinct` ones of other replicas."""
        definitions = [(type(d).__name__, *_fields(d)) for d in self.definitions]
        return fingerprint((_labelled(self.value, distinct), self.forward, definitions))


def _labelled(value: Any, distinct: list[Resident]) -> Any:
    if type(value) is list:
        return [_labelled(item, distinct) for item in value]
    if type(value) is not Resident:
        return value
    for label, other in enumerate(distinct):
        if value.keeper.equal(value, other):
            return Resident, label
    distinct.append(value)
    return Resident, len(distinct) - 1


def _fields(struct: Any) -> list[Any]:
    fields = msgspec.structs.astuple(struct)
    return [_fields(field) if isinstance(field, Options) else field for field in fields]


class Ballot(NamedTuple):
    """One replica's result, or the exception that it raised."""

    pe: int
    digest: bytes
    result: Result | BaseException


class Rejected(Exception):
    """An attempt gave nothing acceptable. If a kernel raised, that is the `__cause__`."""


class Judge:
    def __init__(self, rank: int, tally: Tally) -> None:
        self._rank, self._tally = rank, tally

    def insist(
        self,
        run: Callable[[int, int], Result],
        options: Options,
        validate: Callable[[Result], bool],
    ) -> Result:
        """Call `run(attempt, replica)` until an attempt passes, or raise the last rejection."""
        for attempt in range(options.retries + 1):
            seen: list[Resident] = []
            ballots = [self.cast(run, attempt, r, options, seen) for r in range(options.replicas)]
            if result := self.decide(ballots, attempt, options, validate):
                return result
        raise AssertionError("the last attempt passes or raises")

    def cast(
        self,
        run: Callable[[int, int], Result],
        attempt: int,
        replica: int,
        options: Options,
        seen: list[Resident],
    ) -> Ballot:
        try:
            result = run(attempt, replica)
            return Ballot(self._rank, result.digest(seen) if options.replicas > 1 else b"", result)
        except NOT_THE_KERNELS_FAULT:
            raise
        except BaseException as error:
            return Ballot(self._rank, b"", error)

    def decide(
        self,
        ballots: Sequence[Ballot],
        attempt: int,
        options: Options,
        validate: Callable[[Result], bool],
    ) -> Result | None:
        """The accepted result, or `None` if there should be another attempt."""
        try:
            return self._validated(self._majority(ballots), validate)
        except Rejected as rejection:
            if attempt < options.retries:
                self._tally.retries += 1
                return None
            attempts = "its only attempt" if not attempt else f"the last of {attempt + 1} attempts"
            raise Rejected(f"on {attempts}, {rejection}") from rejection.__cause__

    def _majority(self, ballots: Sequence[Ballot]) -> Result:
        if len(ballots) == 1 and isinstance(ballots[0].result, Result):
            return ballots[0].result
        cast = [ballot for ballot in ballots if isinstance(ballot.result, Result)]
        digest, votes = max(Counter(b.digest for b in cast).items(), key=_votes, default=(b"", 0))
        if 2 * votes > len(ballots):
            winner = next(ballot for ballot in cast if ballot.digest == digest)
            self._tally.mismatches.update(b.pe for b in ballots if b.digest != digest)
            assert isinstance(winner.result, Result)
            return winner.result
        if len({ballot.digest for ballot in cast}) > 1:
            self._tally.mismatches.update(ballot.pe for ballot in cast)  # Any may be to blame.
        for ballot in ballots:
            if isinstance(ballot.result, BaseException):
                raise Rejected("the kernel") from ballot.result
        raise Rejected(f"no more than {votes} of {len(ballots)} replicas agreed")

    def _validated(self, result: Result, validate: Callable[[Result], bool]) -> Result:
        try:
            passed = validate(result)
        except NOT_THE_KERNELS_FAULT:
            raise
        except BaseException as error:
            self._tally.rejections += 1
            raise Rejected("validate") from error
        if not passed:
            self._tally.rejections += 1
            raise Rejected("validate refused the result")
        return result


def _votes(item: tuple[bytes, int]) -> int:
    return item[1]
