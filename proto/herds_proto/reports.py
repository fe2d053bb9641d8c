"""What a node tells about itself and its keys, without evaluating or loading anything."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from msgspec import Struct

State: TypeAlias = Literal["undefined", "lazy", "waiting", "scheduled", "stored", "failed"]


class KeyInfo(Struct, frozen=True):
    state: State
    kernel: str = ""  # Empty for a key that is defined by value.
    inputs: tuple[Any, ...] = ()  # `Ref`s, which travel as addresses.
    nbytes: int = 0
    error: str = ""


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
