"""A folder that would give other rows than its owner means is refused. An ordinary one needs no `accept`."""

import os
import re
import shutil
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, Loader, Raw
from tests.cli.commands import json_of, messages
from tests.support import corpus
from tests.support.folders import fill, numbers_in
from tests.support.internals import REFUSALS, Rules
from tests.support.opening import opened, problems_of
from tests.support.reading import read_all
from tests.support.servers import free_port

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HASH = "0123456789abcdef"
UUID = "5b1c2f0e-8a47-4c1d-9d3e-77f0a1b2c3d4"
PICTURES = " ".join(f"images/cat/{n}.jpg" for n in range(11))


def as_first_released(source, **options):
    """As a loader opens it once it has loaded a state of release 0.1."""
    return Dataset(source, accept=REFUSALS, _rules=Rules.V1, **options)


# Each case has its names, words of the error, and the files that are read once it is accepted.
REFUSED = {
    "several_splits": [
        ("data/test-0.parquet data/train-0.parquet", r"/data/train\*'", [0, 1]),
        ("train/a.jsonl validation/a.jsonl", "/train'", [0, 1]),
        ("train/cat/a.jpg train/dog/a.jpg val/cat/a.jpg", "/train'", [0, 1, 2]),
        ("de/c4-train.0.jsonl en/c4-train.0.jsonl en/c4-validation.0.jsonl", r"/\*\*/\*train\*'", [0, 1, 2]),
        ("dev.jsonl test.jsonl", r"/dev\*'", [0, 1]),
        ("eval_suite/test.npy eval_suite/train.npy", r"/eval_suite/train\*'", [0, 1]),
        ("a.tar b.tar c.tar val.tar", "val.tar", [0, 1, 2, 3]),
        ("split=test/a.parquet split=train/a.parquet", "/split=train'", [0, 1]),
        ("test/a.jpg train/a.jpg u/a.jpg u/b.jpg u/c.jpg", "/train'", [0, 1, 2, 3, 4]),
        ("data/red-00000-of-00001.parquet data/tan-00000-of-00001.parquet", r"/red-\*'", [0, 1]),
        ("x-train.tfrecord-00000-of-00001:tfrecord x-u.tfrecord-00000-of-00001:tfrecord", "x-train", [0, 1]),
        ("1.0.0/a.tfrecord 2.0.0/a.tfrecord 2.0.0/dataset_info.json", "configs or versions", [0, 1]),
        ("en/a.arrow fr/a.arrow dataset_dict.json", "/en'", [0, 1]),
        ("web_train_000001.bin:llmc web_val_000000.bin:llmc", r"/web_train\*'", [0, 1]),
        ("testA/a.jpg trainA/a.jpg", "/trainA'", [0, 1]),
        ("train.rec val.rec", r"/train\*'", [0, 1]),
    ],
    "missing_shards": [
        ("p-00000-of-00003.parquet p-00002-of-00003.parquet", "there are 3.*number 1 is missing", [0, 1]),
        ("p-1-of-3.jsonl p-2-of-3.jsonl", "number 0 is missing", [0, 1]),
        ("p-0-of-1.parquet p-0-of-2.parquet p-1-of-2.parquet", "sets of 1 and of 2", [0, 1, 2]),
        (f"p-0-of-1-{HASH}.parquet p-0-of-1-{HASH[::-1]}.parquet", "a number twice", [0, 1]),
        ("s-000.tar s-00000.tar s-001.tar", "a number twice", [0, 1, 2]),
        ("s-000.tar s-001.tar s-003.tar", "number 2 is missing", [0, 1, 2]),
        ("s_000_uint16.npy s_001_uint16.npy s_003_uint16.npy", "number 2 is missing", [0, 1, 2]),
        ("cc3m-000-512px.tar cc3m-001-512px.tar cc3m-003-512px.tar", "number 2 is missing", [0, 1, 2]),
        ("shard-00001.npy shard-00002.npy", "number 0 is missing", [0, 1]),
        ("cc3m-000001.tar cc3m-000002.tar", "number 0 is missing", [0, 1]),
        ("part-2.jsonl part-3.jsonl", "number 1 is missing", [0, 1]),
        ("web_002.npy web_003.npy web_004.npy", "number 1 is missing", [0, 1, 2]),
        ("shard-000.npy shard-005.npy", "number 1 is missing", [0, 1]),
        ("cc3m-train-0090.tar cc3m-train-0091.tar cc3m-train-0093.tar", "number 92 is missing", [0, 1, 2]),
        ("part.0.parquet part.1.parquet part.3.parquet", "number 2 is missing", [0, 1, 2]),
        ("a/00.npz a/01.npz a/02.npz b/00.npz b/02.npz", "/b/.*number 1 is missing", [0, 1, 2, 3, 4]),
        ("web_00_text_document.bin web_01_text_document.bin web_03_text_document.bin", "number 2", [0, 1, 2]),
    ],
    "skipped_files": [
        ("a.npy b.npy.gz", r"b\.npy\.gz.*glob", [0]),
        ("a.tar b.tar.xz", r"b\.tar\.xz", [0]),
        ("a_text_document.bin b_text_document.bin.gz:raw", r"bin\.gz", [0]),
        ("a.parquet b.parquet.part:parquet", "unfinished", [0]),
        ("a.parquet _train.parquet", "_train.parquet' looks like data.*glob", [0]),
        ("a.parquet .b.parquet", r"\.b\.parquet' looks like data", [0]),
        ("a.parquet _more/b.parquet", "_more' looks like data", [0]),
        ("cat/a.jpg dog/b.jpg dog/_DSC1.jpg", "_DSC1.jpg' looks like data", [0, 1]),
        ("ant/1.png _BACKGROUND_/1.png", "_BACKGROUND_", [0]),
        ("00000.parquet 00000.tar 00000_stats.json", 'format="parquet".*format="webdataset"', [0]),
        ("00000.parquet 00000.tfrecord 00000_stats.json", 'format="tfrecord"', [0]),
        ("00000.parquet 00000/0.jpg 00000/0.json 00000/1.jpg 00000/1.json", r"\*\.jpg' with format", [0]),
        ("a.arrow b.jsonl c.rec d.jpg e.tar", 'format="recordio"', [2]),
        ("a.jsonl b.tar", 'format="webdataset".*format="jsonl"', [1]),
        ("part-0.jsonl part-1.json:jsonl", "part-1.json", [0]),
        ("part-0.parquet part-1.csv", "part-1.csv", [0]),
        ("a.parquet b.csv:table", "b.csv", [0]),
        ("web.jsonl b.tsv.gz:table", "b.tsv.gz", [0]),
        ("a.parquet b.orc", "b.orc", [0]),
        ("a.jsonl a_text_document.bin", 'format="megatron"', [1]),
        (f"a.rec a.lst {PICTURES}", 'format="recordio"', [0]),
        ("a.json.gz:jsonl b.json:jsonl", "b.json", [0]),
        ("a.arrow cache-1.arrow", "cache-1.arrow", [0]),
        ("logo.png rows.bin:raw", "rows.bin", [0]),
    ],
    "stray_shards": [
        ("a.npy a.npy.1:npy", r"a\.npy\.1' may be a copy of 'a\.npy'", [0, 1]),
        ("a.npy b.npy.1:npy", r"b\.npy\.1", [0, 1]),
        ("a+(1).parquet a.parquet", r"a \(1\)\.parquet' may be a copy", [0, 1]),
        ("a.tar backup/a.tar", "backup/a.tar", [0, 1]),
        ("a.jsonl a.jsonl.gz", "may be a copy", [0, 1]),
        ("000000_0:parquet 000000_0.bak:parquet", "may be a copy", [0, 1]),
        ("text_0.npy text_1.npy text_full.npy", "merge of its neighbours", [0, 1, 2]),
        ("a.npy b.npy merged.npy", "merge of its neighbours", [0, 1, 2]),
        ("b_0_text_document.bin b_1_text_document.bin b_text_document.bin", "its partitions", [0, 1, 2]),
    ],
}


