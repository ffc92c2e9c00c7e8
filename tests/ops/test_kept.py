"""What Image keeps between epochs changes no pixel, and stays within the budget."""

import gc
import os

import numpy as np
import pytest

from batchwire import DataError, Dataset, Loader, Mix, ops
from tests.ops.data import encode, parquet, photo, same
from tests.support.internals import BlockCache, BlockLoad, Budget, FairPool, Scratch, Spill, op_cache
from tests.support.operating import next_address, samples, scrape
from tests.support.recordio import pack, write_records

MIB = 1 << 20
READ_BYTES = "batchwire_local_bytes_total"
SIZES = [(60, 90), (40, 55), (90, 61), (33, 20), (40, 40), (70, 70), (48, 40)]
KEEPING = [
    {"resize": 40, "size": 32, "crop": "random_resized", "flip": True},
    {"resize": 40, "size": 32, "crop": "random_resized", "antialias": False, "layout": "CHW"},
    {"resize": 40, "size": (24, 40), "crop": "random", "flip": True, "mode": "L"},
    {"resize": 40, "size": 44, "crop": "center", "flip": True, "mode": "RGBA"},
    {"size": 36, "crop": "center", "mode": "BGR"},
    {"size": (25, 50), "flip": True, "antialias": False},
    {"resize": 40, "flip": True},
]


def images(seed=0):
    return [encode(photo(*size, seed + n), "PNG" if n == 2 else "JPEG") for n, size in enumerate(SIZES)]


def records(path, files):
    return write_records(path, [pack(n + 0.5, 100 + n, data) for n, data in enumerate(files)])


def epochs(data, server, count=3, batch_size=4):
    """Each epoch's rows, as (row number, {column: value}), in the order served."""
    with Loader(data, batch_size, shuffle=True, seed=5, server=server) as loader:
        return [one_epoch(loader) for _ in range(count)]


def one_epoch(loader):
    return [
        (int(row), {name: np.array(values[place]) for name, values in batch.items()})
        for batch in loader
        for place, row in enumerate(batch.index)
    ]


def agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for (row, values), (its_row, its_values) in zip(ours, theirs, strict=True):
            assert (row, list(values)) == (its_row, list(its_values))
            for name in values:
                same(values[name], its_values[name])


def metered(serve, *arguments):
    server = serve("--metrics-listen", "127.0.0.1:0", *arguments)
    address = next_address(server, "metrics")
    return server.address, lambda name: samples(scrape(address))[name]


def unkept(source, path, count=3, **options):
    """Epochs in which nothing can have been kept: each is read from a version of the file of its own."""
    found = []
    for epoch in range(count):
        os.utime(path, ns=(epoch, epoch))
        with Loader(source, 4, shuffle=True, seed=5, **options) as loader:
            loader.set_epoch(epoch)
            found.append(one_epoch(loader))
    return found


@pytest.mark.parametrize("options", KEEPING, ids=str)
def test_later_epochs_have_the_pixels_and_labels_of_a_fresh_decode(server, tmp_path, options):
    path = records(tmp_path / "a.rec", images())
    data = Dataset(path, ops=[ops.Image("data", **options)])
    agree(epochs(data, server), unkept(data, path, server=server))


@pytest.mark.parametrize("options", KEEPING[:3], ids=str)
def test_a_crop_of_kept_pixels_is_that_of_an_image_that_is_never_kept(server, tmp_path, options):
    files = [encode(photo(40, 40 + 9 * n, n)) for n in range(6)]  # which resize=40 leaves as they are
    path, plain = records(tmp_path / "a.rec", files), {**options, "resize": None}
    found = epochs(Dataset(path, ops=[ops.Image("data", **options)]), server)
    agree(found, epochs(Dataset(path, ops=[ops.Image("data", **plain)]), server))


def test_two_columns_after_other_ops_and_beside_text(server, tmp_path):
    path = parquet(tmp_path, a=images(), b=images(20), name=list("abcdefg"))
    listed = [ops.Image("a", **KEEPING[0]), ops.Rename("b", "c"), ops.Image("c", **KEEPING[0])]
    data = Dataset(path, ops=listed, accept="independent_crops")
    agree(epochs(data, server), unkept(data, path, server=server))


def test_datasets_get_their_own_pixels(server, tmp_path):
    colours = np.arange(12).reshape(2, 6) * 20
    paths = [
        records(tmp_path / f"{n}.rec", [encode(np.full((9, 9), c, np.uint8), "PNG") for c in own])
        for n, own in enumerate(colours)
    ]
    for size, mode, least in (4, "L", 0), (5, "L", 0), (4, "RGB", 0), (4, "L", 3):
        listed = [ops.Image("data", size=size, mode=mode)]
        mix = Mix([(Dataset(path, ops=listed, filter=[("label", ">", least)]), 1) for path in paths])
        with Loader(mix, 2, shuffle=True, server=server) as loader:
            for batch in [batch for _ in range(2) for batch in loader]:
                expected = colours[batch.source, batch.index + least].astype(np.uint8)
                same(batch["data"].T, np.broadcast_to(expected, (len(mode), size, size, 2)))


def test_what_a_map_makes_is_not_kept(tmp_path):
    path, shades = parquet(tmp_path, x=[0]), [encode(np.full((4, 4), n, np.uint8), "PNG") for n in range(3)]

    def by_epoch(row, rng):
        from batchwire import worker_info

        return {"x": shades[worker_info().epoch]}

    found = epochs(Dataset(path, ops=[ops.Map(by_epoch), ops.Image("x", size=2)]), None)
    assert [rows[0][1]["x"].max() for rows in found] == [0, 1, 2]


