"""The kernel of every group of Dask tasks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

from herds_proto.keys import Ref

Step: TypeAlias = tuple[Callable[..., Any], list[Any], list[tuple[int, int]], tuple[str, ...]]
"""A function; its arguments; `(position, slot)` for each that is a value; the last ones' names.

The kernel's inputs fill the first slots, and each step's result the next one.
"""


def run_steps(*inputs: Any) -> Any:
    """The last input is the steps, with the slots to return: one as it is, several as a list."""
    *slots, (steps, outputs) = inputs
    uses = Counter([slot for step in steps for _, slot in step[2]] + outputs)
    for function, args, links, names in steps:
        for position, slot in links:
            args[position] = slots[slot]
            uses[slot] -= 1
            if not uses[slot]:
                slots[slot] = None
        if names:
            named = dict(zip(names, args[-len(names) :], strict=True))
            slots.append(function(*args[: -len(names)], **named))
            named.clear()
        else:
            slots.append(function(*args))
        args.clear()
    results = [_Literal(slots[s]) if type(slots[s]) is Ref else slots[s] for s in outputs]
    return results if len(results) > 1 else results[0]


def identity(value: Any) -> Any:
    return value


class _Literal:
    """Is stored as a `Ref`. A kernel that returned the `Ref` itself would get that key's value."""

    def __init__(self, ref: Ref) -> None:
        self._ref = ref

    def __reduce__(self) -> tuple[Any, ...]:
        return self._ref.__reduce__()


def store_chunk(chunk: Any, target: Any, *args: Any, **options: Any) -> Any:
    """Dask's own, but for a target whose copy here would be filled and thrown away."""
    import numpy as np
    from dask.array.core import load_store_chunk

    if isinstance(target, np.ndarray) and not getattr(target, "filename", None):
        raise TypeError(
            "dask.array.store would fill only the nodes' copies of a NumPy array; "
            "use target[...] = source.compute()"
        )
    return load_store_chunk(chunk, target, *args, **options)
