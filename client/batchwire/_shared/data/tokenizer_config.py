"""What transformers 5 does to a tokenizer.json as it loads a folder, done on the JSON alone.

The files beside it add tokens. A model's own class, such as BertTokenizer, also replaces the steps before and
after the vocabulary. `add_bos_token` and `add_eos_token` do nothing: the saved post-processor decides.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]

SETTINGS = "batchwire"
"""The key under which the JSON holds the settings that the `tokenizers` library does not save."""

_ROLES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_CLASS_OF_MODEL = {
    "bert": "Bert",
    "distilbert": "Bert",
    "gpt2": "GPT2",
    "gpt_neox": "GPTNeoX",
    "llama": "",
    "roberta": "Roberta",
    "t5": "T5",
    "xlm-roberta": "XLMRoberta",
}
_ROBERTA_TOKENS = "<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"
_CLASSES: dict[str, tuple[str, tuple[str | None, ...]]] = {
    "Bert": ("WordPiece", (None, None, "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]")),
    "GPT2": ("BPE", (*("<|endoftext|>",) * 3, None, None)),
    "GPTNeoX": ("BPE", (*("<|endoftext|>",) * 3, None, "<|padding|>")),
    "Llama": ("BPE", _ROBERTA_TOKENS[:3]),
    "Roberta": ("BPE", _ROBERTA_TOKENS),
    "T5": ("Unigram", (None, "</s>", "<unk>", None, "<pad>")),
    "XLMRoberta": ("Unigram", _ROBERTA_TOKENS),
}
"""Each class's kind of vocabulary, and its default token for each of `_ROLES`."""


def with_settings(text: str, **settings: bool) -> str:
    return json.dumps(json.loads(text) | {SETTINGS: settings}) if any(settings.values()) else text


class Folder:
    """A tokenizer.json's text, and the files beside it. `read` gives one of those, or {} if it is missing."""

    def __init__(self, text: str, read: Callable[[str], Json]) -> None:
        self._text, self._read, self._saved = text, read, json.loads(text)
        self._config, model = read("tokenizer_config.json"), read("config.json")
        family = model.get("model_type")
        name = self._config.get("tokenizer_class") or model.get("tokenizer_class")
        name = (
            str(name or _CLASS_OF_MODEL.get(str(family), "")).removesuffix("Fast").removesuffix("Tokenizer")
        )
        plain = name in ("", "PreTrained", "TokenizersBackend")
        self.is_understood = family in (None, *_CLASS_OF_MODEL) and (plain or self._suits(name))
        """If not, transformers may have code for this tokenizer that `configured` does not follow."""
        self._class = name if self.is_understood and not plain else None

    def _suits(self, name: str) -> bool:
        """Some tokenizers name a class that they were not made with. transformers has a list of those."""
        model, steps = self._saved["model"], json.dumps(self._saved.get("pre_tokenizer"))
        kind = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
        foreign = '"Split"' in steps or (name == "Llama" and '"ByteLevel"' in steps)
        return name in _CLASSES and _CLASSES[name][0] == model.get("type", kind) and not foreign

    def named_tokens(self) -> dict[str, str]:
        """The special tokens that have a role, such as `bos_token`."""
        config = self._whole_config()
        extra = config.get("extra_special_tokens")
        named = {key: given for key, given in config.items() if key.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        return {key: _content(given) for key, given in named.items() if isinstance(given, str | dict)}

    def _whole_config(self) -> Json:
        """tokenizer_config.json, with the special tokens that other files and the class give."""
        config = dict(self._config)
        defaults: Json = dict(zip(_ROLES, _CLASSES[self._class][1], strict=False)) if self._class else {}
        if self._class == "T5":
            defaults["additional_special_tokens"] = [
                f"<extra_id_{n}>" for n in range(config.get("extra_ids", 100))
            ]
        if "added_tokens_decoder" not in config:
            config |= self._read("special_tokens_map.json")
        return {"pad_token": (self._saved.get("padding") or {}).get("pad_token")} | defaults | config

    def configured(self) -> str:
        saved, config = self._saved, self._whole_config()
        vocabulary = saved["model"].get("vocab") or {}
        ids = (
            dict(vocabulary)
            if isinstance(vocabulary, dict)
            else {t: n for n, (t, _) in enumerate(vocabulary)}
        )
        own = saved.get("added_tokens") or []
        added = {} if self._class else {token["content"]: token for token in own}
        ids |= {content: token["id"] for content, token in added.items()}
        for token in self._listed_tokens(config, own):
            added[token["content"]] = token | {"id": ids.setdefault(token["content"], len(ids))}
        for token in (_token(given, special=True) for given in _special_tokens(config)):
            added.setdefault(token["content"], token | {"id": ids.setdefault(token["content"], len(ids))})
        changed = saved | ({"added_tokens": list(added.values())} if added else {})
        if self._class:
            changed |= _steps(self._class, saved, config, ids)
        side = config.get("truncation_side") or (saved.get("truncation") or {}).get("direction", "")
        return with_settings(
            self._text if changed == saved else json.dumps(changed),
            truncate_left=side.lower() == "left",
            split_special_tokens=bool(config.get("split_special_tokens")),
        )

    def _listed_tokens(self, config: Json, own: list[Json]) -> list[Json]:
        """Those that the files give an id, in that order."""
        if "added_tokens_decoder" in config:
            listed = {int(number): _token(given) for number, given in config["added_tokens_decoder"].items()}
        else:
            special = set(map(_content, _special_tokens(config)))
            listed = {n: _token(t, special=t in special) for t, n in self._read("added_tokens.json").items()}
            listed |= {token["id"]: token for token in own}
        return [listed[number] for number in sorted(listed)]


def _content(given: str | Json) -> str:
    return given if isinstance(given, str) else given["content"]


def _token(given: str | Json, *, special: bool = False) -> Json:
    fields = given if isinstance(given, dict) else {}
    special = special or fields.get("special", False)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"content": _content(given), **{k: fields.get(k, v) for k, v in flags.items()}, "special": special}


