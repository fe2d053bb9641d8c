import gc
import weakref

import numpy as np
import pytest

from herds.program import bulk, loops, traffic
from tests.unit.ranks import run

SIZES = [1, 2, 3, 4, 7]
LENGTHS = [1001, 3001, 6001]  # Shorter than all ranks' indices, than some, and than none.


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(traffic, "_BATCH_BYTES_MAX", 1024)
    monkeypatch.setattr(traffic, "_BACKLOG_BYTES_MAX", 2048)
    monkeypatch.setattr(bulk, "_CHUNK_INDICES", 700)


def random_indices(npes, length):
    """Uniform, none at all, and all alike, in turn."""
    rng = np.random.default_rng(npes)
    forms = [rng.integers(length, size=5000), [], np.full((40, 50), length - 1, np.uint16)]
    return [forms[pe % 3] for pe in range(npes)]


@pytest.mark.parametrize("npes", [*SIZES, 12])
def test_exchange_orders_by_sender_then_position(npes):
    rng = np.random.default_rng(0)
    pes = [rng.integers(max(1, npes - 1), size=3000 * (pe != 1)) for pe in range(npes)]
    values = [rng.random(len(targets)) for targets in pes]
    results = run(npes, lambda ctx: ctx.exchange(pes[ctx.pe], values[ctx.pe], ctx.pe))
    senders = np.repeat(np.arange(npes), [len(targets) for targets in pes])
    for pe, (got_values, got_senders) in enumerate(results):
        mine = np.concatenate(pes) == pe
        assert np.array_equal(got_values, np.concatenate(values)[mine])
        assert np.array_equal(got_senders, senders[mine])


@pytest.mark.parametrize("npes", SIZES)
@pytest.mark.parametrize(("dtype", "row"), [("i8", ()), ("f8", ()), ("c16", ()), ("i2", (3,))])
@pytest.mark.parametrize("length", LENGTHS)
def test_gather_is_fancy_indexing(npes, dtype, row, length):
    whole = np.random.default_rng(1).integers(1000, size=(length, *row)).astype(dtype)
    indices = random_indices(npes, len(whole))
    results = run(npes, lambda ctx: ctx.gather(whole[ctx.pe :: npes].copy(), indices[ctx.pe]))
    for result, wanted in zip(results, indices, strict=True):
        assert result.dtype == whole.dtype
        assert np.array_equal(result, whole[wanted])


@pytest.mark.parametrize("npes", SIZES)
@pytest.mark.parametrize(("dtype", "row"), [("i8", ()), ("f8", ()), (">i4", ()), ("f4", (2,))])
@pytest.mark.parametrize("scalar_parity", [0, 1])
@pytest.mark.parametrize("length", LENGTHS)
def test_scatter_add_is_add_at(npes, dtype, row, scalar_parity, length):
    indices = random_indices(npes, length)
    rng = np.random.default_rng(2)
    values = [
        pe + 2 if pe % 2 == scalar_parity else rng.integers(9, size=np.shape(indices[pe]) + row)
        for pe in range(npes)
    ]
    expected = np.ones((length, *row), dtype)
    for targets, addends in zip(indices, values, strict=True):
        np.add.at(expected, np.asarray(targets, int), addends)

    def program(ctx):
        local = np.ones_like(expected[ctx.pe :: npes])
        ctx.scatter_add(local, indices[ctx.pe], values[ctx.pe])
        assert np.array_equal(local, expected[ctx.pe :: npes])

    run(npes, program)


def test_scatter_add_reads_its_arguments_as_they_were():
    def program(ctx):
        local = np.arange(2000)[::-1].copy()
        ctx.scatter_add(local, local, local)
        return local

    assert np.array_equal(run(1, program)[0], np.full(2000, 1999))


def test_summing_first_changes_no_element_that_is_not_indexed():
    def program(ctx):
        floats, narrow = np.array([-0.0, 1.0]), np.zeros(2, np.int8)
        ctx.scatter_add(floats, [2] * 5, np.inf)
        ctx.scatter_add(narrow, [2] * 300, -1)
        return floats, narrow

    floats, narrow = run(2, program)[0]
    assert np.signbit(floats[0]) and floats.tolist() == [0, np.inf]
    assert narrow.tolist() == [0, -600 + 512]


def test_a_result_is_freed_without_the_cycle_collector():
    def program(ctx):
        return weakref.ref(ctx.gather(np.arange(50), np.arange(20)).base)()

    gc.disable()
    try:
        assert run(2, program) == [None, None]
    finally:
        gc.enable()


def test_a_scalar_index_and_pes_without_elements():
    results = run(3, lambda ctx: ctx.gather(np.array([7])[ctx.pe :: 3], 0))
    assert [(result.shape, int(result)) for result in results] == [((), 7)] * 3


@pytest.mark.parametrize("index", [-1, 10, 11, 12, 2**32 + 1, -(2**63), np.uint64(2**64 - 1)])
@pytest.mark.parametrize("call", ["gather", "scatter_add"])
@pytest.mark.parametrize("count", [1, 20])
def test_indices_out_of_range(call, index, count):
    def program(ctx):
        getattr(ctx, call)(np.zeros(10, int)[ctx.pe :: 3].copy(), [index] * count * (ctx.pe == 1))

    with pytest.raises(IndexError, match=f"index {index} is out of range .* 10 elements"):
        run(3, program)


def test_bad_arguments_raise_at_the_call_and_do_no_harm():
    def program(ctx):
        local = np.zeros(2, int)
        frozen = np.frombuffer(bytes(16), int)
        for error, message, args in [
            (ValueError, "read-only", (frozen, [0])),
            (TypeError, "list", ([0, 0], [0])),
            (TypeError, "integers", (local, [0.0])),
            (TypeError, "integers", (local, [True])),
            (TypeError, "cannot add float64", (local, [0], 0.5)),
            (ValueError, "does not fit", (local, [0], 2**63)),
            (ValueError, "do not fit", (local, [0, 1], [1, 2, 3])),
        ]:
            with pytest.raises(error, match=message):
                ctx.scatter_add(*args)
        ctx.scatter_add(local, [3])
        return local.tolist()

    assert run(2, program) == [[0, 0], [0, 2]]


@pytest.mark.parametrize("npes", [1, 3, 7, 49, 672])
def test_dealing_without_division_is_exact_for_huge_indices(npes):
    around = np.arange(-2 * npes, 2 * npes)
    indices = np.concatenate([around + base for base in (2 * npes, 2**32, 2**50 - 2 * npes)])
    slots, positions = np.empty((2, npes, 13), np.uint64)
    fill, lengths = np.zeros(npes, np.uint64), np.full(npes, 2**50 // npes + 1, np.uint64)
    assert loops.deal(indices, 0, lengths, slots, positions, fill) == (len(indices), -1)
    for pe in range(npes):
        assert np.array_equal(slots[pe, :12] * npes + pe, indices[positions[pe, :12]])


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx, masked: ctx.exchange(0, masked),
        lambda ctx, masked: ctx.gather(masked, [0]),
        lambda ctx, masked: ctx.gather(np.arange(3), masked),
        lambda ctx, masked: ctx.scatter_add(np.arange(3), [0, 1], masked),
    ],
)
def test_a_mask_is_never_dropped_in_silence(call):
    with pytest.raises(TypeError, match="would lose its mask"):
        run(1, lambda ctx: call(ctx, np.ma.array([1, 2], mask=[False, True])))
