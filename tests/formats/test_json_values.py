"""JSON comes back as `json.loads` gives it, whatever its keys and types, by every route."""

import json
import os
import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import flight

from batchwire import DataError, Dataset, Loader, Mix, NotFound, ops
from tests.support import writers
from tests.support.internals import Rules, jsonl_scanning, to_numpy
from tests.support.opening import manifest_of, opened, parts_of, signed
from tests.support.reading import read_all

ROUNDS = int(os.environ.get("BATCHWIRE_FUZZ_ROUNDS", "150"))
CHATS = [
    [{"role": "user", "content": "Dim the lamp."}, {"role": "bot", "call": {"level": 30}}],
    [{"role": "user", "content": [{"type": "text", "text": "And this?"}, {"type": "image"}]}],
    [{"role": "bot", "content": None, "call": {"level": 12.5, "rooms": [1, 2], "fade": True}}],
]


def spelt(values):
    """Text that tells 1 from 1.0 and from True, and a null from a missing key."""
    return json.dumps(list(values), sort_keys=True, default=np.ndarray.tolist)


def lines_of(path, values):
    return writers.write_jsonl(path, [{"id": number, "x": value} for number, value in enumerate(values)])


def arrow_type(data, server):
    with Loader(data, 1, output="arrow", server=server) as loader:
        return next(iter(loader)).schema.field("x").type


def same(found, expected, *, may_widen=True):
    """`may_widen` is for a column's own value and a list's items, where 1 may become 1.0."""
    found = found.tolist() if isinstance(found, np.ndarray) else found
    if isinstance(expected, dict):
        keys = isinstance(found, dict) and found.keys() == expected.keys()
        return keys and all(same(found[key], expected[key], may_widen=False) for key in expected)
    if isinstance(expected, list):
        return isinstance(found, list) and len(found) == len(expected) and all(map(same, found, expected))
    widened = may_widen and (type(found), type(expected)) == (float, int)
    return found == expected and (widened or type(found) is type(expected))


TEXT = st.text('a"\\:{},é1', max_size=4)
SCALARS = [st.booleans(), st.integers(-3, 3), st.sampled_from([0.5, 1.0, 1e22]), TEXT]
KINDS = st.recursive(
    st.sampled_from([*SCALARS, SCALARS[1] | SCALARS[2], st.sampled_from([-1, 2, "2"])]),
    lambda kinds: (
        kinds.map(lambda kind: st.lists(kind, max_size=3))
        | kinds.map(lambda kind: st.fixed_dictionaries({"a": st.none() | kind}))
        | st.dictionaries(TEXT, kinds, max_size=3).map(st.fixed_dictionaries)
        | st.dictionaries(TEXT, kinds, max_size=2).map(lambda own: st.fixed_dictionaries({}, optional=own))
        | st.just(st.fixed_dictionaries({"n": st.lists(st.none() | SCALARS[2], max_size=2)}))
        | st.just(st.fixed_dictionaries({"n": st.sampled_from([-1, 2**63, 2**70])}))
    ),
    max_leaves=4,
)


@settings(max_examples=ROUNDS)
@given(st.data(), st.lists(KINDS, min_size=1, max_size=3), st.sampled_from(["", ".gz", ".zst"]))
def test_any_lines_in_any_groups_and_shards_come_back(tmp_path_factory, monkeypatch, data, kinds, suffix):
    monkeypatch.setattr(jsonl_scanning, "GROUP_BYTES", data.draw(st.sampled_from([1, 100])))
    monkeypatch.setattr(jsonl_scanning, "_STRETCH_BYTES", 300)
    monkeypatch.setattr(jsonl_scanning, "_SAMPLE_LINES", 1)
    line = st.fixed_dictionaries(
        {"_": st.just(1)}, optional={f"c{n}": st.none() | k for n, k in enumerate(kinds)}
    )
    shards = data.draw(st.lists(st.lists(line, max_size=8), min_size=1, max_size=3))
    style = data.draw(st.sampled_from([{}, {"ensure_ascii": False}, {"separators": (" ,", " : ")}]))
    folder = tmp_path_factory.mktemp("jsonl")
    for number, objects in enumerate(shards):
        writers.write_jsonl(folder / f"{number}.jsonl{suffix}", objects, **style)
    if not (expected := [each for objects in shards for each in objects]):
        return
    reader = opened(folder).reader
    parts = parts_of(reader, data.draw(st.sampled_from([1, 1 << 20])))
    for column in reader.columns:
        cells = [part[column.name] for part in parts]
        if isinstance(cells[0], pa.Array) and not pa.types.is_primitive(column.arrow_type):
            cells = [to_numpy(column, own) for own in cells]
        found = [cell for own in cells for cell in own.tolist()]
        assert same(found, [each.get(column.name) for each in expected])


