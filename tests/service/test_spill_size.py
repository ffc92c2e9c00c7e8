"""`--spill-size` caps the spill files that are open at once."""

import numpy as np
import pyarrow as pa
import pytest

from batchwire import LimitExceeded, Loader, Shuffle
from tests.support.operating import next_address, numbers, samples, scrape
from tests.support.servers import eventually
from tests.support.tables import write

MIB = 1 << 20
ROWS = 24 * 1024  # of 1 KiB each


@pytest.fixture(scope="module")
def values():
    return np.random.default_rng(0).random((ROWS, 128))


@pytest.fixture
def path(tmp_path, values):
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values.ravel(), 128)})
    return write(tmp_path / "a.parquet", table, row_group_size=256, use_dictionary=False)


def test_far_more_than_the_limit_may_be_spilled_over_time(serve, path, values):
    server = serve("--memory", "2M", "--spill-size", "14M", "--metrics-listen", "127.0.0.1:0")
    metrics, levels = next_address(server, "metrics"), []
    with Loader(path, 256, shuffle=Shuffle(window_rows=4096), server=server.address) as loader:
        for step, batch in enumerate(loader):
            assert np.array_equal(batch["x"], values[batch.index])
            if step % 8 == 0:
                levels.append(samples(scrape(metrics))["batchwire_spill_bytes"])
    assert 0 < max(levels) <= 14 * MIB < samples(scrape(metrics))["batchwire_spilled_bytes_total"]
    eventually(lambda: samples(scrape(metrics))["batchwire_spill_bytes"] == 0)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [(["8M"], "8.0 MiB"), (["0"], "0 B"), (["16M", "--processes", "2"], "8.0 MiB")],
    ids=["one process", "no spilling", "shared out"],
)
def test_a_window_past_the_limit_ends_only_its_own_job(serve, path, flags, limit):
    server = serve("--memory", "8M", "--spill-size", *flags)
    with (
        Loader(path, 256, shuffle=Shuffle(window_rows=ROWS), server=server.address) as loader,
        pytest.raises(LimitExceeded, match=f"limit of {limit}. Raise --spill-size"),
    ):
        list(loader)
    with Loader(numbers(path.with_name("b.npy")), 100, server=server.address) as loader:
        assert [batch["data"].tolist() for batch in loader] == [list(range(100))]


def test_an_embedded_server_takes_the_limit_from_the_environment(path, monkeypatch):
    monkeypatch.setenv("BATCHWIRE_MEMORY", "4M")
    monkeypatch.setenv("BATCHWIRE_SPILL_SIZE", "4M")
    with (
        Loader(path, 256, shuffle=Shuffle(window_rows=ROWS)) as loader,
        pytest.raises(LimitExceeded, match="BATCHWIRE_SPILL_SIZE"),
    ):
        list(loader)
