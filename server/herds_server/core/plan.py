"""The one object that the core shares with the evaluator: recipes to run, and their outcomes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec

from herds_proto.errors import Fault
from herds_proto.ops import Transform, Upload
from herds_proto.reports import DeviceStatus
from herds_proto.values import Stored
from herds_server.core.records import Spawning


class Irregular:
    """An outcome that is not simply a value."""


class Bounce(Irregular):
    """An input that was promised is not there, so the recipe did not run."""


class Retry(Irregular):
    """The ballots gave no acceptable result, and attempts are left."""


@dataclass
class Failure(Irregular):
    fault: Fault
    lasting: bool = True  # False if the node is at fault and not the kernel.


@dataclass
class Spawn(Irregular):
    """The kernel defined keys, or returned a `Ref`."""

    record: Spawning
    uploads: list[Upload]


Outcome: TypeAlias = "Stored | Irregular"


class Plan(msgspec.Struct, eq=False):
    """Recipes in an order in which each finds its inputs stored, or made by an earlier one.

    The evaluator appends to `outcomes` and sets `finished`. The core may read both at any time,
    and sets `cancelled` to stop it after the recipe in hand.
    """

    recipes: list[Transform]
    errand: bool  # Only cuts values that exist, and so need not wait for a running kernel.
    outcomes: list[Outcome] = msgspec.field(default_factory=list)
    finished: bool = False
    cancelled: bool = False
    collected: int = 0  # How many outcomes the core has read.
    flush_output: Callable[[], object] | None = None  # Set by a kernel that prints.


@dataclass
class Tally:
    """What the evaluator counts about faults, and about its device."""

    retries: int = 0
    rejections: int = 0
    mismatches: Counter[int] = field(default_factory=Counter)
    gpu: DeviceStatus = field(default_factory=DeviceStatus)