ODD = {
    "a missing key": ({"a": 1, "b": None}, {"a": 1}),
    "an added key": ({"a": 1}, {"a": 1, "b": 2}),
    "an integer among floats": ({"a": 1.0, "b": "\\"}, {"a": 1, "b": '": 1.5'}),
    "a float among integers": ({"a": 1}, {"a": 1.5}),
    "an empty object": ({"a": None}, {}),
    "text among lists": ([{"a": [1]}], [{"a": "1"}]),
    "text among numbers": (3, "three"),
    "true among numbers": ([1], [True]),
    "a null among floats": ({"a": [0.5]}, {"a": [0.5, None]}),
    "a huge integer": ({"a": -1}, {"a": 2**64 - 1}),
    "half a surrogate pair": ({"a": 1}, {"\udc00": "\ud800"}),
    "too many keys": ({"a": 1}, dict.fromkeys(map(str, range(3000)), 1)),
}


@pytest.mark.parametrize("case", ODD)
def test_one_odd_line_is_found_after_many_or_in_another_shard(tmp_path, server, case):
    usual, odd = ODD[case]
    (folder := tmp_path / "shards").mkdir()
    lines_of(folder / "0.jsonl", [usual] * 100)
    lines_of(folder / "1.jsonl", [odd])
    (manifest := tmp_path / "manifest.json").write_bytes(manifest_of(folder))
    for source in lines_of(tmp_path / "one.jsonl", [usual] * 100 + [odd]), folder, manifest:
        assert spelt(read_all(source, 64, server=server)["x"]) == spelt([usual] * 100 + [odd])
        assert arrow_type(source, server) == pa.json_()


def test_json_is_cut_from_lines_however_they_are_spelt(tmp_path, server):
    lines = [
        '\ufeff{"x": 1, "y": {"x": 2}, "x" :\t"last, }\\\\" }\r',
        "",
        '  {"\\u0078":[{"a":"\\"]"}],"y":{}}',
        "{}",
        '{"x": null }',
        '{"x": "null"}',
    ]
    (path := tmp_path / "a.jsonl").write_bytes("\n".join(lines).encode())
    expected = [json.loads(line.encode()).get("x") for line in lines if line]
    with Loader(path, 5, server=server) as loader:
        [batch] = loader
    assert batch["x"].tolist() == expected
    assert batch.to_arrow()["x"].null_count == 2


def test_uniform_lines_stay_structs_and_never_go_to_json_loads(tmp_path, server, monkeypatch):
    values = [
        {"a": None if n % 2 else n, "b": [{"c": n / 2, "d": '\\":{'}], "e": [n, 0.5]} for n in range(99)
    ]
    path = lines_of(tmp_path / "a.jsonl", values)
    assert pa.types.is_struct(arrow_type(path, server))
    assert same(read_all(path, server=server)["x"], values)
    calls, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: calls.append(text) or loads(text))
    parts_of(opened(path).reader)
    assert len(calls) < 40


METAS = [
    {"lang": "en", "year": 2020, "score": 1},
    {"lang": "fr", "year": "unknown", "score": 0.5, "a.b": {"c": True}},
    {"year": 1999.5, "score": 2, "a.b": {"c": 1}},
    {"lang": "en", "year": [2020], "score": 0},
    None,
]


