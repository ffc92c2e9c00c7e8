"""Gzipped tar members, SequenceExample and zstd's long windows."""

import gzip
import io
import json
import sys
import tarfile

import pyarrow as pa
import pytest
from PIL import Image

from batchwire import DataError, Dataset, Error, LimitExceeded, ops
from tests.support import writers
from tests.support.internals import Rules
from tests.support.opening import manifest_of
from tests.support.reading import read_all, read_table


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def test_a_gzipped_member_is_served_as_the_plain_one_would_be(tmp_path, bucket, server):
    Image.new("RGB", (2, 2), (1, 2, 3)).save(png := io.BytesIO(), "png")
    plain = {"txt": "é".encode(), "json": b'{"a": 1}', "cls": b"7", "seg.png": png.getvalue(), "bin": b""}
    members = {f"{n}.{name}.gz": gzip.compress(data) for n in range(3) for name, data in plain.items()}
    path = write_tar(tmp_path / "a.tar", members)
    row = {"txt.gz": "é", "json.gz": '{"a": 1}', "cls.gz": 7, "seg.png.gz": png.getvalue(), "bin.gz": b""}
    for source in path, bucket.put(path):
        assert read_table(source, server=server) == [{"__key__": str(n), **row} for n in range(3)]
    data = Dataset(path, filter=[("cls.gz", "==", 7)], ops=[ops.Image("seg.png.gz", size=2)])
    assert read_all(data, server=server)["seg.png.gz"][:, 0, 0].tolist() == [[1, 2, 3]] * 3
    assert read_table(Dataset(path, _rules=Rules.V1), server=server)[0]["bin.gz"] == members["0.bin.gz"]


def test_gzipped_and_plain_members_make_one_column_and_a_cut_one_is_a_bad_row(tmp_path, server):
    joined = gzip.compress(b"b") + gzip.compress(b"c")
    path = write_tar(tmp_path / "a.tar", {"0.txt": b"a", "1.txt.gz": joined, "2.txt.gz": joined[:-1]})
    data = Dataset(path, columns=["txt;txt.gz"])
    assert read_table(data.select(slice(2)), server=server) == [{"txt": "a"}, {"txt": "bc"}]
    with pytest.raises(DataError, match=r"row 2 .*damaged gzip stream in its member 'txt.gz'"):
        read_table(data, server=server)
    assert len(read_table(Dataset(path, columns=["txt"]), server=server)) == 3


def test_a_sequence_example_has_a_column_for_each_feature_list(tmp_path, server):
    contexts = [{"id": [n], "tokens": [n]} for n in range(3)]
    lists = [
        {"tokens": [[1], [-2]], "frames": [[0.5, 1.5], [2.5, 3.5]], "words": [[b"a"]], "tags": [[], [b"t"]]},
        {"tokens": [], "frames": [[4.5]], "words": [[b"b"], [b""]]},
        {},
    ]
    path = writers.write_tfrecord(tmp_path / "a.tfrecord", contexts, lists)
    (manifest := tmp_path / "m.json").write_bytes(manifest_of(path))
    for source in path, manifest:
        assert pa.Table.from_pylist(read_table(source, server=server, shuffle=True)).to_pydict() == {
            "id": [0, 1, 2],
            "tokens": [0, 1, 2],
            "feature_lists/tokens": [[1, -2], [], None],
            "frames": [[[0.5, 1.5], [2.5, 3.5]], [[4.5]], None],
            "words": [[b"a"], [b"b", b""], None],
            "tags": [[[], [b"t"]], None, None],
        }
    path = writers.write_tfrecord(tmp_path / "b.tfrecord", [{}] * 2, [{"t": [[1], [2]]}, {"t": [[3]]}])
    assert read_all(Dataset(path, ops=[ops.Pad("t")]), server=server)["t"].tolist() == [[1, 2], [3, 0]]
    path = writers.write_tfrecord(tmp_path / "c.tfrecord", [{}], [{"t": [[1], [2.5]]}])
    with pytest.raises(DataError, match="'t' is a float_list"):
        read_all(path, server=server)


def frame(data, window_log):
    """A zstd frame that stores its bytes as they are, and does not state its size, as from a pipe."""
    blocks = [data[at : at + 65536] for at in range(0, len(data), 65536)]
    heads = [
        (len(block) << 3 | (n == len(blocks))).to_bytes(3, "little") for n, block in enumerate(blocks, 1)
    ]
    return (
        b"\x28\xb5\x2f\xfd\0" + bytes([(window_log - 10) << 3]) + b"".join(map(bytes.__add__, heads, blocks))
    )


def test_a_long_window_is_read_in_any_frame_of_any_format(tmp_path, server):
    lines = b"".join(json.dumps({"n": n, "pad": "x" * 500}).encode() + b"\n" for n in range(2000))
    for number, windows in enumerate([(31, 31), (20, 28), (30, 20), (31, 20), (29, 29)]):
        stream = frame(lines[:700_001], windows[0]) + frame(lines[700_001:], windows[1])
        (tmp_path / f"{number}.jsonl.zst").write_bytes(stream)
    assert read_all(tmp_path, 1000, server=server, shuffle=True)["n"].tolist() == [*range(2000)] * 5
    tar = write_tar(tmp_path / "a.tar", {"0.cls": b"4"}).read_bytes()
    (path := tmp_path / "a.tar.zst").write_bytes(frame(tar, 31))
    assert read_all(path, server=server)["cls"].tolist() == [4]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Python has the decoder itself")
def test_a_long_window_names_the_extra_that_it_needs(serve, tmp_path):
    (path := tmp_path / "a.jsonl.zst").write_bytes(frame(b'{"a": 1}\n', 31))
    (tmp_path / "backports.py").touch()
    with pytest.raises(Error, match=r"zstd window of over 128 MiB.*\[zstd\]") as caught:
        read_all(path, server=serve(env={"PYTHONPATH": str(tmp_path)}).address)
    assert "damaged" not in str(caught.value)


def test_a_long_window_that_is_cut_damaged_or_over_the_limit_is_refused(tmp_path, server):
    whole, path = frame(b'{"a": 1}\n', 31), tmp_path / "a.jsonl.zst"
    for stream in whole[:-1], whole + whole[:3], whole + whole[:-1], whole + b"\0" + whole[1:]:
        path.write_bytes(stream)
        with pytest.raises(DataError, match="truncated or damaged"):
            read_all(path, server=server)
    path.write_bytes(frame(b'{"a": 1}\n', 32))
    with pytest.raises(LimitExceeded, match="zstd window"):
        read_all(path, server=server)
