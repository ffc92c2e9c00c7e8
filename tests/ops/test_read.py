"""Read gives the bytes of the files that rows name, and of no file outside its root."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Denied, Loader, Mix, NotFound, ops
from tests.cli.commands import json_of, png
from tests.support.proxy import Proxy
from tests.support.reading import read_all, read_table

NAMES = ["a.bin", "d/b c.bin", "d/#1?.bin", "d/100%25.bin", "_é[0]*.bin", "empty"]


def contents(name):
    return b"" if name == "empty" else name.encode() * 3


def table_of(folder, paths, **columns):
    for name in NAMES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents(name))
    pq.write_table(pa.table({"p": paths, **columns}), folder / "t.parquet")
    return folder / "t.parquet"


def test_paths_are_read_as_people_write_them(server, tmp_path, bucket):
    written = {name: name for name in NAMES} | {"./a.bin": "a.bin", "d/../a.bin": "a.bin"}
    written |= dict.fromkeys([".\\d\\b c.bin", "d\\b c.bin", "d//b c.bin"], "d/b c.bin")
    for root in tmp_path / "x", f"{bucket.uri}/x":
        cases = written | {f"{root}/a.bin": "a.bin", None: None}
        cases |= {(root / "d/b c.bin").as_uri(): "d/b c.bin"} if root == tmp_path / "x" else {}
        bucket.put(table_of(tmp_path / "x", pa.array(list(cases)).dictionary_encode()).parent)
        rows = read_table(Dataset(f"{root}/t.parquet", ops=[ops.Read("p", into="b")]), server=server)
        assert rows == [{"p": path, "b": name and contents(name)} for path, name in cases.items()]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("gone.bin", "no such file"),
        (" a.bin", "' ?.* a.bin'.*spaces"),
        ("d", "no such file"),
        ("C:\\data\\a.bin", "no such file"),
        ("", "is empty"),
        ("a\0", "no path"),
        ("../secret", "outside"),
        ("d/../../secret", "outside"),
        ("..\\secret", "outside"),
        ("{root}/../secret", "outside"),
        ("{root}-2/secret", "outside"),
        ("{tmp}/secret", "outside"),
        ("file://{tmp}/secret", "outside"),
        ("{bucket}/secret", "outside"),
    ],
)
def test_a_missing_file_or_one_outside_the_root_is_a_bad_row(server, tmp_path, bucket, path, words):
    for name in "secret", "x-2/secret":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("secret")
        bucket.write(name, b"secret")
    table = table_of(tmp_path / "x", [""])
    bucket.put(table.parent)
    for root in table.parent, f"{bucket.uri}/x":
        pq.write_table(
            pa.table({"p": ["a.bin", path.format(root=root, tmp=tmp_path, bucket=bucket.uri)]}), table
        )
        read = [ops.Read("p", root=root)]
        with pytest.raises(DataError, match=f"row 1 of.*{words}"):
            read_table(Dataset(table, ops=read), server=server)
        with Loader(Dataset(table, ops=read, on_error="fill"), 2, server=server) as loader:
            [batch] = loader
            assert batch.index.tolist() == [0, -1] and list(batch["p"]) == [contents("a.bin")] * 2


def test_links_count_by_where_they_lead(server, tmp_path):
    table = table_of(tmp_path / "x", ["inside", "outside", "up/secret", "loop"])
    (tmp_path / "secret").write_text("secret")
    for name, target in {"inside": "a.bin", "outside": "../secret", "up": "..", "loop": "loop"}.items():
        (table.parent / name).symlink_to(target)
    (tmp_path / "alias").symlink_to("x")
    with Loader(
        Dataset(tmp_path / "alias/t.parquet", ops=[ops.Read("p")], on_error="fill"), 4, server=server
    ) as loader:
        assert [batch.index.tolist() for batch in loader] == [[0, -1, -1, -1]]


def test_the_files_of_the_hubs_cache_are_read_through_their_links(server, tmp_path):
    table = table_of(tmp_path / "snapshots" / ("a" * 40), ["linked"])
    table_of(tmp_path / "blobs", [""])
    (table.parent / "linked").symlink_to("../../blobs/a.bin")
    assert read_table(Dataset(table, ops=[ops.Read("p")]), server=server) == [{"p": contents("a.bin")}]


def test_the_root_must_be_clear_and_within_the_callers_grant(serve, tmp_path, tmp_path_factory):
    mine, theirs = table_of(tmp_path / "x", ["a.bin"]), table_of(tmp_path_factory.mktemp("theirs"), ["a.bin"])
    (tmp_path / "link").symlink_to(theirs.parent)
    config = theirs.with_name("c.toml")
    config.write_text(
        '[datasets.paths]\nsource = "t.parquet"\n'
        '[datasets.files]\nsource = "t.parquet"\nops = [{op = "Read", column = "p", root = "."}]\n'
    )
    server = serve("--config", config).address
    for data in "files", Dataset("paths", ops=[ops.Read("p", root=mine.parent)]):
        assert read_table(data, server=server) == [{"p": contents("a.bin")}]
    for source, root in [("paths", None), ("paths", theirs.parent), (mine, tmp_path / "link"), (mine, "x")]:
        with pytest.raises(Denied):
            read_table(Dataset(source, ops=[ops.Read("p", root=root)]), server=server)
    with pytest.raises(NotFound, match="not a folder"):
        read_table(Dataset(mine, ops=[ops.Read("p", root=tmp_path / "y")]), server=server)
    with pytest.raises(DataError, match="needs a `root`"):
        read_table(Dataset([mine, table_of(tmp_path / "z", [""])], ops=[ops.Read("p")]), server=server)


def test_image_after_it_is_as_on_stored_bytes_and_sees_a_file_change(server, tmp_path):
    pictures = [png((9 * n, 0, 200), (12 + n, 16)) for n in range(9)]
    for number, picture in enumerate(pictures):
        (tmp_path / f"{number}.png").write_bytes(picture)
    table = table_of(tmp_path, [f"{n}.png" for n in range(9)], stored=pictures)
    stored = Dataset(table, columns=["stored"], ops=[ops.Image("stored", size=8)])
    data = Dataset(table, columns=["p"], ops=[ops.Read("p"), ops.Image("p", size=8)])
    assert np.array_equal(read_all(data, server=server)["p"], read_all(stored, server=server)["stored"])
    (tmp_path / "0.png").write_bytes(png((1, 2, 3)))
    assert read_all(data, server=server)["p"][0, 0, 0].tolist() == [1, 2, 3]
    assert (
        json_of("inspect", table, "--op", 'Read("p")', "--op", 'Image("p")', "--verify")["verified_rows"] == 9
    )


def test_each_dataset_of_a_mix_has_its_own_root(server, tmp_path):
    tables = [table_of(tmp_path / name, ["who"] * 4) for name in "xy"]
    for number, table in enumerate(tables):
        table.with_name("who").write_bytes(bytes([number]))
    with Loader(
        Mix([(Dataset(table, ops=[ops.Read("p")]), 1) for table in tables]), 8, server=server
    ) as loader:
        [batch] = loader
        assert [cell[0] for cell in batch["p"]] == batch.source.tolist()


@pytest.mark.slow
def test_it_follows_a_callable_map_on_the_trainers_host(server, tmp_path):
    name = ops.Map(lambda row, rng: {"p": row["p"] + ".bin"}, workers=1)
    data = Dataset(table_of(tmp_path, ["a"]), ops=[name, ops.Read("p", root=tmp_path)])
    assert read_table(data, server=server) == [{"p": contents("a.bin")}]


@pytest.mark.slow
def test_each_object_takes_one_request_and_faults_are_retried(serve, tmp_path, s3, bucket):
    names = NAMES * 20
    table = table_of(tmp_path / "x", names)
    data = Dataset(table, ops=[ops.Read("p", root=bucket.put(table.parent))])
    with Proxy(s3.endpoint) as proxy:
        server = serve(env={"AWS_ENDPOINT_URL": proxy.endpoint}).address
        with Loader(data, 8, prefetch=1, server=server) as loader:
            assert sum(batch.num_rows for batch in loader) == len(names)
            assert proxy.stats()["requests"] < 1.75 * len(names)  # the next epoch has been begun
        proxy.faults = {"503": 0.05, "reset": 0.05, "cut": 0.05}
        assert [row["p"] for row in read_table(data, server=server)] == list(map(contents, names))


@pytest.mark.parametrize("op", [ops.Image, ops.Audio, lambda name: ops.Video(name, frames=1), ops.Array])
def test_an_op_that_is_given_paths_in_place_of_bytes_names_read(server, tmp_path, op):
    table = table_of(tmp_path, ["a.bin"], coded=pa.array(["a.bin"]).dictionary_encode())
    for name in "p", "coded":
        with pytest.raises(DataError, match=rf"put ops.Read\('{name}'\) first"):
            read_table(Dataset(table, ops=[op(name)]), server=server)