@pytest.mark.parametrize(
    ("name", "names", "words", "read"),
    [pytest.param(name, *case, id=case[0][:60]) for name, cases in REFUSED.items() for case in cases],
)
def test_a_folder_is_refused_until_that_is_accepted(server, tmp_path, bucket, name, names, words, read):
    folder = fill(tmp_path / "d", names)
    others = [other for other in REFUSALS if other != name]
    for source in folder, bucket.put(folder):
        with pytest.raises(DataError, match=rf'{words}.*accept=\["{name}"\]\.$'):
            numbers_in(Dataset(source, accept=others), server)
        assert numbers_in(Dataset(source, accept=[name]), server) == read
    assert numbers_in(as_first_released(folder), server) == read


@pytest.mark.parametrize("names", [case[0] for case in REFUSED["several_splits"]], ids=lambda n: n[:60])
def test_the_way_to_one_split_that_the_error_names_works(server, tmp_path, names):
    [problem] = problems_of(fill(tmp_path, names))
    cure = re.search("name it: '(.*?)'", str(problem))[1]
    assert 0 < len(numbers_in(cure, server)) < len(numbers_in(as_first_released(tmp_path), server))


# The names of the shards, and then of what lies beside them.
ORDINARY = {
    "Spark": (
        " ".join(f"part-0000{n}-{UUID}-c000.snappy.parquet" for n in (0, 1, 2, 4)),
        "_SUCCESS ._SUCCESS.crc .part-00000.crc _temporary/0/b.parquet _committed_1 _started_1 _metadata",
    ),
    "Spark's RDDs": ("part-00000:jsonl part-00001:jsonl part-00003:jsonl", "_SUCCESS"),
    "Hadoop": ("part-r-00000.parquet part-r-00001.parquet part-r-00003.parquet", ""),
    "Hive": ("000000_0:parquet 000000_0_copy_1:parquet 000002_0:parquet part-00000.parquet", ".hive-x/a"),
    "Dask": ("part.0.parquet part.1.parquet part.2.parquet", "_metadata:parquet _common_metadata:parquet"),
    "Dask's partitions": ("k=a/part.0.parquet k=a/part.1.parquet k=a/part.3.parquet k=b/part.1.parquet", ""),
    "Ray": ("45_000000_000000.parquet 45_000001_000000.parquet 45_000003_000000.parquet", ""),
    "pyarrow": (f"2023/part-0.parquet 2023/part-2.parquet 2024/part-1.parquet 2025/{HASH}-0.parquet", ""),
    "the Hub": (
        "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet",
        "README.md .gitattributes .git/lfs/a.parquet .cache/huggingface/download/a.parquet.metadata "
        "dataset_infos.json LICENSE x.py a.png b.png c.png data/._a.parquet",
    ),
    "a card's pictures": ("data.jsonl", "logo.png " + PICTURES.replace("images", "assets")),
    "CSV beside a logo": ("rows.csv:table", "logo.png"),
    "JSON beside a logo": ("train.json:jsonl", "logo.png"),
    "datasets' cache": ("x-train.arrow", f"cache-{HASH}.arrow dataset_info.json x.lock"),
    "img2dataset's parquet": ("00000.parquet 00001.parquet", "00000_stats.json _tmp/1.feather:arrow"),
    "WebDataset": ("s-001.tar s-002.tar", "s-001.tar.md5 s-001.idx index.json metadata.parquet logo.png"),
    "Megatron": ("code_content_document.bin web_text_document.bin", "gpt2-vocab.json merges.txt"),
    "Megatron's old maps": (
        "b_text_document.bin",
        " ".join(f"b_text_document_train_indexmap_3ns_{m}_idx.npy" for m in ("doc", "sample", "shuffle")),
    ),
    "Megatron's new maps": (
        "b_text_document.bin",
        f"b_text_document/cache/GPTDataset_indices/{HASH}-GPTDataset-train-document_index.npy",
    ),
    "Megatron's partitions alone": ("b_0_text_document.bin b_1_text_document.bin", ""),
    "llm.c": ("gpt2_train_000001.bin:llmc gpt2_train_000002.bin:llmc", ""),
    "TFDS": (
        "3.0.1/x-train.tfrecord-00000-of-00002:tfrecord 3.0.1/x-train.tfrecord-00001-of-00002:tfrecord",
        "3.0.1/dataset_info.json 3.0.1/features.json 3.0.1/label.labels.txt",
    ),
    "im2rec": ("x_0.rec x_1.rec", "x_0.lst x_1.lst property"),
    "torchvision": (
        "boat/001.jpg boat/002.jpg boat/004.jpg car/a+(1).jpg car/a.jpg car/test.jpg test_tube/a.jpg "
        "train/a.jpg",
        "labels.jsonl car/.DS_Store car/._a.jpg __MACOSX/car/a.jpg",
    ),
    "days": ("2024-01-01.jsonl 2024-01-02.jsonl 2024-01-03.jsonl 2024-01-05.jsonl 20240108.jsonl", ""),
    "days in folders": ("2024/01/01.npy 2024/01/02.npy 2024/01/04.npy", ""),
    "years": ("data_2019.npy data_2020.npy data_2022.npy", ""),
    "counts from one": ("data_batch_1.npy data_batch_2.npy part-1.npy part-2.npy s_001.npy s_002.npy", ""),
    "runs of dates": ("2024-03.npy 2024-04.npy data_0301.npy data_0302.npy part_2019.npy part_2020.npy", ""),
    "a tar a day": ("20240102.tar 20240103.tar", ""),
    "held-out shards": ("val/shard-00008.tar val/shard-00009.tar", ""),
    "sites": ("dev.to/a.jsonl dev.to.jsonl github.com.jsonl medium.com.jsonl x.com.jsonl", ""),
    "words that are no merges": ("abstracts.parquet full_text.parquet titles.parquet", ""),
    "tables of notes": (
        "a.parquet",
        "a.csv:table metadata.csv:table sample.csv:table summary.csv labels.txt",
    ),
    "offsets": ("chunk_000000.npy chunk_001000.npy chunk_002000.npy", ""),
    "ids": ("subject_1.npy subject_2.npy subject_4.npy", ""),
    "a set in two folders": ("a/p-0-of-3.npy a/p-2-of-3.npy b/p-1-of-3.npy", ""),
    "words that are no splits": ("contest.parquet interval.parquet training_set.parquet", ""),
    "partitions that are no splits": ("env=dev/a.parquet env=prod/a.parquet env=test/a.parquet", ""),
    "backups": ("a.parquet", "a.parquet.bak:parquet a.parquet~:parquet a.parquet._COPYING_:parquet"),
    "notes": ("a.npy", "labels.jsonl config:json a.npy.sha512 a.npy.dvc labels.csv .a.npy:text _notes.txt"),
}


