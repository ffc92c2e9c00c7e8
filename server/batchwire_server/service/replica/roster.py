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
from batchwire_server.service.replica.ledger import Ledger, Place
from batchwire_server.service.replica.line import Line

ANSWER_S = 3.0


class Roster:
    """Each process has one, which only its event loop calls. Only the first process's ledger is used."""

    def __init__(self) -> None:
        self.activities: set[Activity] = set()
        """This process's streams."""
        self.first: Line | None = None
        """Set in a further process of `--processes`."""
        self.others: list[Line] = []
        """Set in the first one."""
        self._ledger = ledger = Ledger()
        self.methods: dict[str, Callable[..., Any]] = {
            "enter": ledger.enter,
            "exit": ledger.exit,
            "balance": ledger.balance,
            "streams": self.streams,
            "own_streams": self._own_streams,
        }
        """What the other processes may call."""

    @contextlib.asynccontextmanager
    async def place(self, place: Place) -> AsyncIterator[bool]:
        """Gives what `Ledger.enter` does."""
        key = secrets.token_bytes(16)
        try:
            yield await self.first.ask("enter", key, place) if self.first else self._ledger.enter(key, place)
        finally:
            if self.first:
                self.first.call("exit", key)
            else:
                self._ledger.exit(key)

    async def balance(self, grant: Grant, mover: bytes, leave_above: int | None) -> pb.BalanceResponse:
        if self.first:
            return await self.first.ask("balance", grant, mover, leave_above)
        return self._ledger.balance(grant, mover, leave_above)

    async def streams(self, viewer: Grant) -> pb.ListStreamsResponse:
        if self.first:
            return await self.first.ask("streams", viewer)
        try:
            async with asyncio.timeout(ANSWER_S):
                theirs = await asyncio.gather(*(line.ask("own_streams", viewer) for line in self.others))
        except TimeoutError:
            raise Unavailable(f"A process of this server gave no answer in {ANSWER_S:g} s.") from None
        streams = [stream for some in (self._own_streams(viewer), *theirs) for stream in some]
        return pb.ListStreamsResponse(streams=streams, replica=self._ledger.replica)

    def _own_streams(self, viewer: Grant) -> list[pb.StreamStatus]:
        return [
            activity.status()
            for activity in self.activities
            if viewer.admin or activity.caller.grant.names <= viewer.names
        ]
