"""Options that many commands share. Each may stand before or after the command's name."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.shell_completion import CompletionItem

import herds
from herds_proto.notation import printable, read_field, read_key, spell

if TYPE_CHECKING:
    from herds import Cluster

Command = TypeVar("Command", bound=Callable[..., Any])

_DEFAULT_PEERS = Path("peers.yaml")
# A refused connection counts at once. A node that accepts and then says nothing still gets 2 s.
_IMPATIENT_S = 0.001
_RESTART_S = 5.0
_COMPLETION_KEYS_MAX = 10_000


class _Seconds(click.ParamType[float]):
    name = "seconds"

    def convert(self, value: Any, param: Any, ctx: click.Context | None) -> float:
        with contextlib.suppress(ValueError):
            if float(value) >= 0:
                return float(value)
        raise click.BadParameter(f"{value!r} is not a number of seconds")


class _Key(click.ParamType[herds.Key | herds.KeyRange]):
    name = "key"

    def convert(self, value: str, param: Any, ctx: click.Context | None) -> Any:
        try:
            return read_key(value)
        except ValueError as error:
            self.fail(printable(str(error)), param, ctx)

    def shell_complete(self, ctx: click.Context, param: Any, incomplete: str) -> list[Any]:
        namespace, comma, _ = incomplete.partition(",")
        try:
            with ctx.scope(cleanup=False), connect_to_look() as cluster:
                entries = herds.inspection.keys(cluster, read_field(namespace) if comma else None)
                names = {spell(e.key) for e in itertools.islice(entries, _COMPLETION_KEYS_MAX)}
        except (herds.HerdsError, click.UsageError, ValueError):
            return []
        # Shells insert a completion as it is, so none may need quoting.
        plain = (name for name in names if name.startswith(incomplete) and '"' not in name)
        return list(map(CompletionItem, sorted(plain)))


SECONDS, KEY, NAMESPACE = _Seconds(), _Key(), click.types.FuncParamType(read_field)


def _remember(ctx: click.Context, option: click.Parameter, value: Any) -> None:
    if value:
        ctx.meta[f"herds.{option.name}"] = value  # All levels of a command line share `meta`.


def _recall(name: str) -> Any:
    return click.get_current_context().meta.get(f"herds.{name}")


def _shared(*names: str, **settings: Any) -> Callable[[Command], Command]:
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
pe_option = click.option(
    "--pe", type=click.IntRange(min=0), metavar="N", help="The key on this PE, not on its home."
)
ranks_argument = click.argument("ranks", nargs=-1, type=int, metavar="[RANK]...")


def output_option(description: str) -> Callable[[Command], Command]:
    file = click.Path(dir_okay=False, readable=False, path_type=Path)
    return click.option("--output", "-o", type=file, help=description)


def wants_json() -> bool:
    return bool(_recall("json"))


def reading(command: Command) -> Command:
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
    if _recall("local"):
        if _recall("peers"):
            raise click.UsageError("give either --local or --peers, not both")
        return herds.local(_recall("local"))
    return herds.connect(peers_file(), node_timeout=node_timeout)


def connect_to_act() -> Cluster:
    """`connect`, for a single read or write: it waits out a node's restart, and no longer."""
    return connect(node_timeout=_RESTART_S)


def connect_to_look() -> Cluster:
    """`connect`, for inspection: a call to a node that is down fails at once.

    Ask with `herds.session.polling.poll`, and end with `terminal.exit_if_partial`.
    """
    return connect(node_timeout=_IMPATIENT_S)