@pytest.fixture(params=["jsonl", "parquet"])
def metas(request, tmp_path):
    if request.param == "jsonl":
        return lines_of(tmp_path / "a.jsonl", METAS)
    texts = pa.array([meta and json.dumps(meta) for meta in METAS], pa.json_())
    pq.write_table(pa.table({"id": range(len(METAS)), "x": texts}), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


def test_dotted_filters_reach_into_json(metas, server):
    for condition, kept in [
        (("x.lang", "==", "en"), [0, 3]),
        (("x.lang", "!=", "en"), [1]),
        (("x.lang", "in", [None, "fr"]), [1, 2, 4]),
        (("x.score", ">=", 1), [0, 2]),
        (("x.year", "==", 2020.0), [0]),
        (("x.year", "<", 2020), [2]),
        (("x.year", "!=", 2020), [1, 2, 3]),
        (("x.year", "not in", ["unknown", None]), [0, 2, 3]),
        (("x.a.b.c", "==", True), [1]),
        (("x.a.b.c", "==", 1), [2]),
    ]:
        found = read_all(Dataset(metas, filter=[condition]), server=server)
        assert found["id"].tolist() == kept, condition
        assert spelt(found["x"]) == spelt(METAS[row] for row in kept)


def test_lines_that_each_have_one_of_many_keys_come_back_whole(tmp_path, server):
    (path := tmp_path / "a.jsonl").write_text("".join(f'{{"k{n % 400}": {n}}}\n' for n in range(12_000)))
    with Loader(path, 12_000, output="arrow", server=server) as loader:
        [batch] = loader
    for key in 0, 399:
        assert batch[f"k{key}"].to_pylist() == [n if n % 400 == key else None for n in range(12_000)]


def test_a_misspelt_field_of_json_lines_is_named(tmp_path, server):
    with pytest.raises(NotFound, match="Did you mean 'lang'"):
        read_all(
            Dataset(lines_of(tmp_path / "a.jsonl", METAS), filter=[("x.lnag", "!=", "en")]), server=server
        )


@pytest.mark.parametrize("make", [int, str, lambda n: n / 2, lambda n: f"user {n}"])
def test_a_value_keeps_its_side_of_a_split_when_its_field_becomes_json(tmp_path, server, make):
    values, sides = [{"user": make(number)} for number in range(60)], []
    for name, more in ("a.jsonl", []), ("b.jsonl", [{"user": []}]):
        side, _ = Dataset(lines_of(tmp_path / name, values + more)).split([0.5, 0.5], by="x.user")
        sides.append([row for row in read_all(side, server=server)["id"].tolist() if row < 60])
    assert sides[0] == sides[1]


def test_a_whole_cell_of_stored_json_is_split_by_its_text_and_filtered_by_its_value(tmp_path, server):
    texts = [json.dumps(f"g{number % 10}") for number in range(20)]
    table = pa.table({"id": range(20), "x": pa.array(texts, pa.json_()), "text": texts})
    pq.write_table(table, path := tmp_path / "a.parquet")

    def ids(dataset):
        return read_all(dataset, server=server)["id"].tolist()

    assert ids(Dataset(path).split([0.5, 0.5], by="x")[0]) == ids(
        Dataset(path).split([0.5, 0.5], by="text")[0]
    )
    assert ids(Dataset(path, filter=[("x", "==", "g1")])) == [1, 11]
    assert ids(replace(Dataset(path, filter=[("x", "==", '"g1"')]), _rules=Rules.V1)) == [1, 11]


@pytest.mark.parametrize("storage", [pa.string(), pa.large_string(), pa.string_view()], ids=str)
@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_arrows_json_is_parsed_at_any_depth(tmp_path, server, storage, suffix):
    values = [{"ok": True}, [3, "x"], "text", 1, None] * 40
    for number, kind in enumerate([storage, pa.string()]):
        texts = pa.array([value and json.dumps(value) for value in values], kind)
        column = pa.ExtensionArray.from_storage(pa.json_(kind), texts)
        lists = pa.ListArray.from_arrays(range(len(values) + 1), column)
        table = pa.table({"x": column, "nested": pa.StructArray.from_arrays([lists], ["items"])})
        path = tmp_path / f"{number}.{suffix}"
        pq.write_table(table, path) if suffix == "parquet" else writers.write_arrow(path, table)
    assert isinstance(arrow_type(tmp_path, server), pa.JsonType)
    for listed in [], [ops.Map(lambda row, rng: row)]:
        found = read_all(Dataset(tmp_path, ops=listed), 64, shuffle=True, server=server)
        assert spelt(found["x"]) == spelt(values * 2)
        assert spelt(found["nested"]) == spelt({"items": [value]} for value in values * 2)


def test_text_that_is_not_json_names_its_column(tmp_path, server):
    pq.write_table(pa.table({"x": pa.array(["{"], pa.json_())}), path := tmp_path / "a.parquet")
    for filter in None, [("x.a", "==", 1)]:
        with pytest.raises(DataError, match=r"'x' has the type arrow\.json, but"):
            read_all(Dataset(path, filter=filter), server=server)


def test_a_map_may_change_json_and_hand_it_on_under_any_name(tmp_path, server):
    def edit(row, rng):
        row["x"].insert(0, {"role": "system", "turn": np.int64(0)})
        return {"x": row["x"], "last": row["x"][-1], "turns": len(row["x"])}

    def rename(columns, rng):
        return {"chat": columns["x"]}

    path = lines_of(tmp_path / "a.jsonl", CHATS)
    found = read_all(Dataset(path, ops=[ops.Map(edit)]), server=server)
    assert spelt(found["x"]) == spelt([{"role": "system", "turn": 0}, *chat] for chat in CHATS)
    assert spelt(found["last"]) == spelt(chat[-1] for chat in CHATS)
    assert found["turns"].tolist() == [3, 2, 2]
    found = read_all(Dataset(path, ops=[ops.Map(rename, batched=True)]), server=server)
    assert spelt(found["chat"]) == spelt(CHATS)


def test_ops_keep_json_or_refuse_it(tmp_path, server):
    path = lines_of(tmp_path / "a.jsonl", [1, "1", None])
    found = read_all(Dataset(path, ops=[ops.FillNull("x", "none"), ops.Rename("x", "y")]), server=server)
    assert found["y"].tolist() == [1, "1", "none"]
    for op in ops.Ragged("x"), ops.Pad("x"), ops.Hash("x", 8), ops.Cast("x", "int64"), ops.Jagged("x"):
        with pytest.raises(DataError, match=r"arrow\.json"):
            read_all(Dataset(path, ops=[op]), server=server)


@pytest.mark.parametrize(
    "sources", [[CHATS, [[{"role": "user"}]]], [[{"a": 1}], [{"a": 0.5}]], [[1], [1, "1"]]]
)
def test_a_mixs_sources_may_differ_as_lines_do(tmp_path, server, sources):
    paths = [lines_of(tmp_path / f"{number}.jsonl", own) for number, own in enumerate(sources)]
    with Loader(Mix([(Dataset(path), 1) for path in paths], rows=12), 3, server=server) as loader:
        for batch in loader:
            expected = [sources[source][row] for source, row in zip(batch.source, batch.index, strict=True)]
            assert spelt(batch["x"]) == spelt(pickle.loads(pickle.dumps(batch))["x"]) == spelt(expected)


def test_flight_gives_arrows_json(tmp_path, shared_server):
    ticket = {"source": str(lines_of(tmp_path / "a.jsonl", CHATS)), "batch_size": 2}
    with flight.connect(f"grpc://{shared_server.address}") as client:
        column = client.do_get(flight.Ticket(json.dumps(ticket))).read_all()["x"]
    assert column.type == pa.json_()
    assert spelt(map(json.loads, column.to_pylist())) == spelt(CHATS)


@pytest.mark.parametrize(
    ("values", "problems"), [(METAS[:1] * 2, {}), (CHATS[::2], {}), (CHATS, {"x": "has both"})]
)
def test_a_manifest_that_does_not_say_which_columns_are_irregular_gives_right_values(
    tmp_path, server, values, problems
):
    path = lines_of(tmp_path / "a.jsonl", values)
    manifest = json.loads(manifest_of(path))
    header = manifest["groups"][0]["shards"][0]["header"]
    del header["irregular"]
    header["problems"] = len(manifest["values"])
    manifest["values"].append(problems)
    (earlier := tmp_path / "manifest.json").write_bytes(signed(manifest))
    assert spelt(read_all(earlier, server=server)["x"]) == spelt(values)
    assert arrow_type(earlier, server) == arrow_type(path, server)
    assert opened(earlier).fingerprint == opened(path).fingerprint


def test_a_file_that_shares_no_key_with_the_shards_is_refused_unless_it_is_listed(tmp_path, server):
    paths = [
        lines_of(tmp_path / "a.jsonl", ["a", "b"]),
        writers.write_jsonl(tmp_path / "b.jsonl", [{"y": "z"}]),
    ]
    with pytest.raises(DataError, match=r"b\.jsonl.*shares no key.*stray_shards"):
        read_all(tmp_path, server=server)
    for source, accept in (paths, []), (tmp_path, ["stray_shards"]):
        data = Dataset(source, columns=["x"], accept=accept)
        assert read_all(data, server=server)["x"].tolist() == ["a", "b", None]
