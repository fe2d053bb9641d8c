"""mpi4py and NumPy: cache-sized chunks, a radix sort by destination, and `Alltoallv`."""

from __future__ import annotations

import numpy as np
from mpi4py import MPI

from benchmarks import work
from benchmarks.harness import Stopwatch, Suite

CHUNK = 1 << 17

suite = Suite()


class Route:
    """One chunk's trip to the ranks in `pes`, and back."""

    def __init__(self, comm, pes):
        self._comm = comm
        self._order = np.argsort(pes, kind="stable")  # A radix sort, for one-byte keys.
        starts = np.searchsorted(pes, np.arange(comm.size, dtype=np.uint8), sorter=self._order)
        self._sent = np.diff(starts, append=len(pes))
        self._received = np.empty_like(self._sent)
        comm.Alltoall(self._sent, self._received)

    def send(self, column):
        arrived = np.empty(self._received.sum(), column.dtype)
        self._comm.Alltoallv([column.take(self._order), self._sent], [arrived, self._received])
        return arrived

    def reply(self, answers, out):
        returned = np.empty_like(out)
        self._comm.Alltoallv([answers, self._received], [returned, self._sent])
        out[self._order] = returned


def chunks(n):
    return (slice(start, min(n, start + CHUNK)) for start in range(0, n, CHUNK))


def locate(comm, indices):
    slots = indices // comm.size
    return Route(comm, (indices - slots * comm.size).astype(np.uint8)), slots  # Faster than %.


def add_ones(comm, counts, indices):
    for chunk in chunks(len(indices)):
        route, slots = locate(comm, indices[chunk])
        np.add.at(counts, route.send(slots), 1)


def read(comm, contents, indices):
    values = np.empty(len(indices), contents.dtype)
    for chunk in chunks(len(indices)):
        route, slots = locate(comm, indices[chunk])
        route.reply(contents.take(route.send(slots)), values[chunk])
    return values


def shuffle(comm, per_pe):
    rng, first, landed = np.random.default_rng(comm.rank), comm.rank * per_pe, []
    for chunk in chunks(per_pe):
        darts = np.arange(first + chunk.start, first + chunk.stop)
        pes = rng.integers(comm.size, size=len(darts), dtype=np.uint8)
        landed.append(Route(comm, pes).send(darts))
    piece = np.concatenate(landed)
    rng.shuffle(piece)
    return piece


def timed(comm, collective, *args):
    """The seconds until every rank has finished, and this rank's result."""
    comm.Barrier()
    with Stopwatch() as clock:
        result = collective(comm, *args)
        comm.Barrier()
    return comm.allreduce(clock.seconds, MPI.MAX), result


@suite.row("scatter_add", work.BULK_PER_PE)
def scatter_add(comm, n, *width):
    table = work.CyclicTable(comm.rank, comm.size, n, *width)
    counts = table.zeros()
    seconds, _ = timed(comm, add_ones, counts, table.indices)
    table.check_counts(counts)
    return seconds


@suite.row("gather", work.BULK_PER_PE)
def gather(comm, n, *width):
    table = work.CyclicTable(comm.rank, comm.size, n, *width)
    seconds, values = timed(comm, read, table.contents(), table.indices)
    table.check_gathered(values)
    return seconds


@suite.row("scatter_add-wide", work.WIDE_PER_PE)
def scatter_add_wide(comm, n):
    return scatter_add(comm, n, work.WIDE_SLOTS_PER_ACCESS)


@suite.row("gather-wide", work.WIDE_PER_PE)
def gather_wide(comm, n):
    return gather(comm, n, work.WIDE_SLOTS_PER_ACCESS)


@suite.row("randperm", work.BULK_PER_PE)
def randperm(comm, per_pe):
    seconds, piece = timed(comm, shuffle, per_pe)
    if pieces := comm.gather(piece):
        work.check_shuffled(pieces, per_pe * comm.size)
    return seconds


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    # A rank that went on alone after a failure would leave the others waiting for ever.
    suite.run(world, records=world.rank == 0, on_failure=lambda: world.Abort(1))
