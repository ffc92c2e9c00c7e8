"""The tf.data service: the other loader that sends batches over gRPC.

Its servers listen on every interface, so it runs only in a network namespace of its own.
"""

import socket
import sys

import numpy as np
import tensorflow as tf
from tensorflow.python.data.experimental.ops import data_service_ops

from benchmarks import by_hand
from benchmarks.harness import child, made

Dataset, experimental = tf.data.Dataset, tf.data.experimental.service
PARALLEL = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}


def shuffled(items):
    return Dataset.from_tensor_slices(items).shuffle(len(items))


def arrays(w):
    def decode(raw):
        return tf.reshape(tf.io.decode_raw(raw, w.dtype), (w.batch, *w.shape))

    def records(path):
        return tf.data.FixedLengthRecordDataset(path, w.row_bytes, by_hand.NPY_HEADER_BYTES)

    def whole(path):
        return tf.strings.substr(tf.io.read_file(path), by_hand.NPY_HEADER_BYTES, w.row_bytes)

    if w.data == "files":
        rows = shuffled(w.paths).map(whole, **PARALLEL)
    else:  # it has no random access, so a buffer holds an eighth of the rows
        rows = shuffled(w.paths).interleave(records, cycle_length=w.shards).shuffle(w.rows // 8)
    return rows.repeat().batch(w.batch).map(decode, **PARALLEL)


def tables(w):
    """It cannot read parquet, so it is given raw matrices, converted beforehand."""

    def convert(folder):
        for shard, path in enumerate(w.paths):
            columns = by_hand.table_columns(path, threads=True)
            for number, group in enumerate(by_hand.TABLE_GROUPS):
                np.stack(columns[group], 1).tofile(folder / f"{shard}-{number}")

    def load(stem):
        raw = (tf.io.read_file(stem + f"-{number}") for number in range(3))
        types = tf.int32, tf.float32, tf.int64
        return tuple(
            tf.reshape(tf.io.decode_raw(r, t), (w.shard_rows, -1)) for r, t in zip(raw, types, strict=True)
        )

    def batches(*matrices):
        order = Dataset.from_tensor_slices(
            tf.reshape(tf.random.shuffle(tf.range(w.shard_rows)), (-1, w.batch))
        )
        return order.map(lambda rows: tuple(tf.gather(matrix, rows) for matrix in matrices))

    folder = made("tabular-for-tfdata", convert)
    files = shuffled([str(folder / str(shard)) for shard in range(w.shards)]).map(load, **PARALLEL)
    return files.cache().shuffle(w.shards).flat_map(batches).repeat()


def images(w):
    def convert(folder):
        jpegs = iter(by_hand.jpegs(w))
        for shard in range(w.shards):
            with tf.io.TFRecordWriter(str(folder / str(shard))) as writer:
                for _ in range(w.shard_rows):
                    writer.write(next(jpegs).tobytes())

    def crop(jpeg):
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(jpeg),
            tf.constant([[[0.0, 0.0, 1.0, 1.0]]]),
            min_object_covered=0,
            aspect_ratio_range=(0.75, 4 / 3),
            area_range=(0.08, 1),
        )
        pixels = tf.image.decode_and_crop_jpeg(jpeg, tf.stack([corner[0], corner[1], size[0], size[1]]), 3)
        return tf.cast(tf.image.resize(pixels, (224, 224)), tf.uint8)

    files = shuffled(list(map(str, made("images-for-tfdata", convert).iterdir())))
    jpegs = files.interleave(tf.data.TFRecordDataset, cycle_length=w.shards).shuffle(1024).repeat()
    return jpegs.map(crop, **PARALLEL).batch(w.batch)


def service(w):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare -rn`"
    dataset = {"tabular": tables, "images": images}.get(w.data, arrays)(w)
    servers = child("tfdata", 2 if w.data == "tensors" else 1)  # a second worker helps only there
    try:
        target = servers.stdout.readline().strip()
        yield
        # The private form, because the public one polls for tasks only once a second.
        distribute = data_service_ops._distribute(
            experimental.ShardingPolicy.OFF,
            target,
            compression=None,
            data_transfer_protocol="grpc",
            target_workers="ANY",
            max_outstanding_requests=8,
            task_refresh_interval_hint_ms=50,
        )
        batches = dataset.apply(distribute).prefetch(4).as_numpy_iterator()
        yield (batch if isinstance(batch, tuple) else [batch] for batch in batches)
    finally:
        servers.kill()


if __name__ == "__main__":
    dispatcher = experimental.DispatchServer()
    address = f"127.0.0.1:{dispatcher.target.rpartition(':')[2]}"
    config = experimental.WorkerConfig(address, worker_address="127.0.0.1:%port%", heartbeat_interval_ms=100)
    workers = [experimental.WorkerServer(config) for _ in range(int(sys.argv[1]))]
    print(f"grpc://{address}", flush=True)
    sys.stdin.read()
