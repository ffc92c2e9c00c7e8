"""Whether `--memory` holds on awkward data and beside awkward jobs. Each case has a fresh server."""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import DataError, Dataset, Loader, Raw, Shuffle, ops
from benchmarks.harness import made, report, run_chosen, sampled_memory, serve
from benchmarks.workloads import WORKLOADS
from tests.support import writers
from tests.support.operating import next_address, samples, scrape
from tests.support.recordio import pack, write_records

MIB = 1 << 20
BUDGET = 256 * MIB
SKEWED_SIZES = [100] * 3000 + [3_000_000] * 200
WIDE_STEPS = 16  # Each step draws on the whole window, so a few reach the peak.
JOBS, JOB_ROWS, JOB_ROW_BYTES = 8, 40_960, 4096  # 160 MiB each: one window fits the budget, and two do not
WINDOW_BYTES, SPILL_WINDOWS = 512 * MIB, (1, 1.5, 2, 2.5, 3)
RANKS, RANK_STEPS, SMALL_BUDGET = 12, 24, 64 * MIB
SHARDS, SHARD_ROWS, ROW_BYTES = 12, 16_384, 1024  # 192 MiB in each format
FILE_ROWS = 16  # whose bytes make one sample, where each file is a row


@contextlib.contextmanager
def measured(what, step_bytes, budget=BUDGET, first=None):
    """Gives a server's address, and then reports the peak of its anonymous and shared memory.

    The idle size is taken after a batch of the data `first`, so that it includes the libraries for it.
    """
    with serve("--memory", budget) as server:
        if first:
            with Loader(first, server=server.address) as loader:
                loader.take([0])
        with sampled_memory(server.pid) as sizes:
            yield server.address
    times, most = (max(sizes) - sizes[0]) / budget, 1.5 + step_bytes / budget
    figure = f"{times:.2f}x of {budget // MIB} MiB" + (", over" if times > most else "")
    report(f"Peak over idle: {what}", figure, f"{most:.2f}x (1.5x and one step)" if step_bytes else "1.5x")


def read_epoch(data, batch_size, address, *, rows, shuffle):
    with Loader(data, batch_size, shuffle=shuffle, server=address) as loader:
        assert sum(len(batch.index) for batch in loader) == rows


def write_skewed(folder):
    write_records(folder / "a.rec", (pack(0, row, bytes(size)) for row, size in enumerate(SKEWED_SIZES)))
    table = pa.table({"data": pa.array(map(bytes, SKEWED_SIZES), pa.large_binary())})
    options = {"use_dictionary": False, "compression": "zstd", "write_statistics": False}
    with pq.ParquetWriter(folder / "groups.parquet", table.schema, **options) as writer:
        writer.write_table(table[:3000])
        writer.write_table(table[3000:], row_group_size=4)
    pq.write_table(table, folder / "one.parquet", write_batch_size=1, **options)  # a page for each large row


def skewed_rows():
    """Thousands of tiny rows and then hundreds of large ones, which no mean and no last chunk foretells."""
    folder = made("memory-skewed", write_skewed)
    kinds = {"a.rec": "RecordIO", "groups.parquet": "parquet", "one.parquet": "one parquet row group"}
    for name, kind in kinds.items():
        for shuffle in False, True:
            with measured(f"skewed rows, {kind}{', shuffled' * shuffle}", max(SKEWED_SIZES)) as address:
                read_epoch(folder / name, 1, address, rows=len(SKEWED_SIZES), shuffle=shuffle)


def write_wide(folder):
    numbers = np.random.default_rng(0).integers(0, 100, 20_000)
    words = pa.array([f"{number:0100}" for number in numbers])
    for name, values, count in ("numbers", pa.array(numbers), 4000), ("text", words, 300):
        table = pa.table({f"c{column}": values for column in range(count)})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=10_000, compression="zstd")


def wide_tables():
    """About 600 MiB each once decoded, in row groups that are larger than the budget."""
    folder = made("memory-wide", write_wide)
    for name, kind, row_bytes in ("numbers", "4,000 int64", 4000 * 8), ("text", "300 text", 300 * 104):
        with (
            measured(f"{kind} columns, shuffled", 256 * row_bytes) as address,
            Loader(folder / f"{name}.parquet", 256, shuffle=True, server=address) as loader,
        ):
            assert sum(1 for _ in islice(loader, WIDE_STEPS)) == WIDE_STEPS


def write_strings(folder):
    words = pa.array([f"{number:020}" for number in range(10_000)])
    table = pa.table({f"c{column}": words for column in range(2000)})
    pq.write_table(table, folder / "all.parquet", compression="zstd")
    pq.write_table(table.select([0])[:1], folder / "tiny.parquet")


def many_strings():
    """Each column has a dictionary of its own to hold while it is decoded."""
    folder = made("memory-strings", write_strings)
    with (
        measured("2,000 text columns, shuffled", 0, 128 * MIB, folder / "tiny.parquet") as address,
        Loader(folder / "all.parquet", 64, shuffle=True, output="arrow", server=address) as loader,
    ):
        assert sum(1 for _ in islice(loader, WIDE_STEPS)) == WIDE_STEPS


def table_of(rows):
    return pa.table({"x": pa.array(map(bytes, rows), pa.binary()), "n": rows[:, 0]})


def write_files(stem, rows):
    stem.mkdir(exist_ok=True)
    for number, row in enumerate(rows.reshape(-1, FILE_ROWS * ROW_BYTES) if len(rows) > FILE_ROWS else rows):
        np.save(stem / f"{number}.npy", row)


