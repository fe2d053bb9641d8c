"""One cold start: the time from import to first result, and then the idle children's memory.

Each system is imported inside the timer, so this module imports nothing that they would share.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import time

from benchmarks.harness import Job, check
from benchmarks.rows import NPES

ROWS = {"start-up", "idle-memory"}

_SETTLE_SECONDS = 0.5


@contextlib.contextmanager
def herds_first_result():
    import herds

    with herds.local(NPES) as cluster:
        yield cluster.fetch(cluster.transform(("first", 0, 0), lambda x: x + 1, args=(1,)))


@contextlib.contextmanager
def ray_first_result():
    import ray

    with ray.init(
        address="local", num_cpus=NPES, include_dashboard=False, logging_level=logging.ERROR
    ):
        yield ray.get(ray.remote(lambda x: x + 1).remote(1))


@contextlib.contextmanager
def dask_first_result():
    from distributed import Client

    with Client(n_workers=NPES, threads_per_worker=1, dashboard_address=None) as client:
        yield client.submit(lambda x: x + 1, 1).result()


FIRST_RESULT = {"herds": herds_first_result, "ray": ray_first_result, "dask": dask_first_result}


def children_pss():
    import psutil

    children = psutil.Process().children(recursive=True)
    return sum(child.memory_full_info().pss for child in children if child.status() != "zombie")


def main():
    job = Job.from_command_line()
    start = time.perf_counter()
    with FIRST_RESULT[sys.argv[2]]() as result:
        seconds = time.perf_counter() - start
        check(result == 2)
        job.record("start-up", seconds)
        if sys.platform == "linux":  # Nowhere else has PSS.
            time.sleep(_SETTLE_SECONDS)
            job.record("idle-memory", children_pss())


if __name__ == "__main__":
    main()
