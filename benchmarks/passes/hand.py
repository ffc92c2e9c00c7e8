"""The peer of the cold passes: what an expert would write, with a thread for each core.

It is a hard baseline rather than a loader. Rows are shuffled only within their file, nothing is checked,
and images are resized with no antialiasing. Each batch is a list of columns.
"""

import functools
import itertools
import math
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.by_hand import import_decoders, random_box, read_ahead
from tests.support.s3 import S3

THREADS = len(os.sched_getaffinity(0))


def row_groups(contents):
    file = pq.ParquetFile(pa.BufferReader(contents))
    return [file.read_row_group(group, use_threads=False) for group in range(file.num_row_groups)]


def chunks_of(contents, column):
    return [chunk for group in row_groups(contents) for chunk in group[column].chunks]


def shuffled_rows(w, array):
    order = np.random.default_rng().permutation(len(array))
    return [[array.take(rows, 0, mode="clip")] for rows in order.reshape(-1, w.batch)]


def array_batches(w, fetch, path):
    """These are read only from disk, where numpy needs no copy of the file's bytes."""
    return shuffled_rows(w, np.load(path))


def document_batches(w, fetch, path):
    tokens = [chunk.flatten().to_numpy() for chunk in chunks_of(fetch(path), "input_ids")]
    return shuffled_rows(w, np.concatenate(tokens).reshape(-1, *w.shape))


def table_batches(w, fetch, path):
    table = pa.concat_tables(row_groups(fetch(path)))
    order = np.random.default_rng().permutation(table.num_rows)
    columns = [column.to_numpy().take(order, mode="clip").reshape(-1, w.batch) for column in table.columns]
    return list(zip(*columns, strict=True))


def jpeg_batches(w, fetch, path):
    cells = (cell for chunk in chunks_of(fetch(path), "image") for cell in chunk.field("bytes"))
    jpegs = [np.frombuffer(cell.as_buffer(), np.uint8) for cell in cells]
    random.shuffle(jpegs)
    return cut(jpegs, w.batch)


def cut(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def cropped(views, jpegs):
    """Each image is decoded once, and shrunk by the decoder as far as no view has to be enlarged for it."""
    cv2, simplejpeg = import_decoders()
    columns = [np.empty((len(jpegs), view.side, view.side, 3), np.uint8) for view in views]
    for row, jpeg in enumerate(jpegs):
        height, width = simplejpeg.decode_jpeg_header(jpeg)[:2]
        boxes = [random_box(height, width, view.scale) for view in views]
        spare = min(min(box[2:]) / view.side for box, view in zip(boxes, views, strict=True))
        shrink = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
        pixels = simplejpeg.decode_jpeg(
            jpeg, min_height=math.ceil(height / shrink), min_width=math.ceil(width / shrink)
        )
        for box, column in zip(boxes, columns, strict=True):
            top, left, down, across = (length // shrink for length in box)
            region = pixels[top : top + down, left : left + across]
            cv2.resize(region, column.shape[1:3], column[row], interpolation=cv2.INTER_LINEAR)
    return columns


def fetcher(w, s3):
    """A function that gives a shard's bytes, by one read or one request."""
    if not s3:
        return Path.read_bytes
    import boto3

    client = boto3.client("s3")
    return lambda path: client.get_object(Bucket=S3.BUCKET, Key=f"{w.data}/{path.name}")["Body"].read()


def batches(w, fetch):
    paths = list(w.folder.iterdir())
    random.shuffle(paths)

    def of_each_shard(read, threads):
        return itertools.chain.from_iterable(read_ahead(functools.partial(read, w, fetch), paths, threads))

    if w.kind == "image_files":
        return read_ahead(lambda some: cropped(w.views, list(map(fetch, some))), cut(paths, w.batch), THREADS)
    if w.kind == "image_table":
        return read_ahead(functools.partial(cropped, w.views), of_each_shard(jpeg_batches, 1), THREADS)
    read = {"array": array_batches, "documents": document_batches, "table": table_batches}[w.kind]
    return of_each_shard(read, THREADS)
