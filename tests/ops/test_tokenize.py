"""The Tokenize op and `batchwire tokenize`, against the tokenizers library, and Pad's side and multiple."""

import shutil

import grpc
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from batchwire import Dataset, Loader, Mix, NotFound, Pack, ops
from batchwire.v1 import batchwire_pb2 as pb
from tests.cli.commands import output_of
from tests.support import writers
from tests.support.operating import batchwire
from tests.support.reading import read_table

TEXTS = ["the ferry counts plums", "", "crème 港 plums\nand more", "the " * 40]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A tokenizer's file that asks for special tokens, padding and truncation, and each text's plain ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        TEXTS, trainers.BpeTrainer(special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False)
    )
    expected = [tokenizer.encode(text).ids for text in TEXTS]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_padding()
    tokenizer.enable_truncation(8)
    tokenizer.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return path, expected


def test_ids_are_the_librarys_with_nothing_padded_or_cut(server, saved, tmp_path):
    tokenizer, expected = saved
    path = writers.write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in [*TEXTS, None]])
    for given in tokenizer, str(tokenizer.parent), Tokenizer.from_file(str(tokenizer)):
        for opening in [], [0]:
            op = ops.Tokenize("text", given, special_tokens=bool(opening))
            rows = read_table(Dataset(path, ops=[op]), shuffle=True, server=server)
            assert [row["text"] for row in rows] == [*TEXTS, None]
            assert [row["input_ids"] for row in rows] == [*(opening + ids for ids in expected), None]
    short = Dataset(path, ops=[ops.Tokenize("text", tokenizer, into="text", max_length=3)]).select(slice(4))
    assert read_table(short, server=server) == [{"text": [0, *ids[:2]]} for ids in expected]
    with pytest.raises(NotFound, match="no tokenizer at"):
        ops.Tokenize("text", tmp_path / "missing.json")


def test_a_server_opens_no_tokenizer_file_for_a_caller(shared_server, saved, tmp_path):
    path = writers.write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    op = pb.Op(name="Tokenize", arguments={"column": {"text": "text"}, "tokenizer": {"text": str(saved[0])}})
    request = pb.OpenRequest(data={"dataset": {"sources": [str(path)], "ops": [op]}})
    with (
        grpc.insecure_channel(shared_server.address) as channel,
        pytest.raises(grpc.RpcError, match="as its JSON"),
    ):
        list(channel.unary_stream("/batchwire.v1.LoaderService/Open")(request.SerializeToString()))


def test_machines_share_the_command_and_it_skips_what_is_done(saved, tmp_path):
    (tokenizer, expected), source, out = saved, tmp_path / "text", tmp_path / "tokens"
    (source / "lang=en").mkdir(parents=True)
    for name in "0.jsonl", "1.jsonl.gz", "2.jsonl":
        writers.write_jsonl(
            source / "lang=en" / name, [{"text": text, "id": n} for n, text in enumerate(TEXTS)]
        )
    words = "tokenize", source, "--tokenizer", tokenizer, "--keep", "id", "-o", out
    assert "of 1 shard" in output_of(*words, "--rank", 1, "--world-size", 2)
    assert "1 shard had been done before" in output_of(*words)
    assert sorted(path.name for path in (out / "lang=en").iterdir()) == [
        "0.parquet",
        "1.parquet",
        "2.parquet",
    ]
    rows = [{"input_ids": [0, *ids], "id": n} for n, ids in enumerate(expected)]
    assert all(pq.ParquetFile(path).read().to_pylist() == rows for path in out.glob("*/*"))
    writers.write_jsonl(source / "lang=en/0.jsonl", [{"text": TEXTS[0], "id": 7}])
    assert "of 1 shard to" in output_of(*words)
    assert "never written to" in batchwire(*words[:-1], source / "tokens").stderr


def test_a_second_run_neither_repeats_nor_replaces_another_sources_rows(saved, server, tmp_path):
    def tokenize(*sources, accept=()):
        paths = [tmp_path / source for source in sources]
        return batchwire(
            "tokenize", *paths, "--tokenizer", saved[0], "--keep", "n", "-o", tmp_path / "out", *accept
        )

    lines = {"web/0.jsonl": {"n": 1}, "code/0.jsonl": {"n": 0.5}, "web/1.jsonl": {}}
    for number, (name, line) in enumerate(lines.items()):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        writers.write_jsonl(tmp_path / name, [{"text": TEXTS[0], **line}])
        assert not number or tokenize("web", "code").stderr == ""
    assert [row["n"] for row in read_table(tmp_path / "out", server=server)] == [0.5, 1.0, None]
    assert "not made from these shards" in (again := tokenize("web")).stderr and again.returncode == 1
    assert not (tmp_path / "out/0.parquet").exists()
    assert tokenize("web", accept=["--accept", "stray_shards"]).returncode == 0
    assert "a folder of its own" in tokenize("code").stderr


def test_a_pack_of_what_an_op_makes_is_told_that_packing_comes_first(saved, server, tmp_path):
    writers.write_jsonl(tmp_path / "a.jsonl", [{"text": TEXTS[0]}])
    data = Dataset(tmp_path, ops=[ops.Tokenize("text", saved[0])], pack=Pack("input_ids", 2))
    with pytest.raises(NotFound, match="Packing comes first"):
        read_table(data, server=server)


def test_a_configs_tokenizer_lies_beside_it(saved, tmp_path):
    writers.write_jsonl(tmp_path / "a.jsonl", [{"text": TEXTS[0]}])
    op = '{op = "Tokenize", column = "text", tokenizer = "t.json"}'
    (tmp_path / "s.toml").write_text(f'datasets.a = {{source = "a.jsonl", ops = [{op}]}}')
    assert "datasets.a.ops[0]" in batchwire("serve", "--config", tmp_path / "s.toml", "--check").stderr
    shutil.copy(saved[0], tmp_path / "t.json")
    assert batchwire("serve", "--config", tmp_path / "s.toml", "--check").returncode == 0


@pytest.mark.parametrize(("length", "width"), [(None, 8), (3, 4)])
def test_padding_goes_on_either_side_and_runs_on_to_a_multiple(server, tmp_path, length, width):
    pad = ops.Pad("t", length, value=-1, side="left", multiple=4, overlong="truncate", mask="real")
    cells = {"a": [1, 2], "b": [1, 2, 3, 4, 5]}
    for name, cell in cells.items():
        pq.write_table(pa.table({"t": [cell]}), tmp_path / f"{name}.parquet")
    # The ops differ, so that each source pads its own rows, and the two are then joined.
    sources = [
        (Dataset(tmp_path / "a.parquet", ops=[pad]), 1),
        (Dataset(tmp_path / "b.parquet", ops=[pad, ops.Cast("t", "i8")]), 1),
    ]
    with Loader(Mix(sources), 2, server=server) as loader:
        [batch] = loader
    kept = [cells["ab"[source]][:length] for source in batch.source]
    assert batch["t"].tolist() == [[-1] * (width - len(cell)) + cell for cell in kept]
    assert batch["real"].tolist() == [[0] * (width - len(cell)) + [1] * len(cell) for cell in kept]
    assert batch["t_length"].tolist() == list(map(len, kept))
