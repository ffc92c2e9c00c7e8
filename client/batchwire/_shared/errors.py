"""The errors that users catch. The server raises the same classes, and they cross the wire intact."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

OTHER_USER = (
    "This server has no tokens, so it serves only its own user and root, and cannot tell that you are "
    "either. Its operator can give it a --token-file, or open it to every local user with "
    "--allow-unauthenticated."
)


class Error(Exception):
    """The base of every Batchwire error."""


class NotFound(Error):
    """A path, dataset, column or registered name does not exist."""


class DataError(Error):
    """A shard is truncated, undecodable, mismatched or changed, or the user's own code raised."""


class StateMismatch(Error):
    """A saved state belongs to other data or other options."""


class Denied(Error):
    """The caller's credentials do not cover this dataset or path."""


class LimitExceeded(Error):
    """A stated limit would be passed. docs/limits.md lists them."""


class Unavailable(Error):
    """No server, or no storage behind it, made progress in time."""


class ServerFull(LimitExceeded):
    """One replica has all the streams it takes; another may have room."""


class RanksDisagree(Error, ValueError):
    """The ranks of one job would repeat or lose rows, as they have other files, settings or epochs."""


class InvalidRequest(ValueError):
    """The server's name for a request that makes no sense. The client raises it as a plain `ValueError`.

    Any other `ValueError` in the server is a fault of ours.
    """


@contextlib.contextmanager
def checking_request() -> Iterator[None]:
    """Put this around code that only checks a caller's arguments, so that what it raises is the caller's."""
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(str(error)) from error


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"Install Batchwire with its '{extra}' extra: batchwire[{extra}]."
        ) from error
