"""Seeds the generators that an iterable holds, for one epoch.

An augmentation should draw differently in each worker. But a shuffle that comes before the workers take their
shares must draw alike in all, or items would be repeated and lost. Where Batchwire does the sharing, every
worker makes every item, so all draw alike and both needs are met. Where the iterable shares itself out, the
names in its code tell how soon the workers' streams can safely diverge. In doubt, they never do.
"""

import dis
import types
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property
from typing import Any

from batchwire_server.base.hashing import derive
from batchwire_server.python.worker.generator_search import Search, names_in, shuffles
from batchwire_server.python.worker.held_generators import reseed, restore, state_of, stream_of

_REORDERING = frozenset(
    "sample sort sorted argsort argmin argmax argpartition topk pop popleft append insert heappush islice "  # noqa: SIM905
    "next".split()
)
"""Code with these names, or with a shuffle's, can hold items back or take them from several places."""
_CHOOSING = frozenset(
    "choice choices integers randint randrange getrandbits multinomial binomial bernoulli poisson geometric "  # noqa: SIM905
    "int round floor astype long min max < <= > >=".split()
)
"""Code with these names can turn a draw into a choice."""


class Divergence(IntEnum):
    """When each worker's copy of a generator gets a stream of its own."""

    AT_ONCE = auto()
    AFTER_FIRST_ITEM = auto()
    NEVER = auto()


@dataclass
class GeneratorHistory:
    """What a worker keeps of its iterable's generators from epoch to epoch."""

    search: Search | None = None
    first_streams: dict[str, int | None] = field(default_factory=dict)
    """By path, a stream number made from each generator's state when it was first found.

    Generators that the user seeded differently therefore never draw alike. It is None for a generator that
    the iterable makes as it runs.
    """

    def search_again(self, source: Any) -> Search:
        self.search = Search(source, self.search)
        return self.search


class EpochGenerators:
    """Seeds the generators for one epoch, and saves their states while another open epoch uses them."""

    def __init__(self, source: Any, key: int, common_key: int | None, history: GeneratorHistory) -> None:
        """`common_key` is the same for all workers, and is given only if the iterable shares itself out."""
        self._source, self._key, self._history = source, key, history
        self.search = history.search_again(source)
        self._splits_itself = common_key is not None
        self._diverged: dict[int, Any] = {}
        self._saved: list[tuple[Any, Any]] = []
        self._diverge(Divergence.AT_ONCE)
        for held in self.search.held:
            if common_key is not None and id(held.generator) not in self._diverged:
                first = history.first_streams.setdefault(held.path, stream_of(held, state_of(held.generator)))
                if first is not None:
                    reseed(held.generator, derive(common_key, first))

    @property
    def may_shuffle_in_place(self) -> bool:
        return any("shuffle" in names_in(each.__code__) for each in self.search.functions_after_init())

    def after_first_item(self) -> None:
        self.search = self._history.search_again(self._source)
        for held in self.search.held:
            self._history.first_streams.setdefault(held.path, None)
        if self._splits_itself:
            self._diverge(Divergence.AFTER_FIRST_ITEM)

    def save(self) -> None:
        self._saved = [(held.generator, state_of(held.generator)) for held in self.search.held]

    def restore(self) -> None:
        for generator, state in self._saved:
            restore(generator, state)

    @cached_property
    def _divergence(self) -> Divergence:
        return _divergence_of(self._source, self.search) if self._splits_itself else Divergence.AT_ONCE

    def _diverge(self, now: Divergence) -> None:
        for held in self.search.held:
            # One whose first state is not known could not be brought together again for the next epoch.
            limit = Divergence.AT_ONCE if self._history.first_streams.get(held.path) is None else now
            if id(held.generator) not in self._diverged and (held.in_transform or self._divergence <= limit):
                self._diverged[id(held.generator)] = held.generator
                reseed(held.generator, derive(self._key, stream_of(held)))


def _divergence_of(source: Any, search: Search) -> Divergence:
    early, late = set[str](), set[str]()
    for function in search.functions_after_init():
        code = function.__code__
        before, after = _around_first_item(code) if function is type(source).__iter__ else ([], _names(code))
        early.update(before)
        late.update(after)
    if search.foreign_iterables or shuffles(late) or late & _REORDERING:
        return Divergence.NEVER
    names = early | late
    if shuffles(names) or names & (_REORDERING | _CHOOSING):
        return Divergence.AFTER_FIRST_ITEM
    return Divergence.AT_ONCE


def _names(code: types.CodeType) -> list[str]:
    """The names and comparisons in some code, and in the functions within it."""
    return [name for step in dis.get_instructions(code) for name in _names_of(step)]


def _names_of(step: dis.Instruction) -> list[str]:
    if type(step.argval) is types.CodeType:
        return _names(step.argval)
    return [step.argval] if step.opcode in (*dis.hasname, *dis.hascompare) else []


def _calls_method(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr  # the second from Python 3.12


def _around_first_item(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The names that `__iter__` uses only before its first item, and those that it may use later."""
    steps = list(dis.get_instructions(code))
    later = min((step.offset for step in steps if step.opname == "YIELD_VALUE"), default=len(code.co_code))
    loops = [step.argval for step in steps if "BACKWARD" in step.opname and step.offset > later]
    later = min([later, *loops])
    before, after = list[str](), list[str]()
    for step in steps:
        names = _names_of(step)
        # A function that is made here, or a shuffle that is named and not called, may be called at any time.
        is_deferred = type(step.argval) is types.CodeType or (shuffles(names) and not _calls_method(step))
        (after if step.offset >= later or is_deferred else before).extend(names)
    return before, after
