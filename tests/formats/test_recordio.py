"""RecordIO through the public client: MXNet's own files, and the ways in which an .idx gets edited."""

import os
import shutil
import struct

import numpy as np
import pytest

from batchwire import DataError, Dataset, Loader, NotFound, Shuffle, ops
from tests.support import corpus
from tests.support.opening import manifest_of
from tests.support.reading import read_all, warnings_of
from tests.support.recordio import MAGIC, frame, pack, write_records

LARGE = 40_000  # local rows of this size are read one by one, and smaller ones in runs


def payload(number, size=10):
    return np.random.default_rng(number).bytes(size + number % 7)


def numbered(path, count=12, size=10, **options):
    return write_records(
        path, [pack(number, number, payload(number, size)) for number in range(count)], **options
    )


def index_lines(path):
    return path.with_suffix(".idx").read_text().splitlines()


def write_index(path, lines):
    path.with_suffix(".idx").write_text("".join(f"{line}\n" for line in lines))


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def ids(source, server, size=10, **options):
    """The ids of a `numbered` file's rows, having checked their other columns."""
    found = read_all(source, server=server, **options)
    assert found["label"].tolist() == found["id"].tolist()
    assert found["data"].tolist() == [payload(number, size) for number in found["id"].tolist()]
    return found["id"].tolist()


def refusal_of(source, server):
    with Loader(source, server=server) as loader, pytest.raises(DataError) as caught:
        len(loader)
    return str(caught.value)


@pytest.fixture(scope="module")
def uploaded(s3, tmp_path_factory):
    return s3.prefix(tmp_path_factory.mktemp("corpus").name).put(corpus.ROOT / "recordio")


@pytest.mark.parametrize(("path", "expected"), corpus.entries("recordio"))
def test_mxnets_own_files_give_the_values_that_it_reads(path, expected, uploaded, either_server):
    columns, raw = expected["columns"], expected["payload"] == "raw"
    varying = not raw and columns["label"]["shape"][1] is None and "insightface" not in expected
    partial = expected.get("idx") and len(expected["idx"]["keys"]) < expected["rows"]
    for source in path, f"{uploaded}/{path.relative_to(corpus.ROOT / 'recordio')}":
        dataset = Dataset(
            source,
            format="recordio-raw" if raw else None,
            ops=[ops.Ragged("label")] * varying,
            accept=["partial_index"] * bool(partial) + ["empty"] * (not expected["rows"]),
        )
        for shuffle in False, True:
            found = read_all(dataset, 5, shuffle=shuffle, server=either_server)
            if raw:
                assert corpus.digest(found.get("data", [])) == columns["record"]["sha256"]
            elif faces := expected.get("insightface"):
                assert corpus.digest(found["data"]) == faces["data_sha256"]
                assert (found["label"].tolist(), found["label"].dtype) == (faces["classes"], np.int64)
            elif partial:
                records = list(map(pack, found["label"], found["id"], found["data"]))
                assert corpus.digest(records) == expected["idx"]["record_sha256"]
            else:
                found["label"] = [np.atleast_1d(label) for label in found["label"]]
                for name in "data", "label", "id":
                    assert corpus.digest(found[name]) == columns[name]["sha256"]


@pytest.mark.parametrize("size", [10, LARGE])
@pytest.mark.parametrize("shuffle", [False, True])
def test_shards_on_disk_and_s3_with_and_without_an_index_mix(tmp_path, bucket, either_server, size, shuffle):
    payloads = [payload(number, size) for number in range(40)]
    payloads[3], payloads[13], payloads[24] = (
        b"",
        MAGIC * 3 + payloads[13],
        bytes(size) + b"xx" + MAGIC + b"..",
    )
    records = [pack([number, 0.5], 2**63 + number, data) for number, data in enumerate(payloads)]
    for shard in range(4):
        write_records(tmp_path / f"{shard // 2}/{shard}.rec", records[shard * 10 :][:10], index=shard % 2)
    write_records(tmp_path / "0/empty.rec", [])
    for source in [tmp_path / "0", bucket.put(tmp_path / "1")], tmp_path:
        found = read_all(source, shuffle=shuffle, server=either_server)
        assert list(found) == ["data", "label", "id"]
        assert found["data"].tolist() == payloads
        assert (found["label"].dtype, found["label"].tolist()) == (np.float32, [[n, 0.5] for n in range(40)])
        assert (found["id"].dtype, found["id"].tolist()) == (np.uint64, [2**63 + n for n in range(40)])


