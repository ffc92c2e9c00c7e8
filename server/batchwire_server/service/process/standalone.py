"""What `batchwire serve` adds to the embedded server: credentials, Flight, and its further ports."""

import asyncio
import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2_grpc

from batchwire._shared.addresses import split_address
from batchwire_server.base.progress import Progress
from batchwire_server.base.sizes import format_size
from batchwire_server.config.loading import Config
from batchwire_server.engine.engine import Engine, Resources, default_memory_bytes
from batchwire_server.formats import FORMATS
from batchwire_server.service.auth import rotation
from batchwire_server.service.auth.tls import Certificates
from batchwire_server.service.auth.tokens import Tokens
from batchwire_server.service.flight.do_get import FlightService
from batchwire_server.service.process import checking, metrics, secondaries, server
from batchwire_server.service.process.listening import bind_tcp, is_private, listening, reserved
from batchwire_server.service.process.reloading import Definitions, Reloader
from batchwire_server.service.rpc.direct import DirectPort

log = logging.getLogger(__name__)


def run(
    given: Config, announce: Callable[[Sequence[str]], None], hangup: threading.Event, *, watch: bool
) -> None:
    """Serve until SIGTERM or SIGINT. `announce` is given a line for each address once calls are accepted.

    The config is reloaded whenever `hangup` is set and, with `watch`, whenever its file changes.
    """
    _check_exposure(given)
    lines: list[str] = []
    definitions = Definitions(given)
    memory_bytes = default_memory_bytes() if given.memory is None else given.memory

    @contextlib.asynccontextmanager
    async def as_primary(parts: server.ServerParts) -> AsyncIterator[None]:
        checking.warn_of_mistakes(given)
        async with contextlib.AsyncExitStack() as stack:
            if config.health_listen:
                address = await stack.enter_async_context(_health_port(parts, config.health_listen))
                lines.append(f"health on {address}")
            others = await stack.enter_async_context(
                secondaries.started(config, parts.calls.registry, parts.stop)
            )
            await checking.report_what_is_missing(given)
            Reloader(definitions, parts.calls, given).start(hangup, watch=watch)
            if config.metrics_listen:
                collector = metrics.Collector(
                    parts.calls, definitions.tokens, lambda: [other.figures for other in others]
                )
                address = metrics.export(collector, config.metrics_listen)
                lines.append(f"metrics on {address}")
            if given.direct_listen and direct:
                lines.append(f"direct on {given.direct_listen.rpartition(':')[0]}:{direct.port}")
            log.info(
                "Starting with %s of memory, %d threads and the datasets %r.",
                format_size(memory_bytes),
                parts.calls.engine.gathering_pool.threads,
                list(config.datasets),
            )
            yield

    direct = None
    if given.direct_listen:
        listener = bind_tcp(given.direct_listen, "--direct-listen")
        ip, port = listener.getsockname()[:2]
        direct = DirectPort(ip, port, listener)
    with reserved(given.listen) if given.processes > 1 else contextlib.nullcontext(given.listen) as listen:
        config = dataclasses.replace(given, listen=listen, memory=memory_bytes // given.processes)
        if direct:  # the other processes offer it too
            config.direct_listen = f"[{direct.ip}]:{direct.port}"
        _serve(
            config,
            definitions,
            as_primary,
            direct,
            lambda address: announce([f"listening on {address}", *lines]),
        )


def run_secondary(config: Config, pipe: Connection) -> None:
    """Serves as a secondary process. The primary has the health, metrics and direct ports for them all."""
    serving, definitions = threading.Event(), Definitions(config)

    def as_secondary(parts: server.ServerParts) -> contextlib.nullcontext[None]:
        secondaries.join(
            pipe, parts.calls.registry, definitions.adopt, serving, lambda: metrics.read(parts.calls)
        )
        return contextlib.nullcontext()

    direct = DirectPort(*split_address(config.direct_listen)) if config.direct_listen else None
    _serve(config, definitions, as_secondary, direct, lambda address: serving.set())


def check(config: Config, progress: Progress) -> Iterator[tuple[bool, str]]:
    """`serve --check`: whether each thing works, and a line about it. It binds no port and caches nothing."""
    _check_exposure(config)
    definitions = Definitions(config)
    _certificates(config)
    checking.warn_of_mistakes(config)
    resources = dataclasses.replace(_resources(config), cache_dir=None)
    with contextlib.closing(Engine(definitions.catalog, resources)) as engine:
        yield from checking.open_everything(config, engine, progress)


def _serve(
    config: Config,
    definitions: Definitions,
    role: server.Additions,
    direct: DirectPort | None,
    announce: Callable[[str], None],
) -> None:
    list(FORMATS.values())  # which imports them, so that the first job does not wait for that
    tokens, certificates = definitions.tokens, _certificates(config)

    def additions(parts: server.ServerParts) -> contextlib.AbstractAsyncContextManager[object]:
        parts.server.add_generic_rpc_handlers([FlightService(parts.calls, tokens).handler()])
        _keep_fresh([tokens, certificates] if certificates else [tokens], parts.calls.recheck)
        return role(parts)

    settings = server.Settings(
        config.listen,
        definitions.catalog,
        tokens,
        _resources(config),
        certificates.credentials if certificates else None,
        additions,
        shares_port=config.processes > 1,
        direct_port=direct,
    )
    server.run(settings, announce)


def _certificates(config: Config) -> Certificates | None:
    if config.tls_cert and config.tls_key:
        return Certificates(config.tls_cert, config.tls_key, config.tls_client_ca)
    return None


def _resources(config: Config) -> Resources:
    return Resources(
        memory_bytes=config.memory,
        threads=config.threads,
        cache_dir=Path(config.cache_dir) if config.cache_dir else None,
        cache_bytes=Resources.cache_bytes if config.cache_size is None else config.cache_size,
        max_streams=config.max_streams,
        spill_bytes=None if config.spill_size is None else config.spill_size // config.processes,
    )


def _check_exposure(config: Config) -> None:
    exposed = not is_private(config.listen)
    if config.own_user_only and (exposed or config.listen.startswith("unix-abstract:")):
        where = "is beyond loopback" if exposed else "has no permissions"
        raise ValueError(
            f"{config.listen!r} {where}, so anyone who can reach it could read the data. "
            "Add --token-file or --tls-client-ca, or accept that with --allow-unauthenticated."
        )
    if not (config.allow_plaintext or config.tls_cert):
        if exposed and config.token_files:
            raise ValueError(
                f"{config.listen!r} is beyond loopback, so tokens and data would cross the network "
                "unencrypted. Add --tls-cert and --tls-key, or accept that with --allow-plaintext."
            )
        if config.direct_listen and not is_private(config.direct_listen):
            raise ValueError(
                f"--direct-listen {config.direct_listen!r} is beyond loopback, so data would cross the "
                "network unencrypted. Leave it out, or accept that with --allow-plaintext."
            )
    if exposed and not (config.token_files or config.tls_client_ca):
        log.warning("Anyone who can reach %r can read the data.", config.listen)


@contextlib.asynccontextmanager
async def _health_port(parts: server.ServerParts, address: str) -> AsyncIterator[str]:
    port = grpc.aio.server(options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 4096)])
    health_pb2_grpc.add_HealthServicer_to_server(parts.health, port)
    server.add_reflection(port)
    with listening(port, address, flag="--health-listen") as bound:
        await port.start()
        try:
            yield bound
        finally:
            await port.stop(grace=None)


def _keep_fresh(secrets: Sequence[Tokens | Certificates], recheck: Callable[[], None]) -> None:
    """Reloads the token and TLS files, on a thread of its own, so that a slow volume holds up no call."""
    loop = asyncio.get_running_loop()

    def watch() -> None:
        while True:
            time.sleep(rotation.POLL_S)
            for secret in secrets:
                try:
                    secret.refresh()
                except Exception:
                    log.exception("Reloading credentials failed unexpectedly.")
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(recheck)

    threading.Thread(target=watch, name="rotation", daemon=True).start()
