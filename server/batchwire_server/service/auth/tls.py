"""The server's certificate, and the authorities for clients', from files that may rotate."""

import logging
import ssl
from typing import NoReturn

import grpc

from batchwire_server.base import counters
from batchwire_server.service.auth.rotation import FileWatcher

log = logging.getLogger(__name__)


class Certificates:
    """gRPC's credentials, reloaded as the files change. If new files do not work, the old stay in use."""

    def __init__(self, cert: str, key: str, client_ca: str | None) -> None:
        self._paths = [cert, key, *([client_ca] if client_ca else [])]
        self._watcher = FileWatcher(self._paths)
        self._latest = self._given = self._load()
        self.credentials = grpc.dynamic_ssl_server_credentials(
            self._given,
            self._fetch,  # type: ignore[arg-type]  # the stubs leave out None
            require_client_authentication=bool(client_ca),
        )

    def refresh(self) -> None:
        if self._watcher.changed():
            try:
                self._latest = self._load()
                log.info("Reloaded the TLS files.")
            except ValueError as error:
                counters.add("reload_failures")
                log.error("%s The previous TLS files stay in use.", error)

    def _fetch(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake. None means no change."""
        latest = self._latest
        changed, self._given = latest is not self._given, latest
        return latest if changed else None

    def _load(self) -> grpc.ServerCertificateConfiguration:
        pems = []
        for path, content in zip(self._paths, self._watcher.contents, strict=True):
            if isinstance(content, str):
                raise ValueError(f"TLS file {path!r}: {content}")
            pems.append(content.removeprefix(b"\xef\xbb\xbf"))
        _check(*self._paths)
        if self._watcher.read() != self._watcher.contents:  # `ssl` takes paths, so it saw other bytes
            raise ValueError("The TLS files changed while they were being read.")
        cert, key, *client_ca = pems
        return grpc.ssl_server_certificate_configuration([(key, cert)], *client_ca)


def _check(cert: str, key: str, client_ca: str | None = None) -> None:
    def no_password() -> NoReturn:
        raise ValueError(f"The key in {key!r} is encrypted. Give one with no passphrase.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, no_password)
    except OSError:
        raise ValueError(f"{cert!r} and {key!r} are not a PEM certificate and its own private key.") from None
    try:
        if client_ca:
            context.load_verify_locations(client_ca)
    except OSError:
        raise ValueError(f"{client_ca!r} is not a file of PEM certificates.") from None