def _special_tokens(config: Json) -> Iterator[str | Json]:
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = [config.get(key) for key in dict.fromkeys([*_ROLES, *config]) if key.endswith("_token")]
    for given in *named, *(extra.values() if isinstance(extra, dict) else extra):
        if isinstance(given, str | dict) and _content(given):
            yield given


def _steps(name: str, saved: Json, config: Json, ids: dict[str, int]) -> Json:
    """The parts of a tokenizer that one of `_CLASSES` builds for itself."""
    space = config.get("add_prefix_space")
    normalizer, after, model = None, saved.get("post_processor"), Json()

    def metaspace(scheme: str, *, split: bool) -> Json:
        scheme = "never" if space is False and name != "T5" else scheme
        return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}

    def around(*roles: str) -> Json:
        """A post-processor. The text goes where a role is empty."""
        tokens = [role and _content(config[role]) for role in roles]
        single = [{"SpecialToken" if t else "Sequence": {"id": t or "A", "type_id": 0}} for t in tokens]
        special = {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in tokens if token}
        pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
        return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}

    if name == "Bert":
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        }
        before: Json = {"type": "BertPreTokenizer"}
        after, model = around("cls_token", "", "sep_token"), {"unk_token": _content(config["unk_token"])}
    elif name == "Llama":
        before = metaspace("always" if config.get("legacy") else "first", split=False)
        model = {"unk_token": None, "fuse_unk": True, "byte_fallback": True, "ignore_merges": False}
    elif name in ("T5", "XLMRoberta"):
        first = saved.get("normalizer") or {}
        normalizer = next((n for n in first.get("normalizers", [first]) if "precompiled_charsmap" in n), None)
        steps = [{"type": "WhitespaceSplit"}, metaspace("always", split=True)]
        before = {"type": "Sequence", "pretokenizers": steps}
        after = around("", "eos_token") if name == "T5" else around("bos_token", "", "eos_token")
    else:
        before = {
            "type": "ByteLevel",
            "add_prefix_space": bool(space),
            "trim_offsets": True,
            "use_regex": True,
        }
        model = {"unk_token": None, "ignore_merges": False}
        if name == "Roberta":
            after = around("cls_token", "", "sep_token")
        elif name == "GPTNeoX":
            normalizer, after = {"type": "NFC"}, None
    parts = {"normalizer": normalizer, "pre_tokenizer": before, "post_processor": after}
    return parts | {"model": saved["model"] | model}
