"""`herdsctl get`, `put`, `delete` and `drop`: read and change single keys."""

from __future__ import annotations

import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import herds
from herds_cli.ctl import formats
from herds_cli.ctl.entries import not_defined
from herds_cli.ctl.options import (
    KEY,
    NAMESPACE,
    SECONDS,
    connect_to_act,
    output_option,
    pe_option,
    peers_option,
    reading,
    wants_json,
)
from herds_cli.ctl.terminal import echo_json
from herds_proto.notation import spell, spell_field

if TYPE_CHECKING:
    from herds import Cluster, Key, KeyRange

_dependents_option = click.option(
    "--dependents",
    is_flag=True,
    help="Also delete all that derives from them. Otherwise that is evaluated first, and stays.",
)


@click.command()
@click.argument("key", type=KEY)
@pe_option
@output_option("Write the value to a .npy or .json file; bytes or text, as they are, to any other.")
@click.option("--wait", is_flag=True, help="Wait for keys that nobody has defined yet.")
@click.option("--timeout", type=SECONDS, help="Give up after so long.")
@reading
def get(
    key: Key | KeyRange, pe: int | None, output: Path | None, wait: bool, timeout: float | None
) -> None:
    """Evaluate a key, and print or save its value.

    A Python object is unpickled here. `describe` tells about a key without doing either.

    \b
    Examples:
      herdsctl get prices,7,0
      herdsctl get prices,0:1000,0 --output prices.npy
      herdsctl get result,0,0 --pe 3 --wait --json
    """
    from herds.sparse.files.saving import replacing

    if output is None:
        value = _fetch(key, pe, wait, timeout)
        if wants_json():
            echo_json({"key": spell(key), "value": formats.plain(value)})
        else:
            click.echo(formats.readable(value))
        return
    with replacing(output) as file:  # Opened first, so that a wrong path costs no evaluation.
        suffix = ".json" if wants_json() else output.suffix.lower()
        formats.save(_fetch(key, pe, wait, timeout), file, suffix)


def _fetch(key: Key | KeyRange, pe: int | None, wait: bool, timeout: float | None) -> Any:
    # What kernels print must not mix with the value.
    with contextlib.redirect_stdout(sys.stderr), connect_to_act() as cluster:
        try:
            return cluster.fetch(key, pe=pe, wait=wait, timeout=timeout)
        except herds.MissingKey as error:
            found = herds.inspection.why(cluster, key, pe=pe).causes
            texts = [not_defined(c.culprit, c.elsewhere) for c in found if c.kind == "undefined"]
            raise herds.MissingKey("\n".join(texts) or str(error)) from error
        except (herds.HerdsError, ValueError):
            raise
        except Exception as error:  # Unpickling can raise anything.
            raise herds.HerdsError(f"the value cannot be loaded here: {error!r}") from error


@click.command()
@click.argument("key", type=KEY)
@click.argument("value", required=False)
@pe_option
@click.option(
    "--file",
    "-f",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="Take the value from a .npy or .json file; from any other, or -, as bytes.",
)
@click.option("--text", is_flag=True, help="Store it as text, whatever it looks like.")
@click.option("--dtype", metavar="DTYPE", help="Store it as a NumPy array of this type.")
@peers_option
def put(
    key: Key | KeyRange,
    value: str | None,
    pe: int | None,
    file: Path | None,
    text: bool,
    dtype: str | None,
) -> None:
    """Define a key by value, durably.

    VALUE is read as JSON if it is that, else as text. A range takes one item for each key.

    \b
    Examples:
      herdsctl put prices,7,0 19.5
      herdsctl put vector,0,0 '[1, 2, 3]' --dtype float32
      herdsctl put rows,0:1000,0 --file rows.npy
      herdsctl put offset,0,0 -1
    """
    stored: Any = value
    if (value is None) == (file is None):
        raise click.UsageError("give either a VALUE or --file")
    if file:
        stored = formats.load(file, as_text=text)
    elif value and not text:
        with contextlib.suppress(ValueError):
            stored = json.loads(value)
    if dtype:
        stored = formats.as_array(stored, dtype)
    with connect_to_act() as cluster:
        cluster.put(key, stored, pe=pe)
    click.echo(f"Stored {spell(key)} as {type(stored).__name__}.")


@click.command()
@click.argument("keys", type=KEY, nargs=-1, required=True, metavar="KEY...")
@pe_option
@_dependents_option
@peers_option
def delete(keys: tuple[Key | KeyRange, ...], pe: int | None, dependents: bool) -> None:
    """Remove keys or ranges of them.

    If a single key among them is not defined, nothing is removed.

    \b
    Examples:
      herdsctl delete prices,7,0 prices,8,0
      herdsctl delete prices,0:1000,0 --dependents
    """
    with connect_to_act() as cluster:
        for key in keys:
            if isinstance(key, herds.Key):
                _require_defined(cluster, key, pe)
        cluster.delete(list(keys), pe=pe, dependents=dependents)
    for key in keys:
        click.echo(f"Deleted {spell(key)}.")


def _require_defined(cluster: Cluster, key: Key, pe: int | None) -> None:
    if not cluster.contains(key, pe=pe):
        found = herds.inspection.describe(cluster, key, pe=pe).found[0]
        raise herds.MissingKey(f"{not_defined(found.entry, found.elsewhere)} Nothing was deleted.")


@click.command()
@click.argument("namespace", type=NAMESPACE)
@_dependents_option
@click.option("--yes", "-y", is_flag=True, help="Do not ask first, as it does at a terminal.")
@peers_option
def drop(namespace: int | str, dependents: bool, yes: bool) -> None:
    """Remove every key of a namespace, on every PE.

    \b
    Examples:
      herdsctl drop scratch
      herdsctl drop prices --dependents --yes
    """
    name = spell_field(namespace)
    if sys.stdin.isatty() and not yes:
        click.confirm(f"Delete every key of {name}?", abort=True, err=True)
    with connect_to_act() as cluster:
        listing = herds.inspection.keys(cluster, namespace)
        if not any(listing) and not listing.missing:
            raise herds.MissingKey(f"the namespace {name} has no keys")
        cluster.drop(namespace, dependents=dependents)
    click.echo(f"Dropped {name}.")
