"""A tokenizer as the JSON that the `tokenizers` library saves."""

import json
import os
from pathlib import Path
from typing import Any

from batchwire._shared.errors import NotFound, require


def tokenizer_json(given: Any) -> str:
    """From that JSON, a file or folder of it, a name on the Hugging Face Hub, or a tokenizer object."""
    given = getattr(given, "backend_tokenizer", given)  # transformers'
    if hasattr(given, "to_str"):
        return given.to_str()
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            f"tokenizer must be a tokenizer.json, a name on the Hub or a fast tokenizer, not {given!r:.80}."
        )
    if isinstance(given, str) and given.startswith("{"):
        return given
    path = Path(given).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if path.is_file():
        try:
            text = path.read_text("utf-8-sig").strip()
            if "model" in json.loads(text) and text.startswith("{"):
                return text
        except (ValueError, TypeError):
            pass
        raise ValueError(
            f"{str(path)!r} is not a tokenizer.json. Save one with the tokenizer's save_pretrained."
        )
    if not isinstance(given, str) or path.suffix == ".json" or given.startswith(("/", ".", "~")):
        raise NotFound(f"There is no tokenizer at {str(path)!r}.")
    tokenizers = require("tokenizers", extra="text", purpose="Fetching a tokenizer by name")
    try:
        return tokenizers.Tokenizer.from_pretrained(given).to_str()
    except Exception as error:
        raise NotFound(
            f"{given!r} is no file, and cannot be fetched from the Hugging Face Hub: {error}"
        ) from error
