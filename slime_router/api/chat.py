"""What the OpenAI and Anthropic routes share: a chat request on its way through the pipeline."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from slime_router.api.http import Exchange, convert
from slime_router.api.services import Services
from slime_router.api.sglang import Params, check_batch, new_rid
from slime_router.config import Config
from slime_router.errors import RouterError
from slime_router.rollout.chat import ChatModel, Conversation
from slime_router.rollout.execute import Outcome
from slime_router.rollout.pipeline import Call, Sink
from slime_router.rollout.reply import Reply, decode
from slime_router.rollout.request import Request
from slime_router.text.parser import LiveReply, Parsed, ReplyParsers
from slime_router.text.template import RESERVED_KWARGS, ChatTemplate, Message, Tool, check_syntax

Json = dict[str, Any]


class BadParameter(RouterError):
    def __init__(self, param: str, why: str) -> None:
        super().__init__(f"{param:.100} {why}")
        self.param = param


def refuse_unknown(body: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in body.items():
        if name not in known and value is not None:
            raise BadParameter(name, "is not supported")


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def read_template(config: Config) -> str | None:
    if not config.chat_template:
        return None
    try:
        source = Path(config.chat_template).read_text(encoding="utf-8-sig")
        check_syntax(source)
    except (OSError, ValueError) as error:
        raise RouterError(f"cannot read --chat-template {config.chat_template}: {error}") from None
    return source


def adapter_in(model: str | None, services: Services) -> str:
    """The LoRA adapter that a model name of the form `base:adapter` asks for. A served name may hold colons itself."""
    if not model or ":" not in model:
        return ""
    pipeline = services.pipeline
    served = [worker.config.served_model_name for worker in pipeline.fleet.workers.values()]
    for name in filter(None, [*served, pipeline.loaded()[0].name]):
        if model == name or model.startswith(f"{name}:"):
            return model[len(name) + 1 :].strip()
    return model.partition(":")[2].strip()


def use_adapter(request: Request, adapter: str) -> None:
    """As in SGLang, an adapter in the model's name wins over `lora_path`."""
    if adapter:
        request.adapter = request.fields["lora_path"] = adapter


@dataclass
class ChatRequest:
    messages: list[Message]
    request: Request  # All but its prompt.
    tools: list[Tool] = field(default_factory=list)
    choice: str = "auto"  # Or "none" or "required".
    named_tool: str | None = None
    one_call: bool = False
    kwargs: Json = field(default_factory=dict)
    prefill: bool = False  # The last message is the start of the reply.
    n: int = 1


@dataclass
class Delta:
    """News of one choice. The last one has the whole reply too."""

    index: int
    reasoning: str
    content: str
    event: Reply
    parsed: Parsed | None = None
    outcome: Outcome | None = None


def _calls_schema(chat: ChatRequest) -> str:
    functions = [tool["function"] for tool in chat.tools if chat.named_tool in (None, tool["function"]["name"])]
    if not functions:
        raise BadParameter("tool_choice", "asks for a tool that is not in tools")
    calls, definitions = [], Json()
    for function in functions:
        arguments = dict(function.get("parameters") or {"type": "object"})
        definitions |= arguments.pop("$defs") if isinstance(arguments.get("$defs"), dict) else {}
        properties = {"name": {"enum": [function["name"]]}, "arguments": arguments}
        calls.append({"type": "object", "properties": properties, "required": ["name", "arguments"]})
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    return msgspec.json.encode(schema | ({"maxItems": 1} if chat.one_call or chat.named_tool else {})).decode()


