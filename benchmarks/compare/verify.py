"""The untimed pass: loaders opened just as the timed ones are give the right rows, each once.

What is right comes from numpy, pyarrow and Pillow. The whole first epoch is checked, and where later epochs
are timed, the start of the second, which may come from the server's caches.
"""

import functools
import io
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from batchwire import Dataset, Loader
from benchmarks import by_hand
from benchmarks.loaders import LOADERS
from benchmarks.workloads import IMAGE_COLUMNS, WORKLOADS

SECOND_EPOCH_SHARE = 1 / 8
PIXEL_TOLERANCE = 2


class WrongBatches(Exception):
    pass


def as_arrow(column):
    """A column of any output, with tensors as lists."""
    if isinstance(column, pa.Array):
        return column
    if isinstance(column, list):
        return pa.array([cell if isinstance(cell, str) else cell.numpy() for cell in column])
    return pa.array(np.asarray(column))


def table_checker(w):
    table = pq.read_table(w.paths[: w.shards]).combine_chunks()

    def is_right(batch, rows, epoch):
        expected = table.take(rows)
        return all(as_arrow(batch[name]).equals(expected[name].chunk(0)) for name in table.column_names)

    return is_right


def document_checker(w):
    def packed(path):
        return pq.read_table(path)["input_ids"].combine_chunks().flatten().to_numpy().reshape(-1, *w.shape)

    expected = np.concatenate(list(map(packed, w.paths[: w.shards])))
    return lambda batch, rows, epoch: np.array_equal(batch["input_ids"], expected[rows])


def array_checker(w, column="data"):
    shard = functools.lru_cache(64)(lambda number: by_hand.mapped(w.paths[number]).reshape(-1, *w.shape))

    def is_right(batch, rows, epoch):
        expected = [shard(row // w.shard_rows)[row % w.shard_rows] for row in rows.tolist()]
        return np.array_equal(batch[column], expected)

    return is_right


def line_checker(w):
    table = pa.Table.from_pylist(
        [json.loads(line) for path in w.paths for line in Path(path).read_text().splitlines()]
    )
    table = table.combine_chunks()

    def is_right(batch, rows, epoch):
        return all(list(batch[name]) == table[name].take(rows).to_pylist() for name in table.column_names)

    return is_right


def vector_checker(w):
    expected = 2 * np.load(w.paths[0])
    return lambda batch, rows, epoch: np.array_equal(batch["x"], expected[rows]) and (batch["y"] == 1).all()


class DecodedByPillow:
    """A workload's JPEGs as uncompressed images, in the same column."""

    def __init__(self, w):
        self.w = w

    def __len__(self):
        return self.w.rows

    @functools.cached_property
    def jpegs(self):
        return by_hand.jpegs(self.w)

    def __getitem__(self, row):
        file = io.BytesIO()
        Image.open(io.BytesIO(self.jpegs[row])).save(file, "PPM")
        return {IMAGE_COLUMNS[self.w.data]: file.getvalue()}


def image_checker(w):
    """A crop's box is not delivered, so Pillow's pixels go through the same op, which draws the same box.

    Each epoch's reference has a server of its own, which can have cached nothing.
    """
    column = IMAGE_COLUMNS[w.data]

    @functools.lru_cache(1)
    def reference(epoch):
        with Loader(Dataset.from_indexable(DecodedByPillow(w), ops=w.dataset().ops), w.batch) as loader:
            loader.set_epoch(epoch)
            pixels = np.empty((w.rows, *w.shape), w.dtype)
            for batch in loader:
                pixels[batch.index] = batch[column]
        return pixels

    def is_right(batch, rows, epoch):
        return np.abs(reference(epoch)[rows].astype(np.int16) - batch[column]).max() <= PIXEL_TOLERANCE

    return is_right


CHECKERS = {
    "tabular": table_checker,
    "recsys": table_checker,
    "documents": document_checker,
    "vectors": vector_checker,
    "jsonl": line_checker,
    "raw_tokens": lambda w: array_checker(WORKLOADS["tokens"]),
    "megatron_tokens": lambda w: array_checker(WORKLOADS["tokens"], "tokens"),
    **dict.fromkeys(IMAGE_COLUMNS, image_checker),
}
"""Each makes a function that says whether a batch holds these stored rows. The rest are plain arrays."""


def row_numbers(w, batch):
    """In a mix, `_index` counts within a source, and the shards were dealt to the sources in turn."""
    index = np.asarray(batch["_index"])
    if w.sources == 1:
        return index
    shard_in_source, row = np.divmod(index, w.shard_rows)
    return (shard_in_source * w.sources + batch["_source"]) * w.shard_rows + row


def came_evenly(w, counts):
    """Once each. In a mix, a source finishes a pass before its next, and gives its weight's share of rows."""
    if w.sources == 1:
        return (counts == 1).all()
    by_shard = counts.reshape(w.shards, -1)
    sources = [by_shard[source :: w.sources] for source in range(w.sources)]
    weights = np.array([weight for _, weight in w.dataset().sources])
    shares = w.rows * weights / weights.sum()
    return all(
        np.ptp(rows) <= 1 and abs(rows.sum() - share) <= 2
        for rows, share in zip(sources, shares, strict=True)
    )


def verify(run, *, later):
    w, ours = WORKLOADS[run.workload], LOADERS[run.loader].start
    is_right = CHECKERS.get(w.data, array_checker)(w)

    def count_rows(batches, epoch):
        counts = np.zeros(w.rows, np.int16)
        for step, batch in enumerate(batches):
            rows = row_numbers(w, batch)
            if not is_right(batch, rows % w.copy_rows, epoch):
                raise WrongBatches(f"{run}: step {step} of epoch {epoch} has wrong values.")
            np.add.at(counts, rows, 1)
        return counts

    with ours.server(w) as server, ours.open(w, server, meta_columns=True) as loader:
        if not came_evenly(w, count_rows(loader, 0)):
            raise WrongBatches(f"{run}: rows were lost or repeated.")
        if later:
            count_rows(itertools.islice(loader, int(len(loader) * SECOND_EPOCH_SHARE)), 1)
        ours.confirm_transport(loader)