def test_columns_are_chosen_and_an_unknown_one_is_named(tmp_path, server):
    path = numbered(tmp_path / "a.rec", size=LARGE)
    assert list(read_all(Dataset(path, columns=["id", "label"]), server=server)) == ["id", "label"]
    with pytest.raises(NotFound, match="Did you mean 'label'"):
        read_all(Dataset(path, columns=["labels"]), server=server)


@pytest.mark.parametrize("size", [10, LARGE])
def test_labels_of_another_shape_need_an_op(tmp_path, server, size):
    labels = [[1, 2], [3, 4], 5, [6], [7, 8, 9]]
    path = write_records(tmp_path / "a.rec", [pack(label, 0, bytes(size)) for label in labels])
    with pytest.raises(DataError, match=r"row 2 of .*a\.rec.*'label'.*Ragged.*Pad.*Crop"):
        read_all(path, server=server)
    found = read_all(Dataset(path, ops=[ops.Ragged("label")]), server=server)
    assert [label.tolist() for label in found["label"]] == [[1, 2], [3, 4], [5], [6], [7, 8, 9]]
    assert found["data"].tolist() == [bytes(size)] * 5
    assert len(read_all(Dataset(path, columns=["data"]), server=server)["data"]) == 5


@pytest.mark.parametrize(("label", "shape"), [(1, (3,)), ([1], (3, 1))])
def test_only_a_scalar_label_has_no_axis(tmp_path, server, label, shape):
    path = write_records(tmp_path / "a.rec", [pack(label, 0, b"x")] * 3)
    assert read_all(path, server=server)["label"].shape == shape


def test_records_with_no_header_say_which_format_reads_them(tmp_path, server):
    records = [b"", b"short", b"a sentence that is longer than any header", MAGIC]
    path = write_records(tmp_path / "a.rec", records)
    with pytest.raises(DataError, match="recordio-raw"):
        read_all(path, server=server)
    assert read_all(Dataset(path, format="recordio-raw"), server=server)["data"].tolist() == records


SPELLINGS = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "spaces": lambda text: text.replace("\t", " ").encode(),
    "padded": lambda text: text.replace("\t", "  \t ").replace("\n", " \t\n\n ").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "reversed": lambda text: "\n".join(text.splitlines()[::-1]).encode(),
    "named keys": lambda text: "".join(f"café no. {line}\n" for line in text.splitlines()).encode("latin-1"),
    "huge keys": lambda text: "".join(f"{'9' * 30}{line}\n" for line in text.splitlines()).encode(),
    "third field": lambda text: text.replace("\n", "\t44\n").encode(),
}


@pytest.mark.parametrize("count", [12, 2000])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_index_reads_the_same_however_it_was_saved(tmp_path, server, spelling, count):
    path = write_records(tmp_path / "a.rec", [pack(0, number, b"") for number in range(count)])
    path.with_suffix(".idx").write_bytes(SPELLINGS[spelling](path.with_suffix(".idx").read_text()))
    assert read_all(path, 1000, server=server)["id"].tolist() == list(range(count))


