"""From the items and tools of a Responses request to a chat's messages and functions."""

import base64
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from slime_router.core.errors import BadParameter
from slime_router.core.request import Message, Tool
from slime_router.core.sampling import Json
from slime_router.models.messages import NO_ATTACHMENT
from slime_router.protocols.attachments import ImagePart, attached_file, image
from slime_router.protocols.chat import FREE_TEXT, free_text_function, message_of, written_call

# Clients send `encrypted_content` back as they got it. Ours is only the reasoning, marked and encoded.
ENCODED = "slime-router:"
TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]{8}")  # One of ours, with its response's id.


class ItemPart(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    file_data: str | None = None
    filename: str | None = None


class Item(Struct):
    type: str = "message"
    id: str | None = None
    role: str = ""
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str | Json = "{}"
    input: str = ""
    action: Any = None
    operation: Any = None
    output: Any = None
    tools: list["ToolSpec"] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type == "message" and bool(self.id) and not self.role)

    @property
    def response_id(self) -> str | None:
        """The id of the response of ours that made this item."""
        found = ITEM_ID.fullmatch(self.id or "")
        return f"resp_{found[1]}" if found else None


class ToolSpec(Struct):
    type: str = "function"
    function: "ToolSpec | None" = None  # As the chat API nests it.
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: list["ToolSpec"] | None = None


class ClientTool(NamedTuple):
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
        self.targets: dict[str, ClientTool] = {}
        self._leave_out = leave_out
        for spec in specs:
            self._add(spec, None)

    def _add(self, spec: ToolSpec, namespace: str | None) -> None:
        spec = spec.function or spec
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
        if spec.type == "custom":
            self.functions.append(free_text_function(name, spec.description, spec.format))
        else:
            function = {
                "name": name,
                "description": spec.description or "",
                "parameters": spec.parameters or {"type": "object"},
            }
            self.functions.append({"type": "function", "function": function})
        self.targets[name] = ClientTool(spec.name, namespace, spec.type == "custom")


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
            case "message":
                raise BadParameter("input", f"has a message with the role {item.role!r:.40}")
            case "additional_tools":
                pass
            case kind if kind.endswith("_output"):
                messages.append(_message("tool", _result(item)) | {"tool_call_id": item.call_id})
            case kind if item.call_id:  # A tool that the API defines and the client runs, such as its shell.
                given = item.action or item.operation or item.arguments
                call = written_call(
                    item.call_id, kind.removesuffix("_call"), given if isinstance(given, dict) else str(given)
                )
                assistant().setdefault("tool_calls", []).append(call)
            case kind if kind.endswith("_call"):  # A tool that a provider ran.
                assistant()["content"] += NO_ATTACHMENT
            case _:
                messages.append(_message("user", item.content or NO_ATTACHMENT))
    return messages


def _message(role: str, content: str | list[ItemPart] | None, joint: str = "\n") -> Message:
    parts = map(_part, content) if isinstance(content, list) else [content or ""]
    return message_of(role, parts, joint)


def _result(item: Item) -> str | list[ItemPart] | None:
    """Text or parts, or else as JSON."""
    if item.tools:
        return "\n".join(tool.name for tool in item.tools)
    try:
        result: str | list[ItemPart] | None = msgspec.convert(item.output, str | list[ItemPart] | None)
    except msgspec.ValidationError:
        return msgspec.json.encode(item.output).decode()
    return result


def _said(content: str | list[ItemPart] | None) -> str:
    text: str = _message("assistant", content, joint="")["content"]
    return text


def _part(part: ItemPart) -> str | ImagePart:
    if part.type in TEXT_PARTS:
        return part.text
    if part.type == "input_image":
        return image(part.image_url)
    if part.type == "input_file":
        return attached_file(part.file_data, part.filename)
    return part.refusal or NO_ATTACHMENT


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
