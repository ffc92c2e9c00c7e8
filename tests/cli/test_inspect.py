"""What `batchwire inspect` says of a sound dataset."""

import json
import os
import subprocess

import numpy as np
import pyarrow as pa
import pytest

from batchwire import Loader
from tests.cli.commands import documented, flowed, hollow, json_of, output_of
from tests.support.internals import cli
from tests.support.operating import batchwire
from tests.support.servers import BATCHWIRE
from tests.support.tables import write


@pytest.fixture
def folder(tmp_path):
    for shard, numbers in enumerate([np.arange(10), np.arange(10, 1500)]):
        columns = {
            "id": numbers,
            "text": [f"word {number}" for number in numbers],
            "count": [None if number == 1 else number for number in numbers.tolist()],
            "point": pa.FixedSizeListArray.from_arrays(np.repeat(numbers / 2, 2).astype("f4"), 2),
        }
        write(tmp_path / "data" / f"{shard}.parquet", columns)
    (tmp_path / "data" / "README.md").write_text("Not a shard.")
    return tmp_path / "data"


def test_the_json_has_the_schema_rows_shards_and_samples_under_the_documented_keys(folder):
    report, files = json_of("inspect", folder), sorted(folder.glob("*.parquet"))
    small, large = ({"path": str(file), "bytes": file.stat().st_size} for file in files)
    assert (report["ok"], report["opens"], report["format"], report["rows"]) == (True, True, "parquet", 1500)
    total = small["bytes"] + large["bytes"]
    assert report["shards"] == {"count": 2, "bytes": total, "smallest": small, "largest": large}
    assert report["columns"] == [
        {"name": name, "type": kind, "ragged": False, "has_nulls": name == "count"}
        for name, kind in [("id", "int64"), ("text", "string"), ("count", "int64"), ("point", "float32[2]")]
    ]
    assert [row["index"] for row in report["sample"]] == [0, 1, 2]
    assert report["sample"][1]["values"] == {
        "id": "1",
        "text": "'word 1'",
        "count": "null",
        "point": "[0.5, 0.5]",
    }
    (warning,) = report["warnings"]
    assert "'count'" in warning and "FillNull" in warning
    assert (report["problems"], report["problem_count"], report["verified_rows"]) == ([], 0, None)
    assert report["shuffle"]["applies"] == "local" and report["shuffle"]["local"]["quality"] == "full"
    assert set(report) == documented("### The report as JSON")
    assert set(report["shuffle"]["s3"]) == documented("### Shuffle quality")


def test_the_text_says_the_same(folder):
    text = flowed(output_of("inspect", folder))
    for part in (
        "Format parquet Rows 1,500,",
        "Shards 2,",
        "Columns id int64 text string count int64 (has nulls) point float32[2]",
        "text 'word 0' 'word 1' 'word 2' count 0 null 2",
        "Shuffle: full",
        "an op is --op",
        "It opens, with 1 warning above.",
    ):
        assert part in text


def test_columns_a_filter_and_ops_apply_on_s3_too(folder, bucket):
    options = ["--columns", "text,id", "--filter", '[("count", ">=", 1400)]', "--op", 'Cast("id", "float32")']
    report = json_of("inspect", bucket.put(folder), *options, "--verify")
    assert (report["rows"], report["verified_rows"], report["shuffle"]["applies"]) == (100, 100, "s3")
    assert report["sample"][0]["values"] == {"text": "'word 1400'", "id": "1400.0"}


@pytest.mark.slow
def test_parallel_arrays_packing_and_raw_bytes(tmp_path):
    np.save(tmp_path / "x_1.npy", np.zeros((9, 3), "V2"))
    np.save(tmp_path / "y_1.npy", np.arange(9))
    both = ["--column", f"x={tmp_path}/x_*.npy", "--column", f"y={tmp_path}/y_*.npy"]
    report = json_of("inspect", *both)
    assert ([column["name"] for column in report["columns"]], report["rows"]) == (["x", "y"], 9)
    assert ["Reinterpret('x'" in warning for warning in report["warnings"]] == [True]
    assert json_of("inspect", *both, "--op", 'Reinterpret("x", "bfloat16")')["warnings"] == []
    packed = json_of("inspect", tmp_path / "y_1.npy", "--pack", 'Pack("data", 4, remainder="drop")')
    assert [row["values"]["data"] for row in packed["sample"]] == ["[0, 1, 2, 3]", "[4, 5, 6, 7]"]


@pytest.mark.slow
def test_an_empty_dataset_is_a_problem_until_it_is_accepted(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((0, 3)))
    text = flowed(output_of("inspect", tmp_path / "a.npy", "--verify", code=1))
    assert "data float64[3]" in text and "The dataset has no rows" in text
    assert json_of("inspect", tmp_path / "a.npy", "--accept", "empty")["ok"]


