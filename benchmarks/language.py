"""What a language-model job does to its data: filtering by ids, tokenizing, packing whole, and mixing."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import Dataset, Loader, Mix, Pack
from benchmarks import shards
from benchmarks.harness import DATA, made, median_of, report, run_chosen, sampled_memory, serve, timed
from benchmarks.workloads import WORKLOADS


def epoch_rate(data, batch_size, server):
    with Loader(data, batch_size, shuffle=True, server=server.address) as loader:
        began = time.perf_counter()
        return sum(batch.num_rows for batch in loader) / (time.perf_counter() - began)


def id_filter():
    """From the list of ids to the last row, on a server that has not seen the data."""
    rng, rows = np.random.default_rng(0), 4_000_000

    def write(folder):
        table = pa.table({"id": rng.permutation(rows) * 977, "score": rng.random(rows, np.float32)})
        pq.write_table(table, folder / "0.parquet", row_group_size=100_000)

    folder = made("ids", write)
    condition = [("id", "in", (np.random.default_rng(1).permutation(rows)[:300_000] * 977).tolist())]

    def ours():
        with serve() as server:
            epoch_rate(Dataset(folder, filter=[("id", "==", 0)]), 8192, server)  # which loads its libraries
            began = time.perf_counter()
            with Loader(Dataset(folder, filter=condition), 8192, server=server.address) as loader:
                assert sum(batch.num_rows for batch in loader) == 300_000
            return time.perf_counter() - began

    seconds, theirs = (
        median_of(ours),
        median_of(lambda: timed(lambda: pq.read_table(folder, filters=condition))),
    )
    figure = f"{seconds:.2f} s, {seconds / theirs:.1f}x pyarrow's time"
    report("An `in` filter of 300,000 ids over 4 million rows", figure, "2x")


def tokenize():
    """The whole command, with its start, against `encode_batch` on texts that are already in memory."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    paths = WORKLOADS["jsonl"].paths[:1]
    texts = [json.loads(line)["text"] for path in paths for line in Path(path).read_text().splitlines()]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator(texts[:2000], trainers.BpeTrainer(vocab_size=8000, show_progress=False))

    def encode():
        for start in range(0, len(texts), 1024):
            tokenizer.encode_batch(texts[start : start + 1024], add_special_tokens=False)

    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        tokenizer.save(saved := f"{folder}/tokenizer.json")
        command = [Path(sys.executable).with_name("batchwire"), "tokenize", *paths, "--tokenizer", saved]

        def ratio():
            shutil.rmtree(out := f"{folder}/tokens", ignore_errors=True)
            ours = timed(lambda: subprocess.run([*command, "-o", out], check=True, capture_output=True))
            return timed(encode) / ours

        report("`batchwire tokenize`", f"{median_of(ratio):.2f}x the rate of `encode_batch`", "0.8x")


def whole_documents():
    def write(folder):
        for shard in range(4):
            rng, tokens = np.random.default_rng(shard), 16_000_000
            edges = shards.document_edges(tokens, rng)
            ids = pa.ListArray.from_arrays(edges, shards.zipf(shards.VOCABULARY, tokens, rng).astype("i4"))
            table = pa.table({"input_ids": ids, "labels": ids})
            pq.write_table(table, folder / f"{shard}.parquet", row_group_size=1000, compression="zstd")

    folder = made("labelled-documents", write)
    extras = {"overlong": "truncate", "positions": "positions", "segments": "segments"}
    plain = Dataset(folder, pack=Pack("input_ids", 4096))
    whole = Dataset(folder, pack=Pack(["input_ids", "labels"], 4096, split=False, **extras))

    def rates(data):
        """In the first epoch, with its scan, and in the next."""
        with serve() as server:
            return np.array([epoch_rate(data, 16, server) for _ in range(2)])

    with serve() as server, Loader(whole, 1, server=server.address) as loader:
        fill = np.mean([batch["segments"].astype(bool).mean() for batch in loader])
    report("Tokens in a row under `split=False`", f"{fill:.2%}", "98%")
    first, later = np.median([rates(whole) / rates(plain) for _ in range(3)], 0)
    figure = f"{later:.2f}x that of a plain `Pack`; {first:.2f}x in the first epoch"
    report("Its rate, with labels, positions and segments", figure, "0.5x")


def many_sources():
    """The server's growth in 200 steps. A source is 8 MiB decoded, in blocks of 256 KiB."""

    def write(folder):
        tokens = np.random.default_rng(0).integers(shards.VOCABULARY, size=4096 * 512, dtype=np.int32)
        lists = pa.FixedSizeListArray.from_arrays(tokens, 512)
        pq.write_table(pa.table({"input_ids": lists}), folder / "0.parquet", row_group_size=128)
        for number in range(1, 1000):
            (folder / f"{number}.parquet").hardlink_to(folder / "0.parquet")

    def growth(data):
        with serve() as server, Loader(data, 256, shuffle=True, server=server.address) as loader:
            len(loader)
            with sampled_memory(server.pid) as samples:
                for _ in zip(range(200), loader, strict=False):
                    pass
        return (max(samples) - samples[0]) / 1e6

    folder = made("many-sources", write)
    alone = [folder / "0.parquet"] * 1000  # a folder's hard links would be read once
    one, many = map(growth, (alone, Mix({path.stem: (path, 1) for path in folder.iterdir()})))
    report("Memory of a named mix of 1,000 parquet sources", f"{many:.0f} MB; {one:.0f} MB as one dataset")


if __name__ == "__main__":
    run_chosen(id_filter, tokenize, whole_documents, many_sources)
