"""`POST /v1/chat/completions`."""

import json
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from radix.spelling import spell_ids
from slime_router.core.errors import BadParameter
from slime_router.core.request import IdsPrompt, Message, Tool
from slime_router.core.sampling import Count, Json
from slime_router.generate.output import Output
from slime_router.models.messages import NO_ATTACHMENT
from slime_router.protocols.attachments import ImagePart, attached_file, image
from slime_router.protocols.base import Call, PassThrough
from slime_router.protocols.chat import (
    FREE_TEXT,
    LiveChoices,
    ToolOptions,
    call_id,
    chat_prompt,
    effort_arguments,
    free_text_function,
    free_text_of,
    message_of,
    read_json,
    written_call,
)
from slime_router.protocols.openai.base import OpenAIBody, OpenAIProtocol, OpenAIWriter, read_sampling
from slime_router.web.exchange import Exchange
from slime_router.web.json_body import convert


class ImageUrl(Struct):
    url: str


class File(Struct, frozen=True):
    file_data: str | None = None
    filename: str | None = None


class ContentPart(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    image_url: ImageUrl | str = ""
    url: str = ""
    file: File = File()


class Function(Struct):
    name: str
    arguments: str | Json = "{}"


class CustomCall(Struct):
    name: str
    input: str = ""


class ToolCall(Struct):
    id: str | None = None
    function: Function | None = None
    custom: CustomCall | None = None
    # Data sets also write a function's fields here.
    name: str | None = None
    arguments: str | Json = "{}"


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatBody(OpenAIBody, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: Count | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = False
    top_logprobs: Count | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = False


class ChatCompletions(OpenAIProtocol):
    """OpenAI's chat completions, recorded."""

    path = "/v1/chat/completions"

    async def read(self, exchange: Exchange, body: bytes) -> Call | PassThrough:
        content = read_json(exchange, body)
        if content.get("input_ids") is not None:  # As miles sends it.
            return PassThrough("passed_through", [_own_ids(content["input_ids"])], str(content.get("model")))
        given = convert(content, ChatBody, strict=False)
        max_tokens = given.max_tokens if given.max_completion_tokens is None else given.max_completion_tokens
        sampling = read_sampling(content, given, max_tokens)
        messages = list(map(_message, given.messages))
        ends_in_reply = bool(messages) and messages[-1]["role"] == "assistant"
        continues = bool(given.continue_final_message) and ends_in_reply
        prompt, sampling = chat_prompt(
            messages,
            _tool_options(given, self.unknown_fields.ignore),
            _template_arguments(given),
            sampling,
            continues=continues,
        )
        top_logprobs = (given.top_logprobs or 0) if given.logprobs or given.top_logprobs else None
        request = await self.request(exchange, content, given, prompt, sampling, top_logprobs)
        kind = "chat.completion.chunk" if given.stream else "chat.completion"
        return Call([request], given.n or 1, ChatWriter(self.head(given, "chatcmpl-", kind), given))


def _own_ids(ids: Any) -> IdsPrompt:
    if not isinstance(ids, list) or not ids:
        raise BadParameter("input_ids", "must be a list of token ids, and not empty")
    return IdsPrompt(spell_ids(ids))


def _message(given: ChatMessage) -> Message:
    role = "system" if given.role == "developer" else given.role
    parts = map(_part, given.content) if isinstance(given.content, list) else [given.content or ""]
    message = message_of(role, parts)
    thoughts = (part.thinking for part in given.content) if isinstance(given.content, list) else ()
    reasoning = given.reasoning_content or given.reasoning or "".join(thoughts)
    if reasoning:
        message["reasoning_content"] = reasoning
    if given.tool_calls:
        message["tool_calls"] = list(map(_call, given.tool_calls))
    if given.tool_call_id:
        message["tool_call_id"] = given.tool_call_id
    if given.name:
        message["name"] = given.name
    return message


def _part(part: ContentPart) -> str | ImagePart:
    match part:
        case ContentPart(type="text" | "input_text" | "output_text" | "refusal" | "thinking"):
            return part.text or part.refusal
        case ContentPart(type="image_url" | "input_image" | "image", image_url=ImageUrl(url) | str(url)):
            return image(url or part.url)
        case ContentPart(type="file"):
            return attached_file(part.file.file_data, part.file.filename)
    return NO_ATTACHMENT


def _call(call: ToolCall) -> Json:
    if call.custom:
        return written_call(call.id, call.custom.name, {FREE_TEXT: call.custom.input})
    if call.function:
        return written_call(call.id, call.function.name, call.function.arguments)
    if not call.name:
        raise BadParameter("messages", "has a tool call without a function")
    return written_call(call.id, call.name, call.arguments)


def _tool_options(given: ChatBody, leave_out: Callable[[str], None]) -> ToolOptions:
    tools = [_as_function(tool, leave_out) for tool in given.tools or ()]
    options = ToolOptions(list(filter(None, tools)), one_call=given.parallel_tool_calls is False)
    match given.tool_choice:
        case {"allowed_tools": {"mode": "required", "tools": list(allowed)}}:
            options.choice, options.among = "required", list(map(_name_in, allowed))
        case {"allowed_tools": _}:
            pass
        case dict(named):
            options.choice, options.among = "required", [_name_in(named)]
        case "auto" | "none" | "required" as choice:
            options.choice = choice
    return options


def _name_in(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise BadParameter("tools", "and tool_choice need a name for each function")


def _as_function(tool: Json, leave_out: Callable[[str], None]) -> Tool | None:
    kind = tool.get("type", "function")
    if kind not in ("function", "custom"):
        leave_out(f"the provider's own tool {kind!r:.80}")
        return None
    name = _name_in(tool)
    match tool:
        case {"custom": {"format": {"grammar": dict(grammar)}} as custom}:
            return free_text_function(name, custom.get("description"), grammar)
        case {"custom": dict(custom)}:
            return free_text_function(name, custom.get("description"), None)
        case {"function": dict()}:
            pass
        case _:
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    if _name_in(tool["function"]) != name or not isinstance(tool["function"].get("parameters") or {}, dict):
        raise BadParameter("tools", "needs each function's parameters as a JSON schema")
    return tool


def _template_arguments(given: ChatBody) -> Json:
    return effort_arguments(given.reasoning_effort) | (given.chat_template_kwargs or {})


class ChatWriter(OpenAIWriter):
    def __init__(self, head: Json, body: ChatBody) -> None:
        super().__init__(head, body, body.top_logprobs)
        self._custom_tools = set(map(_name_in, (tool for tool in body.tools or () if "custom" in tool)))
        self._wants_logprobs = body.logprobs
        self._live = LiveChoices()

    def of_call(self, output: Output) -> Json:
        return self.of_prompt(output)

    def whole_choice(self, index: int, output: Output) -> Json:
        parsed = output.parsed()
        message: Json = {"role": "assistant", "content": parsed.content}
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["content"] = parsed.content or None
            message["tool_calls"] = [self._sampled_call(call, output) for call in parsed.calls]
        return self._choice(index, output, message=message)

    def streamed_choice(self, index: int, output: Output) -> Json | None:
        delta: Json = {}
        if index not in self._live:
            delta = {"role": "assistant", "content": ""}
        reasoning, content = self._live.news(index, output)
        if reasoning:
            delta["reasoning_content"] = reasoning
        if content:
            delta["content"] = content
        if output.finish and output.parsed().calls:
            calls = [self._sampled_call(call, output) for call in output.parsed().calls]
            delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(calls)]
        if not (delta or output.finish or self._wants_logprobs or self._returns_ids):
            return None
        return self._choice(index, output, delta=delta)

    def _choice(self, index: int, output: Output, **said: Json) -> Json:
        choice: Json = {"index": index, **said, "logprobs": None, "finish_reason": None} | self.new_ids(index, output)
        if self._wants_logprobs:
            choice["logprobs"] = {"content": self.new_logprobs(index, output)}
        if output.finish:
            choice["finish_reason"] = output.finish.type
            if output.finish.type == "stop" and output.parsed().calls:
                choice["finish_reason"] = "tool_calls"
        return choice

    def _sampled_call(self, call: Json, output: Output) -> Json:
        name, arguments, identifier = call["name"], call["arguments"], call_id("call_", output)
        if name in self._custom_tools:
            return {"id": identifier, "type": "custom", "custom": {"name": name, "input": free_text_of(arguments)}}
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        return {"id": identifier, "type": "function", "function": function}
