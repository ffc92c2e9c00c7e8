"""The compiled loops and their numpy stand-ins both do what numpy does."""

import importlib
import os
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.internals import kernel
from tests.support.tools import strict


@pytest.fixture(params=["compiled", "numpy"], autouse=True)
def either_kernel(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernel.files, "native", None)
        monkeypatch.setattr(kernel.interleaved, "native", None)
        monkeypatch.setattr(kernel.sorting, "native", None)
    elif not kernel.native:
        pytest.skip("the kernel was not compiled")


@given(
    widths=st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, 12, 600]), min_size=1, max_size=5),
    parts=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 150)), min_size=1, max_size=6),
    count=st.integers(1, 200),
    seed=st.integers(0, 99),
)
def test_gathering_agrees_with_numpy(widths, parts, count, seed):
    random, edges = np.random.default_rng(seed), np.cumsum(parts).reshape(-1, 2).tolist()
    columns = [random.integers(256, size=(edges[-1][1], width), dtype=np.uint8) for width in widths]
    packed = [kernel.interleave([column[a:b] for column in columns], b - a) for a, b in edges]
    table = [(a, b, part.ctypes.data) for (a, b), part in zip(edges, packed, strict=True)]
    records = kernel.InterleavedRows(np.array(table), sum(widths))
    present = np.concatenate([np.arange(a, b) for a, b in edges])
    rows, outs = random.choice(present, count), [np.zeros((count, width), np.uint8) for width in widths]
    fields = list(zip(np.cumsum([0, *widths]).tolist(), outs, strict=False))
    records.gather(rows, fields)
    for column, out in zip(columns, outs, strict=True):
        assert np.array_equal(out, column[rows])
    rows[random.integers(count)] = random.choice(np.setdiff1d(np.arange(-1, edges[-1][1] + 1), present))
    with pytest.raises(IndexError):
        records.gather(rows, fields)


@pytest.mark.parametrize("widths", [[4, 8, 1, 8, 4], [56]])
def test_large_gathers_and_runs_of_rows_agree_with_numpy(widths):
    random, edges = np.random.default_rng(0), [(0, 50_001), (50_001, 90_000)]
    columns = [random.integers(256, size=(90_000, width), dtype=np.uint8) for width in widths]
    packed = [kernel.interleave([column[a:b] for column in columns], b - a) for a, b in edges]
    table = [(a, b, part.ctypes.data) for (a, b), part in zip(edges, packed, strict=True)]
    records = kernel.InterleavedRows(np.array(table), sum(widths))
    rows = np.add.outer([49_995, *random.integers(89_990, size=6000)], range(11)).ravel()
    rooms = [np.zeros(len(rows) * width + 64, np.uint8) for width in widths]
    outs = [room[-room.ctypes.data % 64 :][: len(room) - 64].reshape(len(rows), -1) for room in rooms]
    fields = list(zip(np.cumsum([0, *widths]).tolist(), outs, strict=False))
    records.gather(rows, fields)
    assert all(np.array_equal(out, column[rows]) for column, out in zip(columns, outs, strict=True))
    rows[-11:] = range(89_990, 90_001)
    with pytest.raises(IndexError, match=r"90000|A row"):
        records.gather(rows, fields)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 64, 1000])
def test_searching_agrees_with_numpy(count):
    random = np.random.default_rng(count)
    edges, values = np.sort(random.integers(500, size=count)), random.integers(-2, 502, size=(7, 99))
    assert np.array_equal(kernel.last_at_or_before(edges, values), edges.searchsorted(values, "right") - 1)


@pytest.mark.parametrize("count", [0, 1, 2, 255, 256, 257, 5000, 1 << 16, (1 << 22) + 1])
def test_hashes_sort_as_numpy_sorts_them(count):
    hashes = np.random.default_rng(count).integers(2**64, size=count, dtype=np.uint64)
    hashes[count // 2 :][:3] = hashes[:1]
    hashes[-2:] = [2**64 - 1, 0][:count]
    expected = np.sort(hashes)
    kernel.sort_hashes(hashes)
    assert np.array_equal(hashes, expected)


@pytest.fixture
def files(tmp_path):
    contents = np.random.default_rng(0).integers(256, size=(3, 20_000), dtype=np.uint8)
    paths = [os.fsencode(tmp_path / str(number)) for number in range(3)]
    for path, content in zip(paths, contents, strict=True):
        content.tofile(os.fsdecode(path))
    return (
        paths,
        [(20_000, os.stat(path).st_mtime_ns, kernel.fold_inode(os.stat(path))) for path in paths],
        contents,
    )


wanted_ranges = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 10_000), st.integers(0, 10_000)), min_size=1, max_size=20
)


@settings(max_examples=50)
@given(wanted=wanted_ranges, cold=st.booleans())
def test_reading_agrees_with_numpy(files, wanted, cold):
    paths, stamps, contents = files
    for path in paths if cold else ():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    targets = np.cumsum([0, *(length for _, _, length in wanted)])
    out = np.zeros(targets[-1], np.uint8)
    kernel.read_ranges(paths, stamps, np.column_stack([wanted, targets[:-1]]), out)
    assert np.array_equal(out, np.concatenate([contents[f, at : at + n] for f, at, n in wanted]))


@pytest.mark.parametrize("others", [0, 2])
@pytest.mark.parametrize("fault", ["past its end", "touched", "deleted"])
def test_a_read_that_cannot_be_trusted_raises(files, fault, others):
    paths, stamps, _ = files
    if fault == "touched":
        os.utime(paths[1], ns=(0, 0))
    elif fault == "deleted":
        os.unlink(paths[1])
    ranges = [(1, 19_901 if fault == "past its end" else 0, 100, 0), (0, 0, 100, 100), (2, 0, 100, 200)]
    with pytest.raises(kernel.ReadFailed) as caught:
        kernel.read_ranges(paths, stamps, np.array(ranges[: 1 + others]), np.zeros(300, np.uint8))
    assert caught.value.file == 1


@pytest.mark.skipif(not strict(), reason="only CI is sure to have a compiler")
def test_every_kernel_was_compiled():
    """An install goes on without one that fails to build, and its tests are then skipped."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    has_jpeg = not subprocess.run(
        ["cc", "-E", "-"], input=b"#include <jpeglib.h>", capture_output=True
    ).returncode
    for module in project["tool"]["setuptools"]["ext-modules"]:
        if has_jpeg or "libraries" not in module:
            assert importlib.import_module(module["name"])
