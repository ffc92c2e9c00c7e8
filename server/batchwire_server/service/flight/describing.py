"""Arrow Flight's ListFlights, GetFlightInfo and GetSchema: what there is to read, and the tickets for it."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from batchwire import Error
from batchwire._shared.data_messages import data_to_message
from batchwire._shared.errors import InvalidRequest, checking_request
from batchwire._shared.wire import columns_of, ends_unevenly, open_request, start_message
from batchwire.v1 import batchwire_pb2 as pb
from batchwire.v1 import flight_pb2 as flight
from batchwire_server.base import limits
from batchwire_server.config.tables import decode
from batchwire_server.service.auth.callers import Caller
from batchwire_server.service.flight import encoding
from batchwire_server.service.flight.tickets import Ticket, parse_ticket
from batchwire_server.service.rpc.calls import Calls
from batchwire_server.service.rpc.servicer import RpcContext, write

_PATH = 1  # the type of a descriptor that is a path
LISTING_S, LISTED_AT_ONCE = 5.0, 8
"""Datasets that have not opened by then are listed without their schemas."""
BATCH_BYTES, MOST_ROWS, MOST_VARYING_ROWS = 2 * limits.MIB, 8192, 32
"""They size the batches for a descriptor that gives only a name.

Such batches are large enough to be quick, and usually fit gRPC's default limit of 4 MiB.
"""


async def open_ticket(calls: Calls, ticket: Ticket, caller: Caller) -> tuple[pb.Data, pb.Plan]:
    with checking_request():  # JSON can spell half a character, and protobuf cannot
        data = data_to_message(ticket.spec.data, str)

    async def ask(request: pb.OpenRequest, digest: str | None) -> pb.Plan:
        return [response async for response in calls.open(request, caller, digest)][-1].plan

    plan, spec = await ask(open_request(ticket.spec, data), ticket.digest), ticket.spec
    if ends_unevenly(spec, ticket.epoch_size(plan), spec.world_size or 1):
        start = start_message(spec, data, "", plan.order_version, ranks=(0, spec.world_size or 1))
        answer = await ask(pb.OpenRequest(data=data, start=start, span=ticket.span(plan, 0)), plan.digest)
        plan.ending.CopyFrom(answer.ending)
    if plan.kind == pb.PLAN_KIND_ITERABLE:
        with checking_request():
            ticket.spec.check_suits_iterable()
    return data, plan


def metadata_of(ticket: Ticket, plan: pb.Plan) -> dict[str, str]:
    """The metadata of a Flight schema: the epoch's rows and steps, and the digest."""
    if plan.kind == pb.PLAN_KIND_ITERABLE:
        return {}
    size = ticket.epoch_size(plan)
    rows, steps = plan.rows if ticket.spec.batching else size, ticket.stepping(plan).steps(size)
    return {"batchwire.rows": str(rows), "batchwire.steps": str(steps), "batchwire.digest": plan.digest}


@dataclass(frozen=True)
class _Flight:
    """One epoch of some data, for some of a job's ranks."""

    keys: dict[str, Any]
    """The JSON keys that its tickets share."""
    ticket: Ticket
    plan: pb.Plan

    @property
    def schema(self) -> pa.Schema | None:
        if self.plan.kind == pb.PLAN_KIND_ITERABLE:
            return None
        return encoding.FlightEncoder(
            self.ticket, self.plan, metadata_of(self.ticket, self.plan)
        ).arrow_schema

    def info(self, descriptor: flight.FlightDescriptor) -> bytes:
        """A FlightInfo. Its `total_records` is -1 where that is unknown, as for one rank of several."""
        spec, keys = self.ticket.spec, self.keys | {"digest": self.plan.digest}
        ranks = spec.world_size or 1
        each: list[dict[str, int]] = [{}]
        if spec.world_size and "rank" not in keys:
            nbytes = ranks * len(json.dumps(keys))
            limits.enforce(nbytes, limits.REQUEST_BYTES, "Bytes in all the tickets", "Ask for one `rank`.")
            each = [{"rank": rank} for rank in range(ranks)]
        tickets = [json.dumps(keys | own).encode() for own in each]
        rows = self._rows() if len(each) == ranks and not self.ticket.step else -1
        return _info(descriptor, self.schema or pa.schema([]), tickets, rows)

    def _rows(self) -> int:
        """The rows that all the ranks get in the epoch, not counting fillers."""
        if self.plan.kind == pb.PLAN_KIND_ITERABLE:
            return -1
        spec, stepping, size = (
            self.ticket.spec,
            self.ticket.stepping(self.plan),
            self.ticket.epoch_size(self.plan),
        )
        if spec.batching:
            return -1 if spec.endless or spec.drop_last else self.plan.rows
        return stepping.rows_in(stepping.steps(size), size)


