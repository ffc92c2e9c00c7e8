"""The loaders that Batchwire is compared with, each in the best configuration found for each workload.

Each is a generator of the form that `loaders.py` describes.
"""

import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import by_hand
from benchmarks.harness import made, warm
from benchmarks.workloads import IMAGE_COLUMNS
from tests.support.s3 import S3

CORES = len(os.sched_getaffinity(0))
SPDL_TASK_BYTES = 16 << 20
DOWNLOAD_RANGE_BYTES, DOWNLOAD_THREADS = 8 << 20, 32


def floor(w):
    """No hand-over at all: a thread for each core overwrites its own buffer, 512 rows at a time if small."""
    own, rows_a_call = threading.local(), 512 if w.data == "tokens" else w.batch

    def overwrite(batches):
        if not hasattr(own, "out"):
            own.out = np.empty((rows_a_call, *w.shape), w.dtype)
        for rows in batches:
            read(rows, own.out)
        return [[own.out]] * len(batches)

    def epoch():
        return pool.map(overwrite, by_hand.shuffled_batches(w).reshape(32, -1, rows_a_call))

    yield
    read = by_hand.reader(w)
    with ThreadPoolExecutor(CORES) as pool:
        yield (batch for _ in itertools.count() for some in epoch() for batch in some)


def torch_batched(w, workers=None):
    """A DataLoader over whole-batch readers. Workers help only on JPEGs, and slow the rest down.

    Parquet is decoded in each epoch, and shuffled a file at a time.
    """
    import torch
    from torch.utils import data

    if workers is None:
        workers = CORES if w.data in IMAGE_COLUMNS else 0

    def new_batch():
        out = torch.empty(0, dtype=getattr(torch, w.dtype))
        if workers:  # written in shared memory from the start, as torch's own collate does
            out.set_(torch.UntypedStorage._new_shared(w.batch * w.row_bytes))
        return out.resize_(w.batch, *w.shape)

    class Rows(data.Dataset):
        read = None

        def __getitem__(self, rows):
            self.read = self.read or by_hand.reader(w)
            out = new_batch()
            self.read(rows, out.numpy())
            return [out]

    def tables(paths):
        for path in paths:
            matrices = by_hand.shuffled_matrices(by_hand.table_columns(path, threads=True))
            yield from zip(*(torch.from_numpy(matrix).split(w.batch) for matrix in matrices), strict=True)

    def documents(paths):
        for packed in by_hand.read_ahead(lambda path: by_hand.packed_rows(path, *w.shape), paths, CORES):
            for rows in np.random.default_rng().permutation(len(packed)).reshape(-1, w.batch):
                yield [torch.from_numpy(packed.take(rows, 0, mode="clip"))]

    def images(paths):
        for path in paths:
            jpegs = by_hand.parquet_jpegs(path)
            random.shuffle(jpegs)
            for start in range(0, len(jpegs), w.batch):
                out = new_batch()
                by_hand.decode_crops(jpegs[start : start + w.batch], out.numpy())
                yield [out]

    class Files(data.IterableDataset):
        def __iter__(self):
            worker = data.get_worker_info()
            paths = w.paths[worker.id :: workers] if worker else w.paths
            while True:
                yield from read_files(random.sample(paths, len(paths)))

    read_files = {"tabular": tables, "documents": documents, "parquet_images": images}.get(w.data)
    endless = (rows for _ in itertools.count() for rows in by_hand.shuffled_batches(w))
    source = {"dataset": Files()} if read_files else {"dataset": Rows(), "sampler": endless}
    yield
    yield iter(data.DataLoader(**source, batch_size=None, num_workers=workers))


def torch_workers(w):
    """The same, with workers, which is how torch overlaps loading with a training step."""
    yield from torch_batched(w, workers=CORES)


def torch_rows(w):
    """The ordinary DataLoader: a call for each row, in two workers, and the default collate."""
    from torch.utils.data import DataLoader

    yield
    rows = by_hand.DoubledRows(w.paths[0])
    loader = DataLoader(rows, w.batch, shuffle=True, num_workers=2, persistent_workers=True)
    yield (list(batch.values()) for _ in itertools.count() for batch in loader)


def record_batches(w):
    """Threads decode and shuffle whole parquet files, ahead of the trainer."""
    files = by_hand.read_ahead(
        lambda path: by_hand.shuffled_record_batches(path, w.batch), itertools.cycle(w.paths), CORES
    )
    return itertools.chain.from_iterable(files)


def hand_numpy(w):
    yield
    yield ([column.to_numpy(zero_copy_only=False) for column in batch] for batch in record_batches(w))


def hand_jagged(w):
    yield
    yield map(by_hand.jagged, record_batches(w))


