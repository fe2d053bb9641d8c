"""Values of each kind and size. No two are alike, since HERDS would store those only once."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np


def _bytes(nbytes, seed):
    return seed.to_bytes(8) * (nbytes // 8)


def _array(seed):
    return np.full(16, float(seed))


def _dict(seed):
    return {"id": seed, "name": f"user {seed}", "score": seed / 2, "tags": ["new", "active"]}


@dataclasses.dataclass
class User:
    id: int
    name: str

    def greeting(self):
        return f"Hello, {self.name}"


def _object(seed):
    return User(seed, f"user {seed}")


def _frame(seed):
    import pandas as pd

    ids = np.arange(seed, seed + 1000)
    return pd.DataFrame({"id": ids, "x": ids / 2, "even": ids % 2 == 0})


MAKERS = {
    "8B": functools.partial(_bytes, 8),
    "1KiB": functools.partial(_bytes, 1 << 10),
    "100KiB": functools.partial(_bytes, 100 << 10),
    "10MiB": functools.partial(_bytes, 10 << 20),
    "array": _array,
    "dict": _dict,
    "object": _object,
    "frame": _frame,
}


def make(kind, seed):
    return MAKERS[kind](seed)


def seed_of(value):
    """Reads the value's far end."""
    if isinstance(value, bytes):
        return int.from_bytes(value[-8:])
    if isinstance(value, np.ndarray):
        return int(value[-1])
    if isinstance(value, User):
        return value.id
    return value["id"] if isinstance(value, dict) else int(value["id"].iloc[-1]) - 999


def same(a, b):
    if type(a) is not type(b):
        return False
    return a == b if isinstance(a, bytes | dict | User) else np.array_equal(a, b)
