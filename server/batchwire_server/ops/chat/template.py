"""Runs a chat template, and notes what it wrote for each message and between its `generation` marks.

A template writes a chat in a loop over the messages. Each loop is rewritten to say which message it has come
to, and what is written meanwhile belongs to that message. So one rendering is enough, and it does not matter
what a message's text holds, or how the template rewrites earlier turns.
"""

import functools
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from batchwire import DataError, LimitExceeded
from batchwire_server.base import limits
from batchwire_server.ops.chat.messages import Message
from batchwire_server.ops.chat.sandbox import Meter, Metering, Sandbox, bounded, filtered, running
from batchwire_server.ops.stage import BadCell


class Span(NamedTuple):
    """Some characters of a chat's text, and the message that they were written for."""

    start: int
    stop: int
    message: Message | None


class Rendered(NamedTuple):
    text: str
    messages: list[Span]
    """What was written for each message, in order. A message that another interrupts has several spans."""
    marked: list[Span] | None
    """What was written between `generation` marks. None if the place of any is not known."""


class _Rendering(Meter):
    """One run of a template. Until it ends, a place in the text is a count of the pieces written."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._message: Message | None = None
        self._outer: list[Message | None] = []
        """The message at hand when each running loop began."""
        self._changes: list[tuple[int, Message | None]] = []
        self._marks: list[tuple[int, str, Message | None]] = []

    def begin_loop(self, _: None) -> None:
        self._outer.append(self._message)

    def next_item(self, item: Any) -> None:
        self.step()
        self._turn_to(item if type(item) is dict and "role" in item else self._outer[-1])

    def first_variable(self, value: Any) -> None:
        """A loop over numbers begins by looking up its message."""
        if self._message is self._outer[-1]:
            self.next_item(value)

    def end_loop(self, _: None) -> None:
        self._turn_to(self._outer.pop())

    def generation(self, text: str) -> str:
        self._marks.append((len(self.pieces), text, self._message))
        return text

    def _turn_to(self, message: Message | None) -> None:
        if message is not self._message:
            self._message = message
            if self._changes and self._changes[-1][0] == len(self.pieces):
                self._changes.pop()
            if not self._changes or self._changes[-1][1] is not message:
                self._changes.append((len(self.pieces), message))

    def result(self) -> Rendered:
        text, starts = "".join(self.pieces), [0, *accumulate(map(len, self.pieces))]
        messages = [
            Span(starts[first], starts[last], message)
            for (first, message), (last, _) in pairwise(self._changes)
            if message is not None and starts[first] < starts[last]
        ]
        marked = []
        for place, own, message in self._marks:
            # Within a macro or a block, it is only a part of the next piece.
            if (piece := "".join(self.pieces[place : place + 1])).count(own) != 1 and own:
                return Rendered(text, messages, None)
            start = starts[place] + piece.find(own)
            marked.append(Span(start, start + len(own), message))
        return Rendered(text, messages, marked)


_NOTES = ("begin_loop", "next_item", "first_variable", "end_loop", "generation")


def _noting(name: str, target: nodes.Node | None = None) -> nodes.Stmt:
    value = nodes.Name(target.name, "load") if isinstance(target, nodes.Name) else nodes.Const(None)
    return nodes.ExprStmt(filtered(f"note {name}", value))


class _Noting(Metering):
    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.generic_visit(loop)
        if loop.body and isinstance(first := loop.body[0], nodes.Assign):
            loop.body.insert(1, _noting("first_variable", first.target))
        loop.body.insert(0, _noting("next_item", loop.target))
        return [_noting("begin_loop"), loop, _noting("end_loop")]


class _GenerationMarks(Extension):
    tags = {"generation"}  # noqa: RUF012 (as the base class declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, filtered("note generation", None))


def _raise_exception(message: Any) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _environment() -> Sandbox:
    environment = Sandbox([_GenerationMarks])
    environment.globals["raise_exception"] = _raise_exception
    for name in _NOTES:
        note = getattr(_Rendering, name)
        environment.filters[f"note {name}"] = lambda value, note=note: note(running.meter, value)
    return environment


class Template:
    """A compiled template, with the variables that every chat gets. Threads may render with it at once."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        limits.enforce(len(source), limits.TEMPLATE_LENGTH, "Characters in a chat template", "Is it one?")
        environment, self._variables = _environment(), {"documents": None, **variables}
        try:
            tree = environment.parse(source)
            self.has_marks = any(f.name == "note generation" for f in tree.find_all(nodes.Filter))
            self._names = {node.name for node in tree.find_all(nodes.Name)}
            self._names |= {node.attr for node in tree.find_all(nodes.Getattr)}
            self._names |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self._compiled = environment.from_string(
                _Noting().visit(tree).set_lineno(1).set_environment(environment)
            )
        except (jinja2.TemplateError, RecursionError, SyntaxError, MemoryError, ValueError) as error:
            line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise DataError(f"The chat template cannot be compiled{line}: {error}") from None

    def may_read(self, name: str) -> bool:
        """Whether it names this variable, or this key of a message."""
        return name in self._names

    def render(self, messages: list[Message], tools: list[Any] | None, *, prompt: bool = False) -> Rendered:
        """With `prompt`, the text ends by asking for the assistant's turn. Raises `BadCell`."""
        rendering = _Rendering()
        try:
            with rendering:
                pieces = self._compiled.generate(
                    self._variables, messages=messages, tools=tools, add_generation_prompt=prompt
                )
                for piece in bounded(pieces):
                    rendering.pieces.append(piece)
        except LimitExceeded:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error!s:.200}".rstrip(".")
            raise BadCell(f"holds a chat on which the template fails ({cause}).") from None
        return rendering.result()
