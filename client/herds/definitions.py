"""The calls that define keys. They check, freeze and queue, and never wait for an answer."""

from __future__ import annotations

import contextlib
import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from threading import get_ident
from typing import Annotated, Any, TypeAlias

import msgspec
import xxhash

from herds.ranges import Placed, Rows, as_range, chunks, map_chunk_keys
from herds.session.regions import Region
from herds_proto import ops
from herds_proto.blocks import to_plain
from herds_proto.code import Code, Registered, capture, check_captures
from herds_proto.keys import (
    FIELD_CHARS_MAX,
    INT64_MAX,
    INT64_MIN,
    Address,
    KeyRange,
    Ref,
    check_key,
    check_pe,
    home_of,
    pack,
    parse,
)
from herds_proto.link.window import OPERATION_BYTES_MAX
from herds_proto.ops import Builtin, Options, Put, Transform
from herds_proto.values import FROZEN, FileStore, Large, Packed, freeze

KeyLike: TypeAlias = tuple[Any, Any, Any] | Ref
RangeLike: TypeAlias = KeyRange | Ref
Function: TypeAlias = Callable[..., Any] | Registered | str

_DEFAULT_RETRIES = 3
_FEW = 32  # So many inputs or arguments cannot make a definition too big.
_new = object.__new__
_Int64 = Annotated[int, msgspec.Meta(ge=INT64_MIN, le=INT64_MAX)]
_Field = _Int64 | Annotated[str, msgspec.Meta(max_length=FIELD_CHARS_MAX)]
_NumberedKeys = list[tuple[_Field, _Int64, _Field]]


