"""The direct transport: who gets it, where they dial, and what they do when that fails.

Forks, failover and whole histories are with the other transports' tests.
"""

import contextlib
import json
import pickle
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import xxhash

from batchwire import DataError, Denied, Loader, Server, Unavailable
from batchwire.v1 import batchwire_pb2 as pb
from tests.safety.processes import children, descriptors, threads
from tests.safety.shards import check, read, write
from tests.support.certificates import CertificateAuthority
from tests.support.internals import SERVICE, limits
from tests.support.operating import batchwire, channel_to, do_get, next_address, start_of, swap, unshared
from tests.support.relay import Relay, host_and_port
from tests.support.servers import eventually
from tests.support.tools import tool
from tests.support.transports import DIRECT

slow = pytest.mark.slow
ROWS = 256
KEY_BYTES = 32
HEAD = struct.Struct("<IIQ")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Rows of 64 KiB, so a batch of 64 is several pieces."""
    folder = tmp_path_factory.mktemp("direct")
    write(folder, rows=ROWS // 2, width=8192)
    return str(folder)


def remote(address, **options):
    """As on another host."""
    return Server(address, **{"shared_memory": False, "timeout_s": 30, **options})


def read_whole(data, server, batch_size=64):
    """The transport and the reconnects of an epoch, every value of which was right."""
    with Loader(data, batch_size, server=server) as loader:
        assert read(loader) == list(range(ROWS))
        return loader.stats()["transport"], loader.stats()["reconnects"]


def attach(address, token=None, direct=True):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    request = pb.AttachRequest(direct=direct).SerializeToString()
    with channel_to(address) as channel:
        answer = channel.unary_unary(f"/{SERVICE}/Attach")(request, timeout=30, metadata=metadata)
    return pb.AttachResponse.FromString(answer)


@contextlib.contextmanager
def presented(key, port):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as sock:
        sock.sendall(key)
        yield sock.makefile("rb")


def failure_of_read(offer, request, claimed_bytes=None):
    """How a Read ends, when it is framed as docs/protocol.md says."""
    nbytes = claimed_bytes or len(request)
    head = HEAD.pack(nbytes, 2**32 - 1 - nbytes, xxhash.xxh3_64_intdigest(request))
    with presented(offer.key + head + request, offer.port) as answers:
        assert answers.read(KEY_BYTES) == offer.proof
        while True:
            response = pb.ReadResponse.FromString(answers.read(HEAD.unpack(answers.read(HEAD.size))[0]))
            if response.HasField("failure"):
                return response.failure


@pytest.fixture
def front():
    """Makes addresses whose calls go to a server, but whose offers name `ip` and `port` instead.

    That is what a client sees through NAT or a load balancer, and it lets a relay into the direct path.
    """
    with contextlib.ExitStack() as stack:

        def make(server, address, credentials=None):
            channel, (ip, port) = stack.enter_context(channel_to(server.address)), host_and_port(address)

            def attach(request, context):
                offer = pb.AttachResponse.FromString(channel.unary_unary(f"/{SERVICE}/Attach")(request))
                offer.direct.ip, offer.direct.port = ip, port
                return offer.SerializeToString()

            def passed_on(method):
                def handle(requests, context):
                    call = channel.stream_stream(f"/{SERVICE}/{method}")(requests)
                    context.add_callback(call.cancel)
                    with contextlib.suppress(grpc.RpcError):
                        yield from call

                return grpc.stream_stream_rpc_method_handler(handle)

            handlers = {method: passed_on(method) for method in ("Open", "Read")}
            handlers["Attach"] = grpc.unary_unary_rpc_method_handler(attach)
            proxy = grpc.server(
                stack.enter_context(ThreadPoolExecutor(8)),
                [grpc.method_handlers_generic_handler(SERVICE, handlers)],
                options=[("grpc.http2.max_ping_strikes", 0)],
            )
            own = "127.0.0.1:0"
            bound = proxy.add_secure_port(own, credentials) if credentials else proxy.add_insecure_port(own)
            proxy.start()
            stack.callback(proxy.stop, None)
            return f"127.0.0.1:{bound}"

        yield make


@pytest.fixture
def relayed(direct_server, front):
    """Makes an address for which the direct port is reached through a relay, and that relay."""
    with contextlib.ExitStack() as stack:

        def make(*upstreams, **options):
            upstreams = upstreams or [direct_server.direct_address]
            relay = stack.enter_context(contextlib.closing(Relay(*upstreams, **options)))
            return front(direct_server, relay.address), relay

        yield make


def test_it_comes_after_shared_memory_and_before_grpc(data, direct_server, shared_server):
    if sys.platform == "linux":
        assert read_whole(data, Server(direct_server.address)) == ("shared_memory", 0)
    assert read_whole(data, remote(direct_server.address)) == ("direct", 0)
    assert read_whole(data, remote(direct_server.address, direct=False)) == ("grpc", 0)
    assert read_whole(data, remote(shared_server.address)) == ("grpc", 0)


def test_declining_it_is_checked_and_survives_a_pickle(data, direct_server):
    with pytest.raises(TypeError, match="direct"):
        Server("localhost", direct="no")
    loader = Loader(data, 64, server=remote(direct_server.address, direct=False))
    with pickle.loads(pickle.dumps(loader)) as copy:
        check(next(iter(copy)))
        assert copy.stats()["transport"] == "grpc"


def test_it_is_a_config_key_and_is_announced_last(serve, data, tmp_path):
    (config := tmp_path / "server.toml").write_text('direct_listen = "127.0.0.2:0"\n')
    server = serve("--allow", data, "--config", config, "--health-listen", "127.0.0.1:0")
    next_address(server, "health")
    assert next_address(server, "direct").startswith("127.0.0.2:")
    assert read_whole(data, remote(server.address)) == ("direct", 0)
    assert server.terminate() == 0


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ([*DIRECT, "--tls-cert", "a.crt", "--tls-key", "a.key"], "cannot be used with TLS"),
        pytest.param(["--direct-listen", "unix:direct"], "needs a host and a port", marks=slow),
    ],
)
def test_the_server_refuses_to_start_with(flags, hint):
    result = batchwire("serve", "--listen", "127.0.0.1:0", *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert hint in result.stderr


def test_a_client_with_tls_declines_it_from_a_server_behind_a_proxy(data, direct_server, front, tmp_path):
    authority = CertificateAuthority(tmp_path / "ca")
    cert, key = (path.read_bytes() for path in authority.issue("server"))
    address = front(direct_server, direct_server.direct_address, grpc.ssl_server_credentials([(key, cert)]))
    assert read_whole(data, remote(address, tls=authority.path)) == ("grpc", 0)


def test_a_key_is_given_on_request_and_works_once_and_only_there(direct_server):
    def answer_to(key):
        with presented(key, offer.direct.port) as answers:
            return answers.read(KEY_BYTES)

    assert not attach(direct_server.address, direct=False).HasField("direct")
    offer = attach(direct_server.address)
    assert answer_to(bytes(KEY_BYTES)) == answer_to(offer.key or bytes(KEY_BYTES)) == b""
    assert answer_to(offer.direct.key) == offer.direct.proof
    assert answer_to(offer.direct.key) == b""


@slow
def test_a_connection_that_says_nothing_is_dropped_and_an_unused_key_expires(data, direct_server):
    unused, used = (attach(direct_server.address).direct for _ in range(2))
    with (
        Loader(data, 8, prefetch=1, server=remote(direct_server.address)) as paused,
        presented(b"", used.port) as mute,
        presented(used.key[:5], used.port) as hesitant,
        presented(used.key, used.port) as admitted,
    ):
        batches = iter(paused)
        rows = check(next(batches))
        assert (mute.read(), hesitant.read(), admitted.read()) == (b"", b"", used.proof)
        with presented(unused.key, unused.port) as late:
            assert late.read() == b""
        assert rows + read(batches) == list(range(ROWS))
        assert paused.stats()["reconnects"] == 0


@slow
def test_a_key_carries_the_grant_and_revoking_it_ends_the_stream(serve, data, tmp_path):
    for name, text in ("old", "old\n"), ("new", "new\n"):
        (tmp_path / name).write_text(text)
    swap(token_file := tmp_path / "token", "old")
    (config := tmp_path / "server.toml").write_text('[tokens.team]\nfile = "token"\ndatasets = ["train"]\n')
    server = serve(f"train={data}", "--allow", data, "--config", config, *DIRECT)
    with pytest.raises(grpc.RpcError, match="needs a token"):
        attach(server.address)
    digest = do_get(server.address, {"dataset": "train"}, "old")[0].metadata[b"batchwire.digest"].decode()
    request = pb.ReadRequest(start=start_of(data, digest)).SerializeToString()
    assert failure_of_read(attach(server.address, "old").direct, request).kind == pb.FAILURE_KIND_DENIED

    (own := tmp_path / "own").write_text("old")
    with Loader("train", 8, server=remote(server.address, token=own)) as loader:
        batches = loader.repeat()
        check(next(batches))
        assert loader.stats()["transport"] == "direct"
        swap(token_file, "new")
        with pytest.raises(Denied):
            eventually(lambda: not check(next(batches)))


def test_an_error_arrives_as_itself(direct_server, tmp_path):
    paths = write(tmp_path, rows=64, width=8192)
    with Loader(paths, 8, server=remote(direct_server.address)) as loader:
        len(loader)
        paths[1].write_bytes(paths[1].read_bytes()[:1000])
        with pytest.raises(DataError):
            read(loader)
        assert (loader.stats()["transport"], loader.stats()["reconnects"]) == ("direct", 0)


def test_a_request_that_is_too_large_is_refused_before_it_is_read(direct_server):
    failure = failure_of_read(attach(direct_server.address).direct, b"x" * 100_000, limits.REQUEST_BYTES + 1)
    assert failure.kind == pb.FAILURE_KIND_LIMIT


def test_a_closed_port_means_grpc(data, direct_server, front):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = front(direct_server, f"127.0.0.1:{closed.getsockname()[1]}")
        assert read_whole(data, remote(address)) == ("grpc", 0)


@slow
def test_a_port_that_does_not_answer_is_waited_for_only_once(data, direct_server, front):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = front(direct_server, f"127.0.0.1:{mute.getsockname()[1]}")
        for _ in range(3):
            assert read_whole(data, remote(address)) == ("grpc", 0)
        mute.setblocking(False)
        mute.accept()[0].close()
        with pytest.raises(BlockingIOError):
            mute.accept()


def test_the_host_that_grpc_reached_is_dialled_if_the_bound_address_fails(data, direct_server, front):
    port = host_and_port(direct_server.direct_address)[1]
    with socket.socket() as closed:
        closed.bind(("127.0.0.2", port))
        assert read_whole(data, remote(front(direct_server, f"127.0.0.2:{port}"))) == ("direct", 0)


def test_behind_a_load_balancer_it_dials_until_it_reaches_its_replica(data, direct_server, serve, relayed):
    other = next_address(serve(*DIRECT), "direct")
    address, balancer = relayed(other, other, direct_server.direct_address)
    assert read_whole(data, remote(address)) == ("direct", 0)
    assert balancer.connections == 3
    assert read_whole(data, remote(relayed(other)[0])) == ("grpc", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_each_of_several_processes_serves_on_the_one_port(serve, data):
    server = serve("--allow", data, "--processes", 2, *DIRECT)
    port = host_and_port(next_address(server, "direct"))[1]
    everyone, used = {server.pid, *children(server.pid)}, set()

    def serving(pid):
        """Whether it has a connection that is established on the direct port."""
        lines = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        inodes = [line[9] for line in lines if line[1].endswith(f":{port:04X}") and line[3] == "01"]
        return any(f"socket:[{inode}]" in descriptors(pid) for inode in inodes)

    def one_more_stream():
        with Loader(data, 8, server=remote(server.address)) as loader:
            batches = iter(loader)
            assert check(next(batches)) == list(range(8))
            assert (loader.stats()["transport"], loader.stats()["reconnects"]) == ("direct", 0)
            used.update(filter(serving, everyone))
        return used == everyone

    eventually(one_more_stream)
    assert server.terminate() == 0


@slow
@pytest.mark.parametrize(
    ("listen", "direct"),
    [
        ("127.0.0.2:0", "0.0.0.0:0"),
        ("127.0.0.1:0", "[::]:0"),
        ("[::1]:0", "0.0.0.0:0"),
        ("[::1]:0", "[::1]:0"),
        ("unix-abstract:direct", "0.0.0.0:0"),
    ],
)
def test_wildcard_and_ipv6_addresses(data, listen, direct):
    """In a network namespace that has only loopback."""
    code = f"""
