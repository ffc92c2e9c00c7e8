"""Arrow Flight's DoGet: the rest of one epoch for one rank, as one record batch a step."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import TypeVar

import grpc

from batchwire._shared.errors import InvalidRequest
from batchwire._shared.wire import start_message
from batchwire.v1 import batchwire_pb2 as pb
from batchwire.v1 import flight_pb2 as flight
from batchwire_server.service.auth.callers import Authenticator, Caller
from batchwire_server.service.flight.bad_rows import BadRowCounters, count_chunk
from batchwire_server.service.flight.describing import (
    get_flight_info,
    get_schema,
    list_flights,
    metadata_of,
    open_ticket,
)
from batchwire_server.service.flight.encoding import FlightEncoder
from batchwire_server.service.flight.tickets import Ticket, parse_ticket
from batchwire_server.service.rpc.calls import HEARTBEAT, Calls
from batchwire_server.service.rpc.servicer import RpcContext, guarded, write

SERVICE = "arrow.flight.protocol.FlightService"
PREFETCH = 2

T = TypeVar("T")


class FlightService:
    """Does a loader's work for a Flight client, on the event loop: opening, spans and credits."""

    def __init__(self, calls: Calls, authenticator: Authenticator) -> None:
        self._calls, self._authenticator, self._bad_rows = calls, authenticator, BadRowCounters()

    def handler(self) -> grpc.GenericRpcHandler:
        calls, guard = self._calls, partial(guarded, self._authenticator)
        unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler] = {
            "DoGet": streaming(guard(self._do_get)),
            "ListFlights": streaming(guard(partial(list_flights, calls))),
            "GetFlightInfo": unary(guard(partial(get_flight_info, calls))),
            "GetSchema": unary(guard(partial(get_schema, calls))),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _do_get(self, request: bytes, context: RpcContext, caller: Caller) -> None:
        ticket = await self._off_the_loop(
            context, lambda: parse_ticket(flight.Ticket.FromString(request).ticket)
        )
        async with contextlib.aclosing(self._messages(ticket, caller)) as messages:
            async for message in messages:
                await write(context, message)

    async def _messages(self, ticket: Ticket, caller: Caller) -> AsyncGenerator[bytes, None]:
        data, plan = await open_ticket(self._calls, ticket, caller)
        spec, span, metadata = ticket.spec, _span(ticket, plan), metadata_of(ticket, plan)
        encoder = None
        if plan.kind != pb.PLAN_KIND_ITERABLE:  # whose columns come with its first chunk
            encoder = FlightEncoder(ticket, plan, metadata)
        if span is None:
            assert encoder
            yield encoder.schema()
            return
        ranks = spec.rank or 0, spec.world_size or 1
        start = start_message(spec, data, ticket.digest or plan.digest, plan.order_version, ranks=ranks)
        counter = self._bad_rows.of(caller.grant, start, ticket) if plan.fill_on_error else None
        async with self._calls.stream(start, caller, "flight") as reading:
            stream, inbox, activity = reading
            reading.update(pb.ReadRequest(spans=[span], credits=PREFETCH))
            if encoder:
                yield encoder.schema()
            while True:
                if (item := await inbox.get()) is HEARTBEAT:
                    activity.sample()
                    continue
                chunk, segment = item.chunk, item.segment
                activity.sending(chunk)
                if encoder is None:
                    encoder = FlightEncoder(ticket, chunk.plan if segment else plan, metadata)
                    yield encoder.schema()
                if segment:
                    if counter:
                        count_chunk(counter, chunk, segment.array, spec.batches_per_step)
                    encode = partial(encoder.batches, chunk, segment.array[: chunk.body_bytes])
                    messages = await self._off_the_loop(stream, encode)
                    stream.update(pb.ReadRequest(credits=1, released=[segment.number]))
                    began = time.perf_counter()
                    for message in messages:
                        yield message
                    stream.count_seconds(network=time.perf_counter() - began)
                    activity.heard(pb.ReadRequest(credits=1))
                if chunk.last:
                    return

    async def _off_the_loop(self, owner: object, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._calls.engine.gathering_pool.call(owner, work))


def _span(ticket: Ticket, plan: pb.Plan) -> pb.Span | None:
    """What to serve, which is None if no step is left."""
    if plan.kind == pb.PLAN_KIND_ITERABLE:
        if ticket.step:
            raise InvalidRequest("An iterable source can only be read from its start. Leave `step` out.")
        return pb.Span(epoch=ticket.epoch)
    steps = ticket.stepping(plan).steps(ticket.epoch_size(plan))
    if ticket.step > steps:
        raise InvalidRequest(f"The ticket's step is {ticket.step:,}, but the epoch has only {steps:,}.")
    return ticket.span(plan, ticket.step) if ticket.step < steps else None
