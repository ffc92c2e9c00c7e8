"""A loopback HTTP proxy for the test S3 server. It counts, adds latency, and injects seeded faults.

    with Proxy(s3.endpoint, latency_s=0.03, faults={"503": 0.05, "cut": 0.05}) as proxy:
        server = serve(env={"AWS_ENDPOINT_URL": proxy.endpoint})
        ...
        proxy.stats()["bytes"]

`ProxyProcess` is the same in a process of its own, so that a benchmark does not share a GIL with it.
"""

import http.client
import json
import random
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

FAULTS = ("503", "reset", "stall", "cut")

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
_HOP_BY_HOP = ("connection", "keep-alive", "transfer-encoding", "content-length", "expect")


class Proxy:
    """`faults` maps some of FAULTS to the share of requests that meet each. A stall ends in a reset after
    `stall_s`. Request headers in `drop_headers` are not passed on. All may be changed while it runs.
    """

    def __init__(self, upstream, *, latency_s=0.0, faults=None, seed=0, stall_s=60.0, drop_headers=()):
        self.upstream = urlsplit(upstream).netloc
        self.latency_s, self.faults, self.stall_s = latency_s, faults or {}, stall_s
        self.drop_headers = drop_headers
        self.access_keys = set()
        self.stalled_prefix = None
        """Every request for a path that starts so stalls."""
        self._random, self._counts, self._lock = random.Random(seed), Counter(), threading.Lock()
        self._closed, self._clients = threading.Event(), set()
        self._server = _Server(("127.0.0.1", 0), _Connection)
        self._server.proxy = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stats(self):
        """Totals of "connections", "requests", "ranges" (ranged GETs), their "bytes", and each fault."""
        with self._lock:
            return Counter(self._counts)

    def reset(self):
        with self._lock:
            self._counts.clear()

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
        for client in list(self._clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _count(self, name, amount=1):
        with self._lock:
            self._counts[name] += amount

    def _draw_fault(self, target):
        if self.stalled_prefix and target.startswith(self.stalled_prefix):
            self._count("stall")
            return "stall"
        with self._lock:
            draw = self._random.random()
        for fault, share in self.faults.items():
            assert fault in FAULTS, fault
            if (draw := draw - share) < 0:
                self._count(fault)
                return fault
        return None


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 1024


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.proxy, self.buffer = self.server.proxy, memoryview(bytearray(1 << 19))
        self.proxy._count("connections")
        self.proxy._clients.add(self.connection)
        self.upstream = http.client.HTTPConnection(self.proxy.upstream)
        try:
            with suppress(OSError, http.client.HTTPException):
                while (line := self.rfile.readline()) and self.relay(*line.decode().split()[:2]):
                    pass
        finally:
            self.proxy._clients.discard(self.connection)
            self.upstream.close()

    def relay(self, method, target):
        """Answers one request. Returns whether the connection may carry another."""
        proxy, headers = self.proxy, {}
        while line := self.rfile.readline().decode("latin-1").strip():
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        if "expect" in headers:
            self.connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = self.rfile.read(int(headers.get("content-length", 0)))
        proxy._count("requests")
        proxy.access_keys.add(headers.get("authorization", "").partition("Credential=")[2].partition("/")[0])
        time.sleep(proxy.latency_s)

        fault = proxy._draw_fault(target)
        if fault == "503":
            self.send_head(503, [], len(_SLOW_DOWN))
            self.connection.sendall(b"" if method == "HEAD" else _SLOW_DOWN)
            return True
        if fault == "stall":
            proxy._closed.wait(proxy.stall_s)
        if fault in ("stall", "reset"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            return False

        if "://" in target:  # the client takes this for a forward proxy; it still goes only upstream
            target = "/" + target.split("/", 3)[3]
        # The Host header passes unchanged, since the signature covers it.
        passed = {
            name: value for name, value in headers.items() if name not in ("expect", *proxy.drop_headers)
        }
        self.upstream.request(method, target, body or None, passed)
        answer = self.upstream.getresponse()
        whole = None if answer.getheader("content-length") else answer.read()
        length = int(answer.getheader("content-length")) if whole is None else len(whole)
        self.send_head(answer.status, answer.getheaders(), length)

        left = 0 if method == "HEAD" else length // 2 if fault == "cut" else length
        if ranged := method == "GET" and "range" in headers and answer.status < 300:
            proxy._count("ranges")
        if whole is not None:
            self.connection.sendall(whole[:left])
        while whole is None and left and (got := answer.readinto(self.buffer[:left])):
            proxy._count("bytes", got * ranged)
            self.connection.sendall(self.buffer[:got])
            left -= got
        answer.close()
        return fault != "cut" and (whole is not None or not left)

    def send_head(self, status, headers, length):
        lines = [f"{name}: {value}" for name, value in headers if name.lower() not in _HOP_BY_HOP]
        head = [f"HTTP/1.1 {status} -", *lines, f"Content-Length: {length}", "", ""]
        self.connection.sendall("\r\n".join(head).encode("latin-1"))


class ProxyProcess:
    """A `Proxy` in a child process, which ends with this one. Its options are fixed."""

    def __init__(self, upstream, **options):
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__, upstream, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.endpoint = self.process.stdout.readline().strip()
        assert self.endpoint, "the proxy did not start"

    def stats(self):
        return self._ask("stats")

    def reset(self):
        self._ask("reset")

    def close(self):
        self.process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _ask(self, command):
        print(command, file=self.process.stdin, flush=True)
        return Counter(json.loads(self.process.stdout.readline()))


if __name__ == "__main__":
    with Proxy(sys.argv[1], **json.loads(sys.argv[2])) as running:
        print(running.endpoint, flush=True)
        for command in sys.stdin:
            if command.strip() == "reset":
                running.reset()
            print(json.dumps(running.stats()), flush=True)
