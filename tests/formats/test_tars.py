"""Tars as archivers write them: members in any order, links, and padding."""

import gzip
import io
import json
import random
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, ops
from tests.support.internals import Rules, webdataset_reading
from tests.support.opening import manifest_of, opened, rows_of, signed
from tests.support.reading import read_all, read_table, warnings_of


def write(path, members, format=tarfile.PAX_FORMAT):
    """Each member is a name with its bytes, or with a kind of link and its target."""
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", format=format) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def rows_by_tarfile(path):
    rows = {}
    with tarfile.open(path) as archive:
        for member in archive:
            key, dot, extension = member.name.rpartition(".")
            if dot:
                rows.setdefault(key, {"__key__": key})[extension] = archive.extractfile(member).read()
    return list(rows.values())


def present(rows):
    return [{name: cell for name, cell in row.items() if cell is not None} for row in rows]


@settings(max_examples=60)
@given(
    st.data(), st.sampled_from(["tar", "tar.gz"]), st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
)
def test_members_in_any_order_and_links_make_one_row_for_each_key(
    tmp_path_factory, monkeypatch, data, suffix, format
):
    monkeypatch.setattr(webdataset_reading, "_PASS_BYTES", data.draw(st.sampled_from([1, 5000, 1 << 20])))
    folder, expected = tmp_path_factory.mktemp("tars"), []
    names = [f"d/{key}.{extension}" for key in ("a", "b", "c" * 120) for extension in ("x", "y")]
    for number in range(2):
        members = [("d/blob", b"of no sample")]
        for name in data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True)):
            earlier = data.draw(st.sampled_from(members))[0]
            links = [(tarfile.LNKTYPE, earlier), (tarfile.SYMTYPE, f"../{earlier}")]
            members.append((name, data.draw(st.binary(max_size=600) | st.sampled_from(links))))
        expected += rows_by_tarfile(write(folder / f"{number}.{suffix}", members, format))
    reader = opened(folder).reader
    assert present(rows_of(reader, data.draw(st.sampled_from([1, 1 << 20])))) == expected
    if suffix == "tar":
        rows = data.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1, max_size=9))
        assert reader.take(np.array(rows), {})["__key__"].to_pylist() == [
            expected[n]["__key__"] for n in rows
        ]


APART = [(f"{key}.{extension}", f"{key}{extension}".encode()) for extension in "xy" for key in range(30)]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_members_that_lie_apart_are_joined_by_every_route(tmp_path, bucket, server, suffix):
    path = write(tmp_path / f"a.{suffix}", APART)
    expected, manifest = rows_by_tarfile(path), json.loads(manifest_of(path))
    sources = [path, bucket.put(path), tmp_path / "new.json", tmp_path / "old.json"]
    sources[2].write_bytes(signed(manifest))
    header = manifest["groups"][0]["shards"][0]["header"]
    del header["problem"], header["regrouped"]
    header["notes"] = len(manifest["values"])
    manifest["values"].append({"scattered": "0.y"})
    sources[3].write_bytes(signed(manifest))
    for source in sources:
        assert read_table(source, shuffle=True, server=server) == expected
        assert not warnings_of(source, server=server)
        halves = present(read_table(Dataset(source, _rules=Rules.V1), server=server))
        assert halves == [{"__key__": name[:-2], name[-1]: content} for name, content in APART]
    assert read_table(Dataset(path, filter=[("y", "==", b"7y")]), server=server) == [expected[7]]


def test_a_key_that_comes_again_whole_is_another_sample(tmp_path, server):
    members = [(f"{key}.{extension}", key.encode()) for key in "aba" for extension in "xy"]
    assert read_all(write(tmp_path / "a.tar", members), server=server)["__key__"].tolist() == list("aba")


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([(name, b"") for name in ("a.x", "a.y", "b.x", "a.y")], "repeats names"),
        ([(name, b"") for name in ("a.x", "b.x", "a.x", "b.y", "a.y")], "repeats names"),
        ([("a.x", b""), ("a.y", (tarfile.SYMTYPE, "/elsewhere/a.y"))], "leads to no file"),
        ([("a.x", b""), ("a.y", (tarfile.SYMTYPE, "a.y"))], "leads to no file"),
    ],
)
def test_a_sample_that_cannot_be_put_together_is_refused(tmp_path, server, members, words):
    path = write(tmp_path / "a.tar", members)
    with pytest.raises(DataError, match=words):
        read_all(path, server=server)
    assert read_all(Dataset(path, _rules=Rules.V1), server=server)


def padded(path, blocks, count=40, size=700, format=tarfile.PAX_FORMAT):
    """A tar with this blocking factor, and where its members end."""
    dice = random.Random(0)
    write(path, [(f"{key}.x", dice.randbytes(size - 1) + b"!") for key in range(count)], format)
    members = path.read_bytes().rstrip(b"\0")
    end = len(members) + -len(members) % 512
    path.write_bytes(members.ljust(end + 1024 + -(end + 1024) % (512 * blocks), b"\0"))
    return end


@pytest.mark.parametrize("blocks", [1, 2, 10, 20, 64, 126, 128, 2048, 4096])
def test_any_usual_padding_is_sound(tmp_path, blocks):
    for count in range(1, 24):
        padded(path := tmp_path / "a.tar", blocks, count)
        assert opened(path).reader.layout.rows == count


@pytest.mark.parametrize("blocks", [7, 20, 50, 256])
def test_gnu_tars_own_padding_is_sound(tmp_path, blocks):
    if not shutil.which("tar"):
        pytest.skip("tar is absent")
    (tmp_path / "a.x").write_bytes(bytes(3000))
    subprocess.run(["tar", "-cf", "a.tar", "-b", str(blocks), "a.x"], cwd=tmp_path, check=True)
    assert rows_of(opened(tmp_path / "a.tar").reader) == [{"__key__": "a", "x": bytes(3000)}]


@pytest.mark.parametrize(("blocks", "format"), [(1, tarfile.PAX_FORMAT), (20, tarfile.GNU_FORMAT)])
@pytest.mark.parametrize("into", [0, 100, 600], ids=["between members", "in a header", "in data"])
def test_a_tar_that_turns_to_zeros_is_refused(tmp_path, server, blocks, format, into):
    end = padded(path := tmp_path / "a.tar", blocks, format=format)
    whole = path.read_bytes()
    path.write_bytes(whole[: end // 2 + into].ljust(len(whole), b"\0"))
    with pytest.raises(DataError, match=r"a\.tar.* (zero bytes|no header)"):
        read_all(path, server=server)


def test_array_reads_gzipped_members(tmp_path, server):
    np.save(file := io.BytesIO(), np.array([0.5, 1.5]))
    packed = gzip.compress(file.getvalue())
    path = write(tmp_path / "a.tar", [("0.npy.gz", packed), ("1.npy.gz", packed), ("2.npy.gz", packed[:-9])])
    data = Dataset(path, ops=[ops.Array("npy.gz")])
    assert read_all(data.select(slice(2)), server=server)["npy.gz"].tolist() == [[0.5, 1.5]] * 2
    with pytest.raises(DataError, match=r"row 2 .*damaged gzip"):
        read_all(data, server=server)
