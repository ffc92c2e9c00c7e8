import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import flight

from batchwire import Dataset, Loader, Mix, Pack, Shuffle, ops
from tests.support.operating import do_get, next_address, numbers, samples, scrape
from tests.support.servers import eventually

ROWS = 101
TABLE = pa.table(
    {
        "id": np.arange(ROWS),
        "text": [None if n % 7 == 0 else f"row {n}" for n in range(ROWS)],
        "count": [None if n % 5 == 0 else n for n in range(ROWS)],
        "tokens": [list(range(n % 4)) for n in range(ROWS)],
        "kind": pa.array(["ab"[n % 2] for n in range(ROWS)]).dictionary_encode(),
        "point": [{"x": n / 2, "ok": n % 3 == 0} for n in range(ROWS)],
    }
)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    pq.write_table(TABLE, path := tmp_path_factory.mktemp("flight") / "a.parquet", row_group_size=16)
    return path


@pytest.fixture(scope="module")
def address(shared_server):
    return shared_server.address


def fetched(address, **ticket):
    batches = [chunk.data for chunk in do_get(address, ticket)[1]]
    for batch in batches:
        batch.validate(full=True)
    return batches


def loaded(address, data, epoch=0, **options):
    with (
        warnings.catch_warnings(action="ignore"),
        Loader(data, output="arrow", server=address, **options) as loader,
    ):
        loader.set_epoch(epoch)
        return list(loader)


def test_a_stock_client_reads_a_shuffled_epoch(address, table):
    schema, chunks = do_get(address, {"source": table, "batch_size": 10, "shuffle": True, "epoch": 3})
    found = pa.Table.from_batches([chunk.data for chunk in chunks])
    assert found["id"].to_pylist() != list(range(ROWS))
    assert sorted(found.to_pylist(), key=lambda row: row["id"]) == TABLE.to_pylist()
    assert [json.loads(c.app_metadata.to_pybytes()) for c in chunks] == [
        {"epoch": 3, "step": n} for n in range(11)
    ]
    assert (schema.metadata[b"batchwire.rows"], schema.metadata[b"batchwire.steps"]) == (b"101", b"11")


@settings(max_examples=25)
@given(data=st.data(), ranks=st.integers(1, 4), last=st.sampled_from(["drop_last", "pad_last", None]))
def test_batches_are_the_loaders_from_any_step(address, table, data, ranks, last):
    options = {
        "batch_size": data.draw(st.integers(1, 120)),
        "shuffle": data.draw(st.booleans()),
        "seed": data.draw(st.integers(0, 2**64 - 1)),
        "epoch": data.draw(st.integers(0, 9)),
        "rank": data.draw(st.integers(0, ranks - 1)),
        "world_size": ranks,
        "lanes": data.draw(st.sampled_from([None, 12])),
        "meta_columns": True,
        **({last: True} if last else {}),
    }
    expected = loaded(address, table, **options)
    step = data.draw(st.integers(0, len(expected)))
    assert fetched(address, source=table, step=step, **options) == expected[step:]


def test_a_ticket_takes_every_option_of_a_dataset_and_a_mix(address, table, tmp_path):
    dataset = Dataset(
        table, filter=[("id", ">", 9)], pack=Pack("tokens", 3), ops=[ops.Cast("tokens", "float32")]
    )
    spelt = {
        "source": [table],
        "filter": [["id", ">", 9]],
        "pack": {"column": "tokens", "length": 3},
        "ops": [{"op": "Cast", "column": "tokens", "dtype": "float32"}],
    }
    assert fetched(address, **spelt, batch_size=8, shuffle={"window_rows": 16}) == loaded(
        address, dataset, batch_size=8, shuffle=Shuffle(window_rows=16)
    )
    a, b = numbers(tmp_path / "a.npy"), numbers(tmp_path / "b.npy", first=500)
    options = {"batch_size": 16, "shuffle": True, "epoch": 2, "meta_columns": True}
    mix = [{"source": a, "weight": 3}, {"source": b, "weight": 1.0}]
    assert fetched(address, mix=mix, mix_rows=90, **options) == loaded(
        address, Mix([(a, 3), (b, 1)], rows=90), **options
    )


