"""`batchwire.v1.LoaderService` on gRPC."""

import asyncio
import contextlib

import grpc

from batchwire._shared.wire import SERVICE, encode_response
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.service.auth.callers import Authority
from batchwire_server.service.rpc.calls import Calls, Link
from batchwire_server.service.rpc.direct import Direct
from batchwire_server.service.rpc.failures import abort, failure_of
from batchwire_server.service.rpc.shared_memory import SharedMemory

RpcContext = grpc.aio.ServicerContext

_LARGE_BYTES = 64 << 10
_turn = asyncio.Lock()


class GrpcLink(Link):
    """A `Link` over one gRPC call."""

    def __init__(self, context: RpcContext) -> None:
        self._context = context

    async def receive(self) -> pb.ReadRequest | None:
        message = await self._context.read()
        return pb.ReadRequest.FromString(message) if isinstance(message, bytes) else None

    async def send(self, message: bytes, fd: int | None = None) -> None:
        await write(self._context, message)


class LoaderService:
    """Messages are parsed here, after the caller is known, so that a malformed one gets our own error."""

    def __init__(
        self, calls: Calls, authority: Authority, shared_memory: SharedMemory, direct: Direct
    ) -> None:
        self._calls, self._authority = calls, authority
        self._shared_memory, self._direct = shared_memory, direct

    def handler(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            SERVICE,
            {
                "ListDatasets": grpc.unary_unary_rpc_method_handler(self._list_datasets),
                "Open": grpc.unary_stream_rpc_method_handler(self._open),
                "Read": grpc.stream_stream_rpc_method_handler(self._read),
                "Attach": grpc.unary_unary_rpc_method_handler(self._attach),
            },
        )

    async def _list_datasets(self, request: bytes, context: RpcContext) -> bytes:
        try:
            names = self._calls.engine.catalog.names(self._authority.caller(context).grant)
        except Exception as error:
            await abort(context, failure_of(error))
        return pb.ListDatasetsResponse(names=names).SerializeToString()

    async def _attach(self, request: bytes, context: RpcContext) -> bytes:
        try:
            caller = self._authority.caller(context)
            offer = self._shared_memory.offer(caller)
            if pb.AttachRequest.FromString(request).direct and (direct := self._direct.offer(caller)):
                offer.direct.CopyFrom(direct)
        except Exception as error:
            await abort(context, failure_of(error))
        return offer.SerializeToString()

    async def _open(self, request: bytes, context: RpcContext) -> None:
        try:
            caller = self._authority.caller(context)
            async with contextlib.aclosing(
                self._calls.open(pb.OpenRequest.FromString(request), caller)
            ) as responses:
                async for response in responses:
                    await write(context, response.SerializeToString())
        except ConnectionError:
            pass
        except Exception as error:
            failure = failure_of(error)
            await _fail(context, pb.OpenResponse(failure=failure).SerializeToString(), failure)

    async def _read(self, requests: object, context: RpcContext) -> None:
        try:
            await self._calls.read(GrpcLink(context), self._authority.caller(context))
        except ConnectionError:
            pass
        except Exception as error:
            failure = failure_of(error)
            await _fail(context, encode_response(pb.ReadResponse(failure=failure)), failure)


async def write(context: RpcContext, message: bytes) -> None:
    try:
        await context.write(message)
    except Exception as error:  # grpcio has several private classes for a client that has gone
        raise ConnectionResetError from error
    if len(message) >= _LARGE_BYTES:
        # One stream goes on in each pass of the event loop, so that a health check never waits for them all.
        async with _turn:
            await asyncio.sleep(0)


async def _fail(context: RpcContext, message: bytes, failure: pb.Failure) -> None:
    with contextlib.suppress(ConnectionError):
        await write(context, message)
        await abort(context, failure)
