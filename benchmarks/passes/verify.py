"""The untimed pass: a loader that is opened as the timed one is gives the right rows, each once."""

import functools
import io
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from batchwire import Dataset, Loader
from benchmarks import by_hand
from benchmarks.compare.verify import WrongBatches, array_checker, document_checker, table_checker
from benchmarks.loaders import Batchwire

MEAN_PIXEL_TOLERANCE = 2
"""A large JPEG may be shrunk as it is decoded, which moves single pixels by more than this."""


def stored_jpegs(w):
    if w.kind == "image_files":
        return [Path(path).read_bytes() for path in w.paths[: w.shards]]
    return [jpeg.tobytes() for path in w.paths[: w.shards] for jpeg in by_hand.parquet_jpegs(path)]


class DecodedByPillow:
    """A workload's JPEGs as uncompressed images, in the same column. Unwanted rows are small blanks."""

    def __init__(self, w, wanted):
        self.w, self.wanted = w, wanted

    def __len__(self):
        return self.w.rows

    @functools.cached_property
    def jpegs(self):
        return stored_jpegs(self.w)

    def __getitem__(self, row):
        jpeg, file = self.jpegs[row % self.w.copy_rows], io.BytesIO()
        image = Image.open(io.BytesIO(jpeg)) if row in self.wanted else Image.new("RGB", (16, 16))
        image.save(file, "PPM")
        return {self.w.image_column: file.getvalue()}


def label_checker(w):
    labels = pq.read_table(w.paths[: w.shards], columns=["label"])["label"].to_numpy()
    return lambda batch, rows, epoch: np.array_equal(batch["label"], labels[rows])


def file_checker(w):
    """The bytes are delivered only if the views go to other columns."""
    if not all(view.into for view in w.views):
        return lambda batch, rows, epoch: True
    jpegs = stored_jpegs(w)
    return lambda batch, rows, epoch: list(map(bytes, batch["data"])) == [jpegs[row] for row in rows]


CHECKERS = {
    "array": array_checker,
    "table": table_checker,
    "documents": document_checker,
    "image_table": label_checker,
    "image_files": file_checker,
}
"""For all but pixels."""


def verify_pixels(w, delivered):
    """A crop's box is not delivered, so Pillow's pixels go through the same ops, which draw the same box."""
    data = Dataset.from_indexable(DecodedByPillow(w, set(delivered)), ops=w.dataset().ops)
    with Loader(data, w.batch) as loader:
        for batch in loader:
            for place, row in enumerate(batch.index.tolist()):
                for column, pixels in delivered.get(row, {}).items():
                    if np.abs(pixels.astype(np.int16) - batch[column][place]).mean() > MEAN_PIXEL_TOLERANCE:
                        raise WrongBatches(f"{w.data}: row {row} has wrong pixels in `{column}`.")


def verify(w, *, s3):
    """Pixels are checked in one row of each batch, at a place that moves along. All else is checked whole."""
    ours, is_right = Batchwire(s3=s3), CHECKERS[w.kind](w)
    columns = [view.into or w.image_column for view in w.views]
    counts, pixels = np.zeros(w.rows, np.int16), {}
    with ours.server(w) as server, ours.open(w, server) as loader:
        for step, batch in enumerate(loader):
            if not is_right(batch, batch.index % w.copy_rows, 0):
                raise WrongBatches(f"{w.data}: step {step} has wrong values.")
            np.add.at(counts, batch.index, 1)
            if columns:
                place = step % batch.num_rows
                pixels[batch.index.item(place)] = {name: batch[name][place].copy() for name in columns}
    if (counts != 1).any():
        raise WrongBatches(f"{w.data}: rows were lost or repeated.")
    if pixels:
        verify_pixels(w, pixels)
