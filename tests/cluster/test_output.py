"""What kernels and programs print reaches their caller alone, before the call returns."""

import logging
import re
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import herds
from herds import KeyRange
from herds_server.monitoring.outlet import BURST_LINES, LINE_BYTES_MAX
from tests.cluster.signals import Gate, eventually


def say(*words):
    print(*words)
    return 0


def add_one(x):
    return x + 1


def listener(cluster):
    """Another client, and the texts of the lines that it is sent."""
    client, heard = herds.connect(cluster.peers_file), []
    client._session.on_output = lambda output: heard.extend(line.text for line in output.lines)
    return client, heard


def test_prints_are_tagged_and_keep_their_stream(cluster, ns, capsys):
    def kernel():
        print("two\nlines")
        print("oops", file=sys.stderr)
        warnings.warn("mind the gap", stacklevel=1)
        sys.stdout.buffer.write(b"bytes \xff\n")
        print("no line", "break", end="")

    cluster.fetch(cluster.transform((ns, 1, 0), kernel))
    out, err = capsys.readouterr()
    assert out == "[PE 1] two\n[PE 1] lines\n[PE 1] bytes \\xff\n[PE 1] no line break\n"
    assert re.match(r"\[PE 1\] oops\n\[PE 1\] .*UserWarning: mind the gap\n", err)


def test_output_stays_text(cluster, ns, capsys):
    text = "\x1b]0;title\x07\x9b2J\u202eé\ta\r50%\r\n\ud800"
    cluster.fetch(cluster.transform((ns, 0, 0), lambda: print(text)))
    assert capsys.readouterr().out.split("\n") == [
        r"[PE 0] \x1b]0;title\x07\x9b2J\u202eé a",
        "[PE 0] 50%",
        r"[PE 0] \ud800",
        "",
    ]


def test_a_long_line_is_cut(cluster, ns, capsys):
    cluster.fetch(cluster.transform((ns, 0, 0), lambda: print("x" * 10**7)))
    assert capsys.readouterr().out == f"[PE 0] {'x' * LINE_BYTES_MAX} [cut]\n"


def test_log_records_obey_the_callers_levels(cluster, ns, caplog):
    def kernel():
        logging.getLogger("chatty").info("hidden")
        logging.getLogger("model").info("step %d", 7)
        try:
            _ = 1 / 0
        except ZeroDivisionError:
            logging.exception("\x1b[2Jfailed")

    caplog.set_level(logging.INFO, "model")
    cluster.fetch(cluster.transform((ns, 2, 0), kernel))
    step, failed = caplog.records
    assert (step.name, step.levelname, step.message) == ("model", "INFO", "[PE 2] step 7")
    assert (step.pe, step.origin) == (2, f"{ns},2,0")
    assert failed.message.startswith("[PE 2] \\x1b[2Jfailed\n[PE 2] Traceback")


def test_ancestors_on_other_pes_are_heard_once_and_in_order(cluster, ns, capsys):
    def step(*counts):
        print("step", counts[0])
        return counts[0] + 1

    last = cluster.put((ns, 0, 0), 0)
    for i in range(1, 31):
        last = cluster.transform((ns, i, 0), step, [last])
        last = cluster.transform((ns, i, 1), lambda x: x, [last])
    sides = [cluster.transform((ns, pe, 2), add_one, [last]) for pe in range(3)]
    assert cluster.fetch(sides) == [31] * 3
    assert capsys.readouterr().out == "".join(f"[PE {(i + 1) % 3}] step {i}\n" for i in range(30))
    cluster.fetch(sides)
    assert capsys.readouterr().out == ""


def test_a_failed_kernel_is_heard(cluster, ns, capsys):
    failing = cluster.transform((ns, 1, 0), lambda: print("so far", end="") or 1 / 0)
    with pytest.raises(herds.TransformError):
        cluster.fetch(cluster.transform((ns, 2, 0), add_one, [failing]))
    assert capsys.readouterr().out == "[PE 1] so far\n"


def test_each_client_hears_only_its_own(cluster, ns, tmp_path, capsys):
    def ask(name):
        client, heard = listener(cluster)
        with client:
            far = [client.transform((ns, name, i), say, args=(name, i), pe=1) for i in range(20)]
            near = client.transform((ns, name, "near"), lambda *_: 0, [held, *far], pe=0)
            client.fetch(near)
        return heard

    with Gate(tmp_path) as gate, ThreadPoolExecutor() as pool:
        held = cluster.transform((ns, 1, 0), gate.hold)
        cluster.flush()
        first = pool.submit(cluster.fetch, held)
        gate.arrivals.wait()
        heard = [pool.submit(ask, name) for name in "ab"]
        for name in "ab":  # Both clients' kernels will share one plan.
            eventually(lambda n=name: cluster.inspect((ns, n, 19), pe=1).state == "scheduled")
        gate.open()
        first.result()
        assert [h.result() for h in heard] == [[f"{n} {i}" for i in range(20)] for n in "ab"]
    assert capsys.readouterr().out == ""


