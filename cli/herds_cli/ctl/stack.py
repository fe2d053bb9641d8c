"""`herdsctl stack`: where users' code is at this moment."""

from __future__ import annotations

import click
import msgspec

from herds_cli.ctl.options import connect_to_look, ranks_argument, reading, wants_json
from herds_cli.ctl.terminal import echo_json, exit_if_partial
from herds_proto.keys import check_pe
from herds_proto.monitoring import ReadStacks, Stack
from herds_proto.notation import printable


@click.command()
@ranks_argument
@reading
def stack(ranks: tuple[int, ...]) -> None:
    """Show where the running kernel and program are, on these ranks or on all.

    \b
    Examples:
      herdsctl stack 3
      herdsctl stack --json
    """
    from herds.session.monitoring import ask

    with connect_to_look() as cluster:
        chosen = [check_pe(rank, cluster.npes) for rank in ranks] or range(cluster.npes)
        answers, missing = ask(cluster._session, dict.fromkeys(chosen, ReadStacks()), list[Stack])
    if wants_json():
        rows = [{"rank": rank, "stacks": stacks} for rank, stacks in answers.items()]
        echo_json({"ranks": msgspec.to_builtins(rows), "missing": sorted(missing)})
    else:
        for rank, stacks in answers.items():
            text = [line for running in stacks for line in _lines(rank, running)]
            click.echo("\n".join(map(printable, text)) or f"Rank {rank} is idle.")
    exit_if_partial(missing)


def _lines(rank: int, running: Stack) -> list[str]:
    subject = f", computing {running.key}" if running.key else ""
    lines = [f"Rank {rank} runs the {running.kind} {running.name}{subject}:"]
    for frame in running.frames:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        lines += [f"    {frame.code}"] if frame.code else []
    return lines if running.frames else [*lines, "  (no Python code of its own)"]
