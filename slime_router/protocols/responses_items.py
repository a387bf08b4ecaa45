"""From the items and tools of a Responses request to a chat's messages and functions."""

import base64
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from slime_router.errors import BadParameter
from slime_router.generation import Json, Message, Tool
from slime_router.protocols.chat import Image, message_of, written_call

# Clients send `encrypted_content` back as they got it. Ours is only the reasoning, marked and encoded.
ENCODED = "slime-router:"
TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
# A custom tool takes free text. Templates know only functions, so it becomes one with a single argument.
FREE_TEXT = "input"


class Part(Struct):
    type: str
    text: str = ""
    image_url: str | None = None


class Item(Struct):
    type: str = "message"
    role: str = ""
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""
    output: str | list[Part] | None = None
    tools: list["ToolSpec"] | None = None


class ToolSpec(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: list["ToolSpec"] | None = None


class Target(NamedTuple):
    """A tool, as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, specs: Iterable[ToolSpec], leave_out: Callable[[str], None]) -> None:
        self.functions: list[Tool] = []
        self.targets: dict[str, Target] = {}
        self._leave_out = leave_out
        for spec in specs:
            self._add(spec, None)

    def _add(self, spec: ToolSpec, namespace: str | None) -> None:
        if spec.type not in ("namespace", "function", "custom"):
            self._leave_out(f"the provider's own tool {spec.type!r:.80}")
            return
        if not spec.name:
            raise BadParameter("tools", f"has a {spec.type} without a name")
        name = flat_name(spec.name, namespace)
        if spec.type == "namespace":
            for member in spec.tools or ():
                self._add(member, name)
            return
        if name in self.targets:
            return
        parameters = _free_text(spec.format) if spec.type == "custom" else spec.parameters
        function = {"name": name, "description": spec.description or "", "parameters": parameters or {"type": "object"}}
        self.functions.append({"type": "function", "function": function})
        self.targets[name] = Target(spec.name, namespace, spec.type == "custom")


def _free_text(form: Json | None) -> Json:
    """Its grammar is shown to the model, and not enforced."""
    text: Json = {"type": "string"}
    if form and form.get("definition"):
        text["description"] = f"Text that follows this {form.get('syntax', '')} grammar:\n{form['definition']}"
    return {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}


def messages_of(items: Iterable[Item]) -> list[Message]:
    """One turn of the assistant is several items in a row."""
    messages: list[Message] = []

    def assistant() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item.type:
            case "message" if item.role == "assistant":
                assistant()["content"] += _said(item.content)
            case "message" if item.role in ("system", "developer"):
                messages.append(_message("system", item.content))
            case "message" if item.role == "user":
                messages.append(_message("user", item.content))
            case "reasoning":
                reasoning = _reasoning(item)
                if reasoning:
                    assistant()["reasoning_content"] = reasoning
            case "function_call" | "custom_tool_call":
                arguments: Any = item.arguments if item.type == "function_call" else {FREE_TEXT: item.input}
                call = written_call(item.call_id, flat_name(item.name, item.namespace), arguments)
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                messages.append(_message("tool", item.output) | {"tool_call_id": item.call_id})
            case "additional_tools":
                pass
            case _:
                raise BadParameter("input", f"has an item of type {item.type!r:.40} and role {item.role!r:.40}")
    return messages


def _message(role: str, content: str | list[Part] | None, joint: str = "\n") -> Message:
    parts = map(_part, content) if isinstance(content, list) else [content or ""]
    return message_of(role, parts, joint)


def _said(content: str | list[Part] | None) -> str:
    text: str = _message("assistant", content, joint="")["content"]
    return text


def _part(part: Part) -> str | Image:
    if part.type in TEXT_PARTS:
        return part.text
    if part.type == "input_image":
        return Image(part.image_url or "")
    raise BadParameter("input", f"has a part of type {part.type!r:.40}; only text and images are supported")


def encode_reasoning(reasoning: str) -> str:
    return ENCODED + base64.b64encode(reasoning.encode()).decode()


def _reasoning(item: Item) -> str:
    """Another provider's encrypted reasoning counts as dropped."""
    if item.content:
        return _said(item.content)
    if not (item.encrypted_content or "").startswith(ENCODED):
        return ""
    try:
        return base64.b64decode((item.encrypted_content or "").removeprefix(ENCODED)).decode()
    except ValueError:
        raise BadParameter("input", "has a reasoning item whose encrypted_content is damaged") from None
