"""A dependency graph as a tree, DOT, SVG or Mermaid. In each, users' names stay mere text."""

from __future__ import annotations

import html
import re
import subprocess
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from herds_cli.ctl.entries import ranks_of
from herds_cli.ctl.terminal import coloured, size
from herds_proto.notation import printable

if TYPE_CHECKING:
    from herds.inspection import Box, Graph

_COLOURS = {  # Fill and border.
    "stored": ("#dcf5e3", "#2f8f4e"),
    "lazy": ("#ffffff", "#8a93a0"),
    "waiting": ("#fff4cc", "#c79500"),
    "scheduled": ("#ffe3bf", "#d1740a"),
    "running": ("#d5ebff", "#1971c2"),
    "failed": ("#ffd9d9", "#c92a2a"),
    "undefined": ("#fff0f0", "#c92a2a"),
    "unreachable": ("#e3e5e8", "#c92a2a"),
}
_FONT = 'fontname="Helvetica", fontsize=11'
_LINE_CHARS_MAX = 48
_ERROR_CHARS_WIDE, _ERROR_LINES = 32, 4
# What Mermaid reads as itself. All else could be Markdown, HTML, an icon or a directive.
_NOT_PLAIN = re.compile(r"(?!(?<=\d)[:.]\d|(?<=[a-z0-9])_[a-z0-9])[^A-Za-z0-9 ,]")


def tree(graph: Graph) -> str:
    """Each box above its inputs. One that is needed again is named, but not unfolded again."""
    text, seen = [], set()
    stack = [(root, "", "") for root in reversed(graph.roots)]
    while stack:
        position, branch, indent = stack.pop()
        box = graph.boxes[position]
        where = f"{_title(box)} on {_place(box)}"
        if position in seen:
            text.append(f"{branch}{where}  (see above)")
            continue
        seen.add(position)
        facts = [where, coloured(box.state), printable(box.kernel), _amount(box), _failure(box)]
        text.append(branch + "  ".join(filter(None, facts)))
        for order, source in enumerate(reversed(box.inputs)):
            fork, stem = ("├─ ", "│  ") if order else ("└─ ", "   ")
            stack.append((source, indent + fork, indent + stem))
    return "\n".join(text)


def dot(graph: Graph) -> str:
    text = [
        "digraph herds {",
        f"  graph [rankdir=LR, newrank=true, pad=0.2, nodesep=0.2, ranksep=0.4, {_FONT}]",
        f'  node [shape=box, style="rounded,filled", margin="0.18,0.07", {_FONT}]',
        '  edge [color="#6b7480", arrowsize=0.7]',
    ]
    for pe, positions in _by_pe(graph).items():
        nodes = [_dot_node(graph, position) for position in positions]
        if pe is None:
            text += (f"  {node}" for node in nodes)
            continue
        look = 'labeljust=l, style="rounded,filled", fillcolor="#f5f6f8", color="#d3d7dd"'
        text += [f"  subgraph cluster_{pe} {{", f'    graph [label="PE {pe}", {look}]']
        text += [*(f"    {node}" for node in nodes), "  }"]
    text += (f"  box{source} -> box{reader}" for source, reader in _edges(graph))
    return "\n".join([*text, "}"])


def svg(graph: Graph) -> str:
    try:
        done = subprocess.run(
            ["dot", "-Tsvg"], input=dot(graph), capture_output=True, encoding="utf-8"
        )
    except FileNotFoundError:
        raise OSError("SVG needs Graphviz's `dot`: install it, or use --format mermaid") from None
    if done.returncode:
        raise OSError(f"Graphviz could not draw this graph: {done.stderr.strip()}")
    return done.stdout.rstrip()


def mermaid(graph: Graph) -> str:
    text = ["flowchart LR"]
    for pe, positions in _by_pe(graph).items():
        nodes = [_mermaid_node(graph, position) for position in positions]
        if pe is None:
            text += (f"  {node}" for node in nodes)
        else:
            text += [f'  subgraph pe{pe}["PE {pe}"]', *(f"    {node}" for node in nodes), "  end"]
    text += (f"  box{source} --> box{reader}" for source, reader in _edges(graph))
    for state in dict.fromkeys(box.state for box in graph.boxes):
        fill, border = _COLOURS[state]
        text.append(f"  classDef {state} fill:{fill},stroke:{border},color:#000")
    return "\n".join(text)


def _dot_node(graph: Graph, position: int) -> str:
    box = graph.boxes[position]
    # Graphviz expands its own escapes, such as \N, in HTML labels too.
    title, *rest = (html.escape(line).replace("\\", "\\\\") for line in _label(box))
    rows = "".join(f"<tr><td>{line}</td></tr>" for line in (f"<b>{title}</b>", *rest))
    fill, border = _COLOURS[box.state]
    look = f'fillcolor="{fill}", color="{border}", penwidth={2.5 if position in graph.roots else 1}'
    if box.state in ("undefined", "unreachable"):
        look += ', style="rounded,filled,dashed"'
    table = f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>'
    return f"box{position} [{look}, label=<{table}>]"


def _mermaid_node(graph: Graph, position: int) -> str:
    box = graph.boxes[position]
    label = (_NOT_PLAIN.sub(lambda char: f"#{ord(char[0])};", line) for line in _label(box))
    return f'box{position}("{"<br>".join(label)}"):::{box.state}'


def _by_pe(graph: Graph) -> dict[int | None, list[int]]:
    """The boxes of each PE, and under `None` those that span several."""
    positions: dict[int | None, list[int]] = {}
    for position, box in sorted(enumerate(graph.boxes), key=lambda item: item[1].pes):
        positions.setdefault(None if box.pes[1:] else box.pes[0], []).append(position)
    return positions


def _edges(graph: Graph) -> Iterator[tuple[int, int]]:
    for reader, box in enumerate(graph.boxes):
        yield from ((source, reader) for source in (*box.inputs, *[reader] * box.is_chain))


def _label(box: Box) -> list[str]:
    doing = f"{printable(box.kernel)}: {box.state}" if box.kernel else box.state
    label = [_title(box), doing, _amount(box), _place(box) if box.pes[1:] else ""]
    label += textwrap.wrap(
        _failure(box), _ERROR_CHARS_WIDE, max_lines=_ERROR_LINES, placeholder="…"
    )
    half = _LINE_CHARS_MAX // 2
    return [
        line if len(line) <= _LINE_CHARS_MAX else f"{line[:half]}…{line[1 - half :]}"
        for line in filter(None, label)
    ]


def _title(box: Box) -> str:
    return f"{box.key} ({box.part})" if box.part else box.key


def _place(box: Box) -> str:
    return f"PE{'s' * (len(box.pes) > 1)} {ranks_of(box.pes)}"


def _amount(box: Box) -> str:
    count = f"{box.count:,} keys" if box.count != 1 else ""
    if box.is_chain:
        count = f"{count}, chained" if count else "needs itself"
    return ", ".join(filter(None, [count, size(box.nbytes) if box.nbytes else ""]))


def _failure(box: Box) -> str:
    """The error, less the name of the key, which the box has already."""
    return printable(box.error.partition(" raised ")[2] or box.error)
