"""`herdsctl run` and `cancel`: start work, and stop it."""

from __future__ import annotations

import ast
import contextlib
import os
import runpy
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import herds
from herds_cli.ctl import formats
from herds_cli.ctl.options import (
    KEY,
    SECONDS,
    connect,
    connect_to_look,
    local_option,
    pe_option,
    peers_option,
    reading,
    wants_json,
)
from herds_cli.ctl.terminal import counted, echo_json, exit_if_partial


@click.command()
@click.argument("target", type=click.Path(), metavar="SCRIPT[:FUNCTION]")
@click.argument("args", nargs=-1)
@click.option("--timeout", type=SECONDS, help="Stop it after so long.")
@local_option
@reading
def run(target: str, args: tuple[str, ...], timeout: float | None) -> None:
    """Run a program on every PE, and print the results by rank.

    It calls FUNCTION(ctx, *ARGS), by default `main(ctx)`, with ARGS as text. A script without
    that runs once, here, and its `herds.connect()` reaches the cluster.

    \b
    Examples:
      herdsctl run histogram.py:count 1000000
      herdsctl run job.py --local 4 -- --verbose
    """
    script, function = Path(target), ""
    if not script.is_file() and ":" in target:
        path, _, function = target.rpartition(":")
        script = Path(path)
    if not function and not _has_program(script):
        raise click.exceptions.Exit(_run_here(script, args, timeout))
    with contextlib.redirect_stdout(sys.stderr if wants_json() else sys.stdout):
        program = _load(script, function or "main")
        with connect() as cluster:
            results = cluster.run(program, *args, timeout=timeout)
    if wants_json():
        echo_json({"results": formats.plain(results)})
        return
    for rank, result in enumerate(results):
        if result is not None:
            click.echo(f"Rank {rank}: {formats.readable(result)}")


def _has_program(script: Path) -> bool:
    """Whether it defines `main(ctx, ...)`. Reading it, unlike importing it, runs nothing."""
    try:
        statements = ast.parse(script.read_bytes(), script).body
    except SyntaxError as error:
        raise ValueError(f"{script}, line {error.lineno}: {error.msg}") from None
    mains = [s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "main"]
    return any(first.arg == "ctx" for main in mains for first in main.args.args[:1])


def _run_here(script: Path, args: tuple[str, ...], timeout: float | None) -> int:
    with connect() as cluster:
        environment = os.environ | {"HERDS_PEERS": str(cluster.peers_file)}
        command = [sys.executable, "--", str(script), *args]
        try:
            status = subprocess.call(command, env=environment, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise herds.Timeout(f"{script} was stopped after {timeout:g} s") from None
    return status if status >= 0 else 128 - status  # As a shell reports a signal.


def _load(script: Path, function: str) -> Callable[..., Any]:
    script.stat()  # For the plain error, if there is no such file.
    sys.path.insert(0, str(script.resolve().parent))  # As Python does, for the modules beside it.
    try:
        names = runpy.run_path(str(script))
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(script)]
        where = f"{script}, line {frames[-1].lineno}," if frames else script
        raise ValueError(f"{where} raised {type(error).__name__}: {error}") from None
    program: Callable[..., Any] | None = names.get(function)
    if not callable(program):
        raise ValueError(f"{script} defines no function {function!r}")
    return program


@click.command()
@click.argument("keys", type=KEY, nargs=-1, metavar="[KEY]...")
@pe_option
@click.option("--program", is_flag=True, help="Stop the program that is running.")
@click.option("--all", "everything", is_flag=True, help="Stop the program and the work on any key.")
@peers_option
def cancel(
    keys: tuple[herds.Key | herds.KeyRange, ...], pe: int | None, program: bool, everything: bool
) -> None:
    """Stop the work on keys, or the running program.

    Whoever waits for it gets herds.Cancelled. The keys stay defined, and asking again resumes.

    \b
    Examples:
      herdsctl cancel model,0,12
      herdsctl cancel --program
      herdsctl cancel --all
    """
    if bool(keys or program) == everything:
        raise click.UsageError("give keys or --program, or else --all")
    missing = {}
    with connect_to_look() as cluster:
        if program or everything:
            outcome = herds.inspection.cancel_program(cluster)
            click.echo("Cancelled the program." if outcome.count else "No program is running.")
            missing = outcome.missing
        if keys or everything:
            outcome = herds.inspection.cancel(cluster, keys or None, pe=pe)
            click.echo(f"Cancelled the work on {counted(outcome.count, 'key')}.")
            missing |= outcome.missing
    exit_if_partial(missing)
