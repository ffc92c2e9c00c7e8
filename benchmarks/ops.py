"""What ops cost: ids for a recommender, and a callable Map beside a sidecar."""

import io
import itertools
import statistics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from batchwire import Dataset, Loader, ops
from benchmarks.harness import made, report, run_chosen, serve, timed, warm

CLICKS, PHOTOS = 1_000_000, 1024
STRINGS, INTEGERS, LISTS = ["s0", "s1", "s2"], ["i0", "i1", "i2"], ["l0", "l1"]


def write_clicks(folder):
    """14 columns: a label, five floats, three integer and three string ids, and two lists of ten or so."""
    rng = np.random.default_rng(0)
    columns = {"label": rng.integers(2, size=CLICKS)}
    columns |= {f"f{n}": rng.random(CLICKS, np.float32) for n in range(5)}
    columns |= {name: rng.integers(10**7, size=CLICKS) for name in INTEGERS}
    columns |= {name: [f"{n:08x}" for n in rng.integers(10**7, size=CLICKS).tolist()] for name in STRINGS}
    for name in LISTS:
        offsets = np.append(0, rng.integers(21, size=CLICKS).cumsum())
        columns[name] = pa.ListArray.from_arrays(offsets, rng.integers(10**7, size=offsets[-1]))
    pq.write_table(pa.table(columns), folder / "clicks.parquet", row_group_size=100_000)


def write_photos(folder):
    rng, files = np.random.default_rng(0), []
    for _ in range(PHOTOS):
        smooth = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375))
        pixels = np.asarray(smooth) + rng.normal(0, 10, (375, 500, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    pq.write_table(pa.table({"image": files, "label": range(PHOTOS)}), folder / "photos.parquet")


def rates(loaders, steps, use, rounds=5):
    """Rows a second for each. They take turns, so that a change in the machine's speed touches all alike."""
    loops = [loader.repeat() for loader in loaders]

    def rate(loop):
        rows = []
        seconds = timed(lambda: rows.extend(map(use, itertools.islice(loop, steps))))
        return sum(rows) / seconds

    found = [[rate(loop) for loop in loops] for _ in range(1 + rounds)]
    for loader in loaders:
        loader.close()
    return [statistics.median(each) for each in zip(*found[1:], strict=True)]


def ids():
    folder = made("clicks", write_clicks)
    warm(folder)
    listed = [ops.Hash([*STRINGS, *INTEGERS, *LISTS], 1_000_003), ops.Jagged(LISTS)]
    uses = {
        "using every column": (lambda batch: len(dict(batch)["label"]), CLICKS // 4096 // 2),
        "only counting rows": (lambda batch: batch.num_rows, CLICKS // 4096),
    }
    for what, (use, steps) in uses.items():
        loaders = [Loader(Dataset(folder, ops=some), 4096, shuffle=True) for some in ([], listed)]
        plain, hashed = rates(loaders, steps, use)
        figure = f"{hashed / plain:.0%} ({hashed:,.0f} and {plain:,.0f} rows/s)"
        report(f"Hash on 8 and Jagged on 2 of 14 columns, against no ops, {what}", figure, "50%")


def brighten(row, rng):
    return {**row, "image": (row["image"] * np.float32(rng.uniform(0.6, 1))).astype(np.uint8)}


def add_noise(row, rng):
    return {**row, "f0": row["f0"] + np.float32(rng.random())}


def sidecar_map():
    photos, clicks = made("photos", write_photos), made("clicks", write_clicks)
    decode = ops.Image("image", size=224, crop="random_resized", flip=True)
    jobs = {
        "JPEGs cropped to 224 pixels": (Dataset(photos, ops=[decode, ops.Map(brighten)]), 64, 24),
        "rows of 3 numbers": (
            Dataset(clicks, columns=["label", "f0", "i0"], ops=[ops.Map(add_noise)]),
            1024,
            64,
        ),
    }
    with serve() as sidecar:
        for what, (data, batch_size, steps) in jobs.items():
            loaders = [Loader(data, batch_size, shuffle=True, server=at) for at in (None, sidecar.address)]
            embedded, beside = rates(loaders, steps, lambda batch: batch.num_rows)
            figure = f"{beside / embedded:.0%} ({beside:,.0f} and {embedded:,.0f} rows/s)"
            report(f"A callable Map through a sidecar, against embedded, on {what}", figure, "90%")


if __name__ == "__main__":
    run_chosen(ids, sidecar_map)
