"""Delta tables with deletion vectors, column mapping and v2 checkpoints give the Delta kernel's rows."""

import json
import uuid

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Loader, Mix, Pack, Shuffle, StateMismatch
from tests.support.delta import FEATURES, Log, kernel_rows
from tests.support.opening import manifest_of, opened, rows_of
from tests.support.reading import read_all, read_table
from tests.support.servers import free_port

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PHYSICAL, ID = "delta.columnMapping.physicalName", "delta.columnMapping.id"


def begin(path, columns, mode=None, *, group_rows=None, **options):
    deltalake.write_deltalake(
        path,
        pa.table(columns),
        configuration=mode and {"delta.columnMapping.mode": mode},
        writer_properties=deltalake.WriterProperties(max_row_group_size=group_rows),
        **options,
    )
    return Log(path)


def rewrite(log, change=lambda table: table, **options):
    """Writes the table's one file again with pyarrow."""
    [(name, add)] = log.adds.items()
    pq.write_table(change(pq.read_table(log.path / name)), log.path / name, **options)
    log.commit({"add": add | {"size": (log.path / name).stat().st_size}})


def by_id(data, server, **options):
    return sorted(read_table(data, 64, server=server, **options), key=lambda row: row["id"])


def field(fields, name):
    return next(each for each in fields if each["name"] == name)


def swap(fields, a, b):
    first, second = field(fields, a), field(fields, b)
    first["name"], second["name"] = b, a


def replace(fields, name, number):
    """Drops a field, and adds another of the same name."""
    field(fields, name)["metadata"] = {PHYSICAL: f"col-{number}", ID: number}


@pytest.mark.parametrize(("storage", "prefix"), [("i", ""), ("u", ""), ("u", "ab"), ("p", "")])
def test_deleted_rows_are_left_out_wherever_their_vectors_lie(tmp_path, bucket, server, storage, prefix):
    columns = {"id": range(40), "half": [0, 1] * 20, "text": [None, None, *"ab" * 19]}
    log = begin(table := tmp_path / "t", columns, group_rows=4, partition_by=["half"])
    log.delete([3], storage, prefix)
    log.delete([0, 4, 5, 6, 7, 9, 19], storage, prefix)
    expected = kernel_rows(table)
    assert len(expected) == 26
    for root in [table] if storage == "p" else [table, bucket.put(table)]:
        assert by_id(root, server, shuffle=True) == by_id(f"{root}/*/*.parquet", server) == expected
        odd = [row for row in expected if row["half"]]
        pruned = Dataset(root, filter=[("half", "==", 1)], prune=True)
        assert by_id(f"{root}/half=1", server) == by_id(pruned, server) == odd
    assert by_id(Dataset(table, filter=[("id", "<", 18)]), server) == [r for r in expected if r["id"] < 18]
    assert sorted(read_all(Dataset(table, columns=["half"]), server=server)["half"]) == [0] * 13 + [1] * 13
    with Loader(table, 26, server=server) as loader:
        [batch] = loader
        assert None not in batch["text"].tolist()
        for index, number in zip(batch.index, batch["id"], strict=True):
            assert loader.locate(index)[0]["row"] == number // 2


def test_every_kind_of_container_is_read_across_row_groups(tmp_path, server):
    rng, rows = np.random.default_rng(0), 400_000
    dense, sparse = np.flatnonzero(rng.random(65536) < 0.5), 65536 + rng.choice(65536, 4096, replace=False)
    log = begin(table := tmp_path / "t", {"id": np.arange(rows)}, group_rows=50_001)
    stored = pq.read_table(table / next(iter(log.adds)))["id"].to_numpy()
    for deleted in [*dense, *sparse], [*dense, *sparse, *range(190_000, 270_000), rows - 1]:
        log.delete(deleted)
        found = read_all(table, 50_000, server=server, shuffle=True)["id"]
        assert np.array_equal(found, np.delete(stored, deleted))
    assert np.array_equal(np.sort(found), np.sort(pa.table(deltalake.DeltaTable(table).scan())["id"]))


