"""`POST /v1/messages`, and its token counting. `reply` writes the answer."""

import json
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from radix.turn import ID_BYTES
from slime_router.core.errors import BadParameter, RouterError
from slime_router.core.request import ChatPrompt, GenerationRequest, Message, new_rid
from slime_router.core.sampling import Json, Sampling
from slime_router.models.messages import NO_ATTACHMENT
from slime_router.protocols.anthropic.reply import MessageWriter
from slime_router.protocols.attachments import ImagePart, attached_file, image, titled
from slime_router.protocols.base import Call, DirectReply, Protocol, checked_sampling
from slime_router.protocols.chat import (
    Replay,
    ToolOptions,
    abort_mode,
    chat_prompt,
    effort_arguments,
    message_of,
    read_json,
    written_call,
)
from slime_router.web.exchange import Exchange, ServerEvent
from slime_router.web.json_body import convert

# They tell a provider how to bill, cache or compact a call.
IGNORED = ("metadata", "service_tier", "cache_control", "context_management", "betas")
TEXT: Json = {"type": "string"}
# Clients run these themselves, and send no schema because Anthropic's models know them.
CLIENT_TOOLS: dict[str, Json] = {
    "bash": {
        "description": "Run a command in a bash shell.",
        "parameters": {"type": "object", "properties": {"command": TEXT, "restart": {"type": "boolean"}}},
    },
    "text_editor": {
        "description": "View, create and edit files.",
        "parameters": {
            "type": "object",
            "properties": {
                "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
                **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), TEXT),
                "insert_line": {"type": "integer"},
                "view_range": {"type": "array", "items": {"type": "integer"}},
            },
            "required": ["command", "path"],
        },
    },
}


class MediaSource(Struct):
    type: str
    media_type: str = ""
    data: object = ""
    url: str = ""
    content: "str | list[ContentBlock] | None" = None


class ContentBlock(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | str = {}
    title: str | None = None
    tool_use_id: str = ""
    tool_name: str = ""
    source: MediaSource | str | None = None
    content: "str | list[ContentBlock] | ContentBlock | None" = None


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] = ""


class AnthropicTool(Struct):
    name: str = ""
    type: str | None = None
    description: str = ""
    input_schema: Json = {}


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Struct):
    format: Json | None = None
    effort: str | None = None


class MessagesBody(Struct):
    messages: list[AnthropicMessage]
    model: str = ""
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    system: str | list[ContentBlock] | None = None
    stream: bool | None = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Json | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Json | None = None
    session_id: str | int | None = None


class AnthropicProtocol(Protocol):
    api = "Anthropic"

    @staticmethod
    def error_body(error: RouterError) -> bytes:
        kind = error.type
        if error.status == 503:
            kind = "overloaded_error"
        elif error.status >= 500:
            kind = "api_error"
        return msgspec.json.encode({"type": "error", "error": {"message": str(error), "type": kind}})

    def error_events(self, body: bytes) -> list[ServerEvent]:
        return [ServerEvent(body, "error")]

    async def request(self, exchange: Exchange, body: bytes) -> GenerationRequest:
        content = read_json(exchange, body)
        self.unknown_fields.check(content, (*MessagesBody.__struct_fields__, *IGNORED))
        given, replay = convert(content, MessagesBody, strict=False), Replay.of(content)
        sampling = _sampling(given)
        messages = [message for turn in given.messages for message in _messages(turn)]
        if given.system:
            messages.insert(0, _message("system", given.system))
        continues = bool(given.messages) and given.messages[-1].role == "assistant"
        prompt, sampling = chat_prompt(
            messages,
            _tool_options(given, self.unknown_fields.ignore),
            _template_arguments(given),
            sampling,
            continues=continues,
        )
        return GenerationRequest(
            prompt,
            sampling,
            rid=new_rid(),
            session=exchange.session(given.session_id),
            on_abort=abort_mode(exchange),
            takes_aborts=False,
            stream=bool(given.stream),
            adapter=await self.pipeline.served.adapter_in(given.model),
            sampling_mask=replay.return_sampling_mask,
            experts_start=replay.experts_start,
            routing_key=exchange.routing_key(),
            fits_context=True,
            is_retry=exchange.is_retry(),
            caller=exchange.caller(given.model),
        )


class Messages(AnthropicProtocol):
    """Anthropic's messages, recorded."""

    path = "/v1/messages"

    async def read(self, exchange: Exchange, body: bytes) -> Call:
        request = await self.request(exchange, body)
        return Call([request], 1, MessageWriter(request.caller.model))


