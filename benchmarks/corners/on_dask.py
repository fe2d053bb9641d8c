from __future__ import annotations

import functools
import operator
import uuid

import distributed

from benchmarks.corners.tasks import Tasks, checking


def fibonacci(n):
    if n < 2:
        return n
    with distributed.worker_client() as client:
        return sum(client.gather(client.map(fibonacci, [n - 1, n - 2], pure=False)))


class DaskTasks(Tasks):
    pace = 0.25

    def put(self, value):
        return self.put_all([value])[0]

    def put_all(self, values):
        return self.handle.scatter(values, hash=False, direct=True)

    def submit(self, fn, inputs=(), args=(), near=None):
        return self.handle.submit(fn, *inputs, *args, pure=False)

    def map(self, fn, values, shared=(), **options):
        columns = [[ref] * len(values) for ref in shared]
        return self.handle.map(fn, *columns, values, pure=False, **options)

    def get(self, refs):
        return self.handle.gather(refs, direct=True)

    def delete(self, refs):
        refs.clear()

    def submit_outputs(self, fn, count, args):
        return self.map(operator.getitem, range(count), [self.submit(fn, args=args)])

    def map_named(self, fn, values, names):
        prefix = uuid.uuid4().hex[:8]
        return self.map(fn, values, key=[f"{name}-{prefix}" for name in names])

    def map_checked(self, fn, values, retries, validate=None):
        return self.map(checking(fn, validate), values, retries=retries)

    def complete(self, fn, values):
        distributed.wait(refs := self.map(fn, values))
        return refs

    def on_each_worker(self, fn):
        return list(self.handle.run(fn).values())

    def fibonacci(self, n):
        return self.submit(fibonacci, args=(n,)).result()

    def connector(self):
        return functools.partial(distributed.Client, self.handle.scheduler.address)