WRITERS = {
    "npy": lambda stem, rows: np.save(stem, rows),
    "npz": lambda stem, rows: np.savez_compressed(stem, x=rows),
    "npy-files": write_files,
    "raw": lambda stem, rows: rows.tofile(f"{stem}.bin"),
    "megatron": lambda stem, rows: writers.write_megatron(stem, rows, "uint8"),
    "parquet": lambda stem, rows: pq.write_table(table_of(rows), f"{stem}.parquet", row_group_size=2048),
    "arrow": lambda stem, rows: writers.write_arrow(f"{stem}.arrow", table_of(rows), rows=2048),
    "jsonl": lambda stem, rows: writers.write_jsonl(
        stem.with_suffix(".jsonl"), ({"x": row[::2].tobytes().hex()} for row in rows)
    ),
    "recordio": lambda stem, rows: write_records(
        stem.with_suffix(".rec"), (pack(0, n, bytes(row)) for n, row in enumerate(rows))
    ),
    "webdataset": lambda stem, rows: writers.write_tar(
        stem.with_suffix(".tar"),
        ({"__key__": f"{stem.name}-{n}", "bin": bytes(row)} for n, row in enumerate(rows)),
    ),
    "tfrecord": lambda stem, rows: writers.write_tfrecord(
        stem.with_suffix(".tfrecord"), ({"x": [bytes(row)]} for row in rows)
    ),
}


def write_formats(folder):
    rng = np.random.default_rng(0)
    for format, write in WRITERS.items():
        for name, shards, rows in ("all", SHARDS, SHARD_ROWS), ("tiny", 1, 2):
            (own := folder / format / name).mkdir(parents=True, exist_ok=True)
            for shard in range(shards):
                write(own / f"part-{shard:02}", rng.integers(0, 256, (rows, ROW_BYTES), np.uint8))


def ranks():
    """A job's ranks each keep a window and buffers of their own, and share all else."""
    folder = made("memory-formats", write_formats)
    cases = [(format, format, True) for format in WRITERS]
    cases += [("files", "npy-files", True), ("parquet", "parquet", Shuffle(balance="n"))]

    def read(data, shuffle, address, rank):
        size = 256 // FILE_ROWS if data.format in ("files", "npy-files") else 256
        with Loader(data, size, shuffle=shuffle, rank=rank, world_size=RANKS, server=address) as loader:
            return sum(1 for _ in islice(loader.repeat(), RANK_STEPS))

    for format, written, shuffle in cases:
        option = Raw("uint8", shape=(ROW_BYTES,)) if format == "raw" else format
        data, tiny = (Dataset(folder / written / name, format=option) for name in ("all", "tiny"))
        what = f"{RANKS} ranks, {format}" + ("" if shuffle is True else ", balanced")
        with measured(what, 0, SMALL_BUDGET, tiny) as address, ThreadPoolExecutor(RANKS) as pool:
            steps = pool.map(functools.partial(read, data, shuffle, address), range(RANKS))
            assert sum(steps) == RANKS * RANK_STEPS


def write_jobs(folder):
    cells = pa.array([bytes(JOB_ROW_BYTES)] * JOB_ROWS, pa.binary(JOB_ROW_BYTES))
    table = pa.table({"x": cells, "n": np.full(JOB_ROWS, 300)})
    for job in range(JOBS):
        path = folder / f"{job}.parquet"
        pq.write_table(table, path, row_group_size=1024, use_dictionary=False, compression="zstd")


def failing_jobs():
    """Each job loads its window, and then fails on a value that its Cast cannot hold."""
    folder = made("memory-jobs", write_jobs)
    with measured(f"{JOBS} jobs that fail in turn", 256 * JOB_ROW_BYTES) as address:
        for job in range(JOBS):
            data = Dataset(folder / f"{job}.parquet", ops=[ops.Cast("n", "uint8")])
            try:
                read_epoch(data, 256, address, rows=JOB_ROWS, shuffle=True)
            except DataError:
                continue
            raise RuntimeError("A job that should have failed did not.")


def idle_neighbours():
    """Loaders that have read one batch and stopped, as validation loaders do, beside one that reads on."""
    folder = made("memory-jobs", write_jobs)
    what = f"one job beside {JOBS - 1} idle loaders"
    with measured(what, 256 * JOB_ROW_BYTES) as address, contextlib.ExitStack() as stack:
        paused = []
        for job in range(1, JOBS):
            loader = stack.enter_context(Loader(folder / f"{job}.parquet", 256, shuffle=True, server=address))
            paused.append(iter(loader))
            next(paused[-1])
        time.sleep(2)  # for their prefetching to end
        read_epoch(folder / "0.parquet", 256, address, rows=JOB_ROWS, shuffle=True)


def spill():
    """One stream's pass over data that is far larger than any of these budgets."""
    for name in "big-tabular", "big-documents":
        w, shares = WORKLOADS[name], []
        for windows in SPILL_WINDOWS:
            with serve("--memory", int(windows * WINDOW_BYTES), "--metrics-listen", "127.0.0.1:0") as server:
                metrics = next_address(server, "metrics")
                with Loader(w.dataset(), w.batch, shuffle=True, server=server.address) as loader:
                    rows = sum(batch.num_rows for batch in loader)
                spilled = samples(scrape(metrics))["batchwire_spilled_bytes_total"]
            shares.append(f"{spilled / (rows * w.row_bytes):.0%} at {windows}")
        report(f"Share of `{w.data}` spilled, by the budget in windows", ", ".join(shares))


if __name__ == "__main__":
    run_chosen(skewed_rows, wide_tables, many_strings, ranks, failing_jobs, idle_neighbours, spill)