from tests.service.test_direct import next_address, read_whole, remote
from tests.support.servers import ServerProcess
flags = ["--allow-plaintext", *["--allow-unauthenticated"] * {listen!r}.startswith("unix-abstract")]
with ServerProcess("--allow", {data!r}, "--direct-listen", {direct!r}, *flags, listen={listen!r}) as server:
    print(next_address(server, "direct").rpartition(":")[0], *read_whole({data!r}, remote(server.address)))
"""
    with_loopback = [*unshared("--net"), "sh", "-c", f'{tool("ip")} link set lo up && exec "$@"', "sh"]
    found = subprocess.check_output(
        [*with_loopback, sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True, timeout=60
    )
    assert found.split() == [direct.removesuffix(":0"), "direct", "0"]


def test_damage_to_any_part_of_the_stream_is_noticed_and_mended(data, relayed):
    length, complement, checksum, message = (KEY_BYTES + at for at in (2, 6, 10, 20))
    flips = [(way, at) for at in (length, complement, checksum, message) for way in ("answers", "requests")]
    flips += [("answers", 500_000), ("answers", 3_000_000)]
    for first in range(0, len(flips), 2):  # two at a time, since the pauses between attempts grow
        address, _ = relayed(flips=flips[first : first + 2])
        assert read_whole(data, remote(address)) == ("direct", 2)


@slow
def test_bytes_that_keep_arriving_are_progress(data, relayed):
    with Loader(data, 16, server=remote(relayed(rate=300_000)[0], timeout_s=1.5)) as loader:
        assert check(next(iter(loader))) == list(range(16))
        assert (loader.stats()["transport"], loader.stats()["reconnects"]) == ("direct", 0)


@slow
def test_a_link_that_always_breaks_within_a_step_times_out(data, relayed):
    server = remote(relayed(cut_after=1_000_000)[0], timeout_s=1)
    with Loader(data, 64, server=server) as loader, pytest.raises(Unavailable, match="closed the stream"):
        next(iter(loader))


@slow
def test_a_link_that_falls_silent_is_replaced(data, relayed):
    address, relay = relayed()
    with Loader(data, 8, prefetch=1, server=remote(address)) as loader:
        batches = iter(loader)
        rows = check(next(batches))
        relay.stall_newest()
        assert rows + read(batches) == list(range(ROWS))
        assert (loader.stats()["transport"], loader.stats()["reconnects"]) == ("direct", 1)


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_streams_that_end_in_mid_send_leave_nothing_and_hold_up_no_shutdown(serve, data, front):
    server = serve("--allow", data, *DIRECT)
    direct = next_address(server, "direct")
    read_whole(data, remote(server.address))

    def levels():
        return sum(name.startswith("socket:") for name in descriptors(server.pid)), threads(server.pid)

    before = levels()
    for _ in range(20):
        with Loader(data, 64, server=remote(server.address)) as loader:
            check(next(iter(loader)))
    eventually(lambda: levels()[0] <= before[0] and levels()[1] < before[1] + 10)

    with (
        contextlib.closing(Relay(direct)) as relay,
        Loader(data, 64, server=remote(front(server, relay.address))) as loader,
    ):
        batches = loader.repeat()
        check(next(batches))
        relay.stall_newest()
        assert server.terminate() == 0
    assert "Traceback" not in server.log()


@slow
def test_bench_uses_it_unless_told_not_to(data, direct_server):
    words = "bench", data, "--server", direct_server.address, "--seconds", 0.1, "--no-shared-memory"
    assert "over the direct transport" in batchwire(*words).stdout
    assert json.loads(batchwire(*words, "--no-direct", "--json").stdout)["transport"] == "grpc"
