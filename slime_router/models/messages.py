"""Rewriting a conversation into the shape that a template can show. `template.py` finds out which steps it needs.

Each step takes messages and gives new ones. Their content is a string until `with_parts`, which comes last.
"""

import hashlib
import json
from collections.abc import Callable

from slime_router.core.request import IMAGE, Message, Tool
from slime_router.core.sampling import Json
from slime_router.models.formats import hermes_call

Step = Callable[[list[Message]], list[Message]]

NO_IMAGE = "[An image was left out here, because this model reads only text.]"
NO_ATTACHMENT = "[An attachment was left out here, because this model cannot read it.]"
IMAGE_FOLLOWS = "[An image, which follows.]"


def _joined(first: Message, second: Message) -> Message:
    content = "\n\n".join(filter(None, [first["content"], second["content"]]))
    return first | {"content": content}


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    added = {"role": "system", "content": text}
    if messages[0]["role"] == "system":
        return [_joined(messages[0], added), *messages[1:]]
    return [added, *messages]


def tool_listing(tools: list[Tool]) -> str:
    return "Tools:\n" + "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)


def described(tool: Tool) -> Tool:
    """With the fields that are optional in the API."""
    missing = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": missing | {key: value for key, value in tool["function"].items() if value is not None}}


def system_as_user(messages: list[Message]) -> list[Message]:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def late_system_as_user(messages: list[Message]) -> list[Message]:
    return [messages[0], *system_as_user(messages[1:])]


def joining(first_role: str, second_role: str) -> Step:
    """Join messages for a template that refuses one role right after another."""

    def step(messages: list[Message]) -> list[Message]:
        joined: list[Message] = []
        for message in messages:
            if joined and (joined[-1]["role"], message["role"]) == (first_role, second_role):
                joined[-1] = _joined(joined[-1], message)
            else:
                joined.append(message)
        return joined

    return step


def calls_as_text(messages: list[Message]) -> list[Message]:
    written = []
    for message in messages:
        if message.get("tool_calls"):
            calls = [hermes_call(call["function"]) for call in message["tool_calls"]]
            message = {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *calls]))}
        written.append(message)
    return written


def results_as_user(messages: list[Message]) -> list[Message]:
    written = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        written.append(message)
    return written


def _each_call(messages: list[Message], change: Callable[[Json], Json]) -> list[Message]:
    changed = []
    for message in messages:
        if message.get("tool_calls"):
            message = message | {"tool_calls": list(map(change, message["tool_calls"]))}
        changed.append(message)
    return changed


def arguments_as_text(messages: list[Message]) -> list[Message]:
    def change(call: Json) -> Json:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return _each_call(messages, change)


def _with_ids(messages: list[Message], new_id: Callable[[Json, int], str]) -> list[Message]:
    """`new_id` gets a call, and how many came before it."""
    renamed: dict[str | None, str] = {}
    changed = []
    count = 0
    for message in messages:
        if message.get("tool_calls"):
            message = message | {"tool_calls": [dict(call) for call in message["tool_calls"]]}
            for call in message["tool_calls"]:
                old = call["id"]
                renamed[old] = call["id"] = new_id(call, count)
                count += 1
        elif message["role"] == "tool" and message.get("tool_call_id") in renamed:
            message = message | {"tool_call_id": renamed[message.get("tool_call_id")]}
        changed.append(message)
    return changed


def short_ids(messages: list[Message]) -> list[Message]:
    """Older Mistral templates insist on nine characters."""
    return _with_ids(messages, lambda call, count: hashlib.sha256(b"%d" % count).hexdigest()[:9])


def numbered_ids(messages: list[Message]) -> list[Message]:
    """Kimi's template names the function only in the id."""
    return _with_ids(messages, lambda call, count: f"functions.{call['function']['name']}:{count}")


def one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls become calls one after another, each followed by its result."""
    split: list[Message] = []
    later_calls: list[Json] = []
    for message in messages:
        if message["role"] == "tool" and split and split[-1]["role"] == "tool" and later_calls:
            split.append({"role": "assistant", "content": "", "tool_calls": [later_calls.pop(0)]})
        elif message.get("tool_calls"):
            first, *later_calls = message["tool_calls"]
            message = message | {"tool_calls": [first]}
        split.append(message)
    return split


def reasoning_as(key: str) -> Step:
    def step(messages: list[Message]) -> list[Message]:
        return [one | {key: one["reasoning_content"]} if one.get("reasoning_content") else one for one in messages]

    return step


def preamble_as_reasoning(key: str) -> Step:
    """gpt-oss takes either reasoning or text before a call, and not both."""

    def step(messages: list[Message]) -> list[Message]:
        changed = []
        for message in messages:
            if message.get("tool_calls") and message.get(key) and message["content"]:
                message = message | {key: f"{message[key]}\n\n{message['content']}", "content": ""}
            changed.append(message)
        return changed

    return step


def result_images_as_user(messages: list[Message]) -> list[Message]:
    """The images of tool results go into a message after the last of those."""
    moved: list[Message] = []
    waiting = 0
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            moved.append(message)
            continue
        waiting += message["content"].count(IMAGE)
        moved.append(message | {"content": message["content"].replace(IMAGE, IMAGE_FOLLOWS)})
        is_last_result = index + 1 == len(messages) or messages[index + 1]["role"] != "tool"
        if waiting and is_last_result:
            moved.append({"role": "user", "content": IMAGE * waiting})
            waiting = 0
    return moved


def with_parts(message: Message) -> Message:
    parts: list[Json] = []
    for index, text in enumerate(message["content"].split(IMAGE)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts or [{"type": "text", "text": ""}]}
