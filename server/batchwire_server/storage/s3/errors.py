"""What a failed request to S3 means: whether it is transient, who is to blame, and what the user can do.

`Unavailable` makes clients try again until their time-out, so nothing that is sure to fail again becomes one.
No message quotes a library's or a server's text, which may hold a signature, a token or a password. Only
statuses, error codes and the names of exceptions are shown.
"""

import re
from http.client import HTTPException
from typing import Any

from batchwire import DataError, Denied, Error, NotFound
from batchwire_server.storage.access import Forbidden
from batchwire_server.storage.files import File, changed
from batchwire_server.storage.remote.answers import is_transient

# Throttling and transient faults with a 4xx status. S3 hands on those of KMS with "KMS." before them.
_TRANSIENT_CODES = frozenset(
    {
        "BandwidthLimitExceeded",
        "ConnectionClosedByRequester",
        "DependencyTimeoutException",
        "IDPCommunicationError",
        "KMSInternalException",
        "KeyUnavailableException",
        "LimitExceededException",
        "OperationAborted",
        "PriorRequestNotComplete",
        "RequestLimitExceeded",
        "RequestTimeout",
        "RequestTimeoutException",
        "SlowDown",
        "TooManyRequestsException",
    }
)
_BAD_CREDENTIALS = frozenset(
    {
        "ExpiredToken",
        "ExpiredTokenException",
        "InvalidAccessKeyId",
        "InvalidToken",
        "InvalidTokenId",
        "SignatureDoesNotMatch",
        "TokenRefreshRequired",
    }
)
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "InvalidRegion")
_BAD_NAMES = ("InvalidBucketName", "InvalidURI", "KeyTooLongError", "XMinioInvalidObjectName")
_KMS_CURES = {
    "KMS.DisabledException": "is disabled. Enable the key",
    "KMS.KMSInvalidStateException": "cannot be used. If it is pending deletion, cancel that and enable it",
    "KMS.NotFoundException": "does not exist. Write the object again with another key",
}
_CODE = re.compile(r"[A-Za-z][A-Za-z.]{0,62}")


class ErrorResponse(Exception):
    """An AWS service answered with an error. `code` is empty if the answer had no body, as for any HEAD."""

    def __init__(self, status: int, code: str = "", text: str = "", operation: str = "") -> None:
        self.status, self.operation = status, operation
        self.code = code if _CODE.fullmatch(code) else ""
        self.text = text  # to tell apart faults that share a code; never shown
        super().__init__(f"{status} {self.code}".strip())

    @classmethod
    def from_boto3(cls, error: Any) -> "ErrorResponse":
        """Convert botocore's ClientError."""
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        said = error.response.get("Error", {})
        return cls(status, said.get("Code") or "", said.get("Message") or "", error.operation_name)

    @classmethod
    def from_body(cls, status: int, body: bytes) -> "ErrorResponse":
        def element(name: str) -> str:
            found = re.search(f"<{name}>([^<]*)<", body.decode(errors="replace"))
            return found[1].strip() if found else ""

        return cls(status, element("Code"), element("Message"))

    @property
    def is_transient(self) -> bool:
        if self.status == 307 or is_transient(self.status):
            return True
        return "Throttl" in self.code or self.code.removeprefix("KMS.") in _TRANSIENT_CODES

    @property
    def bad_credentials(self) -> bool:
        return self.code in _BAD_CREDENTIALS

    @property
    def wrong_region(self) -> bool:
        return 300 <= self.status < 400 or self.code in _WRONG_REGION


