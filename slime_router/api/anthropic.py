"""Anthropic's messages and token counting."""

import json
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Response
from msgspec import Meta, Struct

from radix.turn import ID_BYTES
from slime_router.api import proxy
from slime_router.api.chat import (
    BadParameter,
    Chat,
    ChatRequest,
    Delta,
    Json,
    adapter_in,
    new_id,
    refuse_unknown,
    token_counts,
    use_adapter,
)
from slime_router.api.http import Exchange, Handover, convert, with_whole_numbers
from slime_router.api.services import Services
from slime_router.rollout.execute import Outcome
from slime_router.rollout.request import Request
from slime_router.text.parser import Parsed
from slime_router.text.template import Message

# They tell a provider how to bill, cache or compact a call.
IGNORED = ("metadata", "service_tier", "cache_control", "context_management", "betas")
# Clients expect a signature on every thinking block, and send it back. Nothing checks it.
SIGNATURE = "slime-router"


class Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[Block] | None" = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class ToolSpec(Struct):
    name: str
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


class Body(Struct):
    messages: list[Turn]
    model: str = ""
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    system: str | list[Block] | None = None
    stream: bool | None = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Json | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Json | None = None
    session_id: str | int | None = None


def _text(content: str | list[Block] | None, joint: str = "\n") -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((block.type for block in content if block.type != "text"), None):
        raise BadParameter("messages", f"has a block of type {other!r:.40}, which is not supported there")
    return joint.join(block.text for block in content)


def _messages(turn: Turn) -> list[Message]:
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]

    def blocks(*kinds: str, wanted: bool = True) -> list[Block]:
        return [block for block in turn.content if isinstance(block, Block) and (block.type in kinds) == wanted]

    if turn.role != "assistant":
        results = [
            {"role": "tool", "tool_call_id": b.tool_use_id, "content": _text(b.content)} for b in blocks("tool_result")
        ]
        rest = blocks("tool_result", wanted=False)
        return results + ([{"role": turn.role, "content": _text(rest)}] if rest or not results else [])
    message: Message = {
        "role": "assistant",
        "content": _text(blocks("thinking", "redacted_thinking", "tool_use", wanted=False), ""),
    }
    if reasoning := "".join(block.thinking for block in blocks("thinking")):
        message["reasoning_content"] = reasoning
    if calls := blocks("tool_use"):
        message["tool_calls"] = [
            {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.input}} for b in calls
        ]
    return [message]


def _read(body: Body, session: str) -> ChatRequest:
    messages = [{"role": "system", "content": _text(body.system)}] if body.system else []
    messages += [message for turn in body.messages for message in _messages(turn)]
    sampling = {"temperature": body.temperature, "top_p": body.top_p, "top_k": body.top_k, "stop": body.stop_sequences}
    params: Json = {name: value for name, value in sampling.items() if value is not None} | {
        "max_new_tokens": body.max_tokens
    }
    chat = ChatRequest(messages, Request(params=params, session=session, stream=bool(body.stream)))
    chat.prefill = bool(body.messages) and body.messages[-1].role == "assistant"
    for tool in body.tools or ():
        if tool.type not in (None, "custom"):
            raise BadParameter("tools", f"has the provider's own tool {tool.type!r:.40}, which is not supported")
        function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
        chat.tools.append({"type": "function", "function": function})
    if choice := body.tool_choice:
        chat.choice = "required" if choice.type in ("any", "tool") else choice.type
        chat.named_tool, chat.one_call = (
            choice.name if choice.type == "tool" else None,
            choice.disable_parallel_tool_use,
        )
    if body.thinking:
        chat.kwargs["enable_thinking"] = body.thinking.get("type") != "disabled"
    if output := body.output_config:
        chat.kwargs |= {"reasoning_effort": output.effort} if output.effort else {}
        if output.format:
            if not isinstance(output.format.get("schema"), dict):
                raise BadParameter("output_config.format", "needs a JSON schema")
            params["json_schema"] = json.dumps(output.format["schema"])
    chat.kwargs |= body.chat_template_kwargs or {}
    return chat


def _stop(parsed: Parsed, outcome: Outcome) -> Json:
    finish = outcome.reply.finish
    sequence = finish.matched if isinstance(finish.matched, str) and not parsed.calls else None
    ended = "tool_use" if parsed.calls else "stop_sequence" if sequence else "end_turn"
    reason = {"length": "max_tokens", "abort": "pause_turn"}.get(finish.type, ended)
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(outcome: Outcome) -> Json:
    prompt, _, sampled = token_counts([outcome], 1)
    return {"input_tokens": prompt, "output_tokens": sampled}


