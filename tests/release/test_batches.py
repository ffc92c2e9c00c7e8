"""Programs give the batches that they gave in the latest release, except where a default has changed."""

import json

import pytest
from pyarrow import flight

from batchwire import Error
from tests.release import actions
from tests.release.programs import CHANGED, PYTHON, SERVED
from tests.release.releases import latest_release

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning"), latest_release]


@pytest.mark.parametrize("name", [name for name in SERVED if not any(word in name for word in CHANGED)])
def test_a_served_program(release, root, our_server, released, name):
    _, batches = expected = released(name)
    assert len(batches) > actions.EPOCHS * actions.STEPS_TAKEN
    assert actions.read(root, name, our_server) == expected


@pytest.mark.parametrize("name", [*PYTHON, "imagenet", "filter"])
def test_an_embedded_program(release, root, released, name):
    assert actions.read(root, name, None) == released(name)


@pytest.mark.parametrize("name", ["windows", "sampler"])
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
        assert (
            release.call(actions.error_of, source, its_server)
            == actions.error_of(source, our_server)
            == error
        )


def test_its_client_and_its_server_each_get_one_error_with_both_versions(
    release, root, its_server, our_server
):
    with pytest.raises(Error, match=r"server is Batchwire 0\.1.*client is 0\.2"):
        actions.read(root, "npy", its_server)
    with pytest.raises(AssertionError, match=r"client is Batchwire 0\.1.*server is 0\.2"):
        release.call(actions.read, root, "npy", our_server)


def flight_answer(address, ticket):
    """The schema's metadata, and each step."""
    with flight.connect(f"grpc://{address}") as client:
        reader = client.do_get(flight.Ticket(json.dumps(ticket)))
        steps = [
            (actions.plain(chunk.data.replace_schema_metadata()), chunk.app_metadata) for chunk in reader
        ]
        return reader.schema.metadata, [(batch, json.loads(note.to_pybytes())) for batch, note in steps]


def test_flight_tickets(release, root, its_server, our_server):
    crop = {"op": "Crop", "columns": ["volume", "mask"], "shape": [2, 2]}
    table = {"source": f"{root}/table", "format": "parquet", "on_error": "fill"}
    tickets = [
        {"dataset": "photos", "shuffle": True, "seed": 3, "epoch": 2, "meta_columns": True},
        {"dataset": "english", "rank": 1, "world_size": 2, "lanes": 4, "drop_last": True},
        {"source": f"{root}/npz", "ops": [crop], "shuffle": {"block_rows": 4, "window_rows": 32}},
        {**table, "columns": ["when", "box"], "filter": [["id", ">", 5]], "pad_last": True},
        {**table, "source": f"{root}/table/0.parquet", "pack": {"column": "tokens", "length": 4}},
        {"mix": [{"source": f"{root}/npy/{n}.npy", "weight": n + 1} for n in range(2)], "mix_rows": 48},
    ]
    for ticket in ({"batch_size": 4, **ticket} for ticket in tickets):
        metadata, steps = flight_answer(its_server, ticket)
        our_metadata, our_steps = flight_answer(our_server, ticket)
        assert our_steps == steps, ticket
        assert our_metadata.keys() >= metadata.keys()
        assert all(our_metadata[key] == metadata[key] for key in (b"batchwire.rows", b"batchwire.steps"))
        resumed = {**ticket, "step": 2, "digest": our_metadata[b"batchwire.digest"].decode()}
        assert flight_answer(our_server, resumed)[1] == steps[2:], ticket
