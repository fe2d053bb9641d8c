"""The standard gRPC services by which probes and tools learn about a node: health, reflection."""

from __future__ import annotations

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

_STORE = "herds.v1.Store"
_REFLECTION = "grpc.reflection.v1alpha.ServerReflection"


class Health:
    """The state of the whole node, which is also that of the Store service."""

    def __init__(self, server: grpc.aio.Server) -> None:
        self._servicer = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    async def report(self, *, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in (health.OVERALL_HEALTH, _STORE):
            await self._servicer.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)


class Reflection(grpc.GenericRpcHandler):
    """Imports its implementation on first use, since few nodes are ever asked."""

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler[Any, Any] | None:
        if details.method != f"/{_REFLECTION}/ServerReflectionInfo":
            return None
        from grpc_reflection.v1alpha import reflection, reflection_pb2

        servicer = reflection.aio.ReflectionServicer([_STORE, health.SERVICE_NAME, _REFLECTION])
        return grpc.stream_stream_rpc_method_handler(
            servicer.ServerReflectionInfo,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
