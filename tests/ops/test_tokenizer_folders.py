"""Tokenize gives the ids that transformers gives for the same folder, name on the Hub or object."""

import json
import random
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from batchwire import DataError, Dataset, NotFound, ops
from tests.support import writers
from tests.support.reading import read_table
from tests.support.tools import strict

WORDS = ["[UNK]", "[BOS]", "[EOS]", "the", "tide", "turns", "<", ">", "buoy"]
TEXTS = [
    "",
    "the tide turns",
    "the <buoy> turns<mast>  [EOS] x[BOS]the [PAD] <Keel> buoys",
    "  Crème BRÛLÉE ﬁne, 港口 😀\tin   2024,  1 or 12345\r\n\n it's é ",
    "<s> a</s>b <mask> [MASK] [CLS]c <extra_id_0> <|endoftext|><|im_start|>user <unk><pad><|padding|>",
]


def ids_of(op, texts, server, folder):
    path = writers.write_jsonl(folder / "texts.jsonl", [{"text": text} for text in texts])
    return [row["input_ids"] for row in read_table(Dataset(path, ops=[op]), server=server)]


def save(folder, tokenizer, **files):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[BOS] $A [EOS]", special_tokens=[("[BOS]", 1), ("[EOS]", 2)]
    )
    return tokenizer


def test_a_folders_settings_count_and_a_cut_keeps_the_closing_token(server, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    config = {"added_tokens_decoder": {"9": {"content": "<buoy>", "special": True}}}
    folder, texts = (
        save(tmp_path / "t", word_tokenizer(), tokenizer_config=config),
        ["the <buoy> turns", None],
    )

    def first(given, **options):
        found, null = ids_of(ops.Tokenize("text", given, **options), texts, server, tmp_path)
        assert null is None
        return found

    assert first(folder) == first(folder / "tokenizer.json") == [1, 3, 9, 5, 2]
    assert first(folder, special_tokens=False) == [3, 9, 5]
    assert first(folder, max_length=3) == [1, 3, 2]
    assert first((folder / "tokenizer.json").read_text(), special_tokens=False, max_length=3) == [3, 6, 8]
    with pytest.raises(DataError, match="no room for the tokenizer's 2 special tokens"):
        first(folder, max_length=1)
    save(folder, word_tokenizer(), tokenizer_config=config | {"truncation_side": "left"})
    assert first(folder, max_length=3) == [1, 5, 2]
    save(folder, word_tokenizer(), tokenizer_config=config | {"split_special_tokens": True})
    assert first(folder) == [1, 3, 6, 8, 7, 5, 2]
    (folder / "tokenizer_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer_config\.json' is not a JSON object"):
        first(folder)
    with pytest.raises(NotFound, match=r"has no tokenizer\.json"):
        first(tmp_path)


def assert_as_transformers(given, server, tmp_path, monkeypatch, *, alone=True):
    """With `alone`, the op must do without transformers."""
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(given)
    with monkeypatch.context() as patch:
        if alone:
            patch.setitem(sys.modules, "transformers", None)
        whole, short = ops.Tokenize("text", given), ops.Tokenize("text", given, max_length=5)
    expected = theirs(TEXTS)["input_ids"]
    assert ids_of(whole, TEXTS, server, tmp_path) == expected
    assert ids_of(short, TEXTS, server, tmp_path) == theirs(TEXTS, truncation=True, max_length=5)["input_ids"]
    assert ids_of(ops.Tokenize("text", theirs), TEXTS, server, tmp_path) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_a_name_on_the_hub(name, server, tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "tokenizer.json")
    except Exception as error:
        (pytest.fail if strict() else pytest.skip)(f"{name} cannot be fetched: {error}")
    assert_as_transformers(name, server, tmp_path, monkeypatch)


def trained(kind):
    """A small tokenizer whose steps are not those that its class would build."""
    from tokenizers import normalizers, trainers

    special = (
        ["<pad>", "</s>", "<unk>", "<s>"] if kind == "T5" else ["<s>", "<pad>", "</s>", "<unk>", "[UNK]"]
    )
    options = {"vocab_size": 300, "special_tokens": special, "show_progress": False}
    if kind == "Bert":
        tokenizer, trainer = Tokenizer(models.WordPiece()), trainers.WordPieceTrainer(**options)
    elif kind in ("T5", "XLMRoberta"):
        tokenizer, trainer = (
            Tokenizer(models.Unigram()),
            trainers.UnigramTrainer(unk_token="<unk>", **options),
        )
    else:
        tokenizer, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
    by_bytes = kind in ("GPT2", "GPTNeoX", "Roberta", "Qwen2")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel() if by_bytes else pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(TEXTS[:4], trainer)
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", special.index("<s>"))]
    )
    return tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "kind", ["PreTrained", "Bert", "GPT2", "GPTNeoX", "Llama", "Roberta", "T5", "XLMRoberta", "Qwen2"]
)
def test_a_folder_with_any_settings(kind, seed, server, tmp_path, monkeypatch):
    dice, tokenizer = (
        random.Random(f"{kind}{seed}"),
        word_tokenizer() if kind == "PreTrained" else trained(kind),
    )
    size = tokenizer.get_vocab_size()
    settings = {
        "added_tokens_decoder": {
            size: {"content": "<buoy>", "lstrip": True},
            size + 5: {"content": "<Keel>", "special": True},
        },
        "additional_special_tokens": ["<mast>"],
        "image_token": "<Keel>",
        "mask_token": {"__type": "AddedToken", "content": "[MASK]", "lstrip": True, "normalized": False},
        "sep_token": "[EOS]",
        "add_bos_token": dice.random() < 0.5,
        "add_eos_token": True,
        "add_prefix_space": dice.random() < 0.5,
        "do_lower_case": False,
        "strip_accents": True,
        "legacy": True,
        "truncation_side": "left",
        "model_max_length": 4,
        "split_special_tokens": seed == 0,
    }
    config = {key: value for key, value in settings.items() if dice.random() < 0.5}
    files = {"special_tokens_map": {"cls_token": "[BOS]"}, "added_tokens": {"buoys": size}}
    files = {name: content for name, content in files.items() if dice.random() < 0.5}
    if dice.random() < 0.5:
        tokenizer.enable_padding(length=40)
        tokenizer.enable_truncation(3, direction=dice.choice(["left", "right"]))
    config["tokenizer_class"] = f"{kind}TokenizerFast"
    folder = save(tmp_path / "t", tokenizer, tokenizer_config=config, **files)
    assert_as_transformers(str(folder), server, tmp_path, monkeypatch, alone=kind != "Qwen2")


@pytest.mark.slow
def test_a_folder_with_no_tokenizer_json_is_left_to_transformers(server, tmp_path, monkeypatch):
    (folder := tmp_path / "t").mkdir()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    with pytest.raises(NotFound, match=r"has no tokenizer\.json"):
        ops.Tokenize("text", folder)
    (folder / "vocab.txt").write_text("\n".join([*WORDS, "[CLS]", "[SEP]"]))
    assert_as_transformers(str(folder), server, tmp_path, monkeypatch, alone=False)
