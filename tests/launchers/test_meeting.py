"""How ranks learn their places and find each other, whatever started them."""

import os
import subprocess
import sys

import pytest

from herds_cli import launchers
from herds_cli.meeting import Card, Meeting, Roster
from herds_proto.errors import ConfigError
from herds_proto.peers import Peers
from tests.cluster.leftovers import eventually
from tests.launchers.site import finish

STEP = {"SLURM_PROCID": "1", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "2"}

# `herds-node`, but it ends where it would begin to serve, and says how it was set up.
NODE = """
import os, sys, types
def serve(config):
    print(config.peers.address(config.rank), os.environ["OMP_NUM_THREADS"], config.has_own_gpus)
    sys.stdout.flush()
    sys.stdin.read()
sys.modules["herds_server.node"] = types.SimpleNamespace(serve=serve)
from herds_cli.node import main
main()
"""


def rank(site, number, size, *options, env=None, **pipes):
    env = {"PMI_RANK": str(number), "PMI_SIZE": str(size)} | (env or {})
    return site.start(sys.executable, "-c", NODE, "--shared-dir=.", *options, env=env, **pipes)


def job(site, size, *options, status=0):
    ranks = [rank(site, number, size, *options) for number in range(size)]
    return [finish(each, status) for each in ranks]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (STEP, (1, 2)),
        (STEP | {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}, (5, 6)),
        (STEP | {"PMI_RANK": "3", "PMI_SIZE": "4"}, (3, 4)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert launchers.this_task() == expected


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, "give --rank"),  # A batch script's own shell.
        (STEP | {"PMI_ID": "3"}, "-pmi-port"),
        ({"PMI_RANK": "4", "PMI_SIZE": "4"}, "not a rank of"),
    ],
)
def test_no_rank_is_guessed(monkeypatch, environment, cause):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(ConfigError, match=cause):
        launchers.this_task()


def test_ranks_share_only_the_cores_and_gpus_that_others_can_use_too():
    seats = [("a", {0, 1}, "0"), ("a", {1, 2}, "0"), ("a", {4, 5}, "1"), ("b", {0, 1}, "0")]
    roster = Roster({r: Card("", "", *seat, has_data=False) for r, seat in enumerate(seats)})
    assert [roster.sharing_cores(r) for r in range(4)] == [2, 2, 1, 1]
    assert [roster.has_own_gpus(r) for r in range(4)] == [False, False, True, True]


def test_an_earlier_job_leaves_its_settings_and_no_addresses(site):
    site.write("peers.yaml", "\ufeff# Ours\r\nnode_timeout: 7")
    assert [output.split()[2] for output, _ in job(site, 2)] == ["False", "False"]
    card = site.directory / ".herds" / "meeting" / "1.card"
    for first, second in (0, 1), (1, 0):
        stale, dealt = card.read_bytes(), {"SLURM_GPUS_PER_TASK": "1"}
        ranks = {first: rank(site, first, 2, env=dealt)}
        eventually(lambda stale=stale: not card.exists() or card.read_bytes() != stale)
        ranks[second] = rank(site, second, 2, env=dealt)
        addresses, _, own_gpus = zip(*(finish(ranks[r], 0)[0].split() for r in (0, 1)), strict=True)
        peers = Peers.load(site.directory / "peers.yaml")
        assert (peers.addresses, peers.node_timeout, own_gpus) == (addresses, 7, ("True", "True"))


def test_a_rank_that_never_shows_up_is_named(site):
    patient = rank(site, 2, 4)
    eventually((site.directory / ".herds" / "meeting" / "2.card").exists)
    for each in rank(site, 0, 4, "--join-timeout=1"), patient:
        assert "of 4 ranks, 1, 3 did not show up" in finish(each, 2)[1]
    assert "of 2 ranks, 0 did not" in finish(rank(site, 1, 2, "--join-timeout=0.01"), 2)[1]
    assert not (site.directory / "peers.yaml").exists()


def test_a_job_that_would_miss_the_data_is_refused(site):
    job(site, 2)
    before = (site.directory / "peers.yaml").read_text()
    assert "has 2 nodes, but this job has 1" in job(site, 1, status=2)[0][1]
    for _, errors in job(site, 2, "--data-dir=elsewhere", status=2):
        assert "finds none of the data that earlier jobs left it" in errors
    assert (site.directory / "peers.yaml").read_text() == before


def test_a_second_job_leaves_a_running_one_alone(site):
    running = rank(site, 0, 1, stdin=subprocess.PIPE)
    assert running.stdout.readline()
    before = Meeting(site.directory).roster()
    assert "rank 0 of another job is running" in job(site, 1, status=2)[0][1]
    assert Meeting(site.directory).roster() == before


@pytest.mark.parametrize(
    ("content", "option", "cause"),
    [
        ("peers:\n  - a:1\n", "--interface=lo", "lists nodes by hand"),
        ("# Mine\ncopies: 3\n", "--interface=lo", "peers.yaml: line 2: copies must be 1 or 2"),
        ("", "--interface=ib0", "no IPv4 address on 'ib0'; it has lo"),
    ],
)
def test_bad_input_is_named_and_kept(site, content, option, cause):
    site.write("peers.yaml", content)
    assert cause in job(site, 1, option, status=2)[0][1]
    assert (site.directory / "peers.yaml").read_text() == content


def test_a_peers_file_must_fit_the_job(site):
    site.write("peers.yaml", "peers: [localhost:1, localhost:2, localhost:3]")
    _, errors = site.run("herds-node", "--peers=peers.yaml", env=STEP, status=2)
    assert "lists 3 nodes, but this job has 2" in errors
