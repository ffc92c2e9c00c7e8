"""The Chat op's stage: it renders each chat, tokenizes the texts together, and labels the tokens."""

import datetime as dt
import functools
import json
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from batchwire import DataError, ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.columns.arrow_types import is_any_list, is_bytes, is_list_view, is_text
from batchwire._shared.columns.json_text import is_json
from batchwire._shared.data.tokenizer_chat import ChatSettings
from batchwire._shared.errors import require
from batchwire_server.base import limits
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops.chat.encoding import ChatTokens, Encoder, Text
from batchwire_server.ops.chat.messages import cells_of, messages_in, tools_in
from batchwire_server.ops.stage import BadCell, Binder, OpInput, Stage, each
from batchwire_server.ops.tokenize import IDS

if TYPE_CHECKING:
    from batchwire_server.ops.chat.turns import Turns

IGNORED = -100
WRITES = ("input_ids", "labels")
FIXED_DATE = "2024-07-26"
"""What `strftime_now` gives when the op has no date. Replicas must agree, whenever each of them started."""


_encoder = functools.lru_cache(4)(Encoder)


@functools.lru_cache(8)
def _turns(tokenizer: str, source: str, date: str) -> "Turns":
    require("jinja2", extra="text", purpose="Chat")
    from batchwire_server.ops.chat.template import Template
    from batchwire_server.ops.chat.turns import Turns

    def strftime_now(format: str) -> str:
        if len(format) > 200 or re.search(r"\d{4}", format):
            raise ValueError("the date's format is too wide")
        return dt.datetime.fromisoformat(date).strftime(format)

    named = ChatSettings.of(tokenizer).named_tokens
    added = [token.content for token in _encoder(tokenizer).added]
    return Turns(Template(source, {**named, "strftime_now": strftime_now}), added, named.get("eos_token"))


class ChatStage(Stage):
    writes, lossy = WRITES, True

    def __init__(self, op: ops.Chat, given: OpInput) -> None:
        for column in map(given.column, filter(None, [op.column, op.tools])):
            if not _may_hold_lists(column):
                raise given.refuse(column, "it takes a list of objects a row, or the JSON text of one.")
        for name in WRITES:
            given.require_unused(name)
        self.columns = (*given.columns, *(Column(name, Kind.ARROW, arrow_type=IDS) for name in WRITES))
        self._op, self._encoder = op, _encoder(op.tokenizer)
        settings = ChatSettings.of(op.tokenizer)
        sources = settings.template(op.template), settings.template(op.template, tools=bool(op.tools))
        self._plain, self._with_tools = (_turns(op.tokenizer, s, op.date or FIXED_DATE) for s in sources)
        if op.train_on != "all" and (problem := self._plain.problem):
            raise DataError(f"Chat cannot use this template. It was tried on a made-up row, which {problem}")
        if leaves_out_tools(op, given.columns):
            raise DataError(
                "The rows have a column 'tools', which Chat would leave out of each prompt. "
                'Pass tools="tools", or leave that column out of `columns`.'
            )
        self._truncates_left = settings.truncate_left
        self._forbidden = [
            token.content for token in self._encoder.added if token.special and settings.sanitizes
        ]

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        op = self._op
        cells, restore = cells_of(rows[op.column])
        tools: list[Any] = [None] * len(cells)
        if op.tools:
            listed, restore_tools = cells_of(rows[op.tools])
            tools = each(op.tools, listed, lambda cell: tools_in(restore_tools(cell)))
        characters = 0

        def render(place: int) -> Text:
            nonlocal characters
            chat = self._chat(restore(cells[place]), tools[place])
            characters += len(chat.text)
            limits.enforce_step_bytes(8 * characters)  # Each may become an id and a label.
            return chat

        chats = each(op.column, range(len(cells)), render)
        found = each(op.column, self._encoder.encode(op.column, chats), self._labelled)
        edges = np.cumsum([0, *(len(ids) for ids, _ in found)], dtype=np.int64)
        flat = (np.concatenate([np.empty(0, np.int32), *(row[n] for row in found)]) for n in range(2))
        lists = (pa.LargeListArray.from_arrays(edges, values, IDS) for values in flat)
        return {**rows, **dict(zip(WRITES, lists, strict=True))}

    def _chat(self, cell: Any, tools: list[Any] | None) -> Text:
        turns = self._with_tools if tools else self._plain
        messages = messages_in(cell, turns.forms)
        if self._forbidden and any(
            map(json.dumps([messages, tools], ensure_ascii=False).count, self._forbidden)
        ):
            raise BadCell("spells a special token, and Chat cannot follow `sanitize_control_tokens`.")
        rendered = turns.render(messages, tools)
        if self._op.train_on == "all":
            return Text(rendered.text, ())
        spans = turns.spans(messages, rendered)
        if self._op.train_on == "last" and spans:
            last = spans[-1].message
            spans = [span for span in spans if span.message is last] if last else spans[-1:]
        # OpenAI's format gives a weight of 0 to an answer that is not to be learnt.
        if unwanted := {id(m) for m in messages if m["role"] == "assistant" and m.get("weight") == 0}:
            if not {id(span.message) for span in spans} <= set(map(id, messages)):
                raise BadCell("has a message of weight 0, whose tokens this template does not keep apart.")
            spans = [span for span in spans if id(span.message) not in unwanted]
        return Text(rendered.text, [(start, stop) for start, stop, _ in spans if start < stop])

    def _labelled(self, tokens: ChatTokens) -> tuple[np.ndarray, np.ndarray]:
        """A chat's ids and labels."""
        op, ids, cut = self._op, tokens.ids, ""
        labels = ids if op.train_on == "all" else np.full_like(ids, IGNORED)
        for start, stop in tokens.stretches:
            labels[start:stop] = ids[start:stop]
        if op.max_length and len(ids) > op.max_length:
            if op.overlong == "error":
                raise BadCell(
                    f"holds a chat of {len(ids):,} tokens, over max_length={op.max_length}. Raise that, or "
                    'pass overlong="truncate".'
                )
            kept = slice(-op.max_length, None) if self._truncates_left else slice(op.max_length)
            ids, labels, cut = ids[kept], labels[kept], " within max_length"
        if labels[1:].max(initial=IGNORED) == IGNORED:  # The first token is never predicted.
            raise BadCell(f"holds a chat with nothing to learn: the assistant says nothing{cut}.")
        return ids, labels


def leaves_out_tools(op: ops.Chat, columns: Iterable[Column]) -> bool:
    """TRL reads a column named `tools` unasked. Without it, a model learns to call tools it was not shown."""
    column = next((column for column in columns if column.name == "tools"), None)
    if op.tools or column is None or column.arrow_type == pa.null() or not _may_hold_lists(column):
        return False
    template = ChatSettings.of(op.tokenizer).template(op.template, tools=True)
    return _turns(op.tokenizer, template, op.date or FIXED_DATE).reads_tools


def _may_hold_lists(column: Column) -> bool:
    if (kind := column.arrow_type) is None:
        return column.kind is Kind.DENSE and column.dtype.kind in "US" and not column.shape
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    tests: tuple[Callable[[Any], bool], ...] = (is_any_list, is_list_view, is_json, is_text, is_bytes)
    return pa.types.is_null(kind) or any(test(kind) for test in tests)


BINDER = Binder(ChatStage)
