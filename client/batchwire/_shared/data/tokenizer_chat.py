"""What a tokenizer has for chats: its templates, and the names by which they refer to special tokens."""

import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from batchwire._shared.data.tokenizer import locate, object_in, tokenizer_json
from batchwire._shared.data.tokenizer_config import SETTINGS, Folder
from batchwire._shared.errors import NotFound

_KEY = "chat"


class ChatSettings(NamedTuple):
    """They travel in the tokenizer's JSON, among its other settings."""

    templates: dict[str, str]
    """By name. Most tokenizers have only "default"."""
    named_tokens: dict[str, str]
    """Such as `bos_token`."""
    sanitizes: bool = False
    """Whether transformers would tokenize a special token as plain text where a message spells one."""
    truncate_left: bool = False

    @staticmethod
    @functools.lru_cache(2)
    def of(tokenizer: str) -> "ChatSettings":
        try:
            settings = json.loads(tokenizer).get(SETTINGS, {})
            own = {"templates": {}, "named_tokens": {}} | settings.get(_KEY, {})
            return ChatSettings(**own, truncate_left=bool(settings.get("truncate_left")))
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise ValueError("The tokenizer's text is not that of a tokenizer.json.") from None

    def template(self, given: str | None, *, tools: bool = False) -> str:
        """The template for a chat, unless the op was `given` one."""
        name = "tool_use" if tools and "tool_use" in self.templates else "default"
        if not given and name not in self.templates:
            raise ValueError(
                f"The tokenizer has no default template. Give one of {sorted(self.templates)} as `template`."
                if self.templates
                else "The tokenizer has no chat template. Use an instruction model's, or give `template`."
            )
        return given or self.templates[name]

    def prints_date(self, given: str | None) -> bool:
        return any("strftime_now" in self.template(given, tools=tools) for tools in (False, True))


def is_template(text: Any) -> bool:
    return isinstance(text, str) and ("{{" in text or "{%" in text)


def chat_tokenizer_json(given: Any) -> str:
    """As `tokenizer_json`, with the settings for chats."""
    text = tokenizer_json(given)
    if isinstance(given, str) and given.startswith("{"):
        return text
    if isinstance(given, str | os.PathLike):
        own = _in_folder(given, text)
    else:
        own = {
            "templates": _by_name(getattr(given, "chat_template", None)),
            "named_tokens": getattr(given, "special_tokens_map", {}),
            "sanitizes": bool(getattr(given, "sanitize_control_tokens", False)),
        }
    saved = json.loads(text)
    return json.dumps(saved | {SETTINGS: saved.get(SETTINGS, {}) | {_KEY: own}})


def template_text(given: Any, tokenizer: str) -> str | None:
    """The op's `template` as text, which it may have been, or a file's path, or a name in the tokenizer."""
    settings = ChatSettings.of(tokenizer)
    if given is None or is_template(given):
        settings.template(given)
        return given
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"template must be Jinja text, or the path of a file of it, not {given!r:.80}.")
    if given in settings.templates:
        return settings.templates[str(given)]
    if not os.path.isfile(path := os.path.expanduser(given)):
        raise NotFound(f"template is not Jinja text, and there is no file {path!r:.200}.")
    if path.endswith(".json") or not is_template(text := Path(path).read_text("utf-8-sig")):
        raise ValueError(f"{path!r} is not a Jinja template, such as a chat_template.jinja.")
    return text


def _in_folder(given: str | os.PathLike[str], text: str) -> dict[str, Any]:
    """A template in a file of its own wins over those in tokenizer_config.json."""
    place, find = locate(given)
    config = object_in(find("tokenizer_config.json"))
    files = {path.stem: path for path in sorted(Path(place, "additional_chat_templates").glob("*.jinja"))}
    if path := find("chat_template.jinja"):
        files["default"] = path
        if path := find("additional_chat_templates/tool_use.jinja"):  # The Hub's folder is not listed.
            files["tool_use"] = path
    templates = {name: path.read_text("utf-8") for name, path in files.items()}
    return {
        "templates": templates or _by_name(config.get("chat_template")),
        "named_tokens": Folder(text, lambda name: object_in(find(name))).named_tokens(),
        "sanitizes": bool(config.get("sanitize_control_tokens")),
    }


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})
