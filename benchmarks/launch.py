"""Running one system, alone, in processes of its own."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import cold
from benchmarks.harness import Job
from benchmarks.rows import NPES, PES_VARIABLE

_ROOT = Path(__file__).parents[1]
# What each system needs, unless that has its name.
_PACKAGES = {"dask": "distributed", "ideal": "numpy", "mpi": "mpi4py", "pool": "concurrent"}


@dataclasses.dataclass
class Outcome:
    samples: dict[str, list[float | None]] = dataclasses.field(default_factory=dict)
    missing: str | None = None  # What would have to be installed.
    crashed: bool = False

    @property
    def failed(self) -> bool:
        return self.crashed or any(None in samples for samples in self.samples.values())


def measure(
    system: str,
    rows: set[str],
    repeats: int,
    scale: float,
    pes: int = NPES,
    durable: bool = False,
    start: list[str] | None = None,
) -> Outcome:
    """`start` is the command that takes the job, for a system that is not started as usual."""
    if not importlib.util.find_spec(package := _PACKAGES.get(system, system)):
        return Outcome(missing=package)
    if system == "mpi" and not shutil.which("mpiexec"):
        return Outcome(missing="an MPI with mpiexec, such as Open MPI")
    outcome = Outcome()
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "samples.jsonl")
        output.touch()
        job = json.dumps(
            dataclasses.asdict(Job(sorted(rows), repeats, scale, str(output), durable))
        )
        environment = os.environ | {PES_VARIABLE: str(pes)} | _environment(system, Path(scratch))
        # pip compiled the peers as it installed them; a checkout is compiled by its first import.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        for command in [[*start, job]] if start else _commands(system, rows, repeats, pes, job):
            child = subprocess.run(command, cwd=_ROOT, env=environment, stdout=sys.stderr)
            outcome.crashed |= child.returncode != 0
        for row, sample in map(json.loads, output.read_text().splitlines()):
            outcome.samples.setdefault(row, []).append(sample)
    return outcome


def _commands(system: str, rows: set[str], repeats: int, pes: int, job: str) -> list[list[str]]:
    commands = []
    if rows - cold.ROWS:
        launcher = ["mpiexec", "-n", str(pes)] if system == "mpi" else []
        commands.append([*launcher, sys.executable, "-m", f"benchmarks.systems.with_{system}", job])
    if rows & cold.ROWS and system in cold.FIRST_RESULT:
        commands += [[sys.executable, "-m", "benchmarks.cold", job, system]] * repeats
    return commands


def _environment(system: str, scratch: Path) -> dict[str, str]:
    if system == "ray":
        # Even with usage statistics off, Ray asks cloud metadata addresses at start-up unless this
        # file exists; and in cluster mode it finds its own address by routing to a public one.
        (scratch / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        return {
            "HOME": str(scratch),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        }
    if system == "mpi":  # Containers run as root, and may count two threads as one core.
        return {
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
        }
    return {}
