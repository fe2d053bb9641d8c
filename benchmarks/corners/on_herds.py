from __future__ import annotations

import functools
import itertools
import uuid

import herds
from benchmarks import work
from benchmarks.corners.tasks import Tasks
from benchmarks.harness import check


def fibonacci(n, path):
    if n < 2:
        return n
    ctx = herds.context()
    namespace = ctx.key.namespace
    halves = [
        ctx.transform((namespace, child, 0), fibonacci, args=(m, child), pe=child % ctx.npes)
        for m, child in ((n - 1, 2 * path), (n - 2, 2 * path + 1))
    ]
    return ctx.transform((namespace, path, 1), work.add, halves)


class HerdsTasks(Tasks):
    pace = 10

    def __init__(self, handle):
        super().__init__(handle)
        self._namespace, self._serials, self._deleted = uuid.uuid4().hex[:8], itertools.count(), []

    def __exit__(self, *_):
        check(not any(map(self.handle.contains, self._deleted[:1] + self._deleted[-1:])))
        self.handle.drop(self._namespace)

    def _key(self, near=None):
        serial = next(self._serials)
        return (self._namespace, serial, 0) if near is None else (self._namespace, near, serial + 1)

    def put(self, value):
        return self.handle.put(self._key(), value)

    def put_all(self, values):
        refs = super().put_all(values)
        self.handle.flush()
        return refs

    def submit(self, fn, inputs=(), args=(), near=None):
        return self.handle.transform(self._key(near), fn, inputs, args=args)

    def get(self, refs):
        return self.handle.fetch(refs)

    def delete(self, refs):
        self.handle.delete(refs)
        self._deleted += refs
        refs.clear()

    def submit_outputs(self, fn, count, args):
        return self.handle.transform([self._key() for _ in range(count)], fn, args=args)

    def map_named(self, fn, values, names):
        return [
            self.handle.transform((self._namespace, name, "v1"), fn, args=(value,))
            for value, name in zip(values, names, strict=True)
        ]

    def map_checked(self, fn, values, retries, validate=None):
        return [
            self.handle.transform(self._key(), fn, args=(v,), retries=retries, validate=validate)
            for v in values
        ]

    def complete(self, fn, values):
        with self.handle.comm_region():
            return self.map(fn, values)

    def on_each_worker(self, fn):
        return self.handle.run(lambda ctx: fn())

    def fibonacci(self, n):
        root = self.handle.transform((self._namespace, 1, 0), fibonacci, args=(n, 1))
        return self.handle.fetch(root)

    def connector(self):
        return functools.partial(herds.connect, self.handle.peers_file)
