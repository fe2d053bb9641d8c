"""The Store service: each typed call becomes the `Context` calls that a Python client would make.

A call in progress has a context and a thread to itself, so it hears only its own refusals.
"""

from __future__ import annotations

import asyncio
import contextlib
import pkgutil
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import grpc
from grpc import StatusCode

from herds.calls import Context
from herds.session.session import Session
from herds_proto import errors
from herds_proto.keys import describe
from herds_proto.link.channels import MESSAGE_BYTES_MAX
from herds_proto.v1 import store_pb2 as pb
from herds_proto.v1 import store_pb2_grpc
from herds_server.net import messages
from herds_server.worker import Interrupted, Worker

T = TypeVar("T")

CALLS_MAX = 128

_GRACE_S = 0.5  # For a withdrawn call to notice by itself, before it is interrupted.
_STATUS_TEXT_BYTES_MAX = 2000  # Escaping can triple it, and gRPC drops trailers past 8 KB.
_STATUSES: dict[type[BaseException], StatusCode] = {
    errors.MissingKey: StatusCode.NOT_FOUND,
    errors.DuplicateKey: StatusCode.ALREADY_EXISTS,
    errors.NodeLost: StatusCode.UNAVAILABLE,
    errors.OutOfSpace: StatusCode.RESOURCE_EXHAUSTED,
    errors.Diverged: StatusCode.DATA_LOSS,
    errors.HerdsError: StatusCode.FAILED_PRECONDITION,
    messages.NotRepresentable: StatusCode.FAILED_PRECONDITION,
    messages.TooLarge: StatusCode.RESOURCE_EXHAUSTED,
    TypeError: StatusCode.INVALID_ARGUMENT,
    ValueError: StatusCode.INVALID_ARGUMENT,
    BaseException: StatusCode.INTERNAL,
}


class Sessions(Protocol):
    def open_session(self) -> Session: ...

    async def close_session(self, session: Session) -> None: ...


class StoreService(store_pb2_grpc.StoreServicer):
    def __init__(self, sessions: Sessions, recovered: Awaitable[object]) -> None:
        self._sessions, self._recovered = sessions, recovered
        self._idle: list[_Clerk] = []
        self._hired = 0

    async def Put(self, request: pb.PutRequest, rpc: Any) -> pb.PutResponse:
        return await self._serve(_put, request, rpc)

    async def Register(self, request: pb.RegisterRequest, rpc: Any) -> pb.RegisterResponse:
        return await self._serve(_register, request, rpc)

    async def Transform(self, request: pb.TransformRequest, rpc: Any) -> pb.TransformResponse:
        return await self._serve(_transform, request, rpc)

    async def Fetch(self, request: pb.FetchRequest, rpc: Any) -> pb.FetchResponse:
        return await self._serve(_fetch, request, rpc)

    async def Inspect(self, request: pb.InspectRequest, rpc: Any) -> pb.InspectResponse:
        return await self._serve(_inspect, request, rpc)

    async def _serve(
        self, call: Callable[[Context, Any], T], request: Any, rpc: grpc.aio.ServicerContext[Any, T]
    ) -> T:
        await asyncio.shield(self._recovered)
        if not self._idle:
            if self._hired == CALLS_MAX:
                text = f"this node has {CALLS_MAX} calls in progress; try later, or another node"
                await rpc.abort(StatusCode.RESOURCE_EXHAUSTED, text)
            self._hired += 1
            self._idle.append(_Clerk(self._sessions, self._idle.append))
        outcome = await self._idle.pop().run(lambda context: call(context, request))
        if isinstance(outcome, BaseException):
            await rpc.abort(*_status_of(outcome))
        return outcome


class _Clerk(Context):
    """A client that lives in the node, and serves one call after another on its own thread."""

    def __init__(self, sessions: Sessions, on_idle: Callable[[_Clerk], None]) -> None:
        self._sessions, self._on_idle = sessions, on_idle
        self._session = sessions.open_session()
        super().__init__(self._session.npes, None)
        self._loop = asyncio.get_running_loop()
        self._worker = Worker("herds-store")
        self._closing: set[asyncio.Task[None]] = set()

    async def run(self, call: Callable[[Context], T]) -> T | BaseException:
        outcome: T | BaseException = Interrupted()
        ended: asyncio.Future[None] = self._loop.create_future()

        def job() -> None:
            nonlocal outcome
            try:
                outcome = call(self)
            except BaseException as error:
                outcome = error

        self._worker.submit(ended, job, partial(self._loop.call_soon_threadsafe, self._end, ended))  # type: ignore[arg-type]
        try:
            await asyncio.shield(ended)
        except asyncio.CancelledError:
            if not ended.done():
                self._session.stop(Interrupted)
                self._loop.call_later(_GRACE_S, self._interrupt, ended)
            raise
        return outcome

    def _interrupt(self, ended: asyncio.Future[None]) -> None:
        if not ended.done():
            self._worker.interrupt(ended)
            self._loop.call_later(_GRACE_S, self._interrupt, ended)

    def _end(self, ended: asyncio.Future[None]) -> None:
        session = self._session
        windows = [line.window for line in session.lines.values()]
        if session.unapplied() or any(window.durable < window.sequence for window in windows):
            # The call was cut short, and its definitions may yet be refused.
            closing = asyncio.create_task(self._sessions.close_session(session))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
            self._session = self._sessions.open_session()
        else:
            session.halt = None
            with contextlib.suppress(errors.HerdsError):
                session.raise_refusal()
        self._on_idle(self)
        ended.set_result(None)


