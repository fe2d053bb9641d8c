"""What `srun` and `mpirun` tell the processes that they start."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from herds_proto.errors import ConfigError

# MPI's come first: inside an allocation, its ranks inherit the Slurm variables of mpirun's helper.
# A batch script has SLURM_PROCID too, but only a step's tasks have SLURM_STEP_NUM_TASKS.
_RANK_AND_SIZE = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Task(NamedTuple):
    rank: int
    size: int


def this_task() -> Task:
    """This process's place in its job."""
    if "PMI_ID" in os.environ and "PMI_RANK" not in os.environ:
        raise ConfigError("MPICH tells its ranks no size with -pmi-port; start it without")
    for names in _RANK_AND_SIZE:
        if all(name in os.environ for name in names):
            rank, size = (os.environ[name] for name in names)
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise ConfigError(f"{names[0]}={rank!r} is not a rank of {names[1]}={size!r}")
            return Task(int(rank), int(size))
    raise ConfigError("give --rank, or start herds-node with srun or mpirun")


def abort_job(status: int) -> None:
    """MPICH leaves the other ranks running when one exits with an error, unless told in PMI."""
    if "MPI_LOCALNRANKS" in os.environ and "PMI_FD" in os.environ:
        with contextlib.suppress(OSError):  # A wrapper has closed it.
            os.write(int(os.environ["PMI_FD"]), f"cmd=abort exitcode={status}\n".encode())


def defaults() -> dict[str, str]:
    """The environment in which a launcher suits nodes. Its own options still win."""
    environment = {
        "SLURM_KILL_BAD_EXIT": "1",  # As mpirun does: one dead node ends the step.
        # Open MPI 4 and 5 would pin each rank, with all of its threads, to one core.
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
    }
    if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
        environment["SRUN_CPUS_PER_TASK"] = cores  # Slurm 22.05's srun ignores its job's.
    return environment
