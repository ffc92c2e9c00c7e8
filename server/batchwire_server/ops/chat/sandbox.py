"""Jinja's sandbox, with limits on a template's time and on the size of what it makes.

Jinja keeps a template from Python's internals, but not from `"a" * 10**10` or an endless loop. Here every
value that a template makes is measured. One step can make a value only a few times as large as its inputs,
except for those in `_GROWTH`, whose results are estimated beforehand. Other filters and methods that could
are left out.
"""

import functools
import json
import operator
import re
import string
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, GeneratorType
from typing import Any

from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from batchwire_server.base import limits

_ADVICE = "Check the template, or split the chat."
_INTEGER_BITS = 1024
_CHECK_EVERY_S = 0.01
_FILTERS = """abs attr capitalize count d default dictsort e escape first float format indent int items join
    last length list lower map max min reject rejectattr replace reverse safe select selectattr sort string
    title trim unique upper"""
_TEXT_METHODS = """capitalize casefold count endswith find format format_map index isalnum isalpha isascii
    isdecimal isdigit islower isnumeric isspace istitle isupper join lower lstrip partition removeprefix
    removesuffix replace rfind rindex rpartition rsplit rstrip split splitlines startswith strip swapcase
    title upper"""
_QUICK_TESTS = "boolean defined false iterable mapping none number sequence string true undefined"
_ALLOWED_ON_TEXT, _DICT_ATTRIBUTES = frozenset(_TEXT_METHODS.split()), frozenset(dir(dict))
_CONTAINERS = (list, tuple, dict)


class Meter:
    """What one rendering has used. `with Meter():` makes it the meter of this thread's template."""

    def __init__(self) -> None:
        self._steps = self._made = 0
        self._began_s, self._check_at_s = 0.0, time.monotonic() + _CHECK_EVERY_S
        self._sizes: dict[int, tuple[int, Any]] = {}
        """Each container's size, by its id. The container is held too, so that the id stays its own."""

    def __enter__(self) -> None:
        running.meter = self

    def __exit__(self, *exception: object) -> None:
        del running.meter

    def step(self) -> None:
        """One step may take seconds, so each reads the wall clock, which costs less than the thread's."""
        self._steps += 1
        if (now := time.monotonic()) > self._check_at_s or self._steps > limits.TEMPLATE_STEPS:
            self._check_at_s = now + _CHECK_EVERY_S
            limits.enforce(self._steps, limits.TEMPLATE_STEPS, "Steps of a chat template", _ADVICE)
            self._began_s = self._began_s or time.thread_time()  # Most renderings never need the clock.
            seconds = int(time.thread_time() - self._began_s)
            limits.enforce(seconds, limits.TEMPLATE_SECONDS, "Seconds of a chat template", _ADVICE)

    def made(self, value: Any) -> Any:
        if isinstance(value, str):
            size = own = len(value)
        elif isinstance(value, _CONTAINERS):
            size, own = self.size(value), 8 * len(value)
        elif isinstance(value, int):
            if value.bit_length() > _INTEGER_BITS:
                raise OverflowError("a number is too large")
            return value
        else:
            return value
        self._made += own
        if size > limits.CHAT_CHARACTERS or self._made > limits.TEMPLATE_CHARACTERS:
            expect(size)
            what = "Characters in all the values that a chat template makes"
            limits.enforce(self._made, limits.TEMPLATE_CHARACTERS, what, _ADVICE)
        return value

    def size(self, value: Any) -> int:
        """About its length when printed. A list may hold another many times over, and each time counts."""
        if isinstance(value, str):
            return len(value) + 2
        if not isinstance(value, _CONTAINERS):
            return len(repr(value)) + 2
        if id(value) not in self._sizes:
            items = (*value, *value.values()) if isinstance(value, dict) else value
            self._sizes[id(value)] = 2 + sum(map(self.size, items)), value
        return self._sizes[id(value)][0]


running = threading.local()
"""It has a `meter` only during a rendering. So Jinja, as it compiles, cannot work out a constant's value."""


def expect(size: int) -> None:
    limits.enforce(size, limits.CHAT_CHARACTERS, "Characters in a text that a chat template makes", _ADVICE)


def _replaced(text: Any, old: Any, new: Any, count: Any = None) -> int:
    return str(text).count(str(old)) * len(str(new))


def _joined(value: Any, d: Any = "", attribute: Any = None) -> int:
    return operator.length_hint(value) * len(str(d))


def _indented(text: Any, width: Any = 4, first: Any = None, blank: Any = None) -> int:
    return (len(text.splitlines()) + 1) * (width if isinstance(width, int) else len(width))


def _searched(text: Any, chars: Any = None, *_: Any, sep: Any = None, maxsplit: Any = None) -> int:
    """These make nothing large, but may compare each character of one text with each of the other."""
    return len(str(text)) * len(chars or sep or "") // 256


def _formatted(text: Any, *values: Any, **named: Any) -> int:
    """For `%`, in which a `*` takes a width from the values."""
    text = str(text)
    widths = [
        *map(int, re.findall(r"\d+", text)),
        *(abs(v) for v in values if "*" in text and type(v) is int),
    ]
    return text.count("%") * (running.meter.size((values, named)) + max(widths, default=0))


def _braces_filled(text: str, *values: Any, **named: Any) -> int:
    specs = " ".join(spec for _, _, spec, _ in string.Formatter().parse(text) if spec)
    if "{" in specs:
        raise SecurityError("a format may not take its width from a value")
    return text.count("{") * running.meter.size((values, named)) + sum(map(int, re.findall(r"\d+", specs)))


