"""The kinds of dataset that a history draws from. To add one, write a class and list it in `KINDS`.

Every value is a function of its row's id, so a batch can be checked with no reader of ours.
"""

# ruff: noqa: RUF012 (the classes' dicts are constants)

import io

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import Batching
from tests.support import recordio, writers

WIDTH = 256


def values_of(ids):
    return (np.asarray(ids)[:, None] * WIDTH + np.arange(WIDTH)).astype(np.int32)


class Kind:
    suffix = ""
    options = {}
    """Its `Dataset` arguments, spelled as in a config file."""
    edit = {}
    """Arguments that an operator might change, each of which changes the batches."""
    balance = None
    """A column by which its jobs' shuffles are weighted, so that rows repeat."""
    batching = None
    """What its jobs have in place of a batch size."""

    def write(self, path, ids):
        """Writes one shard."""
        raise NotImplementedError

    def rows(self, ids):
        """The rows that the dataset makes of that shard, each as whatever `check` needs to know of it."""
        return list(ids)

    def chosen(self, rows):
        """What its `choose` leaves of all the shards' rows."""
        return rows

    def check(self, columns, rows):
        """Asserts that a batch's columns hold these rows."""
        raise NotImplementedError


class Npy(Kind):
    suffix = ".npy"
    edit = {"ops": [{"op": "Reinterpret", "column": "data", "dtype": "float32"}]}

    def write(self, path, ids):
        np.save(path, values_of(ids))

    def check(self, columns, rows):
        np.testing.assert_array_equal(columns["data"], values_of(rows), strict=True)


class RandomCrop(Npy):
    options = {"ops": [{"op": "Crop", "columns": ["data"], "shape": [16]}]}
    edit = {"ops": [{"op": "Crop", "columns": ["data"], "shape": [16], "start": "center"}]}

    def check(self, columns, rows):
        starts = columns["data"][:, :1] % WIDTH
        expected = np.take_along_axis(values_of(rows), starts + np.arange(16), axis=1)
        np.testing.assert_array_equal(columns["data"], expected, strict=True)


class Npz(Kind):
    suffix = ".npz"
    edit = {"columns": ["x"]}

    def write(self, path, ids):
        save = np.savez_compressed if len(ids) % 2 else np.savez
        save(path, x=values_of(ids), y=ids / 2)

    def check(self, columns, rows):
        np.testing.assert_array_equal(columns["x"], values_of(rows), strict=True)
        np.testing.assert_array_equal(columns["y"], np.array(rows) / 2, strict=True)


