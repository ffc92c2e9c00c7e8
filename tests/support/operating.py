"""What an operator does to a server, and the calls that a client in another language would make."""

import json
import os
import re
import signal
import subprocess
import urllib.request

import grpc
import numpy as np
import pytest
from pyarrow import flight

from batchwire import Dataset
from batchwire._shared.data_messages import data_to_message
from batchwire._shared.wire import SERVICE
from batchwire.v1 import batchwire_pb2 as pb
from tests.support.servers import BATCHWIRE, eventually
from tests.support.tools import tool

DO_GET = "/arrow.flight.protocol.FlightService/DoGet"


def numbers(path, rows=100, first=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.arange(first, first + rows))
    return path


def batchwire(*words, prefix=(), **options):
    return subprocess.run(
        [*prefix, BATCHWIRE, *map(str, words)], capture_output=True, text=True, timeout=60, **options
    )


def unshared(*flags):
    """The words that run a command in namespaces of its own. Skips where the system allows none."""
    words = [tool("unshare"), "--map-root-user", *flags]
    if subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip(f"unshare {' '.join(flags)} is not permitted here")
    return words


def next_address(server, kind):
    line = server.process.stdout.readline()
    assert line.startswith(f"{kind} on "), line
    return line.split()[-1]


def scrape(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=30) as response:
        return response.read().decode()


def samples(text):
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def swap(link, target):
    """As Kubernetes updates a mounted secret."""
    os.symlink(target, fresh := link.with_name("..fresh"))
    os.replace(fresh, link)


def channel_to(address, credentials=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if credentials:
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def unary(channel, method, header=None):
    metadata = [("authorization", header)] if header else []
    answer = channel.unary_unary(f"/{SERVICE}/{method}")(b"", timeout=30, metadata=metadata)
    return getattr(pb, f"{method}Response").FromString(answer)


def streams_on(address, token=None):
    with channel_to(address) as channel:
        return unary(channel, "ListStreams", token and f"Bearer {token}").streams


def reload(server):
    """Sends SIGHUP, and gives what the server then logged, once it has taken the config or refused it."""
    before = len(server.log())
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: re.search("Reloaded the config|not reloaded|no --config", server.log()[before:]))
    return server.log()[before:]


def start_of(source, digest=""):
    data = data_to_message(Dataset(str(source)), str)
    return pb.Start(data=data, digest=digest, order_version=1, world_size=1, batch_size=10)


def statuses(address, source, header=None, credentials=None, digest=""):
    """How each of the data calls ends, when made with no client of ours in between."""
    start, ticket = start_of(source, digest), json.dumps({"source": str(source), "batch_size": 50}).encode()
    requests = {
        f"/{SERVICE}/ListDatasets": b"",
        f"/{SERVICE}/Attach": b"",
        f"/{SERVICE}/Open": pb.OpenRequest(data=start.data).SerializeToString(),
        f"/{SERVICE}/Read": pb.ReadRequest(start=start).SerializeToString(),
        DO_GET: pb.ReadResponse(piece=ticket).SerializeToString(),  # field 1, as in Flight's Ticket
    }
    found = {}
    with channel_to(address, credentials) as channel:
        for method, request in requests.items():
            metadata = [("authorization", header)] if header else []
            call = channel.unary_stream(method)(request, timeout=30, metadata=metadata)
            try:
                list(call)
            except grpc.RpcError as error:
                assert error.code() is call.code()
            found[method.rpartition("/")[2]] = call.code().name
    return found


def do_get(address, ticket, token=None, scheme="grpc", **connection):
    """The schema and chunks that a stock Flight client gets."""
    options = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {token}".encode())] * bool(token))
    with flight.connect(f"{scheme}://{address}", **connection) as client:
        text = ticket if isinstance(ticket, bytes) else json.dumps(ticket, default=str)
        reader = client.do_get(flight.Ticket(text), options)
        return reader.schema, list(reader)
