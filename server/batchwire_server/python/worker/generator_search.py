"""Finds the random generators that a user's object holds, by following its references. It runs no user code.

The search follows attributes, containers, closures and the globals that its code names, nearest first, and
stops at a fixed count. So it finds the same in every worker, however large the object is.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import logging
import operator
import random
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_OBJECTS, _MORE_FOR_A_FIND = 50_000, 100
_LARGE = 256  # items in a container, which is then searched last
_RUN = 1000  # items of one type. The next so many are searched only if these led to a generator
_MOST_THROUGH_INSTALLED = 1000  # objects reached through the globals of installed packages, which come last
_MOST_WATCHED = 1000  # references
_LIBRARIES = frozenset(
    "batchwire batchwire_server numpy scipy pandas pyarrow PIL cv2 torch torchvision jax tensorflow datasets "  # noqa: SIM905
    "transformers pydantic fsspec botocore typing_extensions".split()
)
_FOREIGN = _LIBRARIES | sys.stdlib_module_names
"""Their objects are searched, but not their code, which is vast and keeps no generator of the user's."""
_LEAVES = (str, bytes, int, float, complex, type(None), range, np.generic, np.dtype, logging.Logger)
_OPAQUE = (types.ModuleType, types.CodeType, types.FrameType, types.TracebackType, random.SystemRandom)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, np.ndarray)
_SHUFFLING = ("shuffl", "permut", "randperm")

Children = Iterable[tuple[object, Any]]
"""What an object refers to, each with a label that is the same in every process."""


class FoundGenerator(NamedTuple):
    """A generator that the search has found."""

    generator: Any
    path: str
    """The labels that lead to it."""
    in_transform: bool
    """Whether it is reached only through a callable object that shuffles nothing, as an augmentation is."""


class _Node(NamedTuple):
    value: Any
    path: tuple[object, ...]
    in_transform: bool


