from __future__ import annotations

import functools
import logging

import ray

from benchmarks.corners.tasks import Tasks, checking


@functools.cache
def _remote(fn, **options):
    return ray.remote(**options)(fn) if options else ray.remote(fn)


@ray.remote
def fibonacci(n):
    return n if n < 2 else sum(ray.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))


@ray.remote
def call(fn):
    """Far quicker than exporting each callable as a remote function of its own."""
    return fn()


class RayTasks(Tasks):
    pace = 1

    def put(self, value):
        return ray.put(value)

    def submit(self, fn, inputs=(), args=(), near=None):
        return _remote(fn).remote(*inputs, *args)

    def submit_fresh(self, fn):
        return call.remote(fn)

    def get(self, refs):
        return ray.get(refs)

    def delete(self, refs):
        refs.clear()

    def submit_outputs(self, fn, count, args):
        return _remote(fn, num_returns=count).remote(*args)

    def map_checked(self, fn, values, retries, validate=None):
        task = _remote(checking(fn, validate), max_retries=retries, retry_exceptions=True)
        return [task.remote(value) for value in values]

    def complete(self, fn, values):
        refs = self.map(fn, values)
        ray.wait(refs, num_returns=len(refs), fetch_local=False)
        return refs

    def fibonacci(self, n):
        return ray.get(fibonacci.remote(n))

    def connector(self):
        address = ray.get_runtime_context().gcs_address
        return functools.partial(ray.init, address, logging_level=logging.ERROR)
