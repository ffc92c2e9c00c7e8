"""A callable Map gives the embedded server's batches with any server, which never sees its code."""

import itertools
import os
import time
import warnings

import numpy as np
import psutil
import pytest

import batchwire
from batchwire import DataError, Dataset, Loader, Mix, Server, Unavailable, ops
from tests.ops.data import encode, photo
from tests.support.servers import eventually
from tests.support.tables import write
from tests.support.transports import every_transport

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

ROWS = 41
OPTIONS = {"shuffle": True, "seed": 5, "rank": 1, "world_size": 2, "pad_last": True, "batches_per_step": 2}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    columns = {
        "n": np.arange(ROWS),
        "image": [b"?" if n % 9 == 0 else encode(photo(20, 24, n), "PNG") for n in range(ROWS)],
        "tokens": [[n] * (n % 4) for n in range(ROWS)],
        "meta": [{"name": f"row {n}"} for n in range(ROWS)],
    }
    return write(tmp_path_factory.mktemp("any") / "a.parquet", columns, row_group_size=10)


def job(table):
    """Bad rows and draws before, in and after the Maps, in a mix whose datasets agree only in the end."""

    def jitter(row, rng):
        if row["n"] % 10 == 1:
            raise ValueError("no good")
        info = batchwire.worker_info()
        return {**row, "noise": rng.random() + np.random.random() + info.rank + info.epoch}

    def blend(columns, rng):
        return {**columns, "noise": columns["noise"] + np.roll(columns["n"], 1) * rng.random()}

    decode = ops.Image("image", size=12, crop="random_resized", flip=True)
    end = [ops.Crop("image", (8, 8)), ops.Pad("tokens", value=-1, side="left")]
    listed = [decode, ops.Map(jitter, workers=2), ops.Map(blend, workers=1, batched=True), *end]
    stand_in = [ops.Normalize("copy", 0, 2), ops.Rename("copy", "noise")]
    other = write(
        table.with_name("b.parquet"),
        {
            "n": [100, 101, 102],
            "image": [encode(photo(20, 20), "PNG")] * 3,
            "tokens": [[1], [], [2] * 5],
            "meta": [{"name": "other"}] * 3,
            "copy": [0.5, 1.5, 2.5],
        },
    )
    unmapped = [decode, *stand_in, *end, ops.Cast("noise", "float64")]
    return Mix([(Dataset(table, ops=listed, on_error="fill"), 3), (Dataset(other, ops=unmapped), 1)])


def frozen(batches):
    return [(b.epoch, b.step, b.index.tolist(), b.source.tolist(), b.to_arrow().to_pylist()) for b in batches]


@pytest.fixture(scope="module")
def embedded(table):
    data = job(table)
    with Loader(data, 2, **OPTIONS) as loader:
        return data, frozen(loader.repeat(3)), loader.stats()["bad_rows"]


def test_the_batches_are_the_embedded_servers(embedded, server):
    data, expected, bad_rows = embedded
    with Loader(data, 2, server=server, **OPTIONS) as loader:
        assert frozen(loader.repeat(3)) == expected
        assert loader.stats()["bad_rows"] == bad_rows > 0


@pytest.mark.slow
@every_transport
def test_and_stay_so_through_a_failover_a_dead_finisher_and_a_resume(embedded, table, serve, transport):
    data, expected, _ = embedded
    first = serve("--allow", table.parent)
    server, before = Server(first.address, shared_memory=transport == "shared_memory"), children()
    with Loader(data, 2, prefetch=1, server=server, **OPTIONS) as loader:
        batches = loader.repeat(3)
        held = list(itertools.islice(batches, 2))
        (finisher,) = children() - before
        first.kill()
        serve("--allow", table.parent, listen=first.address)
        held += itertools.islice(batches, 5)
        finisher.kill()
        held += itertools.islice(batches, 7)
        state, stats = loader.state_dict(), loader.stats()
    assert stats["transport"] == transport and stats["reconnects"] > 0
    with Loader(data, 2, server=server, **OPTIONS) as loader:
        loader.load_state_dict(state)
        held += loader.repeat(3)
    assert frozen(held) == expected


@pytest.mark.slow
def test_take_schema_and_an_empty_source_go_through_the_finisher(table, server):
    halve = ops.Map(lambda row, rng: {"half": row["n"] / 2}, workers=1)
    data, empty = (
        Dataset(table, columns=["n"], filter=[("n", "<", stop)], ops=[halve], accept="empty")
        for stop in (4, -1)
    )
    with Loader(data, 2, server=server) as loader:
        assert loader.schema.names == ["half"]
        assert loader.take([3, 1])["half"].tolist() == [1.5, 0.5]
    with warnings.catch_warnings(action="ignore"):
        with Loader(empty, server=server) as loader:
            assert list(loader) == []
        with Loader(Mix({"none": (empty, 0), "some": (data, 1)}), 4, server=server) as loader:
            assert [batch["half"].tolist() for batch in loader] == [[0, 0.5, 1, 1.5]]


@pytest.mark.slow
def test_a_finisher_that_dies_while_the_loader_opens_is_replaced(table, server, tmp_path):
    def fatal_once(row, rng):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getppid(), 9)
        return row

    with Loader(
        Dataset(table, columns=["n"], ops=[ops.Map(fatal_once, workers=1)]), ROWS, server=server
    ) as loader:
        assert [batch["n"].tolist() for batch in loader] == [list(range(ROWS))]


def children():
    return set(psutil.Process().children())