def test_packs_splits_weights_and_mixes_see_only_live_rows(tmp_path, server):
    columns = {"id": range(30), "t": [[n] * (1 + n % 3) for n in range(30)]}
    begin(table := tmp_path / "t", columns, "name", group_rows=8).delete(range(3, 20))
    live = [*range(3), *range(20, 30)]
    tokens = [token for n in live for token in columns["t"][n]]
    packed = read_all(Dataset(table, pack=Pack("t", 3)), server=server)["t"]
    assert packed.ravel().tolist() == tokens[: len(tokens) // 3 * 3]
    for how in {"by": "id"}, {"exact": True}:
        sides = Dataset(table).split([1, 1], **how)
        assert sorted(row["id"] for side in sides for row in by_id(side, server)) == live
    mix = Mix([(Dataset(table, filter=[("id", op, 10)]), 1) for op in ("<", ">")], rows=40)
    for data, shuffle in (mix, True), (table, Shuffle(weights="id")):
        with Loader(data, 5, shuffle=shuffle, server=server) as loader:
            assert {n for batch in loader for n in batch["id"].tolist()} <= set(live)


def test_a_group_that_is_read_by_pages_has_its_live_rows_under_their_present_names(tmp_path):
    rng = np.random.default_rng(0)
    images = [{"bytes": rng.bytes(2000), "path": str(n)} for n in range(200)]
    log = begin(table := tmp_path / "t", {"id": range(200), "image": images}, "name")
    rewrite(log, use_dictionary=False, data_page_size=8000, write_batch_size=4)
    log.delete(range(0, 200, 3))
    log.alter(lambda fields: swap(fields, "id", "image"))
    reader, live = opened(table).reader, [n for n in range(200) if n % 3]
    parts = reader.read_pages(0, np.array([5, 100]), np.array([20, 133]), 20_000)
    found = {
        first + place: (number, image)
        for first, part in parts
        for place, (number, image) in enumerate(zip(part["image"], part["id"].to_pylist(), strict=True))
    }
    assert found == {n: (live[n], images[live[n]]) for n in (*range(5, 20), *range(100, 133))}
    assert rows_of(reader.narrowed(["image"])) == [{"image": n} for n in live]


def test_other_deletions_are_other_data_but_a_job_and_a_manifest_keep_theirs(serve, tmp_path):
    log, address = begin(table := tmp_path / "t", {"id": range(6)}), f"127.0.0.1:{free_port()}"
    vector, first = log.delete([1]), serve(listen=address)
    (manifest := tmp_path / "t.json").write_bytes(manifest_of(table))
    with Loader(table, 10, server=address) as job:
        state = job.state_dict()
        log.delete([2])  # as many rows as before, as after a RESTORE and another DELETE
        assert read_all(table, server=address)["id"].tolist() == [0, 1, 3, 4, 5]
        first.kill()
        serve(listen=address)
        assert next(iter(job))["id"].tolist() == [0, 2, 3, 4, 5]
    with pytest.raises(StateMismatch), Loader(table, 10, server=address) as loader:
        loader.load_state_dict(state)
        list(loader)
    vector.unlink()
    with Loader(manifest, 10, server=address) as loader:
        loader.load_state_dict(state)
        assert next(iter(loader))["id"].tolist() == [0, 2, 3, 4, 5]


def test_a_vector_that_is_damaged_missing_or_elsewhere_is_refused(tmp_path, server):
    log = begin(table := tmp_path / "t", {"id": range(6)})

    def refused(message):
        with pytest.raises(DataError, match=message):
            read_table(Dataset(table, accept=["dead_rows"]), server=server)

    whole = (file := log.delete([1, 2, 4])).read_bytes()
    file.write_bytes(whole[:-6] + b"\5" + whole[-5:])
    refused("checksum is wrong")
    file.write_bytes(whole[:-1])
    refused("truncated")
    file.unlink()
    refused("deletion_vector_.*is missing")
    for row in 6, 1 << 40:
        log.delete([1, row], "i")
        refused("past that file's end")
    for storage in "up":
        log.delete([1], storage, "..")
        refused("files elsewhere")
    log.delete([1], "i")
    [add] = log.adds.values()
    log.commit({"add": add | {"deletionVector": add["deletionVector"] | {"cardinality": 2}}})
    refused("as many rows as the log says")
    log.commit({"add": add | {"deletionVector": None}})
    refused("twice")
    log.delete(range(6), "i")
    log.commit(features=[*FEATURES, "variantType"])
    refused("variantType")


def test_a_table_with_every_row_deleted_is_empty(tmp_path, server):
    begin(table := tmp_path / "t", {"id": range(6)}).delete(range(6))
    with pytest.raises(DataError, match="no rows"):
        read_table(table, server=server)
    assert read_table(Dataset(table, accept=["empty"]), server=server, shuffle=True) == []


@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_fields_have_their_present_names_at_every_depth(tmp_path, bucket, server, mode):
    pairs = [{"a": n, "b": -n, "c": "x"} if n % 5 else None for n in range(12)]
    columns = {"id": range(12), "a": range(100, 112), "b": range(200, 212), "c": range(12), "gone": [0] * 12}
    columns |= {"day of week": ["mon", "tue", None] * 4, "s": pairs, "l": [[pair, pair] for pair in pairs]}
    columns["m"] = pa.array([[("k", pair)] for pair in pairs], pa.map_(pa.string(), pa.array(pairs).type))
    log = begin(table := tmp_path / "t", columns, mode, group_rows=2, partition_by=["day of week"])
    assert by_id(table, server) == pa.table(columns).to_pylist()

    def change(fields):
        s, items, entries = (field(fields, name)["type"] for name in "slm")
        levels = fields, s["fields"], items["elementType"]["fields"], entries["valueType"]["fields"]
        for number, level in enumerate(levels):
            swap(level, "a", "b")
            replace(level, "c", 100 + number)
        fields.remove(field(fields, "gone"))
        field(fields, "day of week")["name"] = "day"

    log.alter(change, partitionColumns=["day"])
    log.delete([1])
    # In a map's values, deltalake 1.7 gives a dropped field's values to the one that has taken its place.
    expected = [row | {"m": [("k", row["s"])]} for row in kernel_rows(table)]
    assert expected[1]["a"] == 201 and expected[1]["s"] == {"a": -1, "b": 1, "c": None}
    (manifest := tmp_path / "t.json").write_bytes(manifest_of(table))
    for source in table, bucket.put(table), manifest:
        assert by_id(source, server, shuffle=True) == expected
    for condition, keep in [
        (("a", ">", 206), lambda row: row["a"] > 206),
        (("b", "<", 150), lambda row: True),
        (("c", "==", None), lambda row: True),
        (("s.a", "<", -6), lambda row: row["s"] and row["s"]["a"] < -6),
        (("day", "==", "tue"), lambda row: row["day"] == "tue"),
    ]:
        assert by_id(Dataset(table, filter=[condition], prune=True), server) == list(filter(keep, expected))


def test_a_swap_of_names_is_not_served_from_the_cache_and_a_job_keeps_its_own(tmp_path, server):
    log = begin(table := tmp_path / "t", {"a": [1], "b": [2]}, "name")
    data = Dataset(table, columns=["a"])
    with Loader(data, 1, server=server) as job:
        assert [batch["a"].tolist() for batch in job] == [[1]]
        log.alter(lambda fields: swap(fields, "a", "b"))
        assert read_table(data, server=server) == [{"a": 2}]
        assert [batch["a"].tolist() for batch in job] == [[1]]


def test_a_table_that_took_on_mapping_later_gets_no_columns_from_its_old_folders(tmp_path, server):
    log = begin(table := tmp_path / "t", {"id": [0, 1], "day": [5, 6], "x": [7, 8]}, partition_by=["day"])

    def change(fields):
        for number, each in enumerate(fields, 1):
            each["metadata"] = {PHYSICAL: each["name"], ID: number}
        field(fields, "day")["name"] = "date"
        replace(fields, "x", 4)

    configuration = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "4"}
    log.alter(change, partitionColumns=["date"], configuration=configuration)
    assert by_id(table / "day=6", server) == [{"id": 1, "date": 6, "x": None}]
    [add] = (add for path, add in log.adds.items() if "day=6" in path)
    (table / "Zq").mkdir()
    pq.write_table(pa.table({"id": [2], "col-4": [9]}), file := table / "Zq/part-0.parquet")
    log.commit({"add": add | {"path": "Zq/part-0.parquet", "size": file.stat().st_size, "stats": None}})
    assert by_id(table, server) == kernel_rows(table)
    for tail in "day=6", "day=*/*.parquet":
        with pytest.raises(DataError, match=r"only some of them.*filter"):
            by_id(table / tail, server)


