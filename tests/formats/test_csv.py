"""CSV and TSV: no value is damaged, and no file is silently misread."""

import csv
import datetime as dt
import gzip
import io
import math
import pickle
import random
import string

import numpy as np
import pyarrow as pa
import pytest

from batchwire import Csv, DataError, Dataset, Loader, StateMismatch
from tests.cli.commands import json_of
from tests.support.opening import manifest_of, opened, rows_of
from tests.support.reading import read_table

MANY_CLASSES = "".join(f"{a}{b},{b}\n" for a in "abcdef" for b in string.ascii_letters)
CLEAN = 'tree,height,note\noak,21.5,"old, ""big"""\nash,9,café\nelm,3.25,\n'
ROWS = [
    {"tree": "oak", "height": 21.5, "note": 'old, "big"'},
    {"tree": "ash", "height": 9, "note": "café"},
    {"tree": "elm", "height": 3.25, "note": None},
]
SEMICOLONS = 'tree;height;note\noak;21,5;"old, ""big"""\nash;9;café\nelm;3,25;\n'
TABS = 'tree\theight\tnote\noak\t21.5\t"old, ""big"""\nash\t9\tcafé\nelm\t3.25\t\n'


def saved(folder, content, name="a.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def written(rows, **options):
    csv.writer(file := io.StringIO(), **options).writerows(rows)
    return file.getvalue()


FORMS = {
    "clean": (CLEAN, {}),
    "Excel's UTF-8": (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), {}),
    "an old Mac's, with no last line end": (CLEAN.replace("\n", "\r").rstrip(), {}),
    "Unicode text": (TABS.encode("utf-16"), {"encoding": "utf-16"}),
    "cp1252": (SEMICOLONS.encode("cp1252"), {"encoding": "cp1252"}),
    "compressed": (gzip.compress(f"Trees\n{CLEAN}".encode()), {"skip_rows": 1}),
    "decimal commas": (SEMICOLONS, {}),
    "Excel's hint": (f"sep=;\r\n{SEMICOLONS}", {}),
    "a hint that is skipped": (f"sep=;\n{SEMICOLONS}", {"skip_rows": 1}),
    "a title": (f'The "trees,,\n,,\n{CLEAN}', {"skip_rows": 1}),
    "trailing commas and blank rows": ("\n" + CLEAN.replace("\n", ",\n\n,,,\n  \n") + ",\n\x1a", {}),
    "spaces": ('tree, height , note\noak, 21.5 , "old, ""big"""\nash, 9, café\nelm, 3.25, \n', {}),
    "all in quotes": (written([ROWS[0], *map(dict.values, ROWS)], quoting=csv.QUOTE_ALL), {}),
    "bars": (TABS.replace("\t", "|"), {}),
    "colons": (TABS.replace("\t", ":"), {"delimiter": ":"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_reads_like_a_clean_file(server, tmp_path, form):
    content, options = FORMS[form]
    data = Dataset(saved(tmp_path, content), format=Csv(**options) if options else None)
    assert read_table(data, server=server) == ROWS


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ('a,b\n1,"x\ny"\n\n2,y,z\n', {}, "Line 5 .* 3 fields"),
        ("a,b\r1,x\r2\r", {}, "Line 3 .* 1 field,"),
        ('a,b\n1,x\n2,"y\n3,z\n', {}, "Line 3 .* never closed"),
        ('a,b\n1,"x\n2,"y"\n', {}, "Line 2 .* opens a quote"),
        ('a,b\n1,"say \\"hi\\""\n', {}, "Line 2 .* opens a quote"),
        ('a\tb\n1\t"x ""y"" z"\n2\t"cut', {}, "Line 3 .* never closed"),
        ('"a"\t"b"\n1\t"x"\n2\t"cut', {}, "Line 3 .* never closed"),
        (CLEAN.encode("cp1252"), {}, "Line 3 .*encoding="),
        (CLEAN.encode("utf-16"), {}, "encoding="),
        ("a,b\n1,2\n".encode("utf-16-le"), {}, "encoding="),
        (CLEAN, {"encoding": "ascii"}, "`encoding`"),
        (f"Trees,,\n{CLEAN}", {}, "skip_rows"),
        (f"Trees\n{SEMICOLONS}", {}, "skip_rows"),
        (f"# made on Monday, by hand\n{CLEAN}", {}, "skip_rows"),
        ("Trees,of the park\ntree,height\noak,1\nash,2\n", {}, "skip_rows"),
        (CLEAN, {"skip_rows": 9}, "skip_rows"),
        (SEMICOLONS, {"delimiter": ","}, "delimiter"),
        ("x;y,z\n1;2,5\n", {}, "delimiter"),
        ("x y\n1 2\n3 4\n", {}, "delimiter"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", {}, "header=False"),
        ("0,1\n1,0\n", {}, "header=False"),
        ("a.jpg,cat\nb.jpg,dog\n", {}, "header=False"),
        ("fine film,pos\ndull,neg\nfun,pos\n", {}, "header=False"),
        ("Go.\tVa !\nI see.\tJe vois.\n", {}, "header=False"),
        ("joy,what a fine day it has been\nfear,there is a noise in the attic\n", {}, "header=False"),
        ("my cat.jpg,cat\nb.png,dog\nc.jpg,owl\n", {}, "header=False"),
        ("a cat,https://a.example/cat\na dog,https://b.example/1\n", {}, "header=False"),
        ("images/a,cat\nimages/b,dog\nimages/c,owl\n", {}, "header=False"),
        ("C:\\data\\a,cat\nC:\\data\\b,dog\n", {}, "header=False"),
        ("a.png,cat\nb.jpg,dog\nc.jpg,owl\n", {}, "header=False"),
        ("a.jpg,cat\nb.jpg,dog\nlost,owl\nc.jpg,ant\n", {}, "header=False"),
        ("a.safetensors,cat\nb.safetensors,dog\n", {}, "header=False"),
        ("9f3ab07c,cat\nbe41d2aa,dog\n07cc1e5f,owl\n", {}, "header=False"),
        ("al@a.org,cat\nbo@b.com,dog\n", {}, "header=False"),
        pytest.param(MANY_CLASSES, {}, "header=False", id="many classes"),
        (CLEAN, {"header": False}, "header=True"),
        (CLEAN + CLEAN, {}, "Line 5 .* repeats"),
        (CLEAN + "Total,33.75,\n", {}, "total"),
        ("a;b\nx;1,234\n", {}, "thousands.*types"),
        ("a;b\n0,5;1.234\n", {}, "thousands.*types"),
        ("a,b\n1,x\n\nsecret,y\n", {"types": {"a": int}}, "Line 4 .*'a'.*int64.*types"),
        ("a\n300\n", {"types": {"a": "uint8"}}, "Line 2"),
        ("a\n1e300\n", {"types": {"a": "float32"}}, "Line 2"),
        ('a\n"1,234"\n', {"types": {"a": float}}, "Line 2"),
        ("a\n01/02/2024\n", {"types": {"a": "date32"}}, "Line 2 .*ISO"),
        (CLEAN, {"types": {"heigth": float}}, "types.*heigth"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_file_that_would_be_misread_is_refused_with_the_cause(server, tmp_path, content, options, words):
    with pytest.raises(DataError, match=words) as caught:
        read_table(Dataset(saved(tmp_path, content), format=Csv(**options)), server=server)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (",a,a,a.1\n0,x,y,z\n", {}, {"Unnamed: 0": [0], "a": ["x"], "a.2": ["y"], "a.1": ["z"]}),
        ("text,Why?\nGo on.,It is late.\n", {}, {"text": ["Go on."], "Why?": ["It is late."]}),
        ("Why?\nIt was good.\n", {}, {"Why?": ["It was good."]}),
        ("name,type\nf,type\ng,class\n", {}, {"name": ["f", "g"], "type": ["type", "class"]}),
        ("date/time\n1/2/2020\n", {}, {"date/time": ["1/2/2020"]}),
        ("image.path\na/b.jpg\n", {}, {"image.path": ["a/b.jpg"]}),
        (
            "When,Say what you made of the day.\n" + "2024-01-02,It was good.\n" * 3,
            {},
            {"When": ["2024-01-02"] * 3, "Say what you made of the day.": ["It was good."] * 3},
        ),
        ("0,1,2\n5,6,7\n", {}, {"0": [5], "1": [6], "2": [7]}),
        ("land,2019,2020\nx,1,2\n", {}, {"land": ["x"], "2019": [1], "2020": [2]}),
        ("n,400.5\nx,1\n", {"types": {"n": str}}, {"n": ["x"], "400.5": [1]}),
        (
            "a,b,\nx,1,\ny,2,\nz,3,odd\n",
            {},
            {"a": [*"xyz"], "b": [1, 2, 3], "Unnamed: 2": [None, None, "odd"]},
        ),
        ("1,x\n2,y\n", {"header": False}, {"0": [1, 2], "1": ["x", "y"]}),
        ('a\n1\n""\n\n2\n', {}, {"a": [1, None, 2]}),
        ('a,b\n1,5" disk\n', {}, {"a": [1], "b": ['5" disk']}),
        ('a\tb\n1\t"Hi," he said\n2\t"No"\n', {}, {"a": [1, 2], "b": ['"Hi," he said', '"No"']}),
        ('a\tb\n1\t"one\n2\ttwo"\n', {}, {"a": [1, 2], "b": ['"one', 'two"']}),
        ('a\tb\n1\t"one\ntwo"\n', {}, {"a": [1], "b": ["one\ntwo"]}),
        ("a\tb\n1,2\tx\n", {}, {"a": ["1,2"], "b": ["x"]}),
        ("a;b\n1.234,5;1,234\n", {"types": {"b": float}}, {"a": [1234.5], "b": [1.234]}),
        (
            "n,day,at\n007,2024-02-01,2024-02-01 10:00Z\n+3,NA,\n",
            {"types": {"n": np.int16, "day": dt.date, "at": pa.timestamp("s", "UTC")}},
            {
                "n": [7, 3],
                "day": [dt.date(2024, 2, 1), None],
                "at": [dt.datetime(2024, 2, 1, 10, tzinfo=dt.UTC), None],
            },
        ),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_an_unusual_table_is_read_as_it_was_meant(server, tmp_path, content, options, expected):
    rows = read_table(Dataset(saved(tmp_path, content), format=Csv(**options)), server=server)
    assert {name: [row[name] for row in rows] for name in rows[0]} == expected


STAY_TEXT = [
    ["1", "007"],
    ["1.5", "-01.5"],
    ["1", "12345678901234567890"],
    ["0.5", "9007199254740993"],
    ["0.5", "12345678901234567.5"],
    ["0.5", "1.0e999"],
    ["0.5", "1.0e-999"],
    ["NA", "NL"],
    ["NA", "null"],
    ["12", "1e5"],
    ["12", "+31612345678"],
    ["12", "0x1F"],
    ["12", "1_000"],
    ["12", "1-2"],
    ["12", "-"],
    ["1.5", "1.2.3"],
    ["2024-02-01", "2024-02-02"],
    ["1", "true"],
]
CONVERTED = [
    (["-3", "NA"], [-3, None]),
    (["1", "9007199254740993"], [1, 9007199254740993]),
    (["1", "1e-05"], [1.0, 1e-05]),
    (["1e5", ".5"], [1e5, 0.5]),
    (["-inf", "nan"], [-math.inf, None]),
    (["TRUE", "false"], [True, False]),
    (["", " 2 "], [None, 2]),
]


@pytest.mark.parametrize("apart", [False, True])
def test_a_type_holds_for_all_the_shards_and_damages_no_value(server, tmp_path, apart):
    texts = [*STAY_TEXT, *(text for text, _ in CONVERTED)]
    names, rows = [f"c{n}" for n in range(len(texts))], list(zip(*texts, strict=True))
    for number, own in enumerate([rows[:1], rows[1:], []] if apart else [rows]):
        saved(tmp_path, written([names, *own]), f"{number}.csv")
    saved(tmp_path, "", "empty.csv")
    found = read_table(tmp_path, server=server)
    assert repr([[row[name] for row in found] for name in names]) == repr(
        [*STAY_TEXT, *(values for _, values in CONVERTED)]
    )


@pytest.mark.parametrize("kind", ["plain", "gzip", "utf-16"])
def test_a_large_file_is_cut_between_records(tmp_path, kind):
    rng = random.Random(0)
    texts = ["a" + "".join(rng.choices(['"', ",", "\n", "\r\n", "é", "word " * 9], k=30)) for _ in range(99)]
    rows = [(n, str(n), rng.choice(texts)) for n in range(15_000)] + [(-1, "007", "x\n" * 1_200_000)]
    text, encoding = written([("id", "code", "text"), *rows]), "utf-16" if kind == "utf-16" else "utf-8"

    def reader(text):
        data = gzip.compress(text.encode(), 1) if kind == "gzip" else text.encode(encoding)
        return opened(saved(tmp_path, data), format=Csv(encoding=encoding)).reader

    whole = reader(text)
    assert [tuple(row.values()) for row in rows_of(whole)] == rows
    assert len(whole.layout.section_rows) > 2 or kind != "plain"
    line = text.count("\n") + 1
    with pytest.raises(DataError, match=f"Line {line:,} .* 2 fields"):
        reader(f"{text}1,2\r\n")


def test_what_pandas_writes_comes_back_exactly(server, tmp_path):
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=50) * 10.0 ** rng.integers(-20, 20, 50), "ok": rng.random(50) < 0.5}
    )
    frame["text"] = [None if n % 7 == 0 else f' a "{n}",\n\tb' for n in range(50)]
    for name, mark in ("a.csv.bz2", ","), ("a.tsv", "\t"):
        frame.to_csv(tmp_path / name, sep=mark)
        expected = pa.table(frame.reset_index(names="Unnamed: 0"))
        assert read_table(tmp_path / name, server=server) == expected.to_pylist()


def test_partitions_filters_and_columns_work_from_a_bucket(server, tmp_path, bucket):
    for year in 2023, 2024:
        (tmp_path / f"year={year}").mkdir()
        saved(tmp_path / f"year={year}", CLEAN + ",,\n")
    data = Dataset(bucket.put(tmp_path), columns=["year", "note"], filter=[("height", "<", 10)])
    expected = [{"year": year, "note": note} for year in (2023, 2024) for note in ("café", None)]
    assert read_table(data, server=server) == expected


def test_the_arguments_reach_manifests_states_configs_and_commands(serve, tmp_path):
    path, format = saved(tmp_path, "1;2\n3;4\n"), Csv(header=False, types={"0": "string"})
    expected = [{"0": "1", "1": 2}, {"0": "3", "1": 4}]
    manifest = saved(tmp_path, manifest_of(path, format=format), "index.json")
    config = '[datasets.t]\nsource = "a.csv"\nformat = {header = false, types = {0 = "string"}}'
    server = serve("--config", saved(tmp_path, config, "c.toml")).address
    for data in manifest, "t", pickle.loads(pickle.dumps(Dataset(manifest, format=format))):
        assert read_table(data, server=server) == expected
    with pytest.raises(DataError, match="was written for"):
        read_table(Dataset(manifest, format=Csv()), server=server)
    other = Dataset(path, format=Csv(header=False, delimiter=","))
    with Loader("t", server=server) as first, Loader(other, server=server) as second:
        next(iter(first))
        with pytest.raises(StateMismatch):
            second.load_state_dict(first.state_dict())
            len(second)
    report = json_of("inspect", path, "--format", 'Csv(header=False, types={"0": "string"})')
    assert (report["format"], report["rows"]) == ("csv", 2)


@pytest.mark.parametrize(
    "options",
    [{"delimiter": "\\t"}, {"header": 0}, {"skip_rows": -1}, {"types": {"a": "list"}}, {"encoding": "zlib"}],
)
def test_a_wrong_argument_fails_where_it_is_given(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Csv(**options)