def spdl(w):
    """Its threads run the hand-written readers. Small batches are read several to a task."""
    from spdl.pipeline import PipelineBuilder

    def run(task):
        batches = [[np.empty((w.batch, *w.shape), w.dtype)] for _ in task]
        for rows, (out,) in zip(task, batches, strict=True):
            read(rows, out)
        return batches

    task_shape = -1, max(1, SPDL_TASK_BYTES // (w.batch * w.row_bytes)), w.batch
    tasks = (task for _ in itertools.count() for task in by_hand.shuffled_batches(w).reshape(task_shape))
    yield
    read = by_hand.reader(w)
    builder = PipelineBuilder().add_source(tasks).pipe(run, concurrency=CORES).add_sink(4)
    pipeline = builder.build(num_threads=CORES, use_thread_output_queue=True)
    with pipeline.auto_stop():
        yield itertools.chain.from_iterable(pipeline)


def turboloader(w):
    """It indexes one mapped array, so shards are joined beforehand, or in a cold pass taken one by one."""
    from turboloader import ArrayDataLoader

    def join(folder):
        np.save(folder / "all.npy", np.concatenate(list(map(by_hand.mapped, w.paths))))

    def batches():
        for seed, array in enumerate(itertools.cycle(map(by_hand.mapped, paths))):
            for batch in ArrayDataLoader(array, batch_size=w.batch, shuffle=True, seed=seed):
                yield [batch]

    paths = w.paths
    if w.copies == 1:
        paths = [made(f"{w.data}-for-turboloader", join) / "all.npy"]
        warm(paths[0].parent)
    yield
    yield batches()


def webdataset(w):
    """The library's own pipeline in a worker for each core, with the hand-written decoding."""
    import torch
    import webdataset as wds

    def decoded(jpegs):
        out = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(w.batch * w.row_bytes))
        by_hand.decode_crops([jpeg for (jpeg,) in jpegs], out.resize_(w.batch, *w.shape).numpy())
        return [out]

    yield
    samples = wds.WebDataset(w.paths, shardshuffle=len(w.paths)).shuffle(1000).to_tuple("jpg")
    batches = samples.batched(w.batch, collation_fn=decoded).repeat()
    yield iter(torch.utils.data.DataLoader(batches, batch_size=None, num_workers=CORES))


def hf_streaming(w):
    """Hugging Face's `datasets`, with its default shuffle buffer. Its Arrow batches are its quickest."""
    import datasets

    datasets.disable_progress_bars()
    yield
    lines = datasets.load_dataset("json", data_files=w.paths, split="train", streaming=True)
    lines = lines.with_format("arrow").shuffle(0)
    yield (table.columns for _ in itertools.count() for table in lines.iter(w.batch))


def download(w):
    """A plain parallel download from S3, which keeps nothing. Its one batch only stands for the rows."""
    import boto3
    from botocore.config import Config

    client = boto3.client("s3", config=Config(max_pool_connections=DOWNLOAD_THREADS))

    def get(key, start):
        span = f"bytes={start}-{start + DOWNLOAD_RANGE_BYTES - 1}"
        client.get_object(Bucket=S3.BUCKET, Key=key, Range=span)["Body"].read()

    def epoch():
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=S3.BUCKET, Prefix=f"{w.data}/")
        with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            futures = [
                pool.submit(get, stored["Key"], start)
                for page in pages
                for stored in page["Contents"]
                for start in range(0, stored["Size"], DOWNLOAD_RANGE_BYTES)
            ]
        for future in futures:
            future.result()
        return [np.broadcast_to(np.zeros(w.shape, w.dtype), (w.rows, *w.shape))]

    yield
    yield (epoch() for _ in itertools.count())


def dali(w):
    """On the CPU: its own readers for files and images, and an external source for shards."""
    from nvidia.dali import fn, pipeline_def, types

    def write_index(folder):  # it takes one index, over all the files laid end to end
        starts = itertools.accumulate(map(os.path.getsize, w.paths), initial=0)
        offsets = np.concatenate(
            [by_hand.record_offsets(p) + s for p, s in zip(w.paths, starts, strict=False)]
        )
        np.savetxt(folder / "all.idx", np.stack([np.arange(w.rows), offsets], 1), "%d", "\t")

    def gathered():
        read = by_hand.reader(w)
        while True:
            for rows in by_hand.shuffled_batches(w):
                read(rows, out := np.empty((w.batch, *w.shape), w.dtype))
                yield out

    @pipeline_def(batch_size=w.batch, num_threads=CORES, device_id=None)
    def graph():
        if w.data == "files":
            return fn.readers.numpy(files=w.paths, shuffle_after_epoch=True)
        if w.data != "images":
            return fn.external_source(gathered(), batch=True, no_copy=True)
        index = str(made("images-for-dali", write_index) / "all.idx")
        files, _ = fn.readers.mxnet(path=w.paths, index_path=[index], random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="cpu")
        return fn.resize(crops, size=(224, 224), interp_type=types.INTERP_LINEAR, antialias=False)

    def batches():
        while True:
            (out,) = pipeline.run()
            yield [np.asarray(out.as_tensor()) if out.is_dense_tensor() else out.as_array()]

    pipeline = graph()
    yield
    pipeline.build()
    yield batches()


def tfdata(w):
    from benchmarks import tfdata

    yield from tfdata.service(w)