@pytest.mark.parametrize("batch_size", [1, 7])
def test_tensors_arrive_whole_in_batches_of_any_size(address, tmp_path, batch_size):
    np.save(tmp_path / "a.npy", images := np.random.default_rng(0).integers(0, 256, (30, 500, 500, 3), "u1"))
    batches = fetched(address, source=tmp_path, batch_size=batch_size)
    assert np.array_equal(np.concatenate([batch["data"].to_numpy_ndarray() for batch in batches]), images)


def test_a_filler_is_always_marked(address, table):
    def last(**ticket):
        return fetched(address, source=table, columns=["id"], **ticket)[-1].to_pydict()

    ends = [last(batch_size=1, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(end["_valid"] for end in ends) == [[False], [True]]
    assert [list(last(batch_size=50, rank=rank, world_size=2)) for rank in range(2)] == [["id"]] * 2
    assert last(batch_size=99, pad_last=True)["_valid"] == [True] * 2 + [False] * 97
    assert last(batch_size=50) == {"id": [100]}


def test_an_epoch_with_no_step_still_has_its_schema(address, table):
    schema, chunks = do_get(address, {"source": table, "batch_size": 500, "drop_last": True})
    assert (schema.names, chunks) == (TABLE.column_names, [])


def test_a_digest_keeps_its_snapshot_and_refuses_files_that_have_changed(address, tmp_path):
    numbers(tmp_path / "b.npy")
    digest = do_get(address, {"source": tmp_path})[0].metadata[b"batchwire.digest"].decode()
    numbers(tmp_path / "a.npy")
    assert [
        step["data"].to_pylist() for step in fetched(address, source=tmp_path, digest=digest, step=99)
    ] == [[99]]
    np.save(tmp_path / "b.npy", np.arange(101))
    with pytest.raises(pa.ArrowException, match="has changed"):
        fetched(address, source=tmp_path, digest=digest, step=99)


@pytest.mark.parametrize(
    ("ticket", "words"),
    [
        (b"train", "must be JSON"),
        (b"\xff", "not UTF-8"),
        (b"[" * 100_000, "must be JSON"),
        (b"[]", "must be a table"),
        (b"{}", "exactly one of"),
        (b'{"dataset": "a", "dataset": "b"}', "given twice"),
        ({"batchsize": 2}, "Did you mean 'batch_size'"),
        ({"batch_size": "2"}, "batch_size must be an integer"),
        ({"batch_size": 0}, "batch_size"),
        ({"epoch": 2**70}, "epoch"),
        ({"rank": 1}, "both rank and world_size"),
        ({"step": 102}, "only 101"),
        ({"shuffle": {"window": 5}}, "Did you mean 'window_rows'"),
        ({"ops": [{"op": "Imag"}]}, "Did you mean 'Image'"),
        ({"ops": ["Image"]}, r"ops\[0\] must be a table"),
        ({"ops": [5]}, r"ops\[0\] must be a table"),
        ({"filter": [["id", "==", {}]]}, "The ticket"),
        ({"indexable": "os:environ"}, "Unknown key 'indexable'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_ticket_is_refused_with_its_reason(address, table, ticket, words):
    with pytest.raises(pa.ArrowInvalid, match=words):
        do_get(address, ticket if isinstance(ticket, bytes) else {"source": table, **ticket})


def test_flight_streams_count_against_the_limit_and_are_drained(serve, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2000, 50_000), "u1"))
    server = serve("--max-streams", 1, "--metrics-listen", "127.0.0.1:0")
    metrics, ticket = next_address(server, "metrics"), {"source": str(tmp_path), "batch_size": 4}
    with flight.connect(f"grpc://{server.address}") as client:
        reader = client.do_get(flight.Ticket(json.dumps(ticket)))
        reader.read_chunk()
        with pytest.raises(pa.ArrowException, match="is full"):
            do_get(server.address, ticket)
        reader.cancel()
        eventually(lambda: samples(scrape(metrics))["batchwire_streams"] == 0)
        reader = client.do_get(flight.Ticket(json.dumps(ticket)))
        reader.read_chunk()
        server.process.terminate()
        eventually(lambda: "Shutting down" in server.log())
        with pytest.raises(flight.FlightUnavailableError):  # never an early end that looks like success
            reader.read_all()
    assert server.process.wait(30) == 0
