"""`Dataset.head`, which reads through a short-lived loader of its own, and so moves no other."""

from typing import Any

import pyarrow as pa

from batchwire._loader.loader import Loader
from batchwire._shared.data.dataset import Dataset


def head(dataset: Dataset, n: int, server: Any) -> pa.Table:
    with Loader(
        dataset, max(n, 1), rank=0, world_size=1, output="arrow", prefetch=1, server=server
    ) as loader:
        if loader._driver.open().is_iterable:  # only the server knows that of a named source
            batch = next(iter(loader), None)
            return pa.table({}) if batch is None else pa.Table.from_batches([batch[:n]])
        if not (rows := min(n, loader.num_rows)):
            return pa.Table.from_batches([], loader.schema)
        return pa.Table.from_batches([loader.take(range(rows))])
