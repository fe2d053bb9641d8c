"""What `herds.context()` gives inside a kernel."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sized
from typing import Any

import numpy as np
import xxhash

from herds.calls import Context
from herds.device import CPU, Device
from herds.session.session import Session
from herds_proto import ops
from herds_proto.code import Code, Registered
from herds_proto.errors import HerdsError
from herds_proto.keys import Address, Key, KeyRange, Ref, parse, ref_to
from herds_proto.values import FileStore, Large

current = threading.local()


def context() -> Any:
    """The context of the kernel or program that is running on this thread."""
    try:
        return current.context
    except AttributeError:
        raise HerdsError("herds.context() only works inside a kernel or a program") from None


class KernelContext(Context):
    """Its definitions are only noted. They take effect if the kernel's result is accepted.

    One object serves every kernel of its thread; the evaluator points it at each in turn.
    """

    device: Device = CPU
    recipe: ops.Transform

    def __init__(self, rank: int, npes: int, files: FileStore) -> None:
        super().__init__(npes, rank)
        self.host = rank  # Where the kernel runs. For a spread replica that is not `pe`.
        self.attempt = 0
        self.replica = 0
        self.elements_done: Sized | None = None  # In a map, its length is the current position.
        self.definitions: list[Any] = []
        self.uploads: dict[int, ops.Upload] = {}
        self.seeded: tuple[Address, np.random.Generator] | None = None
        self._files = files
        self._upload_of = functools.lru_cache(64)(self._upload_of)  # type: ignore[method-assign]

    @property
    def xp(self) -> Any:
        """`numpy`, or `cupy` on a GPU."""
        return self.device.xp

    @property
    def key(self) -> Key | KeyRange:
        """The key being computed: the first of several outputs, or a vectorized map's chunk."""
        return parse(self._element(self.recipe.out)).key

    @property
    def inputs(self) -> list[Ref]:
        return [ref_to(self._element(address)) for address in self.recipe.inputs]

    @property
    def rng(self) -> np.random.Generator:
        """Seeded by PE, key and attempt, so that replicas agree and a replay is exact."""
        address = self._element(self.recipe.out)
        if self.seeded is None or self.seeded[0] != address:
            seed = xxhash.xxh3_128_intdigest(parse(address).visible)
            self.seeded = address, np.random.default_rng([seed, self.attempt])
        return self.seeded[1]

    def _element(self, address: Address) -> Address:
        place = parse(address)
        if self.elements_done is None or not place.is_span:
            return address
        return place.at(place.indices[len(self.elements_done)])

    @property
    def _session(self) -> Session:  # type: ignore[override]
        raise HerdsError(
            "a kernel may define keys, but it may not wait for, list or delete any. Make what it "
            "needs an input, or define a transform that does the rest and return its Ref."
        )

    def _emit(self, pe: int, definition: Any) -> None:
        self.definitions.append(definition)

    def _emit_heavy(self, pe: int, definition: Any, nbytes: int, files: list[Large]) -> None:
        self.definitions.append(definition)

    def _staging(self, pe: int) -> FileStore:
        return self._files

    def _send_code(self, pe: int, code: Code) -> None:
        self.uploads[code.id] = self._upload_of(code, self.host)

    def _register_name(self, name: str, handle: Registered) -> None:
        raise HerdsError("a kernel cannot name a transform; do that from a client or a program")
