"""Jobs on a real Slurm of one host, whose daemons and files are this module's own."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.leftovers import eventually
from tests.launchers.site import ROOT, WAITING, Site, lacking, require

EXAMPLE = ROOT / "deploy" / "slurm" / "job.sbatch"

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def configuration(isolated):
    require("munged", "slurmctld", "slurmd", "sbatch")
    if os.geteuid():
        lacking("slurmd needs root")
    with tempfile.TemporaryDirectory() as home:  # Short, for the sockets in it.
        admin = Site(Path(home), isolated)
        # Slurm resolves names with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count.
        admin.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        admin.env["SLURM_CONF"] = f"{home}/slurm.conf"
        host = socket.gethostname().partition(".")[0]
        admin.write("slurm.conf", CONFIGURATION.format(host=host, home=home))
        (key := Path(home, "munge.key")).write_bytes(os.urandom(128))
        key.chmod(0o600)
        files = (f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed"))
        try:
            # --force: it wants its socket open to all users, who have no business here.
            admin.start(
                "munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files
            )
            eventually(Path(home, "munge.socket").exists)
            admin.start("slurmctld", "-D", "-L", f"{home}/slurmctld.log", stderr=subprocess.DEVNULL)
            eventually(lambda: "UP" in admin.start("scontrol", "ping").communicate()[0])
            admin.start("slurmd", "-D", "-L", f"{home}/slurmd.log", stderr=subprocess.DEVNULL)
            eventually(lambda: admin.run("sinfo", "--noheader", "--format=%t")[0] == "idle\n")
            yield admin.env["SLURM_CONF"]
        finally:
            admin.close()


@pytest.fixture
def site(site, configuration):
    site.env["SLURM_CONF"] = configuration
    return site


def submit(site, *arguments):
    return site.run("sbatch", "--parsable", "--output=log", EXAMPLE, *arguments)[0].strip()


def ending(site, job):
    """The job's state and exit code, once it is over."""
    eventually(lambda: not site.run("squeue", "--noheader", "--jobs", job)[0])
    facts = dict(f.partition("=")[::2] for f in site.run("scontrol", "show", "job", job)[0].split())
    return facts["JobState"], facts["ExitCode"]


def test_the_example_runs_a_script_on_the_tasks_of_its_job(site):
    site.write(
        "job.py",
        "import os, sys, herds\n"
        "names = 'SLURM_PROCID', 'SLURM_CPUS_PER_TASK', 'SLURM_CPUS_ON_NODE'\n"
        "print(herds.connect().run(lambda ctx: [os.environ[name] for name in names]))\n"
        "sys.exit(int(sys.argv[1]))\n",
    )
    assert ending(site, submit(site, "job.py", 3)) == ("FAILED", "3:0")
    assert (site.directory / "log").read_text() == "[['0', '2', '4'], ['1', '2', '4']]\n"
    site.assert_clean()


def test_scancel_leaves_nothing_but_the_data_for_the_next_allocation(site):
    site.write("job.py", WAITING)
    job, log = submit(site, "--shared-dir=kept", "job.py"), site.directory / "log"
    eventually(lambda: log.exists() and "waiting" in log.read_text())
    site.run("scancel", job)
    assert ending(site, job)[0] == "CANCELLED"
    site.assert_clean()

    launch = "herdsctl", "launch", "--launcher=srun --ntasks 2 --time 5", "--shared-dir=kept"
    assert site.run(*launch, "herdsctl", "get", "before,1,0")[0] == "1\n"
    eventually(lambda: not site.run("squeue", "--noheader")[0])
    site.assert_clean()
