import contextlib
import functools
import itertools
import math
import tracemalloc

import numpy as np
import pytest

from herds_proto.errors import ProgramError
from tests.unit.ranks import run

SIZES = [1, 2, 3, 4, 7]


@pytest.mark.parametrize("npes", SIZES)
def test_barrier_waits_for_every_rank(npes):
    arrived = []

    def program(ctx):
        arrived.append(ctx.pe)
        ctx.barrier()
        return len(arrived)

    assert run(npes, program, slow=npes - 1) == [npes] * npes


@pytest.mark.parametrize("npes", SIZES)
def test_broadcast_from_each_root_and_allgather(npes):
    def program(ctx):
        pe = ctx.pe
        roots = [ctx.broadcast({"from": pe}, root) for root in range(npes)]
        return roots, ctx.allgather(lambda: pe)

    for roots, functions in run(npes, program):
        assert roots == [{"from": pe} for pe in range(npes)]
        assert [function() for function in functions] == list(range(npes))


@pytest.mark.parametrize("npes", [1, 3])
def test_results_are_private_copies(npes):
    def program(ctx):
        x = np.zeros(3)
        for result in ctx.broadcast(x), ctx.allgather(x)[ctx.pe], ctx.allreduce(x):
            result += 1
        return x.tolist()

    assert run(npes, program) == [[0, 0, 0]] * npes


@pytest.mark.parametrize("npes", SIZES)
@pytest.mark.parametrize("length", [0, 5, 200_000])
def test_alltoall_sends_each_parcel_to_its_rank_alone(npes, length):
    def parcel(source, target):
        numbers = np.arange(length) + 10 * source + target
        return f"for {target}", numbers, numbers[:9:2], np.eye(3, 2, source, order="F")

    def program(ctx):
        for source, got in enumerate(ctx.alltoall([parcel(ctx.pe, pe) for pe in range(npes)])):
            assert all(map(np.array_equal, got, parcel(source, ctx.pe)))
            assert all(array.flags.aligned and array.flags.writeable for array in got[1:])
        return ctx.mailbox.bytes_sent

    assert max(run(npes, program, slow=0)) <= (npes - 1) * (8 * length + 1000)


def test_values_larger_than_a_letter():
    big = np.arange(700_001)

    def program(ctx):
        assert np.array_equal(ctx.broadcast(big if ctx.pe == 2 else None, root=2), big)
        return [int(x[-1]) for x in ctx.allgather(big[: 1 + 175_000 * ctx.pe])]

    assert run(5, program) == [[0, 175_000, 350_000, 525_000, 700_000]] * 5


@pytest.mark.parametrize("npes", SIZES)
@pytest.mark.parametrize("shape", [(), (5,), (301, 211)])
@pytest.mark.parametrize(
    ("op", "ufunc"), [("sum", np.add), ("min", np.minimum), ("max", np.maximum)]
)
def test_allreduce_folds_in_rank_order(npes, shape, op, ufunc):
    rng = np.random.default_rng(1)
    values = [rng.normal(size=shape) * 10.0 ** rng.integers(-8, 8, shape) for _ in range(npes)]
    expected = functools.reduce(ufunc, values)
    for result in run(npes, lambda ctx: ctx.allreduce(values[ctx.pe], op)):
        assert result.shape == shape
        assert result.tobytes() == expected.tobytes()


def test_allreduce_of_python_numbers_and_booleans():
    def program(ctx):
        assert ctx.allreduce(2**70 + ctx.pe) == 3 * 2**70 + 3
        assert ctx.allreduce(np.array([True, ctx.pe == 1])).tolist() == [3, 1]
        assert math.isnan(ctx.allreduce([1.0, math.nan, 0.0][ctx.pe], "min"))
        return ctx.allreduce(ctx.pe, "max")

    assert run(3, program) == [2, 2, 2]


def test_allreduce_memory_does_not_grow_with_the_ranks():
    npes, x = 16, np.ones(1 << 17)
    tracemalloc.start()
    try:
        run(npes, lambda ctx: ctx.allreduce(x)[0])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak / npes < 6 * x.nbytes


@pytest.mark.parametrize(("npes", "letters"), [(1, 0), (2, 1), (7, 3), (16, 4)])
def test_rounds_are_logarithmic_and_each_call_publishes(npes, letters):
    def program(ctx):
        ctx.barrier(), ctx.broadcast(1), ctx.allgather(1), ctx.allreduce(1)
        return ctx.mailbox.letters_sent, ctx.mailbox.publishes

    assert run(npes, program) == [(4 * letters, 4)] * npes


def push_a_lot(ctx):
    with ctx.conveyor(len) as conveyor:
        conveyor.push(np.arange(1 << 21) % ctx.npes, np.zeros(1 << 21))


CALLS = {
    r"barrier\(\)": lambda ctx: ctx.barrier(),
    r"broadcast\(root=0\)": lambda ctx: ctx.broadcast(1),
    r"broadcast\(root=1\)": lambda ctx: ctx.broadcast(1, 1),
    r"allgather\(\)": lambda ctx: ctx.allgather(1),
    r"alltoall\(\)": lambda ctx: ctx.alltoall([1] * ctx.npes),
    r"op='sum'\)": lambda ctx: ctx.allreduce(1),
    r"op='max'\)": lambda ctx: ctx.allreduce(1, "max"),
    r"shape=\(99999,\)": lambda ctx: ctx.allreduce(np.ones(99999)),
    r"conveyor\(\)": push_a_lot,
    r"exchange\(int64\)": lambda ctx: ctx.exchange([0], [1]),
    r"exchange\(float64\)": lambda ctx: ctx.exchange([0], [1.0]),
    r"gather\(float64\)": lambda ctx: ctx.gather(np.ones(1), [0]),
    r"scatter_add\(float64\)": lambda ctx: ctx.scatter_add(np.ones(1), [0]),
    r"comm_region": lambda ctx: ctx.agree("comm_region", 1),
    r"the end of the program": lambda ctx: None,
}


@pytest.mark.parametrize("npes", [2, 5])
def test_any_two_different_calls_are_an_error_that_names_both(npes):
    def program(ctx, odd_rank, odd, usual):
        CALLS[odd if ctx.pe == odd_rank else usual](ctx)

    for seed, (odd, usual) in enumerate(itertools.permutations(CALLS, 2)):
        with pytest.raises(ProgramError, match=rf"(?=.*rank {seed % npes} )(?=.*{odd}).*{usual}"):
            run(npes, program, seed % npes, odd, usual, seed=seed)


def test_a_caught_mismatch_still_fails_the_run():
    def program(ctx):
        with contextlib.suppress(ProgramError):
            ctx.barrier() if ctx.pe else ctx.allgather(1)

    with pytest.raises(ProgramError, match="cannot go on"):
        run(3, program)


def test_bad_arguments_raise_at_the_call_and_do_no_harm():
    def program(ctx):
        with pytest.raises(ValueError, match="root 2"):
            ctx.broadcast(1, root=2)
        with pytest.raises(ValueError, match="mean"):
            ctx.allreduce(1, "mean")
        with pytest.raises(ValueError, match="each of 2 PEs, not 1"):
            ctx.alltoall([1])
        with pytest.raises(TypeError, match="list"):
            ctx.allreduce([1])
        return ctx.allreduce(1)

    assert run(2, program) == [2, 2]
