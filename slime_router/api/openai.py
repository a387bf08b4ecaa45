"""OpenAI's chat completions, completions and models."""

import json
import time
from typing import Any

import msgspec
from fastapi import APIRouter, Response

from radix.spelling import spell_ids
from slime_router.api import proxy
from slime_router.api.chat import (
    BadParameter,
    Chat,
    Delta,
    Json,
    adapter_in,
    generate,
    new_id,
    token_counts,
    use_adapter,
)
from slime_router.api.generate import pass_through
from slime_router.api.http import Exchange, Handover, convert, json_response, with_whole_numbers
from slime_router.api.openai_requests import Body, ChatBody, CompletionBody, read_chat, read_completion
from slime_router.api.services import Services
from slime_router.rollout.execute import Outcome
from slime_router.rollout.reply import Logprob, Reply, decode
from slime_router.rollout.request import Request
from slime_router.text.parser import Parsed


def _finish_reason(outcome: Outcome, parsed: Parsed | None = None) -> str:
    kind = outcome.reply.finish.type
    return "tool_calls" if kind == "stop" and parsed and parsed.calls else kind


def _tool_calls(parsed: Parsed) -> list[Json]:
    return [
        {
            "id": new_id("call_"),
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)},
        }
        for call in parsed.calls
    ]


def _usage(outcomes: list[Outcome], n: int) -> Json:
    prompt, cached, sampled = token_counts(outcomes, n)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": sampled,
        "total_tokens": prompt + sampled,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


