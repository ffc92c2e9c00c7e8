"""What the benchmarks read: seeded datasets, each with its batch size and the conditions of reading it."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks import by_hand, shards
from benchmarks.harness import made

IMAGE_COLUMNS = {"images": "data", "parquet_images": "image", "tar_images": "jpg", "folder_images": "data"}


@dataclass(frozen=True)
class Workload:
    data: str
    """Names the files. Workloads that read them in different ways share it."""
    shards: int
    shard_rows: int
    batch: int
    shape: tuple[int, ...] | None
    """Of a delivered row. A table's is its bytes, and ragged rows have none."""
    dtype: str
    write_shard: Callable
    copies: int = 1
    """How many times the shards are hard-linked, to make a large dataset on little disk."""
    memory: str | None = None
    """The server's budget, if it is not the default."""
    sources: int = 1
    """The datasets of the mix that the shards are dealt into."""
    resize: int | None = None

    @property
    def copy_rows(self):
        return self.shards * self.shard_rows

    @property
    def rows(self):
        return self.copies * self.copy_rows

    @property
    def row_bytes(self):
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @cached_property
    def folder(self) -> Path:
        def write(folder):
            for shard in range(self.shards):
                self.write_shard(self, folder / f"{shard:05}", np.random.default_rng(shard))

        def link(folder):
            for copy in range(self.copies):
                for path in original.iterdir():
                    (folder / f"{copy:02}-{path.name}").hardlink_to(path)

        original = made(self.data, write)
        return original if self.copies == 1 else made(f"{self.data}-{self.copies}-times", link)

    @cached_property
    def paths(self):
        names = sorted(os.listdir(self.folder))
        return [f"{self.folder}/{name}" for name in names if not name.endswith(".idx")]

    def dataset(self, source=None):
        """What Batchwire is asked for. `source` is another place that holds the same files."""
        from batchwire import Dataset, Mix, Pack, Raw, ops

        # Hard links to one file are read once, but a folder counts as often as it is listed.
        source = source or [replace(self, copies=1).folder] * self.copies
        if self.sources > 1:  # with unequal weights, as real mixes have
            count = self.sources
            return Mix([(Dataset(self.paths[number::count]), 1 + number / count) for number in range(count)])
        if column := IMAGE_COLUMNS.get(self.data):  # with no antialiasing, like the peers
            crop = ops.Image(column, size=224, resize=self.resize, crop="random_resized", antialias=False)
            return Dataset(source, columns=[column], ops=[crop])
        if self.data == "files":
            return Dataset(source, format="npy-files", columns=["data"])
        if self.data == "documents":
            return Dataset(source, pack=Pack("input_ids", self.shape[0]))
        if self.data == "megatron_tokens":
            return Dataset(source, pack=Pack("tokens", self.shape[0]))
        if self.data == "raw_tokens":
            return Dataset(source, format=Raw(self.dtype, shape=self.shape))
        return Dataset(source)

    def python_dataset(self, kind):
        """The same rows with a little Python run on each: by an "indexable" object, or by a "map"."""
        from batchwire import Dataset, ops

        if kind == "indexable":
            return Dataset.from_indexable(by_hand.DoubledRows(self.paths[0]), workers=2)
        return Dataset(self.folder, ops=[ops.Map(lambda row, rng: by_hand.doubled(row["data"]))])


WORKLOADS = {
    workload.data: workload
    for workload in (
        Workload("tensors", 16, 512, 64, (3, 224, 224), "uint8", shards.pixels),
        Workload("files", 8192, 1, 64, (4, 64, 64), "float32", shards.sample),
        Workload("tokens", 8, 16384, 32, (2048,), "int32", shards.token_rows),
        Workload("tabular", 8, 1 << 19, 8192, (264,), "uint8", shards.clicks),
        Workload("images", 4, 1024, 64, (224, 224, 3), "uint8", shards.photo_records),
        Workload("documents", 8, 7680, 16, (2049,), "int32", shards.documents),
        Workload("parquet_images", 4, 1024, 64, (224, 224, 3), "uint8", shards.photo_table),
        Workload("tar_images", 4, 1024, 64, (224, 224, 3), "uint8", shards.photo_tar),
        Workload("folder_images", 4, 1024, 64, (224, 224, 3), "uint8", shards.photo_folder),
        Workload("raw_tokens", 8, 16384, 32, (2048,), "int32", shards.raw_tokens),
        Workload("megatron_tokens", 8, 16384, 32, (2048,), "int32", shards.megatron_tokens),
        Workload("jsonl", 8, 16384, 256, None, "", shards.text_lines),
        Workload("recsys", 8, 1 << 17, 4096, None, "", shards.interactions),
        Workload("sources", 50, 1280, 32, (2048,), "int32", shards.token_rows),
        Workload("vectors", 1, 1 << 16, 256, (64,), "float32", shards.vectors),
    )
}
BASIC = {name: WORKLOADS[name] for name in ("tensors", "files", "tokens", "tabular", "images")}
"""Those that every kind of benchmark covers."""

WORKLOADS |= {
    f"big-{name}": replace(WORKLOADS[name], copies=copies)
    for name, copies in {"tabular": 5, "documents": 11}.items()
}
WORKLOADS |= {f"mix-{count}": replace(WORKLOADS["sources"], sources=count) for count in (2, 10, 50)}
WORKLOADS |= {
    "spilled-tabular": replace(WORKLOADS["tabular"], memory="277M"),
    "resized-images": replace(WORKLOADS["images"], resize=256),
}
