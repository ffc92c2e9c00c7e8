"""Which paths a caller may read."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

from batchwire import Denied, NotFound
from batchwire_server.base import limits
from batchwire_server.storage.stores import HUB_URI, check_scheme, is_remote, is_web, without_secrets

_DOTS_IN_URL = re.compile(r"/\.\.?[/;]")


@dataclass(frozen=True)
class Access:
    """The paths that one caller may read. It never changes, and is checked when a dataset is opened."""

    prefixes: tuple[str, ...] | None = None
    """Folders and prefixes of URIs, matched by whole components once links and `..` are resolved.
    None allows everything, and relative paths too: the operator's own datasets, and local commands."""

    def check(self, uri: str) -> None:
        """Raise `Denied` unless this resolved path or URI is allowed. Says nothing of whether it exists."""
        if not self.allows(uri):
            raise denied(uri)

    def allows(self, uri: str) -> bool:
        if self.prefixes is None:
            return True
        if uri.startswith("/"):
            steps = uri = uri + "/"
        else:  # Many servers resolve dots in a name, and some take a backslash for a slash.
            uri = as_granted(uri) + "/"
            if is_web(uri) and _DOTS_IN_URL.search(unquote(unquote(uri)).replace("\\", "/")):
                return False
            steps = uri.replace("\\", "/")
        return uri.startswith(self._folders) and "/../" not in steps and "/./" not in steps

    def absolute(self, source: str) -> str:
        """A source as an absolute path or a store's URI, with its links and `..` still unresolved."""
        limits.enforce(len(source), limits.PATH_CHARACTERS, "Characters in a path", "Check the source.")
        if is_remote(source):
            if not is_web(source) and (shown := without_secrets(source)) != source:
                raise Denied(
                    f"{shown!r} is followed by a signature. Give the https:// URL that was signed, or put "
                    "an Azure SAS token in the server's AZURE_STORAGE_SAS_TOKEN."
                )
            return source
        if source.startswith("file://"):
            source = _from_file_uri(source)
        if not source or "\0" in source or not _encodable(source):
            raise NotFound(f"{source!r} cannot be the name of a file.")
        if source.startswith("/"):
            return source
        if (problem := check_scheme(source)) and (self.prefixes is not None or not os.path.lexists(source)):
            raise NotFound(problem) if self.prefixes is None else Denied(problem)
        if self.prefixes is not None:
            raise Denied(f"A shared server takes absolute paths and URIs, and {source!r} is neither.")
        source = os.path.expanduser(source)
        return source if source.startswith("/") else os.path.join(os.getcwd(), source)

    @cached_property
    def _folders(self) -> tuple[str, ...]:
        spelled = (Access().absolute(str(prefix)) for prefix in self.prefixes or ())
        resolved = (as_granted(path) if is_remote(path) else os.path.realpath(path) for path in spelled)
        return tuple(path.removesuffix("/") + "/" for path in resolved)


class Forbidden(Denied):
    """A plain 403. A store also answers so for a missing key, if the caller may not list the bucket."""


def as_granted(uri: str) -> str:
    """A URI as prefixes are matched against it. A grant covers every revision on the Hub, and every query."""
    if match := HUB_URI.fullmatch(uri):
        return f"hf://datasets/{match[1]}{match[3]}"
    return without_secrets(uri)


def denied(path: str) -> Denied:
    """The error for a path outside the grant. Give it as the caller spelled it, to hide where links lead."""
    return Denied(
        f"{without_secrets(path)!r} is, or leads, outside the paths that this server may read. "
        "Its operator can add a prefix with --allow."
    )


def _from_file_uri(uri: str) -> str:
    host, slash, path = uri.removeprefix("file://").partition("/")
    if host not in ("", "localhost"):
        raise NotFound(f"{uri!r} names the host {host!r}. A local path has three slashes: file:///data.")
    return unquote(slash + path, errors="surrogateescape")


def _encodable(path: str) -> bool:
    try:
        os.fsencode(path)
    except UnicodeError:
        return False
    return True
