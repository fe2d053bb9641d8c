"""What a node tells about itself and its keys, without evaluating or loading anything."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from msgspec import Struct

State: TypeAlias = Literal["undefined", "lazy", "waiting", "scheduled", "stored", "failed"]
ListedState: TypeAlias = Literal["lazy", "waiting", "scheduled", "running", "stored", "failed"]
RowState: TypeAlias = Literal[State, "running", "unreachable"]  # The last is a caller's finding.


class KeyInfo(Struct, frozen=True):
    state: State
    kernel: str = ""  # Empty for a key that is defined by value.
    inputs: tuple[Any, ...] = ()  # `Ref`s, which travel as addresses.
    nbytes: int = 0
    error: str = ""


class DeviceStatus(Struct):
    """What a node's accelerator holds and has done. All are zero until it is first used."""

    capacity_bytes: int = 0
    resident_bytes: int = 0
    kernels: int = 0
    uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    evictions: int = 0
    waits: int = 0  # How often the host has waited for kernels, other than in a copy.


class NodeStatus(Struct, frozen=True):
    """The counters start from zero with each epoch."""

    rank: int
    epoch: int  # Grows with each start of this rank.
    keys: int  # A block counts once.
    second_copy: str
    journal_bytes: int
    kernels_run: int
    retries: int
    rejections: int  # Results that `validate` refused.
    mismatches: dict[int, int]  # Outvoted replicas of this node's keys, by the PE they ran on.
    gpu: DeviceStatus


class NodeFacts(Struct, frozen=True):
    """The process that serves a rank."""

    release: str  # Of HERDS.
    python: str
    host: str
    pid: int
    uptime_s: float
    memory_bytes: int  # Resident, and backed by no file.
    memory_limit_bytes: int
    device: str


class Row(Struct, array_like=True, gc=False):
    """A key or a block of keys, in a listing or a graph."""

    address: bytes
    state: RowState
    kernel: str = ""
    inputs: tuple[bytes, ...] = ()
    nbytes: int = 0
    is_view: bool = False  # It has no definition of its own, but is cut from its inputs.


class Page(Struct, array_like=True):
    """Some rows, and what their node was doing."""

    rows: list[Row]
    more: bool
    running: Row | None
    queued: int  # Kernels that have their inputs, with the running one.


class CodeInfo(Struct, frozen=True):
    code: int
    function: str
    nbytes: int
    names: tuple[str, ...]  # As given to `register`.
