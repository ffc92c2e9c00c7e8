"""The datasets of the cold passes, and who reads each from where."""

import contextlib
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from benchmarks import shards
from benchmarks.harness import DATA, made
from benchmarks.loaders import LOADERS
from benchmarks.workloads import WORKLOADS, Workload

MEMORY = "4G"
"""The default budget is half the machine, with which figures from two machines could not be compared."""


class View(NamedTuple):
    """A random resized crop."""

    side: int
    scale: tuple[float, float] = (0.08, 1.0)
    into: str | None = None


@dataclass(frozen=True)
class ColdWorkload(Workload):
    """Its copies are files of their own, not links, so that each byte has to come from the disk."""

    memory: str | None = MEMORY
    kind: str = "array"
    """An "array", a "table", "documents", "image_table" or "image_files"."""
    views: tuple[View, ...] = ()

    @property
    def image_column(self):
        return "image" if self.kind == "image_table" else "data"

    def scaled(self, scale):
        """With more or fewer shards of the same size."""
        wanted = max(2, round(self.shards * self.copies * scale))
        originals = min(wanted, self.shards) if self.copies > 1 else wanted
        copies = round(wanted / originals)
        return replace(self, shards=originals, copies=copies)

    @property
    def folder_name(self):
        return f"cold-{self.data}-{self.shards * self.copies}"

    @cached_property
    def folder(self):
        def write(folder):
            for shard in range(self.shards):
                self.write_shard(self, folder / f"{shard:05}", np.random.default_rng(shard))
            for shard, path in enumerate(sorted(folder.iterdir())):
                for copy in range(1, self.copies):
                    shutil.copyfile(path, path.with_stem(f"{copy * self.shards + shard:05}"))

        return made(self.folder_name, write)

    @contextlib.contextmanager
    def written(self, *, keep):
        partial = DATA / f"{self.folder_name}.partial"
        try:
            yield self.folder
        finally:
            for folder in [partial] if keep else [partial, DATA / self.folder_name]:
                shutil.rmtree(folder, ignore_errors=True)

    def dataset(self, source=None):
        from batchwire import Dataset, Pack, ops

        crops = [
            ops.Image(self.image_column, size=side, crop="random_resized", scale=scale, into=into)
            for side, scale, into in self.views
        ]
        pack = Pack("input_ids", self.shape[0]) if self.kind == "documents" else None
        return Dataset(source or self.folder, pack=pack, ops=crops)


def copied(name, copies, **fields):
    w = WORKLOADS[name]
    sizes = w.shards, w.shard_rows, w.batch, w.shape, w.dtype
    return ColdWorkload(name, *sizes, w.write_shard, copies, **fields)


def image_files(name, count, copies, write_file, views):
    return ColdWorkload(name, count, 1, 32, None, "", write_file, copies, kind="image_files", views=views)


TEN_VIEWS = (
    *(View(224, (0.4, 1.0), f"global{number}") for number in range(2)),
    *(View(96, (0.05, 0.4), f"local{number}") for number in range(8)),
)
"""As self-supervised training draws them."""

COLD_WORKLOADS = {
    "tabular": copied("tabular", 8, kind="table"),
    "documents": copied("documents", 12, kind="documents"),
    "tokens": copied("tokens", 8),
    "tensors": copied("tensors", 8),
    "hub_images": copied("parquet_images", 6, kind="image_table", views=(View(224),)),
    "photos": image_files("photos", 192, 4, shards.large_photo, (View(224),)),
    "views": image_files("views", 2048, 1, shards.small_photo, TEN_VIEWS),
}


class Run(NamedTuple):
    reader: str
    """Either "hand" or one of the `LOADERS`."""
    memory: str = MEMORY

    @property
    def label(self):
        if self.reader == "batchwire":
            return f"Batchwire with {self.memory}"
        return "by hand" if self.reader == "hand" else LOADERS[self.reader].label


class Case(NamedTuple):
    label: str
    workload: str
    s3: bool = False
    ours: Run = Run("batchwire")
    peers: tuple[Run, ...] = (Run("hand"),)


OTHER_PEERS = {
    "tabular": ["torch_batched"],
    "documents": ["torch_batched"],
    "tokens": ["torch_batched", "spdl", "turboloader", "dali"],
    "tensors": ["torch_batched", "spdl", "turboloader", "dali"],
    "hub_images": ["torch_batched"],
}
"""Those that can read each workload from disk."""

CASES = {
    name: Case(f"`{name}`", name, peers=tuple(map(Run, ["hand", *OTHER_PEERS.get(name, [])])))
    for name in COLD_WORKLOADS
}
CASES |= {f"{name}-s3": Case(f"`{name}`, S3", name, True) for name in ("tabular", "documents", "hub_images")}
CASES["tabular-memory"] = Case(
    "`tabular`, `--memory 12G` against Batchwire with 1700M",
    "tabular",
    ours=Run("batchwire", "12G"),
    peers=(Run("batchwire", "1700M"),),
)