class CountTokens(AnthropicProtocol):
    """The length of the messages as the chat template renders them."""

    path = "/v1/messages/count_tokens"

    async def read(self, exchange: Exchange, body: bytes) -> DirectReply:
        request, models = await self.request(exchange, body), self.pipeline.models
        served, frozen = models.named(request.caller.model), models.frozen.get(request.caller.model)
        assert isinstance(request.prompt, ChatPrompt)
        conversation = await (frozen or self.pipeline.policy).conversation(request)
        ids, _ = await served.tokenizer.prompt(conversation.rendered + request.prompt.prefill)
        return DirectReply(msgspec.json.encode({"input_tokens": len(ids) // ID_BYTES}))


def _sampling(given: MessagesBody) -> Sampling:
    named = {"temperature": given.temperature, "top_p": given.top_p, "top_k": given.top_k, "stop": given.stop_sequences}
    values: Json = {name: value for name, value in named.items() if value is not None}
    values["max_new_tokens"] = given.max_tokens
    if given.output_config and given.output_config.format:
        schema = given.output_config.format.get("schema")
        if not isinstance(schema, dict):
            raise BadParameter("output_config.format", "needs a JSON schema")
        values["json_schema"] = json.dumps(schema)
    return checked_sampling(values, "a sampling parameter")


def _message(role: str, content: str | list[ContentBlock] | ContentBlock | None, joint: str = "\n") -> Message:
    return message_of(role, _parts(content), joint)


def _parts(content: str | list[ContentBlock] | ContentBlock | None) -> list[str | ImagePart]:
    match content:
        case list():
            return [part for block in content for part in _parts(block)]
        case str() | None:
            return [content or ""]
        case ContentBlock(type="text"):
            return [content.text]
        case ContentBlock(type="tool_reference"):  # What a search among tools has found.
            return [content.tool_name]
        case ContentBlock(
            type="image" | "document", source=MediaSource(type="base64", media_type=kind, data=str(data))
        ):
            return [attached_file(f"data:{kind or 'image/png'};base64,{data}", content.title)]
        case ContentBlock(type="image", source=MediaSource(url=url)):
            return [image(url)]
        case ContentBlock(type="document", source=MediaSource(type="text", data=str(text))):
            return [titled(content.title, text)]
        case (
            ContentBlock(source=MediaSource(type="content", content=inner))
            | ContentBlock(content=str() | list() | ContentBlock() as inner)
        ):
            source = content.source if isinstance(content.source, str) else None
            return [*filter(None, (content.title, source)), *_parts(inner)]
    return [titled(content.title, NO_ATTACHMENT)]


def _messages(turn: AnthropicMessage) -> list[Message]:
    if isinstance(turn.content, str):
        return [_message(turn.role, turn.content)]
    if turn.role == "assistant":
        return [_assistant_message(turn.content)]
    results = [block for block in turn.content if block.type == "tool_result"]
    rest = [block for block in turn.content if block.type != "tool_result"]
    messages = [_message("tool", result.content) | {"tool_call_id": result.tool_use_id} for result in results]
    if rest or not results:
        messages.append(_message(turn.role, rest))
    return messages


def _assistant_message(blocks: list[ContentBlock]) -> Message:
    said = [block for block in blocks if block.type not in ("thinking", "redacted_thinking", "tool_use")]
    message = _message("assistant", said, joint="")
    reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
    if reasoning:
        message["reasoning_content"] = reasoning
    for block in blocks:
        if block.type == "tool_use":
            call = written_call(block.id, block.name, block.input)
            message.setdefault("tool_calls", []).append(call)
    return message


def _tool_options(given: MessagesBody, leave_out: Callable[[str], None]) -> ToolOptions:
    choice = given.tool_choice or ToolChoice()
    options = ToolOptions(one_call=choice.disable_parallel_tool_use)
    match choice.type:
        case "none":
            options.choice = "none"
        case "any":
            options.choice = "required"
        case "tool":
            options.choice = "required"
            options.among = [choice.name]
    for tool in given.tools or ():
        kind = (tool.type or "custom").rstrip("_0123456789")
        if kind != "custom" and kind not in CLIENT_TOOLS:
            leave_out(f"the provider's own tool {tool.type!r:.80}")
            continue
        if not tool.name:
            raise BadParameter("tools", "has a tool without a name")
        function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
        function |= CLIENT_TOOLS.get(kind, {})
        options.tools.append({"type": "function", "function": function})
    return options


def _template_arguments(given: MessagesBody) -> Json:
    arguments: Json = {}
    if given.thinking:
        arguments["enable_thinking"] = given.thinking.get("type") != "disabled"
    if given.output_config:
        arguments |= effort_arguments(given.output_config.effort)
    return arguments | (given.chat_template_kwargs or {})
