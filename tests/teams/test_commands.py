"""`warm` and `inspect --server`, and discovering datasets with a stock Flight client."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import flight

from batchwire import Dataset, Loader, Server, Shuffle
from tests.cli.commands import json_of, messages, output_of, png
from tests.support.numbered import checked, flat, numbered
from tests.support.operating import batchwire, next_address, samples, scrape
from tests.support.servers import ServerProcess, free_port

slow = pytest.mark.slow
CONFIG = """
datasets.table.source = "table.parquet"
datasets.growing.source = "growing"
datasets.absent.source = "absent"
datasets.hidden.source = "growing"
datasets.pictures = {source = "pictures.parquet", ops = [{op = "Image", column = "image", size = 4}]}
tokens.team = {file = "token", datasets = ["table", "growing", "absent", "pictures"]}
"""
TABLE = pa.table(
    {"id": np.arange(103), "text": [f"row {n}" for n in range(103)], "odd": [None, 1, 2] * 34 + [3]}
)
OPTIONS = flight.FlightCallOptions(headers=[(b"authorization", b"Bearer secret")])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("commands")
    pq.write_table(TABLE, root / "table.parquet")
    images = [b"no image" if n in (5, 70) else png("red") for n in range(80)]
    pq.write_table(pa.table({"image": images}), root / "pictures.parquet")
    numbered(root / "growing", [50, 51])
    (root / "token").write_text("secret")
    (root / "server.toml").write_text(CONFIG)
    with (
        ServerProcess("--config", root / "server.toml") as process,
        flight.connect(f"grpc://{process.address}") as client,
    ):
        yield SimpleNamespace(root=root, address=process.address, client=client)


def command(**keys):
    return flight.FlightDescriptor.for_command(json.dumps(keys))


def test_flight_lists_a_grants_datasets_with_tickets_that_work(service):
    found = {info.descriptor.path[0].decode(): info for info in service.client.list_flights(options=OPTIONS)}
    assert list(found) == ["absent", "growing", "pictures", "table"]
    assert (found["absent"].total_records, found["absent"].endpoints) == (-1, [])
    info = found["table"]
    table = service.client.do_get(info.endpoints[0].ticket, OPTIONS).read_all()
    assert (table.to_pydict(), info.total_records) == (TABLE.to_pydict(), 103)
    schema = service.client.get_schema(info.descriptor, OPTIONS).schema
    assert info.schema.equals(table.schema, check_metadata=True) and schema.equals(info.schema, True)


def test_flight_gives_each_rank_an_endpoint_on_one_snapshot(service):
    keys = {"batch_size": 8, "shuffle": True, "seed": 3, "world_size": 3}
    info = service.client.get_flight_info(command(dataset="growing", **keys), OPTIONS)
    with Loader("growing", rank=1, server=Server(service.address, token="secret"), **keys) as loader:
        expected = flat(checked(loader))
    np.save(service.root / "growing/later.npy", np.full((9, 2), -1))
    tables = [service.client.do_get(endpoint.ticket, OPTIONS).read_all() for endpoint in info.endpoints]
    rows = [[row[0] for row in table["data"].to_pylist()] for table in tables]
    assert (len(rows), rows[1], sorted(flat(rows)), info.total_records) == (
        3,
        expected,
        list(range(101)),
        101,
    )
    one = service.client.get_flight_info(command(dataset="growing", rank=2, **keys), OPTIONS)
    assert [json.loads(endpoint.ticket.ticket)["rank"] for endpoint in one.endpoints] == [2]


@pytest.mark.parametrize(
    ("descriptor", "words"),
    [
        (flight.FlightDescriptor.for_path("hidden"), "not a dataset that you may open"),
        (flight.FlightDescriptor.for_path("absent"), "does not exist"),
        (flight.FlightDescriptor.for_path("a", "b"), "one dataset's name"),
        (flight.FlightDescriptor.for_path(b"\xff"), "not a dataset that you may open"),
        (flight.FlightDescriptor.for_command("table"), "must be JSON"),
        (flight.FlightDescriptor.for_command("[1]"), "must be a table"),
        (command(dataset="table", world_size=0), "world_size"),
    ],
)
def test_flight_refuses_a_bad_descriptor(service, descriptor, words):
    for call in service.client.get_flight_info, service.client.get_schema:
        with pytest.raises((pa.ArrowException, flight.FlightError, OSError), match=words):
            call(descriptor, OPTIONS)


def test_flight_lists_nothing_without_a_token(service):
    with pytest.raises(flight.FlightError, match="needs a token"):
        list(service.client.list_flights())


def test_inspect_asks_a_server_and_agrees_with_the_files(service, monkeypatch):
    monkeypatch.setenv("BATCHWIRE_TOKEN", "secret")
    served = json_of("inspect", "table", "--server", service.address, "--verify")
    local = json_of("inspect", service.root / "table.parquet", "--verify")
    assert list(served) == list(local)
    for key in "ok", "opens", "rows", "columns", "verified_rows":
        assert served[key] == local[key]
    assert [row["values"]["text"] for row in served["sample"]] == ["'row 0'", "'row 1'", "'row 2'"]


@slow
def test_inspect_reports_a_servers_bad_rows_and_failures(service, monkeypatch):
    monkeypatch.setenv("BATCHWIRE_TOKEN", "secret")
    at = "--server", service.address
    report = json_of("inspect", "pictures", *at, "--verify", code=1)
    assert [message.split(".")[0] for message in messages(report)] == [
        "Cannot use row 5",
        "Cannot use row 70",
    ]
    assert (report["verified_rows"], report["columns"][0]["type"]) == (78, "uint8[4, 4, 3]")
    assert "does not exist" in output_of("inspect", "absent", *at, code=1)
    assert "Rows    103" in output_of("inspect", "table", *at)
    for words, code, said in (
        (["hidden", *at], 1, "not a dataset that you may open"),
        (["table", "--server", f"127.0.0.1:{free_port()}"], 1, "127.0.0.1"),
        (["table", *at, "--preview", "out.png"], 2, "cannot go with --server"),
    ):
        done = batchwire("inspect", *words)
        assert (done.returncode, said in done.stderr) == (code, True)


@slow
@pytest.mark.parametrize("kind", ["npy", "parquet"])
def test_after_warm_a_job_reads_no_rows_from_s3_on_any_replica(serve, bucket, tmp_path, kind):
    rows, folder = 6000, tmp_path / "data"
    if kind == "npy":
        numbered(folder, [3000, 3000], width=256)
    else:
        folder.mkdir()
        columns = {
            "data": np.repeat(np.arange(rows), 256).reshape(rows, -1).tolist(),
            "unread": np.arange(rows),
        }
        pq.write_table(pa.table(columns), folder / "0.parquet", row_group_size=1000)
    uri, flags = bucket.put(folder), ("--memory", "16M", "--metrics-listen", "127.0.0.1:0")
    replicas = [serve("--cache-dir", tmp_path / f"cache{n}", *flags) for n in range(2)]
    said = output_of("warm", uri, "--columns", "data", "--server", ",".join(r.address for r in replicas))
    assert said.count("warmed 6,000 rows") == 2
    for replica in replicas:
        metrics = next_address(replica, "metrics")
        before = samples(scrape(metrics))
        data, shuffle = Dataset(uri, columns=["data"]), Shuffle(window_rows=rows)
        with Loader(data, 500, shuffle=shuffle, server=replica.address) as loader:
            assert sorted(row[0] for batch in loader for row in batch["data"]) == list(range(rows))
        after = samples(scrape(metrics))
        assert after["batchwire_s3_bytes_total"] == before["batchwire_s3_bytes_total"]
        assert after["batchwire_disk_cache_hits_total"] > before["batchwire_disk_cache_hits_total"]


@slow
def test_warm_says_when_it_can_do_no_good(serve, shared_server, bucket, tmp_path):
    uri = bucket.put(folder := numbered(tmp_path / "data", [3000], width=256))
    small = serve("--cache-dir", tmp_path / "cache", "--cache-size", "1M")
    for source, server, code, words in (
        (uri, shared_server, 1, "no disk cache"),
        (uri, small, 0, "Raise --cache-size"),
        (folder, small, 0, "nothing to cache"),
        ("s3://another-bucket/data", small, 1, "outside the paths"),
    ):
        done = batchwire("warm", source, "--server", server.address)
        assert (done.returncode, words in done.stderr) == (code, True), done.stderr


def test_inspect_shows_a_jagged_column_as_its_lists(shared_server, tmp_path):
    pq.write_table(pa.table({"l": [[], [2, 3]]}), tmp_path / "a.parquet")
    words = "inspect", tmp_path, "--op", 'Jagged("l")'
    assert json_of(*words, "--server", shared_server.address)["sample"] == json_of(*words)["sample"]


def test_locate_keeps_a_hidden_partition_hidden(serve, tmp_path):
    (tmp_path / "data/sick=yes").mkdir(parents=True)
    pq.write_table(pa.table({"x": [1]}), path := tmp_path / "data/sick=yes/a.parquet")
    config = 'datasets.some = {source = "data", columns = ["x"]}\ndatasets.all = {source = "data"}'
    (tmp_path / "s.toml").write_text(config)
    address = serve("--config", tmp_path / "s.toml").address
    for name, shard in ("some", None), ("all", str(path)):
        with Loader(name, server=address) as loader:
            assert loader.locate(0) == [{"shard": shard, "row": 0}]
