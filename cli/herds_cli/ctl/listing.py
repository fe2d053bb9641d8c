"""`herdsctl keys`, `describe` and `transforms`: what the cluster holds, evaluating nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, get_args

import click

import herds
from herds_cli.ctl.entries import as_json, as_line, as_table, not_defined, ranks_of
from herds_cli.ctl.options import KEY, NAMESPACE, connect_to_look, pe_option, reading, wants_json
from herds_cli.ctl.terminal import columns, echo_json, exit_if_partial, json_text, lines, size
from herds_proto.notation import spell
from herds_proto.reports import CodeInfo, ListedState

if TYPE_CHECKING:
    from herds.inspection import Description, Entry

_PRINTED_AT_ONCE = 4096


@click.command()
@click.argument("namespace", type=NAMESPACE, required=False)
@click.option("--pe", type=click.IntRange(min=0), metavar="N", help="Only the keys on this PE.")
@click.option(
    "--state",
    "states",
    type=click.Choice(get_args(ListedState)),
    multiple=True,
    help="Only the keys in this state. Repeat it for several.",
)
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    default=100,
    show_default=True,
    metavar="N",
    help="Rows on a page.",
)
@click.option("--page", type=click.IntRange(min=1), default=1, metavar="N", help="Which page.")
@click.option("--all", "everything", is_flag=True, help="Every page.")
@reading
def keys(
    namespace: int | str | None,
    pe: int | None,
    states: tuple[ListedState, ...],
    limit: int,
    page: int,
    everything: bool,
) -> None:
    """List keys, or those of a namespace, PE by PE.

    A block of a range takes one row.

    \b
    Examples:
      herdsctl keys
      herdsctl keys prices --pe 2 --page 3
      herdsctl keys --state failed --state running --all --json
    """
    with connect_to_look() as cluster:
        listing = herds.inspection.keys(cluster, namespace, pe=pe, states=states)
        entries = iter(listing)
        start = (page - 1) * limit
        shown = entries if everything else itertools.islice(entries, start, start + limit)
        batches = iter(lambda: list(itertools.islice(shown, _PRINTED_AT_ONCE)), [])
        (_list_as_json if wants_json() else _list_as_text)(batches)
        more = next(entries, None) is not None
    if wants_json():
        click.echo(f'"more": {json_text(more)}, "missing": {sorted(listing.missing)}}}')
    elif more:
        click.echo(f"There are more: see --page {page + 1}, or --all.", err=True)
    exit_if_partial(listing.missing)


def _list_as_text(batches: Iterator[list[Entry]]) -> None:
    click.echo(as_table(next(batches, [])))
    for batch in batches:
        click.echo(as_table(batch, headings=False))


def _list_as_json(batches: Iterator[list[Entry]]) -> None:
    """The start of an object, written as it comes so that a long listing takes no memory."""
    click.echo('{"keys": [', nl=False)
    for position, batch in enumerate(batches):
        click.echo(", " * bool(position) + json_text(list(map(as_json, batch)))[1:-1], nl=False)
    click.echo("], ", nl=False)


@click.command()
@click.argument("key", type=KEY)
@pe_option
@reading
def describe(key: herds.Key | herds.KeyRange, pe: int | None) -> None:
    """Show a key's state, size, kernel, inputs and error.

    For a range, or a key of one, it shows the blocks that hold it.

    \b
    Examples:
      herdsctl describe prices,7,0
      herdsctl describe prices,0:1000,0 --json
    """
    with connect_to_look() as cluster:
        result = herds.inspection.describe(cluster, key, pe=pe)
    undefined = [found for found in result.found if found.entry.state == "undefined"]
    if undefined and len(undefined) == len(result.found):
        raise herds.MissingKey(not_defined(undefined[0].entry, undefined[0].elsewhere))
    if wants_json():
        echo_json({"keys": list(map(_json, result.found)), "missing": sorted(result.missing)})
    else:
        click.echo("\n\n".join(map(_text, result.found)))
    exit_if_partial(result.missing)


def _json(found: Description) -> dict[str, Any]:
    inputs = {"inputs": list(map(as_json, found.inputs)), "input_count": found.input_count}
    return as_json(found.entry) | inputs | {"error": found.error}


def _text(found: Description) -> str:
    entry = found.entry
    facts: list[tuple[str, object]] = [
        ("Key:", spell(entry.key)),
        ("PE:", entry.pe),
        ("State:", entry.state),
    ]
    if entry.count != 1:
        facts.append(("Keys:", f"{entry.count:,}"))
    if entry.state == "stored":
        facts.append(("Size:", size(entry.nbytes)))
    if entry.kernel:
        facts += [("Kernel:", entry.kernel), ("Inputs:", f"{found.input_count:,}")]
    text = [columns(facts), *(f"  {as_line(source)}" for source in found.inputs)]
    if hidden := found.input_count - len(found.inputs):
        text.append(f"  ... and {hidden:,} more")
    if found.error:
        text.append(f"Error: {lines(found.error.rstrip())}")
    return "\n".join(text)


@click.command()
@reading
def transforms() -> None:
    """List the functions that the nodes hold, with their names.

    \b
    Examples:
      herdsctl transforms
      herdsctl transforms --json
    """
    with connect_to_look() as cluster:
        result = herds.inspection.transforms(cluster)
    held = sorted(result.pes.items(), key=lambda item: (item[0].function, item[0].code))
    if wants_json():
        shown = [
            {"function": c.function, "names": c.names, "id": _id(c), "nbytes": c.nbytes, "pes": pes}
            for c, pes in held
        ]
        echo_json({"transforms": shown, "missing": sorted(result.missing)})
    else:
        rows = [
            (c.function, ", ".join(c.names) or "-", _id(c), size(c.nbytes), ranks_of(pes))
            for c, pes in held
        ]
        click.echo(columns([("FUNCTION", "NAMES", "ID", "SIZE", "PES"), *rows]))
    exit_if_partial(result.missing)


def _id(info: CodeInfo) -> str:
    return f"{info.code % 2**64:016x}"
