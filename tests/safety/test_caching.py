"""Caching and shuffling know nothing of each other."""

from itertools import islice

import numpy as np
import pytest

from batchwire import Loader, Shuffle
from tests.safety.processes import on
from tests.safety.shards import read, upload, write
from tests.support.operating import next_address, samples, scrape
from tests.support.proxy import Proxy
from tests.support.s3 import S3
from tests.support.servers import ServerProcess

SHARDS, BLOCK_ROWS, WIDTH = 6, 40, 256  # so a block is 80 KiB, and the dataset 480 KiB
ROWS = SHARDS * BLOCK_ROWS
MEMORY_AND_THREADS = [("1G", 2), ("0", 1), ("40K", 4), ("400K", 3)]  # all, none, under a block, some
WINDOWS = {"one row": 1, "under a block": 25, "several blocks": 3 * BLOCK_ROWS, "whole": ROWS}


@pytest.fixture(scope="module")
def servers(s3, tmp_path_factory):
    allowed = ["--allow", tmp_path_factory.getbasetemp(), "--allow", f"s3://{S3.BUCKET}"]
    started = []
    try:
        for memory, threads in MEMORY_AND_THREADS:
            started.append(ServerProcess(*allowed, "--memory", memory, "--threads", threads))
        yield started
    finally:
        for server in started:
            server.kill()


def matrix():
    for format in "npy", "parquet", "recordio":
        for number, window in enumerate(WINDOWS):
            for place in "local", "s3":
                quick = window == "several blocks" or (place == "local" and window == "under a block")
                transport = "grpc" if (number + (place == "s3")) % 2 else "shared_memory"
                yield pytest.param(format, place, window, transport, marks=[] if quick else pytest.mark.slow)


@pytest.mark.filterwarnings("ignore:The shuffle is weak")
@pytest.mark.parametrize(("format", "place", "window", "transport"), list(matrix()))
def test_the_order_is_the_same_whatever_the_memory(
    servers, tmp_path, bucket, format, place, window, transport
):
    paths = write(tmp_path, format, shards=SHARDS, rows=BLOCK_ROWS, width=WIDTH)
    data = [upload(bucket, path) for path in paths] if place == "s3" else paths
    shuffle, expected = Shuffle(window_rows=WINDOWS[window], block_rows=BLOCK_ROWS), []
    for server in servers:
        for epochs in None, 2:
            with Loader(data, 48, shuffle=shuffle, server=on(server.address, transport)) as loader:
                rows = read(loader.repeat(until=epochs) if epochs else islice(loader.repeat(), 4 * 5))
                assert (loader.stats()["transport"], loader.stats()["reconnects"]) == (transport, 0)
            expected = expected or rows
            assert rows == expected[: (epochs or 4) * ROWS]
    orders = {tuple(expected[at : at + ROWS]) for at in range(0, 4 * ROWS, ROWS)}
    assert [sorted(order) for order in orders] == [list(range(ROWS))] * 4


@pytest.fixture(scope="module")
def counted(s3):
    """A server with room for everything, and the proxy through which it reaches S3."""
    with (
        Proxy(s3.endpoint, latency_s=0.01) as proxy,
        ServerProcess("--allow", f"s3://{S3.BUCKET}", env={"AWS_ENDPOINT_URL": proxy.endpoint}) as server,
    ):
        yield server.address, proxy


@pytest.mark.parametrize("format", ["npy", "parquet", "recordio"])
def test_streams_and_epochs_share_each_fetch(counted, tmp_path, bucket, format):
    address, proxy = counted
    paths = write(tmp_path, format, shards=SHARDS, rows=200, width=WIDTH)
    uris = [upload(bucket, path) for path in paths]
    with (
        Loader(uris, 50, shuffle=True, seed=1, server=address) as first,
        Loader(uris, 50, shuffle=True, seed=2, server=on(address, "grpc")) as second,
    ):
        assert len(first) == len(second)
        proxy.reset()
        batches = list(zip(first.start(), second.start(), strict=True))
        for own in zip(*batches, strict=True):
            assert sorted(read(own)) == list(range(1200))
        assert 0 < proxy.stats()["bytes"] <= sum(path.stat().st_size for path in paths)
        proxy.reset()
        assert sorted(read(first)) == sorted(read(second)) == list(range(1200))
        assert proxy.stats()["requests"] == 0


@pytest.mark.parametrize("format", ["npy", "parquet", "recordio"])
def test_resuming_reads_nothing_before_its_window(counted, server, tmp_path, bucket, format):
    address, proxy = counted
    paths = write(tmp_path, format, shards=32, rows=BLOCK_ROWS, width=WIDTH)
    uris, shuffle = [upload(bucket, path) for path in paths], Shuffle(window_rows=320, block_rows=BLOCK_ROWS)
    with Loader(uris, 40, shuffle=shuffle, server=server) as loader:
        batches = iter(loader)
        read(islice(batches, 27))
        state, rest = loader.state_dict(), read(batches)
    with Loader(uris, 40, shuffle=shuffle, server=address) as resumed:
        resumed.load_state_dict(state)
        proxy.reset()
        assert read(resumed) == rest
    assert 0 < proxy.stats()["bytes"] <= 8 * max(path.stat().st_size for path in paths)


def test_streams_over_many_tiny_rows_leave_room_for_blocks(serve, tmp_path):
    np.save(tiny := tmp_path / "tiny.npy", np.zeros(5_000_000, np.uint8))
    server = serve("--memory", "400M", "--metrics-listen", "127.0.0.1:0")
    metrics = next_address(server, "metrics")
    ranks = [Loader(tiny, 8, shuffle=True, rank=r, world_size=4, server=server.address) for r in range(4)]
    streams = list(map(iter, ranks))
    assert [next(stream).num_rows for stream in streams] == [8] * 4
    with Loader(write(tmp_path / "small", "parquet"), 10, shuffle=True, server=server.address) as loader:
        assert sorted(read(loader)) == list(range(100))
    assert samples(scrape(metrics))["batchwire_spilled_bytes_total"] == 0
