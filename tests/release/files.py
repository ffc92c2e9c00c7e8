"""The shards and the config file that both versions read."""

import datetime as dt
import decimal
import io

import ml_dtypes
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.recordio import pack, write_records

SIZES = (23, 41, 17)
TOKEN = "release-test-token"

CONFIG = """
allow = [".", "s3://data"]
memory = "256M"
threads = 2

[datasets.english]
source = ["table"]
format = "parquet"
columns = ["id", "score", "tokens"]
filter = [["lang", "==", "en"]]
ops = [{op = "Pad", column = "tokens", length = 8, value = -1}]
on_error = "raise"

[datasets.packed]
source = "table"
pack = {column = "tokens", length = 9, stride = 8, separator = 0}

[datasets.pairs]
source = {x = "npy/*.npy", y = "records/*.npy"}

[datasets.photos]
source = "photos"
ops = [{op = "Image", column = "data", size = 12, crop = "random_resized", flip = true}]

[datasets.squares]
indexable = "squares:Squares"
arguments = {rows = 50}
workers = 1

[datasets.counting]
iterable = "squares:Counting"
workers = 1

[maps.jitter]
function = "squares:jitter"
arguments = {strength = 0.5}
workers = 1
"""

REGISTERED_CODE = """
import numpy as np

class Squares:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, number):
        return {"square": number**2, "noise": np.random.random(2)}

class Counting:
    def __iter__(self):
        return iter(range(30))

def jitter(row, rng, strength):
    return {"data": row["data"] + strength * rng.random()}
"""


def write_files(root):
    rng = np.random.default_rng(0)

    def path(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    for shard, size in enumerate(SIZES):
        ids = np.arange(size) + sum(SIZES[:shard])
        volumes = rng.integers(0, 99, (size, 6, 7), np.int16)
        np.save(path(f"npy/{shard}.npy"), rng.random((size, 3), np.float32))
        np.save(path(f"fortran/{shard}.npy"), np.asfortranarray(volumes.astype(">i4")))
        np.save(path(f"large/{shard}.npy"), rng.integers(0, 256, (size, 200, 170), np.uint8))
        np.save(path(f"tokens/{shard}.npy"), rng.integers(1, 5000, size * 11, np.uint16))
        np.save(path(f"bfloat16/{shard}.npy"), rng.random((size, 2)).astype(ml_dtypes.bfloat16))
        fields = [("id", "i8"), ("name", "U5"), ("point", "f4", 2), ("day", "M8[D]")]
        np.save(path(f"records/{shard}.npy"), np.array([(i, f"é{i}", (i, -i), int(i)) for i in ids], fields))
        np.savez(path(f"npz/{shard}.npz"), volume=volumes, mask=volumes > 50, a=ids, b=ids / 2)
        np.savez_compressed(path(f"deflated/{shard}.npz"), volume=volumes, a=ids)
        pq.write_table(_table(ids, rng), path(f"table/{shard}.parquet"), row_group_size=8)
        pq.write_table(pa.table({"id": ids}), path(f"hive/year={2020 + shard}/0.parquet"))
        photos = [pack(i % 7, i, _photo(rng, "PNG" if i % 5 == 0 else "JPEG")) for i in ids]
        write_records(path(f"photos/{shard}.rec"), photos)
        boxes = [pack(rng.random(1 + i % 4), i, rng.bytes(i)) for i in ids]
        write_records(path(f"boxes/{shard}.rec"), boxes, index=False)
    for number in range(20):
        np.save(path(f"scans/{number}.npy"), rng.random((1 + number % 5, 2)))
    for shard in range(3):  # enough bytes for the default shuffle to have several blocks
        np.save(path(f"blocks/{shard}.npy"), rng.integers(0, 256, (1500, 1000), np.uint8))
    damaged = [pack(0, i, b"not a photo" if i % 6 == 4 else _photo(rng, "JPEG")) for i in range(20)]
    write_records(path("damaged/0.rec"), damaged)
    faces = [pack([i // 4, 0], i, _photo(rng, "JPEG")) for i in range(12)]
    identities = [pack([1 + 4 * i, 5 + 4 * i], 13 + i, b"") for i in range(3)]
    write_records(path("faces/train.rec"), [pack([13, 16], 0, b""), *faces, *identities])
    path("server.toml").write_text(CONFIG)
    path("squares.py").write_text(REGISTERED_CODE)
    path("token").write_text(TOKEN)


def _table(ids, rng):
    ids = ids.tolist()
    noon = dt.datetime(2024, 1, 1, 12, tzinfo=dt.UTC)
    return pa.table(
        {
            "id": ids,
            "lang": pa.array([("en", "fr", "en", None)[i % 4] for i in ids]).dictionary_encode(),
            "score": rng.random(len(ids), np.float32),
            "count": pa.array([i if i % 3 else None for i in ids], pa.int32()),
            "flag": [i % 2 == 0 for i in ids],
            "tokens": pa.array([rng.integers(1, 999, i % 9) for i in ids], pa.list_(pa.int32())),
            "vector": pa.array([[i, i / 3] for i in ids], pa.list_(pa.float32(), 2)),
            "when": [noon + dt.timedelta(hours=i) for i in ids],
            "price": pa.array([decimal.Decimal(i) / 4 for i in ids], pa.decimal128(9, 2)),
            "box": [{"name": f"box {i}", "sides": [i, i + 1]} for i in ids],
            "cell": [_saved(rng.random((2, 2))) for _ in ids],
        }
    )


def _saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _photo(rng, format):
    coarse = PIL.Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
    coarse.resize(rng.integers(24, 60, 2).tolist()).save(file := io.BytesIO(), format)
    return file.getvalue()
