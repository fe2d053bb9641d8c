"""Calls a recipe's function once, and turns what it returns into a result."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from herds.kernel import KernelContext
from herds_proto.blocks import Ragged, Scalars, block_of, from_plain, to_plain
from herds_proto.keys import Address, Ref, check_pe, parse
from herds_proto.ops import Options, Transform
from herds_proto.values import FileStore, Stored, freeze, thaw
from herds_server.evaluation.library import Library, thawed
from herds_server.evaluation.voting import Judge, Result

_PLAIN = Options()


class Kernels:
    def __init__(self, context: KernelContext, library: Library, files: FileStore, judge: Judge):
        self._context, self._library, self._files, self._judge = context, library, files, judge

    def result(self, value: Any) -> Result:
        """What a kernel with one output returned, with all that it defined."""
        if type(value) is Ref:
            return self._with_definitions(None, self._target(value))
        return self._with_definitions(freeze(value, self._files))

    def accepted(self, recipe: Transform, inputs: list[Stored]) -> Result:
        """Run a recipe as often as its options ask, and return the result that passes."""
        options = recipe.options or _PLAIN
        if options.replicas == 1 and not options.retries and options.validate is None:
            return self.once(recipe, inputs, 0, 0)
        if options.mapping == "each":
            return self._guard_each(recipe, inputs, options)
        once = partial(self.once, recipe, inputs)
        return self._judge.insist(once, options, partial(self.validate, recipe))

    def once(self, recipe: Transform, inputs: list[Stored], attempt: int, replica: int) -> Result:
        options = recipe.options or _PLAIN
        function = self._prepare(recipe, attempt, replica)
        if options.mapping == "each":
            return self._each(recipe, function, inputs)
        if options.mapping == "vectorized":
            return self._vectorized(recipe, function, inputs)
        value = function(*thawed(inputs), *thawed(recipe.args))
        return self._several(value, options.outputs) if options.outputs else self.result(value)

    def validate(self, recipe: Transform, result: Result) -> bool:
        options = recipe.options or _PLAIN
        if options.validate is None:
            return True
        if result.forward or (options.outputs and list in map(type, result.value)):
            raise TypeError("a kernel that returns a Ref has no value to validate")
        check = self._library.function(options.validate, options.validate_captures)
        value = thaw(result.value)
        if options.mapping == "each":
            return all(map(check, from_plain(value)))
        if options.mapping == "vectorized":
            return bool(np.all(check(from_plain(value))))
        return bool(check(tuple(value) if options.outputs else value))

    def _prepare(self, recipe: Transform, attempt: int, replica: int) -> Callable[..., Any]:
        context = self._context
        context.recipe, context.attempt, context.replica = recipe, attempt, replica
        context.seeded, context.definitions, context.uploads = None, [], {}
        return self._library.function(recipe.code, recipe.captures)

    def _with_definitions(self, value: Any, forward: Address | None = None) -> Result:
        context = self._context
        result = Result(value, forward, context.definitions, list(context.uploads.values()))
        context.definitions, context.uploads = [], {}
        return result

    def _target(self, ref: Ref) -> Address:
        check_pe(ref.pe, self._context.npes)
        if ref.is_range:
            raise TypeError("a kernel can return the Ref of a key, but not of a range; use concat")
        return ref.address

    def _several(self, values: Any, count: int) -> Result:
        if not isinstance(values, Sequence | np.ndarray) or isinstance(values, str | bytes):
            raise TypeError(f"{count} outputs need a tuple or list, not {type(values).__name__}")
        if len(values) != count:
            raise ValueError(f"the kernel returned {len(values)} values for {count} outputs")
        # Within the bundle, a list of one address stands for a Ref.
        return self._with_definitions(
            [[self._target(v)] if type(v) is Ref else freeze(v, self._files) for v in values]
        )

    # Maps

    def _vectorized(
        self, recipe: Transform, function: Callable[..., Any], inputs: list[Stored]
    ) -> Result:
        columns = [
            _as_array(from_plain(value)) if parse(source).is_span else value
            for source, value in zip(recipe.inputs, thawed(inputs), strict=True)
        ]
        block = _as_array(function(*columns, *thawed(recipe.args)))
        count = len(parse(recipe.out).indices)
        if (isinstance(block, np.ndarray) and not block.ndim) or len(block) != count:
            shape = getattr(block, "shape", f"({len(block)}, ...)" if type(block) is Ragged else ())
            raise ValueError(f"the kernel must return {count} rows, but its result is {shape}")
        return self._with_definitions(freeze(to_plain(block), self._files))

    def _each(
        self, recipe: Transform, function: Callable[..., Any], inputs: list[Stored]
    ) -> Result:
        values: list[Any] = []
        self._context.elements_done = values
        rows = _columns(recipe, inputs)
        count = len(parse(recipe.out).indices)
        if rows:
            values.extend(itertools.islice(map(function, *rows), count))
        else:
            values.extend(function() for _ in range(count))
        self._context.elements_done = None
        return self._with_definitions(self._frozen_block(values))

    def _guard_each(self, recipe: Transform, inputs: list[Stored], options: Options) -> Result:
        """Every element has its own replicas and retries, as if it were a key of its own."""
        values: list[Any] = []
        whole = Result(None, None, [], [])
        self._context.elements_done = values
        spans = [parse(source).is_span for source in recipe.inputs] + [False] * len(recipe.args)

        def once(row: Sequence[Any], attempt: int, replica: int) -> Result:
            function = self._prepare(recipe, attempt, replica)
            private = [copy.deepcopy(v) if own else v for v, own in zip(row, spans, strict=True)]
            return self._with_definitions(freeze(function(*private), self._files))

        def validate(result: Result) -> bool:
            if options.validate is None:
                return True
            check = self._library.function(options.validate, options.validate_captures)
            return bool(check(thaw(result.value)))

        for _, *row in zip(parse(recipe.out).indices, *_columns(recipe, inputs), strict=False):
            result = self._judge.insist(partial(once, row), options, validate)
            values.append(thaw(result.value))
            whole.definitions += result.definitions
            whole.uploads += result.uploads
        self._context.elements_done = None
        whole.value = self._frozen_block(values)
        return whole

    def _frozen_block(self, values: list[Any]) -> Stored:
        if Ref in map(type, values):
            raise TypeError("a mapped kernel cannot return a Ref; use transform for these keys")
        return freeze(to_plain(block_of(values)), self._files)


def _columns(recipe: Transform, inputs: list[Stored]) -> list[Iterable[Any]]:
    """For each parameter of a mapped function, its arguments call by call."""
    return [
        from_plain(value) if parse(source).is_span else _shared(value)
        for source, value in zip(recipe.inputs, thawed(inputs), strict=True)
    ] + [_shared(value) for value in thawed(recipe.args)]


def _shared(value: Any) -> Iterable[Any]:
    if isinstance(value, np.ndarray):
        value.flags.writeable = False  # A write would show in the chunk's later calls.
    return itertools.repeat(value)


def _as_array(block: Any) -> Any:
    if isinstance(block, Scalars):
        return block.array
    return block if isinstance(block, Ragged) else np.asanyarray(block)
