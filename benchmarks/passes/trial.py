"""Times one pass. As a program it takes a workload, a scale, "disk" or "s3", a reader and a budget."""

import contextlib
import json
import sys
import time
from dataclasses import replace

import numpy as np
import psutil

from benchmarks.by_hand import import_decoders
from benchmarks.harness import s3_server, upload
from benchmarks.loaders import LOADERS, Batchwire
from benchmarks.passes import hand
from benchmarks.passes.cases import COLD_WORKLOADS
from benchmarks.trial import prepare_peer
from tests.support.s3 import S3


@contextlib.contextmanager
def stored(w, *, s3):
    """Gives the folder to evict before each pass. With `s3` that is MinIO's, which is given the workload."""
    if not s3:
        yield w.folder
        return
    with s3_server() as server:
        upload(server, w)
        yield server.folder / "objects" / S3.BUCKET


def cpu_seconds():
    """Of this process and its server."""
    process = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))


def time_pass(w, row_counts):
    """`row_counts` is a generator, so the opening is timed as well."""
    cpu_began, began = cpu_seconds(), time.perf_counter()
    rows = next(row_counts)
    first = last = time.perf_counter()
    for count in row_counts:
        rows, last = rows + count, time.perf_counter()
    if rows != w.rows:
        raise RuntimeError(f"A pass over {w.data} gave {rows} rows, not {w.rows}.")
    return {
        "rows_per_s": rows / (last - began),
        "first_batch_s": first - began,
        "cpu_s": cpu_seconds() - cpu_began,
    }


def time_batchwire(w, *, s3, **options):
    """Against a server of its own, which has not seen the data."""
    ours = Batchwire(s3=s3)

    def row_counts(server):
        with ours.open(w, server, **options) as loader:
            yield from (batch.num_rows for batch in loader)
            ours.confirm_transport(loader)

    with ours.server(w) as server:
        return time_pass(w, row_counts(server))


def time_hand(w, *, s3):
    def row_counts(fetch):
        yield from (len(batch[0]) for batch in hand.batches(w, fetch))

    import_decoders()
    return time_pass(w, row_counts(hand.fetcher(w, s3)))


def time_peer(w, reader):
    """Its batches never end, so the pass is over once it has given as many rows as there are."""

    def row_counts():
        batches, rows = next(stages), 0
        while rows < w.rows:
            column = np.asarray(next(batches)[0])
            column.item(0)
            rows += len(column)
            yield len(column)

    prepare_peer(w)
    with contextlib.closing(LOADERS[reader].start(w)) as stages:
        next(stages)
        return time_pass(w, row_counts())


def main(workload, scale, place, reader, memory):
    w = replace(COLD_WORKLOADS[workload].scaled(float(scale)), memory=memory)
    timer = {"batchwire": time_batchwire, "hand": time_hand}.get(reader)
    print(json.dumps(timer(w, s3=place == "s3") if timer else time_peer(w, reader)))


if __name__ == "__main__":
    main(*sys.argv[1:])
