"""What HERDS, Ray and Dask can all do, in the words that the shared workloads use."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod

from benchmarks.rows import NPES


class Tasks(ABC):
    """One sample's use of a system. The calls that take lists are there for those with batches."""

    pace: float  # Multiplies the sizes, so that every system's samples take about as long.

    def __init__(self, handle):
        self.handle = handle

    def __enter__(self):
        return self

    def __exit__(self, *_):  # noqa: B027
        """Release what the sample has stored, unless dropping the references does."""

    @abstractmethod
    def put(self, value): ...

    @abstractmethod
    def submit(self, fn, inputs=(), args=(), near=None):
        """`fn(*inputs, *args)`. Tasks with the same `near` had best run in the same place."""

    @abstractmethod
    def get(self, refs): ...

    @abstractmethod
    def delete(self, refs):
        """Empties the list, which holds the only references."""

    @abstractmethod
    def submit_outputs(self, fn, count, args):
        """A reference to each of the `count` values that `fn(*args)` returns."""

    @abstractmethod
    def map_checked(self, fn, values, retries, validate=None): ...

    @abstractmethod
    def complete(self, fn, values):
        """`map`, and wait for the tasks but not for their values."""

    @abstractmethod
    def fibonacci(self, n):
        """By a task that starts two more like itself."""

    @abstractmethod
    def connector(self):
        """A picklable function that gives another process a handle on the same cluster."""

    def put_all(self, values):
        """Returns once they are stored."""
        return [self.put(value) for value in values]

    def map(self, fn, values, shared=()):
        """`fn(*shared, value)` for each value."""
        return [self.submit(fn, shared, (value,)) for value in values]

    def map_named(self, fn, values, names):
        return self.map(fn, values)

    def submit_fresh(self, fn):
        """For a callable that is used only this once."""
        return self.submit(fn)

    def on_each_worker(self, fn):
        return self.get([self.submit(fn) for _ in range(NPES)])


@functools.cache
def checking(fn, validate):
    """Where a system has no `validate`, its users raise from the task, which is then retried."""

    def task(value):
        if not validate(result := fn(value)):
            raise ValueError(f"{result} is not valid")
        return result

    return task if validate else fn
