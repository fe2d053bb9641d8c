"""Freezes a function, its arguments and its options into a recipe, and sends that on its way."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from threading import get_ident
from typing import Any, TypeAlias

import msgspec

from herds.locating import Locator
from herds.session.regions import Region
from herds_proto.code import Code, Registered, capture, check_captures
from herds_proto.keys import INT64_MAX, INT64_MIN, Address
from herds_proto.link.window import OPERATION_BYTES_MAX
from herds_proto.ops import Options, Transform
from herds_proto.values import FROZEN, FileStore, Large, Packed, freeze

Function: TypeAlias = Callable[..., Any] | Registered | str

FEW = 32  # So many inputs or arguments cannot make a definition too big.
_DEFAULT_RETRIES = 3


class RecipeWriter(Locator, ABC):
    def __init__(self, npes: int, pe: int | None) -> None:
        super().__init__(npes, pe)
        self._regions: dict[int, Region] = {}  # Each thread's innermost.
        self._uploaded: Sequence[Container[int]] = [()] * npes  # Code that need not be sent.

    @abstractmethod
    def _emit(self, pe: int, definition: Any) -> None: ...

    @abstractmethod
    def _emit_heavy(self, pe: int, definition: Any, nbytes: int, files: list[Large]) -> None: ...

    @abstractmethod
    def _send_code(self, pe: int, code: Code) -> None:
        """See that `pe` has `code` before the next definition."""

    @abstractmethod
    def _staging(self, pe: int) -> FileStore: ...

    def _recipe(
        self,
        pe: int,
        fn: Function,
        code: Code | str,
        captures: tuple[Any, ...],
        args: Iterable[Any],
        options: Options | None,
        validate: Function | None,
    ) -> Transform:
        """A recipe for `pe` that has yet to be given its keys."""
        code_id, captures = self._prepared(fn, code, captures, pe)
        args = self._freeze_all(args, pe)
        options = self._completed(options, validate, pe)
        return Transform(b"", code_id, (), args, captures, options)

    def _completed(
        self, options: Options | None, validate: Function | None, pe: int
    ) -> Options | None:
        """The options as a recipe on `pe` holds them: with the check, and the default retries."""
        if validate is not None:
            assert options is not None
            check, its_captures = self._prepared(validate, *captured(validate), pe)
            retries = options.retries if options.retries >= 0 else _DEFAULT_RETRIES
            options = msgspec.structs.replace(
                options, validate=check, validate_captures=its_captures, retries=retries
            )
        elif options is not None and options.retries < 0:
            retries = _DEFAULT_RETRIES if options.replicas > 1 else 0
            options = msgspec.structs.replace(options, retries=retries)
        return options

    def _options(self, device: Any, replicas: int, spread: bool, retries: int | None) -> Options:
        """The options as given; negative `retries` stands for the default."""
        if device not in ("cpu", "gpu", "auto"):
            raise ValueError(f'device must be "cpu", "gpu" or "auto", not {device!r:.80}')
        replicas = operator.index(replicas)
        if replicas < 1:
            raise ValueError(f"replicas must be at least 1, not {replicas}")
        if spread and replicas > self.npes:
            raise ValueError(f"cannot spread {replicas} replicas over {self.npes} PEs")
        if retries is not None and operator.index(retries) < 0:
            raise ValueError(f"retries must not be negative, but is {retries}")
        retries = -1 if retries is None else operator.index(retries)
        return Options(replicas=replicas, spread=bool(spread), retries=retries, device=device)

    def _prepared(
        self, fn: Function, code: Code | str, captures: tuple[Any, ...], pe: int
    ) -> tuple[int | str, tuple[Any, ...]]:
        """How a recipe on `pe` refers to a function."""
        if isinstance(code, str):
            return code, ()
        if type(fn) is not Registered:
            captures = self._freeze_captures(fn, captures, pe)
        self._send_code(pe, code)
        return code.id, captures

    def _frozen(self, fn: Function, pe: int) -> Registered | str:
        if isinstance(fn, Registered | str):
            return fn
        code, captures = capture(fn)
        return Registered(code, self._freeze_captures(fn, captures, pe))

    def _freeze_captures(self, fn: Any, captures: Sequence[Any], pe: int) -> tuple[Any, ...]:
        try:
            return self._freeze_all(captures, pe)
        except TypeError:
            check_captures(fn)  # It can name the variable.
            raise

    def _freeze_all(self, values: Iterable[Any], pe: int) -> tuple[Any, ...]:
        if type(values) is not tuple:
            values = as_args(values)
        for value in values:
            kind = type(value)
            if not (kind is float or (kind is int and INT64_MIN <= value <= INT64_MAX)):
                files = self._staging(pe)
                return tuple([freeze(value, files) for value in values])
        return values

    def _emit_recipe(self, pe: int, recipe: Transform) -> None:
        values = recipe.args + recipe.captures
        if recipe.options is not None:
            values += recipe.options.validate_captures
        if len(recipe.inputs) + len(values) > FEW:
            nbytes = sum(map(len, recipe.inputs)) + 2 * len(recipe.inputs) + 9 * len(values)
            self._emit_weighed(pe, recipe, values, nbytes)
        elif values and not FROZEN.isdisjoint(map(type, values)):
            self._emit_weighed(pe, recipe, values)
        else:
            self._emit(pe, recipe)
        if self._regions:
            self._note(pe, recipe.out)

    def _note(self, pe: int, address: Address) -> None:
        if (region := self._regions.get(get_ident())) is not None:
            region[pe].append(address)

    def _emit_weighed(
        self, pe: int, definition: Any, values: Sequence[Any], nbytes: int = 0
    ) -> None:
        self._emit_heavy(pe, definition, *self._weigh(values, nbytes))

    def _weigh(self, values: Sequence[Any], nbytes: int = 0) -> tuple[int, list[Large]]:
        """The bytes that stored values add to a message, and their files."""
        files: dict[Large, None] = {}
        for value in values:
            if type(value) is Large:
                files[value] = None
            elif type(value) is Packed:
                nbytes += value.nbytes
            elif type(value) is str or type(value) is bytes:
                nbytes += len(value)
        if nbytes > OPERATION_BYTES_MAX:
            raise ValueError(
                f"this call's keys and small arguments take {nbytes >> 20:,} MiB, and the limit "
                f"is {OPERATION_BYTES_MAX >> 20} MiB. Use a KeyRange, or a tree of transforms."
            )
        return nbytes, list(files)


def as_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {args!r:.80}")
    return tuple(args)


def captured(fn: Function) -> tuple[Code | str, tuple[Any, ...]]:
    if isinstance(fn, Registered):
        return fn.code, fn.captures
    return (fn.encode().decode(), ()) if isinstance(fn, str) else capture(fn)