@pytest.mark.parametrize("size", [10, LARGE])
@pytest.mark.parametrize("names", [("a.rec", "a.idx"), ("A.B.REC", "A.B.IDX")])
def test_a_filtered_index_gives_its_records_in_file_order_once_it_is_accepted(tmp_path, server, size, names):
    path = numbered(tmp_path / "new.rec", size=size)
    write_index(path, [index_lines(path)[number] for number in (9, 2, 5, 6)])
    path.with_suffix(".idx").rename(tmp_path / names[1])
    data = Dataset(path := path.rename(tmp_path / names[0]), accept=["partial_index"])
    assert "partial_index" in refusal_of(path, server)
    assert ids(data, server, size, shuffle=True) == [2, 5, 6, 9]
    assert not warnings_of(data, server=server)


@pytest.mark.parametrize(("count", "size"), [(300, 10), (300, 5000)], ids=["small", "large"])
@pytest.mark.parametrize("keys", ["ascending", "shuffled", "names"])
def test_one_missing_line_is_refused_on_opening(tmp_path, bucket, server, count, size, keys):
    names = {"ascending": range(count), "shuffled": np.random.default_rng(0).permutation(count).tolist()}
    path = numbered(tmp_path / "a.rec", count, size, keys=names.get(keys, [f"k{n}" for n in range(count)]))
    lines = index_lines(path)
    for lost in 0, 101, count - 1:
        write_index(path, lines[:lost] + lines[lost + 1 :])
        for source in path, bucket.put(tmp_path):
            assert "partial_index" in refusal_of(source, server)


@pytest.mark.parametrize("on_error", ["raise", "fill"])
@pytest.mark.parametrize("before", [b"", MAGIC], ids=["whole", "split"])
def test_a_gap_that_opening_cannot_see_is_refused_when_it_is_met(tmp_path, server, on_error, before):
    payloads = [bytes(LARGE)] * 50 + [before, b""] + [bytes(LARGE)] * 50
    keys = [*range(51), 0, *range(51, 101)]
    path = write_records(tmp_path / "a.rec", [pack(0, 0, data) for data in payloads], keys)
    write_index(path, [line for number, line in enumerate(index_lines(path)) if number != 51])
    with pytest.raises(DataError, match="partial_index"):
        read_all(Dataset(path, on_error=on_error), server=server)
    assert len(read_all(Dataset(path, accept=["partial_index"]), server=server)["id"]) == 101


def test_a_manifest_does_not_hide_a_partial_index(tmp_path, server):
    path = numbered(tmp_path / "a.rec")
    write_index(path, index_lines(path)[:5])
    with pytest.raises(DataError, match="partial_index"):
        manifest_of(path)
    (manifest := tmp_path / "manifest.json").write_bytes(manifest_of(path, accept=["partial_index"]))
    assert ids(Dataset(manifest, accept=["partial_index"]), server) == list(range(5))


def test_an_edited_index_is_seen_by_a_server_that_has_read_the_old_one(tmp_path, server):
    path = numbered(tmp_path / "a.rec")
    assert ids(path, server) == list(range(12))
    write_index(path, index_lines(path)[:3])
    assert ids(Dataset(path, accept=["partial_index"]), server) == [0, 1, 2]


def test_repeated_keys_lose_no_record_and_repeated_lines_add_none(tmp_path, server):
    path = numbered(tmp_path / "a.rec", keys=[number % 6 for number in range(12)])
    with pytest.warns(Warning, match="one key to several"):
        assert ids(path, server) == list(range(12))
    write_index(path, index_lines(path) * 2)
    with pytest.warns(Warning, match="more than once"), pytest.warns(Warning, match="one key to several"):
        assert ids(path, server) == list(range(12))


@pytest.mark.parametrize("mark", ["#", "# "])
def test_a_line_that_is_commented_out_is_refused_but_a_name_may_start_so(tmp_path, server, mark):
    with pytest.raises(DataError, match=r"Line 2 of .*a\.idx.*no comments"):
        ids(numbered(tmp_path / "a.rec", 3, keys=[0, f"{mark}1", 2]), server)
    assert ids(numbered(tmp_path / "b.rec", 3, keys=["cat", f"{mark}1", 2]), server) == [0, 1, 2]