class Definitions(ABC):
    npes: int
    pe: int | None

    def __init__(self, npes: int, pe: int | None) -> None:
        self.npes, self.pe = npes, pe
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

    def home(self, key: KeyLike) -> int:
        """The PE on which a client's bare key lives."""
        return home_of(check_key(key.key if type(key) is Ref else key).index, self.npes)

    def put(self, key: KeyLike | KeyRange, value: Any, *, pe: int | None = None) -> Any:
        """Define `key` as a copy of `value`. For a range, `value[i]` goes to its i-th key."""
        if type(key) is not tuple and (placed := as_range(key, pe, self.npes)):
            return self._put_range(placed, value)
        ref = self._locate(key, pe)
        kind = type(value)
        if kind is float or (kind is int and INT64_MIN <= value <= INT64_MAX):
            self._emit(ref.pe, Put(ref.address, value))
        else:
            stored = freeze(value, self._staging(ref.pe))
            self._emit_weighed(ref.pe, Put(ref.address, stored), (stored,))
        return ref

    def transform(
        self,
        out: KeyLike | list[KeyLike],
        fn: Function,
        inputs: Iterable[KeyLike] = (),
        *,
        args: Iterable[Any] = (),
        pe: int | None = None,
        device: str = "cpu",
        replicas: int = 1,
        spread: bool = False,
        validate: Function | None = None,
        retries: int | None = None,
    ) -> Any:
        """Define `out` lazily as `fn(*input_values, *args)`, and return its `Ref`.

        With a list of keys, `fn` runs once, on the first one's PE, and returns a value for each.
        """
        options = None
        if device != "cpu" or replicas != 1 or spread or validate or retries is not None:
            options = self._options(device, replicas, spread, retries)
        if type(inputs) is not list and inputs != ():
            _require_several(inputs, "inputs")
        sources = tuple([self._locate(key, pe).address for key in inputs]) if inputs != () else ()
        if type(out) is list:
            refs = [self._locate(key, pe) for key in out]
            return self._transform_many(
                refs, fn, sources, args, options or Options(retries=-1), validate
            )
        ref = self._locate(out, pe)
        self._define(ref.pe, ref.address, fn, sources, args, options, validate)
        return ref

    def map(
        self,
        out: RangeLike,
        fn: Function,
        inputs: Iterable[KeyLike | KeyRange] = (),
        *,
        vectorized: bool = False,
        chunk: int | None = None,
        args: Iterable[Any] = (),
        pe: int | None = None,
        device: str = "cpu",
        replicas: int = 1,
        spread: bool = False,
        validate: Function | None = None,
        retries: int | None = None,
    ) -> RangeLike:
        """`transform` across equally long ranges, element by element or else block by block.

        A single key among the inputs goes whole to every call. A PE evaluates and stores up to
        `chunk` keys together.
        """
        target = self._range(out, pe)
        _require_several(inputs, "inputs")
        sources = [as_range(k, pe, self.npes) or self._locate(k, pe).address for k in inputs]
        ranges = [source for source in sources if isinstance(source, Placed)]
        options = self._options(device, replicas, spread, retries)
        options.mapping = "vectorized" if vectorized else "each"
        size = map_chunk_keys(
            target, ranges, self.npes, chunk, vectorized=vectorized, spread=spread
        )
        fn, args = self._frozen(fn, 0), tuple(args)
        # Arguments may be large, so they are frozen once for each PE and not for each chunk.
        model = functools.cache(
            lambda where: self._recipe(where, fn, *_captured(fn), args, options, validate)
        )
        for _, ((where, address), *read) in chunks([target, *ranges], self.npes, size):
            spans = (span.address for span in read)
            addresses = tuple(next(spans) if isinstance(s, Placed) else s for s in sources)
            recipe = msgspec.structs.replace(model(where), out=address, inputs=addresses)
            self._emit_recipe(where, recipe)
        return target.handle

    def concat(
        self, out: KeyLike, keys: Iterable[KeyLike] | RangeLike, *, pe: int | None = None
    ) -> Ref:
        """Define `out` lazily as the values of `keys`, joined in order."""
        ref = self._locate(out, pe)
        span: tuple[int, ...] = ()
        if placed := as_range(keys, pe, self.npes):
            sources = [chunk.address for _, (chunk,) in chunks([placed], self.npes)]
            span = (placed.keys.range.start, placed.keys.range.step, len(placed.keys))
        else:
            _require_several(keys, "keys")
            sources = self._addresses(keys, pe)
        self._emit_recipe(ref.pe, Transform(ref.address, Builtin.CONCAT, tuple(sources), span))
        return ref

    def transfer_to_remote(
        self, key: KeyLike | KeyRange, pe: int, *, as_key: KeyLike | KeyRange | None = None
    ) -> Any:
        """Evaluate `key` now and push its value to `pe`, as `as_key` or else the same key."""
        target = _bare(key if as_key is None else as_key)
        return self._alias(target, check_pe(pe, self.npes), key, None, eager=True)

    def transfer_from_remote(
        self, key: KeyLike | KeyRange, pe: int, *, as_key: KeyLike | KeyRange | None = None
    ) -> Any:
        """Define `as_key`, or else the same key, as `pe`'s `key`, pulled when first needed."""
        target = _bare(key) if as_key is None else as_key
        return self._alias(target, None, _bare(key), check_pe(pe, self.npes), eager=False)

    def register(self, fn: Function, *, name: str | None = None) -> Registered:
        """Freeze `fn` once. The handle stands for it, and so does `name`, from any client."""
        if isinstance(fn, str):
            raise TypeError(f"register takes a function, not the name {fn!r}")
        handle = self._frozen(fn, 0)
        assert isinstance(handle, Registered)
        if callable(fn) and Large in map(type, handle.captures):
            # A handle can be pickled and a file cannot, so these go with the code.
            handle = Registered(capture(functools.partial(fn))[0], ())
        if name is not None:
            if not isinstance(name, str) or not 0 < len(name) <= FIELD_CHARS_MAX:
                raise ValueError(f"a name is a str of 1 to {FIELD_CHARS_MAX} characters")
            self._register_name(name.encode().decode(), handle)
        return handle

    @abstractmethod
    def _register_name(self, name: str, handle: Registered) -> None: ...

    # Keys

    def _locate(self, key: Any, pe: int | None) -> Ref:
        """The place of a single key. It runs for every key of every call, so it is spelled out."""
        if type(key) is tuple and len(key) == 3:
            namespace, index, version = key
            if not (
                type(index) is int
                and type(version) is int
                and 0 <= index | version <= INT64_MAX
                and (
                    len(namespace) <= FIELD_CHARS_MAX
                    if type(namespace) is str
                    else type(namespace) is int and 0 <= namespace <= INT64_MAX
                )
            ):
                namespace, index, version = check_key(key)
        elif type(key) is Ref:
            if key.pe >= self.npes:
                check_pe(key.pe, self.npes)
            if key.is_range:
                raise TypeError(f"a single key is needed here, not {key!r}; see map and concat")
            return key
        else:
            namespace, index, version = check_key(key)
        if pe is None:
            pe = self.pe
            if pe is None:
                pe = index % self.npes if type(index) is int else home_of(index, self.npes)
        elif type(pe) is not int or not 0 <= pe < self.npes:
            pe = check_pe(pe, self.npes)
        ref = _new(Ref)
        ref.address = pack((pe, namespace, index, version))
        ref.pe = pe
        ref.is_range = False
        return ref

    def _addresses(self, keys: Iterable[KeyLike], pe: int | None) -> list[Address]:
        keys = list(keys)
        where = self.pe if pe is None else check_pe(pe, self.npes)
        if len(keys) > _FEW and set(map(type, keys)) == {tuple}:
            with contextlib.suppress(msgspec.ValidationError):  # Then `_locate` finds the cause.
                checked = msgspec.convert(keys, _NumberedKeys)
                if where is None:
                    return [pack((key[1] % self.npes, *key)) for key in checked]
                return list(map(pack, map((where,).__add__, checked)))
        return [self._locate(key, pe).address for key in keys]

    def _range(self, keys: Any, pe: int | None) -> Placed:
        if placed := as_range(keys, pe, self.npes):
            return placed
        raise TypeError(f"a KeyRange is needed here, not {keys!r:.80}")

    def _put_range(self, placed: Placed, value: Any) -> RangeLike:
        rows = Rows(value, len(placed.keys))
        for positions, (chunk,) in chunks([placed], self.npes, rows.chunk_keys):
            stored = freeze(to_plain(rows.block(positions)), self._staging(chunk.pe))
            self._emit_weighed(chunk.pe, Put(chunk.address, stored, block=True), (stored,))
        return placed.handle

    def _alias(
        self, key: Any, pe: int | None, source: Any, source_pe: int | None, *, eager: bool
    ) -> Any:
        options, handle = None, None
        if target := as_range(key, pe, self.npes):
            spans = chunks([target, self._range(source, source_pe)], self.npes)
            pairs = [(*chunk, read.address) for _, (chunk, read) in spans]
            options, handle = Options(), target.handle
        else:
            handle = self._locate(key, pe)
            pairs = [(handle.pe, handle.address, self._locate(source, source_pe).address)]
        for owner, address, read in pairs:
            if address != read:  # Else the key is where it should be already.
                self._emit_recipe(
                    owner, Transform(address, Builtin.ALIAS, (read,), options=options)
                )
            else:
                self._note(owner, address)
            if eager:
                self._emit(owner, ops.Evaluate(address))
        return handle

    # Recipes

    def _define(
        self,
        pe: int,
        out: Address,
        fn: Function,
        inputs: tuple[Address, ...],
        args: Iterable[Any],
        options: Options | None,
        validate: Function | None,
    ) -> None:
        code, captures = (fn.code, fn.captures) if type(fn) is Registered else _captured(fn)
        if type(code) is Code and code.id in self._uploaded[pe] and type(args) is tuple:
            # Most small tasks have nothing to send ahead, to freeze or to weigh.
            for value in args + captures:
                kind = type(value)
                if not ((kind is int and INT64_MIN <= value <= INT64_MAX) or kind is float):
                    break
            else:
                if options is None and len(inputs) <= _FEW:
                    eager = False
                    if self._regions and (region := self._regions.get(get_ident())) is not None:
                        region[pe].append(out)
                        eager = not inputs
                    self._emit(pe, Transform(out, code.id, inputs, args, captures, None, eager))
                    return
        recipe = self._recipe(pe, fn, code, captures, args, options, validate)
        recipe.out, recipe.inputs = out, inputs
        self._emit_recipe(pe, recipe)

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
            check, its_captures = self._prepared(validate, *_captured(validate), pe)
            retries = options.retries if options.retries >= 0 else _DEFAULT_RETRIES
            options = msgspec.structs.replace(
                options, validate=check, validate_captures=its_captures, retries=retries
            )
        elif options is not None and options.retries < 0:
            retries = _DEFAULT_RETRIES if options.replicas > 1 else 0
            options = msgspec.structs.replace(options, retries=retries)
        return options

    def _transform_many(
        self,
        outs: list[Ref],
        fn: Function,
        inputs: tuple[Address, ...],
        args: Iterable[Any],
        options: Options,
        validate: Function | None,
    ) -> list[Ref]:
        """The kernel defines one hidden key, from which each output picks its value."""
        if not outs or len(set(outs)) < len(outs):
            raise ValueError("the outputs must be one or more different keys")
        runner, first = outs[0].pe, parse(outs[0].address)
        group = xxhash.xxh3_64_hexdigest(b"".join(ref.address for ref in outs))
        joint = first.tagged(f"outputs {group}", runner)
        options.outputs = len(outs)
        self._define(runner, joint, fn, inputs, args, options, validate)
        for position, ref in enumerate(outs):
            # Picking happens at the source, so that only this output's value travels.
            local = ref.pe == runner
            picked = ref.address if local else first.tagged(f"output {position} {group}", runner)
            self._emit_recipe(runner, Transform(picked, Builtin.PICK, (joint,), (position,)))
            if not local:
                self._emit_recipe(ref.pe, Transform(ref.address, Builtin.ALIAS, (picked,)))
        return outs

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
            if not isinstance(values, list):
                raise TypeError(f"args must be a tuple or a list, not {values!r:.80}")
            values = tuple(values)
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
        if len(recipe.inputs) + len(values) > _FEW:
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


def _captured(fn: Function) -> tuple[Code | str, tuple[Any, ...]]:
    if isinstance(fn, Registered):
        return fn.code, fn.captures
    return (fn.encode().decode(), ()) if isinstance(fn, str) else capture(fn)


def _require_several(keys: Any, role: str) -> None:
    is_key = isinstance(keys, tuple) and keys and isinstance(keys[0], int | str)
    if is_key or isinstance(keys, KeyRange | Ref):
        raise TypeError(f"the {role} must be a list of keys, as in [{keys!r:.80}]")


def _bare(key: Any) -> Any:
    return key.key if type(key) is Ref else key
