"""A folder of shards, on disk or on S3, that a history may add to and damage."""

import json
import shutil
import time

import numpy as np

from batchwire import Context, Dataset, Pack, Raw, ops


class Folder:
    """Beside it lies a calm copy, always on disk and never changed, for the undisturbed run to read."""

    def __init__(self, name, kind, root, bucket, *, first_id, named):
        """`bucket` is None for a folder on disk. Jobs open a `named` one by its name in the config."""
        self.name, self.kind, self.named = name, kind, named
        self.options = dict(kind.options)
        self.rows = []
        """What `kind.rows` says of the first shards, which are the job's snapshot."""
        self._path, self._calm_path, self._bucket = root / name, root / "calm" / name, bucket
        self._source = f"{bucket.uri}/{name}" if bucket else str(self._path)
        self._next_id, self._sizes, self._created = first_id, {}, 0.0

    def create(self, sizes):
        self._path.mkdir()
        for number, size in enumerate(sizes):
            self.rows += self.kind.rows(self._write(f"part-{number}", size))
        self.rows = self.kind.chosen(self.rows)
        shutil.copytree(self._path, self._calm_path)
        self._created = time.monotonic()

    def grow(self, dice):
        """Adds a shard that sorts before, among or after the others."""
        if self._bucket:  # a snapshot is promised only against newer files, and S3's times are whole seconds
            time.sleep(max(0, self._created + 1.1 - time.monotonic()))
        self._write(f"{dice.choice(['a', 'part-0', 'z'])}-{self._next_id}", 40)

    def rewrite(self):
        """Gives the first shard as many rows as it had, with other values."""
        self._write("part-0", self._sizes["part-0"])

    def dataset(self):
        return Dataset(self.name) if self.named else _dataset(self._source, self.kind.options)

    def calm_dataset(self):
        return _dataset(self._calm_path, self.kind.options)

    def config(self):
        keys = {"source": self._source, **self.options}
        return f"datasets.{self.name} = {_toml(keys)}\n" if self.named else ""

    def _write(self, stem, size):
        ids = np.arange(self._next_id, self._next_id + size)
        self._next_id, self._sizes[stem] = self._next_id + size, size
        self.kind.write(self._path / f"{stem}{self.kind.suffix}", ids)
        if self._bucket:
            for path in self._path.glob(f"{stem}.*"):
                self._bucket.put(path, f"{self.name}/{path.name}")
        return ids


def _dataset(source, options):
    options = dict(options)
    if "pack" in options:
        options["pack"] = Pack(**options["pack"])
    if "context" in options:
        options["context"] = Context(**options["context"])
    steps = [dict(step) for step in options.pop("ops", [])]
    if isinstance(options.get("format"), dict):
        options["format"] = Raw(**options["format"])
    slices = options.pop("choose", [])
    data = Dataset(source, ops=[getattr(ops, step.pop("op"))(**step) for step in steps], **options)
    for each in slices:
        data = data.select(slice(each["start"], None, each["step"]))
    return data


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value)
