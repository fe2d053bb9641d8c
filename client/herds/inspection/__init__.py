"""Look at a cluster, and find out why something waits. `herdsctl` renders what these return.

Nothing here evaluates a key or loads a value. A rank that does not answer is left out of a result
and named in its `missing`.
"""

from herds.inspection.cancelling import Cancellation, cancel, cancel_program
from herds.inspection.causes import Cause, Explanation, why
from herds.inspection.inquiry import Entry
from herds.inspection.listing import (
    Description,
    Descriptions,
    Listing,
    Transforms,
    describe,
    keys,
    transforms,
)
from herds.inspection.nodes import Rank, restart, status
from herds.inspection.summary import Box, Graph, graph

__all__ = [
    "Box",
    "Cancellation",
    "Cause",
    "Description",
    "Descriptions",
    "Entry",
    "Explanation",
    "Graph",
    "Listing",
    "Rank",
    "Transforms",
    "cancel",
    "cancel_program",
    "describe",
    "graph",
    "keys",
    "restart",
    "status",
    "transforms",
    "why",
]
