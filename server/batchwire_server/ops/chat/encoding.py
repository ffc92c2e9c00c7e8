"""Tokenizes texts, and finds the tokens that cover some stretches of each.

The library spends most of its time on cutting text into words. Most byte-level tokenizers always cut at the
end of a word, and tokenize the pieces independently. For those, texts are cut here, and the library is given
each distinct word only once.
"""

import json
import re
import string
import unicodedata
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_server.base.rows import BadRows
from batchwire_server.ops.tokenize import compiled, encoded

_KEPT_WORDS, _KEPT_CHARACTERS = 1 << 17, 48
_ENDS_OF_SPACES = [*range(0x21), *range(0x80, 0x8B), 0x8E, 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]
"""The bytes with which any of Unicode's spaces ends, in UTF-8."""
_ALTERNATIVES = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"[^\r\n\p{L}\p{N}]?\p{L}+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"\p{N}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
}
"""The parts of the patterns of Llama 3, Qwen and their kin. None matches across one of `_cuts`."""


class Text(NamedTuple):
    text: str
    stretches: Sequence[tuple[int, int]]
    """Of characters."""


class ChatTokens(NamedTuple):
    ids: np.ndarray
    stretches: Sequence[tuple[int, int]]
    """For each of the text's, the tokens that have any of its characters."""


class Encoder:
    """One tokenizer, and the words that it has met lately. Threads may call it at once."""

    def __init__(self, tokenizer: str) -> None:
        self._tokenizer, saved = compiled(tokenizer, None), json.loads(tokenizer)
        self.added = list(self._tokenizer.get_added_tokens_decoder().values())
        self._normalizes = saved.get("normalizer") is not None
        self._by_word = _keeps_words_apart(saved)
        if self._by_word:
            self._token_bytes = self._measure_tokens()
            self._cuts = _cuts([token.content for token in self.added])
        self._words: dict[str, bytes] = {}
        """Each word's int32 ids."""

    def encode(self, column: str, texts: Sequence[Text]) -> list[ChatTokens]:
        """Raises `BadRows` for texts that cannot be tokenized."""
        found: dict[int, ChatTokens] = {}
        if self._by_word and texts:
            with suppress(BadRows, UnicodeError):  # The library then says which texts are at fault.
                found = self._encode_words(column, texts)
        if rest := [place for place in range(len(texts)) if place not in found]:
            own = ["" if place in found else text for place, (text, _) in enumerate(texts)]
            whole = encoded(self._tokenizer, column, own, special_tokens=False, offsets=True)
            found |= {place: _by_offsets(whole[place], texts[place].stretches) for place in rest}
        return [found[place] for place in range(len(texts))]

    def _encode_words(self, column: str, texts: Sequence[Text]) -> dict[int, ChatTokens]:
        """By place. It leaves out a text whose tokens do not spell it, since they do not show its places."""
        spelt = [text.encode() for text, _ in texts]
        data, starts = np.frombuffer(b"".join(spelt), np.uint8), np.cumsum([0, *map(len, spelt)])
        begins_word = np.zeros(len(data) + 1, bool)
        begins_word[1:-1] = self._cuts[data[:-1].astype(np.uint16) << 8 | data[1:]]
        begins_word[starts] = True
        edges = np.flatnonzero(begins_word)
        words = pa.LargeStringArray.from_buffers(len(edges) - 1, pa.py_buffer(edges), pa.py_buffer(data))
        numbered = words.dictionary_encode()
        spellings = self._look_up(column, numbered.dictionary.to_pylist()).take(numbered.indices)
        _, offsets, values = spellings.buffers()
        firsts = np.frombuffer(offsets, np.int64, len(edges))[edges.searchsorted(starts)] // 4
        ids = np.frombuffer(values, np.int32, firsts[-1])
        ends, found = np.append(0, self._token_bytes[ids].cumsum()), {}
        for place, (first, stop) in enumerate(pairwise(firsts.tolist())):
            text, stretches = texts[place]
            changed = self._normalizes and not unicodedata.is_normalized("NFC", text)
            if (own := ends[first : stop + 1] - ends[first])[-1] == len(spelt[place]) and not changed:
                # A token has a character of a stretch if it ends after its start, and starts before its stop.
                at = _in_bytes(text, [edge for stretch in stretches for edge in stretch])
                pairs = (own.searchsorted(at[::2], "right") - 1).tolist(), own.searchsorted(at[1::2]).tolist()
                found[place] = ChatTokens(ids[first:stop], list(zip(*pairs, strict=True)))
        return found

    def _look_up(self, column: str, words: list[str]) -> pa.Array:
        kept = self._words
        found = [kept.get(word) for word in words]
        new = [place for place, ids in enumerate(found) if ids is None]
        encodings = encoded(self._tokenizer, column, [words[place] for place in new], special_tokens=False)
        if len(kept) >= _KEPT_WORDS:
            self._words = kept = {}
        for place, encoding in zip(new, encodings, strict=True):
            found[place] = ids = array("i", encoding.ids).tobytes()
            if len(words[place]) <= _KEPT_CHARACTERS and len(kept) < _KEPT_WORDS:
                kept[words[place]] = ids
        return pa.array(found, pa.large_binary())

    def _measure_tokens(self) -> np.ndarray:
        """By id. A byte-level vocabulary spells each byte as one character."""
        sizes = {number: len(token) for token, number in self._tokenizer.get_vocab().items()}
        sizes |= {n: len(t.content.encode()) for n, t in self._tokenizer.get_added_tokens_decoder().items()}
        table = np.zeros(max(sizes) + 1, np.int32)
        table[list(sizes)] = list(sizes.values())
        return table


