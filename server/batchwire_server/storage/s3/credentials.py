"""The credentials that requests to S3 are signed with, and how they are renewed when S3 rejects them.

botocore refreshes temporary credentials by the clock. That is not enough: a token may be revoked early, and a
credentials file is read only once. So after a rejection the whole default chain is walked again.

This module imports botocore, so it is itself imported only by the first request.
"""

import copy
import logging
import math
import os
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import botocore.credentials
import botocore.session
from botocore import exceptions

from batchwire_server.storage.s3.errors import ErrorResponse, NoCredentials, is_network_fault

COOLDOWN_S = 0.25  # a source that has just answered, well or badly, is not asked again for this long
_SESSION_MARGIN_S = 60  # a directory bucket's session is replaced this long before it ends


class _Source(NamedTuple):
    """Where credentials come from, in the words of an error message."""

    name: str
    cure: str


_SSO = _Source("AWS SSO", "Run `aws sso login` as the server's user, and check the profile.")
_PROCESS = _Source("the profile's credential_process", "Run that command as the server's user to see why.")
_FILE = _Source("the AWS credentials file", "Write valid credentials to it. The server need not restart.")
_UNKNOWN = _Source("the AWS configuration", "Check it with the AWS CLI, as the server's user.")
_SOURCES = {  # by botocore's name for each
    "assume-role": _Source("STS", "Check the role, its trust policy and the credentials that assume it."),
    "assume-role-with-web-identity": _Source(
        "STS", "Check the role, its trust policy and the web identity token file."
    ),
    "config-file": _FILE,
    "container-role": _Source("the container's credentials endpoint", "Check the task's or pod's role."),
    "custom-process": _PROCESS,
    "env": _Source("the environment", "Restart the server with valid ones, or use a role or a file."),
    "iam-role": _Source("the instance metadata service", "Check the instance's role."),
    "shared-credentials-file": _FILE,
    "sso": _SSO,
}


class Credentials(botocore.credentials.Credentials):
    """Stands in for whatever credentials the default chain last gave, so they can change under a live client.

    boto3 and the direct requests both sign with it, from any thread. Only a renewal takes the lock.
    """

    def __init__(self, config: Any) -> None:
        """`config` sets the time-outs and retries of calls to STS and SSO."""
        super().__init__("", "")
        self._config = config
        self._lock = threading.Lock()
        self._found: Any = None  # botocore's credentials, which refresh themselves by the clock
        self._first_keys: Any = None  # what they held when they were found
        self._failure: NoCredentials | None = None  # of the last search
        self._searched_at = -math.inf
        self._file_versions: dict[str, tuple[int, int, int] | None] = {}

    def load_credentials(self) -> "Credentials":
        """Lets this be a botocore session's credential provider."""
        return self

    def get_frozen_credentials(self) -> Any:
        """The keys to sign one request with. Raises `NoCredentials`."""
        asked_at = time.monotonic()
        if self._found is not None:
            with suppress(Exception):  # a refresh failed: the search either mends that, or says why
                return self._found.get_frozen_credentials()
        self.renew(asked_at)
        return self._first_keys

    def renew(self, sent_at: float) -> None:
        """Replace the credentials of a request sent at that time. Raises `NoCredentials`.

        Of many threads that were rejected together, one searches and the rest share its result.
        """
        with self._lock:
            if self._searched_at < min(sent_at, time.monotonic() - COOLDOWN_S):
                try:
                    self._search()
                    self._failure = None
                except NoCredentials as failure:
                    self._failure = failure
                self._searched_at = time.monotonic()
            if self._failure:
                raise copy.copy(self._failure) from None

    def outdated(self, sent_at: float) -> bool:
        """Whether there may be other credentials now than a request sent at that time had."""
        with self._lock:
            edited = any(_version(path) != version for path, version in self._file_versions.items())
            return edited or self._searched_at > sent_at

    def advice(self) -> str:
        """What to tell the user about credentials that S3 goes on rejecting."""
        source = _SOURCES.get(getattr(self._found, "method", ""), _UNKNOWN)
        return f"They come from {source.name}. {source.cure}"

    def _search(self) -> None:
        session, method = botocore.session.get_session(), ""  # a session never reads a file twice
        session.set_default_client_config(self._config)
        try:
            paths = [session.get_config_variable(name) for name in ("credentials_file", "config_file")]
            self._file_versions = {path: _version(path) for path in paths}
            if "credential_process" in session.get_scoped_config():
                method = "custom-process"  # it runs, and so may fail, within get_credentials
            if (found := session.get_credentials()) is not None:
                method = found.method
                self._first_keys = found.get_frozen_credentials()
                self._found = found
                return
        except Exception as error:
            raise _diagnose(error, method, has_worked=self._found is not None) from None
        if self._found is None:
            cure = "Configure them as for the AWS CLI, or set BATCHWIRE_S3_ANONYMOUS=1 for a public bucket."
            raise NoCredentials("it found none", cure, permanent=True)
        # A file may be half written, and botocore takes a busy metadata service for an absent one.
        source = _SOURCES.get(self._found.method, _UNKNOWN)
        permanent = False if self._found.method == "iam-role" else None
        raise NoCredentials(f"{source.name} no longer gives any", source.cure, permanent)


