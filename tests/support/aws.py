"""A loopback mock of S3 as AWS documents it, with STS, SSO and a container's credentials endpoint.

It has what MinIO and moto lack: expiring tokens, directory buckets, access points, Requester Pays, chunked
error bodies, and any refusal on demand. It checks signatures by its own arithmetic.

    with Aws() as aws:
        aws.objects["data"]["train/a.npy"] = body
        server = serve(env=aws.environment() | aws.issue().variables)
"""

import datetime
import hashlib
import hmac
import itertools
import json
import os
import re
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

ACCOUNT = "123456789012"
SECRET = "hush"  # in every secret, token and error text that the mock gives out
PAGE_KEYS = 5

_SIGNATURE = re.compile(
    r"AWS4-HMAC-SHA256 Credential=([^/]*)/([^,]*), SignedHeaders=([^,]*), Signature=(\w*)"
)


class Keys(NamedTuple):
    key: str
    secret: str
    token: str

    @property
    def variables(self):
        names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
        return dict(zip(names, self, strict=True))

    @property
    def profile(self):
        return "[default]\n" + "".join(
            f"{name.lower()} = {value}\n" for name, value in self.variables.items()
        )

    @property
    def xml(self):
        return _xml(
            AccessKeyId=self.key,
            SecretAccessKey=self.secret,
            SessionToken=self.token,
            Expiration=_in_hours(2),
        )


class Refusal(NamedTuple):
    status: int
    code: str
    text: str = ""