def test_a_weak_shuffle_is_called_weak_with_advice_that_suits_the_format(tmp_path):
    for shard in range(12):
        hollow(tmp_path / f"{shard}.npy", (1 << 18, 4096), fortran_order=True)  # a block of 1 GiB
    text = flowed(output_of("inspect", tmp_path))
    assert "quality weak weak" in text and "blocks in a window 2 of 12" in text
    assert "blocks in a batch of 256 2 2 with a full shuffle 12 12" in text
    assert "C order" in text and "Shuffle(window_rows=2_097_152)" in text


@pytest.mark.slow
def test_the_shuffle_figures_are_those_of_a_real_loader(tmp_path, serve):
    rows, size = 1 << 17, 2048
    path = hollow(tmp_path / "a.npy", (rows, 1 << 14))
    rated = json_of("inspect", path, "--batch-size", size)["shuffle"]["local"]
    assert (rated["quality"], rated["block_rows"], rated["blocks"]) == ("windowed", 64, rows // 64)
    assert "Shuffle(block_rows=8)" in rated["advice"]
    with Loader(path, size, shuffle=True, prefetch=1, server=serve("--memory", "200M").address) as loader:
        real = next(iter(loader)).index
    perfect = np.random.default_rng(0).permutation(rows)[:size]
    assert rated["blocks_per_batch"] == pytest.approx(len(np.unique(real // 64)), rel=0.05)
    assert rated["ideal_blocks_per_batch"] == pytest.approx(len(np.unique(perfect // 64)), rel=0.05)


@pytest.mark.parametrize(
    ("options", "encoding"),
    [
        ([], "utf-8"),
        pytest.param([], "ascii", marks=pytest.mark.slow),
        pytest.param(["--json"], "utf-8", marks=pytest.mark.slow),
    ],
)
def test_control_characters_in_names_and_values_stay_text(tmp_path, options, encoding):
    odd = "é\x1b[2J\r\nforged\x07\x7f\x9b\u202e"
    write(tmp_path / f"0{odd}.parquet", {odd: [odd], "nested": [{odd: odd}]})
    write(tmp_path / "1.parquet", {odd: [odd] * 9, "nested": [{odd: odd}] * 9})
    (tmp_path / f"2{odd}.parquet").write_bytes(b"PAR1")
    command, env = [BATCHWIRE, "inspect", tmp_path, *options], {**os.environ, "PYTHONIOENCODING": encoding}
    done = subprocess.run(command, capture_output=True, env=env)
    lines = done.stdout.decode(encoding).split("\n")
    assert (done.returncode, done.stderr) == (1, b"")
    assert all(line.isprintable() and not line.lstrip().startswith("forged") for line in lines)
    assert sum("[2J\\r\\nforged" in line for line in lines) >= 3  # a shard, a column and a problem


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.npy", "--op", 'Cast("data", open("made", "w"))'], "there is no open here"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ([], "give either SOURCE"),
                (["a.npy", "--op", 'Imag("data")'], "Did you mean Image?"),
                (["a.npy", "--filter", "lang == en"], "both kinds of quotes"),
                (["a.npy", "--batch-size", "0"], "at least 1"),
                (["--preview", "a.rec", "b.rec"], "must end in .png"),
            ]
        ),
    ],
)
def test_a_mistaken_command_line_exits_with_2_and_runs_nothing(tmp_path, words, message):
    done = batchwire("inspect", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.stderr


@pytest.mark.slow
def test_a_reader_that_has_gone_is_no_error_message(folder):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([BATCHWIRE, "inspect", folder], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("name", ["a.parquet", "a.npz"])
def test_a_context_shows_in_the_columns_the_sample_and_the_ops(tmp_path, capsys, name):
    columns = {"x": np.arange(10), "episode": np.arange(10) // 5}
    if name == "a.npz":
        np.savez(tmp_path / name, **columns)
    else:
        write(tmp_path / name, columns)
    context = 'Context({"x": [-1, 0]}, by="episode", edges="repeat")'
    words = "--context", context, "--op", 'Cast("x_real", "int8")', "--verify", "--json"
    assert cli.main(["inspect", str(tmp_path / name), *words]) == 0
    report = json.loads(capsys.readouterr().out)
    shown = [(row["values"]["x"], row["values"]["x_real"]) for row in report["sample"]]
    assert shown == [("[0, 0]", "[0, 1]"), ("[0, 1]", "[1, 1]"), ("[1, 2]", "[1, 1]")]
    assert report["rows"] == report["verified_rows"] == 10


def test_a_server_checks_a_batching_and_every_row_is_verified(tmp_path, server, capsys):
    words = (
        "inspect",
        str(write(tmp_path / "a.parquet", {"n": [5, 1, 9, 2]})),
        "--server",
        server.address,
        "--verify",
    )
    assert cli.main([*words, "--json", "--batching", 'Batching(budget=10, length="n")']) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["values"]["n"] for row in report["sample"]] == ["5", "1", "9"]
    assert report["rows"] == report["verified_rows"] == 4
    assert cli.main([*words, "--batching", 'Batching(budget=8, length="n")']) == 1
    assert "budget" in capsys.readouterr().out