@pytest.mark.parametrize("writer", ORDINARY)
def test_an_ordinary_folder_needs_no_accept(server, tmp_path, bucket, writer):
    shards, others = ORDINARY[writer]
    folder = fill(tmp_path / "d", f"{shards} {others}")
    for source in folder, bucket.put(folder):
        assert numbers_in(source, server) == list(range(len(shards.split())))


@pytest.mark.parametrize(
    ("path", "entry"),
    [e for kind in ("parquet", "recordio", "arrow", "webdataset", "tfrecord") for e in corpus.entries(kind)],
)
def test_no_folder_of_the_corpus_needs_an_accept_but_those_with_two_meanings(path, entry):
    if path.is_dir():
        asks = any("accept=" in str(problem) for problem in problems_of(path))
        assert asks == (path.name in ("hf_dict", "img2dataset"))


@pytest.mark.parametrize(
    ("names", "sources", "options", "read"),
    [
        ("0.parquet 0.tar 0_stats.json", [""], {"format": "webdataset"}, [1]),
        ("0.parquet 0.tfrecord 0_stats.json", [""], {"format": "tfrecord"}, [1]),
        ("0.parquet 0.tar 0_stats.json", [""], {"format": "parquet"}, [0]),
        ("0.parquet 0/0.jpg 0/0.json 0/0.txt 0/1.jpg", ["**/*.jpg"], {"format": "files"}, [1, 4]),
        ("train.bin:raw val.bin:raw meta.pkl", ["train*"], {"format": Raw("uint16")}, [0]),
        ("a.npy b.npy.gz", ["*.npy"], {}, [0]),
        ("a.npy a.npy.1:npy", ["*.npy"], {}, [0]),
        ("a.npy _b.npy", ["[!_.]*"], {}, [0]),
        ("a.npy _b.npy", ["**/a*"], {}, [0]),
        ("a.npy _b.npy _c/d.npy", ["", "_b.npy", "_c"], {}, [0, 1, 2]),
        ("a/0.png _b/0.png", ["", "_b"], {"classes": ["_b", "a"]}, [0, 1]),
        ("test_tube/0.png train/0.png", [""], {"classes": ["test_tube", "train"]}, [0, 1]),
        ("part-0.parquet part-0.csv", [""], {}, [0]),
        ("a.npy .b.npy", ["*.npy"], {}, [0]),
        ("train/a.npy test/a.npy", ["train", "test"], {}, [0, 1]),
        ("s-000.npy s-001.npy s-003.npy test.npy", ["s-000.npy", "s-003.npy", "test.npy"], {}, [0, 2, 3]),
        ("s-000.npy s-001.npy s-002.npy s-003.npy", ["s-00[013].npy"], {}, [0, 1, 3]),
        ("shard-00009.npy shard-00010.npy shard-00011.npy", ["shard-0001*"], {}, [1, 2]),
        ("p-00-of-11.npy p-01-of-11.npy p-10-of-11.npy", ["p-0*"], {}, [0, 1]),
        ("a/p-0-of-2.npy b/p-1-of-2.npy", ["a", "b"], {}, [0, 1]),
        ("split=test/a.parquet split=train/a.parquet", [""], {"filter": [("split", "==", "train")]}, [1]),
        ("q_label_document.bin q_text_document.bin", ["*_text_document.bin"], {}, [1]),
    ],
)
def test_what_was_chosen_on_purpose_is_read(server, tmp_path, bucket, names, sources, options, read):
    for root in fill(tmp_path / "d", names), bucket.put(tmp_path / "d"):
        assert numbers_in(Dataset([f"{root}/{source}" for source in sources], **options), server) == read


