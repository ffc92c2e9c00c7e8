"""Bytes that keep arriving are progress, however slowly they come."""

import contextlib

import numpy as np
import pytest

from batchwire import Dataset, Loader, Server, Unavailable, ops
from tests.support.relay import Relay


@pytest.fixture
def link(shared_server):
    """Makes a `Server` that is reached through a relay, and that relay."""
    with contextlib.ExitStack() as stack:

        def make(rate, timeout_s, **options):
            relay = stack.enter_context(
                contextlib.closing(Relay(shared_server.address, rate=rate, **options))
            )
            return Server(relay.address, shared_memory=False, timeout_s=timeout_s), relay

        yield make


def noise(folder, rows, row_bytes):
    values = np.random.default_rng(0).integers(0, 256, (rows, row_bytes), np.uint8)
    np.save(folder / "a.npy", values)
    return folder / "a.npy", values


@pytest.mark.parametrize(
    "rate", [500_000, pytest.param(150_000, marks=pytest.mark.slow)], ids=["timeout_s", "any ping's timeout"]
)
def test_one_piece_may_take_longer_than(link, tmp_path, rate):
    path, values = noise(tmp_path, 2, 1_000_000)
    with Loader(path, 2, server=link(rate, timeout_s=2)[0]) as loader:
        assert np.array_equal(next(iter(loader))["data"], values)
        assert loader.stats()["reconnects"] == 0


def test_a_link_that_always_breaks_within_a_step_times_out(link, tmp_path):
    server, _ = link(20e6, timeout_s=1, cut_after=3_000_000)
    with Loader(noise(tmp_path, 8, 1_000_000)[0], 8, server=server) as loader, pytest.raises(Unavailable):
        next(iter(loader))


@pytest.mark.slow
def test_heartbeats_and_pings_are_not_progress(serve, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import time\ndef f(row, rng):\n    time.sleep(600 * bool(row['data']))\n    return row\n"
    )
    (tmp_path / "server.toml").write_text('[maps.f]\nfunction = "stuck:f"\nworkers = 1\n')
    np.save(tmp_path / "a.npy", np.arange(4))
    server = Server(serve("--config", tmp_path / "server.toml").address, shared_memory=False, timeout_s=8)
    with Loader(Dataset(tmp_path / "a.npy", ops=[ops.Map("f")]), 4, server=server) as loader:
        assert len(loader) == 1
        with pytest.raises(Unavailable, match="Nothing has failed yet"):
            next(iter(loader))


@pytest.mark.slow
def test_a_silent_connection_is_replaced_while_another_to_the_same_server_is_busy(link, tmp_path):
    path, values = noise(tmp_path, 64, 100_000)
    server, relay = link(4e6, timeout_s=30)
    with Loader(path, 1, server=server) as other, Loader(path, 16, server=server) as loader:
        endless = other.repeat()
        next(endless)
        batches = iter(loader)
        found = [next(batches)["data"]]
        relay.stall_newest()
        found += [batch["data"] for batch in batches]
        assert np.array_equal(np.concatenate(found), values)
        assert (loader.stats()["reconnects"], other.stats()["reconnects"]) == (1, 0)
