"""Jobs under the real mpirun of Open MPI and of MPICH."""

import json
import os
import pty
import signal
import sys

import pytest

from benchmarks import hosts
from tests.cluster.leftovers import eventually
from tests.launchers.site import ROOT, WAITING, finish, require

OPEN_MPI, MPICH = "mpirun.openmpi", "mpirun.mpich"

SEATS = """
import json, os, sys, herds
def seat(ctx):
    return ctx.allreduce(ctx.pe), len(os.sched_getaffinity(0)), int(os.environ["OMP_NUM_THREADS"])
print(json.dumps([herds.connect().run(seat), sys.argv[1:], sys.stdin.read()]))
sys.exit(7)
"""
CORES = len(os.sched_getaffinity(0))


def launch(launcher, *arguments):
    require(launcher.split()[0])
    return "herdsctl", "launch", "-n", 2, "--launcher", launcher, *arguments


@pytest.mark.parametrize(
    ("launcher", "cores", "threads"),
    [(OPEN_MPI, CORES, max(1, CORES // 2)), (f"{MPICH} -bind-to hwthread", 1, 1)],
)
def test_a_script_runs_on_fresh_nodes_and_leaves_only_its_status(site, launcher, cores, threads):
    site.write("job.py", SEATS)
    site.write("input", "for the script")
    with (site.directory / "input").open() as stdin:
        output, errors = site.run(*launch(launcher, "job.py", "-n", "a b"), stdin=stdin, status=7)
    assert json.loads(output) == [[[1, cores, threads]] * 2, ["-n", "a b"], "for the script"]
    assert errors == ""
    site.assert_clean()


TWO_JOBS = """
import shlex, subprocess, sys, pathlib
from benchmarks import hosts
addresses, mpirun = hosts.make_hosts(2), hosts.open_mpi(sys.argv[1], pathlib.Path.cwd())
for order, script in (addresses, "define.py"), (addresses[::-1], "fetch.py"):
    launcher = shlex.join([*mpirun, "--host", ",".join(order)])
    options = "--shared-dir=kept", "--interface=eth0", f"--launcher={launcher}"
    subprocess.run(["herdsctl", "launch", *options, script], check=True)
"""
DEFINE = """
import herds, numpy as np
with herds.connect() as cluster:
    cluster.put(("x", 0, 0), np.arange(1 << 18))
    cluster.transform(("sum", 1, 0), np.sum, [("x", 0, 0)])
    cluster.flush()
    herds.inspection.restart(cluster, 1)
"""
FETCH = """
import herds, socket
with herds.connect() as cluster:
    print(cluster.fetch(("sum", 1, 0)), *cluster.run(lambda ctx: socket.gethostname()))
"""


def test_data_survives_a_restart_and_a_job_on_other_hosts(site):
    require(OPEN_MPI)
    site.write("define.py", DEFINE)
    site.write("fetch.py", FETCH)
    command = *hosts.UNSHARE, sys.executable, "-c", TWO_JOBS, OPEN_MPI
    output, _ = site.run(*command, env={"PYTHONPATH": str(ROOT)})
    assert output == f"{sum(range(1 << 18))} host-3 host-2\n"
    site.assert_clean()


@pytest.mark.parametrize("launcher", [OPEN_MPI, MPICH])
def test_one_node_that_cannot_start_ends_the_job(site, launcher):
    job = launch(launcher, "--device=cpu,no_such:Device", "touch", "ran")
    _, errors = site.run(*job, status=1)
    assert "cannot use the device no_such:Device" in errors
    assert "before the nodes were ready" in errors
    assert not (site.directory / "ran").exists()
    site.assert_clean()


def waiting(site, launcher, *prefix, **options):
    site.write("job.py", WAITING)
    job = site.start(*prefix, *launch(launcher, "job.py"), **options)
    assert job.stdout.readline() == "waiting\n"
    return job


def test_ctrl_c_reaches_the_script_once_and_spares_the_nodes(site):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "rb", 0) as stdin:
        job = waiting(site, OPEN_MPI, "setsid", "--ctty", stdin=stdin)
        keys.write(b"\x03")
        output, errors = finish(job, 128 + signal.SIGINT)
    assert output == "nodes at the end: 2\n"
    assert errors.count("KeyboardInterrupt") == 1
    site.assert_clean()


def test_a_node_that_dies_ends_the_script(site):
    job = waiting(site, MPICH)
    next(node for node in site.nodes() if node.environ().get("PMI_RANK") == "1").kill()
    assert "while the script was running" in finish(job, 1)[1]
    site.assert_clean()


def test_nothing_outlives_a_killed_launch(site):
    job = waiting(site, MPICH)
    job.kill()
    finish(job, -signal.SIGKILL)  # The script holds the pipes for as long as it lives.
    eventually(lambda: not site.nodes())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--launcher=no-such", "true"], "no command 'no-such'; name another with --launcher"),
        (["--launcher=false", "missing.py"], "missing.py: No such file"),
        (["--launcher=false", "true"], "the launcher ended with status 1"),
    ],
)
def test_a_job_that_cannot_begin_says_why(site, arguments, cause):
    assert cause in site.run("herdsctl", "launch", *arguments, status=1)[1]
    site.assert_clean()