@pytest.mark.parametrize(
    ("names", "source", "options", "name"),
    [
        ("train.bin:raw val.bin:raw meta.pkl", "", {"format": Raw("uint16")}, "several_splits"),
        ("train/a.npy test/a.npy", "*/*.npy", {"format": "npy-files"}, "several_splits"),
        ("s-000.tar s-001.tar s-003.tar", "s-00?.tar", {}, "missing_shards"),
        ("a.npy b.npy.gz", "", {"format": "npy"}, "skipped_files"),
        ("a.npy _b.npy", "*.npy", {}, "skipped_files"),
        ("a.npy a.npy.1:npy", "", {"format": "npy-files"}, "stray_shards"),
    ],
)
def test_a_format_or_a_glob_hides_no_other_fault(server, tmp_path, names, source, options, name):
    with pytest.raises(DataError, match=name):
        numbers_in(Dataset(f"{fill(tmp_path, names)}/{source}", **options), server)


@settings(max_examples=40)
@given(
    count=st.integers(3, 12), stem=st.sampled_from(["shard-{:05}", "gpt2_{:03}", "part.{}"]), data=st.data()
)
def test_a_run_of_shards_is_refused_exactly_when_its_names_show_that_one_is_gone(
    tmp_path_factory, count, stem, data
):
    gone = data.draw(st.integers(0, count - 1))
    names = " ".join(f"{stem.format(number)}.npy" for number in range(count) if number != gone)
    found = [str(problem) for problem in problems_of(fill(tmp_path_factory.mktemp("run"), names))]
    least = 0 if stem.startswith("shard") else 1  # the others may count from one
    assert [f"number {gone} is missing" in text for text in found] == [True] * (least <= gone < count - 1)


