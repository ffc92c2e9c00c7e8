"""Delta, Hudi and Iceberg tables keep dead rows in their folders, and none of those is served unasked."""

import shutil

import deltalake
import pyarrow as pa
import pytest

from batchwire import DataError, Dataset
from tests.support.folders import fill, numbers_in
from tests.support.internals import REFUSALS, Rules
from tests.support.opening import manifest_of
from tests.support.reading import read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def overwritten(path, **options):
    """Its live row is 3. Its files hold 1 and 2 as well."""
    for values in [1, 2], [3]:
        table = pa.table({"x": values, "_year": [2020] * len(values)})
        deltalake.write_deltalake(path, table, mode="overwrite", **options)
    return path


@pytest.mark.parametrize(
    ("log", "shard", "kind"),
    [
        ("metadata/v1.metadata.json", "data/day=1/a.parquet", "an Iceberg"),
        ("metadata/v1.gz.metadata.json", "data/0101/a.parquet", "an Iceberg"),
        (".hoodie/hoodie.properties", "day=1/hour=2/a.parquet", "a Hudi"),
        (".hoodie/hoodie.properties", "2024/01/a.parquet", "a Hudi"),
    ],
)
def test_a_table_whose_log_is_not_read_is_refused_however_it_is_reached(
    log, shard, kind, tmp_path, bucket, server
):
    folder = fill(tmp_path / "lake", f"t/{shard} t/{log} t/metadata/snap-1.avro")
    top, below, _ = shard.split("/")
    for root in folder, bucket.put(folder):
        for tail in "", "t", f"t/{top}", f"t/{top}/{below}", "t/*/*/*.parquet", "*/*/*/*.parquet":
            with pytest.raises(DataError, match=f"/t/' is {kind} table.*dead_rows"):
                numbers_in(f"{root}/{tail}", server)
        assert numbers_in(Dataset(f"{root}/t", accept=["dead_rows"]), server) == [0]
        assert numbers_in([f"{root}/t/{shard}"], server) == [0]


def test_a_link_into_a_table_is_refused_and_a_tables_neighbour_is_not(tmp_path, server):
    fill(tmp_path, "plain/a.parquet plain/a.parquet.metadata.json t/day=1/a.parquet t/.hoodie/x")
    assert numbers_in(tmp_path / "plain", server) == [0]
    (tmp_path / "link").symlink_to("t/day=1")
    with pytest.raises(DataError, match="a Hudi table"):
        numbers_in(tmp_path / "link", server)


def test_a_delta_table_has_no_plain_split_as_its_rows_move_between_files(tmp_path, server):
    deltalake.write_deltalake(table := tmp_path / "t", pa.table({"x": range(40)}))
    (manifest := tmp_path / "t.json").write_bytes(manifest_of(table))
    for source in table, manifest:
        with pytest.raises(DataError, match=r"Delta table.*by=.*exact=True"):
            numbers_in(Dataset(source).split([1, 1])[0], server)
        for how in {"by": "x"}, {"exact": True}:
            first, second = (numbers_in(part, server) for part in Dataset(source).split([1, 1], **how))
            assert first and second and sorted(first + second) == list(range(40))


def test_a_delta_table_inside_a_source_is_refused_until_it_is_named(tmp_path, bucket, server):
    overwritten(tmp_path / "lake/version=3")
    for root in tmp_path / "lake", bucket.put(tmp_path / "lake"):
        for source in root, f"{root}/v*/*.parquet":
            with pytest.raises(DataError, match=r"name '.*/version=3/' itself.*dead_rows"):
                numbers_in(source, server)
            assert sorted(numbers_in(Dataset(source, accept=["dead_rows"]), server)) == [1, 2, 3]


def test_a_delta_table_in_a_folder_named_like_a_partition_gives_its_live_rows(tmp_path, bucket, server):
    table = overwritten(tmp_path / "version=3", partition_by=["_year"])
    for root in table, bucket.put(table):
        for tail in "", "/_year=2020", "/*/*.parquet":
            data = Dataset(f"{root}{tail}", accept=["dead_rows"])
            assert read_table(data, server=server) == [{"x": 3, "_year": 2020}]
    plain = overwritten(tmp_path / "version=4")
    assert numbers_in([table, plain], server) == [3, 3]
    assert sorted(numbers_in(Dataset(plain, accept=["dead_rows"], _rules=Rules.V1), server)) == [1, 2, 3]


def test_a_delta_table_is_refused_without_its_extra(serve, tmp_path):
    table = overwritten(tmp_path / "table")
    (tmp_path / "deltalake.py").write_text("raise ModuleNotFoundError(name='deltalake')")
    server = serve(env={"PYTHONPATH": str(tmp_path)}).address
    with pytest.raises(DataError, match=r"\[delta\].*dead_rows"):
        numbers_in(table, server)
    assert sorted(numbers_in(Dataset(table, accept=["dead_rows"]), server)) == [1, 2, 3]


@pytest.mark.parametrize("content", [b"", b"\n", bytes(300)])
def test_a_log_whose_last_commit_is_empty_is_refused(tmp_path, bucket, server, content):
    table = overwritten(tmp_path / "table")
    (table / f"_delta_log/{1:020}.json").write_bytes(content)
    for root in table, bucket.put(table):
        with pytest.raises(DataError, match=r"Delta table.*cannot be read"):
            numbers_in(Dataset(root, accept=REFUSALS), server)


def test_a_log_that_lacks_a_commit_or_all_of_them_is_refused(tmp_path, server):
    table = overwritten(overwritten(tmp_path / "table"))
    (table / f"_delta_log/{2:020}.json").unlink()
    with pytest.raises(DataError, match="Delta"):
        numbers_in(table, server)
    shutil.rmtree(table / "_delta_log")
    (table / "_delta_log").mkdir()
    with pytest.raises(DataError, match="Delta"):
        numbers_in(table, server)


def test_partitions_that_start_with_an_underscore_are_read(tmp_path, bucket, server):
    folder = fill(tmp_path / "d", "_year=2020/a.parquet _year=2021/a.parquet _temporary/_year=1/a.parquet")
    for root in folder, bucket.put(folder):
        for tail in "", "/*/*.parquet", "/**/*.parquet", "/*/":
            assert read_table(f"{root}{tail}", server=server) == [{"x": n, "_year": 2020 + n} for n in (0, 1)]
    fill(folder, "_year=2020/a.parquet _year=2021/a.parquet plain.parquet")
    assert numbers_in(Dataset(folder, accept=REFUSALS, _rules=Rules.V1), server) == [2]
    assert numbers_in(Dataset(folder / "_year=*", accept=REFUSALS, _rules=Rules.V1), server) == [0, 1]
