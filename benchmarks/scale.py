"""Large datasets: memory, seeking, many files, and how well the defaults shuffle."""

import io
import json
import sys
import time

import numpy as np

from batchwire import Dataset, Loader
from batchwire._shared.data.choices import Split
from batchwire_server.base.hashing import derive
from batchwire_server.base.layout import Layout
from batchwire_server.order import Stepping
from batchwire_server.order.v1.epoch import EpochOrder
from batchwire_server.order.v1.grain import choose_grain
from batchwire_server.order.v1.steps import WalkSteps
from batchwire_server.selection.arithmetic import arithmetic_subset
from benchmarks.harness import (
    child,
    made,
    median_of,
    report,
    result_of,
    run_chosen,
    s3_server,
    sampled_memory,
    serve,
    status_bytes,
    timed,
    upload,
)
from benchmarks.workloads import WORKLOADS
from tests.support import writers


def memory():
    """The idle size is taken after the server has opened the data, and so loaded the libraries for it."""

    def measure(w, source, where):
        budget = w.rows * w.row_bytes // 10
        with (
            serve("--memory", budget) as server,
            Loader(source, w.batch, shuffle=True, server=server.address) as loader,
        ):
            len(loader)
            with sampled_memory(server.pid) as samples:
                began = time.perf_counter()
                rate = sum(batch.num_rows for batch in loader.repeat(3)) / (time.perf_counter() - began)
        growth = max(samples) - samples[0]
        what = f"Peak over idle, `{w.data}` {where}, three epochs in {budget >> 20} MiB"
        report(what, f"{growth / budget:.2f}x the budget ({rate:,.0f} rows/s)", "1.25x")

    for w in map(WORKLOADS.get, ("tensors", "tokens", "tabular")):
        measure(w, w.folder, "on disk")
        with s3_server() as s3:
            measure(w, upload(s3, w), "on S3")


def steps_of(layout, batch_size, *, world_size=1):
    lane_rows = layout.rows // (batch_size * world_size) * batch_size
    grain = choose_grain(layout, coarse=layout.remote)
    order = EpochOrder(layout, grain, key=derive(0, 0), lanes=world_size, lane_rows=lane_rows)
    return WalkSteps(order, Stepping(batch_size, world_size=world_size), rows=layout.rows, position=0)


def be_seeker(shards, *split):
    def seek():
        counts = np.random.default_rng(0).integers(50_000, 150_001, int(shards))
        layout = Layout(counts, 8192)
        subset = arithmetic_subset(Split((0.99, 0.01), part=0), layout, 0) if split else None
        steps = steps_of(subset.layout if subset else layout, 32, world_size=64)
        drawn = steps.draw(steps.count * 9 // 10, 1)
        return subset and subset.rows(drawn.by_dataset[0].rows)

    return timed(seek), status_bytes("self", "VmHWM")


def seek():
    tenth, (seconds, peak) = (result_of(child("scale", "--seek", shards)) for shards in (10_000, 100_000))
    figure = (
        f"{seconds:.2f} s ({seconds / tenth[0]:.1f}x the time for a tenth), {peak / 1e6:.0f} MB with Python"
    )
    report("Planning 10 billion rows in 100,000 shards, and seeking to 90%", figure, "5 s, 500 MB")
    seconds, peak = result_of(child("scale", "--seek", 100_000, "split"))
    report("The same, in the larger part of a split", f"{seconds:.2f} s, {peak / 1e6:.0f} MB", "5 s, 500 MB")


def many_shards():
    """Formats that are scanned, in shards of 100 small rows."""
    rows = [{"__key__": str(row), "txt": "word " * 20} for row in range(100)]

    def opening(suffix, write_shard, count):
        def write(folder):
            for number in range(count):
                write_shard(folder / f"{number}.{suffix}", rows)

        folder = made(f"{suffix}-{count}", write)
        with serve() as server, sampled_memory(server.pid) as samples:
            with Loader(next(folder.iterdir()), server=server.address) as loader:  # loads the libraries
                next(iter(loader))
            idle = samples[-1]
            with Loader(folder, 64, shuffle=True, server=server.address) as loader:
                seconds = timed(lambda: next(iter(loader)))
        return seconds, max(samples) - idle

    for suffix, write_shard in ("jsonl", writers.write_jsonl), ("tar", writers.write_tar):
        few, (seconds, grown) = (opening(suffix, write_shard, count) for count in (300, 3000))
        against = f"{seconds / few[0]:.1f}x and {grown / few[1]:.1f}x those for 300"
        figure = f"{seconds:.1f} s, {grown / 1e6:.0f} MB ({against})"
        report(f"First batch from 3,000 `.{suffix}` shards", figure, "10x")


def many_files():
    np.save(sample := io.BytesIO(), np.zeros((8, 8), np.float32))

    def first_batch(count):
        def write(folder):
            for number in range(count):
                (folder / f"{number}.npy").write_bytes(sample.getvalue())

        data = Dataset(made(f"samples-{count}", write), format="npy-files")
        with serve() as server, Loader(data, 64, shuffle=True, server=server.address) as loader:
            return timed(lambda: next(iter(loader)))

    few, many = (median_of(lambda count=count: first_batch(count)) for count in (20_000, 200_000))
    report(
        "First batch from 200,000 `npy-files`", f"{many:.1f} s ({many / few:.1f}x the time for 20,000)", "5 s"
    )


def shuffle_quality():
    """1,000 sorted classes of 1,280 rows of 110 KB, at batch 256. Only the order is computed."""
    classes, each, size = 1000, 1280, 256
    full_shuffle = classes * (1 - (1 - 1 / classes) ** size)
    for what, section_rows, sequential in (
        ("npy, stored npz and RecordIO", 10_000, False),
        ("`npy-files`", classes * each, False),
        ("parquet, row groups of 100 rows", 100, True),
        ("parquet and compressed npz, blocks of 1,000 rows", 1000, True),
    ):
        shares = []
        for remote in False, True:
            segments = np.full(classes * each // section_rows, section_rows)
            steps = steps_of(Layout(segments, 110_000, sequential, remote), size)
            batches = steps.draw(0, steps.count).by_dataset[0].rows.reshape(-1, size)
            shares.append(np.mean([len(np.unique(rows // each)) for rows in batches]) / full_shuffle)
        figure = f"{shares[0]:.1%} on disk, {shares[1]:.1%} on S3"
        report(f"Classes in a batch against a full shuffle: {what}", figure, "99%, 60%")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--seek"]:
        print(json.dumps(be_seeker(*sys.argv[2:])))
    else:
        run_chosen(memory, seek, many_files, many_shards, shuffle_quality)
