"""Users' code, loaded once and kept while it is in use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from herds_proto.code import Loaded, load
from herds_proto.ops import Upload
from herds_proto.values import FROZEN, thaw
from herds_server.core.residents import Resident, on_host

TO_THAW = FROZEN | {Resident}
_LOADED_MAX = 256


class Library:
    def __init__(self, uploads: Mapping[int, Upload]) -> None:
        self._uploads = uploads
        self.loaded: Callable[[Any], Loaded] = functools.lru_cache(_LOADED_MAX)(self._load)

    def function(self, code: Any, captures: Sequence[Any]) -> Callable[..., Any]:
        return self.loaded(code).bind(thawed(captures))

    def name(self, code: Any) -> str:
        upload = self._uploads.get(code)
        return upload.name if upload else "kernel"

    def _load(self, code: int) -> Loaded:
        return load(thaw(self._uploads[code].payload))


def thawed(values: Sequence[Any]) -> list[Any]:
    if TO_THAW.isdisjoint(map(type, values)):
        return list(values)
    return [thaw(on_host(value)) if type(value) in TO_THAW else value for value in values]