class OpenAIRoutes:
    def __init__(self, services: Services, chat: Chat) -> None:
        self._services, self._chat = services, chat
        routes = self.routes = APIRouter(prefix="/v1", tags=["OpenAI"])
        routes.get("/models")(self.models)
        routes.post("/chat/completions")(self.chat_completions)
        routes.post("/completions")(self.completions)

    def _model_name(self) -> str:
        pipeline = self._services.pipeline
        served = (worker.config.served_model_name for worker in pipeline.fleet.workers.values())
        return next(filter(None, served), None) or pipeline.loaded()[0].name

    async def models(self) -> Response:
        """The one model that the router serves. Requests may call it by any name."""
        model = {"id": self._model_name(), "object": "model", "created": 0, "owned_by": "slime-router"}
        return json_response({"object": "list", "data": [model]})

    async def chat_completions(self) -> Response:
        return Handover(self._services.config, self._chat_completion)

    async def completions(self) -> Response:
        return Handover(self._services.config, self._completion)

    def _head(self, body: Body, prefix: str, kind: str) -> Json:
        return {
            "id": new_id(prefix),
            "object": kind,
            "created": int(time.time()),
            "model": body.model or self._model_name(),
        }

    def _logprobs(self, event: Reply) -> list[Json]:
        vocabulary = self._services.pipeline.ledger.cache.vocabulary

        def described(entry: Logprob) -> Json:
            piece = b"" if entry.token is None else vocabulary.piece(entry.token)
            return {"token": piece.decode(errors="replace"), "logprob": entry.value, "bytes": list(piece)}

        entries = event.meta_info.output_token_logprobs or []
        tops = event.meta_info.output_top_logprobs or [None] * len(entries)
        return [
            described(entry) | {"top_logprobs": list(map(described, top or ()))}
            for entry, top in zip(entries, tops, strict=False)
            if entry
        ]

    async def _conclude(
        self, exchange: Exchange, body: Body, head: Json, choices: list[Json], outcomes: list[Outcome]
    ) -> None:
        usage = _usage(outcomes, body.n or 1)
        if not body.stream:
            return await exchange.reply(msgspec.json.encode(head | {"choices": choices, "usage": usage}))
        if body.stream_options and body.stream_options.include_usage:
            await exchange.event(msgspec.json.encode(head | {"choices": [], "usage": usage}))
        await exchange.end_events()

    async def _chat_completion(self, exchange: Exchange) -> None:
        raw = await exchange.body()
        await self._services.pipeline.pacer.before(len(raw))
        content = with_whole_numbers(exchange.parse(raw, Json))
        if (ids := content.get("input_ids")) is not None:
            if not isinstance(ids, list) or not ids:
                raise BadParameter("input_ids", "must be a list of token ids, and not empty")
            return await pass_through(self._services, exchange, raw, [Request(ids=spell_ids(ids))], "passed_through")
        body = convert(content, ChatBody)
        session = exchange.session(body.session_id)
        if await proxy.to_owner(self._services, exchange, session, raw):
            return None
        head = self._head(body, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion")
        begun: set[int] = set()

        async def on_delta(news: Delta) -> None:
            delta: Json = {} if news.index in begun else {"role": "assistant", "content": ""}
            begun.add(news.index)
            delta |= {
                key: text for key, text in (("reasoning_content", news.reasoning), ("content", news.content)) if text
            }
            if news.parsed and news.parsed.calls:
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(_tool_calls(news.parsed))]
            logprobs = {"content": self._logprobs(news.event)} if body.logprobs else None
            if delta or logprobs or news.outcome:
                finish = _finish_reason(news.outcome, news.parsed) if news.outcome else None
                choice = {"index": news.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
                await exchange.event(msgspec.json.encode(head | {"choices": [choice]}))

        chat = read_chat(content, body, session)
        use_adapter(chat.request, adapter_in(body.model, self._services))
        results = await self._chat.run(exchange, chat, on_delta)
        choices = []
        for index, (parsed, outcome) in enumerate([] if body.stream else results):
            message: Json = {"role": "assistant", "content": parsed.content or (None if parsed.calls else "")}
            message |= {"reasoning_content": parsed.reasoning} if parsed.reasoning else {}
            message |= {"tool_calls": _tool_calls(parsed)} if parsed.calls else {}
            logprobs = {"content": self._logprobs(decode(outcome.body, Reply))} if body.logprobs else None
            choices.append(
                {
                    "index": index,
                    "message": message,
                    "logprobs": logprobs,
                    "finish_reason": _finish_reason(outcome, parsed),
                }
            )
        await self._conclude(exchange, body, head, choices, [outcome for _, outcome in results])

    async def _completion(self, exchange: Exchange) -> None:
        raw = await exchange.body()
        await self._services.pipeline.pacer.before(len(raw))
        content = with_whole_numbers(exchange.parse(raw, Json))
        body = convert(content, CompletionBody)
        session = exchange.session(body.session_id)
        if await proxy.to_owner(self._services, exchange, session, raw):
            return
        head = self._head(body, "cmpl-", "text_completion")
        offsets: dict[int, int] = {}

        def choice(index: int, data: bytes, outcome: Outcome | None) -> Json:
            event = decode(data, Reply)
            logprobs: dict[str, list[Any]] | None = None
            if body.logprobs is not None:
                logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
                for entry in self._logprobs(event):
                    tops = {top["token"]: top["logprob"] for top in entry["top_logprobs"]}
                    for column, value in zip(
                        logprobs.values(), (entry["token"], entry["logprob"], tops, offsets.get(index, 0)), strict=True
                    ):
                        column.append(value)
                    offsets[index] = offsets.get(index, 0) + len(entry["token"])
            finish = _finish_reason(outcome) if outcome else None
            return {"index": index, "text": event.text, "logprobs": logprobs, "finish_reason": finish}

        async def sink(index: int, data: bytes, outcome: Outcome | None) -> None:
            await exchange.event(msgspec.json.encode(head | {"choices": [choice(index, data, outcome)]}))

        requests = read_completion(content, body, session)
        for request in requests:
            use_adapter(request, adapter_in(body.model, self._services))
        outcomes = await generate(self._services, exchange, requests, body.n or 1, sink)
        choices = (
            [] if body.stream else [choice(index, outcome.body, outcome) for index, outcome in enumerate(outcomes)]
        )
        await self._conclude(exchange, body, head, choices, outcomes)
