"""The calls that define keys. They check, freeze and queue, and never wait for an answer."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterable
from threading import get_ident
from typing import Any

import msgspec
import xxhash

from herds.locating import KeyLike, RangeLike
from herds.ranges import Placed, Rows, as_range, chunks, map_chunk_keys
from herds.recipes import FEW, Function, RecipeWriter, as_args, captured
from herds_proto import ops
from herds_proto.blocks import to_plain
from herds_proto.code import Code, Registered, capture
from herds_proto.keys import (
    FIELD_CHARS_MAX,
    INT64_MAX,
    INT64_MIN,
    Address,
    KeyRange,
    Ref,
    check_pe,
    not_single,
    parse,
)
from herds_proto.ops import Builtin, Options, Put, Transform
from herds_proto.values import Large, freeze


class Definitions(RecipeWriter):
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
        if (
            device != "cpu"
            or replicas != 1
            or spread
            or validate is not None
            or retries is not None
        ):
            options = self._options(device, replicas, spread, retries)
        sources: tuple[Address, ...] = ()
        if type(inputs) is list:
            sources = self._addresses(inputs, pe)
        elif type(inputs) is not tuple or inputs:
            _require_several(inputs, "inputs")
            sources = self._addresses(inputs, pe)
        if type(out) is list:
            refs = [self._locate(key, pe) for key in out]
            return self._transform_many(
                refs, fn, sources, args, options or Options(retries=-1), validate
            )
        ref = self._locate(out, pe)
        pe, address = ref.pe, ref.address
        code, captures = (fn.code, fn.captures) if type(fn) is Registered else captured(fn)
        if type(code) is Code and code.id in self._uploaded[pe] and type(args) is tuple:
            # Most small tasks have nothing to send ahead, to freeze or to weigh.
            for value in args + captures:
                kind = type(value)
                if not ((kind is int and INT64_MIN <= value <= INT64_MAX) or kind is float):
                    break
            else:
                if options is None and (not sources or len(sources) <= FEW):
                    eager = False
                    if self._regions and (region := self._regions.get(get_ident())) is not None:
                        region[pe].append(address)
                        eager = not sources
                    self._emit(
                        pe, Transform(address, code.id, sources, args, captures, None, eager)
                    )
                    return ref
        recipe = self._recipe(pe, fn, code, captures, args, options, validate)
        recipe.out, recipe.inputs = address, sources
        self._emit_recipe(pe, recipe)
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
        _require_several(inputs, "inputs", takes_ranges=True)
        sources = [as_range(k, pe, self.npes) or self._locate(k, pe).address for k in inputs]
        ranges = [source for source in sources if isinstance(source, Placed)]
        options = self._options(device, replicas, spread, retries)
        options.mapping = "vectorized" if vectorized else "each"
        size = map_chunk_keys(
            target, ranges, self.npes, chunk, vectorized=vectorized, spread=spread
        )
        fn, args = self._frozen(fn, 0), as_args(args)
        # Arguments may be large, so they are frozen once for each PE and not for each chunk.
        model = functools.cache(
            lambda where: self._recipe(where, fn, *captured(fn), args, options, validate)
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
            sources = tuple(chunk.address for _, (chunk,) in chunks([placed], self.npes))
            span = (placed.keys.range.start, placed.keys.range.step, len(placed.keys))
        else:
            _require_several(keys, "keys")
            sources = self._addresses(keys, pe)
        self._emit_recipe(ref.pe, Transform(ref.address, Builtin.CONCAT, sources, span))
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
        recipe = self._recipe(runner, fn, *captured(fn), args, options, validate)
        self._emit_recipe(runner, msgspec.structs.replace(recipe, out=joint, inputs=inputs))
        for position, ref in enumerate(outs):
            # Picking happens at the source, so that only this output's value travels.
            local = ref.pe == runner
            picked = ref.address if local else first.tagged(f"output {position} {group}", runner)
            self._emit_recipe(runner, Transform(picked, Builtin.PICK, (joint,), (position,)))
            if not local:
                self._emit_recipe(ref.pe, Transform(ref.address, Builtin.ALIAS, (picked,)))
        return outs


def _require_several(keys: Any, role: str, *, takes_ranges: bool = False) -> None:
    if isinstance(keys, KeyRange) and not takes_ranges:
        raise not_single(keys)
    is_key = isinstance(keys, tuple) and keys and isinstance(keys[0], int | str)
    if is_key or isinstance(keys, KeyRange | Ref):
        raise TypeError(f"the {role} must be a list of keys, as in [{keys!r:.80}]")
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        raise TypeError(f"the {role} must be a list of keys, not {keys!r:.80}")


def _bare(key: Any) -> Any:
    return key.key if type(key) is Ref else key
