"""An idle loader's memory and spill space give way to a job that needs them, and it then goes on."""

import threading
import time

import pytest

from batchwire import Loader
from tests.safety.neighbours import MIB, parquet_of, watched
from tests.safety.processes import on
from tests.safety.shards import read
from tests.support.internals import IDLE_S, Scratch
from tests.support.servers import eventually


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two datasets of one window each. A budget of 20 MiB holds either, and not both."""
    folder = tmp_path_factory.mktemp("pair")
    return [parquet_of(folder / name, mebibytes=9) for name in ("a.parquet", "b.parquet")]


def epoch(path, server):
    with Loader(path, 64, shuffle=True, server=server) as loader:
        return read(loader)


def test_an_idle_loaders_window_gives_way_without_anything_spilling(serve, pair, transport):
    process = watched(serve, "--allow", pair[0].parent, "--memory", "20M")
    server = on(process.address, transport)
    with Loader(pair[0], 64, shuffle=True, server=server) as idle:
        batches = iter(idle)
        rows = read([next(batches)])
        time.sleep(2 * IDLE_S)
        assert sorted(epoch(pair[1], server)) == list(range(9 * 256))
        assert process.metric("spilled_bytes_total") == 0
        rows += read(batches)
        assert idle.stats()["reconnects"] == 0
    assert rows == epoch(pair[0], server)


@pytest.mark.parametrize(("memory", "disk"), [("20M", "1M"), ("1M", "12M")], ids=["memory", "spill space"])
def test_two_loaders_that_fit_only_in_turn_may_take_turns_at_once(serve, pair, memory, disk):
    server = serve("--allow", pair[0].parent, "--memory", memory, "--spill-size", disk).address
    with Loader(pair[0], 64, shuffle=True, server=server) as idle:
        batches = iter(idle)
        rows = read([next(batches)])
        assert sorted(epoch(pair[1], server)) == list(range(9 * 256))
        rows += read(batches)
    assert rows == epoch(pair[0], server)


@pytest.mark.slow
def test_a_trainer_that_is_always_slow_keeps_its_window(serve, pair):
    process = watched(serve, "--allow", pair[0].parent, "--memory", "20M")
    with Loader(pair[0], 64, shuffle=True, server=process.address) as slow:
        batches = iter(slow)
        for pause_s in 4 * IDLE_S, 1.5 * IDLE_S:
            read([next(batches)])
            time.sleep(pause_s)
        epoch(pair[1], process.address)
        assert process.metric("spilled_bytes_total") > MIB
        misses = process.metric("cache_misses_total")
        read(batches)
        assert process.metric("cache_misses_total") == misses


def test_a_large_load_is_not_passed_by_small_ones_that_come_later():
    scratch, served = Scratch(10), []

    def borrow(nbytes):
        with scratch.borrow(nbytes):
            served.append(nbytes)

    threads = [threading.Thread(target=borrow, args=(nbytes,)) for nbytes in (20, 1)]
    with scratch.borrow(1):
        for count, thread in enumerate(threads, 1):
            thread.start()
            eventually(lambda: len(scratch._lines.get(None, ())) + len(served) == count)  # noqa: B023
    for thread in threads:
        thread.join()
    assert served == [20, 1]