CARDS = {
    "globs": "configs:\n- {config_name: en, data_files: en/*.parquet}\n- {config_name: no, data_files: no/*}",
    "splits": "configs:\n- config_name: default\n  data_files:\n  - {split: a, path: [en/**]}\n"
    "  - {split: b, path: no/**}",
    "folders": "configs:\n- {config_name: en, data_dir: en}\n- {config_name: no, data_dir: ./no}",
    "one holds all": "configs:\n- {config_name: en, data_dir: en}\n- {config_name: all, data_files: '*/*'}",
    "only described": "dataset_info:\n- {config_name: en}\n- {config_name: no}",
}


def repository(folder, card):
    fill(folder, "en/a.parquet en/b.parquet no/a.parquet")
    (folder / "README.md").write_text(f"---\nlicense: mit\n{card}\n---\n# Title\n---\n")
    return folder


@pytest.mark.parametrize("card", CARDS)
def test_configs_that_a_card_declares_are_refused_together(server, tmp_path, bucket, card):
    for root in repository(tmp_path / "d", CARDS[card]), bucket.put(tmp_path / "d"):
        for source in root, *([f"{root}/*/*.parquet"] if card != "one holds all" else []):
            with pytest.raises(DataError, match="several_splits") as caught:
                numbers_in(source, server)
            assert numbers_in(re.search("name it: '(.*?)'", str(caught.value))[1], server) == [0, 1]
        assert numbers_in(Dataset(root, accept=["several_splits"]), server) == [0, 1, 2]
        assert numbers_in([f"{root}/en", f"{root}/no"], server) == [0, 1, 2]


