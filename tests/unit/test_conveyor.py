import contextlib
import tracemalloc

import numpy as np
import pytest

from herds.program import traffic
from herds_proto.errors import ProgramError
from tests.unit.ranks import Rank, run

MIB = 1 << 20


@pytest.fixture
def tiny_buffers(monkeypatch):
    """Make a few thousand rows enough to run out of credit."""
    monkeypatch.setattr(traffic, "_BATCH_BYTES_MAX", 512)
    monkeypatch.setattr(traffic, "_BACKLOG_BYTES_MAX", 2048)


def peak_bytes(*args, **options):
    tracemalloc.start()
    try:
        return run(*args, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("npes", [1, 2, 3, 7, 11])
def test_pushes_of_every_form_arrive_once_and_in_order(npes, tiny_buffers):
    def program(ctx):
        rng, sent, got = np.random.default_rng(ctx.pe), [], []
        with ctx.conveyor(lambda *batch: got.append(batch)) as conveyor:
            for _ in range(60 if ctx.pe != 1 else 0):
                rows = rng.choice([0, 1, 1, 1, 3, 50, 900])
                serials = np.arange(len(sent), len(sent) + rows)
                pes = rng.integers(npes, size=rows)
                if rows == 1:
                    conveyor.push(int(pes[0]), ctx.pe, int(serials[0]))
                elif rows and rng.random() < 0.5:
                    pes[:] = pes[0]
                    conveyor.push(pes[0], np.full(rows, ctx.pe), serials)
                else:
                    conveyor.push(pes, ctx.pe, serials)
                sent += pes.tolist()
                serials[:] = pes[:] = -1  # The rows were copied.
        assert all(column.flags.aligned and column.flags.writeable for b in got for column in b)
        return sent, [row for batch in got for row in zip(*batch, strict=True)]

    sent, got = zip(*run(npes, program), strict=True)
    for source in range(npes):
        for target in range(npes):
            expected = [serial for serial, pe in enumerate(sent[source]) if pe == target]
            assert [serial for pe, serial in got[target] if pe == source] == expected


COLUMNS = {
    "structured": np.array([(i, i / 2, b"ab") for i in range(12)], "u1,f8,S3"),
    "padded": np.array([(i, i) for i in range(12)], np.dtype("u1,i8", align=True)),
    "rows": np.arange(72, dtype=np.float32).reshape(12, 2, 3),
    "fortran": np.asfortranarray(np.arange(36).reshape(12, 3)),
    "reversed": np.arange(24, dtype=">i4")[::-2],
    "datetime": np.arange(12).astype("M8[ms]"),
    "text": np.array(list("abcdefghijkl")),
    "no width": np.empty((12, 0)),
    "wider than a letter": np.broadcast_to(np.arange(3.0)[:, None], (3, 600_000)),
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_any_fixed_width_column(column):
    def program(ctx):
        pes, got = np.arange(len(column)) % 2, []
        with ctx.conveyor(got.append) as conveyor:
            if ctx.pe == 0:
                conveyor.push(pes, column)
        assert all(batch.dtype == column.dtype for batch in got)
        assert np.array_equal(np.concatenate(got), column[ctx.pe :: 2])
        (exchanged,) = ctx.exchange(pes, column)
        assert exchanged.dtype == column.dtype
        assert np.array_equal(exchanged, np.concatenate([column[ctx.pe :: 2]] * 2))
        gathered = ctx.gather(column[ctx.pe :: 2], [[2, 1], [0, 1]])
        assert gathered.dtype == column.dtype
        assert np.array_equal(gathered, column[[[2, 1], [0, 1]]])

    run(2, program)


def test_tiny_pushes_are_aggregated_and_own_rows_stay_local():
    def program(ctx):
        got = []
        with ctx.conveyor(lambda i, x: got.append(x.sum())) as conveyor:
            for i in range(20_000):
                conveyor.push(i % 2, i, 0.5)
        return sum(got), ctx.mailbox.letters_sent, ctx.mailbox.bytes_sent

    for total, letters, size in run(2, program):
        assert total == 10_000
        assert letters < 8
        assert size < 10_000 * 16 + 1000


@pytest.mark.parametrize("seed", range(40))
def test_exit_waits_for_chains_of_handler_pushes(seed, tiny_buffers):
    npes, rows, hops = 2 + seed % 4, 400 if seed % 5 == 0 else 1, 9

    def program(ctx):
        rng, ended, inside = np.random.default_rng([seed, ctx.pe]), [], []

        def handler(left):
            assert not inside
            inside.append(True)
            ended.append(np.count_nonzero(left == 0))
            left = left[left > 0] - 1
            conveyor.push(rng.integers(npes, size=len(left)), left)
            inside.clear()

        with ctx.conveyor(handler) as conveyor:
            conveyor.push(rng.integers(npes, size=rows), np.full(rows, hops))
        return sum(ended)

    assert sum(run(npes, program, seed=seed)) == npes * rows


@pytest.mark.parametrize("relays", [0, 1, 2, 3])
@pytest.mark.parametrize("pushes", [1, 4096], ids=["one giant push", "many pushes"])
def test_a_slow_pe_bounds_memory(relays, pushes):
    """Rank 0 pushes 256 MiB, which reaches the last rank through all those between."""
    npes, rows = relays + 2, np.broadcast_to(np.int64(1), 32 * MIB // pushes)

    def program(ctx):
        got = []

        def handler(batch):
            got.append(len(batch))
            if ctx.pe < npes - 1:
                conveyor.push(ctx.pe + 1, batch)

        with ctx.conveyor(handler) as conveyor:
            for _ in range(pushes if ctx.pe == 0 else 0):
                conveyor.push(1, rows)
        return sum(got)

    counts, peak = peak_bytes(npes, program, slow=npes - 1)
    assert counts[-1] == 32 * MIB
    assert peak < 16 * MIB * npes


def test_forwarding_ones_own_rows_to_a_slow_pe_bounds_memory():
    def program(ctx):
        with ctx.conveyor(lambda batch: ctx.pe or conveyor.push(1, batch)) as conveyor:
            conveyor.push(0, np.broadcast_to(1.0, 32 * MIB if ctx.pe == 0 else 0))

    assert peak_bytes(2, program, slow=1)[1] < 32 * MIB


def test_credit_is_shared_out_among_672_pes():
    class Silent:
        """Peers that open the conveyor and then never handle a batch."""

        pe, npes, size = 0, 672, 0

        def send(self, pe, header, buffers=()):
            self.size += sum(buffer.nbytes for buffer in buffers)

        def receive(self, *, block):
            if block:
                raise BlockingIOError

        def publish(self):
            pass

    mailbox = Silent()
    link = Rank(mailbox)._traffic
    channel = link.open(len, lambda: False)
    for pe in range(1, 672):
        with pytest.raises(BlockingIOError):
            for _ in range(100):
                link.send(channel, 0, pe, [np.empty(link.batch_bytes, np.uint8)])
    assert 4 * MIB < mailbox.size < 16 * MIB


@pytest.mark.parametrize("seed", range(5))
def test_collectives_inside_a_conveyor_run_none_of_its_handlers(seed, tiny_buffers):
    def program(ctx):
        got = []
        with ctx.conveyor(got.append) as conveyor:
            for turn in range(ctx.npes):
                if ctx.pe == turn:
                    conveyor.push(np.arange(9000) % 3, np.arange(9000))
                before = len(got)
                assert ctx.allreduce(1) == 3
                assert ctx.gather([ctx.pe], [2, 0]).tolist() == [2, 0]
                assert len(got) == before
        return sorted(np.concatenate(got))

    assert run(3, program, seed=seed) == [sorted([*range(pe, 9000, 3)] * 3) for pe in range(3)]


@pytest.mark.parametrize("seed", range(10))
def test_nested_conveyors_whose_handlers_push_to_each_other(seed, tiny_buffers):
    def program(ctx):
        answers = []

        def on_outer(left):
            answers.append(np.count_nonzero(left == 0))
            if (left := left[left > 0]).size:
                inner.push((ctx.pe + 1) % 3, left.astype(float))

        def on_inner(left):
            outer.push(np.arange(len(left)) % 3, left.astype(int) - 1)

        with ctx.conveyor(on_outer) as outer:
            outer.push(0, np.zeros(3000 * ctx.pe, int))
            with ctx.conveyor(on_inner) as inner:
                inner.push(np.arange(2000) % 3, np.full(2000, 3.0))
        return sum(answers)

    assert sum(run(3, program, seed=seed)) == 9000 + 6000


def test_bad_pushes_raise_at_the_call_and_lose_nothing():
    def program(ctx):
        got = []
        with ctx.conveyor(lambda x: got.extend(x.tolist())) as conveyor:
            conveyor.push(0, 1)
            conveyor.push(0, 2)
            for error, message, args in [
                (ValueError, "PE 2 is out of range", (2, 5)),
                (ValueError, "PE -1 is out of range", (-1, 5)),
                (ValueError, "PE 256 is out of range", ([0, 256], [5, 5])),
                (ValueError, "equally long", ([0, 1], [5])),
                (ValueError, "does not fit", (0, 2**63)),
                (ValueError, "one per row", ([[0]], [5])),
                (TypeError, "integers", ([0.5], [5])),
                (TypeError, "fixed-width", (0, [None])),
                (TypeError, "at least one column", (0,)),
                (TypeError, "float64.*int64", (0, 1.5)),
            ]:
                with pytest.raises(error, match=message):
                    conveyor.push(*args)
            conveyor.push([], [])
            conveyor.push(0, 3)
        with pytest.raises(ValueError, match="has ended"):
            conveyor.push(0, 4)
        return sorted(got)

    assert run(2, program) == [[1, 1, 2, 2, 3, 3], []]


def test_ranks_that_push_different_column_types():
    def program(ctx):
        with ctx.conveyor(len) as conveyor:
            conveyor.push(0, np.ones(3, [np.int32, np.float32][ctx.pe]))

    with pytest.raises(ProgramError, match=r"rank 1 .*float32.* rank 0 .*int32"):
        run(2, program)


def test_a_handler_may_not_call_a_collective():
    def program(ctx):
        with ctx.conveyor(lambda _: ctx.barrier()) as conveyor:
            conveyor.push(0, 1)

    with pytest.raises(ProgramError, match=r"barrier\(\) in a handler"):
        run(2, program)


def fail(*_):
    raise KeyError("boom")


def test_an_exception_in_the_body_does_not_wait_for_the_others():
    def program(ctx):
        with ctx.conveyor(len):
            if ctx.pe == 0:
                fail()
            ctx.barrier()

    with pytest.raises(KeyError):
        run(2, program)


@pytest.mark.parametrize("where", ["body", "handler", "handler, caught inside"])
def test_a_caught_exception_still_fails_the_run(where):
    def program(ctx):
        handler = len if ctx.pe or where == "body" else fail
        with contextlib.suppress(KeyError), ctx.conveyor(handler) as conveyor:
            with contextlib.suppress(KeyError if "inside" in where else ()):
                conveyor.push(0, np.zeros(MIB))
            if ctx.pe == 0 and where == "body":
                fail()

    with pytest.raises(ProgramError, match=r"rank 0 cannot go on.*boom"):
        run(2, program)