_GROWTH: dict[str, Callable[..., int]] = {
    "replace": _replaced,
    "join": _joined,
    "indent": _indented,
    "format": _formatted,
    "trim": _searched,
}
_METHOD_GROWTH: dict[str, Callable[..., int]] = {
    "replace": _replaced,
    "join": lambda text, items: _joined(items, text),
    **dict.fromkeys(["strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"], _searched),
}


def _metered(function: Callable[..., Any], growth: Callable[..., int] | None = None) -> Callable[..., Any]:
    passed_by_jinja = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*arguments: Any, **options: Any) -> Any:
        meter = running.meter
        meter.step()
        if growth:
            expect(growth(*arguments[passed_by_jinja:], **options))
        result = function(*arguments, **options)
        return iter(meter.made(list(result))) if type(result) is GeneratorType else meter.made(result)

    return metered


def _multiply(left: Any, right: Any) -> Any:
    for repeated, times in (left, right), (right, left):
        if isinstance(repeated, str | list | tuple) and isinstance(times, int):
            expect(times * (running.meter.size(repeated) - 2))
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > _INTEGER_BITS:
        raise OverflowError("a number is too large")
    return base**exponent


def _modulo(left: Any, right: Any) -> Any:
    if isinstance(left, str):
        expect(_formatted(left, *(right if isinstance(right, tuple) else [right])))
    return left % right


def concatenated(pieces: Iterable[str]) -> str:
    """Jinja joins what a macro or a block has written with this."""
    pieces = list(pieces)
    expect(sum(map(len, pieces)))
    return running.meter.made("".join(pieces))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """It takes the arguments of transformers' `tojson`, which escapes no HTML."""
    if max(indent if isinstance(indent, int) else len(indent or ""), *map(len, separators or [""])) > 16:
        raise SecurityError("tojson's indent or separators are too long")
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return encoder.encode(value) if indent is None else "".join(bounded(encoder.iterencode(value)))


def bounded(pieces: Iterable[str]) -> Iterator[str]:
    size = 0
    for piece in pieces:
        if (size := size + len(piece)) > limits.CHAT_CHARACTERS:
            expect(size)
        yield piece


def _printed(value: Any) -> str:
    """A macro or a block holds all that it prints until it ends."""
    return running.meter.made(value if isinstance(value, str) else str(value))


def _stepped(value: Any) -> Any:
    running.meter.step()
    return value


class _Namespace(Namespace):
    """It is the one value that a template can change, so it has no fixed size, and must not be printed."""

    def __repr__(self) -> str:
        return "<Namespace>"


class Sandbox(ImmutableSandboxedEnvironment):
    """Set up as transformers' is. Its templates must have been through `Metering`, and run under a meter."""

    concat = staticmethod(concatenated)

    def __init__(self, extensions: Iterable[Any]) -> None:
        loops = "jinja2.ext.loopcontrols"
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loops, *extensions]
        )
        self.finalize = _printed
        own: dict[str, Any] = {name: self.filters[name] for name in _FILTERS.split()}
        own |= {"tojson": _to_json, "*": _multiply, "**": _power, "%": _modulo}
        own["~"] = lambda *values: concatenated(map(str, values))
        self.filters = {name: _metered(function, _GROWTH.get(name)) for name, function in own.items()}
        self.filters["made here"] = lambda value: running.meter.made(value)
        self.filters["one step"] = _stepped
        tests: dict[str, Any] = self.tests
        quick = _QUICK_TESTS.split()
        self.tests = {name: test if name in quick else _metered(test) for name, test in tests.items()}
        self.globals = {name: self.globals[name] for name in ("range", "cycler", "joiner")}
        self.globals |= {"dict": lambda *pairs, **named: dict(*pairs, **named), "namespace": _Namespace}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # as Jinja would find, but sooner
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str | int | float):
            return attr in _ALLOWED_ON_TEXT
        return not isinstance(obj, type) and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if wrapped := super().wrap_str_format(value):
            return _metered(wrapped, functools.partial(_braces_filled, value.__self__))
        return None

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        meter = running.meter
        meter.step()
        given = {name: v for name, v in options.items() if name not in ("_loop_vars", "_block_vars")}
        if isinstance(function, Macro):
            if function.catch_varargs or function.catch_kwargs:
                meter.made((arguments, given))
        elif (
            isinstance(text := getattr(function, "__self__", None), str)
            and function.__name__ in _METHOD_GROWTH
        ):
            expect(_METHOD_GROWTH[function.__name__](text, *arguments, **given))
        if type(function) is BuiltinMethodType:
            return meter.made(function(*arguments, **given))
        return meter.made(super().call(context, function, *arguments, **options))


def filtered(name: str, value: nodes.Expr | None, *arguments: nodes.Expr) -> nodes.Filter:
    """A call of one of the environment's filters, which is the quickest that a template can make."""
    return nodes.Filter(value, name, list(arguments), [], None, None)


def _is_quick(comparison: nodes.Compare) -> bool:
    """Whether it compares only with constants, so that its time cannot grow with a value's size."""
    return all(isinstance(operand.expr, nodes.Const) for operand in comparison.ops)


class Metering(NodeTransformer):
    """Rewrites a template, so that its operators and literals go by the meter too."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Mul | nodes.Pow | nodes.Mod):
            return filtered(node.operator, node.left, node.right)
        if isinstance(node, nodes.Concat):
            return filtered("~", *node.nodes)
        if isinstance(node, nodes.For) and isinstance(node.test, nodes.Expr):
            node.test = filtered("one step", node.test)
        if isinstance(node, nodes.Compare) and not _is_quick(node):
            return filtered("one step", node)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        is_new = is_slice or isinstance(node, nodes.Add | nodes.List | nodes.Dict | nodes.Tuple)
        if isinstance(node, nodes.Expr) and is_new and getattr(node, "ctx", "load") == "load":
            return filtered("made here", node)
        return node