@pytest.mark.parametrize(
    "card",
    [
        "configs:\n- {config_name: default, data_files: '*/*'}\n- {config_name: en, data_dir: en}",
        "configs:\n- {config_name: a, data_files: '**'}\n- {config_name: b, data_files: '**/*.parquet'}",
        "configs: [config_name: {",
        "configs: !!python/object/apply:os.getcwd [config_name]",
        "configs:\n- {config_name: [a], data_files: {path: {a: b}}}",
    ],
)
def test_a_card_that_declares_one_dataset_or_makes_no_sense_stops_nothing(server, tmp_path, card):
    assert numbers_in(repository(tmp_path, card), server) == [0, 1, 2]


def test_a_card_is_found_above_the_source_and_shows_files_that_are_not_the_datasets(server, tmp_path):
    repository(
        tmp_path, "configs:\n- {config_name: a, data_files: en/a*}\n- {config_name: b, data_files: en/b*}"
    )
    with pytest.raises(DataError, match="several_splits"):
        numbers_in(tmp_path / "en", server)
    repository(tmp_path, "configs:\n- {config_name: default, data_files: en/*}")
    with pytest.raises(DataError, match=r"no/a\.parquet' is in none of the configs.*stray_shards"):
        numbers_in(tmp_path, server)


@pytest.mark.parametrize(
    "names",
    [
        "qa_label_document.bin qa_text_document.bin",
        "qa_text_document.bin qa_title_document.bin",
        "qa_input_ids_document.bin qa_loss_mask_document.bin",
        "qa_text_document.bin qa_text_sentence.bin",
        "labels/a_label_document.bin text/b_text_document.bin",
        "train.de-en.de.bin train.de-en.en.bin",
    ],
)
def test_megatrons_keys_are_never_served_together(server, tmp_path, bucket, names):
    for root in fill(tmp_path / "d", names), bucket.put(tmp_path / "d"):
        with pytest.raises(DataError, match="with a glob") as caught:
            numbers_in(Dataset(root, accept=REFUSALS), server)
        assert len(numbers_in(re.search("glob: '(.*?)'", str(caught.value))[1], server)) == 1
    assert numbers_in(as_first_released(tmp_path / "d"), server) == [0, 1]


def test_megatrons_labels_are_refused_in_a_list_too(server, tmp_path):
    fill(tmp_path, "qa_label_document.bin qa_text_document.bin")
    with pytest.raises(DataError, match=r"\*_text_document\.bin"):
        numbers_in(sorted(tmp_path.glob("*.bin")), server)


