"""Users' programs, as a table. Both versions import this, so it uses only what the first release offers."""

import datetime as dt
import random
from dataclasses import dataclass

import numpy as np

from batchwire import Dataset, Loader, Mix, Pack, Shuffle, ops, worker_info


@dataclass
class Program:
    data: object
    options: dict

    def loader(self, server, **changes):
        return Loader(self.data, server=server, **(self.options | changes))


def program(data, **options):
    defaults = {"seed": 7} if "batch_sampler" in options else {"seed": 7, "batch_size": 8, "shuffle": True}
    return Program(data, defaults | options)


def served(root):
    """What any server can run, over the files under `root`."""

    def data(name, *steps, **options):
        return Dataset(f"{root}/{name}", ops=steps, **options)

    def image(**options):
        return program(data("photos", ops.Image("data", **options)))

    npy, windows = data("npy"), Shuffle(block_rows=4, window_rows=32)
    noon = dt.datetime(2024, 1, 3, 12, tzinfo=dt.UTC)
    either = [
        [("lang", "in", ["fr", None]), ("score", ">", 0.3)],
        [("when", ">=", noon), ("count", "!=", 70)],
    ]
    crop = ops.Crop(["volume", "mask"], (3, 4))
    three = [(npy, 0.5), (data("npy/1.npy"), 0.3), (data("npy/[02].npy", ops.Normalize("data", 1, 2)), 0.2)]
    sampler = [[(7 * step + row**2) % 81 for row in range(1 + step % 5)] for step in range(12)]
    return {
        # Formats and sources
        "npy": program(npy),
        "bare list of paths": program([f"{root}/npy/2.npy", f"{root}/npy/0.npy"]),
        "structured npy": program(data("records")),
        "fortran npy": program(data("fortran")),
        "large rows": program(data("large", ops.Crop("data", (5, 5)))),
        "default blocks": program(data("blocks", ops.Crop("data", (2,))), batch_size=500),
        "parallel arrays": program({"x": f"{root}/npy/*.npy", "y": f"{root}/fortran/*.npy"}),
        "npy-files": program(data("scans", ops.Pad("data"), format="npy-files")),
        "npz": program(data("npz")),
        "deflated npz": program(data("deflated", columns=["a", "volume"])),
        "parquet": program(data("table")),
        "hive partitions": program(data("hive", filter=[("year", ">", 2020)])),
        "recordio": program(data("photos")),
        "recordio with no index": program(data("boxes", ops.Ragged("label"))),
        "recordio-raw": program(data("boxes", format="recordio-raw")),
        "insightface": program(data("faces"), batch_size=2),
        # Filter and pack
        "filter": program(data("table", columns=["id", "box"], filter=either), shuffle=windows),
        "filtered npz": program(data("npz", filter=[("a", "not in", [3, 30]), ("b", "<", 33.3)])),
        "packed npy": program(data("tokens", pack=Pack("data", 9, stride=8))),
        "packed parquet": program(
            data("table", filter=[("lang", "==", "en")], pack=Pack("tokens", 5, separator=0)), batch_size=4
        ),
        # Ops
        "random crop": program(data("npz", crop)),
        "padded crop": program(
            data("npz", ops.Crop("volume", (9,), axes=(-1,), start="center", out_of_bounds="pad"))
        ),
        "numbers": program(
            data("npz", ops.Stack(["a", "b"], "ab"), ops.Cast("ab", "bfloat16"), ops.Rename("mask", "m"))
        ),
        "nulls": program(data("table", ops.Nullable("count"), ops.FillNull("lang", "?"), ops.Array("cell"))),
        "lists": program(data("table", ops.Pad("tokens", 8, value=-1), ops.Ragged("vector"))),
        "reinterpret": program(data("bfloat16", ops.Reinterpret("data", "bfloat16"))),
        "whole images": image(),
        "centred images": image(resize=20, size=16, crop="center", mode="L", antialias=False),
        "random images": image(size=(16, 20), crop="random", flip=True, mode="BGR"),
        "imagenet": program(
            data(
                "photos",
                ops.Image("data", size=16, crop="random_resized", flip=True, layout="CHW"),
                ops.Normalize("data", mean=[123.7, 116.3, 103.5], std=[58.4, 57.1, 57.4]),
                ops.Cast("label", "int64"),
            )
        ),
        "bad rows": program(data("damaged", ops.Image("data", size=8), on_error="fill"), batch_size=3),
        # Order and ranks
        "unshuffled": program(npy, shuffle=False, rank=1, world_size=2, batch_size=7),
        "windows": program(npy, shuffle=windows, rank=2, world_size=3, batch_size=4),
        "lanes": program(npy, shuffle=windows, rank=1, world_size=2, lanes=4, seed=2**64 - 1, batch_size=7),
        "levelling filler": program(npy, rank=3, world_size=4, batch_size=4),
        "drop_last": program(npy, drop_last=True, rank=0, world_size=2),
        "pad_last": program(data("npz", crop), pad_last=True, rank=1, world_size=2),
        "batches_per_step": program(npy, batch_size=4, batches_per_step=3),
        "single rows": program(data("records/2.npy"), batch_size=None),
        "mix": program(Mix(three[:2]), meta_columns=True),
        "mix of three": program(Mix(three, rows=130), shuffle=windows, rank=1, world_size=2),
        "sampler": program(data("npz", crop), batch_sampler=sampler),
        # Arrow output
        "arrow": program(data("table"), output="arrow", meta_columns=True),
        "arrow tensors": program(data("npz", crop), output="arrow", pad_last=True),
    }


def named():
    """What needs the config file."""
    narrowed = Dataset(
        "english", columns=["id", "tokens"], filter=[("id", ">", 9)], ops=[ops.Cast("id", "float32")]
    )
    return {
        "named": program("english"),
        "named and narrowed": program(narrowed, batch_size=4),
        "named pack": program("packed"),
        "named arrays": program("pairs"),
        "named images": program("photos"),
        "named mix": program(Mix([("english", 2), (Dataset("english", filter=[("id", "<", 40)]), 1)])),
        "registered indexable": program("squares"),
        "registered iterable": program("counting", shuffle=False),
        "registered map": program(
            Dataset("pairs", columns=["x"], ops=[ops.Rename("x", "data"), ops.Map("jitter")])
        ),
    }


def python(root):
    """What only the embedded server runs. Local classes are pickled by value, as a script's are."""

    class Noisy:
        def __len__(self):
            return 45

        def __getitem__(self, number):
            return np.random.random(2), random.random(), f"row {number}", {"sides": [1.5] * (1 + number % 3)}

    class Shares:
        def __iter__(self):
            info = worker_info()
            for number in range(
                info.rank * info.num_workers + info.id, 70, info.world_size * info.num_workers
            ):
                yield {"number": number, "epoch": info.epoch, "draw": np.random.random()}

    jitter = ops.Map(lambda row, rng: {**row, "data": row["data"] + rng.normal() + np.random.random()})
    return {
        "indexable": program(Dataset.from_indexable(Noisy(), workers=1)),
        "iterable": program(Dataset.from_iterable(Shares(), workers=2), shuffle=False, rank=1, world_size=2),
        "map": program(Dataset(f"{root}/npy", ops=[jitter])),
    }


def find(root, name):
    return (served(root) | named() | python(root))[name]


SERVED = [*served("/"), *named()]
PYTHON = list(python("/"))
STREAMS = ["registered iterable", "iterable"]
"""These have no state, and cannot fail over."""
CHANGED = ("mix", "levelling filler", "packed parquet", "named pack")
"""Words in the names of the programs that CHANGELOG.md gives other batches. Their states must keep the
old."""
