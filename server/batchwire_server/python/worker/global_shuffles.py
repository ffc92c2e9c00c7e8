"""Makes an iterable's shuffles by the global generators alike in all the workers that share its items.

Those generators differ by worker, as augmentations need. But shares that are cut from different orders repeat
some items and lose others. So their shuffling functions are wrapped, and the call stack tells the two uses
apart: a call that is made for each item augments it, and any other orders the items.

An order may also be made from plain draws, as by sorting on random keys. Where the names in the code suggest
that, the generators draw alike until the first item.
"""

import dis
import functools
import inspect
import types
from collections import Counter
from dataclasses import dataclass, field

import xxhash

from batchwire_server.python.worker.generator_search import Search, names_in, shuffles

SHUFFLING = {
    "random": ("shuffle", "sample"),
    "numpy.random": ("shuffle", "permutation", "choice"),
    "torch": ("randperm",),
}
"""By module, the functions that can give an order."""
_DRAWING_KEYS = frozenset(["random", "rand", "randn", "uniform", "random_sample"])
_DRAWING_SEEDS = frozenset(["randint", "randrange", "getrandbits", "random_"])
_MAKING_GENERATORS = frozenset(["Random", "RandomState", "default_rng", "Generator"])


@dataclass
class GlobalShuffles:
    """Gives the seeds of one epoch's shuffles by the global generators."""

    key: int
    """The same in all the workers that must shuffle alike."""
    seeded: set[str] = field(default_factory=set)
    """The modules whose generators the iterable has seeded. Those are left to it."""
    _calls: Counter[str] = field(default_factory=Counter)

    def key_for(self, module: str, caller: types.FrameType | None) -> int | None:
        """The seed for one shuffle, or None if it is the worker's own."""
        frames = []
        while caller and not is_ours(caller):
            frames.append(caller)
            caller = caller.f_back
        if module in self.seeded or not any(map(_is_ordering, frames)):
            return None
        # Calls are counted by place, since workers differ in how often they shuffle within their own shares.
        place = repr([(frame.f_code.co_name, frame.f_lineno) for frame in frames])
        self._calls[place] += 1
        return xxhash.xxh3_64_intdigest(f"{place}{self._calls[place]}".encode(), self.key)


def shuffles_for(
    search: Search, sharded: bool | None, rank_key: int, common_key: int
) -> GlobalShuffles | None:
    """The shuffles that this iterable's workers must agree on, if any.

    An iterable with `sharded=True` may rely on its draws to differ between workers. So its shuffles are made
    alike only if its code names the rank or the number of workers.
    """
    names = {name.lower().strip("_") for function in search.code for name in names_in(function.__code__)}
    if sharded is None or any("world_size" in name or "rank" in name.split("_") for name in names):
        return GlobalShuffles(common_key)
    return GlobalShuffles(rank_key) if "num_workers" in names else None


def orders_by_plain_draws(search: Search) -> bool:
    """Whether the iterable seems to shuffle by the global generators, but not with a wrapped function."""
    has_sampler = any("RandomSampler" in type(each).__name__ for each in search.foreign_iterables)
    return has_sampler or any(map(_orders_by_draws, search.functions_after_init()))


def _orders_by_draws(function: types.FunctionType) -> bool:
    names = set(names_in(function.__code__))
    inner = [code for code in function.__code__.co_consts if type(code) is types.CodeType]
    has_random_key = any(_DRAWING_KEYS.intersection(code.co_names) for code in inner)
    homes = {
        str(getattr(function.__globals__.get(name), "__module__", "")) for name in names if shuffles([name])
    }
    return bool(
        ("argsort" in names and names & _DRAWING_KEYS)
        or (names & {"sort", "sorted"} and has_random_key)
        or (shuffles(names) and names & _DRAWING_SEEDS and names & _MAKING_GENERATORS)
        or any("RandomSampler" in name or name.startswith("sklearn") for name in names | homes)
    )


def is_ours(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__package__") == __package__


def _is_ordering(frame: types.FrameType) -> bool:
    """Whether this frame yields items, but is now outside the loops that yield them."""
    code = frame.f_code
    gives_items = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__iter__"
    return bool(gives_items) and not any(frame.f_lasti in loop for loop in _item_loops(code))


@functools.lru_cache(256)
def _item_loops(code: types.CodeType) -> list[range]:
    """The offsets of the innermost loop around each `yield`. A `yield from` is a loop in itself."""
    steps = list(dis.get_instructions(code))
    loops = [range(step.argval, step.offset + 1) for step in steps if "BACKWARD" in step.opname]
    yields = (step.offset for step in steps if step.opname == "YIELD_VALUE")
    return [min((loop for loop in loops if at in loop), key=len, default=range(0)) for at in yields]
