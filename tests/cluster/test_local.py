"""`herds.local` starts anywhere, restarts its nodes, and leaves nothing behind however it ends."""

import contextlib
import os
import signal
import stat
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

import herds
from herds_proto.peers import Peers
from herds_server import allowance
from tests.cluster.signals import eventually
from tests.cluster.test_no_hang import in_barrier, in_conveyor, in_region

KEY = ("x", 1, 0)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Footprint:
    """The processes and directories of a running local cluster."""

    def __init__(self, peers_file, pids):
        self.nodes = [psutil.Process(int(pid)) for pid in pids]
        self.supervisor = self.nodes[0].parent()
        self.socket_dir = Peers.load(peers_file).address(0).path.parent
        self.run_dir = Path(peers_file).parent

    def is_gone(self):
        files_remain = self.run_dir.exists() or self.socket_dir.exists()
        return not files_remain and all(map(is_gone, [self.supervisor, *self.nodes]))


@pytest.fixture
def owner(tmp_path):
    """Run a script, with no `__main__` guard, that starts `cluster` and then does `body`."""
    with contextlib.ExitStack() as stack:

        def start(body):
            script = tmp_path / "owner.py"
            script.write_text(
                "import ctypes, os, sys, time, herds\n"
                "cluster = herds.local(2)\n"
                "print(cluster.peers_file, *cluster.pids, sep='\\t')\n"
                "input()\n" + textwrap.dedent(body)
            )
            process = subprocess.Popen(
                [sys.executable, "-u", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            peers_file, *pids = process.stdout.readline().split("\t")
            footprint = Footprint(peers_file, pids)
            print(file=process.stdin, flush=True)
            return process, footprint

        yield start


def test_nodes_are_private_processes_that_go_at_close():
    with herds.local(2) as cluster:
        footprint = Footprint(cluster.peers_file, cluster.pids)
        assert list(cluster.pids) == cluster.run(lambda ctx: os.getpid())
        assert footprint.supervisor.ppid() == os.getpid()
        assert stat.S_IMODE(footprint.socket_dir.stat().st_mode) == 0o700
    assert footprint.is_gone()
    cluster.close()
    assert cluster.pids == ()


def test_nodes_on_one_host_share_its_cores(monkeypatch):
    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MKL_NUM_THREADS", "7")

    def threads(ctx):
        import numba

        chosen = [int(os.environ[f"{name}_NUM_THREADS"]) for name in ("OPENBLAS", "MKL")]
        return [numba.config.NUMBA_NUM_THREADS, *chosen]

    share = allowance.cores(4)
    with herds.local(4) as cluster:
        assert cluster.run(threads) == [[share, share, 7]] * 4


@pytest.mark.parametrize("where", [in_barrier, in_region, in_conveyor])
def test_a_killed_rank_is_named_and_the_next_run_is_clean(where):
    def program(ctx):
        ctx.barrier()
        where(ctx, lambda: os.kill(os.getpid(), signal.SIGKILL))

    with herds.local(2) as cluster:
        with pytest.raises(herds.NodeLost, match="PE 1"):
            cluster.run(program)
        assert cluster.run(lambda ctx: ctx.exchange(0, ctx.pe)[0].tolist()) == [[0, 1], []]


def test_a_killed_node_is_restarted_with_its_keys():
    with herds.local(2) as cluster:
        cluster.put(KEY, "kept")
        cluster.flush()
        before = cluster.pids
        os.kill(before[1], signal.SIGKILL)
        eventually(lambda: cluster.pids != before)
        assert cluster.fetch(KEY) == "kept"
        assert cluster.pids[0] == before[0]


def test_a_data_dir_is_reopened_but_not_shared_or_resized(tmp_path):
    with herds.local(2, data_dir=tmp_path) as cluster:
        cluster.put(KEY, "kept")
        with pytest.raises(herds.ConfigError, match=f"could not start: .*{tmp_path}"):
            herds.local(2, data_dir=tmp_path)
    for npes in (1, 3):
        with pytest.raises(herds.ConfigError, match=str(tmp_path)):
            herds.local(npes, data_dir=tmp_path)
    with herds.local(2, data_dir=tmp_path) as cluster:
        assert cluster.fetch(KEY) == "kept"


def test_a_frozen_node_with_data_is_ended_at_close(tmp_path):
    with herds.local(1, data_dir=tmp_path) as cluster:
        footprint = Footprint(cluster.peers_file, cluster.pids)
        footprint.nodes[0].suspend()
    assert footprint.is_gone()
    assert (tmp_path / "rank-0").is_dir()


def test_a_failed_start_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (obstacle := tmp_path / "file").touch()
    children = set(psutil.Process().children(recursive=True))
    with pytest.raises(herds.ConfigError, match=f"could not start: .*{obstacle}"):
        herds.local(2, data_dir=obstacle)
    assert list(tmp_path.iterdir()) == [obstacle]
    assert set(psutil.Process().children(recursive=True)) <= children


@pytest.mark.parametrize(
    "arguments", [{"npes": 0}, {"npes": 1.5}, {"memory_limit": "lots"}, {"node_timeout": -1}]
)
def test_malformed_arguments(arguments):
    with pytest.raises((TypeError, ValueError)):
        herds.local(**{"npes": 1} | arguments)


def test_a_long_tmpdir_and_a_working_directory_that_shadows_a_module(tmp_path, monkeypatch):
    (long := tmp_path / ("é %20#" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    (tmp_path / "click.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    with herds.local(1) as cluster:
        footprint = Footprint(cluster.peers_file, cluster.pids)
        assert cluster.fetch(cluster.put(KEY, 7)) == 7
        assert footprint.run_dir.parent == long
    assert footprint.is_gone()


def test_exit_without_close_is_quiet_even_with_a_frozen_node(owner):
    process, footprint = owner("input()")
    footprint.nodes[0].suspend()
    assert process.communicate("\n") == ("", None)
    assert process.returncode == 0
    assert footprint.is_gone()


def test_ctrl_c_leaves_the_cluster_usable(owner):
    process, footprint = owner("""
        pids = cluster.pids
        try:
            print("waiting")
            cluster.fetch(("never", 0, 0), wait=True)
        except KeyboardInterrupt:
            print(cluster.fetch(cluster.put(("x", 0, 0), 7)), cluster.pids == pids)
    """)
    assert process.stdout.readline() == "waiting\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate() == ("7 True\n", None)
    assert footprint.is_gone()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_owner_takes_a_node_that_holds_the_gil(owner, ending):
    process, footprint = owner("""
        def hold_gil():
            os.write(1, b"holding\\n")
            ctypes.PyDLL(None).sleep(1000)
        cluster.fetch(cluster.transform(("x", 0, 0), hold_gil))
    """)
    assert process.stdout.readline().endswith("holding\n")
    footprint.nodes[1].suspend()
    os.killpg(process.pid, ending)
    eventually(footprint.is_gone)


def test_forked_children_neither_stop_nor_prolong_the_cluster(owner):
    process, footprint = owner("""
        if (child := os.fork()) == 0:
            cluster.close()
            sys.exit()
        os.waitpid(child, 0)
        if os.fork() == 0:
            sys.stdin.read()  # Outlives the owner, with its descriptors.
            os._exit(0)
        print("got", cluster.fetch(cluster.put(("x", 0, 0), 7)))
        time.sleep(1000)
    """)
    assert next(line for line in process.stdout if line.startswith("got")) == "got 7\n"
    process.kill()
    eventually(footprint.is_gone)


def test_a_forked_child_is_told_to_connect_anew(owner):
    process, _ = owner("""
        if (child := os.fork()) == 0:
            cluster.fetch(("x", 0, 0))
        os.waitpid(child, 0)
    """)
    assert "HerdsError: a Cluster does not work in a forked process" in process.communicate()[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a parent-death signal")
def test_nodes_do_not_outlive_a_killed_supervisor(owner):
    process, footprint = owner("input()")
    footprint.supervisor.kill()
    eventually(lambda: all(map(is_gone, footprint.nodes)))
    process.communicate("\n")
    assert footprint.is_gone()


def test_nodes_that_keep_their_data_start_without_a_word(tmp_path, capfd):
    with herds.local(2, data_dir=tmp_path) as cluster:
        cluster.put(("x", 0, 0), 1)
    assert capfd.readouterr() == ("", "")
