"""`batchwire tokenize` reads its shards as a loader would, and knows them again when it goes on."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.internals import cli
from tests.support.reading import read_table
from tests.support.web import Site

TOKENIZER = Path(__file__).parents[1] / "golden/tokenized"


@pytest.fixture
def tokenize(tmp_path, capsys):
    """Runs the command into `out`, and gives what it printed."""

    def run(*words, code=0):
        words = "tokenize", *words, "--tokenizer", TOKENIZER, "-o", tmp_path / "out"
        found, printed = cli.main(list(map(str, words))), "".join(capsys.readouterr())
        assert (found or 0) == code, printed
        return printed

    return run


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def lines(*rows):
    return "".join(json.dumps({"text": "tide"} | row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "a.csv": "text,k\nthe,1.50\ntide,NA\n",
                "b.csv": "text,k\nthe,TRUE\n",
                "c.csv": "text,k\nthe,x\n",
            },
            ["1.50", "NA", "TRUE", "x"],
        ),
        (
            {"a.jsonl": lines({"k": "7"}), "b.jsonl": lines({"k": 7}), "c.jsonl": lines({}), "d.jsonl": ""},
            ["7", 7, None],
        ),
        ({"a.jsonl": lines({"k": {"a": 1}}), "b.jsonl": lines({"k": {"b": 0.5}})}, [{"a": 1}, {"b": 0.5}]),
        ({"k=1.50/a.jsonl": lines({}), "k=true/a.jsonl": lines({}), "k=x/a.jsonl": lines({})}, None),
    ],
)
def test_kept_values_are_those_of_the_whole_dataset(tmp_path, tokenize, server, files, expected):
    source = written(tmp_path / "in", files)
    for rank in 1, 0:
        tokenize(source, "--keep", "k", "--rank", rank, "--world-size", 2)
    kept = [row["k"] for row in read_table(tmp_path / "out", server=server)]
    assert kept == [row["k"] for row in read_table(source, server=server)]
    if pq.read_schema(next((tmp_path / "out").rglob("*.parquet"))).field("k").type == pa.json_():
        kept = [text and json.loads(text) for text in kept]
    assert kept == (expected or ["1.50", "true", "x"])


@pytest.mark.parametrize(
    ("files", "flags", "rows"),
    [
        ({"a.csv": "text,n\n12,1\n", "b.csv": "text,n\ntide,2\n"}, [], 2),
        (
            {"a.csv": "text,k\nthe,NA\nthe,1\n", "b.csv": "text,k\nthe,x\n"},
            ["--filter", "[('k','!=','1')]"],
            2,
        ),
        ({"a.jsonl": lines({}), "b.jsonl": lines({"k": 1}, {"k": 2})}, ["--filter", "[('k','==',1)]"], 1),
    ],
)
def test_the_text_and_the_filter_have_the_whole_datasets_types(tmp_path, tokenize, files, flags, rows):
    tokenize(written(tmp_path / "in", files), *flags)
    assert len(pq.read_table(tmp_path / "out")) == rows


def test_a_split_on_the_hub_goes_on_after_a_new_commit(tmp_path, tokenize, hub):
    card = b"---\nconfigs:\n- {config_name: en, data_dir: en}\n- {config_name: fr, data_dir: fr}\n---\n"
    names = "en/train-a.jsonl", "en/train-b.jsonl", "en/test.jsonl", "fr/train.jsonl"
    hub.commit("team/texts", {"README.md": card, **dict.fromkeys(names, lines({}).encode())})
    words = "hf://datasets/team/texts", "--subset", "en", "--split-name", "train"
    assert "of 2 shards" in tokenize(*words)
    hub.commit("team/texts", {"README.md": card + b"More words."})
    assert "2 shards had been done before" in tokenize(*words)
    hub.commit("team/texts", {names[0]: lines({}, {}).encode()})
    assert "1 shard had been done before" in tokenize(f"{words[0]}/e*/train-*")
    assert len(pq.read_table(tmp_path / "out")) == 3
    hub.commit("team/texts", {names[1]: None})
    assert "stray_shards" in tokenize(*words, code=1)


def test_a_url_goes_on_with_a_new_signature_but_not_as_another_file(tokenize):
    with Site() as site:
        site.files = {"/a.jsonl": lines({}).encode(), "/a.jsonl?id=2": lines({}, {}).encode()}
        tokenize(f"{site.endpoint}/a.jsonl?sig=first")
        assert "1 shard had been done before" in tokenize(f"{site.endpoint}/a.jsonl?sig=second")
        assert "holds the tokens of" in tokenize(f"{site.endpoint}/a.jsonl?id=2", code=1)