def test_ids_count_and_not_names_in_id_mode(tmp_path, server):
    log = begin(table := tmp_path / "t", {"id": [1, 2], "x": [3, 4]}, "id")

    def with_schema(change):
        return lambda old: pa.table(old.columns, schema=pa.schema(map(change, old.schema, ["x", "id"])))

    rewrite(log, with_schema(lambda own, name: own.with_name(name)))
    assert by_id(table, server) == [{"id": 1, "x": 3}, {"id": 2, "x": 4}]
    rewrite(log, with_schema(lambda own, name: own.remove_metadata()))
    with pytest.raises(DataError, match="no field ids"):
        by_id(table, server)
    log.alter(lambda fields: None, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(DataError, match="physical names"):
        by_id(table, server)


@pytest.mark.parametrize("sidecar", [True, False])
@pytest.mark.parametrize("name", [f"{uuid.UUID(int=7)}.json", f"{uuid.UUID(int=7)}.parquet", "parquet"])
def test_a_v2_checkpoint_is_followed(tmp_path, bucket, server, name, sidecar):
    log = begin(table := tmp_path / "t", {"id": range(12), "third": [0, 1, 2] * 4}, partition_by=["third"])
    for rows in [0], [0, 1], [0, 1, 3]:
        log.delete(rows)
        log.checkpoint(name, sidecar=sidecar)
    gone = next(add for path, add in log.adds.items() if "third=1" in path)
    log.commit({"remove": {key: gone[key] for key in ("path", "dataChange", "deletionVector")}})
    (log.folder / "_last_checkpoint").write_text(json.dumps({"version": log.version - 1, "size": 6}))
    for root in table, bucket.put(table):
        assert by_id(root, server) == kernel_rows(table) == [{"id": 6, "third": 0}, {"id": 8, "third": 2}]


def test_a_sidecar_that_is_missing_or_named_by_its_whole_path_is_refused(tmp_path, server):
    log = begin(table := tmp_path / "t", {"id": range(3)})
    log.commit()
    log.checkpoint("parquet", sidecar_folder=f"{log.folder.as_uri()}/_sidecars/")
    with pytest.raises(DataError, match="sidecar's whole path"):
        by_id(table, server)
    log.checkpoint("parquet")
    for file in (log.folder / "_sidecars").iterdir():
        file.unlink()
    with pytest.raises(DataError, match="log cannot be read"):
        by_id(table, server)
