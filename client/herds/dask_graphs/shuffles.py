"""Rewrites Dask's default shuffle, whose tasks meet in a directory, as tasks that pass values.

Left as it is, it would silently lose rows on a cluster of several hosts, repeat rows if a node
restarts, and leave its directories behind. Dask's own writers and readers still run, each on a
store of its own in memory, so the results are Dask's.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

from dask._task_spec import Alias, DataNode, GraphNode, List, Task, TaskRef

from herds.dask_graphs.groups import Key, function_name

_STORE_PREFIXES = ("partd-", "zpartd-")  # Of bags, and of dataframes.
_READERS = {("dask.bag.core", "collect"), ("dask.dataframe.shuffle", "collect")}


def pass_by_value(graph: dict[Key, Any]) -> None:
    for store in [key for key in graph if type(key) is tuple and len(key) == 1]:
        if isinstance(store[0], str) and store[0].startswith(_STORE_PREFIXES):
            _rewrite(graph, store)


def _rewrite(graph: dict[Key, Any], store: Key) -> None:
    import partd

    users = _unfused(graph, [key for key, node in graph.items() if store in node.dependencies])
    users = [key for key in users if store in graph[key].dependencies]
    readers = [key for key in users if function_name(graph[key]) in _READERS]
    writers = sorted(set(users) - set(readers))
    encoding = getattr(graph[store].func, "encode_cls", partd.Python)
    for key in writers:
        graph[key] = _with_store(graph[key], store, _write, encoding)
    for key in readers:
        node = graph[key]
        *args, _barrier = node.args
        partition = args[1]
        partition = partition.value if type(partition) is DataNode else partition
        pieces = [(f"piece-{store[0]}", partition, at) for at in range(len(writers))]
        for piece, writer in zip(pieces, writers, strict=True):
            graph[piece] = Task(piece, operator.getitem, TaskRef(writer), partition)
        reader = Task(key, node.func, *args, None)
        graph[key] = _with_store(
            reader, store, _read, encoding, partition, List(*map(TaskRef, pieces))
        )


def _unfused(graph: dict[Key, Any], keys: list[Key]) -> list[Key]:
    """Take fused tasks apart, and return the keys that result."""
    for key in keys:  # It grows as we go.
        if isinstance(node := graph[key], Task) and node.has_subgraph():
            inner, out, *_ = node.args  # A fused chain keeps the keys that it had in the graph.
            graph.update(inner)
            keys += inner
            if out != key:
                graph[key] = Alias(key, out)
    return list(dict.fromkeys(keys))


def _with_store(node: Any, store: Key, wrapper: Any, *details: Any) -> Task:
    """A task that calls `wrapper(node's function, where the store goes, *details, other args)`."""
    at = next(
        position
        for position, arg in enumerate(node.args)
        if isinstance(arg, GraphNode | TaskRef) and arg.key == store
    )
    return Task(node.key, wrapper, node.func, at, *details, *node.args[:at], *node.args[at + 1 :])


def _write(function: Any, at: int, encoding: Any, *args: Any) -> dict[int, bytes]:
    import partd

    memory = partd.Dict()
    function(*args[:at], encoding(memory), *args[at:])
    return defaultdict(bytes, {key: b"".join(parts) for key, parts in memory.data.items()})


def _read(
    function: Any, at: int, encoding: Any, partition: int, pieces: list[bytes], *args: Any
) -> Any:
    import partd

    memory = partd.Dict()
    memory.append({partition: b"".join(pieces)})
    return function(*args[:at], encoding(memory), *args[at:])
