"""The same programs give the same batches, whichever version the client and the server are."""

import json

import pytest
from pyarrow import flight

from batchwire import Dataset, Error, Loader, Mix, Pack, Shuffle, ops
from tests.release import actions
from tests.release.programs import PYTHON, SERVED, STREAMS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TRANSPORTS = ("shared_memory", "grpc")


@pytest.mark.parametrize("name", SERVED)
def test_a_served_program(release, root, its_server, our_server, released, name):
    _, batches = expected = released(name)
    assert len(batches) > actions.EPOCHS * actions.STEPS_TAKEN
    for transport in TRANSPORTS:
        assert actions.read(root, name, our_server, transport) == expected, transport
        assert actions.read(root, name, its_server, transport) == expected, f"its server, {transport}"
        found = release.call(actions.read, root, name, our_server, transport)
        assert found == expected, f"its client, {transport}"


@pytest.mark.parametrize("name", [*PYTHON, "imagenet", "filter"])
def test_an_embedded_program(root, released, name):
    assert actions.read(root, name, None) == released(name)


@pytest.mark.parametrize("name", ["windows", "mix", "sampler"])
def test_loops_move_through_the_epochs_alike(release, root, its_server, our_server, name):
    expected = release.call(actions.read_in_loops, root, name, its_server)
    assert actions.read_in_loops(root, name, our_server) == expected


@pytest.mark.parametrize("folder", ["npy", "npz", "table", "photos"])
def test_a_program_on_s3(release, root, its_server, our_server, bucket, folder):
    uri = bucket.put(root / folder)
    assert actions.read_source(uri, our_server) == release.call(actions.read_source, uri, its_server)


def test_errors_keep_their_classes(release, root, its_server, our_server, tmp_path):
    (root / "cut.npy").write_bytes((root / "npy/0.npy").read_bytes()[:-5])
    for source, error in (root / "absent", "NotFound"), (root / "cut.npy", "DataError"), (tmp_path, "Denied"):
        assert release.call(actions.error_of, source, our_server) == error
        assert actions.error_of(source, its_server) == error


def flight_answer(address, ticket):
    """The schema's metadata, and each step."""
    with flight.connect(f"grpc://{address}") as client:
        reader = client.do_get(flight.Ticket(json.dumps(ticket)))
        steps = [
            (actions.plain(chunk.data.replace_schema_metadata()), chunk.app_metadata) for chunk in reader
        ]
        return reader.schema.metadata, [(batch, json.loads(note.to_pybytes())) for batch, note in steps]


def test_flight_tickets(root, its_server, our_server):
    crop = {"op": "Crop", "columns": ["volume", "mask"], "shape": [2, 2]}
    table = {"source": f"{root}/table", "format": "parquet", "on_error": "fill"}
    tickets = [
        {"dataset": "photos", "shuffle": True, "seed": 3, "epoch": 2, "meta_columns": True},
        {"dataset": "english", "rank": 1, "world_size": 2, "lanes": 4, "drop_last": True},
        {"source": f"{root}/npz", "ops": [crop], "shuffle": {"block_rows": 4, "window_rows": 32}},
        {**table, "columns": ["when", "box"], "filter": [["id", ">", 5]], "pad_last": True},
        {**table, "pack": {"column": "tokens", "length": 4}},
        {"mix": [{"source": f"{root}/npy/{n}.npy", "weight": n + 1} for n in range(2)], "mix_rows": 50},
    ]
    for ticket in ({"batch_size": 4, **ticket} for ticket in tickets):
        metadata, steps = flight_answer(its_server, ticket)
        our_metadata, our_steps = flight_answer(our_server, ticket)
        assert our_steps == steps, ticket
        assert our_metadata.keys() >= metadata.keys()
        assert all(our_metadata[key] == metadata[key] for key in (b"batchwire.rows", b"batchwire.steps"))
        resumed = {**ticket, "step": 2, "digest": metadata[b"batchwire.digest"].decode()}
        assert flight_answer(our_server, resumed)[1] == steps[2:], ticket


@pytest.mark.parametrize("client", ["release", "ours"])
def test_running_jobs_fail_over_from_its_server_to_ours(request, release, ours, root, released, client):
    client, config = request.getfixturevalue(client), ("--config", root / "server.toml")
    names = ["npy", "filter", "packed parquet", "imagenet", "mix of three", "sampler"]
    names += [name for name in SERVED if name.startswith(("named", "registered")) and name not in STREAMS]
    with release.serve(*config) as old:
        for transport in TRANSPORTS:
            client.call(actions.begin_jobs, root, names, old.address, transport)
    with ours.serve(*config, listen=old.address):
        for transport in TRANSPORTS:
            for name in names:
                batches, reconnects = client.call(actions.finish_job, name, transport)
                assert batches == released(name)[1], (name, transport)
                assert reconnects, (name, transport)


def test_what_its_server_would_pass_over_is_refused(root, its_server):
    table = Dataset(f"{root}/table", columns=["id"])
    for data, shuffle in (
        (table.split([1, 1])[0], False),
        (Dataset(f"{root}/table", pack=Pack("tokens", 64, split=False)), False),
        (Dataset(f"{root}/table", ops=[ops.Pad("tokens", side="left")]), False),
        (Mix({"a": (table, 1)}), False),
        (table, Shuffle(weights="id")),
    ):
        with pytest.raises((Error, ValueError), match="needs a newer server"):
            next(iter(Loader(data, 2, shuffle=shuffle, server=its_server)))
