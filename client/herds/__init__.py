"""HERDS: a distributed key-value store whose values are lazy transforms of other keys."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from herds.local import local
from herds_proto.errors import (
    AuthError,
    Cancelled,
    ConfigError,
    CycleError,
    DeviceUnavailable,
    Diverged,
    DuplicateKey,
    HerdsError,
    MissingKey,
    NodeLost,
    OutOfSpace,
    ProgramError,
    Timeout,
    TransformError,
    ValidationFailed,
    VersionMismatch,
)
from herds_proto.keys import Key, KeyRange, Ref

if TYPE_CHECKING:
    from herds import apps, inspection, sparse
    from herds.calls import Context
    from herds.cluster import Cluster, connect
    from herds.indexing import indexed
    from herds.kernel import context
    from herds_proto.blocks import Ragged

# These load NumPy or gRPC. Putting that off lets `local` start its nodes first.
_LAZY = {
    "Cluster": "herds.cluster",
    "Context": "herds.calls",
    "Ragged": "herds_proto.blocks",
    "connect": "herds.cluster",
    "context": "herds.kernel",
    "indexed": "herds.indexing",
}
_LIBRARIES = {"apps", "inspection", "sparse"}

__all__ = [
    "AuthError",
    "Cancelled",
    "Cluster",
    "ConfigError",
    "Context",
    "CycleError",
    "DeviceUnavailable",
    "Diverged",
    "DuplicateKey",
    "HerdsError",
    "Key",
    "KeyRange",
    "MissingKey",
    "NodeLost",
    "OutOfSpace",
    "ProgramError",
    "Ragged",
    "Ref",
    "Timeout",
    "TransformError",
    "ValidationFailed",
    "VersionMismatch",
    "apps",
    "connect",
    "context",
    "indexed",
    "inspection",
    "local",
    "sparse",
]


def __getattr__(name: str) -> Any:
    if name in _LIBRARIES:
        return importlib.import_module(f"herds.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'herds' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
