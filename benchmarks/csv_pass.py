"""A cold, shuffled pass over CSV files, timed from opening, beside the first pass of `datasets`.

`datasets` converts the files to Arrow in a new cache, and is then read in its quickest format, which is
Arrow too. Batchwire's time includes starting its embedded server. An untimed pass checks its rows.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from batchwire import Loader
from benchmarks.compare.tables import print_table, rate, times
from benchmarks.compare.verify import WrongBatches
from benchmarks.harness import evict

BATCH, SHARDS = 1024, 2
WORDS = np.array([f"word{number}" for number in range(500)] + ['"quoted"', "comma,", "line\n", "café"])


def numbers(rng, rows):
    """Twelve floats, of which one has gaps, and seven small integers."""
    floats = {f"f{n}": rng.normal(size=rows).round(5) for n in range(12)}
    floats["f0"] = pa.array(floats["f0"], mask=rng.random(rows) < 0.1)
    return floats | {f"i{n}": rng.integers(0, 10 ** (n + 1), rows) for n in range(7)}


def paths(rng, rows):
    names = [f"images/{number:012x}.jpg" for number in rng.integers(0, 1 << 48, rows)]
    return {"path": names, "label": rng.integers(0, 1000, rows)}


def documents(rng, rows):
    return {"text": [" ".join(rng.choice(WORDS, size)) for size in rng.integers(20, 400, rows)]}


CASES = {"numbers": (numbers, 800_000), "paths": (paths, 1_500_000), "documents": (documents, 120_000)}


def shard_table(case, rows, shard):
    ids = shard * rows + np.arange(rows)
    return pa.table({"id": ids, **CASES[case][0](np.random.default_rng(shard), rows)})


def written(root, case, rows):
    folder = root / f"csv-{case}-{rows}"
    if not (folder / f"{SHARDS - 1}.csv").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for shard in range(SHARDS):
            pyarrow.csv.write_csv(shard_table(case, rows, shard), folder / "new")
            (folder / "new").rename(folder / f"{shard}.csv")
    return folder


def check(folder, case, rows):
    with Loader(folder, BATCH, shuffle=True, output="arrow") as loader:
        found = pa.Table.from_batches(loader).sort_by("id")
    expected = pa.concat_tables(shard_table(case, rows, shard) for shard in range(SHARDS))
    if found.column_names != expected.column_names or not found.cast(expected.schema).equals(expected):
        raise WrongBatches(f"The rows of {case} differ from those that were written.")


def batchwire_pass(folder):
    with Loader(folder, BATCH, shuffle=True) as loader:
        return sum(len(batch["id"]) for batch in loader)


def datasets_pass(folder):
    import datasets

    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        data = datasets.Dataset.from_csv(sorted(map(str, folder.glob("*.csv"))), cache_dir=cache)
        return sum(len(batch["id"]) for batch in data.shuffle(seed=0).with_format("arrow").iter(BATCH))


def rows_per_s(read, folder, rows):
    evict(folder)
    start = time.perf_counter()
    if read(folder) != rows:
        raise WrongBatches(f"{read.__name__} gave the wrong number of rows.")
    return rows / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "batchwire-csv"))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=3, help="0 only writes the files and checks the rows")
    parser.add_argument("--no-check", action="store_true")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets  # here, so that no pass is charged for it

    datasets.disable_progress_bars()
    table = []
    for case in arguments.cases:
        rows = int(CASES[case][1] * arguments.scale) // SHARDS
        folder = written(arguments.data, case, rows)
        if not arguments.no_check:
            check(folder, case, rows)
        trials = [
            [rows_per_s(read, folder, SHARDS * rows) for read in (batchwire_pass, datasets_pass)]
            for _ in range(arguments.repeats)
        ]
        if trials:
            ours, theirs = map(statistics.median, zip(*trials, strict=True))
            megabytes = sum(path.stat().st_size for path in folder.iterdir()) // 10**6
            table.append([case, str(megabytes), rate(ours), rate(theirs), times(ours / theirs)])
    print_table(["CSV", "MB", "Batchwire, rows/s", "datasets", "ratio"], "lrrrr", table)


if __name__ == "__main__":
    main()
