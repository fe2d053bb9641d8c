"""What users' code prints, and what one can ask a node about its work."""

from __future__ import annotations

from typing import Literal, TypeAlias

from msgspec import Struct

EVENTS_MAX = 1_000_000  # In one node's recording.

Source: TypeAlias = Literal["stdout", "stderr", "logging", "node"]
Transfer: TypeAlias = Literal["put", "fetched", "sent", "pulled"]  # The last two, between PEs.


class Line(Struct, array_like=True, gc=False):
    """A line of output, or a log record. Its texts hold no control character but line breaks."""

    time: float  # Seconds since 1970.
    pe: int
    source: Source
    origin: str  # The key being computed, or the program's name.
    text: str
    level: int = 0
    logger: str = ""


class Output(Struct, array_like=True):
    lines: list[Line] = []  # msgspec copies it.
    dropped: int = 0  # Lines that were over the rate limit.


# Queries


class Query(Struct, array_like=True, tag=True):
    pass


class TakeSample(Query):
    """Gives a `Sample`."""


class CountWork(Query):
    """Gives the number of kernel calls that are needed and not yet made."""


class ReadLog(Query):
    """Gives a `LogPage` of the last `limit` lines after the end of an earlier one."""

    limit: int
    epoch: int = 0
    after: int = 0


class ReadStacks(Query):
    """Gives a `Stack` for the running kernel, and one for the running program."""


class StartTrace(Query):
    """Records up to `limit` events, until `StopTrace` or the end of the caller's stream."""

    limit: int


class StopTrace(Query):
    """Gives the `Recording`."""


AnyQuery: TypeAlias = TakeSample | CountWork | ReadLog | ReadStacks | StartTrace | StopTrace


# Their answers


class Sample(Struct, frozen=True):
    epoch: int
    uptime_s: float
    keys: int
    queued: int
    waiting: int
    memory_bytes: int
    journal_bytes: int
    # The rest count up from the start of the epoch.
    kernels_run: int
    busy_s: float
    sent_bytes: int
    received_bytes: int
    batches: int
    definitions: int
    credit_wait_s: float
    retries: int
    rejections: int
    mismatches: dict[int, int]  # By the PE that the outvoted replica ran on.
    dropped_lines: int


class LogPage(Struct, frozen=True):
    lines: list[Line]
    skipped: int  # Lines between the place asked for and these.
    epoch: int
    end: int


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str
    code: str


class Stack(Struct, frozen=True):
    kind: Literal["kernel", "program"]
    name: str
    key: str | None
    frames: list[Frame]  # The innermost is last.


class Event(Struct, array_like=True, gc=False):
    kind: Literal["kernel", "program"] | Transfer
    start_ns: int  # Since 1970.
    duration_ns: int = 0
    name: str = ""
    address: bytes = b""
    nbytes: int = 0
    partial: bool = False  # It began before the recording, or outlasted it.


class Recording(Struct, frozen=True):
    events: list[Event]
    dropped: int
