"""`Batching` and `Context`: how fast they are, what they fetch, and what opening takes."""

import contextlib
import functools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import Batching, Context, Dataset, Loader, Shuffle, ops
from benchmarks import shards
from benchmarks.by_hand import read_ahead
from benchmarks.harness import (
    behind_proxy,
    made,
    report,
    run_chosen,
    s3_server,
    sampled_memory,
    serve,
    timed,
    warm,
)

BUDGET = 16_384
BY_BUDGET = Batching(budget=BUDGET, length="input_ids")
OFFSETS = {"state": [-1, 0], "action": range(16)}
STEPS_BATCH = 256


def documents():
    """200,000 documents of lognormal lengths, with a mean of 600 tokens."""

    def write(folder):
        for shard in range(8):
            rng = np.random.default_rng(shard)
            lengths = (1 + rng.lognormal(np.log(600) - 0.5, 1, 25_000).astype(np.int32)).clip(max=BUDGET)
            tokens = shards.zipf(shards.VOCABULARY, lengths.sum(), rng).astype(np.int32)
            lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), tokens)
            table = pa.table({"input_ids": lists, "length": lengths})
            pq.write_table(table, folder / f"{shard}.parquet", row_group_size=250, compression="zstd")

    return made("budget-documents", write)


def episodes():
    """4 million steps of a robot with 14 joints, in episodes of 100 to 700 that run across row groups."""

    def write(folder):
        for shard in range(16):
            rng, rows = np.random.default_rng(shard), 1 << 18
            table = {"episode": 10_000 * shard + np.arange(4096).repeat(rng.integers(100, 700, 4096))[:rows]}
            for name in OFFSETS:
                table[name] = pa.FixedSizeListArray.from_arrays(rng.random(14 * rows, np.float32), 14)
            pq.write_table(pa.table(table), folder / f"{shard:02}.parquet", row_group_size=1 << 15)

    return made("episodes", write)


def two_epochs(open_epochs, count):
    """What `count` makes of the batches a second, in a first epoch with its opening, and in the next."""
    began, rates = time.perf_counter(), []
    with open_epochs() as epochs:
        for _ in range(2):
            rates.append(sum(map(count, epochs())) / (time.perf_counter() - began))
            began = time.perf_counter()
    return rates


def compare(runs, count):
    """For each run, the medians of `two_epochs`. They take turns."""
    rounds = [[two_epochs(run, count) for run in runs] for _ in range(3)]
    return np.median(rounds, axis=0)


@contextlib.contextmanager
def ours(*cases):
    """A run for each dataset and batch size. Each round of it has a server that has not seen the data."""

    @contextlib.contextmanager
    def run(data, batch_size):
        server = servers.pop()
        with server, Loader(data, batch_size, shuffle=True, server=server.address) as loader:
            yield lambda: loader

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serve()) for _ in range(3 * len(cases))]
        yield [functools.partial(run, *case) for case in cases]


def length_grouped(folder, rows, workers):
    """As transformers' `group_by_length`: fifty batches' rows at a time are sorted. The table is in
    memory."""
    import torch

    class Documents(torch.utils.data.Dataset):
        def __init__(self):
            lists = pq.read_table(folder, columns=["input_ids"])["input_ids"].combine_chunks()
            self.tokens, self.edges = lists.values.to_numpy(), lists.offsets.to_numpy()

        def __getitems__(self, numbers):
            cells = [self.tokens[self.edges[number] : self.edges[number + 1]] for number in numbers]
            padded = np.zeros((len(cells), max(map(len, cells))), np.int32)
            for row, cell in zip(padded, cells, strict=True):
                row[: len(cell)] = cell
            return {"input_ids": padded, "input_ids_length": np.array(list(map(len, cells)))}

    class Sampler:
        def __init__(self, lengths):
            self.lengths = lengths

        def __iter__(self):
            order = np.random.default_rng().permutation(len(self.lengths))
            for some in np.split(order, range(50 * rows, len(order), 50 * rows)):
                some = some[self.lengths[some].argsort()].tolist()
                yield from (some[at : at + rows] for at in range(0, len(some), rows))

    @contextlib.contextmanager
    def run():
        data = Documents()
        loader = torch.utils.data.DataLoader(
            data,
            batch_sampler=Sampler(np.diff(data.edges)),
            collate_fn=torch.utils.data.default_convert,
            num_workers=workers,
            persistent_workers=bool(workers),
        )
        yield lambda: loader

    return run


