"""Bearer tokens from files that may rotate. A file that cannot be used grants nothing."""

import hashlib
import hmac
import logging
from collections.abc import Sequence

import grpc

from batchwire import Denied
from batchwire_server.base import counters
from batchwire_server.config.tables import decode
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.service.auth.callers import WRONG, Caller, bearer_token
from batchwire_server.service.auth.rotation import Watched
from batchwire_server.storage import Access

log = logging.getLogger(__name__)


class Tokens:
    """Which grant each token gives, as the token files stood when they were last read."""

    def __init__(self, files: Sequence[tuple[str, Grant]]) -> None:
        self._files, self._watched = files, Watched([path for path, _ in files])
        self._grants, problems = self._load()
        if problems:
            raise ValueError(problems[0])

    def caller(self, context: grpc.aio.ServicerContext) -> Caller:
        # Digests are all of one length and all are compared, so the time taken tells nothing.
        given = hashlib.sha256(bearer_token(context)).digest()
        found = [grant for digest, grant in self._grants.items() if hmac.compare_digest(digest, given)]
        if not found:
            raise Denied(WRONG)
        return Caller(found[0], lambda: self._grants.get(given) == found[0])

    def refresh(self) -> None:
        if self._watched.changed():
            self._grants, problems = self._load()
            log.info("Reloaded the token files. Tokens now accepted: %d.", len(self._grants))
            for problem in problems:
                counters.add("reload_failures")
                log.error("%s Until it is mended, it grants nothing.", problem)

    def _load(self) -> tuple[dict[bytes, Grant], list[str]]:
        grants: dict[bytes, Grant] = {}
        problems = []
        for (path, grant), content in zip(self._files, self._watched.contents, strict=True):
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
    def union(a: frozenset[str] | None, b: frozenset[str] | None) -> frozenset[str] | None:
        return None if a is None or b is None else a | b

    access = Access((*(one.access.prefixes or ()), *(other.access.prefixes or ())))
    return Grant(access, union(one.datasets, other.datasets), union(one.maps, other.maps))
