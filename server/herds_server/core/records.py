"""What a node writes to its journal: the definitions that it accepted, and these.

Replay applies each record blindly, so a later one about an address overrides an earlier one.
Tags and fields are part of the journal's format; `docs/journal.md` lists them.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from herds_proto.errors import Fault
from herds_proto.keys import Address, Field
from herds_proto.ops import Evaluate, Name, Op, Put, Refused, Transform, Upload

RECORD_BYTES = 48  # About what a small record takes in the journal.

Nested: TypeAlias = Put | Transform | Evaluate


class Results(Op, tag=80):
    """Values that recipes gave. The files of large ones are neither synced nor copied."""

    values: dict[Address, Any]


class Failed(Op, tag=81):
    address: Address
    fault: Fault


class Spawning(Op, tag=82):
    """A kernel's accepted result, which stays hidden until the keys that it defined exist."""

    address: Address
    value: Any
    forward: Address | None  # Set if the kernel returned a `Ref`.
    definitions: list[Nested]


class Landed(Op, tag=83):
    """The end of a `Spawning`. Its value, if it has one, follows in `Results`."""

    address: Address
    forward: Address | None
    children: list[Address]


class Witnessed(Op, tag=84):
    """These large results have left the node, so recomputing them must give the same."""

    addresses: list[Address]
    # Those that could not be recognized if they came again. Their files are synced and copied.
    kept: tuple[Any, ...] = ()


class Erased(Op, tag=85):
    addresses: list[Address]
    namespaces: tuple[Field, ...] = ()  # By name, so that a full disk has room for any `drop`.


class Mark(Op, tag=86):
    """How far a sender's batches have been applied."""

    sender: bytes
    sequence: int
    refusals: list[Refused]
    uploads: tuple[list[int], list[int]] | None  # Unchanged if `None`.
    leases: tuple[str, ...] = ()


class Gone(Op, tag=87):
    sender: bytes


ShardRecord: TypeAlias = (
    Put | Transform | Upload | Name | Results | Failed | Spawning | Landed | Witnessed | Erased
)
Record: TypeAlias = ShardRecord | Mark | Gone