class FilteredParquet(Kind):
    suffix = ".parquet"
    options = {"columns": ["name", "x"], "filter": [["third", "!=", 0]]}
    edit = {"filter": [["third", "!=", 1]]}

    def write(self, path, ids):
        x = pa.FixedSizeListArray.from_arrays(values_of(ids).ravel(), WIDTH)
        table = pa.table({"third": ids % 3, "name": [f"row {id}" for id in ids], "x": x})
        table = table.append_column("episode", [ids // 10]).append_column("length", [ids % 7])
        pq.write_table(table, path, row_group_size=16)

    def rows(self, ids):
        return [id for id in ids if id % 3]

    def check(self, columns, rows):
        assert columns["name"].tolist() == [f"row {id}" for id in rows]
        np.testing.assert_array_equal(columns["x"], values_of(rows), strict=True)


class Contexts(FilteredParquet):
    """An episode is ten ids, so episodes run across row groups and shards."""

    options = {"columns": ["name", "x"], "context": {"offsets": {"x": [-2, 0]}, "by": "episode"}}
    edit = {"context": {"offsets": {"x": [0, -2]}, "by": "episode"}}

    def rows(self, ids):
        return [id for id in ids if id % 10 >= 2]

    def check(self, columns, rows):
        assert columns["name"].tolist() == [f"row {id}" for id in rows]
        expected = np.stack([values_of(np.array(rows) - 2), values_of(rows)], axis=1)
        np.testing.assert_array_equal(columns["x"], expected, strict=True)


class Budgeted(FilteredParquet):
    batching = Batching(budget=24, length="length", same="third")
    options = {"columns": ["name", "x", "length", "third"]}
    edit = {"filter": [["third", "!=", 1]]}

    def rows(self, ids):
        return list(ids)

    def check(self, columns, rows):
        super().check(columns, rows)
        assert len({id % 3 for id in rows}) == 1
        assert len(rows) * max(id % 7 for id in rows) <= 24


class PackedParquet(Kind):
    suffix = ".parquet"
    options = {"pack": {"column": "tokens", "length": 33, "stride": 32, "separator": -1, "remainder": "drop"}}
    edit = {"pack": options["pack"] | {"separator": -2}}

    def documents(self, ids):
        return [values[: id % 61] for id, values in zip(ids, values_of(ids), strict=True)]

    def write(self, path, ids):
        tokens = pa.array(self.documents(ids), pa.list_(pa.int32()))
        pq.write_table(pa.table({"tokens": tokens}), path, row_group_size=16)

    def rows(self, ids):
        tokens = [token for document in self.documents(ids) for token in (*document.tolist(), -1)]
        return [tokens[start : start + 33] for start in range(0, len(tokens) - 32, 32)]

    def check(self, columns, rows):
        np.testing.assert_array_equal(columns["tokens"], np.array(rows, np.int32), strict=True)


class Records(Kind):
    suffix = ".rec"
    edit = {"format": "recordio-raw"}

    def payload(self, id):
        return values_of([id])[0, : id % WIDTH].tobytes() + recordio.MAGIC * (id % 2)

    def write(self, path, ids):
        recordio.write_records(path, [recordio.pack(id % 10, id, self.payload(id)) for id in ids.tolist()])

    def check(self, columns, rows):
        assert columns["id"].tolist() == rows
        assert columns["label"].tolist() == [id % 10 for id in rows]
        self.check_payloads(columns["data"], rows)

    def check_payloads(self, payloads, rows):
        assert payloads.tolist() == [self.payload(id) for id in rows]


class FlippedImages(Records):
    options = {"ops": [{"op": "Image", "column": "data", "size": 12, "crop": "center", "flip": True}]}
    edit = {"ops": [{"op": "Image", "column": "data", "size": 12, "crop": "center"}]}

    def pixels(self, id):
        return np.random.default_rng(id).integers(0, 256, (16, 16, 3), np.uint8)

    def payload(self, id):
        PIL.Image.fromarray(self.pixels(id)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def check_payloads(self, payloads, rows):
        for image, id in zip(payloads, rows, strict=True):
            middle = self.pixels(id)[2:14, 2:14]
            assert np.array_equal(image, middle) or np.array_equal(image, middle[:, ::-1])


class SelectedRaw(Npy):
    suffix = ".bin"
    options = {"format": {"dtype": "int32", "shape": [WIDTH]}, "choose": [{"start": 3, "step": 2}]}
    edit = {"choose": [{"start": 2, "step": 2}]}

    def write(self, path, ids):
        values_of(ids).tofile(path)

    def chosen(self, rows):
        return rows[3::2]


class PackedMegatron(PackedParquet):
    suffix = ".bin"

    def write(self, path, ids):
        writers.write_megatron(path, self.documents(ids), "int32")


class WholeDocuments(Kind):
    """Documents of one length, so that each row has the next two."""

    suffix = ".arrow"
    options = {"pack": {"column": ["ids", "labels"], "length": 21, "split": False, "segments": "segments"}}
    edit = {"pack": options["pack"] | {"pad": -1}}

    def write(self, path, ids):
        tokens = values_of(ids)[:, :8]
        writers.write_arrow(path, pa.table({"ids": list(tokens), "labels": list(-tokens)}), rows=16)

    def rows(self, ids):
        return [ids[start : start + 2] for start in range(0, len(ids), 2)]

    def check(self, columns, rows):
        for place, pair in enumerate(rows):
            tokens, padding = values_of(pair)[:, :8].ravel().tolist(), [0] * (21 - 8 * len(pair))
            assert columns["ids"][place].tolist() == tokens + padding
            assert (-columns["labels"][place]).tolist() == tokens + [100] * len(padding)
            assert columns["segments"][place].tolist() == [1 + n // 8 for n in range(len(tokens))] + padding


class BalancedLines(Kind):
    suffix, balance = ".jsonl", "rare"
    edit = {"columns": ["rare", "text"]}

    def write(self, path, ids):
        writers.write_jsonl(
            path, [{"id": id, "rare": not id % 3, "text": f"row {id}"} for id in ids.tolist()]
        )

    def check(self, columns, rows):
        assert columns["id"].tolist() == rows
        assert columns["text"].tolist() == [f"row {id}" for id in rows]


class Tars(Kind):
    suffix = ".tar"
    edit = {"columns": ["cls"]}

    def write(self, path, ids):
        writers.write_tar(path, [{"__key__": id, "cls": id, "bin": values_of([id]).tobytes()} for id in ids])

    def check(self, columns, rows):
        assert columns["cls"].tolist() == rows
        assert columns["bin"].tolist() == [values.tobytes() for values in values_of(rows)]


class Examples(Tars):
    suffix = ".tfrecord"

    def write(self, path, ids):
        writers.write_tfrecord(
            path, [{"cls": [id], "bin": [values_of([id]).tobytes()]} for id in ids.tolist()]
        )


KINDS = [Npy(), RandomCrop(), Npz(), FilteredParquet(), PackedParquet(), Records(), FlippedImages()]
KINDS += [SelectedRaw(), PackedMegatron(), WholeDocuments(), BalancedLines(), Tars(), Examples()]
KINDS += [Contexts(), Budgeted()]
