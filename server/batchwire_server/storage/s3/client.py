"""One try at one request to S3: directly where the bucket's route is known, and else through boto3.

This module imports boto3, so it is itself imported only by the first request.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import boto3
import botocore.config
import botocore.session
from botocore.exceptions import ClientError

from batchwire_server.storage.s3.credentials import Credentials, Sessions
from batchwire_server.storage.s3.direct import Routes
from batchwire_server.storage.s3.errors import ErrorResponse
from batchwire_server.storage.s3.names import is_directory_bucket, split

CONNECTIONS = 96

_BOTO3_NAMES = {"Range": "Range", "If-Match": "IfMatch"}


class Response(NamedTuple):
    """A successful response, with its body unread."""

    status: int
    headers: Any
    """Look the names up in lower case."""
    body: Any


class S3Client:
    """The server's connections and credentials. `S3Store` owns one, and any thread may call it.

    It retries nothing. An error answer is raised as `ErrorResponse`, whichever way the request went.
    """

    def __init__(self, timeout_s: float) -> None:
        self.requester_pays = os.environ.get("BATCHWIRE_S3_REQUESTER_PAYS") == "1"
        anonymous = os.environ.get("BATCHWIRE_S3_ANONYMOUS") == "1"
        one_try = botocore.config.Config(
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=timeout_s,
            read_timeout=timeout_s,
        )
        for_s3 = botocore.config.Config(
            signature_version=botocore.UNSIGNED if anonymous else None,
            max_pool_connections=CONNECTIONS,
            response_checksum_validation="when_required",  # S3 has none for a range
        )
        self.credentials = None if anonymous else Credentials(one_try)
        session = botocore.session.get_session()
        if self.credentials:
            session.register_component("credential_provider", self.credentials)
        self._boto3 = boto3.Session(botocore_session=session).client("s3", config=one_try.merge(for_s3))
        self._routes = Routes(session, self._boto3, self.credentials)
        self.sessions = Sessions(self._boto3)
        self.endpoint: str = self._boto3.meta.endpoint_url

    @contextmanager
    def fetch(
        self, method: str, uri: str, headers: dict[str, str], timeout_s: float, *, fresh: bool
    ) -> Iterator[Response]:
        """A GET or HEAD of an object. `fresh` asks for a new connection."""
        bucket, key = split(uri)
        signed = {"x-amz-request-payer": "requester"} if self._pays(bucket) else {}
        with self._routes.send(method, bucket, key, headers, signed, timeout_s, fresh=fresh) as answer:
            if answer:
                yield Response(answer.status, answer.headers, answer)
                return
        options = {_BOTO3_NAMES[name]: value for name, value in headers.items()}
        operation = self._boto3.head_object if method == "HEAD" else self._boto3.get_object
        found = self._call(operation, bucket, key, {"Key": key} | options)
        about = found["ResponseMetadata"]
        if method == "HEAD":
            yield Response(about["HTTPStatusCode"], about["HTTPHeaders"], None)
            return
        with closing(found["Body"]) as body:
            yield Response(about["HTTPStatusCode"], about["HTTPHeaders"], body)

    def list(self, bucket: str, options: dict[str, Any]) -> dict[str, Any]:
        """One page of ListObjectsV2."""
        return self._call(self._boto3.list_objects_v2, bucket, "", options)

    def upload(self, path: str, uri: str) -> None:
        """A large file goes in parts."""
        bucket, key = split(uri)
        payer = {"RequestPayer": "requester"} if self._pays(bucket) else {}
        try:
            with open(path, "rb") as file:
                self._boto3.upload_fileobj(file, bucket, key, payer)
        except ClientError as error:
            raise ErrorResponse.from_boto3(error) from None

    def _call(self, operation: Any, bucket: str, key: str, options: dict[str, Any]) -> dict[str, Any]:
        payer = {"RequestPayer": "requester"} if self._pays(bucket) else {}
        try:
            with self._routes.learning(bucket, key):
                return operation(Bucket=bucket, **options, **payer)
        except ClientError as error:
            raise ErrorResponse.from_boto3(error) from None

    def _pays(self, bucket: str) -> bool:
        return self.requester_pays and not is_directory_bucket(bucket)  # those have no Requester Pays
