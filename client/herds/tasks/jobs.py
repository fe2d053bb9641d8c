"""A frozen call that may run on any PE, and what a dispatcher asks of the source of such calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from herds_proto.code import Registered
from herds_proto.errors import HerdsError, TransformError
from herds_proto.keys import Address
from herds_proto.values import Large

_BYTES_PER_WEIGHT = 4096


class Job:
    __slots__ = (
        "addresses", "args", "files", "function", "inputs", "keywords", "nbytes", "outputs",
        "owner", "pe", "results", "weight",
    )  # fmt: skip

    results: dict[Address, Any]  # Of one with several outputs, those that have come so far.

    def __init__(
        self,
        owner: Any,
        function: Registered | str,
        args: tuple[Any, ...],
        baggage: tuple[int, Sequence[Large]],
        keywords: tuple[str, ...] = (),
        inputs: tuple[Address, ...] = (),
        outputs: int = 0,
    ) -> None:
        """`baggage` is the bytes and files that travel with it. It returns `outputs` values."""
        self.owner, self.function, self.args = owner, function, args
        self.keywords, self.inputs, self.outputs = keywords, inputs, outputs
        self.nbytes, self.files = nbytes, files = baggage
        if files:
            nbytes += sum(file.nbytes for file in files)
        # Its share of a PE's window. Heavy jobs take more, since they are dear to take back.
        self.weight = 1 + outputs + nbytes // _BYTES_PER_WEIGHT
        self.pe = -1
        self.addresses: list[Address] = []  # Its kernel's key, and each of several outputs'.


class Source(Protocol):
    @property
    def backlog(self) -> int:
        """How many jobs could start."""

    def take(self, pe: int, *, steal: bool) -> Job | None:
        """The next job for `pe`; with `steal`, even one that would be better off elsewhere."""

    def put_back(self, jobs: list[Job]) -> None:
        """These were taken, in this order, and have not run."""

    def done(self, job: Job, results: list[Any]) -> None:
        """There is a stored value, or its size, for each address. The source releases those."""

    def failed(self, job: Job, error: HerdsError) -> None: ...

    def lost(self, error: HerdsError) -> None:
        """A PE is gone, with all its keys. Unless this raises, the others carry on."""


def as_raised(error: HerdsError) -> BaseException:
    """What a task itself raised, caused by the error that has its remote traceback."""
    original = error.__cause__
    if original is None or not isinstance(error, TransformError):
        return error
    error.__cause__, original.__cause__ = None, error
    return original
