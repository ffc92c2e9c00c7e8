"""A job that fails, or whose client vanishes, leaves no window, buffer or spill file behind."""

from pathlib import Path

import pytest
from pyarrow import flight

from batchwire import DataError, Dataset, LimitExceeded, Loader, ops
from tests.safety.neighbours import MIB, parquet_of, watched
from tests.safety.processes import Trainer, descriptors, on, segments
from tests.safety.shards import read
from tests.support.operating import do_get
from tests.support.servers import eventually

MAPS = """
def some(row, rng):
    assert row["big"] == 256
    return row

def none(row, rng):
    raise KeyError("no row")
"""


@pytest.fixture
def server(serve, tmp_path):
    (tmp_path / "failing.py").write_text(MAPS)
    sections = [f'[maps.{name}]\nfunction = "failing:{name}"\nworkers = 1\n' for name in ("some", "none")]
    (config := tmp_path / "server.toml").write_text("".join(sections))
    (tmp_path / "spill").mkdir()
    return watched(
        serve,
        "--config",
        config,
        "--memory",
        "1M",
        "--spill-size",
        "12M",
        env={"TMPDIR": str(tmp_path / "spill")},
    )


def assert_nothing_is_left(server):
    """Spill files and segments are closed only when the last reference goes, so they show any that stays."""
    eventually(lambda: server.metric("streams") == 0)
    eventually(lambda: not [name for name in descriptors(server.pid) if "/spill/" in name])
    eventually(lambda: server.metric("buffer_bytes") == server.metric("spill_bytes") == 0)
    eventually(lambda: not [name for name in descriptors(server.pid) if "memfd:batchwire " in name])


def test_jobs_that_fail_in_any_stage_leave_nothing(server, tmp_path, transport):
    good, large = (parquet_of(tmp_path / f"{size}.parquet", mebibytes=size) for size in (4, 16))
    damaged = parquet_of(tmp_path / "damaged.parquet", mebibytes=4)
    with damaged.open("r+b") as file:
        file.seek(4)
        file.write(b"\xff" * 64)
    failures = [
        (Dataset(good, ops=[ops.Cast("big", "uint8")]), DataError),
        (Dataset(good, ops=[ops.Cast("big", "uint8")], on_error="fill"), DataError),
        (Dataset(damaged), DataError),
        (Dataset(large), LimitExceeded),
    ]
    before = server.metric("spilled_bytes_total")
    for dataset, error in failures:
        with (
            pytest.raises(error),
            Loader(dataset, 64, shuffle=True, server=on(server.address, transport)) as loader,
        ):
            list(loader)
        assert_nothing_is_left(server)
        assert not segments(server.pid)
    assert server.metric("spilled_bytes_total") > before  # A job may fail before its own first spill.


@pytest.mark.parametrize("function", ["some", "none"], ids=["reading", "opening"])
def test_a_map_that_fails_leaves_nothing(server, tmp_path, function):
    dataset = Dataset(parquet_of(tmp_path / "a.parquet", mebibytes=2), ops=[ops.Map(function)])
    with pytest.raises(DataError), Loader(dataset, 8, shuffle=True, server=server.address) as loader:
        list(loader)
    assert server.metric("spilled_bytes_total")
    eventually(lambda: server.metric("buffer_bytes") == server.metric("spill_bytes") == 0)


def test_a_flight_call_that_fails_leaves_nothing(server, tmp_path):
    cast = {"op": "Cast", "column": "big", "dtype": "uint8"}
    source = parquet_of(tmp_path / "a.parquet", mebibytes=4)
    with pytest.raises((flight.FlightError, OSError), match="uint8"):
        do_get(server.address, {"source": source, "batch_size": 64, "shuffle": True, "ops": [cast]})
    assert server.metric("spilled_bytes_total")
    assert_nothing_is_left(server)


def test_a_killed_trainer_leaves_nothing_beside_a_neighbour_in_the_same_spill_file(
    serve, tmp_path, transport
):
    server = watched(serve, "--memory", "1M", env={"TMPDIR": str(tmp_path)})
    small, large = (parquet_of(tmp_path / f"{size}.parquet", mebibytes=size) for size in (2, 8))
    code = """
        batches = iter(Loader(large, 256, shuffle=True, server=server))
        check(next(batches))
        print(flush=True)
        input()
    """
    with Loader(small, 64, shuffle=True, server=server.address) as neighbour:
        batches = neighbour.repeat()
        with Trainer(code, on(server.address, transport), large=str(large)) as trainer:
            eventually(lambda: read([next(batches)]) and server.metric("spill_bytes") >= 9 * MIB)
            trainer.process.kill()
        eventually(lambda: read([next(batches)]) and 0 < server.metric("spill_bytes") < 3 * MIB)
        assert sum(file.stat().st_blocks * 512 for file in spill_files(server, tmp_path)) < 3 * MIB


def spill_files(server, folder):
    links = Path(f"/proc/{server.pid}/fd").iterdir()
    return [link for link in links if str(link.resolve()).startswith(f"{folder}/#")]
