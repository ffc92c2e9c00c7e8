"""Damaged npy, npz and manifest files give our own errors, and never other values than numpy's."""

import contextlib
import io
import json
import os
import random
import warnings

import numpy as np
import pytest

import batchwire
from batchwire import DataError, LimitExceeded
from tests.support.internals import load_npy
from tests.support.opening import columns_of, manifest_of, opened, parts_of, problems_of, signed

CASES = int(os.environ.get("BATCHWIRE_FUZZ_CASES", "250"))
RECORD = np.dtype([("a", ">i2", (2,)), ("b", [("c", "<U2"), ("d", "<M8[s]")])], align=True)
ARRAYS = [
    np.arange(24, dtype="<f4").reshape(4, 3, 2),
    np.arange(12, dtype=">i8").reshape(3, 4).T,
    np.array(["ab", "c", "", "d"]),
    np.ones(4, RECORD),
]
WORDS = [
    *"()[]{},:'\"\\-L09 ",
    "True",
    "'|O'",
    "<U0",
    "|V0",
    "9" * 10,
    "9" * 19,
    "(0,)",
    "[]",
    "\\ud800",
    "M8",
]
VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**40,
    2**62,
    2**70,
    1.5,
    "",
    "x",
    "/",
    "|O",
    "\ud800",
    [],
    [0],
    [2**40],
    {},
]


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def with_header(text, data=b""):
    text = text.encode("latin-1")
    return b"\x93NUMPY\x02\x00" + len(text).to_bytes(4, "little") + text + data


def header(descr="'<i4'", shape="(1,)", order="False"):
    return f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}"


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        match rng.randrange(8):
            case 0:
                del data[at + 1 :]
            case 1:
                data[at : at + 4] = rng.choice([b"\xff\xff\xff\xff", b"\0\0\0\0", b"\xff\xff\xff\x7f"])
            case 2 | 3:
                data[at] = rng.randrange(256)
            case _:
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def reword(data, rng):
    """Another header of a consistent length, so that the parser is reached."""
    end = data.index(b"\n")
    text = data[10:end].decode().rstrip()
    for _ in range(rng.choice([1, 1, 2])):
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(WORDS) + text[at + rng.randrange(4) :]
    return with_header(text, rng.choice([data[end + 1 :]] * 3 + [b""]))


def read_every_way(source, **options):
    """The columns, or None if they were refused."""
    try:
        reader = opened(source, **options).reader
        if reader.layout.rows > 1000 or reader.layout.row_bytes > 1 << 20:  # as an empty axis allows
            return None
        if reader.layout.random_access:
            with contextlib.suppress(batchwire.Error):
                reader.take(np.arange(reader.layout.rows)[::-1], {})
        return columns_of(reader, 40)
    except batchwire.Error:
        return None


def test_a_damaged_npy_is_refused_or_read_as_numpy_reads_it(tmp_path):
    rng, path, compared = random.Random(1), tmp_path / "a.npy", 0
    for _ in range(CASES):
        data = rng.choice([damage, reword])(saved(np.save, rng.choice(ARRAYS)), rng)
        path.write_bytes(data)
        read_every_way(path, format="npy-files")
        columns = read_every_way(path)
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = np.load(path) if columns else None
        except Exception:  # we take a few spellings that numpy does not
            continue
        for name, values in (columns or {}).items():
            stored = expected[name] if expected.dtype.names else expected
            if stored.dtype.itemsize and not values.dtype.names:
                assert values.tobytes() == stored.astype(values.dtype).tobytes(), data
                compared += 1
    assert compared


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_read_exactly(tmp_path, save):
    rng, path = random.Random(2), tmp_path / "a.npz"
    for _ in range(CASES):
        arrays = {"x": rng.choice(ARRAYS[:3]), "y": np.arange(4)}
        path.write_bytes(data := damage(saved(save, **arrays), rng))
        if (columns := read_every_way(path)) is not None:
            assert columns.keys() == arrays.keys(), data
            assert all(np.array_equal(columns[name], arrays[name]) for name in arrays), data


