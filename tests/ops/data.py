"""Small datasets for the ops' tests."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Dataset
from tests.support import corpus
from tests.support.reading import read_all


def parquet(folder, **columns):
    path = folder / f"{len(list(folder.iterdir()))}.parquet"
    pq.write_table(pa.table(columns), path, row_group_size=5)
    return path


def npz(folder, **arrays):
    path = folder / f"{len(list(folder.iterdir()))}.npz"
    np.savez(path, **arrays)
    return path


def samples(folder, arrays):
    """A folder of one .npy file for each array."""
    path = folder / f"{len(list(folder.iterdir()))}"
    path.mkdir()
    for number, array in enumerate(arrays):
        np.save(path / f"{number}.npy", array)
    return path


def run(server, source, *ops, format=None, columns=None, accept=(), batch_size=7, **options):
    """Whole columns after these ops, in the dataset's order."""
    data = Dataset(source, format=format, columns=columns, ops=ops, accept=accept)
    return read_all(data, batch_size, server=server, **options)


def lists(cells):
    return [None if cell is None else cell.tolist() for cell in cells]


def same(found, expected):
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found, expected)


def photo(height, width, seed=0):
    """Smooth colours with noise on them."""
    rng = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize((width, height))
    return np.clip(np.asarray(coarse) + rng.normal(0, 12, (height, width, 3)), 0, 255).astype(np.uint8)


def encode(image, format="JPEG", **options):
    image = PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def exif(turn, endian=">"):
    tags = PIL.Image.Exif()
    tags.endian, tags[0x010F], tags[0x0112] = endian, "a camera", turn
    return tags.tobytes()


def pillow(data, mode="RGB"):
    return PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert(mode)


def corpus_entry(kind, name):
    for case in corpus.entries(kind):
        if case.id == name:
            return case.values
    return pytest.skip("the corpus is absent")
