import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchwire import Loader, Server
from batchwire.v1 import batchwire_pb2 as pb
from tests.support.internals import SERVICE
from tests.support.numbered import checked, flat, numbered
from tests.support.operating import batchwire, channel_to, numbers, start_of, unary
from tests.support.proxy import Proxy
from tests.support.servers import eventually, free_port

Status = health_pb2.HealthCheckResponse
CHECK = health_pb2.HealthCheckRequest()


def is_serving(address):
    with channel_to(address) as channel:
        try:
            return health_pb2_grpc.HealthStub(channel).Check(CHECK, 30).status == Status.SERVING
        except grpc.RpcError:
            return False


def test_health_follows_start_up_and_draining(serve, tmp_path):
    address, health = (f"127.0.0.1:{free_port()}" for _ in range(2))
    flags = f"train={numbers(tmp_path / 'a.npy')}", "--health-listen", health
    with ThreadPoolExecutor(1) as threads:
        starting = threads.submit(serve, *flags, listen=address)
        eventually(lambda: is_serving(health))
        with channel_to(address) as channel:  # with no retry: the data port must be ready first
            assert list(unary(channel, "ListDatasets").names) == ["train"]
    server = starting.result()
    with channel_to(health) as channel, Loader("train", server=address) as loader:
        next(iter(loader))
        changes = health_pb2_grpc.HealthStub(channel).Watch(CHECK, 30)
        assert next(changes).status == Status.SERVING
        server.process.terminate()
        assert next(changes).status == Status.NOT_SERVING
        assert server.process.wait(30) == 0
    result = batchwire("health", health)
    assert (result.returncode, result.stdout) == (1, "")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_repeated_signals_still_exit_with_0(serve, number):
    server = serve()
    while server.process.poll() is None:
        server.process.send_signal(number)
        time.sleep(0.001)
    assert server.process.returncode == 0
    assert "Traceback" not in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["opening", "reading"])
def test_a_stalled_s3_request_does_not_hold_up_the_exit(serve, s3, bucket, tmp_path, stage):
    uri = bucket.put(numbered(tmp_path / "data", [5000] * 4, width=64))
    with Proxy(s3.endpoint, stall_s=600) as proxy:
        server = serve(env={"AWS_ENDPOINT_URL": proxy.endpoint})
        with (
            Loader(uri, 100, shuffle=True, server=server.address) as loader,
            channel_to(server.address) as channel,
        ):
            if stage == "reading":
                len(loader)
                proxy.faults = {"stall": 1}
                loader.start()
            else:
                proxy.faults = {"stall": 1}
                request = pb.OpenRequest(data=start_of(uri).data).SerializeToString()
                next(_opening := channel.unary_stream(f"/{SERVICE}/Open")(request))
            eventually(lambda: proxy.stats()["stall"])
            server.process.terminate()
            assert server.process.wait(15) == 0  # left alone, the request would be retried for 40 s


@pytest.mark.slow
def test_a_rolling_restart_under_load_loses_and_repeats_no_row(serve, tmp_path):
    """Six ranks, half on each transport, read flat out while each of three replicas is replaced."""
    data = numbered(tmp_path / "data", [4000, 7000, 1000], width=16)
    replicas, epochs, end_of_epoch = [serve() for _ in range(3)], [[] for _ in range(6)], threading.Barrier(6)

    def train(rank):
        server = Server([replica.address for replica in replicas], shared_memory=rank < 3)
        with Loader(data, 50, shuffle=True, rank=rank, world_size=6, server=server) as loader:
            with contextlib.suppress(threading.BrokenBarrierError):
                while True:
                    epochs[rank].append(checked(loader))
                    end_of_epoch.wait()
            return loader.stats()["reconnects"]

    def wait_for_a_whole_epoch():
        done = max(map(len, epochs))
        eventually(lambda: min(map(len, epochs)) > done + 1 or any(each.done() for each in trainers), 60)

    with ThreadPoolExecutor(6) as threads:
        trainers = [threads.submit(train, rank) for rank in range(6)]
        try:
            for replica in replicas:
                wait_for_a_whole_epoch()
                assert replica.terminate() == 0
                serve(listen=replica.address)
            wait_for_a_whole_epoch()
        finally:
            end_of_epoch.abort()
    assert min(trainer.result() for trainer in trainers) >= 1
    for epoch in zip(*epochs, strict=False):
        assert sorted(flat(flat(epoch))) == list(range(12_000))