def _status_of(error: BaseException) -> tuple[StatusCode, str]:
    code = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    text = f"{type(error).__name__}: {error}".encode(errors="backslashreplace")
    if len(text) > _STATUS_TEXT_BYTES_MAX:
        half = _STATUS_TEXT_BYTES_MAX // 2
        text = text[:half] + b"\n[...]\n" + text[-half:]
    return code, text.decode(errors="ignore")


def _required(request: Any, field: str) -> Any:
    if not request.HasField(field):
        raise ValueError(f"the request has no {field}")
    return getattr(request, field)


def _put(context: Context, request: pb.PutRequest) -> pb.PutResponse:
    ref = messages.read_key(_required(request, "key"), context.npes)
    context.put(ref, messages.read_value(_required(request, "value")))
    context.flush()
    return pb.PutResponse(key=messages.write_key(ref))


def _register(context: Context, request: pb.RegisterRequest) -> pb.RegisterResponse:
    if not request.name or not request.WhichOneof("code"):
        raise ValueError("the request needs a name, and an import_path or source")
    context.register(_function_in(request), name=request.name)
    context.flush()
    return pb.RegisterResponse()


def _function_in(request: pb.RegisterRequest) -> Any:
    module: dict[str, Any] = {"__name__": "registered_source"}
    try:
        if request.HasField("import_path"):
            return pkgutil.resolve_name(request.import_path)
        exec(compile(request.source, f"<{request.name}>", "exec", dont_inherit=True), module)
    except (Exception, SystemExit) as error:
        subject = repr(request.import_path) if request.import_path else "the source"
        raise ValueError(f"loading {subject} raised {type(error).__name__}: {error}") from None
    if request.name not in module:
        raise ValueError(f"the source must define a function called {request.name!r}")
    return module[request.name]


def _transform(context: Context, request: pb.TransformRequest) -> pb.TransformResponse:
    if not request.name:
        raise ValueError("the request needs the name of a registered function")
    outputs = [messages.read_key(key, context.npes) for key in request.outputs]
    context.transform(
        outputs[0] if len(outputs) == 1 else [*outputs],
        request.name,
        [messages.read_key(key, context.npes) for key in request.inputs],
        args=[messages.read_value(value) for value in request.args],
        replicas=request.replicas or 1,
        spread=request.spread,
        validate=request.validate or None,
        retries=request.retries if request.HasField("retries") else None,
    )
    context.flush()
    return pb.TransformResponse(outputs=map(messages.write_key, outputs))


def _fetch(context: Context, request: pb.FetchRequest) -> pb.FetchResponse:
    ref = messages.read_key(_required(request, "key"), context.npes)
    value = context.fetch(ref, wait=request.wait)
    response = pb.FetchResponse(key=messages.write_key(ref), value=pb.Value())
    try:
        messages.write_value(value, response.value, raw_arrays=request.raw_arrays)
        if (nbytes := response.ByteSize()) > MESSAGE_BYTES_MAX:
            raise messages.TooLarge(nbytes)
    except (messages.NotRepresentable, messages.TooLarge) as error:
        remedy = "Fetch it from Python, or define a transform that converts or slices it."
        error.args = (f"{describe(ref.address)} {error}. {remedy}",)
        raise
    return response


def _inspect(context: Context, request: pb.InspectRequest) -> pb.InspectResponse:
    ref = messages.read_key(_required(request, "key"), context.npes)
    info = context.inspect(ref)
    return pb.InspectResponse(
        key=messages.write_key(ref),
        state=pb.KeyState.Value(f"KEY_STATE_{info.state.upper()}"),
        kernel=info.kernel,
        inputs=map(messages.write_input, info.inputs),
        size_bytes=info.nbytes,
        error=info.error,
    )
