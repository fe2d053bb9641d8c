"""Options that many commands share. Each may stand before or after the command's name."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from herds import Cluster


def _remember(ctx: click.Context, option: click.Parameter, value: Any) -> None:
    if value:
        ctx.meta[f"herds.{option.name}"] = value  # All levels of a command line share `meta`.


def _recall(name: str) -> Any:
    return click.get_current_context().meta.get(f"herds.{name}")


def _shared(*names: str, **settings: Any) -> Any:
    return click.option(*names, expose_value=False, callback=_remember, **settings)


peers_option = _shared(
    "--peers",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The cluster's peers.yaml.  [default: $HERDS_PEERS]",
)
local_option = _shared(
    "--local",
    type=click.IntRange(min=1),
    metavar="N",
    help="Start N nodes on this machine, for this command alone.",
)
json_option = _shared("--json", is_flag=True, help="Give the result as JSON.")


def wants_json() -> bool:
    return bool(_recall("json"))


def connect() -> Cluster:
    """The cluster that `--local`, `--peers` or `$HERDS_PEERS` names."""
    import herds

    ctx = click.get_current_context()
    if _recall("local"):
        if _recall("peers"):
            raise click.UsageError("give either --local or --peers, not both", ctx)
        return herds.local(_recall("local"))
    if not (_recall("peers") or os.environ.get("HERDS_PEERS")):
        has_local = any(option.name == "local" for option in ctx.command.params)
        otherwise = ", or start one with --local N" if has_local else ""
        raise click.UsageError(f"name a cluster with --peers FILE or HERDS_PEERS{otherwise}", ctx)
    return herds.connect(_recall("peers"))
