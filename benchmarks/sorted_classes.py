"""What the default shuffle of class-sorted parquet costs, in a model's accuracy and in speed.

Accuracy is a linear classifier's, after two epochs in Batchwire's order or in a uniform one. Its features
are made up from each row's number. Speed is a cold pass's, against one whose blocks are whole row groups.
"""

import argparse
import functools
import statistics
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import Shuffle
from benchmarks.compare.tables import print_table, rate, times
from benchmarks.compare.verify import WrongBatches
from benchmarks.harness import evict, say
from benchmarks.loaders import Batchwire
from benchmarks.passes.arguments import can_run, parse_arguments
from benchmarks.passes.cases import ColdWorkload
from benchmarks.passes.trial import stored, time_batchwire

CLASS_ROWS, GROUP_ROWS, CELL_BYTES = 200, 2000, 50_000
BATCH, EPOCHS, LEARNING_RATE = 256, 2, 2.0
FEATURES, CLASS_SPREAD = 64, 0.55
SMALL_PAGES = {"write_batch_size": 16}
"""pyarrow ends a page only between batches, so this gives pages of little more than 1 MB."""
HEADER = "sorted parquet", "accuracy", "uniform shuffle", "rows/s", "whole row groups", "ratio"


def write_images(path, rows, rng, columns, **options):
    """Random bytes stand in for images."""
    table = pa.table({"image": [rng.bytes(CELL_BYTES) for _ in range(rows)], **columns})
    pq.write_table(table, path, GROUP_ROWS, compression="none", use_dictionary=list(columns), **options)


def write_shard(w, stem, rng, **options):
    labels = (int(stem.name) * w.shard_rows + np.arange(w.shard_rows)) // CLASS_ROWS
    write_images(stem.with_suffix(".parquet"), w.shard_rows, rng, {"label": labels}, **options)


def write_partition(w, stem, rng):
    """A class, whose label is only in its folder's name."""
    folder = stem.with_name(f"label={stem.name}")
    folder.mkdir(exist_ok=True)
    write_images(folder / "0.parquet", w.shard_rows, rng, {}, **SMALL_PAGES)


def in_shards(name, **options):
    write = functools.partial(write_shard, **options)
    return ColdWorkload(f"sorted-{name}", 8, 50 * CLASS_ROWS, BATCH, None, "", write)


class Kind(NamedTuple):
    label: str
    workload: ColdWorkload
    s3: bool = False


INDEXED = in_shards("index", write_page_index=True, **SMALL_PAGES)
KINDS = {
    "index": Kind("with a page index", INDEXED),
    "no_index": Kind("without one", in_shards("no-index", **SMALL_PAGES)),
    "one_page": Kind("one page for each column chunk", in_shards("one-page", data_page_size=1 << 30)),
    "partitions": Kind(
        "a partition for each class",
        ColdWorkload("sorted-partitions", 400, CLASS_ROWS, BATCH, None, "", write_partition),
    ),
    "s3": Kind("with a page index, on S3", INDEXED, s3=True),
}


def our_steps(w, *, s3):
    """The row numbers of each step, checked against the labels that came with them."""
    ours, steps = Batchwire(s3=s3), []
    with ours.server(w) as server, ours.open(w, server) as loader:
        for epoch in range(1, EPOCHS + 1):
            for batch in loader:
                if not np.array_equal(np.asarray(batch["label"]).astype(int), batch.index // CLASS_ROWS):
                    raise WrongBatches(f"{w.data}: a step has wrong labels.")
                steps.append(batch.index.copy())
            if (np.bincount(np.concatenate(steps), minlength=w.rows) != epoch).any():
                raise WrongBatches(f"{w.data}: rows were lost or repeated.")
    return steps


def uniform_steps(w):
    rng, cuts = np.random.default_rng(1), range(w.batch, w.rows, w.batch)
    return [step for _ in range(EPOCHS) for step in np.split(rng.permutation(w.rows), cuts)]


def accuracy(w, steps):
    """Of softmax regression on rows that it has not seen. Each class is a Gaussian cloud."""
    rng, labels = np.random.default_rng(0), np.arange(w.rows) // CLASS_ROWS
    centres = CLASS_SPREAD * rng.standard_normal((w.rows // CLASS_ROWS, FEATURES), np.float32)

    def draw_features():
        """The last is always 1, so that its weights are the biases."""
        points = centres[labels] + rng.standard_normal((w.rows, FEATURES), np.float32)
        return np.pad(points, ((0, 0), (0, 1)), constant_values=1)

    features, weights = draw_features(), np.zeros((FEATURES + 1, len(centres)), np.float32)
    for rows in steps:
        logits = features[rows] @ weights
        errors = np.exp(logits - logits.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(rows)), labels[rows]] -= 1
        weights -= LEARNING_RATE / len(rows) * features[rows].T @ errors
    return np.mean((draw_features() @ weights).argmax(axis=1) == labels)


def measure(name, arguments):
    """Gives the kind's line of the table."""
    label, workload, s3 = KINDS[name]
    w = workload.scaled(arguments.scale)
    shuffles = {"by default": True, "in whole row groups": Shuffle(block_rows=GROUP_ROWS)}
    rates = {how: [] for how in shuffles}
    with w.written(keep=arguments.keep), stored(w, s3=s3) as files:
        accuracies = [f"{accuracy(w, steps):.1%}" for steps in (our_steps(w, s3=s3), uniform_steps(w))]
        say(f"{name}: an accuracy of {' against '.join(accuracies)}")
        for how in [*shuffles] * arguments.rounds:
            evict(files)
            rates[how].append(time_batchwire(w, s3=s3, shuffle=shuffles[how])["rows_per_s"])
            say(f"{name}, {how}: {rate(rates[how][-1])} rows/s")
    ours, whole = map(statistics.median, rates.values())
    return [label, *accuracies, rate(ours), rate(whole), times(ours / whole)]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sorted_classes", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    arguments, lines = parse_arguments(parser), []
    try:
        for name in arguments.kinds:
            if can_run(name, s3=KINDS[name].s3):
                lines.append(measure(name, arguments))
    finally:  # the kinds before a failure are still worth having
        print_table(HEADER, "lrrrrr", lines)


if __name__ == "__main__":
    main()
