"""What is compared with what, and the ratio that each comparison should reach."""

import math
from dataclasses import dataclass
from typing import NamedTuple

FIRST, LATER = "first", "later"
CUT_S = 2.0
"""Where an epoch runs at an even pace, it is cut short after this long."""

PEERS = {
    "tensors": ("torch_batched", "spdl", "turboloader", "dali"),
    "files": ("torch_batched", "spdl", "dali"),
    "tokens": ("torch_batched", "spdl", "turboloader", "dali"),
    "tabular": ("torch_batched",),
    "documents": ("torch_batched",),
    "images": ("torch_batched", "spdl", "dali"),
}
"""Those that can read each workload."""


class Run(NamedTuple):
    loader: str
    workload: str

    def __str__(self):
        return f"{self.loader} on {self.workload}"


@dataclass(frozen=True)
class Comparison:
    """One of our rates, against that of the fastest of some peers."""

    label: str
    epoch: str
    ours: Run
    peers: tuple[Run, ...]
    target: float | None = None
    peer_label: str | None = None
    """For a peer whose loader's label would not say what it is."""


@dataclass(frozen=True)
class Case:
    """Comparisons whose runs take turns. A run that several of them name is made once a round."""

    name: str
    comparisons: list[Comparison]
    first_s: float = math.inf
    later_s: float = math.inf
    s3: bool = False


def against(peer, target, label, workload, epoch, ours="batchwire"):
    return Comparison(label, epoch, Run(ours, workload), (Run(peer, workload),), target)


def cached(data):
    peers = tuple(Run(peer, data) for peer in PEERS[data])
    return Comparison(f"`{data}`, later epochs, best peer", LATER, Run("batchwire", data), peers)


def first_epoch(data):
    return against("torch_batched", 1.0, f"`{data}`, first epoch", data, FIRST)


def near_floor(data):
    return against("floor", 0.8, f"`{data}`, later epochs", data, LATER)


def network(data, direct_target=None):
    comparisons = [against("tfdata", None, f"`{data}` over gRPC", data, LATER, "batchwire_grpc")]
    if direct_target:
        label = f"`{data}` on the direct transport"
        comparisons.append(against("batchwire_grpc", direct_target, label, data, LATER, "batchwire_direct"))
    return Case(f"network-{data}", comparisons)


def mix(count, target):
    ours, alone = Run("batchwire", f"mix-{count}"), Run("batchwire", "sources")
    return Comparison(f"A mix of {count}", LATER, ours, (alone,), target, "one source")


def as_fast_as(plain, name, target, label, workload):
    return Comparison(label, LATER, Run("batchwire", workload), (Run("batchwire", plain),), target, name)


IMAGE_FORMATS = [
    as_fast_as("images", "our RecordIO", 0.95, "JPEGs in WebDataset tars", "tar_images"),
    as_fast_as("images", "our RecordIO", 0.95, "JPEGs in an image folder", "folder_images"),
    against("webdataset", 1.2, "JPEGs in WebDataset tars", "tar_images", LATER),
    Comparison(
        "JPEGs in an image folder",
        LATER,
        Run("batchwire", "folder_images"),
        (Run("webdataset", "tar_images"),),
        1.2,
    ),
]
TOKEN_FORMATS = [
    as_fast_as("tokens", "our npy", 0.9, "Raw tokens", "raw_tokens"),
    as_fast_as("tokens", "our npy", 0.9, "Megatron's tokens, packed", "megatron_tokens"),
]
JSONL = against("hf_streaming", 3, "JSON Lines, first epoch with its scan", "jsonl", FIRST)
RESIZED = Comparison(
    "`images` with `resize=256`, later epochs",
    LATER,
    Run("batchwire", "resized-images"),
    (Run("batchwire", "images"),),
    7,
    "Batchwire without it",
)
SPILLED = against("torch_batched", 0.6, "`tabular`, spilled under `--memory 277M`", "spilled-tabular", LATER)
RECSYS = [
    against("hand_numpy", 1.0, "`recsys` as numpy", "recsys", LATER),
    against(
        "hand_jagged", 1.5, "`recsys` as Arrow, to values and offsets", "recsys", LATER, "batchwire_arrow"
    ),
    against("hand_jagged", 0.15, "`recsys` as torch's lists of tensors", "recsys", LATER, "batchwire_torch"),
]
PYTHON = [
    against("torch_rows", 1.0, "A light `from_indexable`", "vectors", LATER, "batchwire_indexable"),
    against("torch_rows", 0.6, "A light `Map`", "vectors", LATER, "batchwire_map"),
]
FROM_S3 = against("download", 0.7, "`tensors`, a cold epoch from S3", "tensors", FIRST, "batchwire_s3")

CASES = {
    case.name: case
    for case in (
        Case("tabular", [first_epoch("tabular"), cached("tabular")]),
        Case("documents", [first_epoch("documents"), cached("documents")]),
        Case("tokens", [first_epoch("tokens"), near_floor("tokens"), cached("tokens")]),
        Case("tensors", [first_epoch("tensors"), near_floor("tensors"), cached("tensors")]),
        Case("files", [first_epoch("files"), cached("files")]),
        Case("images", [cached("images"), RESIZED], later_s=CUT_S),
        Case("parquet_images", [first_epoch("parquet_images")]),
        Case("image-formats", IMAGE_FORMATS, first_s=CUT_S, later_s=CUT_S),
        Case("token-formats", TOKEN_FORMATS),
        Case("jsonl", [JSONL]),
        Case("spilled", [SPILLED]),
        Case("mix", [mix(2, 0.85), mix(10, 0.75), mix(50, 0.5)], first_s=CUT_S, later_s=CUT_S),
        Case("recsys", RECSYS, first_s=CUT_S, later_s=CUT_S),
        Case("python", PYTHON, first_s=CUT_S, later_s=CUT_S),
        network("tensors", 1.8),
        network("tokens", 1.8),
        network("files"),
        network("tabular"),
        network("images"),
        Case("s3", [FROM_S3], s3=True),
    )
}
HEADLINES = {
    "tabular": "Parquet, 40 numbers a row",
    "documents": "Parquet documents, packed",
    "tokens": "Token rows of 8 KB",
    "tensors": "Tensors of 150 KB",
    "files": "Small npy files",
    "images": "JPEGs, cropped",
    "hub_images": "JPEGs in parquet",
    "photos": "Large photos",
    "views": "Ten views of each image",
}
"""The workloads that lead the tables and the chart, in words for someone who has not met them."""
