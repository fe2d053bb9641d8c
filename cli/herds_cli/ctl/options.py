"""Options that many commands share. Each may stand before or after the command's name."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from herds import Cluster

_DEFAULT_PEERS = Path("peers.yaml")
# A refused connection counts at once. A node that accepts and then says nothing still gets 2 s.
_IMPATIENT_S = 0.001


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
    help="The cluster's peers.yaml.  [default: $HERDS_PEERS, else ./peers.yaml]",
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


def reading(command: Callable[..., Any]) -> Any:
    """The options of every command that reads from a cluster."""
    return peers_option(json_option(command))


def named_peers_file() -> Path:
    """The peers file that is meant, whether or not it exists."""
    return Path(_recall("peers") or os.environ.get("HERDS_PEERS") or _DEFAULT_PEERS)


def peers_file() -> Path:
    path = named_peers_file()
    if path == _DEFAULT_PEERS and not path.exists():
        ctx = click.get_current_context()
        has_local = any(option.name == "local" for option in ctx.command.params)
        otherwise = "start one with --local N" if has_local else "make one with `herdsctl init`"
        message = f"name a cluster with --peers FILE or HERDS_PEERS, or {otherwise}"
        raise click.UsageError(message, ctx)
    return path


def connect(*, node_timeout: float | None = None) -> Cluster:
    """The cluster that `--local`, `--peers` or `$HERDS_PEERS` names."""
    import herds

    if _recall("local"):
        if _recall("peers"):
            raise click.UsageError("give either --local or --peers, not both")
        return herds.local(_recall("local"))
    return herds.connect(peers_file(), node_timeout=node_timeout)


def connect_to_look() -> Cluster:
    """`connect`, for inspection: a call to a node that is down fails at once.

    Ask with `herds.session.polling.poll`, and end with `terminal.exit_if_partial`.
    """
    return connect(node_timeout=_IMPATIENT_S)
