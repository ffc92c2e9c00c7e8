"""A tokenizer as the JSON that the `tokenizers` library saves, with the settings of its folder applied."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchwire._shared.data.tokenizer_config import Folder, with_settings
from batchwire._shared.errors import NotFound, require

_SAVED = "tokenizer.json"

Finder = Callable[[str], Path | None]
"""Gives a tokenizer's file of this name, if it has one."""


def tokenizer_json(given: Any) -> str:
    """From that JSON, a file or folder of it, a name on the Hugging Face Hub, or a tokenizer object."""
    if hasattr(backend := getattr(given, "backend_tokenizer", given), "to_str"):
        left = getattr(given, "truncation_side", None) == "left"
        split = getattr(given, "split_special_tokens", getattr(backend, "encode_special_tokens", False))
        return with_settings(backend.to_str(), truncate_left=left, split_special_tokens=bool(split))
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            f"tokenizer must be a tokenizer.json, a name on the Hub or a fast tokenizer, not {given!r:.80}."
        )
    if isinstance(given, str) and given.startswith("{"):
        return given
    place, find = locate(given)
    folder = Folder(_text_of(path), lambda name: object_in(find(name))) if (path := find(_SAVED)) else None
    if not (folder and folder.is_understood) and (converted := _from_transformers(place)):
        return tokenizer_json(converted)
    if folder is None:
        raise NotFound(
            f"There is no tokenizer at {place!r}, which has no {_SAVED}. If it has a tokenizer in another "
            "form, load that with transformers, and pass the object."
        )
    return folder.configured()


def saved_json(given: str) -> str | None:
    """The tokenizer.json alone of a file, folder or name on the Hub, as release 0.1 spelt it."""
    if given.startswith("{"):
        return given
    if (path := locate(given)[1](_SAVED)) is None:
        return None
    if Path(given).expanduser().exists():
        return _text_of(path)
    return require("tokenizers", extra="text", purpose="Tokenizing").Tokenizer.from_file(str(path)).to_str()


def locate(given: str | os.PathLike[str]) -> tuple[str, Finder]:
    """The folder or the name on the Hub. A file that has another name than tokenizer.json stands alone."""
    path = Path(given).expanduser()
    if path.is_file() and path.name != _SAVED:
        return str(path), {_SAVED: path}.get
    if path.exists():
        folder = path if path.is_dir() else path.parent
        return str(folder), lambda name: folder / name if (folder / name).is_file() else None
    if not isinstance(given, str) or path.suffix == ".json" or given.startswith(("/", ".", "~")):
        raise NotFound(f"There is no tokenizer at {str(path)!r}.")
    return given, lambda name: _fetched(given, name)


def _fetched(repository: str, name: str) -> Path | None:
    hub = require("huggingface_hub", extra="text", purpose="Fetching a tokenizer by name")
    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:
        # A file that is only out of reach must not pass for one that the tokenizer lacks.
        if isinstance(error, hub.utils.LocalEntryNotFoundError):
            answer = getattr(error.__cause__, "response", None)  # a mirror may give a 404 and no reason
            known = getattr(answer, "status_code", 0) == 404 or hub.try_to_load_from_cache(repository, name)
            lacking = name != _SAVED and (known or hub.constants.HF_HUB_OFFLINE)
        else:
            lacking = isinstance(error, hub.utils.EntryNotFoundError)
        if lacking:
            return None
        raise NotFound(
            f"{repository!r} is no file, and cannot be fetched from the Hugging Face Hub: {error}"
        ) from error


def _from_transformers(place: str) -> Any:
    """The fast tokenizer that transformers makes, or None if that is not installed or can make none."""
    try:
        from transformers import AutoTokenizer

        made = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        # With no file of a vocabulary, it makes one that has only the special tokens.
        if hasattr(made, "backend_tokenizer") and len(made) > len(made.added_tokens_decoder) + 1:
            return made
    except (ImportError, OSError, ValueError):
        pass
    return None


def _text_of(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig").strip()
        if isinstance(json.loads(text)["model"], dict):
            return text
    except (ValueError, TypeError, KeyError):
        pass
    raise ValueError(f"{str(path)!r} is not a tokenizer.json. Save one with the tokenizer's save_pretrained.")


def object_in(path: Path | None) -> dict[str, Any]:
    try:
        if isinstance(found := json.loads(path.read_text("utf-8-sig")) if path else {}, dict):
            return found
    except ValueError:
        pass
    raise ValueError(f"{str(path)!r} is not a JSON object. Save the tokenizer again.")