@pytest.mark.parametrize(
    ("sources", "read"),
    [
        (["*.npy", "a*"], [0, 1]),
        (["", "sub"], [0, 1, 2]),
        (["sub", ""], [2, 0, 1]),
        (["b.npy", ""], [1, 0, 2]),
        (["a.npy", "b.npy", "a.npy"], [0, 1, 0]),
        (["sub", "sub"], [2, 2]),
        (["", "a.npy", "a.npy"], [0, 1, 2, 0]),
    ],
)
def test_overlapping_sources_give_a_file_once_and_a_repeated_path_twice(
    server, tmp_path, bucket, sources, read
):
    for root in fill(tmp_path / "d", "a.npy b.npy sub/c.npy"), bucket.put(tmp_path / "d"):
        assert numbers_in([f"{root}/{source}" for source in sources], server) == read


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("names", "column", "values"),
    [("cat/a.png pet/b.png", "label", [0, 1, 1]), ("k=1/a.parquet k=2/b.parquet", "k", [1, 2, 2])],
)
def test_a_link_in_another_class_or_partition_is_a_row_there(server, tmp_path, link, names, column, values):
    fill(tmp_path, names)
    first, second = (tmp_path / name for name in names.split())
    link(first, second.with_stem("c"))
    link(first, first.with_stem("c"))
    assert numbers_in([tmp_path], server) == [0, 1, 0]
    assert read_all(tmp_path, server=server)[column].tolist() == values


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_adds_no_rows(server, tmp_path, link):
    fill(tmp_path, "v2/a.npy v2/b.npy")
    before = opened(tmp_path).fingerprint
    (tmp_path / "latest").symlink_to("v2")
    link(tmp_path / "v2/a.npy", tmp_path / "v2/z.npy")
    assert numbers_in(tmp_path, server) == [0, 1] and opened(tmp_path).fingerprint == before
    assert numbers_in([tmp_path / "v2/a.npy", tmp_path / "v2/z.npy"], server) == [0]
    assert numbers_in(as_first_released(tmp_path), server) == [0, 1, 0, 0, 1, 0]


def test_equal_files_of_the_hubs_cache_are_two_files_though_they_share_a_blob(server, tmp_path):
    blob = fill(tmp_path / "blobs", f"{HASH * 4}:parquet") / (HASH * 4)
    for revision in "a" * 40, "b" * 40:
        (snapshot := tmp_path / "snapshots" / revision).mkdir(parents=True)
        for name in "part-0.parquet", "part-1.parquet":
            (snapshot / name).symlink_to(f"../../blobs/{blob.name}")
    assert opened(snapshot).fingerprint == opened(shutil.copytree(snapshot, tmp_path / "copy")).fingerprint
    (tmp_path / "mine.parquet").symlink_to(snapshot / "part-0.parquet")
    assert numbers_in([snapshot, snapshot / "*", tmp_path / "mine.parquet"], server) == [0, 0]
    with pytest.raises(DataError, match="several configs or versions"):
        numbers_in(tmp_path / "snapshots", server)


def test_parallel_arrays_are_repeats_only_together(server, tmp_path):
    fill(tmp_path, "x/0.npy x/1.npy y/0.npy")
    (tmp_path / "y/1.npy").symlink_to("0.npy")
    found = read_all({c: [tmp_path / c, tmp_path / c / "*"] for c in "xy"}, server=server)
    assert (found["x"].tolist(), found["y"].tolist()) == ([0, 1], [2, 2])


