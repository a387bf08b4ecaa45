"""`POST /v1/responses`. `responses_items` reads its items and tools, and `responses_reply` writes the answer."""

import time
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from slime_router.errors import BadParameter
from slime_router.generation import GenerationRequest, Json, Message, Sampling
from slime_router.protocols.base import Call, checked_sampling, new_id
from slime_router.protocols.chat import (
    ToolOptions,
    abort_mode,
    adapter_in,
    chat_prompt,
    effort_arguments,
    message_of,
    read_json,
)
from slime_router.protocols.openai import OpenAIProtocol
from slime_router.protocols.responses_items import Item, Toolbox, ToolSpec, flat_name, messages_of
from slime_router.protocols.responses_reply import ResponseWriter
from slime_router.services import Services
from slime_router.web.exchange import Event, Exchange
from slime_router.web.json_body import convert, decode_json

# They tell a provider how to bill, store or cache a call. Reasoning always comes in both of its forms.
IGNORED = ("include", "metadata", "client_metadata", "user", "service_tier", "safety_identifier", "prompt_cache_key",
           "prompt_cache_retention", "stream_options")  # fmt: skip
ECHOED = ("instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p")

_decode_item = msgspec.json.Decoder(Item).decode


class Reasoning(Struct):
    effort: str | None = None


class Text(Struct):
    format: Json | None = None


class NamedTool(Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Body(Struct):
    input: str | list[Item] = []
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = False
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    chat_template_kwargs: Json | None = None
    session_id: str | int | None = None


class Responses(OpenAIProtocol):
    """OpenAI's Responses API, recorded."""

    path = "/v1/responses"

    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._shards = services.shards

    def error_events(self, body: bytes) -> list[Event]:
        error = decode_json(body, Json)["error"]
        response = {"status": "failed", "output": [], "error": error | {"code": error["code"] or "server_error"}}
        return [Event(msgspec.json.encode({"type": "response.failed", "response": response}), "response.failed")]

    async def read(self, exchange: Exchange, body: bytes) -> Call:
        content = read_json(exchange, body)
        self.unknown_fields.check(content, (*Body.__struct_fields__, *IGNORED))
        given = convert(content, Body)
        session, response_id = exchange.session(given.session_id), new_id("resp_")
        items = await self._items(given, session)
        specs = [*(given.tools or ()), *(spec for item in items for spec in item.tools or ())]
        toolbox = Toolbox(specs, self.unknown_fields.ignore)
        sampling = _sampling(given)
        arguments = effort_arguments(given.reasoning.effort if given.reasoning else None)
        arguments |= given.chat_template_kwargs or {}
        prompt, sampling = chat_prompt(
            _messages(given, items), _tool_options(given, toolbox), arguments, sampling, continues=False
        )
        request = GenerationRequest(
            prompt,
            sampling,
            rid=new_id(),
            session=session,
            on_abort=abort_mode(exchange),
            stream=bool(given.stream),
            adapter=adapter_in(given.model, self.pipeline.served),
            routing_key=exchange.routing_key(),
            fits_context=True,
            is_retry=exchange.is_retry(),
            caller=exchange.caller(given.model),
        )
        is_stored = given.store is not False
        kept = list(map(msgspec.json.encode, items)) if is_stored else []

        async def keep(rollout: int, output: list[Json]) -> None:
            if is_stored:
                added = map(msgspec.json.encode, convert(output, list[Item]))
                await self.pipeline.turns.keep_response(response_id, rollout, [*kept, *added])

        writer = ResponseWriter(self._head(response_id, given, content), toolbox.targets, keep)
        # Without a session, what a `previous_response_id` refers to must be on a shard that needs no prompt to find.
        return Call([request], 1, writer, has_home=not is_stored and given.previous_response_id is None)

    async def _items(self, given: Body, session: str) -> list[Item]:
        items = [Item(role="user", content=given.input)] if isinstance(given.input, str) else given.input
        # Another shard's session is passed on once it has been read, and that shard has its responses.
        if given.previous_response_id is None or self._shards.owner(session) != self._shards.index:
            return items
        earlier = await self.pipeline.turns.response_items(given.previous_response_id, session)
        if earlier is None:
            why = "is not a stored response of this session: send the whole conversation as input"
            raise BadParameter("previous_response_id", why)
        await self.pipeline.pacer.go_on(sum(map(len, earlier)))
        return [*map(_decode_item, earlier), *items]

    def _head(self, response_id: str, given: Body, content: Json) -> Json:
        return {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": given.model or self.pipeline.served.names[0],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": given.parallel_tool_calls is not False,
            "tool_choice": content.get("tool_choice") or "auto",
            "tools": content.get("tools") or [],
            **{name: content.get(name) for name in ECHOED},
        }


def _messages(given: Body, items: list[Item]) -> list[Message]:
    """Many templates take only one system message, so those at the start become one."""
    messages = messages_of(items)
    if not messages:
        raise BadParameter("input", "is empty")
    opening = [given.instructions] if given.instructions else []
    while messages and messages[0]["role"] == "system":
        opening.append(messages.pop(0)["content"])
    if opening:
        messages.insert(0, message_of("system", opening, "\n\n"))
    return messages


def _sampling(given: Body) -> Sampling:
    named = {"temperature": given.temperature, "top_p": given.top_p}
    values: Json = {name: value for name, value in named.items() if value is not None}
    values["max_new_tokens"] = given.max_output_tokens
    match given.text.format if given.text else None:
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            values["json_schema"] = '{"type":"object"}'
        case {"type": "json_schema", "schema": dict(schema)}:
            values["json_schema"] = msgspec.json.encode(schema).decode()
        case _:
            raise BadParameter("text.format", "must be text, json_object, or json_schema with a schema")
    return checked_sampling(values, "a sampling parameter")


def _tool_options(given: Body, toolbox: Toolbox) -> ToolOptions:
    options = ToolOptions(toolbox.functions, one_call=given.parallel_tool_calls is False)
    if isinstance(given.tool_choice, NamedTool):
        options.choice = "required"
        options.named = flat_name(given.tool_choice.name, given.tool_choice.namespace)
    elif given.tool_choice:
        options.choice = given.tool_choice
    return options
