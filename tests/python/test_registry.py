"""What only a shared server does with its workers: configured code, and several streams at once."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from batchwire import DataError, NotFound, ops
from tests.python.sources import Rows, hang, with_pid
from tests.support.internals import Cancelled, Code, CodeRegistry, OpInput, Progress, RowContext, dump_code
from tests.support.servers import eventually

SOURCES = "tests.python.sources"


@pytest.fixture
def registry():
    registry = CodeRegistry()
    yield registry
    registry.close()


def context(rows=1, key=0):
    return RowContext(np.arange(rows, dtype=np.uint64) + key, Progress())


def open_rows(registry, obj, workers=1):
    registry.add("rows", Code("indexable", dump_code(obj), workers=workers))
    return registry.indexable("rows", None, frozenset(), Progress())


def bind_map(registry, name, source, rows, count):
    given = OpInput("Map", source.columns, lambda: iter([(rows, context(count))]), frozenset())
    return registry.bind_map(ops.Map(name), given, Progress())


def test_configured_factories_and_functions_get_their_arguments(registry):
    registry.add("rows", Code("indexable", target=f"{SOURCES}:squares", arguments={"length": 4}, workers=1))
    registry.add("scale", Code("map", target=f"{SOURCES}:scale", arguments={"factor": 10}, workers=1))
    source = registry.indexable("rows", None, frozenset(), Progress())
    rows = source.take(np.array([3, 1, 3]), {}, context(3))
    stage = bind_map(registry, "scale", source, rows, 3)
    assert stage.apply(rows, context(3), {})["i"].tolist() == [90, 10, 90]
    with pytest.raises(NotFound, match="no Python iterable named 'rows'"):
        registry.iterable("rows", None, frozenset(), Progress())
    registry.add("missing", Code("indexable", target=f"{SOURCES}:nothing", workers=1))
    with pytest.raises(DataError, match=r"(?s)'missing'.*no attribute 'nothing'"):
        registry.indexable("missing", None, frozenset(), Progress())


def test_epochs_that_are_open_at_once_keep_their_own_place_and_draws(registry):
    registry.add(
        "counter", Code("iterable", target=f"{SOURCES}:Counter", arguments={"length": 20}, workers=1)
    )
    stream = registry.iterable("counter", None, frozenset(), Progress())

    def rows(epoch):
        for _, taken in iter(epoch.take, None):
            yield from zip(taken["i"].tolist(), taken["draw"].tolist(), strict=True)

    alone = [list(rows(stream.epoch(context(key=key), 3))) for key in (1, 2)]
    together = zip(*(rows(stream.epoch(context(key=key), 2)) for key in (1, 2)), strict=True)
    assert list(together) == list(zip(*alone, strict=True))
    assert [i for i, _ in alone[0]] == list(range(20)) and alone[0] != alone[1]


def test_rows_travel_through_files_where_there_is_no_memfd(registry, monkeypatch):
    def absent(*arguments):
        raise AttributeError("memfd_create")

    monkeypatch.setattr("os.memfd_create", absent, raising=False)
    big = np.arange(2_000_000).reshape(10, -1)
    source = open_rows(registry, Rows(10, lambda i: {"x": big[i], "blob": bytes([i]) * 300_000}))
    rows = source.take(np.arange(10), {}, context(10))
    registry.add("same", Code("map", dump_code(lambda row, rng: row), workers=1))
    stage = bind_map(registry, "same", source, rows, 10)
    rows = stage.apply(rows, context(10), {})
    np.testing.assert_array_equal(rows["x"], big)
    assert rows["blob"].to_pylist() == [bytes([i]) * 300_000 for i in range(10)]


def test_a_slow_take_shows_progress_and_once_cancelled_frees_its_worker_and_its_buffer(registry):
    source = open_rows(registry, Rows(10_000, lambda i: time.sleep(0.01) or with_pid(i)))
    before = source.take(np.array([0]), {}, context())["pid"]
    slow, out = context(10_000), {"i": np.full(10_000, -1)}
    with ThreadPoolExecutor(1) as threads:
        taking = threads.submit(source.take, np.arange(10_000), out, slow)
        eventually(lambda: slow.progress.ticks > 2)
        slow.progress.cancelled = True
        assert isinstance(taking.exception(), Cancelled)
    assert source.take(np.array([0]), {}, context())["pid"] == before
    assert (out["i"] == -1).all()


def test_a_hung_take_shows_no_progress_while_others_do(registry, tmp_path):
    source = open_rows(registry, Rows(3, lambda i: hang(tmp_path) if i == 1 else i), workers=2)
    hung = context()
    with ThreadPoolExecutor(1) as threads:
        taking = threads.submit(source.take, np.array([1]), {}, hung)
        eventually(lambda: list(tmp_path.iterdir()))
        time.sleep(0.2)
        ticks = hung.progress.ticks
        for _ in range(20):
            assert source.take(np.array([2]), {}, context())["data"].tolist() == [2]
            time.sleep(0.01)
        assert hung.progress.ticks == ticks
        registry.close()
        assert "stopped" in str(taking.exception())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("worker-")]