def _diagnose(error: Exception, method: str, *, has_worked: bool) -> NoCredentials:
    """Explain why no credentials came. `method` is botocore's name for their source, if that is known."""
    source, fault, permanent = _SOURCES.get(method, _UNKNOWN), type(error).__name__, None
    if isinstance(error, exceptions.ClientError):
        answer = ErrorResponse.from_boto3(error)
        fault, permanent = f"{answer.operation} answered {answer}", not answer.is_transient
        if answer.operation in ("GetRoleCredentials", "CreateToken"):  # a role may be assumed on top of SSO
            source = _SSO
    elif isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
        source, permanent = _SSO, True
    elif isinstance(error, exceptions.CredentialRetrievalError):
        source = _SOURCES.get(error.kwargs.get("provider"), source)
        if has_worked or source is not _PROCESS:
            permanent = False
    elif is_network_fault(error) and not isinstance(error, OSError):  # OSError: a missing file or program
        permanent = False
    outage = permanent is False and source is not _PROCESS
    cure = "Check that it is up, and that the server can reach it." if outage else source.cure
    return NoCredentials(f"{source.name} failed ({fault})", cure, permanent)


def _version(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(os.path.expanduser(os.path.expandvars(path)))
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


class Sessions:
    """The short-lived keys that directory buckets hand out through CreateSession. Any thread may call it.

    It takes the place of botocore's own cache, which cannot be told that a session was rejected.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._sessions: dict[str, _Session] = {}
        client.meta.events.register_last("before-sign.s3", self._replace_identity_cache)

    def get_credentials(self, bucket: str) -> Any:
        """botocore calls this to sign a request."""
        session = self._sessions.setdefault(bucket, _Session())
        with session.lock:
            if time.monotonic() >= session.replace_at:
                given = self._client.create_session(Bucket=bucket)["Credentials"]
                session.keys = botocore.credentials.Credentials(
                    given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"]
                )
                left_s = given["Expiration"].timestamp() - time.time()
                session.made_at = time.monotonic()
                session.replace_at = session.made_at + max(left_s - _SESSION_MARGIN_S, left_s / 2, COOLDOWN_S)
            return session.keys

    def renew(self, bucket: str, sent_at: float) -> None:
        """Drop the session that signed a request sent at that time, unless it is gone already."""
        if session := self._sessions.get(bucket):
            with session.lock:
                if session.made_at < sent_at:
                    session.replace_at = -math.inf

    def _replace_identity_cache(self, request: Any, **_: Any) -> None:
        signing = request.context.get("signing", {})
        if "identity_cache" in signing:
            signing["identity_cache"] = self


class _Session:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.keys: Any = None
        self.made_at = self.replace_at = -math.inf


def _redact(record: logging.LogRecord) -> bool:
    """botocore logs a failed refresh with all that STS or the credential process said. Keep only its kind."""
    record.exc_info = None
    if isinstance(record.args, tuple):
        record.args = tuple(type(arg).__name__ if isinstance(arg, Exception) else arg for arg in record.args)
    return True


for _name in "botocore.credentials", "botocore.tokens":
    logging.getLogger(_name).addFilter(_redact)
