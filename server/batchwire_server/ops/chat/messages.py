"""From a cell to the list of messages, or of tools, that transformers would be given."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns import Values
from batchwire._shared.columns.arrow_types import is_any_list, is_list_view
from batchwire._shared.columns.json_text import is_json
from batchwire_server.ops.stage import BadCell

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function_response"], "tool"),
    "system": "system",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Forms(NamedTuple):
    """Which forms of a message a template writes properly. Any other is converted to one of them."""

    text_content: bool = True
    listed_content: bool = True
    """A list of parts, such as {"type": "text", "text": "Hello"}."""
    text_arguments: bool = True
    object_arguments: bool = True


def cells_of(values: Values) -> tuple[list[Any], Callable[[Any], Any]]:
    """A column's cells, and a function that makes one the value that it stands for, or raises `BadCell`."""
    if isinstance(values, np.ndarray):
        return values.tolist(), _parsed
    restore = _restorer(values.type)
    return values.to_pylist(), lambda cell: _parsed(cell and restore(cell))


def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    """Undoes what storing a value as this type did. It is never given a null.

    A struct has every key that any of its rows has, so its nulls are taken out. A field that is null in all
    the rows cannot have come about in that way, and stays.
    """
    if is_json(kind):
        return _parsed
    if t.is_struct(kind):
        if all(t.is_string(field.type) for field in kind):
            return lambda cell: cell if None not in cell.values() else _without_nulls(cell)
        fields = [(field.name, _restorer(field.type), t.is_null(field.type)) for field in kind]
        return lambda cell: {
            name: cell[name] and restore(cell[name])
            for name, restore, kept in fields
            if kept or cell[name] is not None
        }
    if t.is_map(kind):
        restore = _restorer(kind.item_type)
        return lambda cell: {key: value and restore(value) for key, value in cell}
    if is_any_list(kind) or is_list_view(kind):
        restore = _restorer(kind.value_type)
        return lambda cell: [item and restore(item) for item in cell]
    return lambda cell: cell


def _without_nulls(given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value is not None}


def _parsed(value: Any) -> Any:
    """Any text is taken for JSON."""
    if not isinstance(value, str | bytes):
        return value
    try:
        return json.loads(value) if value else None
    except (ValueError, RecursionError):
        raise BadCell("holds text that is not JSON, where a list or an object should be.") from None


def tools_in(cell: Any) -> list[Any] | None:
    """An empty list counts as none, since some templates would announce it."""
    tools = list(map(_parsed, cell)) if isinstance(cell, list) else cell
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadCell("must hold a list of tools, each a JSON schema.")
    return tools or None


def messages_in(cell: Any, forms: Forms) -> list[Message]:
    if not (cell and isinstance(cell, list)):
        raise BadCell("must hold a list of messages, and at least one.")
    return [_message(_parsed(given), forms) for given in cell]


def _message(given: Any, forms: Forms) -> Message:
    message = _without_nulls(given) if isinstance(given, dict) else {}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message)
    if not isinstance(message.get("role"), str):
        raise BadCell("has a message with neither `role` and `content` nor ShareGPT's `from` and `value`.")
    if "tool_calls" in message:
        _convert_calls(message, forms)
    if "content" in message:
        if not (forms.text_content and isinstance(message["content"], str)):
            message["content"] = _content(message["content"], forms, of_tool=message["role"] == "tool")
    elif not any(key in message for key in ("tool_calls", "function_call", *_REASONING)):
        raise BadCell("has a message with no content.")
    for name in _REASONING:  # transformers offers the reasoning under the names that templates read.
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def is_misnamed_answer(message: Message) -> bool:
    """Whether its role is another name for the assistant's, such as "gpt" or "model"."""
    return message["role"] != "assistant" and _SHAREGPT_ROLES.get(message["role"].lower()) == "assistant"


def _from_sharegpt(message: Message) -> Message:
    speaker = str(message.pop("from")).lower()
    if speaker not in _SHAREGPT_ROLES:
        raise BadCell(f"has a message `from` none of {', '.join(_SHAREGPT_ROLES)}.")
    if speaker == "function_call":
        calls = _parsed(message.pop("value", None))
        listed = [
            {"type": "function", "function": c} for c in (calls if isinstance(calls, list) else [calls])
        ]
        message |= {"content": "", "tool_calls": listed}
    elif "value" in message:
        message["content"] = message.pop("value")
    return {"role": _SHAREGPT_ROLES[speaker], **message}


def _content(content: Any, forms: Forms, *, of_tool: bool) -> Any:
    """Templates print a list of parts as Python would, or leave it out, unless they were written for one."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if isinstance(content, list):
        parts = [_without_nulls(part) if isinstance(part, dict) else part for part in content]
        if forms.listed_content:
            return parts
        texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    if of_tool:  # whose result may be any value
        return content
    raise BadCell("has a message whose content is not text, and the template cannot write that.")


def _convert_calls(message: Message, forms: Forms) -> None:
    """Some templates take any message that has `tool_calls` for a call, so an empty list is taken out."""
    if not (calls := _parsed(message.pop("tool_calls"))):
        return
    for call in calls if isinstance(calls, list) else [None]:
        if not isinstance(function := call.get("function", call) if isinstance(call, dict) else None, dict):
            raise BadCell("has `tool_calls` that are not a list of objects.")
        arguments = function.get("arguments")
        if isinstance(arguments, str) and not forms.text_arguments:
            function["arguments"] = _parsed(arguments) or {}
        elif isinstance(arguments, dict) and not forms.object_arguments:
            function["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
    message["tool_calls"] = calls