def test_a_running_kernel_is_heard_from_two_pes_away(cluster, ns, tmp_path):
    client, heard = listener(cluster)
    with client, ThreadPoolExecutor() as pool, Gate(tmp_path) as gate:
        last = client.transform((ns, 0, 0), lambda: say("waiting") or gate.hold() or 0)
        for pe in (1, 2):
            last = client.transform((ns, pe, 0), add_one, [last])
        fetched = pool.submit(client.fetch, last)
        eventually(lambda: heard)
        assert heard == ["waiting"] and not fetched.done()


def test_work_that_starts_before_its_caller_asks(cluster, ns, capsys):
    cluster.transform((ns, 0, "upload"), say)  # Only known code on numbers starts early.
    with cluster.comm_region():
        eager = cluster.transform((ns, 0, 0), say, args=(7,))
        eventually(lambda: cluster.inspect(eager).state == "stored")
    assert capsys.readouterr().out == "[PE 0] 7\n"
    pushed = cluster.transfer_to_remote(cluster.transform((ns, 0, 1), say, args=("pushed",)), 1)
    eventually(lambda: cluster.inspect(pushed).state == "stored")
    cluster.fetch(cluster.transform((ns, 1, 2), add_one, [pushed]))
    assert capsys.readouterr().out == "[PE 0] pushed\n"


def test_maps_replicas_children_threads_and_tasks(cluster, ns, capsys):
    def parent():
        return herds.context().transform((ns, 2, "child"), say, args=("child",), pe=2)

    def threaded():
        thread = threading.Thread(target=say, args=("thread",))
        thread.start()
        thread.join()

    cluster.put(KeyRange(ns, range(3)), list("abc"))
    cluster.fetch(cluster.map(KeyRange(ns, range(3), 1), say, [KeyRange(ns, range(3))]))
    cluster.fetch(cluster.transform((ns, 0, 2), say, args=("vote",), replicas=3, spread=True))
    cluster.fetch(cluster.transform((ns, 0, 3), parent))
    cluster.fetch(cluster.transform((ns, 1, 4), threaded))
    assert sorted(capsys.readouterr().out.splitlines()) == [
        *("[PE 0] a", "[PE 0] vote"),
        *("[PE 1] b", "[PE 1] thread", "[PE 1] vote"),
        *("[PE 2] c", "[PE 2] child", "[PE 2] vote"),
    ]
    with cluster.executor() as executor:
        executor.submit(say, "task").result()
        assert capsys.readouterr().out.endswith("] task\n")


def test_a_program_and_the_kernels_that_it_asks_for(cluster, ns, capsys):
    def program(ctx):
        if ctx.pe == 1:
            print("before")
            ctx.fetch(ctx.transform((ns, 0, 0), say, args=("kernel",), pe=2))
            print("after", end="")
            raise ValueError

    with pytest.raises(herds.ProgramError):
        cluster.run(program)
    assert capsys.readouterr().out == "[PE 1] before\n[PE 2] kernel\n[PE 1] after\n"


def test_a_flood_is_cut_short_and_counted(ns, capsys):
    def check(total, began):
        out, err = capsys.readouterr()
        shown = out.count("\n")
        (dropped,) = re.findall(r"dropped ([\d,]+) lines", err)
        assert shown + int(dropped.replace(",", "")) == total
        assert BURST_LINES <= shown <= BURST_LINES + 100 * (time.monotonic() - began)

    with herds.local(2) as cluster:
        began = time.monotonic()
        far = [cluster.transform((ns, i, 0), say, args=(i,), pe=1) for i in range(5000)]
        cluster.fetch(cluster.transform((ns, 0, 1), lambda *_: 0, far))
        check(5000, began)
        cluster.run(lambda ctx: ctx.pe and len([print(i) for i in range(20_000)]))
        check(20_000, began)


def test_hidden_records_do_not_crowd_out_prints(cluster, ns, capsys):
    def kernel():
        for _ in range(2 * BURST_LINES):
            logging.info("chatter")
        print("news")

    cluster.fetch(cluster.transform((ns, 0, 0), kernel))
    assert capsys.readouterr().out == "[PE 0] news\n"


def test_nothing_gets_into_the_line_of_a_forked_child():
    script = """if True:
        import herds, multiprocessing, os
        def interrupted():
            print("one", end=" ")
            os.write(1, b"other\\n")
            print("line")
        def kernel():
            child = multiprocessing.get_context("fork").Process(target=interrupted)
            child.start()
            child.join()
        with herds.local(1) as cluster:
            cluster.fetch(cluster.transform((0, 0, 0), kernel))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("other\none line\n", "")


def test_a_local_cluster_shows_each_line_once():
    script = """if True:
        import herds, multiprocessing, os
        def kernel():
            print("python")
            child = multiprocessing.get_context("fork").Process(target=print, args=("forked",))
            child.start()
            child.join()
        with herds.local(1) as cluster:
            cluster.fetch(cluster.transform((0, 0, 0), kernel))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (sorted(done.stdout.splitlines()), done.stderr) == (["[PE 0] python", "forked"], "")