class Aws:
    """Every attribute may be changed while it runs."""

    def __init__(self):
        self.objects = defaultdict(dict)  # by bucket and key
        self.access_points = {}  # the bucket behind each name
        self.regions = {}  # of the buckets that insist on one
        self.requester_pays = set()
        self.refusals = {}  # for an operation, such as "GetObject": an iterator of what to answer first
        self.omit = set()  # "HeadObject", "GetObject" or "ListObjectsV2": these give no lengths
        self.counts = Counter()  # of operations and "connections"; and of "direct" requests, not boto3's
        self._keys, self._rejected, self._numbers = {}, {}, itertools.count()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.aws, self._server.lock = self, threading.Lock()
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def environment(self):
        """For a server that has no credentials yet, and can reach this mock and no other host."""
        paths = [str(Path(__file__).with_name("loopback_only")), os.environ.get("PYTHONPATH")]
        return Keys("", "", "").variables | {
            "AWS_ENDPOINT_URL": f"http://localhost:{self.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "no_proxy": "*",
        }

    def issue(self, kind="KEY"):
        number = next(self._numbers)
        keys = Keys(f"{kind}{number}", f"{SECRET}-secret-{number}", f"{SECRET}-token-{number}")
        self._keys[keys.key] = keys
        return keys

    def revoke(self, status=400, code="ExpiredToken", kind=""):
        """From now on, answer so to all the keys that have been issued, or to those of one kind."""
        self._rejected |= {key: Refusal(status, code) for key in list(self._keys) if key.startswith(kind)}

    def refuse(self, operation, status, code, text="", times=None):
        refusal = Refusal(status, code, text)
        self.refusals[operation] = itertools.repeat(refusal) if times is None else iter([refusal] * times)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        pass  # a server that a test kills resets its connections


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.aws = self.server.aws
        self.count("connections")

    def count(self, name):
        with self.server.lock:
            self.aws.counts[name] += 1

    def log_message(self, *arguments):
        pass

    def begin(self, operation):
        """Counts an operation, and gives the refusal that the test has ordered for it, if any."""
        self.count(operation)
        return next(self.aws.refusals.get(operation, iter(())), None)

    def do_POST(self):
        action = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))["Action"]
        if refusal := self.begin(action):
            error = _xml(Code=refusal.code, Message=SECRET)
            return self.send(refusal.status, f"<ErrorResponse><Error>{error}</Error></ErrorResponse>")
        result = f"<{action}Result><Credentials>{self.aws.issue().xml}</Credentials></{action}Result>"
        return self.send(200, f"<{action}Response>{result}</{action}Response>")

    def do_GET(self):
        path, _, query = self.path.partition("?")
        if path == "/federation/credentials":
            return self.sso()
        if path == "/container":
            return self.container()
        self.query = dict(parse_qsl(query, keep_blank_values=True))
        name, _, domain = self.headers["Host"].partition(".")
        if domain:
            self.bucket, key = self.aws.access_points.get(name.removesuffix(f"-{ACCOUNT}"), name), path[1:]
        else:
            self.bucket, _, key = path[1:].partition("/")
        self.directory = self.bucket.endswith("--x-s3")
        if key:
            operation = "HeadObject" if self.command == "HEAD" else "GetObject"
        elif self.command == "HEAD":
            operation = "HeadBucket"
        else:
            operation = "CreateSession" if "session" in self.query else "ListObjectsV2"
        if "User-Agent" not in self.headers:
            self.count("direct")
        if refusal := self.begin(operation) or self.authorize(operation, path, query):
            return self.fail(*refusal)
        if operation == "CreateSession":
            keys = self.aws.issue("SESSION")
            return self.send(
                200, f"<CreateSessionResult><Credentials>{keys.xml}</Credentials></CreateSessionResult>"
            )
        return self.object(unquote(key), operation) if key else self.listing()

    do_HEAD = do_GET

    def sso(self):
        if refusal := self.begin("GetRoleCredentials"):
            return self.send(
                refusal.status, json.dumps({"message": SECRET}), {"x-amzn-ErrorType": refusal.code}
            )
        given = dict(zip(("accessKeyId", "secretAccessKey", "sessionToken"), self.aws.issue(), strict=True))
        expiration = int(datetime.datetime.fromisoformat(_in_hours(2)).timestamp() * 1000)
        return self.send(200, json.dumps({"roleCredentials": given | {"expiration": expiration}}))

    def container(self):
        self.count("Container")
        given = dict(zip(("AccessKeyId", "SecretAccessKey", "Token"), self.aws.issue(), strict=True))
        self.send(200, json.dumps(given | {"Expiration": _in_hours(2)}))

    def authorize(self, operation, path, query):
        key, scope, signed, signature = _SIGNATURE.fullmatch(self.headers["Authorization"]).groups()
        if key in self.aws._rejected or key not in self.aws._keys:
            return self.aws._rejected.get(key, Refusal(403, "InvalidAccessKeyId"))
        keys, (_, region, service, _) = self.aws._keys[key], scope.split("/")
        if region != self.aws.regions.get(self.bucket, region):
            return Refusal(400, "AuthorizationHeaderMalformed")
        if signature != self.signature(keys.secret, scope, signed, path, query):
            return Refusal(403, "SignatureDoesNotMatch")
        in_session = self.directory and operation != "CreateSession"
        sent = {name.lower() for name in self.headers if name.lower().startswith("x-amz-")}
        allowed = (
            sent <= set(signed.split(";"))
            and service == ("s3express" if self.directory else "s3")
            and key.startswith("SESSION") == in_session
            and self.headers["x-amz-s3session-token" if in_session else "x-amz-security-token"] == keys.token
            and (
                self.bucket not in self.aws.requester_pays
                or self.headers["x-amz-request-payer"] == "requester"
            )
        )
        return None if allowed else Refusal(403, "AccessDenied")

    def signature(self, secret, scope, signed, path, query):
        pairs = sorted(pair.partition("=")[::2] for pair in query.split("&") if pair)
        headers = "".join(f"{name}:{self.headers[name]}\n" for name in signed.split(";"))
        payload = self.headers["x-amz-content-sha256"]
        request = "\n".join([self.command, path, "&".join(map("=".join, pairs)), headers, signed, payload])
        digest = hashlib.sha256(request.encode()).hexdigest()
        key = f"AWS4{secret}".encode()
        for text in *scope.split("/"), f"AWS4-HMAC-SHA256\n{self.headers['x-amz-date']}\n{scope}\n{digest}":
            key = hmac.digest(key, text.encode(), "sha256")
        return key.hex()

    def object(self, key, operation):
        if (body := self.aws.objects[self.bucket].get(key)) is None:
            return self.fail(404, "NoSuchKey")
        headers, sized = {"ETag": _etag(body)}, operation not in self.aws.omit
        if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return self.fail(412, "PreconditionFailed")
        if "Range" not in self.headers:
            return self.send(200, body, headers, sized=sized)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(body):
            return self.fail(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body) if sized else '*'}"
        return self.send(206, body[first : last + 1], headers, sized=sized)

    def listing(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        if self.directory and (prefix[-1:] not in ("", "/") or delimiter not in (None, "/")):
            return self.fail(
                400, "InvalidRequest", "This bucket does not support such a prefix or delimiter."
            )
        items = {}
        for key, body in self.aws.objects[self.bucket].items():
            if not key.startswith(prefix):
                continue
            if delimiter and (end := key.find(delimiter, len(prefix))) >= 0:
                items[key[: end + 1]] = f"<CommonPrefixes>{_xml(Prefix=key[: end + 1])}</CommonPrefixes>"
            else:
                size = "" if "ListObjectsV2" in self.aws.omit else _xml(Size=len(body))
                items[key] = f"<Contents>{_xml(Key=key, ETag=_etag(body))}{size}</Contents>"
        names = sorted(items, key=(lambda name: _etag(name.encode())) if self.directory else None)
        start = int(self.query.get("continuation-token", 0))
        stop = start + min(int(self.query.get("max-keys", 1000)), PAGE_KEYS)
        more = _xml(IsTruncated="true", NextContinuationToken=stop)
        page = "".join(items[name] for name in names[start:stop])
        page += more if stop < len(names) else _xml(IsTruncated="false")
        return self.send(200, f"<ListBucketResult>{page}</ListBucketResult>")

    def fail(self, status, code, text=""):
        """As S3 does: in chunks, echoing the request's secrets, and with no body at all for a HEAD."""
        echo = f"{text} {SECRET} {self.headers['Authorization']}"
        self.send(status, f"<Error>{_xml(Code=code, Message=echo)}</Error>", sized=False)

    def send(self, status, body, headers=None, *, sized=True):
        body = body.encode() if isinstance(body, str) else body
        framing = {"Content-Length": len(body)} if sized else {"Transfer-Encoding": "chunked"}
        self.send_response(status)
        for name, value in (framing | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if not sized:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        if self.command != "HEAD":
            self.wfile.write(body)


def _xml(**elements):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in elements.items())


def _etag(body):
    return f'"{hashlib.sha256(body).hexdigest()[:32]}"'


def _in_hours(hours):
    return (datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours)).isoformat()