class Search:
    """The result of one search of an object, with enough to tell cheaply whether it is out of date."""

    def __init__(self, root: Any, earlier: "Search | None" = None) -> None:
        """The large containers in which the `earlier` search found nothing are left out."""
        self.held: list[FoundGenerator] = []
        self.code: list[types.FunctionType] = []
        """The user's functions and methods, except those of transforms."""
        self.foreign_iterables: list[Any] = []
        """Objects of libraries whose code is not searched, such as samplers and Hugging Face's datasets."""
        self._without_generators: set[int] = earlier._without_generators if earlier else set()
        self._watched: dict[int, Any] = {}
        self._watch_budget = _MOST_WATCHED
        torch = sys.modules.get("torch")
        self._kinds: tuple[type, ...] = (random.Random, np.random.RandomState, np.random.BitGenerator)
        self._kinds += (torch.Generator,) if torch else ()
        # It holds each object, so that no id is used again.
        self._reached = {id(value): value for value in [root, *_global_generators()]}
        self._own, self._transforms = deque([_Node(root, (), False)]), deque[_Node]()
        self._containers, self._installed = deque[_Node](), deque[_Node]()
        self._most = _MOST_OBJECTS
        self._own_package = _package(root if type(root) is types.FunctionType else type(root))
        self._paths = Counter[str]()
        self._run()
        self._reached.clear()
        self._seen = self._snapshot()

    def functions_after_init(self) -> Iterator[types.FunctionType]:
        """Those of `code` that may run during an epoch."""
        return (function for function in self.code if function.__name__ != "__init__")

    def outdated(self) -> bool:
        """Whether the objects nearest the root have come to hold anything of another type."""
        return self._snapshot() != self._seen

    def _snapshot(self) -> tuple[list[type], list[Any]]:
        held = gc.get_referents(*self._watched.values())
        kinds = (*self._kinds, np.random.Generator)
        return list(map(type, held)), [v for v in held if issubclass(type(v), kinds)] if self.held else []

    def _run(self) -> None:
        self._drain()
        while self._containers:
            node, before = self._containers.popleft(), len(self.held)
            for items in _items_by_type(node.value):
                found = -1
                while len(self.held) > found:
                    found = len(self.held)
                    self._enqueue(node, itertools.islice(items, _RUN))
                    self._drain()
            if len(self.held) == before:
                self._without_generators.add(id(node.value))
        self._most = len(self._reached) + _MOST_THROUGH_INSTALLED - _MORE_FOR_A_FIND * len(self.held)
        self._watch_budget = 0  # their globals are many, and seldom change
        while self._installed and self._has_room():
            node = self._installed.popleft()
            self._enqueue(node, self._globals(node.value))
            self._drain()

    def _drain(self) -> None:
        """Transforms are searched last, so that only the generators that nothing else holds are theirs."""
        while queue := self._own or self._transforms:
            value, path, in_transform = node = queue.popleft()
            if issubclass(type(value), self._kinds):
                self._paths[text := repr(path)] += 1
                self.held.append(FoundGenerator(value, f"{text}{self._paths[text]}", in_transform))
            elif type(value) is types.FunctionType:
                self._enter_function(node)
            elif _size(value) <= _LARGE:
                self._enqueue(node, self._children(value, in_transform))
            else:
                self._enqueue(node, [*self._attributes(value), ("", type(value))])
                if id(value) not in self._without_generators and self._has_room():
                    self._containers.append(node)

    def _enqueue(self, parent: _Node, children: Children) -> None:
        for label, child in children:
            kind: Any = type(child)
            if id(child) in self._reached or _is_leaf(kind):
                continue
            if self._has_room() or issubclass(kind, (*self._kinds, np.random.Generator)):
                self._reached[id(child)] = child
                inside = parent.in_transform or _is_transform(kind)
                (self._transforms if inside else self._own).append(
                    _Node(child, (*parent.path, label), inside)
                )

    def _has_room(self) -> bool:
        return len(self._reached) < self._most + _MORE_FOR_A_FIND * len(self.held)

    def _children(self, value: Any, in_transform: bool) -> Children:
        kind = type(value)
        if issubclass(kind, np.random.Generator):
            return [("", value.bit_generator)]
        if issubclass(kind, type):
            members = () if _is_foreign(value) else self._items(vars(value))
            # Other special members only describe the class, at great length under pydantic.
            kept = [(n, m) for n, m in members if type(m) is types.FunctionType or str(n)[:2] != "__"]
            return [*kept, *enumerate(value.__bases__)]
        if issubclass(kind, np.ndarray):
            return enumerate(value.flat) if value.dtype == object else []
        if issubclass(kind, dict):
            return [*self._items(value), *self._attributes(value), *enumerate(gc.get_referents(value))]
        attributes = self._attributes(value)
        if _package(_method(kind, "__iter__")) in _LIBRARIES and not in_transform:
            self.foreign_iterables.append(value)
        self._watch(value)
        if _package(kind) == "datasets":
            # Its `shuffle(seed=)` may define a split, and it varies that by worker and epoch itself.
            return [(name, child) for name, child in attributes if name != "generator"]
        referents = gc.get_referents(value)
        # A list gives its items from the last, and their labels must not change as it grows.
        return [*attributes, *enumerate(reversed(referents) if issubclass(kind, list) else referents)]

    def _attributes(self, value: Any) -> list[tuple[object, Any]]:
        kind, found = type(value), list[tuple[object, Any]]()
        if kind.__dictoffset__:
            with contextlib.suppress(AttributeError, TypeError):  # a proxy may have none of its own
                found += self._items(object.__getattribute__(value, "__dict__"))
        for owner in (owner for owner in kind.__mro__ if vars(owner).get("__slots__")):
            for name, slot in vars(owner).items():
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):  # if it is not set
                        found.append((name, slot.__get__(value)))
        return found

    def _enter_function(self, node: _Node) -> None:
        function = node.value
        self._enqueue(node, zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._enqueue(
            node, enumerate([function.__defaults__, function.__kwdefaults__, vars(function) or None])
        )
        if _is_foreign(function):
            return
        if not node.in_transform:
            self.code.append(function)
        if "-packages/" in function.__code__.co_filename and _package(function) != self._own_package:
            self._installed.append(node)
        else:
            self._enqueue(node, self._globals(function))

    def _globals(self, function: types.FunctionType) -> Iterator[tuple[object, Any]]:
        names = names_in(function.__code__)
        # A function may name a module's global as an attribute, or import the module itself.
        scopes, modules = [function.__globals__, sys.modules], set()
        for scope in scopes:
            if scope is not sys.modules and names:
                self._watch(scope)
            for name in filter(scope.__contains__, names):
                if not issubclass(type(value := scope[name]), types.ModuleType):
                    yield name, value
                elif id(value) not in modules:
                    modules.add(id(value))
                    contents = object.__getattribute__(value, "__dict__")
                    if str(contents.get("__name__")).partition(".")[0] not in _FOREIGN:
                        scopes.append(contents)

    def _items(self, mapping: Any) -> Children:
        if type(mapping) is types.MappingProxyType:
            (mapping,) = gc.get_referents(mapping)
        self._watch(mapping)
        return list(_labelled(list(dict.items(mapping))))

    def _watch(self, holder: Any) -> None:
        if self._watch_budget > 0 and type(holder) is not tuple and id(holder) not in self._watched:
            size = 1 + len(gc.get_referents(holder))
            if size <= self._watch_budget:
                self._watched[id(holder)] = holder
                self._watch_budget -= size


def names_in(code: types.CodeType) -> list[str]:
    """The globals and attributes that some code names, and that the functions within it do."""
    inner = (names_in(constant) for constant in code.co_consts if type(constant) is types.CodeType)
    return list(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def shuffles(names: Iterable[str]) -> bool:
    return any(word in name.lower() for name in names for word in _SHUFFLING)


def _global_generators() -> list[Any]:
    torch, legacy = sys.modules.get("torch"), np.random.mtrand._rand
    return [random._inst, legacy, legacy._bit_generator, torch and torch.default_generator]


def _package(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _is_foreign(code: type | types.FunctionType) -> bool:
    return _package(code) in _FOREIGN


def _method(kind: type, name: str) -> Any:
    return next((vars(owner)[name] for owner in kind.__mro__ if name in vars(owner)), None)


@functools.lru_cache(1024)
def _is_leaf(kind: Any) -> bool:
    return issubclass(kind, (*_LEAVES, *_OPAQUE))


@functools.lru_cache(1024)
def _is_transform(kind: Any) -> bool:
    if issubclass(kind, type):
        return False
    call = _method(kind, "__call__")
    if type(call) is not types.FunctionType or inspect.isgeneratorfunction(call):
        return False
    members = (member for owner in kind.__mro__ if not _is_foreign(owner) for member in vars(owner).values())
    names = {name for m in members if type(m) is types.FunctionType for name in names_in(m.__code__)}
    return not shuffles(names) and names.isdisjoint(["sample", "argsort"])


def _size(value: Any) -> int:
    """How many objects it holds, if it is a container. A subclass's own `__len__` is not asked."""
    if not issubclass(type(value), _CONTAINERS):
        return 0
    if isinstance(value, np.ndarray):
        return value.size if value.dtype == object else 0
    return next(kind.__len__(value) for kind in _CONTAINERS if isinstance(value, kind))  # type: ignore[arg-type]


def _items_by_type(container: Any) -> Iterator[Iterator[tuple[object, Any]]]:
    """The items, grouped by type. They are labelled lazily, so a large container costs little."""
    keys: Sequence[Any]
    if isinstance(container, dict):
        keys, values = list(dict.keys(container)), list(dict.values(container))
    else:
        base = next(kind for kind in _CONTAINERS if isinstance(container, kind))
        values = list(container.flat if base is np.ndarray else base.__iter__(container))
        keys = range(len(values))
    kinds = list(map(type, values))
    for kind in dict.fromkeys(kinds):
        if not _is_leaf(kind):
            places = itertools.compress(itertools.count(), map(operator.is_, kinds, itertools.repeat(kind)))
            yield _labelled((keys[n], values[n]) for n in places)


def _labelled(items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[object, Any]]:
    """A key is its own label, unless its text could hold an address."""
    for place, (key, value) in enumerate(items):
        parts = key if type(key) is tuple else [key]
        yield key if all(issubclass(type(part), _LEAVES) for part in parts) else place, value
