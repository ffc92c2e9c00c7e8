"""A table of paths to small files on S3, 20 ms away: `ops.Read` against a `DataLoader` with 8 workers."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import Dataset, Loader, ops
from benchmarks.harness import behind_proxy, made, report, run_chosen, s3_server, serve
from tests.support.s3 import S3

FILES, ROWS, FILE_BYTES, WORKERS, LATENCY_S = 512, 3072, 16_000, 8, 0.02
"""Rows share files, which shortens the upload. Neither loader keeps a file, so each row costs a request."""


def contents(row):
    return np.random.default_rng(row % FILES).bytes(FILE_BYTES)


def key_of(row):
    return f"{row % FILES}.bin"


class Objects:
    """What a user of PyTorch would write, with a client for each worker."""

    client = None

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        import boto3

        self.client = self.client or boto3.client("s3")
        return row, self.client.get_object(Bucket=S3.BUCKET, Key=f"small/{key_of(row)}")["Body"].read()


def rows_per_s(batches):
    """Of a second epoch, so that neither loader's start counts. The rows are checked once the clock stops."""
    sum(1 for _ in batches())
    began = time.perf_counter()
    rows = [pair for batch in batches() for pair in zip(*batch, strict=True)]
    seconds = time.perf_counter() - began
    assert sorted(row for row, _ in rows) == list(range(ROWS))
    assert all(data == contents(row) for row, data in rows)
    return ROWS / seconds


def read(batch_size=64):
    from torch.utils.data import DataLoader

    table = pa.table({"path": list(map(key_of, range(ROWS)))})
    folder = made(f"small-files-{ROWS}", lambda folder: pq.write_table(table, folder / "paths.parquet"))
    with s3_server() as s3:
        prefix = s3.prefix("small")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(prefix.write, map(key_of, range(FILES)), map(contents, range(FILES))))
        with behind_proxy(s3, LATENCY_S) as proxy:
            data = Dataset(folder, ops=[ops.Read("path", root=prefix.uri, into="data")])
            with serve() as server, Loader(data, batch_size, shuffle=True, server=server.address) as loader:
                ours = rows_per_s(lambda: ((batch.index.tolist(), batch["data"]) for batch in loader))
                requests = proxy.stats()["requests"] / (2 * ROWS)
            peer = DataLoader(Objects(), batch_size, True, num_workers=WORKERS, persistent_workers=True)
            theirs = rows_per_s(lambda: ((rows.tolist(), data) for rows, data in peer))
            peer = None  # ends its workers, which hold the proxy's pipe open
    figure = (
        f"{ours:.0f} rows/s against {theirs:.0f}: {ours / theirs:.1f}x, with {requests:.2f} requests a row"
    )
    report(
        f"Files of 16 kB on S3, 20 ms, in batches of {batch_size}, against {WORKERS} workers", figure, "2x"
    )


def small_batches():
    read(batch_size=4)


if __name__ == "__main__":
    run_chosen(read, small_batches)