def explain(uri: str, answer: ErrorResponse, *, requester_pays: bool) -> Error:
    """Our error for a response that is permanent, and that new credentials would not change."""
    if answer.status == 404 and not answer.code.startswith("KMS."):
        return NotFound(f"{uri!r} does not exist (S3 answered {answer}).")
    if answer.status in (412, 416):
        return changed(File(uri, 0, ""), "changed")
    if answer.code in _BAD_NAMES:
        return NotFound(f"{uri!r} is not a name that S3 accepts ({answer}).")
    if answer.code == "InvalidObjectState":
        return DataError(f"{uri!r} is archived. Restore it before reading it.")
    if answer.code == "InvalidRequest" and "form of Server Side Encryption" in answer.text:
        return DataError(
            f"{uri!r} is encrypted with a customer-provided key (SSE-C), which Batchwire cannot send "
            f"({answer}). Copy it with SSE-S3 or SSE-KMS encryption, and read the copy."
        )
    if cure := _cure(answer):
        return Denied(f"S3 refused {uri!r} ({answer}). {cure}")
    if answer.status in (401, 403):
        hint = " For a Requester Pays bucket, set BATCHWIRE_S3_REQUESTER_PAYS=1 on the server."
        return Forbidden(
            f"S3 refused {uri!r} ({answer}). Check that it exists, and the server's AWS credentials: reading "
            "needs s3:GetObject, a folder or glob needs s3:ListBucket too, and writing needs s3:PutObject."
            + ("" if requester_pays else hint)
        )
    return Denied(
        f"S3 refused {uri!r} ({answer}), and would do so again. To see its whole answer, fetch the same with "
        "the AWS CLI and the server's settings."
    )


def _cure(answer: ErrorResponse) -> str | None:
    if answer.wrong_region:
        return "The bucket is in another region. Check the server's AWS region and endpoint."
    if answer.code.startswith("KMS.") or "kms:Decrypt" in answer.text:
        cure = _KMS_CURES.get(answer.code, "cannot be used. Check its state, and that kms:Decrypt is allowed")
        return f"The KMS key that encrypts it {cure}."
    if answer.code == "InvalidArgument" and "AWS KMS" in answer.text:
        return "It is encrypted with a KMS key, which takes credentials. Unset BATCHWIRE_S3_ANONYMOUS."
    if answer.code == "RequestTimeTooSkewed":
        return "The server's clock is too far from S3's. Set it right."
    if answer.operation == "CreateSession" and answer.status == 403:
        return "For a directory bucket, the server's AWS credentials need s3express:CreateSession."
    return None


def is_network_fault(error: Exception) -> bool:
    """Whether an answer failed to arrive, or arrived garbled."""
    import urllib3
    from botocore import exceptions, parsers

    network = OSError, exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
    garbled = HTTPException, urllib3.exceptions.HTTPError, parsers.ResponseParserError
    return isinstance(error, (*network, *garbled))


def explain_unsent(uri: str, error: Exception) -> Error | None:
    """The error for a request that boto3 would not make, or None if `error` is nothing of that kind."""
    from botocore import exceptions

    kind = type(error).__name__
    if isinstance(error, exceptions.ParamValidationError | exceptions.UnsupportedS3ArnError | UnicodeError):
        return NotFound(
            f"{uri!r} is not a valid S3 URI, as s3://bucket/key and "
            "s3://arn:aws:s3:REGION:ACCOUNT:accesspoint/NAME/key are."
        )
    if isinstance(error, exceptions.MissingDependencyException):
        return Denied(
            f"The server cannot sign requests for {uri!r}. A Multi-Region Access Point needs botocore[crt]: "
            "install that on the server."
        )
    if isinstance(error, exceptions.BotoCoreError | ValueError | RuntimeError):
        return Denied(
            f"The server's AWS settings cannot be used for {uri!r} ({kind}). Check that name, and the "
            "profile, region and endpoint, which are set as for the AWS CLI."
        )
    return None


class NoCredentials(Exception):
    """The source of the server's credentials, such as STS, gave none. S3 itself is not to blame.

    `permanent` is True if it will fail again, False if it is likely to recover, and None if nobody can tell.
    """

    def __init__(self, problem: str, cure: str, permanent: bool | None) -> None:
        self.problem, self.cure, self.permanent = problem, cure, permanent
        super().__init__(problem, cure, permanent)

    def message(self, uri: str) -> str:
        return f"The server has no AWS credentials to read {uri!r} with: {self.problem}. {self.cure}"
