"""Bearer tokens from files that may rotate. A file that cannot be used grants nothing."""

import hashlib
import hmac
import logging
import threading
from collections.abc import Sequence

import grpc

from batchwire import Denied
from batchwire._shared.addresses import is_unix
from batchwire._shared.errors import OTHER_USER
from batchwire_server.base import counters
from batchwire_server.config.loading import Config
from batchwire_server.config.tables import decode
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.service.auth.callers import WRONG, Caller, bearer_token, peer_of
from batchwire_server.service.auth.local_users import OwnUser
from batchwire_server.service.auth.rotation import FileWatcher
from batchwire_server.storage import Access

log = logging.getLogger(__name__)


class Tokens:
    """Which grant each token gives, as the config and the token files stood when they were last read.

    The event loop asks it who is calling. Other threads refresh it, and give it a reloaded config.
    """

    def __init__(self, config: Config) -> None:
        self._lock = threading.Lock()
        self._everyone: Grant | None = config.default_grant
        """None once there has been a token file: taking the last one away must not let everyone in."""
        self.own_user_only = config.own_user_only
        self._own_user: OwnUser | None = None
        self._grants: dict[bytes, Grant] = {}
        self._files: Sequence[tuple[str, Grant]] = ()
        self._watcher = FileWatcher([])
        self.check(config)
        self.adopt(config)

    @property
    def grants(self) -> list[Grant]:
        return [self._everyone] if self._everyone else list(self._grants.values())

    def bound_to(self, address: str) -> None:
        if self.own_user_only and not is_unix(address):  # a socket's own permissions do the same
            self._own_user = OwnUser(address)

    def caller(self, context: grpc.aio.ServicerContext) -> Caller:
        if everyone := self._everyone:
            if self._own_user and not self._own_user.is_calling(peer_of(context)):
                raise Denied(OTHER_USER)
            return Caller(everyone, peer_of(context), lambda: self._everyone)
        # Digests are all of one length and all are compared, so the time taken tells nothing.
        given = hashlib.sha256(bearer_token(context)).digest()
        found = [grant for digest, grant in self._grants.items() if hmac.compare_digest(digest, given)]
        if not found:
            raise Denied(WRONG)
        return Caller(found[0], peer_of(context), lambda: self._grants.get(given))

    def check(self, config: Config) -> None:
        """Refuses a newly named file that cannot be used. An old one may have been emptied on purpose."""
        known = {path for path, _ in self._files}
        fresh = [(path, grant) for path, grant in config.token_files if path not in known]
        if problems := _load(fresh, FileWatcher([path for path, _ in fresh]))[1]:
            raise ValueError(problems[0])

    def adopt(self, config: Config) -> None:
        with self._lock:
            settled = dict(zip((path for path, _ in self._files), self._watcher.contents, strict=True))
            self._files, paths = config.token_files, [path for path, _ in config.token_files]
            self._watcher = FileWatcher(paths)
            # A known file may be mid-write just now. `refresh` takes its change once that has settled.
            self._watcher.contents = list(map(settled.get, paths, self._watcher.contents))
            self._read()
            self._everyone = config.default_grant if self._everyone and not self._files else None
            if not (self._everyone or self._files):
                log.warning("No token is left, so every caller is denied. To need none, restart the server.")

    def refresh(self) -> None:
        with self._lock:
            if self._watcher.changed():
                self._read()
                log.info("Reloaded the token files. Tokens now accepted: %d.", len(self._grants))

    def _read(self) -> None:
        self._grants, problems = _load(self._files, self._watcher)
        for problem in problems:
            counters.add("reload_failures")
            log.error("%s Until it is mended, it grants nothing.", problem)


def _load(files: Sequence[tuple[str, Grant]], watcher: FileWatcher) -> tuple[dict[bytes, Grant], list[str]]:
    grants: dict[bytes, Grant] = {}
    problems = []
    for (path, grant), content in zip(files, watcher.contents, strict=True):
        try:
            for token in _tokens_in(content):
                digest = hashlib.sha256(token.encode()).digest()
                grants[digest] = _both(grants[digest], grant) if digest in grants else grant
        except ValueError as error:
            problems.append(f"Token file {path!r}: {error}")
    return grants, problems


def _tokens_in(content: bytes | str) -> set[str]:
    if isinstance(content, str):
        raise ValueError(content)
    tokens = set()
    for number, line in enumerate(decode(content).split("\n"), 1):
        if (token := line.removeprefix("\ufeff").strip()) and not token.startswith("#"):
            if not (token.isascii() and token.isprintable()) or " " in token:
                raise ValueError(f"Line {number} must be one token, of printable ASCII with no spaces.")
            tokens.add(token)
    if not tokens:
        raise ValueError("It holds no token. Write one a line, as from `openssl rand -hex 32`.")
    return tokens


def _both(one: Grant, other: Grant) -> Grant:
    """The grant of a token that is in two files: all that either gives, and the larger `max_streams`."""

    def union(a: frozenset[str] | None, b: frozenset[str] | None) -> frozenset[str] | None:
        return None if a is None or b is None else a | b

    return Grant(
        Access((*(one.access.prefixes or ()), *(other.access.prefixes or ()))),
        union(one.datasets, other.datasets),
        union(one.maps, other.maps),
        names=one.names | other.names,
        admin=one.admin or other.admin,
        # A table that gives only `admin` has no cap, and must not lift another's.
        max_streams=max(filter(None, (one.max_streams, other.max_streams)), default=None),
    )