@pytest.mark.parametrize(
    "line", ["key\toffset", "7", "7\t-40", "7\t4e1", "7,40", "7 40 80", "7\t" + "9" * 30]
)
def test_a_line_that_is_not_a_key_and_an_offset_is_quoted(tmp_path, server, line):
    path = numbered(tmp_path / "a.rec")
    write_index(path, [*index_lines(path)[:2], line])
    with pytest.raises(DataError, match=r"Line 3 of .*a\.idx"):
        read_all(path, server=server)


@pytest.mark.parametrize("size", [4, 30])
def test_the_index_of_an_older_file_is_refused_on_opening(tmp_path, server, size):
    numbered(tmp_path / "a.rec")
    path = numbered(tmp_path / "a.rec", size=size, index=False)
    with Loader(path, server=server) as loader, pytest.raises(DataError, match=r"a\.idx.*a\.rec.*stale"):
        len(loader)


@pytest.mark.parametrize("size", [12, LARGE])
@pytest.mark.parametrize("where", ["mid-record", "unaligned magic", "later part", "past the end"])
def test_one_wrong_offset_is_an_error_and_never_a_misread(tmp_path, server, size, where):
    lookalike = frame(pack(9, 9, b"fake"))
    odd = pack(1, 1, bytes(size + 2) + lookalike + b".." + MAGIC + pack(9, 9, b"fake"))
    records = [pack(0, 0, bytes(size))] * 30
    path = write_records(tmp_path / "a.rec", [*records[:2], odd, *records])
    content, start = path.read_bytes(), int(index_lines(path)[2].split()[1])
    offset = {
        "mid-record": start + 16,
        "unaligned magic": content.index(lookalike),
        "later part": content.index(MAGIC, content.index(lookalike) + 4),
        "past the end": len(content),
    }[where]
    write_index(path, [*index_lines(path)[:2], f"2\t{offset}", *index_lines(path)[3:]])
    with pytest.raises(DataError, match=r"a\.rec"):
        read_all(path, server=server)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("lost", [1, 4, 12, 20, 52, 56])
@pytest.mark.parametrize("last", [bytes(28), bytes(12) + MAGIC + bytes(8)], ids=["whole", "split"])
def test_a_truncated_file_is_refused_on_opening(tmp_path, server, index, lost, last):
    path = write_records(tmp_path / "a.rec", [pack(0, 0, bytes(28))] * 20 + [pack(0, 0, last)], index=index)
    os.truncate(path, path.stat().st_size - lost)
    with Loader(path, server=server) as loader, pytest.raises(DataError, match=r"a\.rec.*truncated"):
        len(loader)


@pytest.mark.parametrize("index", [True, False])
def test_another_kind_of_file_is_called_that(tmp_path, server, index):
    path = numbered(tmp_path / "a.rec", index=index)
    path.write_bytes(b"version https://git-lfs.example/spec/v1\n")
    with pytest.raises(DataError, match=r"a\.rec.*not RecordIO"):
        read_all(path, server=server)


@pytest.mark.parametrize("size", [100, LARGE])
@pytest.mark.parametrize("row", [0, 5])
@pytest.mark.parametrize(
    ("at", "content"),
    [(0, b"junk"), (4, struct.pack("<I", 32)), (4, struct.pack("<I", 1 << 28)), (8, b"\xff" * 4)],
    ids=["magic", "shorter", "longer", "label count"],
)
def test_a_damaged_record_is_named_or_becomes_a_filler(tmp_path, server, size, row, at, content):
    path = numbered(tmp_path / "a.rec", size=size)
    overwrite(path, int(index_lines(path)[row].split()[1]) + at, content)
    with pytest.raises(DataError, match=rf"row {row} of .*a\.rec"):
        read_all(path, server=server)
    with Loader(Dataset(path, on_error="fill"), 12, server=server) as loader:
        (batch,) = loader
    good = [number for number in range(12) if number != row]
    assert batch.index[batch.valid].tolist() == batch["id"][batch.valid].tolist() == good
    assert batch["data"][batch.valid].tolist() == [payload(number, size) for number in good]


