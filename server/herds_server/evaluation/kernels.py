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
from herds_server.core.residents import Resident, on_host
from herds_server.evaluation.library import Library, thawed
from herds_server.evaluation.voting import Judge, Result
from herds_server.evaluation.writes import Witness

_PLAIN = Options()
_IMMUTABLE = (int, float, complex, str, bytes, type(None), np.number, np.bool_)


class Kernels:
    def __init__(self, context: KernelContext, library: Library, files: FileStore, judge: Judge):
        self._context, self._library, self._files, self._judge = context, library, files, judge

    def result(self, value: Any) -> Result:
        """What a kernel with one output returned, with all that it defined."""
        if type(value) is Ref:
            return self._with_definitions(None, self._target(value))
        return self._with_definitions(self._stored(value))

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
        self._prepare(recipe, attempt, replica)
        if options.mapping == "each":
            return self._each(recipe, inputs, attempt, replica)
        function = self._library.function(recipe.code, recipe.captures)
        if options.mapping == "vectorized":
            return self._vectorized(recipe, function, inputs)
        if options.keywords:
            function = partial(_with_keywords, function, options.keywords)
        value = self._call(function, [*inputs, *recipe.args], options.outputs)
        return self._several(value, options.outputs) if options.outputs else self.result(value)

    def validate(self, recipe: Transform, result: Result) -> bool:
        options = recipe.options or _PLAIN
        if options.validate is None:
            return True
        if result.forward or (options.outputs and list in map(type, result.value)):
            raise TypeError("a kernel that returns a Ref has no value to validate")
        check = self._library.function(options.validate, options.validate_captures)

        def passes(*values: Any) -> bool:
            if options.mapping == "vectorized":
                return bool(np.all(check(from_plain(*values))))
            return bool(check(values if options.outputs else values[0]))

        if options.mapping == "each":
            elements = from_plain(thaw(result.value))
            return all(self._call(passes, [value]) for value in elements)
        values = result.value if options.outputs else [result.value]
        return bool(self._call(passes, values))

    def _call(self, function: Callable[..., Any], values: list[Any], outputs: int = 0) -> Any:
        """Call users' code with private copies of the values that are in their stored form."""
        return function(*thawed(values))

    def _stored(self, value: Any) -> Any:
        return value if type(value) is Resident else freeze(value, self._files)

    def _prepare(self, recipe: Transform, attempt: int, replica: int) -> None:
        context = self._context
        context.recipe, context.attempt, context.replica = recipe, attempt, replica
        context.seeded, context.definitions, context.uploads = None, [], {}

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
        if isinstance(values, np.ndarray) and not values.ndim:
            raise TypeError(f"{count} outputs need a tuple or list, not a 0-d array")
        if len(values) != count:
            raise ValueError(f"the kernel returned {len(values)} values for {count} outputs")
        # Within the bundle, a list of one address stands for a Ref.
        return self._with_definitions(
            [[self._target(v)] if type(v) is Ref else self._stored(v) for v in values]
        )

    # Maps

    def _vectorized(
        self, recipe: Transform, function: Callable[..., Any], inputs: list[Stored]
    ) -> Result:
        columns = [
            self._column(value) if parse(source).is_span else value
            for source, value in zip(recipe.inputs, inputs, strict=True)
        ]
        block = _as_array(self._call(function, [*columns, *recipe.args]))
        count = len(parse(recipe.out).indices)
        if ((len(block),) if type(block) is Ragged else block.shape[:1]) != (count,):
            shape = getattr(block, "shape", f"({len(block)}, ...)" if type(block) is Ragged else ())
            raise ValueError(f"the kernel must return {count} rows, but its result is {shape}")
        return self._with_definitions(self._stored(to_plain(block)))

    def _column(self, block: Any) -> Any:
        return _as_array(from_plain(thaw(on_host(block))))

    def _each(self, recipe: Transform, inputs: list[Stored], attempt: int, replica: int) -> Result:
        """A chunk's calls share one copy of what they have in common, unless one writes to it."""
        captures = thawed(recipe.captures)
        function = self._library.loaded(recipe.code).bind(captures)
        arguments, spans = thawed([*inputs, *recipe.args]), _spans(recipe)
        shared = [value for value, own in zip(arguments, spans, strict=True) if not own]
        common = Witness(function, [v for v in captures + shared if not isinstance(v, _IMMUTABLE)])
        columns = [
            _elements(value) if own else itertools.repeat(value)
            for value, own in zip(arguments, spans, strict=True)
        ]
        count = len(parse(recipe.out).indices)
        rows = zip(*columns, strict=False) if columns else itertools.repeat(())
        values: list[Any] = []
        self._context.elements_done = values
        try:
            values.extend(itertools.islice(itertools.starmap(function, rows), count))
        except Exception:
            if not common.saw_a_write():
                raise
        else:
            if not common.saw_a_write():
                if len(values) < count:  # `extend` took it for the end.
                    raise StopIteration
                return self._block_result(values)
        self._prepare(recipe, attempt, replica)
        return self._apart(recipe, inputs, lambda once: once(attempt, replica))

    def _apart(
        self,
        recipe: Transform,
        inputs: list[Stored],
        settle: Callable[[Callable[[int, int], Result]], Result],
    ) -> Result:
        """Run each element as if it were a key of its own, as often as `settle` likes."""
        spans = _spans(recipe)
        columns: list[Iterable[Any]] = [
            from_plain(thaw(on_host(stored))) if own else itertools.repeat(stored)
            for stored, own in zip([*inputs, *recipe.args], spans, strict=True)
        ]

        def once(row: Sequence[Any], attempt: int, replica: int) -> Result:
            self._prepare(recipe, attempt, replica)
            function = self._library.function(recipe.code, recipe.captures)
            pairs = zip(row, spans, strict=True)
            arguments = [copy.deepcopy(v) if own else v for v, own in pairs]
            value = self._call(function, arguments)
            return self._with_definitions(self._stored(value))

        values: list[Any] = []
        definitions, uploads = [], []
        self._context.elements_done = values
        for _, *row in zip(parse(recipe.out).indices, *columns, strict=False):
            result = settle(partial(once, row))
            values.append(thaw(on_host(result.value)))
            definitions += result.definitions
            uploads += result.uploads
        return Result(self._block_result(values).value, None, definitions, uploads)

    def _guard_each(self, recipe: Transform, inputs: list[Stored], options: Options) -> Result:
        """Every element has its own replicas and retries."""

        def validate(result: Result) -> bool:
            if options.validate is None:
                return True
            check = self._library.function(options.validate, options.validate_captures)
            return bool(self._call(lambda v: bool(check(v)), [result.value]))

        return self._apart(recipe, inputs, lambda once: self._judge.insist(once, options, validate))

    def _block_result(self, values: list[Any]) -> Result:
        self._context.elements_done = None
        if Ref in set(map(type, values)):
            raise TypeError("a mapped kernel cannot return a Ref; use transform for these keys")
        return self._with_definitions(freeze(to_plain(block_of(values)), self._files))


def _with_keywords(function: Callable[..., Any], keywords: tuple[str, ...], *values: Any) -> Any:
    positional = len(values) - len(keywords)
    return function(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))


def _spans(recipe: Transform) -> list[bool]:
    """For each parameter of a mapped function, whether every call gets its own element."""
    return [parse(source).is_span for source in recipe.inputs] + [False] * len(recipe.args)


def _elements(plain: Any) -> Iterable[Any]:
    block = from_plain(plain)
    if type(block) is list and not all(issubclass(t, _IMMUTABLE) for t in set(map(type, block))):
        return map(copy.deepcopy, block)  # Those of one pickle may share their parts.
    return block


def _as_array(block: Any) -> Any:
    if isinstance(block, Scalars):
        return block.array
    return block if isinstance(block, Ragged | Resident) else np.asanyarray(block)