def test_a_mix_shares_one_pool_on_this_host_which_ends_with_the_loader(table, shared_server):
    def with_pid(row, rng):
        return {"pid": os.getpid()}

    before = children()
    mix = Mix(
        [(Dataset(table, columns=["n"], ops=[ops.Map(with_pid, workers=n % 2 + 1)]), 1) for n in range(4)]
    )
    with Loader(mix, 8, server=shared_server.address) as loader:
        pids = {pid for batch in loader for pid in batch["pid"].tolist()}
        (finisher,) = children() - before
        workers = finisher.children()
        assert len(workers) == 2 and pids <= {worker.pid for worker in workers}
    eventually(lambda: not any(process.is_running() and process.status() != "zombie" for process in workers))
    assert children() == before


def test_sources_that_disagree_after_their_maps_are_named(table, shared_server):
    def source(dtype):
        return Dataset(table, columns=["n"], ops=[ops.Map(lambda row, rng: {"n": dtype(1)}, workers=1)]), 1

    mix = Mix({"web": source(np.int32), "code": source(np.float32)})
    with (
        Loader(mix, 8, server=shared_server.address) as loader,
        pytest.raises(
            DataError, match=r"int32.* in dataset 'web' of the mix, but float32.* in dataset 'code'"
        ),
    ):
        next(iter(loader))


@pytest.mark.slow
def test_errors_name_their_row_and_a_stuck_function_times_out(table, shared_server):
    def fussy(row, rng):
        time.sleep(60 * (row["n"] == 8))
        return {"inverse": 1 / (int(row["n"]) - 3)}

    data, server = (
        Dataset(table, columns=["n"], ops=[ops.Map(fussy)]),
        Server(shared_server.address, timeout_s=3),
    )
    with Loader(data, batch_sampler=[[1, 2], [4, 3]], server=server) as loader:
        steps = iter(loader)
        assert next(steps)["inverse"].tolist() == [-0.5, -1]
        with pytest.raises(DataError, match=r"(?s)row 3 of the dataset.*ZeroDivisionError"):
            next(steps)
    with (
        Loader(data, batch_sampler=[[8]], server=server) as loader,
        pytest.raises(Unavailable, match="stuck"),
    ):
        list(loader)


@pytest.mark.slow
def test_named_datasets_and_functions_come_first(tmp_path, serve):
    from tests.support.user_code import Squares, jitter

    np.save(tmp_path / "a.npy", np.arange(90.0).reshape(10, 9))
    (tmp_path / "config.toml").write_text(f"""
        [datasets.cut]
        source = "{tmp_path}/a.npy"
        ops = [{{op = "Crop", columns = "data", shape = 4}}]
        [datasets.stream]
        iterable = "tests.python.sources:Counter"
        arguments = {{length = 7}}
        [maps.jitter]
        function = "tests.support.user_code:jitter"
        workers = 1
    """)
    path = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    address = serve("--config", tmp_path / "config.toml", env={"PYTHONPATH": path}).address
    local, crop = ops.Map(jitter, workers=1), ops.Crop("data", 2)
    named = Dataset("cut", ops=[ops.Map("jitter"), local, crop])
    whole = Dataset(tmp_path / "a.npy", ops=[ops.Crop("data", 4), local, local, crop])
    with Loader(named, 4, server=address) as shared, Loader(whole, 4) as alone:
        assert frozen(shared) == frozen(alone)

    doubled = Dataset("stream", ops=[ops.Map(lambda row, rng: {"i": 2 * row["i"]}, workers=1)])
    with Loader(doubled, 3, server=address) as loader:
        assert [[batch["i"].tolist() for batch in loader] for _ in range(2)] == [
            [[0, 2, 4], [6, 8, 10], [12]]
        ] * 2

    with pytest.raises(ValueError, match="Put it first"):
        Loader(Dataset("cut", ops=[local, ops.Map("jitter")]), server=address)
    with pytest.raises(ValueError, match="only to the embedded server"):
        Loader(Dataset.from_indexable(Squares(3)), server=address)


@pytest.mark.slow
def test_a_forked_child_gets_a_finisher_of_its_own(table, server):
    data = Dataset(table, columns=["n"], ops=[ops.Map(lambda row, rng: {"n": -row["n"]}, workers=1)])
    with Loader(data, 8, server=server) as loader, warnings.catch_warnings(action="ignore"):
        steps = iter(loader)
        next(steps)
        if not (child := os.fork()):
            try:
                os._exit(int([n for batch in steps for n in -batch["n"]] != list(range(8, ROWS))))
            finally:
                os._exit(2)
        assert [n for batch in steps for n in -batch["n"]] == list(range(8, ROWS))
        assert os.waitpid(child, 0)[1] == 0


def test_image_ops_on_either_side_of_the_map_are_checked_against_each_other(server, tmp_path):
    picture = encode(photo(20, 30), "PNG")
    path = write(tmp_path / "a.parquet", {"a": [picture], "b": [picture], "boxes": [[2, 3, 10, 12]]})

    def read(first, second):
        same = ops.Map(lambda row, rng: row, workers=1)
        with Loader(Dataset(path, ops=[first, ops.Ragged("boxes"), same, second]), server=server) as loader:
            list(loader)

    with pytest.raises(DataError, match="an earlier Image has changed it"):
        read(ops.Image("a", size=8, boxes="boxes"), ops.Image("b", size=8, boxes="boxes"))
    with pytest.raises(DataError, match="would not line up"):
        read(ops.Image("a", size=8, flip=True), ops.Image("b", size=8))


def test_new_ranks_take_no_second_stream(serve, table, monkeypatch):
    data = Dataset(table, columns=["n"], ops=[ops.Map(lambda row, rng: row, workers=1)])
    with Loader(data, 50, server=serve("--allow", table.parent, "--max-streams", 1).address) as loader:
        assert len(loader) == 1
        monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
        assert [batch.num_rows for batch in loader] == [21]