def budget():
    warm(folder := documents())
    data = Dataset(folder, columns=["input_ids"], ops=[ops.Pad("input_ids")])
    stored = pq.read_table(folder, columns=["length"])["length"].to_numpy()
    with serve() as server, Loader(data, BY_BUDGET, shuffle=True, server=server.address) as loader:
        found = [(batch.index, batch["input_ids_length"], batch["input_ids"].size) for batch in loader]
    index, lengths, padded = (
        np.concatenate([f[0] for f in found]),
        np.concatenate([f[1] for f in found]),
        sum(f[2] for f in found),
    )
    assert np.array_equal(np.sort(index), np.arange(len(stored))) and np.array_equal(lengths, stored[index])
    report("Padding", f"{1 - stored.sum() / padded:.1%}", "7%")
    report("Tokens in a batch, as a share of the budget", f"{stored.sum() / len(found) / BUDGET:.1%}", "85%")
    rows = round(len(stored) / len(found))
    by_column = Batching(budget=BUDGET, length="length")
    with ours((data, BY_BUDGET), (data, by_column), (data, rows)) as runs:
        peers = [length_grouped(folder, rows, workers) for workers in (0, 2)]
        lists, numbers, fixed, *torch = compare(
            [*runs, *peers], lambda batch: int(batch["input_ids_length"].sum())
        )
    for label, own in ("a list's length", lists), ("a stored length", numbers):
        report(f"Tokens/s by {label}: first epoch, later", ", ".join(f"{rate / 1e6:.0f}M" for rate in own))
        report(f"Against fixed batches of {rows}", ", ".join(f"{r:.2f}x" for r in own / fixed), "0.8x")
        report(
            "Against a length-grouped `DataLoader`",
            ", ".join(f"{r:.2f}x" for r in own / np.max(torch, 0)),
            "1x",
        )


def contexts_by_hand(folder):
    """A thread for each core reads a file, and takes its batches by numpy. It shuffles only within a file."""

    def read(path):
        table = pq.read_table(path, use_threads=False)
        episode = table["episode"].to_numpy()
        rows = np.random.default_rng().permutation(1 + np.flatnonzero(episode[:-16] == episode[16:]))
        columns = {"episode": episode[rows]}
        for name, offsets in OFFSETS.items():
            values = table[name].combine_chunks().values.to_numpy().reshape(-1, 14)
            columns[name] = values.take(rows[:, None] + offsets, axis=0, mode="clip")
        return [
            {name: own[at : at + STEPS_BATCH] for name, own in columns.items()}
            for at in range(0, len(rows), STEPS_BATCH)
        ]

    def epoch():
        paths = random.sample(paths := list(folder.iterdir()), len(paths))
        return (batch for own in read_ahead(read, paths, len(os.sched_getaffinity(0))) for batch in own)

    return lambda: contextlib.nullcontext(epoch)


def context():
    warm(folder := episodes())
    data = Dataset(folder, context=Context(OFFSETS, by="episode"))
    first = pq.read_table(folder / "00.parquet")
    with serve() as server, Loader(data, server=server.address) as loader:
        [place], batch = loader.locate(5000), loader.take([5000])
    assert batch["action"][0].tolist() == first["action"][place["row"] : place["row"] + 16].to_pylist()
    with ours((data, STEPS_BATCH)) as runs:
        own, hand = compare([*runs, contexts_by_hand(folder)], lambda batch: len(batch["action"]))
    report("Contexts/s: first epoch, later", ", ".join(f"{rate / 1e6:.2f}M" for rate in own))
    report("Against a hand-written reader", ", ".join(f"{ratio:.2f}x" for ratio in own / hand), "1x")


def fetches():
    """Four ranks, each with a server of its own, in an epoch after opening. The data is about four
    windows."""
    cases = {
        "Batching": (documents(), {}, Batching(budget=BUDGET, length="length"), 50_000),
        "Context": (episodes(), {"context": Context(OFFSETS, by="episode")}, 4096, 1 << 20),
    }
    with s3_server() as s3, ThreadPoolExecutor(4) as pool:
        for name, (folder, options, batch_size, window_rows) in cases.items():
            list(pool.map((prefix := s3.prefix(name)).put, folder.iterdir()))
            with behind_proxy(s3) as proxy, contextlib.ExitStack() as stack:
                loaders = [
                    Loader(
                        Dataset(prefix.uri, **options),
                        batch_size,
                        shuffle=Shuffle(window_rows=window_rows),
                        rank=rank,
                        world_size=4,
                        server=stack.enter_context(serve("--memory", "1G")).address,
                    )
                    for rank in range(4)
                ]
                list(pool.map(len, map(stack.enter_context, loaders)))
                proxy.reset()
                list(pool.map(lambda loader: sum(1 for _ in loader), loaders))
                share = proxy.stats()["bytes"] / sum(path.stat().st_size for path in folder.iterdir())
            report(f"Bytes that four ranks on four servers fetch under `{name}`", f"{share:.2f}x", "about 1x")


def opening():
    """100 million lengths, from one file that is listed a hundred times."""

    def write(folder):
        lengths = 1 + np.random.default_rng(0).lognormal(np.log(600) - 0.5, 1, 1_000_000).astype(np.int32)
        table = pa.table({"length": lengths.clip(max=BUDGET)})
        pq.write_table(table, folder / "0.parquet", row_group_size=100_000)

    data = [made("lengths", write) / "0.parquet"] * 100
    batching = Batching(budget=BUDGET, length="length")
    with (
        serve("--memory", "1G") as server,
        sampled_memory(server.pid) as samples,
        Loader(data, batching, shuffle=True, server=server.address) as loader,
    ):
        seconds = timed(lambda: next(iter(loader)))
    figure = f"{seconds:.0f} s and {(max(samples) - samples[0]) / 2**20:.0f} MiB"
    report("The first batch of 100 million rows, under `--memory 1G`", figure, "1,024 MiB")


if __name__ == "__main__":
    run_chosen(budget, context, fetches, opening)