@pytest.mark.parametrize("format", ["npy", "npz"])
@pytest.mark.parametrize(
    ("name", "count", "shape", "samples"),
    [
        ("{}", 12, (8, 8, 3), True),
        ("{}", 12, (3, 8, 10), True),
        ("{}", 2, (32, 48, 3), True),
        ("scan{}", 12, (16, 16, 5), True),
        ("{}", 12, (32, 32), True),
        ("sample_{}", 12, (5, 4), True),
        ("{}", 100, (768,), True),
        ("{}", 12, (24, 32), True),
        ("{}", 3, (96, 96, 96), True),
        ("{}", 100, (40, 500), False),
        ("{}", 9, (8, 8, 3), False),
        ("{}", 12, (100, 8), False),
        ("labels_{}", 64, (1000,), False),
        ("images_{}", 12, (50, 28, 28), False),
        ("poses_{}", 12, (500, 21, 3), False),
        ("part-{}", 100, (20, 20), False),
    ],
)
def test_arrays_that_look_like_samples_need_a_format(format, name, count, shape, samples, tmp_path, server):
    save = np.save if format == "npy" else np.savez
    for number in range(count):
        save(tmp_path / f"{name.format(number)}.{format}", np.zeros(shape, "u1"))

    def rows(data):
        with Loader(data, server=server) as loader:
            return loader.num_rows

    if not samples:
        assert rows(tmp_path) == count * shape[0]
        return
    for source in tmp_path, sorted(tmp_path.iterdir()):
        with pytest.raises(DataError, match=f'format="{format}-files".*format="{format}"'):
            rows(Dataset(source, accept=REFUSALS))
    assert rows(Dataset(tmp_path, format=format)) == rows(as_first_released(tmp_path)) == count * shape[0]
    assert rows(Dataset(tmp_path, format=f"{format}-files")) == count


@pytest.mark.parametrize(
    ("name", "shapes", "samples"),
    [
        ("{n}", [(80, 300)] * 12, True),
        ("{n}", [(64, 100 + n) for n in range(3)], True),
        ("clip{n}", [(80, 300)] * 2, True),
        ("mels/{n}", [(100 + n, 64) for n in range(12)], True),
        ("{kind}/{n}", [(64, 300)] * 12, True),
        ("{kind}_{n}", [(768,)] * 12, True),
        ("{n}", [(100, 300)] * 12, False),
        ("{n}", [(80, 300)] * 11 + [(7, 300)], False),
        ("train_{n}", [(80, 300)] * 12, False),
        ("{kind}/{n}", [(1000, 64)] * 12, False),
        ("{kind}/part-{n}", [(64, 300)] * 12, False),
    ],
)
def test_features_are_told_from_small_shards(name, shapes, samples, tmp_path):
    for n, shape in enumerate(shapes):
        path = tmp_path / name.format(n=n, kind="cat" if n < 6 else "dog")
        path.parent.mkdir(exist_ok=True)
        np.save(path, np.zeros(shape, "f4"))
    found = " ".join(map(str, problems_of(tmp_path)))
    assert bool(re.search('format="npy-files".*format="npy"', found)) == samples


def test_an_earlier_state_still_goes_by_content_where_a_name_misleads(server, tmp_path):
    assert numbers_in(as_first_released(fill(tmp_path, "a.feather:parquet")), server) == [0]


def test_inspect_lists_every_refusal_with_its_cure(tmp_path):
    fill(tmp_path, "train-000.npy train-001.npy train-003.npy train-003.npy.1:npy test.npy x.npy.gz")
    report, names = json_of("inspect", tmp_path, code=1), sorted(REFUSED)
    assert sorted(re.search(r'accept=\["(\w+)"\]', text)[1] for text in messages(report)) == names
    assert (report["opens"], report["rows"], report["warnings"]) == (False, 5, [])
    report = json_of("inspect", tmp_path, "--accept", ",".join(names))
    assert (report["opens"], report["accepted"]) == (True, names)


def test_files_that_arrive_later_do_not_get_a_running_jobs_folder_refused(serve, tmp_path):
    folder, address = fill(tmp_path / "d", "train-000.tar train-001.tar"), f"127.0.0.1:{free_port()}"
    (folder / "z.tar").symlink_to("train-001.tar")
    first = serve(listen=address)
    with Loader(folder, 10, server=address) as job, warnings.catch_warnings(action="ignore"):
        assert len(job) == 1
        first.kill()
        fill(folder, "test-000.tar train-003.tar train-000.tar.1:tar _a.tar b.tar.xz 0.parquet")
        os.utime(folder / "test-000.tar", ns=(1, 1))  # as a copy that keeps its time is
        (folder / "a.tar").symlink_to("train-000.tar")
        os.link(folder / "train-001.tar", folder / "b.tar")
        serve(listen=address)
        assert next(iter(job))["cls"].tolist() == [0, 1]
