"""`herdsctl launch`: nodes under `srun` or `mpirun`, for as long as one script runs."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from herds_cli.ctl.options import SECONDS
from herds_proto.errors import ConfigError
from herds_proto.sizes import parse_bytes


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="SCRIPT [ARGS]...")
@click.option(
    "-n",
    "--npes",
    type=click.IntRange(min=1),
    help="How many nodes.  [default: the launcher's, such as the job's tasks]",
)
@click.option(
    "--launcher",
    metavar="COMMAND",
    help="With its options.  [default: srun in a Slurm job, else mpirun]",
)
@click.option(
    "--shared-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the cluster there, for later jobs.  [default: a temporary one, in this directory]",
)
@click.option(
    "--data-dir", type=Path, metavar="DIR", help="Keep rank N's data in DIR/rank-N instead."
)
@click.option("--memory-limit", type=parse_bytes, metavar="SIZE", help="For each node, as 8GiB.")
@click.option("--device", metavar="DEVICE", help="As for herds-node.")
@click.option("--interface", metavar="NAME", help="The network between the hosts, such as ib0.")
@click.option("--join-timeout", type=SECONDS, help="How long ranks wait for each other.")
def launch(
    command: tuple[str, ...],
    npes: int | None,
    launcher: str | None,
    shared_dir: Path | None,
    **node: object,
) -> None:
    """Start nodes with srun or mpirun, run a script here, and stop them.

    The script's `herds.connect()` reaches the nodes, and its exit status is passed on. SCRIPT is a
    .py file or any other command.

    \b
    Examples:
      herdsctl launch -n 4 job.py --size 1000
      herdsctl launch --launcher 'srun --nodes 8 --time 10' --shared-dir results job.py
      herdsctl launch herdsctl app triangles edges.txt
    """
    from herds_cli.job import run_job

    if node["data_dir"] and not shared_dir:
        raise click.UsageError("--data-dir outlives the job, so it needs a --shared-dir as well")
    start = shlex.split(launcher or "") or ["srun" if "SLURM_JOB_ID" in os.environ else "mpirun"]
    _require(start[0], "; name another with --launcher")
    if command[0].endswith(".py"):
        Path(command[0]).stat()  # For the plain error, before waiting in any queue.
        command = (sys.executable, *command)
    _require(command[0])
    start += ["-n", str(npes)] if npes else []
    start += [sys.executable, "-P", "-m", "herds_cli.node"]
    start += [f"--{k.replace('_', '-')}={value}" for k, value in node.items() if value is not None]
    with ExitStack() as cleanup:
        if shared_dir is None:
            shared_dir = Path(tempfile.mkdtemp(prefix="herds-job-", dir="."))
            cleanup.callback(shutil.rmtree, shared_dir, ignore_errors=True)
            (shared_dir / "peers.yaml").write_text("copies: 1\n")
            start += ["--scratch", "--quiet"]
        status = run_job(start, shared_dir.absolute(), command)
    raise click.exceptions.Exit(status)


def _require(program: str, remedy: str = "") -> None:
    if not shutil.which(program):
        raise ConfigError(f"there is no command {program!r}{remedy}")
