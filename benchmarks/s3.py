"""Reading from MinIO, through a proxy that adds latency and counts."""

import contextlib
import io
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import Loader, Shuffle
from benchmarks.harness import (
    DATA,
    behind_proxy,
    median_of,
    on_s3,
    report,
    run_chosen,
    s3_server,
    serve,
    timed,
    upload,
)
from benchmarks.trial import trial
from benchmarks.workloads import WORKLOADS
from tests.support.servers import BATCHWIRE


def stored_bytes(w):
    return sum(map(os.path.getsize, w.paths))


def read_epoch(data, batch_size, address, **options):
    with Loader(data, batch_size, server=address, **{"shuffle": True, **options}) as loader:
        return sum(batch.num_rows for batch in loader)


def cold_epoch():
    """`make bench` has the same for `tensors`."""
    for name in "files", "tabular":
        w = WORKLOADS[name]
        with on_s3(w):
            plain, epoch = (
                trial(loader, name, later_s=0)["first"] / w.rows * stored_bytes(w) / 1e6
                for loader in ("download", "batchwire_s3")
            )
        figure = f"{epoch:.0f} MB/s against {plain:.0f}: {epoch / plain:.0%}"
        report(f"Cold epoch of `{name}` against a download, 30 ms", figure)


def fetches():
    w = WORKLOADS["tokens"]
    with s3_server() as s3:
        uri, nbytes = upload(s3, w), stored_bytes(w)
        with behind_proxy(s3) as proxy, ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as stack:

            def fetched(*jobs):
                proxy.reset()
                for future in [
                    pool.submit(read_epoch, uri, w.batch, address, **options) for address, options in jobs
                ]:
                    future.result()
                return f"{proxy.stats()['bytes'] / nbytes:.3f}x"

            servers = [stack.enter_context(serve("--memory", "256M")).address for _ in range(8)]
            shared = {"world_size": 8, "shuffle": Shuffle(window_rows=4096)}
            ranks = [(address, {"rank": rank, **shared}) for rank, address in enumerate(servers)]
            report("Bytes fetched by eight ranks on eight servers, 32 windows", fetched(*ranks), "1.15x")

            one = stack.enter_context(serve()).address
            report(
                "Bytes fetched by two jobs at once on one server",
                fetched((one, {}), (one, {"seed": 1})),
                "1x",
            )
            with Loader(uri, w.batch, shuffle=True, server=one) as loader:
                sum(1 for _ in loader)
                proxy.reset()
                sum(1 for _ in loader)
            report("Requests in a second epoch on that server", proxy.stats()["requests"], "0")

            with (
                serve() as cold,
                Loader(uri, w.batch, shuffle=Shuffle(window_rows=4096), server=cold.address) as loader,
            ):
                steps = len(loader) * 31 // 32
                loader.load_state_dict({**loader.state_dict(), "position": steps * w.batch, "step": steps})
                proxy.reset()
                sum(1 for _ in loader.repeat(1))
            windows = proxy.stats()["bytes"] / (4096 * w.row_bytes)
            report("Windows fetched on resuming in the last of 32", f"{windows:.2f}", "1")


def opening():
    file = io.BytesIO()
    pq.write_table(pa.table({f"column{n}": np.arange(200) * n for n in range(10)}), file)
    with s3_server() as s3:
        prefixes = {count: s3.prefix(f"small-{count}") for count in (400, 4000)}
        with ThreadPoolExecutor(4) as pool:
            for count, prefix in prefixes.items():
                list(
                    pool.map(prefix.write, (f"{n}.parquet" for n in range(count)), [file.getvalue()] * count)
                )

        def opened(source):
            with serve() as server, Loader(source, server=server.address) as loader:
                return timed(lambda: len(loader))

        manifest = DATA / "small.manifest"
        subprocess.run(
            [BATCHWIRE, "index", prefixes[4000].uri, "-o", manifest], check=True, capture_output=True
        )
        with behind_proxy(s3, 0.02):
            few, many = (median_of(lambda prefix=prefix: opened(prefix.uri)) for prefix in prefixes.values())
            report(
                "Opening 4,000 parquet files on S3, 20 ms",
                f"{many:.1f} s ({many / few:.1f}x the time for 400)",
                "30 s",
            )
            report("The same, from a manifest", f"{median_of(lambda: opened(manifest)):.2f} s", "2 s")
        manifest.unlink()


if __name__ == "__main__":
    run_chosen(cold_epoch, fetches, opening)
