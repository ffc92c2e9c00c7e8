"""The readers that an expert would write for each workload. The peers share them."""

import math
import os
import random
import tarfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

NPY_HEADER_BYTES = 128
RECORD_HEADER_BYTES = 8 + 24
TABLE_GROUPS = slice(0, 1), slice(1, 14), slice(14, 40)
"""The tabular columns of each type."""


def reader(w):
    """A function that fills a batch's array with these rows, in any order."""
    return {"files": sample_reader, "images": image_reader}.get(w.data, array_reader)(w)


def shuffled_batches(w):
    """A big workload is shuffled one copy at a time, which is quicker than drawing on all its shards."""
    rng = np.random.default_rng()
    copies = [copy * w.copy_rows + rng.permutation(w.copy_rows) for copy in range(w.copies)]
    return np.concatenate(copies).reshape(-1, w.batch)


def read_ahead(read, paths, threads):
    """Each path's result in turn, while the threads read the paths after it."""
    with ThreadPoolExecutor(threads) as pool:
        futures = deque()
        for path in paths:
            futures.append(pool.submit(read, path))
            if len(futures) > threads:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def mapped(path):
    return np.load(path, mmap_mode="r").view(np.ndarray)


def array_reader(w):
    arrays, copy_rows, shard_rows = list(map(mapped, w.paths)), w.copy_rows, w.shard_rows
    firsts = np.arange(len(arrays) + 1) * shard_rows
    copies = [
        (arrays[at : at + w.shards], firsts[at : at + w.shards + 1]) for at in range(0, len(arrays), w.shards)
    ]

    def read(rows, out):
        rows = np.sort(rows)
        shards, starts = copies[rows.item(0) // copy_rows]
        cuts, local = rows.searchsorted(starts).tolist(), rows % shard_rows
        for shard, start, stop in zip(shards, cuts, cuts[1:], strict=False):
            shard.take(local[start:stop], 0, out[start:stop], "clip")

    return read


def sample_reader(w):
    paths = w.paths

    def read(rows, out):
        for place, row in enumerate(rows.tolist()):
            fd = os.open(paths[row], os.O_RDONLY)
            os.preadv(fd, [out[place]], NPY_HEADER_BYTES)
            os.close(fd)

    return read


def record_offsets(path):
    return np.loadtxt(Path(path).with_suffix(".idx"), np.int64)[:, 1]


def record_jpegs(path):
    file = np.memmap(path, mode="r").view(np.ndarray)
    return [
        file[at + RECORD_HEADER_BYTES : at + 8 + int.from_bytes(file[at + 4 : at + 8], "little")]
        for at in record_offsets(path).tolist()
    ]


def parquet_jpegs(path):
    cells = (cell for chunk in column_chunks(path, "image") for cell in chunk.field("bytes"))
    return [np.frombuffer(cell.as_buffer(), np.uint8) for cell in cells]


def tar_jpegs(path):
    with tarfile.open(path) as archive:
        return [archive.extractfile(member).read() for member in archive if member.name.endswith(".jpg")]


def jpegs(w):
    read = {
        "images": record_jpegs,
        "parquet_images": parquet_jpegs,
        "tar_images": tar_jpegs,
        "folder_images": lambda folder: map(Path.read_bytes, sorted(Path(folder).iterdir())),
    }[w.data]
    return [jpeg for path in w.paths for jpeg in read(path)]


def random_box(full_height, full_width, scale=(0.08, 1)):
    """The top, left, height and width that torchvision's RandomResizedCrop would choose."""
    while True:
        side = math.sqrt(full_height * full_width * random.uniform(*scale))
        stretch = (4 / 3) ** random.uniform(-0.5, 0.5)
        height, width = round(side / stretch), round(side * stretch)
        if height <= full_height and width <= full_width:
            top, left = random.randint(0, full_height - height), random.randint(0, full_width - width)
            return top, left, height, width


def random_region(pixels):
    top, left, height, width = random_box(*pixels.shape[:2])
    return pixels[top : top + height, left : left + width]


def import_decoders():
    import cv2
    import simplejpeg

    cv2.setNumThreads(0)
    return cv2, simplejpeg


def decode_crops(files, out):
    cv2, simplejpeg = import_decoders()
    for file, row in zip(files, out, strict=True):
        region = random_region(simplejpeg.decode_jpeg(file))
        cv2.resize(region, (224, 224), row, interpolation=cv2.INTER_LINEAR)


def image_reader(w):
    files = jpegs(w)
    return lambda rows, out: decode_crops([files[row] for row in rows.tolist()], out)


def column_chunks(path, name):
    """A row group at a time: for lists and bytes, that is much cheaper than reading the file whole."""
    file = pq.ParquetFile(path, memory_map=True)
    for group in range(file.num_row_groups):
        yield from file.read_row_group(group, [name], use_threads=False).column(0).chunks


def packed_rows(path, length):
    tokens = np.concatenate([chunk.flatten().to_numpy() for chunk in column_chunks(path, "input_ids")])
    return tokens.reshape(-1, length)


def shuffled_record_batches(path, rows):
    table = pq.ParquetFile(path, memory_map=True).read(use_threads=False).combine_chunks()
    return table.take(np.random.default_rng().permutation(table.num_rows)).to_batches(rows)


def jagged(record_batch):
    """Columns as a recommender takes them: tensors, with each list column as its values and offsets."""
    import torch

    def convert(column):
        if pa.types.is_list(column.type):
            offsets = column.offsets.to_numpy()
            return torch.from_numpy(column.flatten().to_numpy()), torch.from_numpy(offsets - offsets[0])
        if pa.types.is_string(column.type):
            return column.to_numpy(zero_copy_only=False)
        return torch.from_numpy(column.to_numpy())

    return list(map(convert, record_batch.columns))


def table_columns(path, *, threads):
    pa.set_cpu_count(os.cpu_count())  # or it follows OMP_NUM_THREADS
    return [column.to_numpy() for column in pq.read_table(path, use_threads=threads).columns]


def shuffled_matrices(columns):
    """One file's rows, shuffled, as a (rows, columns) view for each type."""
    order = np.random.default_rng().permutation(len(columns[0]))
    matrices = [
        np.empty((len(columns[group]), len(order)), columns[group][0].dtype) for group in TABLE_GROUPS
    ]
    for column, out in zip(columns, (line for matrix in matrices for line in matrix), strict=True):
        column.take(order, 0, out, "clip")
    return [matrix.T for matrix in matrices]


def doubled(row):
    """So little Python for a row that a loader's own cost is what shows."""
    return {"x": 2 * row, "y": 1}


class DoubledRows:
    def __init__(self, path):
        self.rows = np.load(path)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return doubled(self.rows[row])
