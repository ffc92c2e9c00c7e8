"""One view of a replica's streams, from whichever of its processes a call has reached."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

from batchwire import Unavailable
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.service.replica.activity import Activity
from batchwire_server.service.replica.admission import Admission, Reservation
from batchwire_server.service.replica.pipe_rpc import PipeRpc

ANSWER_S = 3.0


class StreamRegistry:
    """Each process has one, which only its event loop calls. Only the primary's `Admission` is used."""

    def __init__(self) -> None:
        self.activities: set[Activity] = set()
        """This process's streams."""
        self.primary: PipeRpc | None = None
        """The way to the primary process, in a secondary."""
        self.secondaries: list[PipeRpc] = []
        """The ways to the secondaries, in the primary process."""
        self._admission = admission = Admission()
        self.methods: dict[str, Callable[..., Any]] = {
            "enter": admission.enter,
            "exit": admission.exit,
            "balance": admission.balance,
            "streams": self.streams,
            "own_streams": self._own_streams,
        }
        """What the other processes may call."""

    @contextlib.asynccontextmanager
    async def reserve(self, reservation: Reservation) -> AsyncIterator[bool]:
        """Counts a call while within it. It gives False if a move is declined, as `Admission.enter` does."""
        key = secrets.token_bytes(16)
        try:
            yield (
                await self.primary.ask("enter", key, reservation)
                if self.primary
                else self._admission.enter(key, reservation)
            )
        finally:
            if self.primary:
                self.primary.call("exit", key)
            else:
                self._admission.exit(key)

    async def balance(self, grant: Grant, mover: bytes, leave_above: int | None) -> pb.BalanceResponse:
        if self.primary:
            return await self.primary.ask("balance", grant, mover, leave_above)
        return self._admission.balance(grant, mover, leave_above)

    async def streams(self, viewer: Grant) -> pb.ListStreamsResponse:
        if self.primary:
            return await self.primary.ask("streams", viewer)
        try:
            async with asyncio.timeout(ANSWER_S):
                theirs = await asyncio.gather(*(rpc.ask("own_streams", viewer) for rpc in self.secondaries))
        except TimeoutError:
            raise Unavailable(f"A process of this server gave no answer in {ANSWER_S:g} s.") from None
        streams = [stream for some in (self._own_streams(viewer), *theirs) for stream in some]
        return pb.ListStreamsResponse(streams=streams, replica=self._admission.replica)

    def _own_streams(self, viewer: Grant) -> list[pb.StreamStatus]:
        return [
            activity.status()
            for activity in self.activities
            if viewer.admin or activity.caller.grant.names <= viewer.names
        ]
