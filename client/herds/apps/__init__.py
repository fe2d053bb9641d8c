"""Applications built on the public API. Each takes a `Cluster`, or collectively a program's ctx."""

from herds.apps import checks
from herds.apps.components import components
from herds.apps.pagerank import pagerank
from herds.apps.paths import bfs, sssp
from herds.apps.randperm import randperm
from herds.apps.tables import histogram, index_gather
from herds.apps.toposort import toposort
from herds.apps.triangles import triangles

__all__ = [
    "bfs",
    "checks",
    "components",
    "histogram",
    "index_gather",
    "pagerank",
    "randperm",
    "sssp",
    "toposort",
    "triangles",
]
