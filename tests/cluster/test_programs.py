import time

import numpy as np
import pytest

import herds
from herds import apps

MIB = 1 << 20


def test_collectives(cluster):
    def program(ctx):
        ctx.barrier()
        big = ctx.broadcast(np.arange(MIB) if ctx.pe == 2 else None, root=2)
        assert np.array_equal(ctx.allreduce(big), 3 * np.arange(MIB))
        return ctx.allgather(f"pe{ctx.pe}"), ctx.allreduce(ctx.pe, "max")

    assert cluster.run(program) == [(["pe0", "pe1", "pe2"], 2)] * 3


def test_keys_defined_before_a_collective_are_visible_after_it(cluster, ns):
    def program(ctx):
        ctx.put((ns, 0, 0), ctx.pe, pe=(ctx.pe + 1) % 3)
        ctx.barrier()
        first = ctx.fetch((ns, 0, 0))
        with ctx.conveyor(lambda x: ctx.put((ns, 1, 0), int(x[0]), pe=(ctx.pe + 1) % 3)) as c:
            c.push((ctx.pe + 1) % 3, ctx.pe)
        return first, ctx.fetch((ns, 1, 0))

    assert cluster.run(program) == [(2, 1), (0, 2), (1, 0)]


def test_exchange_gather_and_scatter_add(cluster):
    def program(ctx):
        indices = np.random.default_rng(ctx.pe).integers(3000, size=500_000)
        counts = np.zeros(1000, np.int64)
        ctx.scatter_add(counts, indices)
        (mine,) = ctx.exchange(indices % 3, indices // 3)
        assert np.array_equal(np.bincount(mine), counts)
        assert np.array_equal(ctx.gather(-np.arange(ctx.pe, 3000, 3), indices), -indices)
        return int(counts.sum())

    assert sum(cluster.run(program)) == 1_500_000


@pytest.mark.parametrize("via", [2, 1], ids=["directly", "forwarded"])
def test_2_gib_to_a_slow_pe_add_under_128_mib_to_any_node(cluster, via):
    def resident_bytes():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmRSS" in line)

    def program(ctx):
        sizes, resident = [], [resident_bytes()]

        def handler(batch):
            sizes.append(batch.nbytes)
            resident.append(resident_bytes())
            if ctx.pe == 2:
                time.sleep(batch.nbytes / (500 * MIB))
            else:
                conveyor.push(2, batch)

        with ctx.conveyor(handler) as conveyor:
            for _ in range(64 if ctx.pe == 0 else 0):
                conveyor.push(via, np.broadcast_to(1.0, 4 * MIB))
                resident.append(resident_bytes())
        return sum(sizes), max(resident) - resident[0]

    received, growth = zip(*cluster.run(program), strict=True)
    assert received[2] == 2048 * MIB
    assert max(growth) < 128 * MIB


def test_failed_runs_end_on_every_rank_and_leave_nothing_behind(cluster):
    def mismatched(ctx):
        ctx.barrier() if ctx.pe else ctx.allgather(1)

    def returns_early(ctx):
        if ctx.pe != 1:
            ctx.barrier()

    def handler_raises(ctx):
        with ctx.conveyor(lambda batch: 1 // (ctx.pe - 1)) as conveyor:
            conveyor.push(1, np.broadcast_to(1.0, 16 * MIB))

    for program, message in [
        (mismatched, r"rank 0 reached allgather\(\)"),
        (returns_early, "rank 1 reached the end of the program"),
        (handler_raises, "ZeroDivisionError"),
    ]:
        with pytest.raises(herds.ProgramError, match=message):
            cluster.run(program)
        assert cluster.run(lambda ctx: ctx.exchange(0, ctx.pe)[0].tolist()) == [[0, 1, 2], [], []]


def test_randperm_from_a_client_and_in_a_program(cluster):
    perm = apps.randperm(cluster, 1_000_001, seed=1)
    assert perm.dtype == np.int64
    assert np.array_equal(np.sort(perm), np.arange(1_000_001))
    pieces = cluster.run(lambda ctx: apps.randperm(ctx, 1_000_001, seed=1))
    assert np.array_equal(np.concatenate(pieces), perm)
    assert not np.array_equal(apps.randperm(cluster, 1_000_001, seed=2), perm)
