"""mpi4py as a task farm: rank 0 sends each call to one of the others, and never waits between."""

from __future__ import annotations

from mpi4py import MPI

from benchmarks import work
from benchmarks.harness import Stopwatch, Suite

suite = Suite()


@suite.row("independent", 20_000)
def independent(comm, n):
    workers = [1 + i % (comm.size - 1) for i in range(n)]
    with Stopwatch() as clock:
        for i, worker in enumerate(workers):
            comm.send((work.increment, i), worker)
        values = [comm.recv(source=worker) for worker in workers]
    work.check_increments(values, n)
    return n / clock.seconds


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    if world.rank == 0:
        suite.run(world, on_failure=lambda: world.Abort(1))
        for rank in range(1, world.size):
            world.send(None, rank)
    else:
        while call := world.recv(source=0):
            function, argument = call
            world.send(function(argument), 0)