def _tool_use(call: Json, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": call["name"], "input": arguments}


class _Stream:
    """Writes a reply as Anthropic's events: one block is open at a time."""

    def __init__(self, exchange: Exchange, message: Json) -> None:
        self._exchange, self._message = exchange, message
        self._index, self._open = -1, ""

    async def _send(self, kind: str, **content: Any) -> None:
        await self._exchange.event(msgspec.json.encode({"type": kind, **content}), kind)

    async def _close(self) -> None:
        if self._open == "thinking":
            await self._send(
                "content_block_delta", index=self._index, delta={"type": "signature_delta", "signature": SIGNATURE}
            )
        if self._open:
            await self._send("content_block_stop", index=self._index)
        self._open = ""

    async def _write(self, block: Json, delta: Json) -> None:
        if block["type"] != self._open or self._open == "tool_use":
            await self._close()
            self._index, self._open = self._index + 1, block["type"]
            await self._send("content_block_start", index=self._index, content_block=block)
        await self._send("content_block_delta", index=self._index, delta=delta)

    async def on_delta(self, news: Delta) -> None:
        if not self._exchange.started:
            usage = {"input_tokens": news.event.meta_info.prompt_tokens or 0, "output_tokens": 0}
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            await self._send("message_start", message=self._message | empty)
        if news.reasoning:
            block = {"type": "thinking", "thinking": "", "signature": ""}
            await self._write(block, {"type": "thinking_delta", "thinking": news.reasoning})
        if news.content:
            await self._write({"type": "text", "text": ""}, {"type": "text_delta", "text": news.content})
        if news.parsed and news.outcome:
            for call in news.parsed.calls:
                await self._write(
                    _tool_use(call, {}), {"type": "input_json_delta", "partial_json": json.dumps(call["arguments"])}
                )
            await self._close()
            await self._send("message_delta", delta=_stop(news.parsed, news.outcome), usage=_usage(news.outcome))
            await self._send("message_stop")


class AnthropicRoutes:
    def __init__(self, services: Services, chat: Chat) -> None:
        self._services, self._chat = services, chat
        routes = self.routes = APIRouter(prefix="/v1/messages", tags=["Anthropic"])
        routes.post("")(self.messages)
        routes.post("/count_tokens")(self.count_tokens)

    async def messages(self) -> Response:
        return Handover(self._services.config, self._message)

    async def count_tokens(self) -> Response:
        """The length of the messages as the chat template renders them."""
        return Handover(self._services.config, self._count)

    async def _body(self, exchange: Exchange) -> tuple[bytes, Body]:
        raw = await exchange.body()
        await self._services.pipeline.pacer.before(len(raw))
        content = with_whole_numbers(exchange.parse(raw, Json))
        refuse_unknown(content, (*Body.__struct_fields__, *IGNORED))
        return raw, convert(content, Body)

    async def _count(self, exchange: Exchange) -> None:
        _, body = await self._body(exchange)
        conversation = await self._chat.conversation(_read(body, ""))
        ids, _ = await self._services.pipeline.loaded()[1].prompt(conversation.full_render() + conversation.prefill)
        await exchange.reply(msgspec.json.encode({"input_tokens": len(ids) // ID_BYTES}))

    async def _message(self, exchange: Exchange) -> None:
        raw, body = await self._body(exchange)
        session = exchange.session(body.session_id)
        if await proxy.to_owner(self._services, exchange, session, raw):
            return
        message: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": body.model}
        chat = _read(body, session)
        use_adapter(chat.request, adapter_in(body.model, self._services))
        [(parsed, outcome)] = await self._chat.run(exchange, chat, _Stream(exchange, message).on_delta)
        if body.stream:
            await exchange.end_events(done=False)
            return
        blocks: list[Json] = (
            [{"type": "thinking", "thinking": parsed.reasoning, "signature": SIGNATURE}] if parsed.reasoning else []
        )
        blocks += [{"type": "text", "text": parsed.content}] if parsed.content else []
        blocks += [_tool_use(call, call["arguments"]) for call in parsed.calls]
        await exchange.reply(
            msgspec.json.encode(message | {"content": blocks, **_stop(parsed, outcome), "usage": _usage(outcome)})
        )
