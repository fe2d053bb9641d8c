"""`herdsctl app`: run a graph algorithm on a file, and answer in the file's own ids."""

from __future__ import annotations

import contextlib
import functools
import secrets
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import herds
from herds_cli.ctl.options import connect, json_option, local_option, output_option, peers_option
from herds_cli.ctl.results import Result, deliver

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from herds.sparse import Matrix

Command = Callable[..., Any]

_SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ",", "bar": "|", "space": " "}


def _column_list(ctx: click.Context, _: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    return [int(name) if name.isdecimal() else name for name in map(str.strip, text.split(","))]


_RUN_OPTIONS = [
    local_option,
    peers_option,
    json_option,
    output_option("Write the whole result to this file, as CSV; as JSON if it ends in .json."),
]
_FILE_OPTIONS = [
    click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
    click.option("--directed/--undirected", default=True, help="Whether edges run one way only."),
    click.option(
        "--columns",
        metavar="S,T[,W]",
        callback=_column_list,
        help="The source, target and weight columns, by name or counted from 1.",
    ),
    click.option("--header/--no-header", default=None, help="Whether the first row holds names."),
    click.option("--ids", type=click.Choice(["integer", "text"]), help="How to read the ids."),
    click.option(
        "--separator",
        type=click.Choice(list(_SEPARATORS)),
        callback=lambda ctx, option, name: _SEPARATORS.get(name),
        help="What stands between the columns.",
    ),
    click.option("--encoding", default="utf-8", show_default=True, help="Such as utf-16, cp1252."),
]
_FORM = ("directed", "columns", "header", "ids", "separator", "encoding")
_top_option = click.option(
    "--top",
    type=click.IntRange(min=0),
    metavar="N",
    help="Give only the first N rows.  [default: 20 as a table, else all]",
)
_source_option = click.option(
    "--source", "-s", metavar="ID", help="The vertex to start from.  [default: the lowest id]"
)


@click.group()
def app() -> None:
    """Run a graph algorithm on a file, or make a permutation.

    FILE is an edge list or a Matrix Market file on this machine, and may be compressed. Vertices
    go by their ids in it, which in Matrix Market count from 1. No key stays on the cluster.

    \b
    Examples:
      herdsctl app triangles edges.txt.gz --local 4
      herdsctl app sssp roads.csv --undirected --source Paris --output distances.csv
    """


def _with(options: list[Any], command: Command) -> Command:
    return functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def _graph_app(*options: Any, weighted: bool = False) -> Callable[[Command], click.Command]:
    """Make a command of `algorithm(graph, **its_options)`, which returns a `Result`."""

    def decorate(algorithm: Command) -> click.Command:
        @functools.wraps(algorithm)
        def command(file: Path, output: Path | None, top: int | None = None, **given: Any) -> None:
            if output and output.is_file() and output.samefile(file):
                raise click.UsageError("--output would overwrite FILE")
            form = {name: given.pop(name) for name in _FORM}
            run = functools.partial(algorithm, **given)
            deliver(lambda: _on_file(file, run, weighted=weighted, **form), output, top)

        return app.command()(_with([*options, *_RUN_OPTIONS, *_FILE_OPTIONS], command))

    return decorate


def _on_file(file: Path, algorithm: Callable[[Matrix], Result], **form: Any) -> Result:
    with connect() as cluster, herds.sparse.spmd.temporary(cluster, "herdsctl app") as name:
        # Of parallel edges a path takes the shortest, in Matrix Market too.
        graph = herds.sparse.read(cluster, name, file, duplicates="min", **form)
        height, width = graph.shape
        if height != width:
            raise ValueError(f"{file}: a graph's matrix is square, not {height:,} x {width:,}")
        result = algorithm(graph)
    result.facts = {"vertices": height, "entries": graph.nnz, **result.facts}
    return result


@_graph_app()
def triangles(graph: Matrix) -> Result:
    """Count triangles.

    They are those of the simple undirected graph: directions, loops and repeats do not matter.

    \b
    Example:
      herdsctl app triangles friends.txt --local 4
    """
    return Result({"triangles": herds.apps.triangles(graph)})


@_graph_app(
    click.option(
        "--damping",
        type=click.FloatRange(0, 1),
        default=0.85,
        show_default=True,
        help="The chance of following an edge.",
    ),
    click.option(
        "--iterations",
        type=click.IntRange(min=0),
        help="Stop after so many.  [default: at convergence]",
    ),
    _top_option,
)
def pagerank(graph: Matrix, damping: float, iterations: int | None) -> Result:
    """Rank vertices by PageRank, highest first.

    Weights are ignored, and the ranks add up to 1.

    \b
    Example:
      herdsctl app pagerank links.csv --local 4 --top 10
    """
    ranks = herds.apps.pagerank(graph, damping, iterations)
    order = (-ranks).argsort(stable=True)
    return Result({}, {"id": _ids(graph)[order], "rank": ranks[order]})


@_graph_app(_source_option, _top_option)
def bfs(graph: Matrix, source: str | None) -> Result:
    """Count the hops from one vertex to all others.

    A vertex that cannot be reached gets -1.

    \b
    Example:
      herdsctl app bfs friends.txt --undirected --source 107 --local 4
    """
    start, label = _vertex(graph, source)
    hops = herds.apps.bfs(graph, label)
    facts = {"source": start, "reached": int((hops >= 0).sum()), "farthest": int(hops.max())}
    return Result(facts, {"id": _ids(graph), "hops": hops})


@_graph_app(_source_option, _top_option, weighted=True)
def sssp(graph: Matrix, source: str | None) -> Result:
    """Find shortest distances from one vertex.

    A vertex that cannot be reached gets inf, or null in JSON. Without weights an edge counts as 1.

    \b
    Example:
      herdsctl app sssp roads.csv --columns from,to,km --source Paris --local 4
    """
    start, label = _vertex(graph, source)
    distances = herds.apps.sssp(graph, label)
    found = distances[distances < float("inf")]
    facts = {"source": start, "reached": len(found), "farthest": float(found.max())}
    return Result(facts, {"id": _ids(graph), "distance": distances})


@_graph_app(_top_option)
def components(graph: Matrix) -> Result:
    """Find the weakly connected components.

    Each is named by its lowest id.

    \b
    Example:
      herdsctl app components email.txt --local 4 --output components.csv
    """
    import numpy as np

    firsts, ids = herds.apps.components(graph), _ids(graph)
    sizes = np.bincount(firsts)
    facts = {"components": int(np.count_nonzero(sizes)), "largest": int(sizes.max(initial=0))}
    return Result(facts, {"id": ids, "component": ids[firsts]})


@app.command()
@click.argument("n", type=click.IntRange(min=0))
@click.option(
    "--seed", type=click.IntRange(min=0), help="Gives the same order on as many PEs again."
)
@_top_option
@functools.partial(_with, _RUN_OPTIONS)
def randperm(n: int, seed: int | None, top: int | None, output: Path | None) -> None:
    """Put the numbers 0 to N-1 in random order.

    \b
    Example:
      herdsctl app randperm 1000000 --seed 1 --local 4 --output order.csv
    """
    seed = secrets.randbits(48) if seed is None else seed  # Printed, so that a run can be repeated.

    def compute() -> Result:
        with connect() as cluster:
            order = herds.apps.randperm(cluster, n, seed)
            return Result({"n": n, "seed": seed, "pes": cluster.npes}, {"permutation": order})

    deliver(compute, output, top)


def _ids(graph: Matrix) -> NDArray[Any]:
    return graph.labels if graph.has_labels else graph.labels + 1


def _vertex(graph: Matrix, typed: str | None) -> tuple[Any, Any]:
    """The file's id for what was typed, and the matrix's label for it."""
    ids, rows = _ids(graph), [0]
    if not len(ids):
        raise ValueError("the graph has no vertices")
    if typed is not None:
        wanted: str | int = unicodedata.normalize("NFC", typed)
        if not ids.dtype.hasobject:
            with contextlib.suppress(ValueError):
                wanted = int(typed)
        rows = (ids == wanted).nonzero()[0].tolist()
    if not rows:
        known = f"the ids run from {ids.item(0)!r} to {ids.item(-1)!r}"
        raise ValueError(f"the file has no vertex {typed!r}; {known}")
    return ids.item(rows[0]), graph.labels.item(rows[0])
