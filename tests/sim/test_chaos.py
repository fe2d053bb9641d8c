"""The promises hold under seeded storms; a seed replays exactly; and the checks can fail."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from herds_server.core import gate
from herds_server.core.senders import Senders
from herds_server.storage import journal
from tests.sim.chaos import POWER_CUTS, run_seed
from tests.sim.workload import STEPS

READS = ("transform", "fetch", "fetch", "fetch") * 5


def test_the_promises_hold():
    totals = sum(map(run_seed, range(150)), Counter())
    assert all(totals[fault] > 5 for fault in (*POWER_CUTS, "vanish"))
    assert totals["acknowledged"] > 2000


def test_a_mended_keys_old_failure_that_takes_the_long_way_fails_no_region():
    assert run_seed(792)["acknowledged"]


def test_a_seed_replays_exactly_whatever_the_hash_seed():
    code = "from tests.sim.chaos import run_seed; print([run_seed(s) for s in range(10)])"
    if "dask" in sys.modules:  # With tblib installed, it changes how exceptions are pickled.
        code = f"import dask; {code}"
    there = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "12345"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert there.stdout.strip() == str([run_seed(seed) for seed in range(10)])


def claim_a_sync_without_making_it(sync):
    sync.mark.store(sync.mark_file)


def journal_a_turn_late(self, turn=gate.Gate.turn):
    """Lets replies out before the records that they depend on, unless somebody needs a sync."""
    records = [] if self.once_durable else self.records.copy()
    del self.records[: len(records)]
    turn(self)
    self.records[:0] = records


def release_at_once(held, position, release=gate._release):
    release(held, float("inf"))


def complaint(seed, steps):
    try:
        run_seed(seed, steps)
    except (Exception, pytest.fail.Exception) as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("broken", "steps", "symptom"),
    [
        ((journal.Sync, "run", claim_a_sync_without_making_it), STEPS, "cannot start|is lost"),
        ((gate.Gate, "turn", journal_a_turn_late), READS, "two values|happened twice"),
        ((gate, "_release", release_at_once), STEPS, "is lost|not defined"),
        ((Senders, "replay", lambda *_: None), STEPS, "already defined|wrong|DuplicateKey"),
    ],
    ids=["no fsync", "replies before records", "no output gate", "resends applied again"],
)
def test_the_checks_catch(monkeypatch, broken, steps, symptom):
    monkeypatch.setattr(*broken)
    assert any(re.search(symptom, complaint(seed, steps)) for seed in range(1000))
