"""Arrow Flight's DoGet: the rest of one epoch for one rank, as one record batch a step."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Callable
from typing import TypeVar

import grpc

from batchwire._shared.errors import InvalidRequest, checking_request
from batchwire._shared.position import Lanes, Position, steps_in
from batchwire._shared.wire import (
    data_to_message,
    first_remix,
    grain_of,
    open_request,
    start_message,
    walk_span,
)
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.tracebacks import detached
from batchwire_server.service.auth.callers import Authority, Caller
from batchwire_server.service.flight.encoding import FlightEncoder, ticket_in
from batchwire_server.service.flight.tickets import Ticket, parse_ticket
from batchwire_server.service.rpc.calls import HEARTBEAT, Calls
from batchwire_server.service.rpc.failures import abort, failure_of
from batchwire_server.service.rpc.servicer import RpcContext, write

SERVICE = "arrow.flight.protocol.FlightService"
PREFETCH = 2

T = TypeVar("T")


class FlightService:
    """Plays a loader's part for a Flight client, on the event loop: it opens, asks for a span, gives
    credits."""

    def __init__(self, calls: Calls, authority: Authority) -> None:
        self._calls, self._authority = calls, authority

    def handler(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            SERVICE, {"DoGet": grpc.unary_stream_rpc_method_handler(self._do_get)}
        )

    async def _do_get(self, request: bytes, context: RpcContext) -> None:
        try:
            caller = self._authority.caller(context)
            ticket = await self._off_the_loop(context, lambda: parse_ticket(ticket_in(request)))
            async with contextlib.aclosing(self._messages(ticket, caller)) as messages:
                async for message in messages:
                    await write(context, message)
        except ConnectionError:
            pass
        except Exception as error:
            failure = failure_of(error)
            detached(error)  # `_off_the_loop`'s future holds it, and is in its traceback
            await abort(context, failure)

    async def _messages(self, ticket: Ticket, caller: Caller) -> AsyncGenerator[bytes, None]:
        with checking_request():  # JSON can spell half a character, and protobuf cannot
            spec, data = ticket.spec, data_to_message(ticket.spec.data, str)
        plan = await self._plan(ticket, data, caller)
        span, metadata = _span(ticket, plan)
        encoder = None
        if plan.kind != pb.PLAN_KIND_ITERABLE:  # whose columns come with its first chunk
            encoder = FlightEncoder(spec, plan, metadata)
        if span is None:
            assert encoder
            yield encoder.schema()
            return
        ranks = spec.rank or 0, spec.world_size or 1
        start = start_message(spec, data, ticket.digest or plan.digest, plan.order_version or 1, ranks=ranks)
        with self._calls.stream(start, caller, shared_memory=False) as (stream, inbox):
            stream.update(pb.ReadRequest(spans=[span], credits=PREFETCH))
            if encoder:
                yield encoder.schema()
            while True:
                if (item := await inbox.get()) is HEARTBEAT:
                    continue
                chunk, segment = item.chunk, item.segment
                if encoder is None:
                    encoder = FlightEncoder(spec, chunk.plan if segment else plan, metadata)
                    yield encoder.schema()
                if segment:
                    encode = functools.partial(encoder.batches, chunk, segment.array[: chunk.body_bytes])
                    messages = await self._off_the_loop(stream, encode)
                    stream.update(pb.ReadRequest(credits=1, released=[segment.number]))
                    began = time.perf_counter()
                    for message in messages:
                        yield message
                    stream.count_seconds(network=time.perf_counter() - began)
                if chunk.last:
                    return

    async def _plan(self, ticket: Ticket, data: pb.Data, caller: Caller) -> pb.Plan:
        async for response in self._calls.open(open_request(ticket.spec, data), caller, ticket.digest):
            plan = response.plan  # the last one has it
        return plan

    async def _off_the_loop(self, owner: object, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._calls.engine.gathering_pool.call(owner, work))


def _span(ticket: Ticket, plan: pb.Plan) -> tuple[pb.Span | None, dict[str, str]]:
    """What to serve, which is None if no step is left, and the schema's metadata."""
    spec, ranks = ticket.spec, ticket.spec.world_size or 1
    if plan.kind == pb.PLAN_KIND_ITERABLE:
        with checking_request():
            spec.check_suits_iterable()
        if ticket.step:
            raise InvalidRequest("An iterable source can only be read from its start. Leave `step` out.")
        return pb.Span(epoch=ticket.epoch), {}
    steps = steps_in(plan.rows, spec.step_rows * ranks, drop_last=spec.drop_last)
    if ticket.step > steps:
        raise InvalidRequest(f"The ticket's step is {ticket.step:,}, but the epoch has only {steps:,}.")
    metadata = {
        "batchwire.rows": str(plan.rows),
        "batchwire.steps": str(steps),
        "batchwire.digest": plan.digest,
    }
    if ticket.step == steps:
        return None, metadata
    lanes = Lanes.cut(plan.rows, count=spec.lanes or ranks, global_batch=spec.step_rows * ranks)
    span = walk_span(
        Position(ticket.epoch, lanes=lanes, grain=grain_of(plan), remix=first_remix(spec.data, plan))
    )
    span.skip = ticket.step
    return span, metadata
