"""What OpenAI's chat completions and completions share: sampling fields, errors, logprobs and usage."""

import time
from abc import abstractmethod
from collections import Counter
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from radix.spelling import Vocabulary
from slime_router.errors import BadParameter, RouterError, is_overflow
from slime_router.generate.output import TOP_LOGPROBS, Output
from slime_router.generation import Count, GenerationRequest, Json, Prompt, Sampling, new_rid
from slime_router.protocols.base import Protocol, Writer, checked_sampling, new_id
from slime_router.protocols.chat import Replay, Usage, abort_mode
from slime_router.web.exchange import DONE, Event, Exchange

# These have the same names among our sampling parameters.
SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "stop", "logit_bias", "top_k", "min_p",
            "repetition_penalty", "stop_token_ids", "stop_regex", "ignore_eos", "no_stop_trim", "skip_special_tokens",
            "regex", "ebnf", "json_schema", "custom_params", "stream_interval")  # fmt: skip
RENAMED = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}
EXTRAS = ("extra_key", "cache_salt", "priority", "custom_logit_processor")
# They tell a provider how to bill, store or cache a call, and do not change the reply.
IGNORED = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
           "prompt_cache_retention")  # fmt: skip


class StreamOptions(Struct):
    include_usage: bool | None = False


class Body(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1)] | None = 1
    max_tokens: Count | None = None
    response_format: Json | None = None
    lora_path: str | None = None
    rid: str | None = None
    session_id: str | int | None = None


class OpenAIProtocol(Protocol):
    api = "OpenAI"

    @staticmethod
    def error_body(error: RouterError) -> bytes:
        param = error.param if isinstance(error, BadParameter) else None
        code = "context_length_exceeded" if is_overflow(error) else None
        return msgspec.json.encode({"error": {"message": str(error), "type": error.type, "param": param, "code": code}})

    async def request(
        self,
        exchange: Exchange,
        content: Json,
        body: Body,
        prompt: Prompt,
        sampling: Sampling,
        top_logprobs: int | None,
    ) -> GenerationRequest:
        """`top_logprobs` is None if the client wants no logprobs at all."""
        replay = Replay.of(content)
        self.unknown_fields.check(content, {*body.__struct_fields__, *SAMPLING, *RENAMED, *EXTRAS, *IGNORED})
        extras = {name: content[name] for name in EXTRAS if content.get(name) is not None}
        return GenerationRequest(
            prompt,
            sampling,
            rid=body.rid or new_rid(),
            session=exchange.session(body.session_id),
            on_abort=abort_mode(exchange),
            stream=bool(body.stream),
            # As in SGLang, an adapter in the model's name wins.
            adapter=await self.pipeline.served.adapter_in(body.model) or body.lora_path or "",
            wants_logprobs=top_logprobs is not None,
            top_logprobs=top_logprobs or 0,
            sampling_mask=replay.return_sampling_mask,
            experts_start=replay.experts_start,
            routing_key=exchange.routing_key(),
            extras=extras,
            joinable="custom_logit_processor" not in extras,
            fits_context=True,
            is_retry=exchange.is_retry(),
            caller=exchange.caller(body.model),
        )

    def head(self, body: Body, id_prefix: str, kind: str) -> Json:
        """The fields that a reply and each of its events begin with."""
        model = body.model or self.pipeline.served.names[0]
        return {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": model}


def read_sampling(content: Json, body: Body, max_tokens: int | None) -> Sampling:
    values = {RENAMED.get(name, name): content[name] for name in (*SAMPLING, *RENAMED) if content.get(name) is not None}
    values["max_new_tokens"] = max_tokens
    if body.response_format and body.response_format.get("type") != "text":
        values["json_schema"] = _schema(body.response_format)
    return checked_sampling(values, "a sampling parameter")


def _schema(response_format: Json) -> str:
    match response_format:
        case {"type": "json_object"}:
            return '{"type":"object"}'
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return msgspec.json.encode(schema).decode()
    raise BadParameter("response_format", "must be text, json_object, or json_schema with a schema")


class OpenAIWriter(Writer):
    def __init__(self, head: Json, body: Body, top_logprobs: int | None) -> None:
        self._top_logprobs = top_logprobs  # A session may have had more recorded.
        self._head = head
        self._n = body.n or 1
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._logprobs_sent: Counter[int] = Counter()

    @abstractmethod
    def whole_choice(self, index: int, output: Output) -> Json: ...

    @abstractmethod
    def streamed_choice(self, index: int, output: Output) -> Json | None:
        """None if there is nothing new."""

    def reply(self, outputs: list[Output]) -> bytes:
        choices = [self.whole_choice(index, output) for index, output in enumerate(outputs)]
        return msgspec.json.encode(self._head | {"choices": choices, "usage": self._usage(outputs)})

    def events(self, index: int, output: Output) -> list[Event]:
        choice = self.streamed_choice(index, output)
        if choice is None:
            return []
        return [Event(msgspec.json.encode(self._head | {"choices": [choice]}))]

    def keep_alive(self) -> list[Event]:
        return [Event(b"")]

    def last_events(self, outputs: list[Output]) -> list[Event]:
        if not self._streams_usage:
            return [DONE]
        return [Event(msgspec.json.encode(self._head | {"choices": [], "usage": self._usage(outputs)})), DONE]

    def _usage(self, outputs: list[Output]) -> Json:
        usage = Usage.of(outputs, self._n)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.sampled,
            "total_tokens": usage.prompt + usage.sampled,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }

    def new_logprobs(self, index: int, output: Output) -> list[Json]:
        """An entry for each token that has had none yet."""
        vocabulary, top = output.model.encoder.vocabulary, output.whole_column(TOP_LOGPROBS)
        entries = []
        for at in range(self._logprobs_sent[index], len(output.ids)):
            alternatives = top[at][: self._top_logprobs or 0] if top else []
            entry = _described(vocabulary, output.logprobs[at], output.ids[at])
            entry["top_logprobs"] = [_described(vocabulary, *alternative) for alternative in alternatives]
            entries.append(entry)
        self._logprobs_sent[index] = len(output.ids)
        return entries


def _described(vocabulary: Vocabulary, logprob: float | None, token: int | None) -> Json:
    piece = b"" if token is None else vocabulary.piece(token)
    return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}
