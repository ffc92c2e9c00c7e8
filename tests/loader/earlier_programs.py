"""Programs whose rows or values depend on a default that 0.2.0 changed. Any release can import this.

tests/golden/earlier-defaults*.json have what `saved` gave for each under the releases that could run it.
Paths are relative to the folder that `write_files` fills.
"""

import base64
import hashlib
import io
import json
import os
import pickle
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np

from batchwire import Dataset, Loader, Mix, Pack, ops

SHARDS = Path(__file__).parents[1] / "golden" / "shards"
BOTH = ["ids", "labels"]


def write_files(root):
    """Only in formats whose bytes no library's version can change."""
    shutil.copytree(SHARDS, root, dirs_exist_ok=True)

    def path(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    names = ["gap/shard-000", "gap/shard-001", "gap/shard-003", "splits/train-00000-of-00001"]
    for number, name in enumerate([*names, "splits/test-00000-of-00001", "skipped/a", "skipped/_train"]):
        np.save(path(f"{name}.npy"), np.arange(20) + 100 * number)
    for number in range(3):
        np.save(path(f"flat/{number}.npy"), np.arange(107, dtype=np.uint16) + 1000 * number)
    np.save(path("nan.npy"), np.where(np.arange(40) % 3, np.arange(40), np.nan))
    np.save(path("pixels.npy"), np.arange(120, dtype=np.uint8).reshape(40, 3))
    path("classes/dog").mkdir()
    for number in range(30):
        path(f"classes/{('cat', 'fox')[number % 2]}/{number}.jpg").write_bytes(bytes([number]))
    with tarfile.open(path("apart.tar"), "w", format=tarfile.USTAR_FORMAT) as tar:
        for number in range(40):
            member = tarfile.TarInfo(f"{number % 20}.txt")
            member.size = 1
            tar.addfile(member, io.BytesIO(bytes([65 + number])))
    lines = (json.dumps({"labels": list(range(1, 2 + number % 5))}) + "\n" for number in range(40))
    path("labels.jsonl").write_text("".join(lines))
    lines = (json.dumps(dict.fromkeys(BOTH, [number] * (1 + number % 5))) + "\n" for number in range(40))
    path("both.jsonl").write_text("".join(lines))


def raw_behind_a_header():
    from batchwire import Raw

    return Dataset("flat/0.npy", format=Raw("uint16"))


ROWS = {
    "filler": lambda: ("npy", {"batch_size": 2, "world_size": 19}),
    "mix": lambda: (Mix([("npy", 2), ("npy/1.npy", 1)], rows=51), {}),
    "named mix": lambda: (Mix({"a": ("npy", 2), "b": ("npy/1.npy", 1)}, rows=51), {}),
    "remainders": lambda: (Dataset("parquet", pack=Pack("tokens", 7, separator=0)), {}),
    "flat remainders": lambda: (Dataset("flat", pack=Pack("data", 10)), {}),
    "gap": lambda: ("gap", {}),
    "splits": lambda: ("splits", {}),
    "skipped": lambda: ("skipped", {}),
    "overlap": lambda: (["npy/*.npy", "npy/1*"], {}),
    "not NaN": lambda: (Dataset("nan.npy", filter=[("data", "!=", float("nan"))]), {}),
    "empty class": lambda: (Dataset("classes", columns=["label", "data"]), {}),
    "keys apart": lambda: ("apart.tar", {}),
    "raw": lambda: (raw_behind_a_header(), {}),
}
"""Their states and their pickles must go on alike."""

VALUES = {
    "split": lambda: (Dataset("npy").split([3, 1])[0], {}),
    "cut rows": lambda: (Dataset("parquet", ops=[ops.Pad("tokens", 2)]), {}),
    "padded labels": lambda: (Dataset("labels.jsonl", ops=[ops.Pad("labels")]), {}),
    "packed labels": lambda: (Dataset("labels.jsonl", pack=Pack("labels", 6, split=False)), {}),
    "padded together": lambda: (Dataset("both.jsonl", ops=[ops.Pad(BOTH, value=99)]), {}),
    "cropped together": lambda: (Dataset("both.jsonl", ops=[ops.Crop(BOTH, 4, out_of_bounds="pad")]), {}),
    "packed together": lambda: (Dataset("both.jsonl", pack=Pack(BOTH, 6, split=False, pad=99)), {}),
    "unscaled": lambda: (Dataset("pixels.npy", ops=[ops.Normalize("data", [0.4, 0.5, 0.6], 0.25)]), {}),
}
"""A state does not hold these choices, but a pickle does."""


def loader_for(name):
    data, options = (ROWS | VALUES)[name]()
    with mock.patch.object(os, "getcwd", lambda: "."):  # so that its pickle reads wherever it is loaded
        return Loader(data, **{"batch_size": 2, "shuffle": True, "rank": 1, "world_size": 2} | options)


def rest_of(loader):
    """The row numbers of the batches up to epoch 2, and a hash of their values."""
    batches = list(loader.repeat(2))
    values = [[batch[name][batch.valid].tolist() for name in batch] for batch in batches]
    rows = "|".join(" ".join(map(str, batch.index)) for batch in batches)
    return {"rows": rows, "values": hashlib.sha256(repr(values).encode()).hexdigest()}


def saved(name):
    with loader_for(name) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        state, pickled = loader.state_dict(), pickle.dumps(loader)
        loader.load_state_dict(state)
        return {"state": state, "pickle": base64.b64encode(pickled).decode(), "rest": rest_of(loader)}
