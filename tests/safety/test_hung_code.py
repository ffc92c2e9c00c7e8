"""One job's Python may hang, on any number of ranks, and every other job goes on."""

import contextlib

import numpy as np
import pytest

from batchwire import Dataset, Loader, Server, ops
from batchwire.v1 import batchwire_pb2 as pb
from tests.safety.neighbours import watched
from tests.safety.processes import threads
from tests.safety.shards import read, upload, write
from tests.support.internals import SERVICE, data_to_message
from tests.support.operating import channel_to, numbers
from tests.support.servers import eventually

MAPS = """
import time

def hang(row, rng):
    time.sleep(3600 * bool(row["data"]))
    return row

def double(row, rng):
    return {"data": 2 * row["data"]}
"""


@pytest.fixture
def server(serve, tmp_path):
    (tmp_path / "hanging.py").write_text(MAPS)
    sections = [f'[maps.{name}]\nfunction = "hanging:{name}"\nworkers = 1\n' for name in ("hang", "double")]
    (config := tmp_path / "server.toml").write_text("".join(sections))
    return watched(serve, "--config", config, "--memory", "16M")


def assert_others_are_served(server, folder, bucket):
    address, path = Server(server.address, timeout_s=30), numbers(folder / "other.npy")
    for listed, factor in ([], 1), ([ops.Map("double")], 2):
        with Loader(Dataset(path, ops=listed), 10, server=address) as loader:
            assert np.concatenate([batch["data"] for batch in loader]).tolist() == [
                *range(0, 100 * factor, factor)
            ]
    # A few large rows of a dataset that memory cannot hold are fetched singly, by threads that wait.
    uris = [upload(bucket, path) for path in write(folder / "s3", shards=1, rows=256, width=8192)]
    with Loader(uris, batch_sampler=[[3], [200]], server=address) as loader:
        assert read(loader) == [3, 200]


def test_a_map_that_hangs_on_every_rank_stops_no_other_job(server, tmp_path, bucket):
    data, idle = Dataset(numbers(tmp_path / "a.npy", 10_000), ops=[ops.Map("hang")]), threads(server.pid)
    with contextlib.ExitStack() as stack:
        options = {"world_size": 8, "prefetch": 50, "server": server.address}
        ranks = [stack.enter_context(Loader(data, 2, rank=rank, **options)) for rank in range(8)]
        assert list(map(len, ranks)) == [625] * 8
        for loader in ranks:
            loader.start()
        eventually(lambda: threads(server.pid) > idle + 128)
        assert_others_are_served(server, tmp_path, bucket)
        assert threads(server.pid) < idle + 300
    eventually(lambda: server.metric("streams") == server.metric("buffer_bytes") == 0)


def test_openings_that_hang_stop_no_other_job(server, tmp_path, bucket):
    datasets = [Dataset(numbers(tmp_path / f"{n}.npy", first=1), ops=[ops.Map("hang")]) for n in range(20)]
    requests = [pb.OpenRequest(data=data_to_message(data, str)).SerializeToString() for data in datasets]
    idle = threads(server.pid)
    with channel_to(server.address) as channel:
        calls = [channel.unary_stream(f"/{SERVICE}/Open")(request) for request in requests * 30]
        eventually(lambda: threads(server.pid) > idle + 256)
        assert_others_are_served(server, tmp_path, bucket)
        assert threads(server.pid) < idle + 550
        assert not any(call.done() for call in calls)
