"""Folders made from a list of names, in which each shard has one row: its place in the list."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support import recordio, writers
from tests.support.reading import read_table


def _save(path, number):
    with path.open("wb") as file:
        np.save(file, np.array([number]))


def _picture(path, number):
    Image.new("L", (1, 1), number).save(path, "PNG")


def _megatron(path, number):
    tokens = writers.write_megatron(path.with_name("new"), [[number]])
    tokens.with_suffix(".idx").rename(path.with_suffix(".idx"))
    tokens.rename(path)


_WRITERS = {
    "parquet": lambda path, n: pq.write_table(pa.table({"x": [n]}), path),
    "npy": _save,
    "npz": lambda path, n: np.savez(path, x=[n]),
    "jsonl": lambda path, n: path.write_text(f'{{"x": {n}}}\n'),
    "tar": lambda path, n: writers.write_tar(path, [{"__key__": "k", "cls": n}]),
    "arrow": lambda path, n: writers.write_arrow(path, pa.table({"x": [n]})),
    "tfrecord": lambda path, n: writers.write_tfrecord(path, [{"x": [n]}]),
    "rec": lambda path, n: recordio.write_records(path, [recordio.pack(0, n, b"payload")]),
    "bin": _megatron,
    "llmc": lambda path, n: writers.write_llmc(path, [n]),
    "raw": lambda path, n: np.array([n], "<u2").tofile(path),
    "jpg": _picture,
    "png": _picture,
    "json": lambda path, n: path.write_text("{}"),
    "table": lambda path, n: path.write_text(f"x\n{n}\n"),
    "text": lambda path, n: path.write_text("unread"),
}


def fill(folder, names):
    """A file holds what its extension says, or what follows a colon: `000000_0:parquet`. + is a space."""
    for number, word in enumerate(names.split()):
        name, _, kind = word.replace("+", " ").partition(":")
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        plain = path.with_name("plain") if name.endswith(".gz") else path
        _WRITERS.get(kind or name.removesuffix(".gz").rpartition(".")[2], _WRITERS["text"])(plain, number)
        if plain != path:
            path.write_bytes(gzip.compress(plain.read_bytes()))
            plain.unlink()
    return folder


def numbers_in(data, server):
    """The numbers that `fill` gave to the files that are read, in the dataset's order."""

    def number(row):
        value = next(row[name] for name in ("x", "cls", "id", "tokens", "data") if name in row)
        if isinstance(value, bytes):
            return Image.open(io.BytesIO(value)).getpixel((0, 0))
        return value[0] if isinstance(value, list) else value

    return list(map(number, read_table(data, 100, server=server)))
