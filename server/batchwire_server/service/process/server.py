"""The server's life: start, announce, serve, drain, stop."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from batchwire._shared.wire import SERVICE
from batchwire_server.base import allocator, limits, machine
from batchwire_server.engine.datasets.catalog import Catalog
from batchwire_server.engine.engine import Engine, Resources
from batchwire_server.service.auth.callers import Authenticator
from batchwire_server.service.process.listening import listening
from batchwire_server.service.rpc.calls import Calls
from batchwire_server.service.rpc.direct import Direct, DirectPort
from batchwire_server.service.rpc.servicer import LoaderService
from batchwire_server.service.rpc.shared_memory import SharedMemory

DRAIN_S = 5.0
EXIT_S = 12.0

OPTIONS = (
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    # Clients ping every second, to notice a frozen server.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    # A client whose host has vanished must not keep its window pinned for ever.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    # Our pings and settings queue behind megabytes of data, which a slow link takes minutes to carry.
    ("grpc.http2.ping_timeout_ms", 600_000),
    ("grpc.http2.settings_timeout", 600_000),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerParts:
    server: grpc.aio.Server
    calls: Calls
    health: health.aio.HealthServicer
    stop: asyncio.Event


Additions = Callable[[ServerParts], contextlib.AbstractAsyncContextManager[object]]
"""Entered before the server starts, and left once it has stopped."""


@dataclass(frozen=True)
class Settings:
    listen: str
    catalog: Catalog
    authenticator: Authenticator
    resources: Resources
    credentials: grpc.ServerCredentials | None = None
    additions: Additions = contextlib.nullcontext
    shares_port: bool = False
    direct_port: DirectPort | None = None


class _WithoutPandas:
    """pyarrow imports pandas for its first array, if it can. That would delay the first batch by 0.3 s."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("The server does without pandas.", name=name)


def run(settings: Settings, announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `announce` is given the address once calls are accepted."""
    allocator.tune()
    sys.meta_path.insert(0, _WithoutPandas())
    machine.allow_open_files()
    with contextlib.closing(Engine(settings.catalog, settings.resources)) as engine:
        uvloop.run(_serve(settings, engine, announce))


def add_reflection(server: grpc.aio.Server, *services: str) -> None:
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)


async def _serve(settings: Settings, engine: Engine, announce: Callable[[str], None]) -> None:
    stop = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    calls, health_service = Calls(engine), health.aio.HealthServicer()
    shared_memory, direct = SharedMemory(calls), Direct(calls, settings.direct_port)
    server = grpc.aio.server(options=[*OPTIONS, ("grpc.so_reuseport", int(settings.shares_port))])
    server.add_generic_rpc_handlers(
        [LoaderService(calls, settings.authenticator, shared_memory, direct).handler()]
    )
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    add_reflection(server, SERVICE)

    async def report(status: int) -> None:
        for name in health.OVERALL_HEALTH, SERVICE:
            await health_service.set(name, status)

    await report(health_pb2.HealthCheckResponse.NOT_SERVING)
    async with settings.additions(ServerParts(server, calls, health_service, stop)):
        mode = 0o600 if settings.authenticator.own_user_only else 0o666
        with listening(server, settings.listen, settings.credentials, mode=mode) as address:
            settings.authenticator.bound_to(address)
            shared_memory.start()
            direct.start(among_others=settings.shares_port)
            await server.start()
            await report(health_pb2.HealthCheckResponse.SERVING)
            announce(address)
            await stop.wait()

            _exit_within(EXIT_S)
            log.info("Shutting down. Streams to hand over: %d.", engine.streams)
            await health_service.enter_graceful_shutdown()
            calls.drain()
            deadline = time.monotonic() + DRAIN_S
            while calls.active and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            await server.stop(grace=0.5)
            await shared_memory.stop()
            await direct.stop()


def _exit_within(seconds: float) -> None:
    """Whatever is stuck by then, there is nothing to lose: the server holds no state."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