class Chat:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._source = read_template(services.config)
        self._model: ChatModel | None = None
        self._loading = asyncio.Lock()

    async def _chat_model(self) -> ChatModel:
        if self._model is None:
            async with self._loading:
                self._model = self._model or await asyncio.to_thread(self._load)
        return self._model

    def _load(self) -> ChatModel:
        config, pipeline = self._services.config, self._services.pipeline
        model, _ = pipeline.loaded()
        if (source := self._source or model.chat_template) is None:
            raise RouterError(f"{model.name} has no chat template: pass --chat-template")
        workers = [worker.config for worker in list(pipeline.fleet.workers.values())]
        parser = next(filter(None, (worker.tool_call_parser for worker in workers)), None)
        parsers = ReplyParsers(
            model, source, config.reply_format, parser, any(worker.reasoning_parser for worker in workers)
        )
        return ChatModel(ChatTemplate(source, model.special_tokens), parsers, config.history == "append")

    async def conversation(self, chat: ChatRequest) -> Conversation:
        model, request = await self._chat_model(), chat.request
        messages, tools = chat.messages, [] if chat.choice == "none" else chat.tools
        prefill = messages.pop()["content"] if chat.prefill else ""
        if not messages:
            raise BadParameter("messages", "is empty")
        if reserved := chat.kwargs.keys() & RESERVED_KWARGS:
            raise BadParameter("chat_template_kwargs", f"cannot set {min(reserved)}")
        if forced := chat.choice == "required":
            if any(request.params.get(name) for name in ("json_schema", "regex", "ebnf", "structural_tag")):
                raise BadParameter("tool_choice", "cannot force a call while the reply has a format of its own")
            request.params["json_schema"] = _calls_schema(chat)
        elif tools and not model.parsers.parses_calls:
            raise BadParameter(
                "tools", "cannot be honoured: this model's tool-call format is unknown; set --reply-format"
            )
        if tools or model.parsers.plain:
            request.params.setdefault("skip_special_tokens", False)  # The markers to be parsed can be special tokens.
        cache = self._services.pipeline.ledger.cache
        return Conversation(
            model, cache, messages, tools, chat.kwargs, request.session, request.adapter, prefill, forced, chat.one_call
        )

    async def run(
        self, exchange: Exchange, chat: ChatRequest, on_delta: Callable[[Delta], Awaitable[None]]
    ) -> list[tuple[Parsed, Outcome]]:
        conversation, request = await self.conversation(chat), chat.request
        request.compose, request.annotate = conversation.compose, conversation.annotate
        live: dict[int, LiveReply] = {}

        def parse(outcome: Outcome) -> Parsed:
            return conversation.parse(outcome.reply.text, outcome.reply.finish.type)

        async def sink(index: int, data: bytes, outcome: Outcome | None) -> None:
            if index not in live:
                live[index] = LiveReply(conversation.parser)
            event = decode(data, Reply)
            if outcome:
                await on_delta(Delta(index, *live[index].finish(parse(outcome)), event, parse(outcome), outcome))
            else:
                await on_delta(Delta(index, *live[index].feed(event.text), event))

        outcomes = await generate(self._services, exchange, [request], chat.n, sink)
        return [(parse(outcome), outcome) for outcome in outcomes]


async def generate(
    services: Services, exchange: Exchange, requests: list[Request], n: int, sink: Sink
) -> list[Outcome]:
    """Run requests that were translated from another protocol. `sink` gets increments, if they ask for a stream."""
    check_batch(len(requests) * n, services.config)
    for request in requests:
        convert(request.params, Params, "a sampling parameter")
        request.rid, request.deltas = request.rid or new_rid(), True
        request.routing_key = exchange.routing_key()
        # These clients have no way to take an abort, even when their prompt is ids.
        request.on_abort = "resume" if exchange.on_abort() == "auto" else exchange.on_abort()
    call = Call()
    with exchange.watching(call.abandon):
        return await services.pipeline.generate(call, requests, n, sink if requests[0].stream else None)


def token_counts(outcomes: list[Outcome], n: int) -> tuple[int, int, int]:
    """Prompt, cached and sampled tokens. The choices for one prompt count it once."""
    metas = [outcome.reply.meta_info for outcome in outcomes[::n]]
    sampled = sum(outcome.reply.meta_info.completion_tokens for outcome in outcomes)
    return sum(meta.prompt_tokens or 0 for meta in metas), sum(meta.cached_tokens or 0 for meta in metas), sampled
