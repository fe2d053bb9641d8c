"""The node's end of the Files service, through which large values come and go."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

import grpc

from herds_proto.errors import OutOfSpace
from herds_proto.link.files import read_chunks, write_chunks
from herds_proto.v1 import files_pb2 as pb
from herds_proto.v1 import files_pb2_grpc
from herds_proto.values import FileStore

_Context = grpc.aio.ServicerContext[Any, Any]


def add_file_service(server: grpc.aio.Server, store: FileStore) -> None:
    files_pb2_grpc.add_FilesServicer_to_server(_FileService(store), server)


class _FileService(files_pb2_grpc.FilesServicer):
    def __init__(self, store: FileStore) -> None:
        assert store.directory is not None, "only a node's store can be served"
        self._store = store
        self._place = pb.LocateResponse(directory=os.fsencode(store.directory), token=store.token)

    async def Locate(self, request: pb.LocateRequest, context: _Context) -> pb.LocateResponse:
        return self._place

    # Replies go through `context.write`: a generator dropped at a `yield` would not clean up.
    async def Upload(  # type: ignore[override]
        self, requests: AsyncIterator[pb.UploadRequest], context: _Context
    ) -> None:
        try:
            file = (await anext(requests, pb.UploadRequest())).file
            large = self._store.intern(file.digest, file.nbytes)
            if not await asyncio.to_thread(lambda: large.present):
                await context.write(pb.UploadResponse(wanted=True))
                await write_chunks(large, (request.chunk async for request in requests))
        except OutOfSpace as error:
            await context.write(pb.UploadResponse(out_of_space=str(error)))
            # Ending the call under a write of the caller's would replace this answer by an error.
            async for _ in requests:
                pass
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        else:
            self._store.lease(large)
            await context.write(pb.UploadResponse(stored=True))

    async def Download(
        self, request: pb.DownloadRequest, context: _Context
    ) -> AsyncIterator[pb.DownloadResponse]:
        try:
            large = self._store.intern(request.file.digest, request.file.nbytes)
            async for chunk in read_chunks(large):
                yield pb.DownloadResponse(chunk=chunk)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except FileNotFoundError:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the node no longer has {large}")
