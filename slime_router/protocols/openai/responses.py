"""`POST /v1/responses`. `responses_items` reads its items and tools, and `responses_reply` writes the answer."""

import time
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from slime_router.core.errors import BadParameter, RouterError, is_overflow
from slime_router.core.request import GenerationRequest, Message, new_rid
from slime_router.core.sampling import Json, Sampling
from slime_router.protocols.base import Call, checked_sampling, new_id
from slime_router.protocols.chat import (
    Replay,
    ToolOptions,
    abort_mode,
    chat_prompt,
    effort_arguments,
    message_of,
    read_json,
)
from slime_router.protocols.openai.base import OpenAIProtocol
from slime_router.protocols.openai.responses_items import Item, Toolbox, ToolSpec, flat_name, messages_of
from slime_router.protocols.openai.responses_reply import ResponseWriter
from slime_router.web.exchange import Exchange, ServerEvent
from slime_router.web.json_body import convert, decode_json

# They tell a provider how to bill, store or cache a call. Reasoning always comes in both of its forms.
IGNORED = ("include", "metadata", "client_metadata", "user", "service_tier", "safety_identifier", "prompt_cache_key",
           "prompt_cache_retention", "stream_options")  # fmt: skip
WITH_TOOLS = ("additional_tools", "tool_search_output")
ECHOED = ("instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p")

_decode_item = msgspec.json.Decoder(Item).decode


class ReasoningOptions(Struct):
    effort: str | None = None


class Text(Struct):
    format: Json | None = None


class NamedTool(Struct):
    type: str = "function"
    name: str = ""
    namespace: str | None = None
    mode: str = "auto"  # With the type `allowed_tools`, as is the next.
    tools: list["NamedTool"] = []


class ResponsesBody(Struct):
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
    reasoning: ReasoningOptions | None = None
    text: Text | None = None
    chat_template_kwargs: Json | None = None
    session_id: str | int | None = None


class Responses(OpenAIProtocol):
    """OpenAI's Responses API, recorded."""

    path = "/v1/responses"

    def error_events(self, body: bytes) -> list[ServerEvent]:
        error = decode_json(body, Json)["error"]
        response = {"status": "failed", "output": [], "error": error | {"code": error["code"] or "server_error"}}
        return [ServerEvent(msgspec.json.encode({"type": "response.failed", "response": response}), "response.failed")]

    def tells_in_stream(self, error: RouterError) -> bool:
        return is_overflow(error)  # Only then does Codex compact its history.

    async def read(self, exchange: Exchange, body: bytes) -> Call:
        content = read_json(exchange, body)
        self.unknown_fields.check(content, (*ResponsesBody.__struct_fields__, *IGNORED))
        given, replay = convert(content, ResponsesBody, strict=False), Replay.of(content)
        session, response_id = exchange.session(given.session_id), new_id("resp_")
        items = await self._items(given, session)
        specs = [
            *(given.tools or ()),
            *(spec for item in items if item.type in WITH_TOOLS for spec in item.tools or ()),
        ]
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
            rid=new_rid(),
            session=session,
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
        is_stored = given.store is not False
        kept = list(map(msgspec.json.encode, items)) if is_stored else []

        async def keep(rollout: int, output: list[Json]) -> None:
            if is_stored:
                added = map(msgspec.json.encode, convert(output, list[Item]))
                await self.pipeline.turns.keep_response(response_id, rollout, [*kept, *added])

        writer = ResponseWriter(self._head(response_id, given, content), toolbox.targets, keep)
        # Without a session, what a `previous_response_id` refers to must be on a shard that needs no prompt to find.
        return Call([request], 1, writer, has_home=not is_stored and not _refers_back(given))

    async def _items(self, given: ResponsesBody, session: str) -> list[Item]:
        items = [Item(role="user", content=given.input)] if isinstance(given.input, str) else given.input
        # Another shard's session is passed on once it has been read, and that shard has its responses.
        if not _refers_back(given):
            return items
        if self.shards.owner(session) != self.shards.index:
            return [Item(role="user")]
        items = await self._resolved(items, session)
        if given.previous_response_id is None:
            return items
        earlier = await self._stored(given.previous_response_id, session)
        if earlier is None:
            why = "is not a stored response of this session: send the whole conversation as input"
            raise BadParameter("previous_response_id", why)
        return [*earlier, *items]

    async def _resolved(self, items: list[Item], session: str) -> list[Item]:
        """The latest response that is referred to usually holds all the other items too."""
        known: dict[str | None, Item] = {}
        for item in reversed(items):
            if item.is_reference and item.id not in known:
                known |= {one.id: one for one in await self._stored(item.response_id or "", session) or ()}
            if item.is_reference and (item.id is None or item.id not in known):
                raise BadParameter(
                    "input", f"has an item_reference to {item.id!r:.80}, which this session has not stored"
                )
        return [known[item.id] if item.is_reference else item for item in items]

    async def _stored(self, response_id: str, session: str) -> list[Item] | None:
        stored = await self.pipeline.turns.response_items(response_id, session)
        if stored is None:
            return None
        await self.pipeline.pacer.go_on(sum(map(len, stored)))
        return list(map(_decode_item, stored))

    def _head(self, response_id: str, given: ResponsesBody, content: Json) -> Json:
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


def _refers_back(given: ResponsesBody) -> bool:
    has_references = isinstance(given.input, list) and any(item.is_reference for item in given.input)
    return has_references or given.previous_response_id is not None


def _messages(given: ResponsesBody, items: list[Item]) -> list[Message]:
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


def _sampling(given: ResponsesBody) -> Sampling:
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


def _tool_options(given: ResponsesBody, toolbox: Toolbox) -> ToolOptions:
    options = ToolOptions(toolbox.functions, one_call=given.parallel_tool_calls is False)
    if isinstance(given.tool_choice, NamedTool):
        named = given.tool_choice.tools if given.tool_choice.mode == "required" else [given.tool_choice]
        names = [flat_name(tool.name, tool.namespace) for tool in named if tool.type in ("function", "custom")]
        if names:  # Else it is a provider's own tool, or the model may choose.
            options.choice, options.among = "required", names
    elif given.tool_choice:
        options.choice = given.tool_choice
    return options
