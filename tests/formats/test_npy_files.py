"""One file is one row."""

import numpy as np
import pytest

from batchwire import DataError, Dataset, Loader, ops
from tests.support.internals import counters
from tests.support.opening import opened, problems_of
from tests.support.reading import read_all

SHAPES = [(3, 4), (100, 120)]


def write_samples(folder, shape, count=11, prefix=""):
    array = np.arange(count * np.prod(shape, dtype=int), dtype="f4").reshape(count, *shape)
    for number, sample in enumerate(array):
        np.save(folder / f"{prefix}{number}.npy", sample)
    return array


@pytest.mark.parametrize("shape", [(), (0, 2), *SHAPES])
@pytest.mark.parametrize("where", ["disk", "s3"])
def test_samples_come_in_natural_order_with_their_paths(tmp_path, request, either_server, where, shape):
    array = write_samples(tmp_path, shape)
    source = request.getfixturevalue("bucket").put(tmp_path) if where == "s3" else tmp_path
    columns = read_all(Dataset(source, format="npy-files"), shuffle=True, server=either_server)
    assert np.array_equal(columns["data"], array)
    assert columns["path"].tolist() == [f"{source}/{number}.npy" for number in range(11)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("odd", [0, 4])
def test_samples_may_differ_in_how_they_are_stored(tmp_path, server, shape, odd):
    array = write_samples(tmp_path, shape)
    np.save(tmp_path / f"{odd}.npy", np.asfortranarray(array[odd]))
    np.save(tmp_path / "7.npy", array[7].astype(">f4"))
    data = (tmp_path / "9.npy").read_bytes()
    (tmp_path / "9.npy").write_bytes(data[:8] + (118 - 48).to_bytes(2, "little") + data[10:79] + data[127:])
    assert np.array_equal(np.load(tmp_path / "9.npy"), array[9])
    assert np.array_equal(read_all(Dataset(tmp_path, format="npy-files"), 3, server=server)["data"], array)


FAULTS = {
    "Ragged, Pad and Crop": lambda path, sample: np.save(path, sample.reshape(sample.shape[::-1])),
    "shape": lambda path, sample: np.save(path, sample[1:]),
    "dtype int32": lambda path, sample: np.save(path, sample.astype("i4")),
    "pickled": lambda path, sample: np.save(path, sample.astype(object)),
    "truncated": lambda path, sample: path.write_bytes(path.read_bytes()[:-1]),
    "not in npy format": lambda path, sample: path.write_bytes(bytes(path.stat().st_size)),
    "only 0 bytes": lambda path, sample: path.write_bytes(b""),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("words", FAULTS)
def test_a_bad_sample_is_named_or_filled(tmp_path, server, shape, words):
    array = write_samples(tmp_path, shape)
    FAULTS[words](tmp_path / "5.npy", array[5])
    with pytest.raises(DataError, match=words) as caught:
        read_all(Dataset(tmp_path, format="npy-files"), server=server)
    assert "5.npy" in str(caught.value)
    (problem,) = problems_of(tmp_path, format="npy-files")
    assert "5.npy" in str(problem) and words in str(problem)
    with Loader(Dataset(tmp_path, format="npy-files", on_error="fill"), 11, server=server) as loader:
        (batch,) = loader
    assert batch.valid.tolist() == [number != 5 for number in range(11)]
    assert np.array_equal(batch["data"][batch.valid], array[batch.valid])


def test_samples_of_different_shapes_arrive_with_ragged(tmp_path, either_server):
    samples = [np.arange(rows * 2).astype(">i2").reshape(rows, 2) for rows in (3, 0, 5, 1)]
    for number, sample in enumerate(samples):
        np.save(tmp_path / f"{number}.npy", sample)
    data = Dataset(tmp_path, format="npy-files", ops=[ops.Ragged("data")])
    found = read_all(data, 3, shuffle=True, server=either_server)["data"]
    assert all(np.array_equal(a, b) and a.dtype.isnative for a, b in zip(found, samples, strict=True))


def test_parallel_samples_pair_by_the_wildcard(tmp_path, server):
    images, labels = write_samples(tmp_path, (100, 120), prefix="i"), write_samples(tmp_path, (), prefix="l")
    data = Dataset({"image": tmp_path / "i*.npy", "label": tmp_path / "l*.npy"}, format="npy-files")
    columns = read_all(data, shuffle=True, server=server)
    assert list(columns) == ["image", "label"]
    assert np.array_equal(columns["image"], images) and np.array_equal(columns["label"], labels)


def test_opening_reads_one_header_only(tmp_path):
    write_samples(tmp_path, (100, 120), count=50)
    before = counters.totals().get("local_bytes", 0)
    assert opened(tmp_path, format="npy-files").reader.layout.rows == 50
    assert counters.totals()["local_bytes"] - before <= 4096


@pytest.mark.parametrize("alike", [True, False])
def test_crop_reads_regions_only_once_all_samples_prove_to_have_one_shape(tmp_path, server, alike):
    samples = list(write_samples(tmp_path, (200, 300)))
    if not alike:
        samples[5] = samples[5].reshape(300, 200)
        np.save(tmp_path / "5.npy", samples[5])
    options = {"format": "npy-files", "ops": [ops.Crop("data", (10, 20), start=(3, 4))]}
    assert bool(opened(tmp_path, ragged={"data"}, **options).reader.region("data", (10, 20))) == alike
    found = read_all(Dataset(tmp_path, **options), shuffle=True, server=server)["data"]
    assert np.array_equal(found, [sample[3:13, 4:24] for sample in samples])