def test_bad_rows_are_bad_in_every_epoch(server, tmp_path):
    files = images()
    files[1], files[4] = files[1][:-200], b"not an image"
    path = records(tmp_path / "a.rec", files)
    listed = [ops.Image("data", resize=40, size=(40, 44), crop="random")]  # too wide for rows 2, 3, 5 and 6
    data = Dataset(path, ops=listed, on_error="fill")
    found, expected = epochs(data, server), unkept(data, path, server=server)
    agree(found, expected)
    assert [[row for row, _ in rows if row >= 0] for rows in found] == [[0]] * 3
    with pytest.raises(DataError, match="Cannot use row"):
        epochs(Dataset(path, ops=listed), server)


def large_images(path, count, seed=0):
    """Stored in over 32 KiB each, so they are read one by one, and 108 KiB with `LARGE`."""
    noise = np.random.default_rng(seed).integers(0, 256, (count, 128, 128, 3), np.uint8)
    return records(path, [encode(pixels, "BMP") for pixels in noise])


LARGE = [ops.Image("data", resize=192, size=8, crop="random")]


def test_a_file_that_changes_is_noticed_and_then_read_afresh(server, tmp_path):
    path = large_images(tmp_path / "a.rec", 6)
    data = Dataset(path, ops=LARGE)
    with Loader(data, 4, shuffle=True, seed=5, server=server) as loader:
        one_epoch(loader), one_epoch(loader)
        large_images(path, 6, seed=1)
        with pytest.raises(DataError, match="changed"):
            for _ in range(1000):
                one_epoch(loader)
    index = path.with_suffix(".idx")
    expected = epochs(Dataset(large_images(tmp_path / "b.rec", 6, seed=2), ops=LARGE), server)
    epochs(data, server)
    before, index_before = path.stat(), index.stat()
    large_images(path, 6, seed=2)  # and this time its size and mtime are as they were
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime(index, ns=(index_before.st_atime_ns, index_before.st_mtime_ns))
    agree(epochs(data, server), expected)


def test_kept_rows_are_counted_and_not_read_again(serve, tmp_path):
    address, metric = metered(serve)
    path = large_images(tmp_path / "a.rec", 20)
    epochs(Dataset(path, ops=LARGE), address, 1)
    assert metric("batchwire_cache_bytes") > 20 * 192 * 192 * 3
    before = metric(READ_BYTES)
    epochs(Dataset(path, ops=LARGE), address, 5)
    assert metric(READ_BYTES) - before < path.stat().st_size / 2


def test_a_small_budget_keeps_a_share(serve, server, tmp_path):
    address, metric = metered(serve, "--memory", "8M")
    data = Dataset(large_images(tmp_path / "a.rec", 100), ops=LARGE)
    agree(epochs(data, address), epochs(data, server))
    assert 2 * MIB < metric("batchwire_cache_bytes") < 7 * MIB


class Blocks:
    """Loads blocks of 1 MiB."""

    scratch, buckets, memory_bytes = Scratch(MIB), None, MIB

    def prepare(self, name):
        return BlockLoad(0, lambda spill: iter([self]))


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(op_cache, "RETRY_S", 0)
    return BlockCache(Budget(32 * MIB), Spill(None, 0))


def pin(cache, dataset, count):
    blocks = cache.pin(dataset, range(count), [MIB] * count, Blocks(), FairPool(1, "load"), cache)
    assert all(block.done.wait(20) and block.parts and not block.spilled for block in blocks)
    return blocks


def visit(table, seed=0):
    """One shuffled epoch of 50 MiB. Returns the rows that were found."""
    found = set()
    for row in np.random.default_rng(seed).permutation(500).tolist():
        if cached := table.find([row])[0]:
            assert (cached.value == row).all()
            found.add(row)
        else:
            table.put(row, np.full(50_000, row, np.uint16), b"")
    return found


def test_the_same_share_stays_until_a_window_wants_its_room(cache):
    table = cache.op_cache.table_for("a")
    visit(table)
    share = visit(table, 1)
    assert len(share) > 200 and visit(table, 2) == share
    blocks = pin(cache, "other", 12)
    assert cache.memory_bytes <= cache.budget.block_limit
    cache.unpin(blocks)  # they are still worth more than pixels: their job may come round to them again
    assert 80 < len(smaller := visit(table, 3)) < 120 and smaller < share and visit(table, 4) == smaller


def test_a_table_takes_the_room_of_the_blocks_that_it_replaces(cache):
    cache.unpin(pin(cache, "own", 20))
    table = cache.op_cache.table_for("a", replaces="own")
    visit(table)
    assert len(visit(table)) > 200


def test_jobs_end_with_like_shares_and_an_idle_one_with_none(cache):
    first, second = cache.op_cache.table_for("a"), cache.op_cache.table_for("b")
    visit(first), visit(second), visit(first), visit(second)
    shares = visit(first), visit(second)
    assert min(map(len, shares)) > 95 and (visit(first, 1), visit(second, 1)) == shares
    first.used_at -= 2 * op_cache.IDLE_S
    visit(second)
    assert len(visit(second)) > 200
    del first, second
    gc.collect()
    assert cache.memory_bytes == 0
