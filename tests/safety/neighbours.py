"""Servers whose metrics a test reads, and data whose windows take a known amount of room."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.safety.shards import values
from tests.support.operating import next_address, samples, scrape

MIB = 1 << 20


def watched(serve, *arguments, **options):
    """A server with `metric(name)`, which leaves out the prefix."""
    server = serve(*arguments, "--metrics-listen", "127.0.0.1:0", **options)
    address = next_address(server, "metrics")
    server.metric = lambda name: samples(scrape(address))[f"batchwire_{name}"]
    return server


def parquet_of(path, *, mebibytes):
    """Rows of 4 KiB for `shards.check`, in row groups of 1 MiB. Column `big` overflows a uint8."""
    rows = np.arange(256 * mebibytes)
    data = pa.FixedSizeListArray.from_arrays(values(rows, 512).ravel(), 512)
    table = pa.table({"data": data, "big": rows + 256})
    pq.write_table(table, path, row_group_size=256, use_dictionary=False, compression="none")
    return path
