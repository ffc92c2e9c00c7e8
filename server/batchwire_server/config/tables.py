"""Reading a TOML table or a JSON object, so that every complaint says where."""

import contextlib
import difflib
from collections.abc import Collection, Iterator
from typing import Any

from batchwire import NotFound

_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a float",
    bool: "true or false",
    list: "a list",
    dict: "a table of keys",
    type(None): "null",
}


class ConfigTable:
    """`where` is its dotted name, which is empty at the top. Any key outside `keys` is refused."""

    def __init__(self, values: Any, where: str, keys: Collection[str]) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{where or 'It'} must be {_KINDS[dict]}, not {_kind_of(values)}.")
        self.values: dict[str, Any] = values
        self.where = where
        for key in values:
            if key not in keys:
                raise ValueError(f"Unknown key {key!r}{f' in {where}' * bool(where)}. {suggest(key, keys)}")

    def name(self, key: str) -> str:
        return f"{self.where}.{key}" if self.where else key

    def get(self, key: str, *kinds: type, default: Any = None) -> Any:
        """A complaint gives the type found and never the value, which might be a misplaced secret."""
        if (value := self.values.get(key)) is None:
            return default
        if type(value) not in kinds:
            wanted = " or ".join(_KINDS[kind] for kind in kinds)
            raise ValueError(f"{self.name(key)} must be {wanted}, not {_kind_of(value)}.")
        return value

    def need(self, key: str, *kinds: type) -> Any:
        if (value := self.get(key, *kinds)) is None:
            raise ValueError(f"{self.name(key)} is missing.")
        return value

    def strings(self, key: str) -> list[str]:
        values = self.get(key, list, default=[])
        for number, value in enumerate(values):
            if not isinstance(value, str):
                raise ValueError(f"{self.name(key)}[{number}] must be a string, not {_kind_of(value)}.")
        return values

    def one_of(self, *keys: str) -> str:
        given = [key for key in keys if self.values.get(key) is not None]
        if len(given) != 1:
            raise ValueError(f"{self.where or 'It'} needs exactly one of the keys {', '.join(keys)}.")
        return given[0]


@contextlib.contextmanager
def at(where: str) -> Iterator[None]:
    """Say where a constructor's complaint applies."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, NotFound) as error:
        raise ValueError(f"{where}: {error}" if where else str(error)) from None


def suggest(word: str, choices: Collection[str]) -> str:
    by_folded = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word[:100].lower(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    return f"The choices are: {', '.join(choices) or 'none'}."


def decode(data: bytes) -> str:
    """UTF-8, with or without a byte order mark, and with any line ending."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        raise ValueError("It is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _kind_of(value: Any) -> str:
    return _KINDS.get(type(value), f"a {type(value).__name__}")
