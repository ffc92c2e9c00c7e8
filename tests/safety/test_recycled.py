"""The caller owns a batch: nothing changes it while any view of it lives."""

import os

import numpy as np
import pytest

from batchwire import Dataset, Loader, ops
from tests.safety.processes import on, segments
from tests.safety.shards import check, read, text, values, write
from tests.support.servers import eventually
from tests.support.transports import every_transport

SIZES = {
    "large": ({"rows": 320, "width": 4096}, 32),
    "small": ({"rows": 3000, "width": 4}, 5),
}

KEEPERS = {
    "batch": (lambda batch: batch, lambda kept: kept["data"]),
    "slice": (lambda batch: batch["data"][:, :2], lambda kept: kept),
    "memoryview": (lambda batch: memoryview(batch["data"]), np.asarray),
    "arrow": (
        lambda batch: batch.to_arrow()["data"].flatten(),
        lambda kept: kept.to_numpy(),
    ),
    "text": (lambda batch: batch.to_arrow()["text"], None),
}


@every_transport
def test_held_views_outlive_later_epochs_the_loader_and_the_server(tmp_path, serve, transport):
    server, held = serve("--memory", "16M"), []
    for size, (options, batch_size) in SIZES.items():
        paths = write(tmp_path / size, "parquet", group_rows=64, **options)
        for kind, (keep, _) in KEEPERS.items():
            with Loader(paths, batch_size, shuffle=True, server=on(server.address, transport)) as loader:
                held += [(kind, batch.index.copy(), keep(batch)) for batch in loader]
                assert len(read(loader)) == 2 * options["rows"]
                assert loader.stats()["transport"] == transport
    server.kill()
    for kind, index, kept in held:
        if kind == "text":
            assert kept.to_pylist() == list(map(text, index.tolist()))
        else:
            data = KEEPERS[kind][1](kept).reshape(len(index), -1)
            assert np.array_equal(data, values(index, data.shape[1])), kind
        if kind == "batch":
            assert check(kept) == index.tolist()


@pytest.mark.parametrize("output", ["numpy", "arrow"])
@pytest.mark.parametrize("kind", ["dense", "bytes", "ragged"])
def test_holding_every_batch_takes_only_a_few_segments(tmp_path, either_server, transport, kind, output):
    """Each segment costs a map and a descriptor on both sides, and those run out."""
    paths = write(tmp_path, "recordio" if kind == "bytes" else "parquet", rows=100, width=64)
    data = Dataset(paths, ops=[ops.Ragged("data")] if kind == "ragged" else [])
    sampler, before = [[row, row + 1] for row in range(0, 200, 2)], segments(os.getpid())
    with Loader(data, batch_sampler=sampler, output=output, server=either_server) as loader:
        held = list(loader)
        assert loader.stats()["transport"] == transport
        assert segments(os.getpid()) - before <= 16
    rows = [row for batch in held for row in batch["data"].tolist()]
    rows = [np.frombuffer(row, np.int64) for row in rows] if kind == "bytes" else rows
    assert np.array_equal(rows, values(range(200), 64))


@pytest.mark.parametrize("size", SIZES)
@every_transport
def test_writing_into_a_batch_harms_no_other(tmp_path, either_server, size):
    options, batch_size = SIZES[size]
    with Loader(write(tmp_path, "npz", **options), batch_size, shuffle=True, server=either_server) as loader:
        rows, scribbled = [], []
        for batch in loader.repeat(until=3):
            rows += check(batch)
            for array in batch["data"], batch["label"], batch.index:
                array[...] = -7
            if batch.step % 9 == 0:
                scribbled.append(batch)
    assert sorted(rows) == sorted([*range(2 * options["rows"])] * 3)
    assert all((array == -7).all() for batch in scribbled for array in batch.values())


def test_keeping_labels_pins_no_images(tmp_path, server):
    paths, before = write(tmp_path, "parquet", **SIZES["large"][0]), segments(os.getpid())
    with Loader(paths, 32, shuffle=True, server=server) as loader:
        kept = [(batch.index, batch["label"], batch["text"], batch.to_arrow()["text"]) for batch in loader]
        assert segments(os.getpid()) > before
    eventually(lambda: segments(os.getpid()) <= before)
    for index, label, strings, arrow in kept:
        assert np.array_equal(index, label)
        assert strings.tolist() == arrow.to_pylist() == list(map(text, index.tolist()))
