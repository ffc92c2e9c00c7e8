"""The configs that a repository's card declares, in the YAML at the top of its README.md."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.formats import OpenContext
from batchwire_server.storage import File

README, OVERRIDES = "README.md", ".huggingface.yaml"
_FRONT_MATTER = re.compile(r"\s*---[ \t\r]*\n(.*?)\n---[ \t\r]*(?:\n|\Z)", re.DOTALL)
_NULLS, _TRUTHS, _LIES = ("", "~", "null"), ("true", "yes", "on"), ("false", "no", "off")


@dataclass(frozen=True)
class HubConfig:
    """One config, which the Hub's pages call a subset. Its paths start from the repository's top."""

    name: str = "default"
    is_default: bool = True
    folder: str = ""
    """Where its files lie. Unless it is empty, it ends with a slash."""
    patterns: Mapping[str, Sequence[str]] | None = None
    """Each split's globs. None if the files' names decide."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """All its keys. Every scalar among their values is text, as it was written."""
    features: Mapping[str, Any] = field(default_factory=dict)
    """By column, the type that the card gives it: a name such as "int64", or a mapping."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The rows that the card says each split has."""


def literal(value: Any) -> Any:
    """None, True or False where YAML means one of those, and else the value."""
    word = value.lower() if isinstance(value, str) else value
    return None if word in _NULLS else word in _TRUTHS if word in _TRUTHS + _LIES else value


def read_configs(path: str, files: Mapping[str, File], context: OpenContext) -> list[HubConfig]:
    """The configs of the card at `path`, which may be none. `files` has its README, its OVERRIDES or both."""
    key = "card", *files.items()
    if (configs := context.memos.get(key)) is None:
        import yaml  # type: ignore[import-untyped, unused-ignore]

        declared: dict[str, Any] = {}
        try:
            for name, file in files.items():
                text = _yaml_of(name, file, path, context)
                if re.search("configs|dataset_info", text):
                    declared |= yaml.load(text, yaml.BaseLoader)  # which builds only text, lists and dicts
            configs = _configs(declared)
        except (yaml.YAMLError, RecursionError, AttributeError, LookupError, TypeError, ValueError) as error:
            mark = getattr(error, "problem_mark", None)
            how = f"line {mark.line + 2} is not valid" if mark else "its `configs` are not in the Hub's form"
            raise DataError(
                f"The YAML of {path!r} cannot be understood: {how}. Mend it, or leave out `subset` and "
                "`split_name` and name the files with a glob."
            ) from None
        context.memos.put(key, configs, limits.KIB + 16 * sum(file.size for file in files.values()))
    return configs


def _yaml_of(name: str, file: File, path: str, context: OpenContext) -> str:
    limits.enforce(file.size, limits.CARD_BYTES, f"Bytes in {path!r}", "Name the files with a glob.")
    text = context.storage.read_head(file, file.size).decode("utf-8-sig", "replace")
    if name != README:
        return text
    return front[1] if (front := _FRONT_MATTER.match(text)) else ""


def _configs(declared: Mapping[str, Any]) -> list[HubConfig]:
    infos = {
        _text(info.get("config_name", "default")): info
        for info in _as_list(declared.get("dataset_info"))
        if isinstance(info, dict)
    }
    # An older card only describes its configs, and if there are several their folders are named after them.
    listed = [item for item in _as_list(declared.get("configs")) if isinstance(item, dict)] or [
        {"config_name": name, "data_dir": name if len(infos) > 1 else ""} for name in infos
    ]
    configs, globs = [], 0
    for settings in listed:
        for shared in _as_list(settings.get("<<")):  # YAML's way to take another mapping's keys
            settings = shared | settings
        name, folder = _text(settings.get("config_name", "default")), literal(settings.get("data_dir"))
        folder = "" if folder is None else _joined(settings["data_dir"], "x")[:-1]
        patterns: dict[str, list[str]] = {}
        for split, paths in _data_files(settings.get("data_files")):
            globs += len(paths)  # Aliases let a short card list any number.
            limits.enforce(globs, limits.CARD_GLOBS, "Globs in a README's configs", "Name the files instead.")
            patterns.setdefault(split, []).extend(_joined(folder, path) for path in paths)
        info = infos.get(name, {})
        features = _mappings(settings.get("features") or info.get("features"))
        splits = [split for split in _mappings(info.get("splits")) if "num_examples" in split]
        configs.append(
            HubConfig(
                name,
                len(listed) == 1 or name == "default" or literal(settings.get("default")) is True,
                folder,
                patterns or None,
                settings,
                {_text(each["name"]): each.get("dtype", each) for each in features},
                {
                    _text(s["name"]): int(s["num_examples"])
                    for s in splits
                    if str(s["num_examples"]).isdigit()
                },
            )
        )
    return configs


def _data_files(files: Any) -> list[tuple[str, list[Any]]]:
    if isinstance(files, dict) and "path" not in files:
        files = [{"split": split, "path": paths} for split, paths in files.items()]
    return [
        (_text(item["split"]), _as_list(item["path"])) if isinstance(item, dict) else ("train", [item])
        for item in _as_list(files)
    ]


def _joined(folder: str, path: str) -> str:
    return path if "://" in path else posixpath.normpath(posixpath.join(folder, path))


def _mappings(value: Any) -> list[dict[str, Any]]:
    return [item for item in _as_list(value) if isinstance(item, dict) and "name" in item]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if literal(value) is None else [value]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name must be text")
    return value