def test_damage_to_a_members_name_does_not_hide_its_column(tmp_path):
    before, _, after = saved(np.savez, x=np.arange(4), y=np.arange(4)).rpartition(b"y.npy")
    for name in b"\0.npy", b"y.npx":
        (tmp_path / "a.npz").write_bytes(before + name + after)
        with pytest.raises(DataError, match="damaged"):
            opened(tmp_path / "a.npz")


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("kind", ["npy", "npz", "npy-files", "parallel"])
def test_a_damaged_or_lying_manifest_is_refused_or_gives_the_true_rows(tmp_path, kind):
    rng, path, x = random.Random(3), tmp_path / "manifest", ARRAYS[0]
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "x.npz", data=x, y=np.arange(4))
    source = {"npz": tmp_path / "x.npz", "parallel": {"data": tmp_path / "x.npy"}}.get(
        kind, tmp_path / "x.npy"
    )
    original = manifest_of(source, format="npy" if kind == "parallel" else kind)
    for _ in range(CASES // 2):
        manifest = json.loads(original)
        holder, key = rng.choice(list(slots(manifest)))
        holder[key] = rng.choice(VALUES)
        path.write_bytes(data := rng.choice([damage(original, rng), *[signed(manifest)] * 4]))
        if "data" in (columns := read_every_way(path) or {}):
            assert np.array_equal(columns["data"], x[None] if kind == "npy-files" else x), data
        assert all(isinstance(problem, batchwire.Error) for problem in problems_of(path))


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (b"", DataError, "truncated"),
        (b"\x93NUMPY\x04\x00\x10\x00" + b" " * 16, DataError, "version 4.0"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", LimitExceeded, "header"),
        (with_header("[" * 100_000), LimitExceeded, "nesting"),
        (with_header("-" * 100_000 + "1"), DataError, "header"),
        (with_header(header("__import__('os').getpid()")), DataError, "header"),
        (with_header(header("'(99999,99999)i4,i4'")), DataError, "not a dtype"),
        (with_header(header("'<M8[0s]'"), bytes(8)), DataError, "not a dtype"),
        (with_header(header("'<U999999999'")), LimitExceeded, "Bytes"),
        (with_header(header("[('a', '<i4', (65536, 65536))]")), LimitExceeded, "Bytes"),
        (with_header(header("[('a', '<i2'), ('a', '<i2')]"), bytes(4)), DataError, "header"),
        (with_header(header("[('a', [('b', '|O')])]")), DataError, "pickled"),
        (with_header(header(shape="(-1,)")), DataError, "header"),
        (with_header(header(shape="(True,)"), bytes(4)), DataError, "header"),
        (with_header(header(shape=f"({2**40},)")), DataError, "truncated"),
        (with_header(header(shape=f"({2**40}, 0)")), LimitExceeded, "rows"),
        (with_header(header(shape=f"(0, {2**40})")), LimitExceeded, "row"),
        (with_header(header(shape=f"(0, {2**62}, {2**62})")), DataError, "shape"),
        (with_header(header(order="1"), bytes(4)), DataError, "header"),
        (with_header(header("'<U1'"), b"\xff" * 4), DataError, "not Unicode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_gets_its_own_error_naming_the_file(tmp_path, data, error, words):
    (tmp_path / "bad.npy").write_bytes(data)
    with pytest.raises(error, match=words) as caught:
        parts_of(opened(tmp_path / "bad.npy").reader)
    assert "bad.npy" in str(caught.value)


def test_old_spellings_of_a_header_are_read():
    text = (
        """{u"shape": (2L, 1L), 'descr': [((u'title', u'caf\\xe9'), '>i2', 2)], 'fortran_order': False, }"""
    )
    array = load_npy(with_header(text, bytes([0, 1, 0, 2, 0, 3, 0, 4])))
    assert array["café"].tolist() == [[[1, 2]], [[3, 4]]]
    assert array.dtype.isnative
