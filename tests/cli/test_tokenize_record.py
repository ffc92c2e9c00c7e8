"""A folder from `batchwire tokenize` records its tokenizer and settings, and is held to them."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Loader, Mix, Pack
from tests.cli.commands import output_of
from tests.support import writers
from tests.support.internals import Rules
from tests.support.opening import manifest_of, opened
from tests.support.operating import batchwire
from tests.support.reading import read_table

GOLDEN = Path(__file__).parents[1] / "golden/tokenized"
"""Release 0.1 wrote its `tokens` from `TEXTS`, with its tokenizer.json, which ends each text with token 1."""
TEXTS, PLAIN = ["the tide turns", "the <buoy>"], [[2, 3, 4], [2, 5, 7, 6]]
KEY = b"batchwire.tokenize"


def write_texts(path):
    path.parent.mkdir(exist_ok=True)
    return writers.write_jsonl(path, [{"text": text, "title": "tide", "n": 1} for text in TEXTS])


def ids_of(data, server):
    return [row["input_ids"] for row in read_table(data, server=server)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Folders of the same texts. That of `other` has other ids, and that of `plain` no special tokens."""
    root, saved = tmp_path_factory.mktemp("made"), json.loads((GOLDEN / "tokenizer.json").read_text())
    (root / "respelt.json").write_text(json.dumps(saved, indent=1))
    saved["model"]["vocab"] |= {"the": 3, "tide": 2}
    (root / "other.json").write_text(json.dumps(saved))
    words = "tokenize", write_texts(root / "texts/0.jsonl"), "--keep", "n", "--tokenizer"
    output_of(*words, GOLDEN, "-o", root / "all/closed")
    output_of(*words, root / "other.json", "-o", root / "all/other")
    output_of(*words, root / "respelt.json", "--no-special-tokens", "-o", root / "plain")
    return root


def test_going_on_with_other_settings_is_refused(made, tmp_path, server):
    out = shutil.copytree(made / "all/closed", tmp_path / "out")
    words = "tokenize", write_texts(tmp_path / "texts/1.jsonl"), "-o", out, "--tokenizer"
    for changed, cause in [
        ((made / "other.json", "--keep", "n"), "another tokenizer"),
        ((GOLDEN, "--keep", "n", "--no-special-tokens"), "the special tokens [1]"),
        ((GOLDEN, "--keep", "n", "--column", "title"), "--column text"),
        ((GOLDEN,), "--keep n"),
    ]:
        assert f"was written with {cause}" in batchwire(*words, *changed).stderr
    assert [path.name for path in out.iterdir()] == ["0.parquet"]
    output_of(*words, made / "respelt.json", "--keep", "n")
    assert ids_of(out, server) == [[*ids, 1] for ids in PLAIN] * 2
    (tmp_path / "texts/1.jsonl").rename(renamed := tmp_path / "texts/2.jsonl")
    assert "stray_shards" in batchwire("tokenize", renamed, *words[2:], GOLDEN, "--keep", "n").stderr


def test_the_tokens_of_different_tokenizers_are_not_mixed(made, tmp_path, bucket, server):
    closed, other, remote = made / "all/closed", made / "all/other", bucket.put(made / "all")
    (both := tmp_path / "both.json").write_bytes(manifest_of(made / "all", accept=["mixed_tokenizers"]))
    (one := tmp_path / "one.json").write_bytes(manifest_of(other))
    mixes = (
        Mix([(closed, 1), (one, 1)]),
        Mix(
            {
                "a": (Dataset(closed, pack=Pack("input_ids", 2)), 1),
                "b": (Dataset(other, pack=Pack("input_ids", 2)), 1),
            }
        ),
    )
    for data in [closed, other], made / "all", made / "all/*/*.parquet", remote, *mixes:
        with pytest.raises(DataError, match=r"different tokenizers.*mixed_tokenizers"):
            len(Loader(data, server=server))
    assert "different tokenizers" in batchwire("index", made / "all", "-o", tmp_path / "m.json").stderr
    assert len(ids_of(Dataset(both, accept=["mixed_tokenizers"]), server)) == 4
    assert len(read_table(Dataset(made / "all", columns=["n"]), server=server)) == 4
    assert len(ids_of([closed, made / "plain"], server)) == 4
    assert len(Loader(Mix([(closed, 1), (made / "plain", 1)]), server=server)) == 4


def test_a_separator_that_the_documents_end_with_is_refused(made, server):
    pack = Pack("input_ids", 9, separator=1)
    for source in made / "all/closed", [made / "plain", made / "all/closed"]:
        with pytest.raises(DataError, match=r"closed.*already end with token 1.*`separator`"):
            ids_of(Dataset(source, pack=pack), server)
    expected = [[*PLAIN[0], 1, *PLAIN[1], 1]]
    assert ids_of(Dataset(made / "plain", pack=pack), server) == expected
    assert ids_of(Dataset(made / "all/closed", pack=Pack("input_ids", 9)), server) == expected
    assert len(ids_of(Dataset(made / "all/closed", pack=Pack("input_ids", 11, separator=4)), server)) == 1
    assert opened(made / "all/closed", pack=pack, _rules=Rules.V1).reader.layout.rows == 1


def test_a_folder_of_the_first_release_opens_and_is_told_from_others(made, tmp_path, server):
    old = shutil.copytree(GOLDEN / "tokens", tmp_path / "old")
    assert ids_of(old, server) == PLAIN
    assert len(ids_of(Dataset([old, made / "all/closed"], columns=["input_ids"]), server)) == 4
    with pytest.raises(DataError, match="different tokenizers"):
        ids_of(Dataset([old, made / "all/other"], columns=["input_ids"]), server)


def test_a_folder_of_the_first_release_goes_on_as_it_began(made, tmp_path, server):
    source = [write_texts(tmp_path / f"texts/{number}.jsonl") for number in range(2)]
    (out := tmp_path / "out").mkdir()
    table, stat = pq.read_table(GOLDEN / "tokens/0.parquet"), source[0].stat()
    record = [
        str(source[0]),
        stat.st_size,
        str(stat.st_mtime_ns),
        *json.loads(table.schema.metadata[KEY])[3:],
    ]
    pq.write_table(table.replace_schema_metadata({KEY: json.dumps(record)}), out / "0.parquet")
    shutil.copy(GOLDEN / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"additional_special_tokens": ["<buoy>"]}')
    words = "tokenize", tmp_path / "texts", "-o", out, "--tokenizer"
    assert "--no-special-tokens" in batchwire(*words, GOLDEN).stderr
    assert "another tokenizer" in batchwire(*words, made / "other.json", "--no-special-tokens").stderr
    assert "1 shard had been done before" in output_of(*words, tmp_path, "--no-special-tokens")
    assert ids_of(out, server) == PLAIN * 2
