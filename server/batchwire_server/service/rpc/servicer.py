"""`batchwire.v1.LoaderService` on gRPC."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import grpc

from batchwire._shared.wire import SERVICE
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.tracebacks import detached
from batchwire_server.service.auth.callers import Authenticator, Caller, peer_of
from batchwire_server.service.rpc.calls import Calls, Link
from batchwire_server.service.rpc.direct import Direct
from batchwire_server.service.rpc.failures import abort, failure_of
from batchwire_server.service.rpc.shared_memory import SharedMemory

RpcContext = grpc.aio.ServicerContext
Method = Callable[[Any, RpcContext, Caller], Awaitable[bytes | None]]
Reports = Callable[[Any, Caller], AsyncGenerator[Any, None]]
"""A call that answers one request with several messages."""

_LARGE_BYTES = 64 << 10
_turn = asyncio.Lock()


class GrpcLink(Link):
    """A `Link` over one gRPC call."""

    transport = "grpc"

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
        self, calls: Calls, authenticator: Authenticator, shared_memory: SharedMemory, direct: Direct
    ) -> None:
        self._calls, self._authenticator = calls, authenticator
        self._shared_memory, self._direct = shared_memory, direct

    def handler(self) -> grpc.GenericRpcHandler:
        calls, guard = self._calls, functools.partial(guarded, self._authenticator)
        unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler

        def reporting(call: Reports, request: Any, response: Any) -> grpc.RpcMethodHandler:
            return streaming(guard(functools.partial(_report, call, request), response))

        return grpc.method_handlers_generic_handler(
            SERVICE,
            {
                "ListDatasets": unary(guard(self._list_datasets)),
                "Open": reporting(calls.open, pb.OpenRequest, pb.OpenResponse),
                "Read": grpc.stream_stream_rpc_method_handler(guard(self._read, pb.ReadResponse)),
                "Attach": unary(guard(self._attach)),
                "ListStreams": unary(guard(self._list_streams)),
                "Balance": unary(guard(self._balance)),
                "Prepare": reporting(calls.prepare, pb.PrepareRequest, pb.PrepareResponse),
                "Warm": reporting(calls.warm, pb.WarmRequest, pb.WarmResponse),
            },
        )

    async def _list_datasets(self, request: bytes, context: RpcContext, caller: Caller) -> bytes:
        names = self._calls.engine.catalog.names(caller.grant)
        return pb.ListDatasetsResponse(names=names).SerializeToString()

    async def _attach(self, request: bytes, context: RpcContext, caller: Caller) -> bytes:
        offer = self._shared_memory.offer(caller)
        if pb.AttachRequest.FromString(request).direct and (direct := self._direct.offer(caller)):
            offer.direct.CopyFrom(direct)
        return offer.SerializeToString()

    async def _read(self, requests: object, context: RpcContext, caller: Caller) -> None:
        await self._calls.read(GrpcLink(context), caller)

    async def _list_streams(self, request: bytes, context: RpcContext, caller: Caller) -> bytes:
        return (await self._calls.registry.streams(caller.grant)).SerializeToString()

    async def _balance(self, request: bytes, context: RpcContext, caller: Caller) -> bytes:
        return (await self._calls.balance(pb.BalanceRequest.FromString(request), caller)).SerializeToString()


def guarded(
    authenticator: Authenticator, method: Method, response_type: Any = None
) -> Callable[[Any, RpcContext], Awaitable[bytes | None]]:
    """Finds out who is calling `method`, and turns what it raises into a status.

    With a `response_type`, one such message first carries the whole failure.
    """

    async def handle(request: Any, context: RpcContext) -> bytes | None:
        caller: Caller | str = peer_of(context)
        try:
            caller = authenticator.caller(context)
            return await method(request, context, caller)
        except ConnectionError:
            return None
        except Exception as error:
            failure = failure_of(error, caller)
            detached(error)  # a future that holds it may be in its traceback
        with contextlib.suppress(ConnectionError):
            if response_type:
                await write(context, response_type(failure=failure).SerializeToString())
            await abort(context, failure, known=isinstance(caller, Caller))
        return None

    return handle


async def _report(
    call: Reports, request_type: Any, request: bytes, context: RpcContext, caller: Caller
) -> None:
    async with contextlib.aclosing(call(request_type.FromString(request), caller)) as responses:
        async for response in responses:
            await write(context, response.SerializeToString())


async def write(context: RpcContext, message: bytes) -> None:
    try:
        await context.write(message)
    except Exception as error:  # grpcio has several private classes for a client that has gone
        raise ConnectionResetError from error
    if len(message) >= _LARGE_BYTES:
        # One stream goes on in each pass of the event loop, so that a health check never waits for them all.
        async with _turn:
            await asyncio.sleep(0)