def _cuts(added_tokens: Sequence[str]) -> np.ndarray:
    """For each pair of bytes, read as one number, whether a word surely ends between them."""
    cuts = np.zeros((256, 256), bool)
    cuts[:, ord(" ")] = True
    cuts[_ENDS_OF_SPACES] = False
    marks = "\n" + string.punctuation.replace("'", "")
    cuts[np.ix_(list(string.ascii_letters.encode()), list(marks.encode()))] = True
    for token in added_tokens:
        spelt = list(token.encode())
        cuts[spelt[:-1], spelt[1:]] = False
    return cuts.ravel()


def _keeps_words_apart(saved: dict[str, Any]) -> bool:
    """Whether this tokenizer.json surely gives a text the ids of its pieces, when it is cut at `_cuts`."""
    first, model = saved.get("pre_tokenizer") or {}, saved["model"]
    *steps, last = first.get("pretokenizers") or [first]
    splits = [step for step in steps if step.get("type") != "Digits"]
    added = saved.get("added_tokens") or []
    marks_words = any(
        model.get(key) for key in ("unk_token", "continuing_subword_prefix", "end_of_word_suffix")
    )
    return (
        saved.get("normalizer") in (None, {"type": "NFC"})
        and "merges" in model
        and not marks_words
        and (last.get("type"), last.get("add_prefix_space")) == ("ByteLevel", False)
        and bool(splits or last.get("use_regex", True))
        and all(map(_is_known_split, splits))
        and not any(t["lstrip"] or t["rstrip"] or t["single_word"] for t in added)
    )


def _is_known_split(step: dict[str, Any]) -> bool:
    pattern = step.get("pattern", {}).get("Regex", "").replace(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "")
    parts = re.split(r"\|(?!')", pattern)
    # Characters that no part matched would stay together, across a cut too.
    matches_all = (
        all(kind in pattern for kind in (r"[^\r\n\p{L}\p{N}]?", r"|\p{N}", r"| ?[^\s"))
        and parts[-1] == r"\s+"
    )
    return step.get("behavior") == "Isolated" and matches_all and _ALTERNATIVES.issuperset(parts)


def _in_bytes(text: str, places: list[int]) -> list[int]:
    """Places among a text's characters, as places in its UTF-8."""
    if text.isascii():
        return places
    found, size, before = {}, 0, 0
    for place in sorted(places):
        found[place] = size = size + len(text[before:place].encode())
        before = place
    return [found[place] for place in places]


def _by_offsets(encoding: Any, stretches: Sequence[tuple[int, int]]) -> ChatTokens:
    places, characters, found = range(len(encoding)), encoding.token_to_chars, []
    for start, stop in stretches:
        first = bisect_right(places, start, key=lambda place: characters(place)[1])
        found.append((first, bisect_left(places, stop, first, key=lambda place: characters(place)[0])))
    return ChatTokens(np.array(encoding.ids, np.int32), found)
