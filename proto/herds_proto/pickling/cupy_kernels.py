"""CuPy's kernels, by their source. Its own pickles would hold whatever they have compiled."""

from __future__ import annotations

import functools
import sys
from typing import Any

from herds_proto.pickling.origins import import_named


def reduce_cupy_kernel(obj: Any) -> tuple[Any, ...] | None:
    """None for any other object, and for a `RawKernel`, which pickles well by itself."""
    kind = type(obj)
    if not str(kind.__module__).startswith("cupy."):
        return None
    cupy = sys.modules["cupy"]
    if kind is cupy.ufunc:
        names = (name for name, value in vars(cupy).items() if value is obj)
        return (import_named, ("cupy", name)) if (name := min(names, default=None)) else None
    if kind is cupy.ElementwiseKernel:
        source = obj.operation, obj.name, obj.reduce_dims, obj.preamble
        build = functools.partial(
            kind, no_return=obj.no_return, return_tuple=obj.return_tuple, **obj.kwargs
        )
        return build, (_declared(obj.in_params), _declared(obj.out_params), *source)
    return None


def _declared(parameters: tuple[Any, ...]) -> str:
    declarations = []
    for parameter in parameters:
        kind = parameter.ctype if parameter.dtype is None else parameter.dtype.name
        core = ",".join(parameter.core_shape)
        raw = "raw " if parameter.raw else ""
        mutable = "" if parameter.is_const else "_non_const "
        declarations.append(f"{raw}{mutable}{kind}{core and f'({core})'} {parameter.name}")
    return ", ".join(declarations)
