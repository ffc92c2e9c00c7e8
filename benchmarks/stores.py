"""A cold pass from each store, against the same from S3. One MinIO serves all three.

Azure is read by the code that reads GCS, and the Hub by the code that reads HTTP.
"""

import io
import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from batchwire import Dataset, Loader
from benchmarks.harness import report, run_chosen, s3_server, serve, timed
from tests.support.stores import Stores

ROUNDS = 3


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def compare(what, rows, bodies, **options):
    """Each pass has a new server, and is timed from opening. An untimed one first checks every row."""
    with s3_server() as s3, Stores(s3) as stores, ThreadPoolExecutor(4) as pool:
        os.environ.update(stores.cloud_environment())
        place = stores.prefix("gs")
        list(pool.map(place.write, (f"{number}.npy" for number in range(len(bodies))), bodies))
        path = f"{place.uri.removeprefix('gs://')}/{{0..{len(bodies) - 1}}}.npy"
        sources = {"S3": f"s3://{path}", "GCS": f"gs://{path}", "HTTP": f"{s3.endpoint}/{path}"}

        def seconds(source, check=False):
            def read():
                with Loader(Dataset(source, **options), 64, shuffle=True, server=server.address) as loader:
                    for batch in loader:
                        numbers.append(batch.index.copy())
                        assert not check or (batch["data"] == rows[batch.index]).all()

            numbers = []
            with serve("--allow", source.rpartition("/")[0]) as server:
                taken = timed(read)
            assert (np.sort(np.concatenate(numbers)) == np.arange(len(rows))).all()
            return taken

        for source in sources.values():
            seconds(source, check=True)
        rounds = [{name: seconds(source) for name, source in sources.items()} for _ in range(ROUNDS)]
    rates = {name: len(rows) / statistics.median(each[name] for each in rounds) for name in sources}
    for name, rate in rates.items():
        report(
            f"{what}, {name}", f"{rate:,.0f} rows/s: {rate / rates['S3']:.2f} of S3", "0.8" * (name != "S3")
        )


def shards():
    rows = np.frombuffer(np.random.default_rng(0).bytes(1 << 30), np.uint8).reshape(-1, 1 << 16)
    compare("1 GiB in 16 shards", rows, list(map(npy, np.split(rows, 16))))


def small_files():
    rows = np.frombuffer(np.random.default_rng(0).bytes(1500 << 14), np.uint8).reshape(1500, -1)
    compare("1,500 files of 16 KiB", rows, list(map(npy, rows)), format="npy-files")


if __name__ == "__main__":
    run_chosen(shards, small_files)
