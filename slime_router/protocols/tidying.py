"""Chat requests as data tools write them.

A request that was read from a table has a null or a NaN in every field that another row has, JSON as text, and a role
under its data set's name. Its meaning is plain, so it is brought into the API's own shape before it is read.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json

Parse = Callable[[bytes], Any]

AS_JSON_TEXT = ("messages", "tools", "tool_choice", "response_format", "chat_template_kwargs", "stream_options")
MAY_BE_EMPTY_TEXT = ("prompt", "input", "messages", "system", "instructions")
# A null means something in these: they are a schema's values, or a user's own data.
KEEP_NULL = ("default", "const")
OWN_DATA = ("arguments", "input", "metadata", "custom_params", "enum", "examples", *KEEP_NULL)
ROLES = {"human": "user", "gpt": "assistant", "ai": "assistant", "model": "assistant", "function": "tool"}


def tidy(content: Json, parse: Parse, *, may_have_nulls: bool) -> Json:
    """`parse` reads JSON within the router's limits."""
    for name in AS_JSON_TEXT:
        _decode(content, name, parse)
    if may_have_nulls:
        unlimited = {"max_tokens": None} if content.get("max_tokens", 0) is None else {}
        content = {
            name: _without_nulls(value, name) for name, value in content.items() if value is not None
        } | unlimited
    content = {name: value for name, value in content.items() if value != "" or name in MAY_BE_EMPTY_TEXT}
    if isinstance(content.get("messages"), str):
        content["messages"] = [{"role": "user", "content": content["messages"]}]
    for message in _objects_in(content.get("messages") or content.get("input")):
        _tidy_message(message, parse)
    for tool in _objects_in(content.get("tools")):
        for holder in _objects_in([tool, tool.get("function")]):
            _decode(holder, "parameters", parse)
            _decode(holder, "input_schema", parse)
    return content


def _objects_in(value: Any) -> list[Json]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def _decode(holder: Json, name: str, parse: Parse) -> None:
    value = holder.get(name)
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RouterError):  # Then it is text after all.
            holder[name] = parse(value.encode())


def _without_nulls(value: Any, name: str) -> Any:
    if isinstance(value, dict) and name not in OWN_DATA:
        return {key: _without_nulls(one, key) for key, one in value.items() if one is not None or key in KEEP_NULL}
    if isinstance(value, list) and name not in KEEP_NULL:
        return [_without_nulls(one, "") for one in value]
    return value


def _tidy_message(message: Json, parse: Parse) -> None:
    role = message.get("role")
    if isinstance(role, str):
        message["role"] = ROLES.get(role.strip().lower(), role.strip().lower())
    if "tool_calls" in message:
        _decode(message, "tool_calls", parse)
        message["tool_calls"] = message["tool_calls"] or None
        for call in _objects_in(message["tool_calls"]):
            _as_text(call, "id")
    _as_text(message, "tool_call_id")
    if "content" in message and not isinstance(message["content"], str):
        message["content"] = _content(message["content"])


def _as_text(holder: Json, name: str) -> None:
    if isinstance(holder.get(name), int | float):
        holder[name] = str(holder[name]).removesuffix(".0")


def _content(value: Any) -> Any:
    """Parts, or else what a tool returned, as JSON."""
    if value is None:
        return None
    parts = value if isinstance(value, list) else [value]
    if all(isinstance(part, str) or (isinstance(part, dict) and part.keys() & {"type", "text"}) for part in parts):
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "text"} | part for part in parts]
    return json.dumps(value, ensure_ascii=False)