async def list_flights(calls: Calls, request: bytes, context: RpcContext, caller: Caller) -> None:
    deadline, turns = asyncio.get_running_loop().time() + LISTING_S, asyncio.Semaphore(LISTED_AT_ONCE)

    async def info(name: str) -> bytes:
        descriptor = flight.FlightDescriptor(type=_PATH, path=[name.encode()])
        with contextlib.suppress(Error, InvalidRequest, TimeoutError):  # GetFlightInfo will say why
            async with asyncio.timeout_at(deadline), turns:
                return (await _open(calls, descriptor, caller)).info(descriptor)
        return _info(descriptor, pa.schema([]), [], -1)

    for message in await asyncio.gather(*map(info, calls.engine.catalog.names(caller.grant))):
        await write(context, message)


async def get_flight_info(calls: Calls, request: bytes, context: RpcContext, caller: Caller) -> bytes:
    descriptor = flight.FlightDescriptor.FromString(request)
    return await asyncio.to_thread((await _open(calls, descriptor, caller)).info, descriptor)


async def get_schema(calls: Calls, request: bytes, context: RpcContext, caller: Caller) -> bytes:
    if (schema := (await _open(calls, flight.FlightDescriptor.FromString(request), caller)).schema) is None:
        raise InvalidRequest("An iterable source has no schema until it is read. DoGet sends it first.")
    return flight.SchemaResult(schema=schema.serialize().to_pybytes()).SerializeToString()


async def _open(calls: Calls, descriptor: flight.FlightDescriptor, caller: Caller) -> _Flight:
    keys, ticket, by_name = await asyncio.to_thread(_parse, descriptor)
    _, plan = await open_ticket(calls, ticket, caller)
    if by_name:
        keys["batch_size"] = _batch_size(plan)
        ticket = replace(ticket, spec=replace(ticket.spec, batch_size=keys["batch_size"]))
    return _Flight(keys, ticket, plan)


def _info(descriptor: flight.FlightDescriptor, schema: pa.Schema, tickets: list[bytes], rows: int) -> bytes:
    return flight.FlightInfo(
        schema=schema.serialize().to_pybytes(),
        flight_descriptor=descriptor,
        endpoint=[flight.FlightEndpoint(ticket=flight.Ticket(ticket=ticket)) for ticket in tickets],
        total_records=rows,
        total_bytes=-1,
    ).SerializeToString()


def _parse(descriptor: flight.FlightDescriptor) -> tuple[dict[str, Any], Ticket, bool]:
    """A descriptor's keys, the ticket of its first rank, and whether it was only a name."""
    path, command = descriptor.path, descriptor.cmd
    if len(path) == 1 and not command:
        command = json.dumps({"dataset": path[0].decode(errors="replace")}).encode()
    elif path or not command:
        raise InvalidRequest("A descriptor is a path of one dataset's name, or a command that is a ticket.")
    keys = {}
    with contextlib.suppress(ValueError, RecursionError):  # `parse_ticket` has the words for those
        keys = json.loads(text := decode(command))
        if isinstance(keys, dict) and "world_size" in keys and "rank" not in keys:
            command = text.replace("{", '{"rank": 0, ', 1).encode()
    return keys, parse_ticket(command), bool(path)


def _batch_size(plan: pb.Plan) -> int:
    if plan.kind == pb.PLAN_KIND_ITERABLE:
        return MOST_VARYING_ROWS
    columns = columns_of(plan)
    fixed_bytes = sum(column.row_bytes for column in columns if column.fixed)
    most = MOST_ROWS if all(column.fixed for column in columns) else MOST_VARYING_ROWS
    return max(1, min(BATCH_BYTES // max(1, fixed_bytes), most))
