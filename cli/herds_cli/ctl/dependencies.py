"""`herdsctl graph` and `why`: what a key depends on, and what holds it up."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import herds
from herds_cli.ctl import drawing
from herds_cli.ctl.entries import as_json, as_line, name, not_defined
from herds_cli.ctl.options import (
    KEY,
    connect_to_look,
    output_option,
    pe_option,
    reading,
    wants_json,
)
from herds_cli.ctl.terminal import counted, echo_json, exit_if_partial, json_text, lines
from herds_proto.notation import printable

if TYPE_CHECKING:
    from herds import Key, KeyRange
    from herds.inspection import Cause, Explanation, Graph


def _graph_json(graph: Graph) -> str:
    boxes = [{"id": n, **dataclasses.asdict(box)} for n, box in enumerate(graph.boxes)]
    shown = {"boxes": boxes, "roots": graph.roots, "is_complete": graph.is_complete}
    return json_text(shown | {"missing": sorted(graph.missing)})


_FORMATS = {
    "tree": drawing.tree,
    "dot": drawing.dot,
    "mermaid": drawing.mermaid,
    "svg": drawing.svg,
    "json": _graph_json,
}
_SUFFIXES = {".dot": "dot", ".gv": "dot", ".mmd": "mermaid", ".svg": "svg", ".json": "json"}
_SUFFIXES |= dict.fromkeys((".txt", ""), "tree")

_limit_option = click.option(
    "--limit",
    type=click.IntRange(min=1),
    default=2_000_000,
    show_default=True,
    metavar="N",
    help="Look at no more than N keys and blocks.",
)


@click.command()
@click.argument("key", type=KEY)
@pe_option
@click.option(
    "--format",
    "form",
    type=click.Choice(list(_FORMATS)),
    help="svg needs Graphviz.  [default: by the output's suffix, else tree]",
)
@output_option("Write it to this file.")
@click.option(
    "--boxes",
    type=click.IntRange(min=1),
    default=30,
    show_default=True,
    metavar="N",
    help="Gather like keys until about N boxes remain.",
)
@_limit_option
@reading
def graph(
    key: Key | KeyRange, pe: int | None, form: str | None, output: Path | None, **sizes: int
) -> None:
    """Draw what a key depends on, across PEs.

    \b
    Examples:
      herdsctl graph total,0,0
      herdsctl graph total,0,0 --output graph.svg
      herdsctl graph total,0,0 --format dot | dot -Tpng > graph.png
    """
    form = "json" if wants_json() else form or _implied_format(output)
    with connect_to_look() as cluster:
        found = herds.inspection.graph(cluster, key, pe=pe, **sizes)
    text = _FORMATS[form](found)
    if output:
        output.write_text(click.unstyle(text) + "\n", encoding="utf-8")
    else:
        click.echo(text)
    if not found.is_complete:
        click.echo("The graph goes on: raise --limit to see the rest.", err=True)
    exit_if_partial(found.missing)


def _implied_format(output: Path | None) -> str:
    suffix = output.suffix.lower() if output else ""
    if suffix not in _SUFFIXES:
        known = ", ".join(filter(None, _SUFFIXES))
        raise click.UsageError(f"give --format, or an output that ends in one of {known}")
    return _SUFFIXES[suffix]


@click.command()
@click.argument("key", type=KEY)
@pe_option
@_limit_option
@reading
def why(key: Key | KeyRange, pe: int | None, limit: int) -> None:
    """Say what a key waits for or failed on, down to the root cause.

    \b
    Examples:
      herdsctl why total,0,0
      herdsctl why total,0,0 --json | jq '.causes[0].kind'
    """
    with connect_to_look() as cluster:
        found = herds.inspection.why(cluster, key, pe=pe, limit=limit)
    if wants_json():
        echo_json(
            as_json(found.subject)
            | {"causes": list(map(_cause_json, found.causes)), "more_causes": found.more_causes}
            | {"unfinished": found.unfinished, "is_complete": found.is_complete}
            | {"missing": sorted(found.missing)}
        )
    else:
        click.echo("\n\n".join(map(_cause_text, found.causes)) or _without_cause(found))
        if found.more_causes:
            click.echo(f"\n... and {counted(found.more_causes, 'more cause')}")
    if not found.is_complete:
        click.echo("There are more keys to look at: raise --limit.", err=True)
    exit_if_partial(found.missing)


def _cause_json(cause: Cause) -> dict[str, Any]:
    return {
        "kind": cause.kind,
        "culprit": as_json(cause.culprit),
        "path": [{"skipped": s} if isinstance(s, int) else as_json(s) for s in cause.path],
        "similar": cause.similar,
        "error": cause.error,
        "elsewhere": cause.elsewhere,
        "behind": as_json(cause.behind) if cause.behind else None,
    }


def _cause_text(cause: Cause) -> str:
    first, *rest = (f"... {s:,} more ..." if isinstance(s, int) else as_line(s) for s in cause.path)
    text = [first, *(f"  needs {step}" for step in rest), f"Cause: {_verdict(cause)}"]
    if cause.similar:
        text.append(f"{cause.similar:,} more like it on PE {cause.culprit.pe}.")
    return "\n".join(text)


def _verdict(cause: Cause) -> str:
    culprit = cause.culprit
    match cause.kind:
        case "cycle":
            return f"{name(culprit)} depends on itself. Define a key of this cycle differently."
        case "failed":
            return lines(cause.error.rstrip())
        case "undefined":
            return not_defined(culprit, cause.elsewhere)
        case "unreachable":
            return f"PE {culprit.pe} does not answer; see `herdsctl status`."
        case "running":
            return f"its kernel is running; `herdsctl stack {culprit.pe}` shows where it is."
        case "scheduled" if cause.behind:
            kernel = printable(cause.behind.kernel)
            return f"it waits its turn behind {kernel}, which is running for {name(cause.behind)}."
        case "scheduled":
            return "it is about to run, or the keys that its kernel defined are on their way."


def _without_cause(found: Explanation) -> str:
    work = counted(found.unfinished, "key")
    verdicts = {
        "stored": "It has its value.",
        "lazy": f"Nobody has asked for it. A fetch would compute {work}.",
        "waiting": "Its inputs are on their way.",
    }
    verdict = verdicts[found.subject.state] if found.is_complete else "No cause so far."
    return f"{as_line(found.subject)}\n{verdict}"
