"""Turns Dask's nested task objects into steps, which are far cheaper to pickle and to run."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from dask._task_spec import Alias, DataNode, GraphNode, Task, TaskRef

from herds.dask_graphs.groups import Graph, Group, Key, function_name, postorder
from herds.dask_graphs.steps import Step, identity, store_chunk


def lower(graph: Graph, group: Group) -> tuple[list[Step], list[int]]:
    """The group's steps, and the slots of its outputs. `group.reads` fill the first slots."""
    program = _Program(len(group.reads))
    unread: dict[Key, list[int]] = {}
    for slot, key in enumerate(group.reads):
        unread.setdefault(key, []).append(slot)
    made: dict[Key, int] = {}
    for key in group.members:
        node = graph[key]
        # Each task gets a copy of its own of what others read too, in case it writes to it.
        scope = {d: made[d] if d in made else unread[d].pop() for d in node.dependencies}
        made[key] = program.add(node, scope)
    return program.steps, [made[key] for key in group.outputs]


class _Program:
    def __init__(self, inputs: int) -> None:
        self.steps: list[Step] = []
        self._inputs = inputs

    def add(self, node: Any, scope: Mapping[Key, int]) -> int:
        """Add the steps that compute `node`, and return the slot of its value."""
        kind = type(node)
        if kind is TaskRef:
            return scope[node.key]
        if kind is Alias:
            return scope[node.target]
        if kind is DataNode:
            return self._step((identity, [node.value], [], ()))
        if isinstance(node, TaskRef):
            return scope[node.key]
        if kind.__call__ is not Task.__call__:
            keys = list(node.dependencies)
            return self._call(partial(_call_node, node, keys), list(map(TaskRef, keys)), (), scope)
        if node.has_subgraph():
            return self._inline(scope, *node.args)
        if node.kwargs:
            function = store_chunk if function_name(node) == _STORE else node.func
            args = [*node.args, *node.kwargs.values()]
            return self._call(function, args, tuple(node.kwargs), scope)
        return self._call(node.func, list(node.args), (), scope)

    def _inline(
        self, scope: Mapping[Key, int], graph: Graph, out: Key, names: Any, *arguments: Any
    ) -> int:
        """Dask would sort such a fused task's graph each time that it runs."""
        inner = {
            name: self.add(value if _is_node(value) else DataNode(name, value), scope)
            for name, value in zip(names, arguments, strict=False)
        }
        for key in postorder(graph, [out], given=inner):
            inner[key] = self.add(graph[key], inner)
        return inner[out]

    def _call(
        self, function: Any, args: list[Any], names: tuple[str, ...], scope: Mapping[Key, int]
    ) -> int:
        links = []
        for position, arg in enumerate(args):
            if type(arg) is DataNode:
                args[position] = arg.value
            elif isinstance(arg, _NODES):
                links.append((position, self.add(arg, scope)))
                args[position] = None
        return self._step((function, args, links, names))

    def _step(self, step: Step) -> int:
        self.steps.append(step)
        return self._inputs + len(self.steps) - 1


_NODES = (GraphNode, TaskRef)
_STORE = ("dask.array.core", "load_store_chunk")


def _is_node(value: object) -> bool:
    return isinstance(value, _NODES)


def _call_node(node: GraphNode, keys: list[Key], *values: Any) -> Any:
    return node(dict(zip(keys, values, strict=True)))
