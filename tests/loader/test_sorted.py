"""Data that is sorted by class gets order 4, and its parquet is read a few pages at a time."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, Loader, Server, Shuffle, ops
from tests.support.proxy import Proxy
from tests.support.reading import read_table, row_numbers
from tests.support.servers import ServerProcess

CLASSES, EACH, GROUP, ROW_BYTES = 12, 128, 384, 64 * 1024
ROWS = CLASSES * EACH
SHUFFLE = Shuffle(window_rows=256)
GOLDEN = Path(__file__).parents[1] / "golden/orders-v4.json"
PAGED = {"write_batch_size": 8, "data_page_size": 1, "use_dictionary": ["label"], "compression": "none"}
WRITERS = {
    "indexed": PAGED | {"write_page_index": True},
    "unindexed": PAGED,
    "version 2 pages": PAGED | {"data_page_version": "2.0", "compression": "zstd"},
    "a dictionary first": PAGED | {"use_dictionary": True, "dictionary_pagesize_limit": 1 << 18},
    "one page": {"data_page_size": 1 << 30, "use_dictionary": ["label"], "compression": "none"},
}


@pytest.fixture(scope="module")
def table():
    """As the Hub has images: a struct of bytes and a path, here with nulls at both levels."""
    rng = np.random.default_rng(0)
    images = [{"bytes": rng.bytes(ROW_BYTES - n % 7), "path": f"{n}.jpg"} for n in range(ROWS)]
    images[5], images[700]["bytes"], images[701]["path"] = None, None, None
    return pa.table({"image": images, "label": np.arange(ROWS) // EACH, "n": np.arange(ROWS)})


@pytest.fixture(scope="module")
def written(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sorted")

    def write(kind):
        if not (path := folder / f"{kind}.parquet").exists():
            pq.write_table(table, path, row_group_size=GROUP, **WRITERS[kind])
        return path

    return write


@pytest.fixture(scope="module")
def small_server(allow_everything):
    """The data does not fit its cache."""
    with ServerProcess(*allow_everything, "--memory", "96M") as process:
        yield Server(process.address, timeout_s=30)


def classes_per_window(data, **options):
    with Loader(data, 256, **options) as loader:
        return np.mean([len(set(batch["label"].tolist())) for batch in loader]), loader.state_dict()


@pytest.mark.parametrize("kind", WRITERS)
def test_rows_are_pyarrows_however_the_pages_were_written(small_server, written, table, kind):
    assert read_table(written(kind), 64, shuffle=SHUFFLE, server=small_server) == table.to_pylist()


@pytest.mark.parametrize("kind", ["indexed", "unindexed", "one page"])
def test_a_window_holds_more_classes_than_whole_groups_would_give_it(server, written, kind):
    data = Dataset(written(kind), columns=["label"])
    with pytest.warns(UserWarning, match="weak"):
        whole, before = classes_per_window(
            data, shuffle=Shuffle(window_rows=256, block_rows=GROUP), server=server
        )
    spread, after = classes_per_window(data, shuffle=SHUFFLE, server=server)
    assert (before["order_version"], after["order_version"]) == (1, 4)
    assert whole <= 6 < 8 <= spread


def test_shuffled_data_keeps_whole_groups(server, table, tmp_path):
    shuffled = table.take(np.random.default_rng(1).permutation(ROWS))
    pq.write_table(shuffled, tmp_path / "a.parquet", row_group_size=32)
    _, state = classes_per_window(Dataset(tmp_path, columns=["label"]), shuffle=SHUFFLE, server=server)
    assert (state["order_version"], state["block_rows"]) == (1, 32)


def test_an_epoch_on_s3_fetches_each_byte_about_once(serve, s3, written, table, bucket):
    uri = bucket.put(written("indexed"))
    with Proxy(s3.endpoint) as proxy:
        server = serve("--memory", "96M", env={"AWS_ENDPOINT_URL": proxy.endpoint}).address
        assert read_table(uri, 64, shuffle=SHUFFLE, server=server) == table.to_pylist()
        assert 1 <= proxy.stats()["bytes"] / written("indexed").stat().st_size < 1.5


def test_partitions_are_classes_too(small_server, table, tmp_path):
    for label in range(CLASSES):
        (folder := tmp_path / f"label={label:02}").mkdir()
        own = table.slice(label * EACH, EACH).drop_columns("label")
        pq.write_table(own, folder / "a.parquet", **WRITERS["indexed"])
    spread, state = classes_per_window(tmp_path, shuffle=SHUFFLE, server=small_server)
    assert state["order_version"] == 4 and spread > 6


@pytest.mark.parametrize("kind", ["indexed", "one page"])
def test_a_filter_keeps_its_rows(small_server, written, table, kind):
    kept = [n for n in range(ROWS) if n % 11 and not 400 <= n < 440]
    data = Dataset(written(kind), filter=[("n", "in", kept)])
    assert read_table(data, 64, shuffle=SHUFFLE, server=small_server) == table.take(kept).to_pylist()


def test_the_order_is_the_same_with_other_columns_and_with_a_finisher(server, written):
    def first_steps(**options):
        with Loader(Dataset(written("indexed"), **options), 16, shuffle=SHUFFLE, server=server) as loader:
            return row_numbers(loader.steps(4))

    assert (
        first_steps()
        == first_steps(columns=["n"])
        == first_steps(columns=["n"], ops=[ops.Map(lambda row, rng: row)])
    )


@settings(max_examples=8)
@given(st.sampled_from(["indexed", "one page"]), st.integers(1, 4), st.integers(1, 4), st.integers(0, 10))
def test_each_row_comes_once_across_a_resume_on_other_ranks(server, written, kind, before, after, steps):
    data, rows, state = Dataset(written(kind), columns=["n"]), [], None
    for world_size in before, after:
        resumed = state
        for rank in range(world_size):
            with Loader(data, 30, shuffle=SHUFFLE, rank=rank, world_size=world_size, server=server) as loader:
                if resumed:
                    loader.load_state_dict(resumed)
                rows += [
                    n for batch in (loader if resumed else loader.steps(steps)) for n in batch["n"].tolist()
                ]
                state = loader.state_dict()
    assert sorted(rows) == list(range(ROWS))


def test_a_state_of_order_1_keeps_its_order_in_later_epochs(server, written):
    data = Dataset(written("indexed"), columns=["n"])
    with Loader(data, 100, shuffle=Shuffle(window_rows=1024, block_rows=128), server=server) as earlier:
        list(earlier.steps(3))
        state, rest = earlier.state_dict(), row_numbers(earlier.steps(30))
    with Loader(data, 100, shuffle=Shuffle(window_rows=1024), server=server) as loader:
        loader.load_state_dict(state)
        assert row_numbers(loader.steps(30)) == rest


def test_an_index_that_points_at_other_pages_gives_no_wrong_row(small_server, written, table, tmp_path):
    """Each try changes one byte of the offset indexes, which end just before the footer."""
    sound, rng, expected = written("indexed").read_bytes(), np.random.default_rng(2), table.to_pylist()
    end = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")
    for number in range(3):
        damaged = bytearray(sound)
        damaged[end - int(rng.integers(1, 5000))] ^= 0x10
        (path := tmp_path / f"{number}.parquet").write_bytes(damaged)
        try:
            assert read_table(path, 64, shuffle=SHUFFLE, server=small_server) == expected
        except DataError as error:
            assert path.name in str(error)
        path.unlink()


def order_of(server, path):
    data, options = Dataset(path, columns=["n"]), {"rank": 1, "world_size": 2, "seed": 3}
    with Loader(data, 8, shuffle=SHUFFLE, server=server, **options) as loader:
        steps = row_numbers(loader.repeat(2))
        digest = hashlib.sha256(json.dumps(steps).encode()).hexdigest()
        return {"block_rows": loader.state_dict()["block_rows"], "first": steps[0], "digest": digest}


@pytest.mark.parametrize("kind", ["indexed", "unindexed", "one page"])
def test_order_version_4_holds(server, written, kind):
    assert order_of(server, written(kind)) == json.loads(GOLDEN.read_text())[kind]
