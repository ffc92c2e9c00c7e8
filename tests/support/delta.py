"""Adds to a Delta log what Spark writes and the deltalake library does not, following Delta's PROTOCOL.md."""

import json
import struct
import uuid
import zlib

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
FEATURES = ["deletionVectors", "columnMapping", "v2Checkpoint"]


def z85(data):
    words = np.frombuffer(data + bytes(-len(data) % 4), ">u4").tolist()
    return "".join(_Z85[word // 85**power % 85] for word in words for power in range(4, -1, -1))


def roaring(rows):
    """A RoaringBitmapArray, with whichever kind of container is the smallest."""
    rows, buckets = np.array(sorted(rows), np.int64), []
    for high in np.unique(rows >> 32):
        own, heads, bodies, has_runs = rows[rows >> 32 == high] & 0xFFFFFFFF, b"", [], []
        for key in np.unique(own >> 16):
            low = own[own >> 16 == key] & 0xFFFF
            runs = np.split(low, np.flatnonzero(np.diff(low) > 1) + 1)
            as_runs = np.array([len(runs), *(n for run in runs for n in (run[0], len(run) - 1))], "<u2")
            bits = np.packbits(np.isin(np.arange(1 << 16), low), bitorder="little")
            plain = low.astype("<u2") if len(low) <= 4096 else bits
            has_runs.append(as_runs.nbytes < plain.nbytes)
            bodies.append((as_runs if has_runs[-1] else plain).tobytes())
            heads += struct.pack("<HH", key, len(low) - 1)
        head = struct.pack("<II", 12346, len(bodies))
        if any(has_runs):
            head = struct.pack("<HH", 12347, len(bodies) - 1) + bytes(
                np.packbits(has_runs, bitorder="little")
            )
        head += heads
        if not any(has_runs) or len(bodies) >= 4:
            head += np.cumsum([len(head) + 4 * len(bodies), *map(len, bodies[:-1])]).astype("<u4").tobytes()
        buckets.append(struct.pack("<I", high) + head + b"".join(bodies))
    return struct.pack("<IQ", 1681511377, len(buckets)) + b"".join(buckets)


def kernel_rows(path):
    """The library's own reading of the table, by `id`."""
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(path)).execute("select * from t")
    return sorted(pa.table(query.read_all()).to_pylist(), key=lambda row: row["id"])


class Log:
    """The log of a table that the library has begun."""

    def __init__(self, path):
        self.path, self.folder = path, path / "_delta_log"
        self.adds, self.version = {}, -1
        for file in sorted(self.folder.glob("?" * 20 + ".json")):
            self._apply(list(map(json.loads, file.read_text().splitlines())))

    def _apply(self, actions):
        self.version += 1
        for action in actions:
            if "remove" in action:
                del self.adds[action["remove"]["path"]]
            if "add" in action:
                self.adds[action["add"]["path"]] = action["add"]
            if "metaData" in action:
                self.metadata = action["metaData"]

    def commit(self, *actions, features=FEATURES):
        self.protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
        self.protocol |= {"readerFeatures": features, "writerFeatures": features}
        self._apply(actions := [{"protocol": self.protocol}, *actions])
        (self.folder / f"{self.version:020}.json").write_text("\n".join(map(json.dumps, actions)))

    def delete(self, rows, storage="u", prefix=""):
        """Gives each file a vector of these rows, in place of any before. They share one file."""
        name, stored, actions = uuid.uuid4(), b"\1", []
        file = self.path / prefix / f"deletion_vector_{name}.bin"
        for path, add in self.adds.items():
            data = roaring(rows)
            texts = {"i": z85(data), "u": prefix + z85(name.bytes), "p": file.as_uri()}
            vector = {"storageType": storage, "pathOrInlineDv": texts[storage]}
            vector |= {"sizeInBytes": len(data), "cardinality": len(rows)}
            vector |= {} if storage == "i" else {"offset": len(stored)}
            stored += struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))
            remove = {"path": path, "dataChange": True, "deletionVector": add.get("deletionVector")}
            actions += [{"remove": remove}, {"add": add | {"deletionVector": vector}}]
        if storage != "i":
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(stored)
        self.commit(*actions)
        return file

    def alter(self, change, **metadata):
        """`change` edits the list of the schema's fields."""
        schema = json.loads(self.metadata["schemaString"])
        change(schema["fields"])
        self.commit({"metaData": self.metadata | {"schemaString": json.dumps(schema)} | metadata})

    def checkpoint(self, name, *, sidecar=True, sidecar_folder=""):
        """A v2 checkpoint, whose name ends with `name`. The commits before it are removed."""
        text, number = pa.string(), pa.int64()
        texts, pairs = pa.list_(text), pa.map_(text, text)
        versions = {"minReaderVersion": pa.int32(), "minWriterVersion": pa.int32()}
        vector = {"storageType": text, "pathOrInlineDv": text, "offset": pa.int32()}
        vector |= {"sizeInBytes": pa.int32(), "cardinality": number}
        kinds = {
            "checkpointMetadata": {"version": number},
            "protocol": versions | {"readerFeatures": texts, "writerFeatures": texts},
            "metaData": {"id": text, "format": pa.struct({"provider": text, "options": pairs})}
            | {"schemaString": text, "partitionColumns": texts, "configuration": pairs},
            "add": {"path": text, "partitionValues": pairs, "size": number, "modificationTime": number}
            | {"dataChange": pa.bool_(), "stats": text, "deletionVector": pa.struct(vector)},
            "sidecar": {"path": text, "sizeInBytes": number, "modificationTime": number},
        }

        def write(actions, path):
            if path.suffix == ".json":
                path.write_text("\n".join(map(json.dumps, actions)))
            else:
                schema = pa.schema({kind: pa.struct(fields) for kind, fields in kinds.items()})
                pq.write_table(pa.Table.from_pylist(actions, schema), path)

        files = [{"add": add} for add in self.adds.values()]
        if sidecar:
            (self.folder / "_sidecars").mkdir(exist_ok=True)
            write(files, path := self.folder / "_sidecars" / f"{uuid.uuid4()}.parquet")
            about = {"sizeInBytes": path.stat().st_size, "modificationTime": 0}
            files = [{"sidecar": {"path": sidecar_folder + path.name} | about}]
        head = {"checkpointMetadata": {"version": self.version}, "protocol": self.protocol}
        actions = [{kind: action} for kind, action in (head | {"metaData": self.metadata}).items()]
        write(actions + files, self.folder / f"{self.version:020}.checkpoint.{name}")
        for version in range(self.version):
            (self.folder / f"{version:020}.json").unlink(missing_ok=True)
