"""`POST /v1/chat/completions`."""

import json
from typing import Any, Literal

from msgspec import Struct

from radix.spelling import spell_ids
from slime_router.errors import BadParameter
from slime_router.generate.output import Output
from slime_router.generation import Count, IdsPrompt, Json, Message
from slime_router.protocols.base import Call, PassThrough
from slime_router.protocols.chat import (
    Image,
    LiveChoices,
    ToolOptions,
    call_id,
    chat_prompt,
    effort_arguments,
    message_of,
    read_json,
    written_call,
)
from slime_router.protocols.openai import Body, OpenAIProtocol, OpenAIWriter, read_sampling
from slime_router.web.exchange import Exchange
from slime_router.web.json_body import convert


class ImageUrl(Struct):
    url: str


class Part(Struct):
    type: str
    text: str = ""
    image_url: ImageUrl | str = ""


class Function(Struct):
    name: str
    arguments: str | Json = "{}"


class ToolCall(Struct):
    function: Function
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatBody(Body, kw_only=True):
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
            return PassThrough("passed_through", [_own_ids(content["input_ids"])])
        given = convert(content, ChatBody)
        max_tokens = given.max_tokens if given.max_completion_tokens is None else given.max_completion_tokens
        sampling = read_sampling(content, given, max_tokens)
        messages = list(map(_message, given.messages))
        ends_in_reply = bool(messages) and messages[-1]["role"] == "assistant"
        continues = bool(given.continue_final_message) and ends_in_reply
        prompt, sampling = chat_prompt(
            messages, _tool_options(given), _template_arguments(given), sampling, continues=continues
        )
        request = self.request(exchange, content, given, prompt, sampling, given.top_logprobs or 0)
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
    if given.reasoning_content or given.reasoning:
        message["reasoning_content"] = given.reasoning_content or given.reasoning
    if given.tool_calls:
        message["tool_calls"] = list(map(_call, given.tool_calls))
    if given.tool_call_id:
        message["tool_call_id"] = given.tool_call_id
    if given.name:
        message["name"] = given.name
    return message


def _part(part: Part) -> str | Image:
    match part:
        case Part(type="text"):
            return part.text
        case Part(type="image_url", image_url=ImageUrl(url) | str(url)):
            return Image(url)
    raise BadParameter("messages", f"has a content part of type {part.type!r:.40}; only text and images are supported")


def _call(call: ToolCall) -> Json:
    return written_call(call.id, call.function.name, call.function.arguments)


def _tool_options(given: ChatBody) -> ToolOptions:
    options = ToolOptions(given.tools or [], one_call=given.parallel_tool_calls is False)
    for tool in options.tools:
        _function_name(tool, "tools")
    if isinstance(given.tool_choice, dict):
        options.choice = "required"
        options.named = _function_name(given.tool_choice, "tool_choice")
    elif given.tool_choice:
        options.choice = given.tool_choice
    return options


def _function_name(tool: Json, param: str) -> str:
    match tool:
        case {"function": {"name": str(name)} as function} if tool.get("type", "function") == "function":
            if not isinstance(function.get("parameters") or {}, dict):
                raise BadParameter(param, "needs each function's parameters as a JSON schema")
            return name
    raise BadParameter(param, "supports only functions, each with a name")


def _template_arguments(given: ChatBody) -> Json:
    return effort_arguments(given.reasoning_effort) | (given.chat_template_kwargs or {})


class ChatWriter(OpenAIWriter):
    def __init__(self, head: Json, body: ChatBody) -> None:
        super().__init__(head, body)
        self._wants_logprobs = body.logprobs
        self._live = LiveChoices()

    def whole_choice(self, index: int, output: Output) -> Json:
        parsed = output.parsed()
        message: Json = {"role": "assistant", "content": parsed.content}
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["content"] = parsed.content or None
            message["tool_calls"] = [_sampled_call(call, output) for call in parsed.calls]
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
            calls = [_sampled_call(call, output) for call in output.parsed().calls]
            delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(calls)]
        if not (delta or output.finish or self._wants_logprobs):
            return None
        return self._choice(index, output, delta=delta)

    def _choice(self, index: int, output: Output, **said: Json) -> Json:
        choice: Json = {"index": index, **said, "logprobs": None, "finish_reason": None}
        if self._wants_logprobs:
            choice["logprobs"] = {"content": self.new_logprobs(index, output)}
        if output.finish:
            choice["finish_reason"] = output.finish.type
            if output.finish.type == "stop" and output.parsed().calls:
                choice["finish_reason"] = "tool_calls"
        return choice


def _sampled_call(call: Json, output: Output) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": call_id("call_", output), "type": "function", "function": function}
