"""herdsctl top, logs, stack and trace, and the metrics port, on nodes that talk over TCP."""

import http.client
import json
import logging
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import herds
from herds import KeyRange
from herds.session.monitoring import ask
from herds_cli.ctl import herdsctl
from herds_proto.monitoring import Line, ReadLog, Sample, StartTrace, TakeSample
from herds_server.monitoring.logbook import Logbook
from tests.cluster.nodes import Nodes, _reserve_port
from tests.cluster.signals import Gate, eventually


class MeteredNodes(Nodes):
    """Rank 0 serves metrics."""

    port = None

    def command(self, rank):
        return super().command(rank) + [f"--metrics-port={self.port}"] * (rank == 0)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with MeteredNodes(tmp_path_factory.mktemp("nodes"), 2, copies=1) as nodes:
        with _reserve_port() as held:
            nodes.port = held.getsockname()[1]
            yield nodes.start().wait_until_ready()


@pytest.fixture
def client(nodes):
    with nodes.connect() as cluster:
        yield cluster


@pytest.fixture
def ctl(nodes):
    def run(*words, code=0):
        line = list(map(str, ["--peers", nodes.peers_file, *words]))
        result = CliRunner().invoke(herdsctl, line, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def background(nodes):
    """Starts herdsctl as a process."""
    processes = []

    def start(*words, stdout=subprocess.PIPE):
        command = [sys.executable, "-m", "herds_cli.ctl", "--peers", nodes.peers_file, *words]
        env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
        processes.append(
            subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=env)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def samples(client):
    return ask(client._session, TakeSample(), Sample, 60)[0]


def read_until(stream, text):
    assert any(text in line for line in stream), f"{text!r} never came"


def test_top_shows_where_the_work_is(client, ctl, ns):
    def work():
        for version in range(10**6):
            client.fetch([client.transform((ns, i, version), int, pe=1) for i in range(50)])
            if stop.is_set():
                return

    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        try:
            while True:  # Until a sample has caught some of it.
                idle, busy = json.loads(ctl("top", "--json", "-n", 0.2).stdout)["ranks"]
                if (busy["transforms_per_s"] and busy["batch_size"]) or working.done():
                    break
        finally:
            stop.set()
    assert (idle["rank"], idle["transforms_per_s"], idle["batch_size"]) == (0, 0, 0)
    assert 1 < busy["batch_size"] <= 50 and 0 < busy["busy"] <= 1
    assert busy["received_bytes_per_s"] > idle["received_bytes_per_s"]


def test_top_blames_the_rank_that_gave_a_wrong_result(ctl):
    def flaky():
        return int(herds.context().host == 1)

    with herds.local(3) as cluster:
        cluster.fetch(cluster.transform((0, 0, 0), flaky, replicas=3, spread=True))
        cluster.fetch(cluster.transform((0, 2, 0), lambda: 1 / herds.context().attempt, retries=1))
        table = ctl("top", "-n", 0.05, "--peers", cluster.peers_file).stdout
    head, *rows = (row.split()[-2:] for row in table.splitlines())
    assert (head, rows) == (["RETRIES", "MISMATCHES"], [["0", "0"], ["0", "1"], ["1", "0"]])


def test_top_redraws_on_a_terminal_until_ctrl_c(background):
    ours, theirs = pty.openpty()
    top = background("top", "-n", "0.05", stdout=theirs)
    os.close(theirs)
    screen = b""
    while screen.count(b"TRANSFORMS/S") < 3:
        screen += os.read(ours, 4096)
    top.send_signal(signal.SIGINT)
    assert top.wait() == 0 and b"\x1b[2K" in screen
    os.close(ours)


def test_large_values_and_waits_for_credit_are_counted(client, ns, tmp_path):
    def program(ctx):
        with ctx.conveyor(lambda column: gate.hold()) as conveyor:
            if ctx.pe == 0:
                conveyor.push(1, np.zeros(2 << 20))

    before = samples(client)
    client.fetch(client.transform((ns, 1, 0), len, [client.put((ns, 0, 0), np.ones(1 << 20))]))
    after = samples(client)
    for moved in (
        after[0].received_bytes - before[0].received_bytes,
        after[0].sent_bytes - before[0].sent_bytes,
        after[1].received_bytes - before[1].received_bytes,
    ):
        assert 8 << 20 < moved < 9 << 20
    with ThreadPoolExecutor() as pool, Gate(tmp_path) as gate:
        running = pool.submit(client.run, program)
        eventually(lambda: samples(client)[0].credit_wait_s > after[0].credit_wait_s + 0.05)
    running.result()
    assert samples(client)[1].credit_wait_s == after[1].credit_wait_s


def test_logs_hold_the_nodes_own_lines_and_users_output(nodes, client, ctl):
    def kernel():
        print("\x1b[2Jhello")
        logging.getLogger("model").warning("careful")

    client.fetch(client.transform(("a\x1b[1mb", 1, 0), kernel))
    text = ctl("logs").stdout
    assert "[PE 0] node INFO: serving 0 keys" in text
    assert r'[PE 1] "a\u001b[1mb",1,0 stdout: \x1b[2Jhello' in text
    (line,) = map(json.loads, ctl("logs", 1, "--tail", 1, "--json").stdout.splitlines())
    assert (line["pe"], line["logger"], line["text"]) == (1, "model", "careful")
    assert r"[PE 1] \x1b[2Jhello" in nodes.log(1)
    assert "PE 7 is out of range" in ctl("logs", 7, code=1).stderr


def test_the_logbook_is_bounded_and_says_what_it_lost():
    logbook = Logbook(0)
    logbook.add(Line(0, 0, "stdout", "", f"{i:1000}") for i in range(10_000))
    page = logbook.read(ReadLog(10**9), epoch=1)
    assert 1000 < len(page.lines) < 2100 and page.skipped + len(page.lines) == 10_000
    assert int(page.lines[-1].text) == 9999
    assert logbook.read(ReadLog(10**9, page.epoch, page.end), epoch=1).lines == []


def test_stack_names_the_key_and_the_line(client, ctl, ns, tmp_path):
    def kernel(x):
        return x == 5 and gate.hold()

    def program(ctx):
        return ctx.pe or gate.hold()

    assert ctl("stack", 1).stdout == "Rank 1 is idle.\n"
    with ThreadPoolExecutor() as pool, Gate(tmp_path) as gate:
        numbers = client.put(KeyRange(ns, range(8)), list(range(8)))
        pool.submit(client.fetch, client.map(KeyRange(ns, range(8), 1), kernel, [numbers]))
        pool.submit(client.run, program)
        gate.arrivals.wait(2)
        text = ctl("stack", 1).stdout
        assert f"kernel, computing {ns},5,1:" in text and "return x == 5 and gate.hold()" in text
        (rank,) = json.loads(ctl("stack", 0, "--json").stdout)["ranks"]
    (running,) = rank["stacks"]
    assert (running["kind"], running["frames"][0]["file"]) == ("program", __file__)
    assert running["frames"][0]["code"] == "return ctx.pe or gate.hold()"


def test_trace_has_kernels_and_transfers_with_their_keys(client, ctl, background, ns, tmp_path):
    def nap(x):
        time.sleep(0.02)
        return x

    tracing = background("trace", "-s", "100", "-o", tmp_path / "t.json")
    read_until(tracing.stderr, "Recording")
    assert "traced by somebody else" in ctl("trace", "-o", tmp_path / "u.json", code=3).stderr
    first = client.transform((ns, 0, 1), nap, [client.put((ns, 0, 0), np.ones(1000))])
    client.fetch(client.transform((ns, 1, 2), len, [first]))
    client.run(lambda ctx: None)
    with ThreadPoolExecutor() as pool, Gate(tmp_path) as gate:
        pool.submit(client.fetch, client.transform((ns, 0, 3), gate.hold))
        gate.arrivals.wait()
        tracing.send_signal(signal.SIGINT)
        assert tracing.wait() == 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    keyed = {(e["cat"], e["args"]["key"]): e for e in events if "key" in e["args"]}
    order = [("put", "0,0"), ("kernel", "0,1"), ("pulled", "0,1"), ("kernel", "1,2")]
    put, napped, pulled, measured = (keyed[kind, f"{ns},{key}"] for kind, key in order)
    assert [names[e["pid"]] for e in (put, napped, pulled, measured)] == ["PE 0"] * 2 + ["PE 1"] * 2
    assert napped["name"].endswith("nap") and napped["dur"] >= 20_000
    assert put["ts"] <= napped["ts"] <= pulled["ts"] - napped["dur"] <= measured["ts"]
    assert pulled["args"]["bytes"] >= 8000 and ("fetched", f"{ns},1,2") in keyed
    assert keyed["kernel", f"{ns},0,3"]["args"]["partial"]
    assert sum(e.get("cat") == "program" for e in events) == 2


def test_a_trace_is_bounded_and_ends_with_its_caller(nodes, client, background, ns, tmp_path):
    with nodes.connect() as deserter:
        assert not ask(deserter._session, StartTrace(10), type(None), 60)[1]
    tracing = background("trace", "-s", "100", "--limit", "10", "-o", tmp_path / "t.json")
    read_until(tracing.stderr, "Recording")
    client.fetch([client.transform((ns, i, 0), int, pe=0) for i in range(100)])
    tracing.send_signal(signal.SIGINT)
    out, err = tracing.communicate()
    assert "Wrote 10 events" in out and err == "Rank 0 dropped 190 events over --limit.\n"


def test_metrics_count_work_and_name_no_key(nodes, client):
    def scrape():
        connection = http.client.HTTPConnection("127.0.0.1", nodes.port)
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
        connection.close()
        families = text_string_to_metric_families(text)
        return text, {sample.name: sample.value for f in families for sample in f.samples}

    _, before = scrape()
    client.fetch([client.transform(("secret", i, 0), int, pe=0) for i in range(25)])
    text, after = scrape()
    assert after["herds_kernels_total"] - before["herds_kernels_total"] == 25
    assert after["herds_keys"] - before["herds_keys"] == 25 and "secret" not in text
    with pytest.raises(ConnectionRefusedError):  # This machine too, but not the default address.
        socket.create_connection(("127.0.0.2", nodes.port))


def test_a_taken_metrics_port_is_named(nodes, tmp_path):
    with Nodes(tmp_path, 1, options=[f"--metrics-port={nodes.port}"]) as other:
        assert other.start().processes[0].wait() == 2
        assert f"cannot serve metrics on 127.0.0.1:{nodes.port}" in other.log(0)


def test_a_missing_rank_is_named_and_followed_when_it_returns(nodes, ctl, background, tmp_path):
    following = background("logs", "-f")
    read_until(following.stdout, "[PE 1] node INFO: serving")
    nodes.kill(1)
    try:
        read_until(following.stderr, "Rank 1 is missing")
        for words, shown in [
            (["top", "-n", 0.05], "\n0 "),
            (["logs"], "[PE 0] node"),
            (["stack"], "Rank 0 is idle"),
            (["trace", "-s", 0, "-o", tmp_path / "t.json"], "Wrote 0 events"),
        ]:
            result = ctl(*words, code=3)
            assert shown in result.stdout and "Rank 1 is missing" in result.stderr
    finally:
        nodes.start(1)
    read_until(following.stdout, "epoch 2")
    following.send_signal(signal.SIGINT)
    following.communicate()
    assert following.returncode == 0
