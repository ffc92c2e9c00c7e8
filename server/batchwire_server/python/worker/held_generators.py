"""Seeds the random generators that a user's object holds, each with a stream of its own."""

import hashlib
import json
import random
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from batchwire_server.base.hashing import derive
from batchwire_server.python.worker.generator_search import FoundGenerator, Search

T = TypeVar("T")

_MOST_REPEATS = 3
_SEARCH_SHARE = 0.01  # of a worker's time
_FREE_SEARCH_S = 0.5


class HeldGenerators:
    """The generators of an indexable or a Map, which are seeded before each row. A worker has one.

    Code may make a generator at first use, when it is too late to seed it. So a request that turns out to
    have made one is run again. The first is run once with no seeding too, so that whatever the object draws
    to set itself up is the same in every worker.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self._search: Search | None = None
        self._by_stream: dict[int, Any] = {}
        self._seeded: list[tuple[int, Any]] = []
        self._watching = True
        self._next_search = time.monotonic() - _FREE_SEARCH_S / _SEARCH_SHARE

    def seed(self, key: int) -> None:
        for stream, generator in self._seeded:
            reseed(generator, derive(key, stream))

    def repeatably(self, request: Callable[[], T]) -> T:
        """Runs `request`, which calls `seed` before each row. It is run again if it made a new generator."""
        first = self._search is None
        if first:
            self._find()  # before any row, so that every worker reaches them by the same paths
        result = request()
        if not (first or self._may_have_changed()):
            return result
        for _ in range(_MOST_REPEATS):
            self._find()
            if self._seeded == (found := list(self._by_stream.items())):
                return result
            self._seeded = found
            result = request()
            if not self._may_have_changed():
                return result
        self._watching = False  # the code makes new ones for each row, and so seeds them itself
        return result

    def _may_have_changed(self) -> bool:
        assert self._search
        return self._watching and self._search.outdated() and time.monotonic() >= self._next_search

    def _find(self) -> None:
        began = time.process_time()
        self._search = Search(self._root, self._search)
        known = set(map(id, self._by_stream.values()))
        self._by_stream |= {
            stream_of(h): h.generator for h in self._search.held if id(h.generator) not in known
        }
        self._next_search += (time.process_time() - began) / _SEARCH_SHARE


def stream_of(held: FoundGenerator, state: Any = None) -> int:
    """A number for the generator. It is the same in every worker, unless a `state` is given that is not."""
    spelt = (
        held.path.encode(errors="backslashreplace") + json.dumps(state, default=np.ndarray.tolist).encode()
    )
    return int.from_bytes(hashlib.blake2b(spelt, digest_size=8).digest())


def reseed(generator: Any, key: int) -> None:
    """Seeds it in place, since any number of objects may refer to it."""
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.BitGenerator):
        generator.__init__(key)  # type: ignore[misc]  # unlike a new state, this also resets what it spawns
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(key)
    elif type(bits := generator._bit_generator) is np.random.MT19937:
        generator.seed(divmod(key, 1 << 32))
    else:
        generator.set_state(np.random.RandomState(type(bits)(key)).get_state(legacy=False))


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(state))
