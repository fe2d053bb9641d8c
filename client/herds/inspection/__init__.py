"""Look at a cluster, and find out why something waits. `herdsctl` renders what these return.

Nothing here evaluates a key or loads a value. A rank that does not answer is left out of a result
and named in its `missing`.
"""

from herds.inspection.nodes import Rank, restart, status

__all__ = ["Rank", "restart", "status"]