def faces(path, classes, *, order="images, identities, zero", vector=False, **options):
    """InsightFace's layout. Image `key` has the payload `payload(key)`."""
    first, count = len(classes) + 1, len(set(classes))
    ranges = [
        (classes.index(name) + 1, classes.index(name) + classes.count(name) + 1) for name in set(classes)
    ]
    parts = {
        "images": {
            key: pack([name, 1] if vector else name, key, payload(key)) for key, name in enumerate(classes, 1)
        },
        "identities": {key: pack(keys, key, b"") for key, keys in enumerate(ranges, first)},
        "zero": {0: pack([first, first + count], 0, b"")},
    }
    records = {key: record for part in order.split(", ") for key, record in parts[part].items()}
    return write_records(path, records.values(), records, **options)


@pytest.mark.parametrize("format", [None, "recordio", "insightface"])
@pytest.mark.parametrize("order", ["images, identities, zero", "images, zero, identities", "zero, images"])
@pytest.mark.parametrize(("index", "vector"), [(True, False), (True, True), (False, True)])
def test_insightface_gives_its_images_and_their_classes(tmp_path, server, format, order, index, vector):
    classes = [0, 0, 1, 2, 2, 2]
    path = faces(tmp_path / "train.rec", classes, order=order, vector=vector, index=index)
    found = read_all(Dataset(path, format=format), server=server)
    assert (found["label"].dtype, found["label"].tolist()) == (np.int64, classes)
    assert found["data"].tolist() == [payload(key) for key in range(1, 7)]


@pytest.mark.parametrize("first", [2**24 + 1, 2**24 + 3])
def test_insightface_keeps_its_last_image_when_a_float_cannot_count_them(tmp_path, server, first):
    records = {key: pack(7, key, b"face") for key in (1, first - 2, first - 1)}
    records |= {first: pack([1, first], first, b""), 0: pack([first, first + 1], 0, b"")}
    path = write_records(tmp_path / "a.rec", records.values(), records)
    assert read_all(path, server=server)["id"].tolist() == [1, first - 2, first - 1]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("payloads", [[b"x"] * 6, [b""] * 6, [b"", *[b"x"] * 5]])
def test_ordinary_vector_labels_are_not_taken_for_insightface(tmp_path, server, payloads, index):
    records = [pack([3, 5], key, data) for key, data in enumerate(payloads)]
    found = read_all(write_records(tmp_path / "a.rec", records, index=index), server=server)
    assert found["label"].tolist() == [[3, 5]] * 6


def test_insightface_without_its_key_zero_is_read_on_request(tmp_path, server):
    faces(tmp_path / "1.rec", [0, 1])
    numbered(tmp_path / "2.rec", 3)
    with pytest.raises(DataError, match=r"2\.rec.*1\.rec.*insightface"):
        read_all(tmp_path, server=server)
    dataset = Dataset(tmp_path, format="insightface")
    assert read_all(dataset, server=server)["label"].tolist() == [0, 1, 0, 1, 2]
    write_records(tmp_path / "3.rec", [pack(0.5, 0, b"face")])
    with pytest.raises(DataError, match=r"3\.rec.*a number that is not a class"):
        read_all(dataset, server=server)


def test_a_manifest_and_a_copy_on_s3_give_the_same_order(tmp_path, bucket, server):
    numbered(tmp_path / "data/1.rec", 50)
    numbered(tmp_path / "data/2.rec", 50, index=False)
    manifest = manifest_of(tmp_path / "data")
    (tmp_path / "manifest.json").write_bytes(manifest)
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    runs = []
    for source in tmp_path / "copy", tmp_path / "manifest.json", bucket.put(tmp_path / "data"):
        with Loader(source, 10, shuffle=Shuffle(window_rows=40, block_rows=5), server=server) as loader:
            runs.append([(batch["id"].tolist(), batch["data"].tolist()) for batch in loader])
    assert runs[0] == runs[1] == runs[2]
