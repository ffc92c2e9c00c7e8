"""Tokenize: each text's token ids, through the `tokenizers` library."""

import functools
import itertools
import json
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import DataError, ops
from batchwire._shared.columns import Column, Kind, Rows, Values
from batchwire._shared.columns.arrow_types import is_bytes, is_text
from batchwire._shared.data.tokenizer_config import SETTINGS
from batchwire._shared.errors import require
from batchwire._shared.position import short_hash
from batchwire_server.base import limits
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops.stage import BadCell, Binder, OpInput, Stage, each

IDS = pa.large_list(pa.int32())
_PROBE = "  Ünï ﬁne É\u0301\x00 l'Été's  12345 \uff10 港口,a_b!?\t\r\n\n x "
"""A text that shows how normalizers and pre-tokenizers differ. Stored hashes depend on it."""


def _loaded(text: str, max_length: int | None = None) -> Any:
    """A tokenizer that pads nothing, cuts only at `max_length`, and gives the same ids every time."""
    tokenizers = require("tokenizers", extra="text", purpose="Tokenizing")
    try:
        saved = json.loads(text) | {"padding": None, "truncation": None}
        settings = saved.pop(SETTINGS, {})
        if saved["model"].get("dropout"):
            saved["model"]["dropout"] = None
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved))
        if max_length:
            tokenizer.enable_truncation(
                max_length, direction="left" if settings.get("truncate_left") else "right"
            )
        if settings.get("split_special_tokens"):
            tokenizer.encode_special_tokens = True
        return tokenizer
    except BaseException as error:  # a panic in Rust is no Exception
        raise DataError(
            f"The tokenizer cannot be loaded ({str(error)[:200]}). Is it a tokenizer.json?"
        ) from None


@functools.lru_cache(8)
def compiled(text: str, max_length: int | None) -> Any:
    tokenizer = _loaded(text, max_length)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # a step since 1.0


def special_ids(op: ops.Tokenize) -> list[int]:
    """The ids of the special tokens that the op adds to every text."""
    return list(compiled(op.tokenizer, None).encode("", add_special_tokens=op.special_tokens).ids)


def behaviour_hash(text: str) -> str:
    """Equal for tokenizers that give a text the same ids, whichever release saved them and in which form.

    The special tokens around a text are left out. Folders hold this, so its spelling can never change.
    """
    tokenizer, saved = _loaded(text), json.loads(text)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in saved["model"].get("merges", ())]
    added = tokenizer.get_added_tokens_decoder().values()
    probe = tokenizer.normalizer.normalize_str(_PROBE) if tokenizer.normalizer else _PROBE
    words = (
        [word for word, _ in steps.pre_tokenize_str(probe)] if (steps := tokenizer.pre_tokenizer) else [probe]
    )
    matched = sorted((token.content, token.lstrip, token.rstrip, token.single_word) for token in added)
    return short_hash([sorted(tokenizer.get_vocab().items()), merges, matched, words])


class TokenizeStage(Stage):
    def __init__(self, op: ops.Tokenize, given: OpInput) -> None:
        column = given.column(op.column)
        if (kind := column.arrow_type) is not None:
            holds_text = is_text(kind) or is_bytes(kind) or pa.types.is_null(kind)
        else:
            holds_text = column.kind is Kind.DENSE and column.dtype.kind in "US" and not column.shape
        if not holds_text:
            raise given.refuse(column, "it takes one text a row.")
        if op.max_length and op.max_length < (added := len(special_ids(op))):
            raise given.refuse(column, f"max_length has no room for the tokenizer's {added} special tokens.")
        self._op, self._tokenizer = op, compiled(op.tokenizer, op.max_length)
        ids = Column(op.into, Kind.ARROW, arrow_type=IDS)
        if op.into != op.column:
            given.require_unused(op.into)
        self.columns = given.replacing(ids) if op.into == op.column else (*given.columns, ids)
        self.writes, self.lossy = (op.into,), True

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        return {**rows, self._op.into: self.ids(rows[self._op.column])}

    def ids(self, values: Values) -> pa.Array:
        """A null text has null for its ids."""
        cells = values.tolist() if isinstance(values, np.ndarray) else values.to_pylist()
        texts = each(self._op.column, cells, _text)
        found = encoded(self._tokenizer, self._op.column, texts, special_tokens=self._op.special_tokens)
        lists = [() if cell is None else encoding.ids for cell, encoding in zip(cells, found, strict=True)]
        edges = np.cumsum([0, *map(len, lists)], dtype=np.int64)
        flat = np.fromiter(itertools.chain.from_iterable(lists), np.int32, edges[-1])
        nulls = pa.array([cell is None for cell in cells]) if None in cells else None
        return pa.LargeListArray.from_arrays(edges, flat, IDS, mask=nulls)


def encoded(
    tokenizer: Any, column: str, texts: list[str], *, special_tokens: bool, offsets: bool = False
) -> list[Any]:
    """Each text's encoding. With `offsets`, which is slower, it says where in the text each token lies."""

    def encode_alone(text: str) -> Any:
        try:
            return tokenizer.encode(text, add_special_tokens=special_tokens)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise BadCell(f"cannot be tokenized: {str(error)[:200]}.") from None

    what, longest = f"Characters in a text of column {column!r}", max(map(len, texts), default=0)
    limits.enforce(longest, limits.TEXT_CHARACTERS, what, "Split it into several rows.")
    encode = tokenizer.encode_batch
    try:
        encode = encode if offsets else getattr(tokenizer, "encode_batch_fast", encode)
        return encode(texts, add_special_tokens=special_tokens)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return each(column, texts, encode_alone)


def _text(cell: str | bytes | None) -> str:
    try:
        return cell.decode() if isinstance(cell, bytes) else cell or ""
    except UnicodeDecodeError:
        raise BadCell("holds bytes that are not UTF-8.") from None


BINDER = Binder(TokenizeStage)
