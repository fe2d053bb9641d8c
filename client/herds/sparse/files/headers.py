"""What the names in an edge list's header row say about its columns."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Tried in this order, so that "source,target" wins over "start,end" in a file with both.
_ENDS = [
    ("source src", "target tgt dst dest destination sink"),
    ("from", "to"),
    ("origin orig", "dest destination"),
    ("sender", "receiver recipient"),
    ("parent", "child"),
    ("start", "end"),
    ("u", "v"),
    ("1", "2"),
    ("a", "b"),
]
_OF_A_VERTEX = {"id", "node", "nodeid", "vertex", "v", "n", "user", "name", "protein", "gene"}
_WEIGHT = re.compile(
    "weights?|wt?|cost|dist(ance)?|len(gth)?|val(ue)?|capacity|count|score|rating|strength"
    "|km|miles|minutes|duration"
)
_NEVER_WEIGHT = re.compile("id|index|key|timestamp|ts|date(time)?|year|type|label|kind|unnamed")


def words(name: str) -> list[str]:
    """`FromNodeId`, `from_node_id` and `From node ID` all give from, node, id."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def ends(names: Sequence[str]) -> tuple[int, int] | None:
    """The source and target columns, if the names tell them."""
    split = [words(name) for name in names]
    for pair in _ENDS:
        source, target = (_column_of(split, set(cues.split())) for cues in pair)
        if source is not None and target is not None and source != target:
            return source, target
    return None


def is_beyond_doubt(names: Sequence[str]) -> bool:
    """Whether these can only be names. Vertices, too, are called `u`, `node1` or `start`."""
    split = [words(name) for name in names]
    return any(
        all(_column_of(split, set(cues.split())) is not None for cues in pair) for pair in _ENDS[:4]
    )


def is_weight(name: str) -> bool:
    return any(map(_WEIGHT.fullmatch, words(name))) and not is_never_weight(name)


def is_never_weight(name: str) -> bool:
    return not name or any(map(_NEVER_WEIGHT.fullmatch, words(name)))


def is_row_number(name: str) -> bool:
    return words(name) in (["id"], ["index"], ["edge", "id"], ["unnamed", "0"]) or not name


def _column_of(names: Sequence[list[str]], cues: set[str]) -> int | None:
    """The column whose name is a cue, perhaps with words like "node"; the plainest of several."""
    found = [
        ("name" in name, len(name), column)
        for column, name in enumerate(names)
        if not cues.isdisjoint(name) and set(name) <= cues | _OF_A_VERTEX
    ]
    return min(found)[-1] if found else None
