"""Gathers a graph's tasks into groups that each run as one kernel.

A value that stays inside a group is never stored, copied or sent. So a task joins the tasks whose
only reader it is, while that costs little parallelism; and a task that just picks a part out of a
shared value joins that value's group, so that only the part travels.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from dask._task_spec import GraphNode, Task, TaskRef
from dask.order import order

Key: TypeAlias = Any
Graph: TypeAlias = Mapping[Key, GraphNode]

_PICKERS = (("_operator", "getitem"), ("dask.array.chunk", "getitem"))
_GROUPS_PER_PE_MIN = 8
_MEMBERS_MAX = 512
_READS_MAX = 32  # All of them must exist at once.


@dataclass(eq=False, slots=True)
class Group:
    members: list[Key]  # Each after those that it reads.
    reads: list[Key]  # Other groups' outputs, once for each member that reads one.
    level: int  # How many groups must run before it, one after another.
    width: float  # The largest share that it has of the tasks of any one kind.
    outputs: list[Key] = field(default_factory=list)


def groups_of(graph: Graph, wanted: list[Key], npes: int) -> list[Group]:
    """The groups that `wanted` needs, in an order that keeps few values alive."""
    keys = postorder(graph, wanted)
    readers = Counter([source for key in keys for source in graph[key].dependencies])
    readers.update(wanted)
    kinds = list(map(_kind, keys))
    counts = Counter(kinds)
    width_max = 1 / (_GROUPS_PER_PE_MIN * npes)
    makers: dict[Key, Group] = {}  # Of each value that leaves its group.
    picks: set[Key] = set()
    for key, kind in zip(keys, kinds, strict=True):
        node = graph[key]
        sources = node.dependencies
        if not sources:
            makers[key] = Group([key], [], 0, 1 / counts[kind])
        elif _is_pick(node) and readers[whole := next(iter(sources))] > 1 and whole not in picks:
            makers[key] = makers[whole]
            makers[key].members.append(key)
            picks.add(key)
        else:
            private = [source for source in sources if readers[source] == 1 and source not in picks]
            shared = list(sources.difference(private))
            level = max([makers[source].level + 1 for source in shared], default=0)
            parts = [makers[source] for source in private]
            if parts and _may_merge(parts, len(shared), level, width_max):
                group = _merged([makers.pop(source) for source in private])
                group.members.append(key)
                group.reads += shared
            else:
                level = max([level, *(part.level + 1 for part in parts)])
                group = Group([key], list(sources), level, 0)
            group.width = max(group.width, 1 / counts[kind])
            makers[key] = group
    groups = list(dict.fromkeys(makers.values()))
    for key in {*wanted, *(key for group in groups for key in group.reads)}:
        makers[key].outputs.append(key)
    return _by_priority(groups, makers)


def postorder(graph: Graph, roots: Iterable[Key], given: Container[Key] = ()) -> list[Key]:
    """The keys that `roots` need, apart from those `given`, each after its dependencies."""
    finished: dict[Key, None] = {}
    path: set[Key] = set()
    stack = [(None, iter(roots))]
    while stack:
        reader, sources = stack[-1]
        for key in sources:
            if key in finished or key in given:
                continue
            if key in path:
                raise RuntimeError(f"Cycle detected in Dask: {key!r} depends on itself")
            if (node := graph.get(key)) is None:
                if len(stack) == 1:
                    raise KeyError(f"{key!r} is not a key in the graph")
                raise ValueError(f"Missing dependency {key!r} for dependent {reader!r}")
            if node.dependencies:
                path.add(key)
                stack.append((key, iter(node.dependencies)))
                break
            finished[key] = None
        else:
            stack.pop()
            if stack:
                path.remove(reader)
                finished[reader] = None
    return list(finished)


def _kind(key: Key) -> Key:
    """What a collection's tasks have in common: `("sum-3f", 0)` or, if delayed, `"sum-3f"`."""
    if type(key) is tuple and key:
        return key[0]
    return key.partition("-")[0] if type(key) is str else key


def _is_pick(node: GraphNode) -> bool:
    return len(node.dependencies) == 1 and function_name(node) in _PICKERS


def function_name(node: GraphNode) -> tuple[str, str]:
    """A task's function is known by module and name, which spares us importing every collection."""
    function = node.func if isinstance(node, Task) else None
    return getattr(function, "__module__", ""), getattr(function, "__name__", "")


def _may_merge(parts: list[Group], shared: int, level: int, width_max: float) -> bool:
    """Whether a task that reads `shared` other values, which are ready at `level`, takes these."""
    if len(parts) == 1 and not shared:
        return True
    return (
        all(level <= part.level == parts[0].level for part in parts)  # Or one would wait longer.
        and (len(parts) == 1 or sum(part.width for part in parts) <= width_max)
        and shared + sum(len(part.reads) for part in parts) <= _READS_MAX
        and sum(len(part.members) for part in parts) < _MEMBERS_MAX
    )


def _merged(parts: list[Group]) -> Group:
    group, *others = parts
    for other in others:
        group.members += other.members
        group.reads += other.reads
        group.width += other.width
    return group


def _by_priority(groups: list[Group], makers: Mapping[Key, Group]) -> list[Group]:
    names = {group: group.members[-1] for group in groups}
    outline = {
        name: Task(name, tuple, *[TaskRef(names[makers[key]]) for key in group.reads])
        for group, name in names.items()
    }
    priorities = order(outline)
    return sorted(groups, key=lambda group: priorities[names[group]])
