"""Which characters of a chat's text are the assistant's to write.

A template's `generation` marks say so. Without them, a turn is what the template wrote for the assistant's
message, less the header with which it would have prompted the model. The template is first tried on made-up
chats, whose every text is distinct. Chats of a kind that fails its trial are refused.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import accumulate, product
from typing import Any

from batchwire_server.ops.chat.messages import Forms, Message, is_misnamed_answer, messages_in
from batchwire_server.ops.chat.template import Rendered, Span, Template
from batchwire_server.ops.stage import BadCell

USE_MARKS = 'Give a `template` with {% generation %} marks, or train_on="all".'
_ROLES = ("system", "user", "assistant", "tool")
_PIECE = r"<[^<>\s]*>|\w+|[\s\S]"
_ASKED, _ANSWERED = "Asked", "Answered"
"""They begin every text of a trial: the first those that the model reads, the second those that it writes."""
_OPEN_END = rf"{_ANSWERED}\d\s*$"


def _said(role: str, number: int = 0, *, listed: bool = False) -> Message:
    text = f"{_ANSWERED if role == 'assistant' else _ASKED}{number}"
    return {"role": role, "content": [{"type": "text", "text": text}] if listed else text}


def _call_and_result(*, as_text: bool = False) -> list[Message]:
    arguments = {"place": f"{_ANSWERED}Call"}
    function = {"name": "find", "arguments": json.dumps(arguments) if as_text else arguments}
    call = {"id": "call12345", "type": "function", "function": function}
    result = _said("tool", 9) | {"name": "find", "tool_call_id": "call12345"}
    return [_said("user"), {"role": "assistant", "content": "", "tool_calls": [call]}, result]


class Turns:
    """One template, and what its trials showed. Threads may use it at once."""

    def __init__(self, template: Template, added_tokens: Collection[str], eos_token: str | None) -> None:
        self._template, self._eos_token = template, eos_token
        self.reads_tools = template.may_read("tools")
        tokens = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self.forms, self._writes_calls = self._try_forms()
        self._headers = {
            "user": self._try_prompt([_said("user")]),
            "tool": self._try_prompt(_call_and_result()),
        }
        """By the role that comes before: the headers that a turn may begin with, the longest first."""
        self._tried_headers: set[str] = set()
        self._ended_by_next = False
        """Whether a turn has no end-of-turn token, but for the token that the next begins with."""
        self._leaves_last_open = False
        """Whether a chat's last turn is thereby left with none."""
        chat = [_said(role, number) for number, role in enumerate(["user", "assistant"] * 2)]
        self.problem: str | None = None
        """Why the assistant's turns cannot be found in any chat."""
        try:
            self._try_turns(chat)
        except BadCell as problem:
            self.problem = None if template.has_marks else str(problem)
        self._finds_calls = template.has_marks
        if not self.problem and not template.has_marks:
            with suppress(BadCell):
                self._try_turns([*_call_and_result(), *chat[1:]])
                self._finds_calls = True
        # A header that is shorter than any in the trials may be how another role's turn begins.
        self._headers = {
            role: [header for header in own if any(map(header.startswith, self._tried_headers))] or own[:1]
            for role, own in self._headers.items()
        }

    def render(self, messages: list[Message], tools: list[Any] | None) -> Rendered:
        """Refuses a chat of which the template would silently leave out a call, or an unknown role's text."""
        rendered = self._template.render(messages, tools)
        for message in messages:
            if "tool_calls" in message and not self._writes_calls:
                raise BadCell("has tool calls, which the template does not write. Give another `template`.")
            if message.get("function_call") and not self._template.may_read("function_call"):
                raise BadCell(
                    "has a `function_call`, which the template leaves out. Store it in `tool_calls`."
                )
            text = message.get("content")
            if message["role"] not in _ROLES and isinstance(text, str) and text.strip() not in rendered.text:
                raise BadCell(f"has a message that the template leaves out, whose role is none of {_ROLES}.")
        return rendered

    def spans(self, messages: list[Message], rendered: Rendered) -> list[Span]:
        """The assistant's turns, in order. Each span has its message, unless the template hides that."""
        if self.problem:
            raise BadCell(f"needs a template that was tried on a made-up row, which {self.problem}")
        has_tools = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        if has_tools and not self._finds_calls:
            raise _unsure("has tool calls")
        if self._leaves_last_open and messages[-1]["role"] == "assistant":
            raise BadCell(
                "ends in a turn to which the template gives no end-of-turn token, so the model would not "
                "learn to stop. Give a `template` that writes one, such as TRL's for training."
            )
        spans = self._spans(messages, rendered)
        for message in filter(is_misnamed_answer, messages):
            if not any(span.message is message for span in spans):
                raise BadCell(
                    f"has a message whose role is {message['role']!r}, which would not be learnt. Call that "
                    'role "assistant".'
                )
        return spans

    def _spans(self, messages: list[Message], rendered: Rendered) -> list[Span]:
        spans = self._marked(rendered) if self._template.has_marks else self._unmarked(messages, rendered)
        if self._ended_by_next:
            ends = (self._token.match(rendered.text, span.stop) for span in spans)
            spans = [s._replace(stop=end.end()) if end else s for s, end in zip(spans, ends, strict=True)]
        return spans

    def _marked(self, rendered: Rendered) -> list[Span]:
        if rendered.marked is None:
            raise BadCell("holds a chat whose `generation` marks cannot be placed. Keep them out of macros.")
        spans: list[Span] = []
        for span in rendered.marked:
            # A turn may have several marks, and the last turn one more after the loop over the messages.
            last = spans[-1] if spans else None
            if last and last.stop == span.start and (span.message is None or span.message is last.message):
                spans[-1] = last._replace(stop=span.stop)
            else:
                spans.append(span._replace(message=span.message or (last.message if last else None)))
        return spans

    def _unmarked(self, messages: list[Message], rendered: Rendered) -> list[Span]:
        text, spans, before = rendered.text, list[Span](), None
        for start, stop, message in rendered.messages:
            assert message
            if before is None and messages[0]["role"] != "assistant":
                before = messages[0]["role"]  # which the template wrote before its loop
            if message["role"] == "assistant":
                headers = self._headers["tool" if before == "tool" else "user"]
                if spans and spans[-1].message is message:  # It goes on after its tools' results.
                    headers = [""]
                elif before in (None, "assistant") and not any(headers):
                    headers = []
                elif before is None:  # A template may write its preamble along with the first message.
                    start = max(start, text.find(headers[-1], start, stop))
                header = next((header for header in headers if text.startswith(header, start, stop)), None)
                if header is None:
                    raise _unsure("has a turn that does not begin as the template's prompt does")
                is_last = message is rendered.messages[-1].message and text[stop:] == self._eos_token
                spans.append(Span(start + len(header), len(text) if is_last else stop, message))
            before = message["role"]
        if len({id(span.message) for span in spans}) != sum(m["role"] == "assistant" for m in messages):
            raise _unsure("has an assistant's message that the template does not write by itself")
        return spans

    def _text(self, chat: list[Message], forms: Forms) -> str:
        """Empty if the template fails."""
        try:
            return self._template.render(messages_in(chat, forms), None).text
        except BadCell:
            return ""

    def _try_forms(self) -> tuple[Forms, bool]:
        """The forms that the template takes, and whether it writes tool calls at all."""

        def writes_content(*, listed: bool) -> bool:
            text = self._text([_said("user", listed=listed), _said("assistant", listed=listed)], Forms())
            return (
                _ASKED in text
                and _ANSWERED in text
                and not re.search(f"['\"]{_ANSWERED}|['\"]{_ASKED}", text)
            )

        plain, listed = writes_content(listed=False), writes_content(listed=True)
        forms = Forms(text_content=plain or not listed, listed_content=listed or not plain)
        chats = _call_and_result(), _call_and_result(as_text=True)
        of_object, of_text = (self._text(chat, forms) or self._text(chat[:-1], forms) for chat in chats)
        if _ANSWERED in of_object and f"'place': '{_ANSWERED}" not in of_object:  # as Python prints a dict
            return forms._replace(text_arguments=of_text == of_object), True
        if _ANSWERED in of_text:
            return forms._replace(object_arguments=False), True
        return forms, not (of_object or of_text)  # If it fails, it may yet write calls of another form.

    def _try_prompt(self, chat: list[Message]) -> Sequence[str]:
        """The prompt after this chat, and its beginnings.

        A prompt may also open the model's reasoning, which the template leaves out of earlier turns.
        """
        try:
            messages = messages_in([*chat, _said("assistant"), _said("user")], self.forms)
            prompted = self._template.render(messages[:-2], None, prompt=True)
            text, written, _ = self._template.render(messages, None)
        except BadCell:
            return ()
        own = [span for span in written if span.message and span.message["role"] == "assistant"]
        if not (own and prompted.messages):
            return ()
        before, turn = text[: own[-1].start], text[own[-1].start : own[-1].stop]
        # Some templates write the prompt within their loop, and some write a header with the message before.
        prompt = prompted.text[
            len(before) if prompted.text.startswith(before) else prompted.messages[-1].stop :
        ]
        if not prompt:  # Any header is then what comes before the answer.
            return [turn.partition(_ANSWERED)[0].rstrip(" ")]
        return [*accumulate(re.findall(_PIECE, prompt))][::-1]

    def _try_turns(self, chat: list[Message]) -> None:
        """Raises `BadCell` unless the turns hold all that the assistant said, and nothing that others did."""
        messages = messages_in(chat, self.forms)
        rendered = self._template.render(messages, None)
        spans = self._spans(messages, rendered)
        turns = [rendered.text[start:stop] for start, stop, _ in spans]
        learnt, answers = "".join(turns), sum(message["role"] == "assistant" for message in chat)
        if _ASKED in learnt or not learnt.count(_ANSWERED) == rendered.text.count(_ANSWERED) == answers:
            raise _unsure("has turns that the template does not keep apart")
        pairs = product(rendered.messages, spans)
        self._tried_headers |= {
            rendered.text[own.start : turn.start] for own, turn in pairs if own.start < turn.start <= own.stop
        }
        self._ended_by_next |= bool(re.search(_OPEN_END, turns[0]))
        if self._ended_by_next and not self._template.has_marks:
            has_end_token = self._token.match(rendered.text, spans[0].stop)
            self._leaves_last_open |= bool(has_end_token and re.search(_OPEN_END, rendered.text))


def _unsure(problem: str) -> BadCell:
    return BadCell(f"{problem}, so the assistant's tokens cannot be told for sure. {USE_MARKS}")
