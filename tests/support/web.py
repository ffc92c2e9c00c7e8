"""Loopback web servers: `Site` has files and redirects, and `Hub` answers as the Hugging Face Hub does."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

TOKEN = "hf_dummy0token"
_IN_LFS = (".npy", ".parquet", ".tar", ".arrow", ".gz", ".jpg", ".png")


class Seen(NamedTuple):
    path: str
    query: str
    authorization: str | None


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        site, url = self.server.site, urlsplit(self.path)
        site.seen.append(Seen(url.path, url.query, self.headers["Authorization"]))
        self.form = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        scripted = site.next_answers and site.next_answers.pop(0)
        status, headers, body = scripted or site.answer(url.path, url.query, self)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        """A client hangs up on a body that it does not want."""


def ranged(body, request, headers):
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or "")):
        return 200, headers, body
    first, last = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
    if first > last:
        return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
    return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(body)}"}, body[first : last + 1]


class Site:
    """`files` and `redirects` go by a path, with or without its query. `next_answers` come before either."""

    def __init__(self, tls=None):
        self.files, self.redirects = {}, {}
        self.reset()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.site = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.endpoint = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.seen, self.next_answers = [], []
        self.signature = None
        """If set, a file is refused unless its query has `sig=` and this."""
        self.honours_ranges = True
        self.validators = lambda body: {"ETag": f'"{hashlib.md5(body).hexdigest()}"'}

    def answer(self, path, query, request):
        if path in self.redirects:
            return 302, {"Location": self.redirects[path]}, b""
        if self.signature and parse_qs(query).get("sig") != [self.signature]:
            return 403, {}, f"{path}?{query} is not signed".encode()
        if (body := self.files.get(f"{path}?{query}", self.files.get(path))) is None:
            return 404, {}, b""
        headers = self.validators(body)
        return ranged(body, request, headers) if self.honours_ranges else (200, headers, body)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Hub(Site):
    """Every repository is private, and needs `TOKEN`. Large kinds of file are redirected to `cdn`."""

    def __init__(self):
        self.cdn, self.revisions, self.renamed, self.gated = Site(), {}, {}, set()
        self._commits, self._lock = {}, threading.Lock()
        super().__init__()

    def reset(self):
        super().reset()
        self.cdn.reset()
        self.cdn.signature, self.page_size = "first0signature", 5

    def environment(self):
        return {"HF_ENDPOINT": self.endpoint, "HF_TOKEN": TOKEN}

    def commit(self, repository, files, branch="main"):
        """Adds files to a branch, and removes those that are None. Returns the commit."""
        with self._lock:
            before = self._commits.get(self.revisions.get((repository, branch)), {})
            sha = os.urandom(20).hex()
            self._commits[sha] = {name: body for name, body in (before | files).items() if body is not None}
            self.revisions[repository, branch] = self.revisions[repository, sha] = sha
        return sha

    def answer(self, path, query, request):
        match = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?", path
        )
        if not match:
            return 404, {}, b""
        repository, route, revision, name = map(unquote, match.groups(""))
        if repository in self.renamed:
            return 307, {"Location": f"{path.replace(repository, self.renamed[repository])}?{query}"}, b""
        if (given := request.headers["Authorization"]) and given != f"Bearer {TOKEN}":
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if not given or (repository, "main") not in self.revisions:
            return 404 if given else 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not (sha := self.revisions.get((repository, revision or "main"))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self._commits[sha]
        if route == "resolve":
            return self._resolve(repository, sha, name, request)
        if route == "tree":
            return self._tree(files, name, path, parse_qs(query))
        if route == "paths-info":
            return _json([item for item in _items(files) if item["path"] in request.form["paths"]])
        return _json({"id": repository, "sha": sha, "siblings": [{"rfilename": name} for name in files]})

    def _resolve(self, repository, sha, name, request):
        if repository in self.gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if (body := self._commits[sha].get(name)) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        item, headers = _item(name, body), {"X-Repo-Commit": sha}
        if "lfs" not in item:
            return ranged(body, request, headers | {"ETag": f'"{item["oid"]}"'})
        self.cdn.files[f"/{item['lfs']['oid']}"] = body
        headers |= {"X-Linked-Etag": f'"{item["lfs"]["oid"]}"', "X-Linked-Size": len(body)}
        return (
            302,
            headers | {"Location": f"{self.cdn.endpoint}/{item['lfs']['oid']}?sig={self.cdn.signature}"},
            b"",
        )

    def _tree(self, files, folder, path, query):
        above, deep = f"{folder}/".lstrip("/"), query.get("recursive", [""])[0].lower() == "true"
        items = [item for item in _items(files, above) if deep or "/" not in item["path"].removeprefix(above)]
        if folder and not items:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        stop = (start := int(query.get("cursor", [0])[0])) + self.page_size
        following = f"{self.endpoint}{quote(path, '/%')}?recursive={str(deep).lower()}&cursor={stop}"
        return _json(items[start:stop], {"Link": f'<{following}>; rel="next"'} if stop < len(items) else {})

    def close(self):
        self.cdn.close()
        super().close()


def _items(files, above=""):
    """Folders come first, as on the Hub."""
    names = sorted(name for name in files if name.startswith(above))
    folders = {name[:at] for name in names for at in range(len(above), len(name)) if name[at] == "/"}
    items = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": folder} for folder in sorted(folders)]
    return items + [_item(name, files[name]) for name in names]


def _item(name, body):
    item = {"type": "file", "oid": hashlib.sha1(body).hexdigest(), "size": len(body), "path": name}
    if name.endswith(_IN_LFS):
        item["lfs"] = {"oid": hashlib.sha256(body).hexdigest(), "size": len(body), "pointerSize": 130}
    return item


def _json(value, headers=None):
    return 200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode()
