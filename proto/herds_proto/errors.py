"""The errors that HERDS raises, and the form in which they travel."""

from __future__ import annotations

import contextlib
import pickle
import traceback

from msgspec import Struct

_TEXT_CHARS_MAX = 1 << 16
_CAUSE_BYTES_MAX = 1 << 20


class HerdsError(Exception):
    """The base of every error below."""

    origin = b""  # See `Fault`.


class MissingKey(HerdsError):
    """A key that is needed has not been defined."""


class DuplicateKey(HerdsError):
    """A key was defined again, differently."""


class CycleError(HerdsError):
    """A key depends on itself."""


class TransformError(HerdsError):
    """A kernel failed. `__cause__` is what it raised, where that can be rebuilt."""


class ProgramError(HerdsError):
    """A program failed on some rank, or its ranks called different collectives."""


class ValidationFailed(HerdsError):
    """No attempt gave a result that the replicas agreed on and `validate` accepted."""


class Diverged(HerdsError):
    """Recomputing a lost value gave something other than what was handed out."""


class NodeLost(HerdsError):
    """A node that is needed cannot be reached."""


class DeviceUnavailable(HerdsError):
    """A transform asked for a device that its node does not have."""


class OutOfSpace(HerdsError):
    """A node's disk or memory is full."""


class AuthError(HerdsError):
    """The two ends do not share the cluster's credentials."""


class VersionMismatch(HerdsError):
    """The two ends run different versions of Python, the protocol or the journal format."""


class ConfigError(HerdsError):
    """A peers file, an option or a data directory is wrong."""


class Cancelled(HerdsError):
    """Somebody cancelled the work, as with `herdsctl cancel`."""


class Timeout(HerdsError, TimeoutError):
    """A call's `timeout` passed."""


class AttemptsFailed(ValidationFailed, TransformError):
    """A kernel that was given retries raised on its last attempt."""


_KINDS: dict[str, type[HerdsError]] = {
    kind.__name__: kind for kind in (*HerdsError.__subclasses__(), AttemptsFailed)
}


class Fault(Struct, array_like=True, frozen=True):
    """An error as data."""

    kind: str
    message: str
    cause: bytes = b""  # The user's exception, pickled.
    origin: bytes = b""  # The address of the key that keeps this failure, if one does.

    @classmethod
    def of(cls, error: HerdsError) -> Fault:
        return cls(type(error).__name__, _printable(str(error)))

    @classmethod
    def raised(cls, kind: type[HerdsError], where: str, error: BaseException) -> Fault:
        """Describe an exception from user code, with its traceback."""
        # Imported here, since it loads NumPy, and a node must cap NumPy's threads before that.
        from herds_proto.pickling import dumps

        summary = "".join(traceback.format_exception_only(error)).strip()
        trace = "".join(traceback.format_exception(error))
        message = f"{where} raised {_printable(summary)}\n\nRemote {_printable(trace)}"
        cause = b""
        with contextlib.suppress(Exception):  # The text above stands in for what won't pickle.
            cause = dumps(error)
        return cls(kind.__name__, message, cause if len(cause) <= _CAUSE_BYTES_MAX else b"")

    def error(self) -> HerdsError:
        error = _KINDS.get(self.kind, HerdsError)(self.message)
        if self.origin:
            error.origin = self.origin
        if self.cause:
            with contextlib.suppress(Exception):  # Many exceptions pickle but do not load.
                error.__cause__ = pickle.loads(self.cause)
        return error


def _printable(text: str) -> str:
    half = _TEXT_CHARS_MAX // 2
    if len(text) > _TEXT_CHARS_MAX:
        text = f"{text[:half]}\n[...]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()
