"""What OpenAI's chat completions and completions share: sampling fields, errors, logprobs and usage."""

import time
from abc import abstractmethod
from collections import Counter
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from slime_router.core.errors import BadParameter, RouterError, is_overflow
from slime_router.core.reply import TOP_LOGPROBS
from slime_router.core.request import GenerationRequest, Prompt, new_rid
from slime_router.core.sampling import Count, Json, Sampling
from slime_router.generate.output import Output
from slime_router.protocols.base import Protocol, Writer, checked_sampling, new_id
from slime_router.protocols.chat import Replay, Usage, abort_mode
from slime_router.protocols.openai.token_fields import StructuredOutputs, prompt_ids, prompt_logprobs
from slime_router.web.exchange import DONE, Exchange, ServerEvent

# These have the same names among our sampling parameters.
SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "stop", "logit_bias", "top_k", "min_p",
            "repetition_penalty", "stop_token_ids", "stop_regex", "ignore_eos", "no_stop_trim", "skip_special_tokens",
            "regex", "ebnf", "json_schema", "custom_params", "stream_interval")  # fmt: skip
RENAMED = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}
EXTRAS = ("extra_key", "cache_salt", "priority", "custom_logit_processor")
# They tell a provider how to bill, store or cache a call, and do not change the reply.
IGNORED = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
           "prompt_cache_retention")  # fmt: skip
MAX_PROMPT_LOGPROBS = 1024


class StreamOptions(Struct):
    include_usage: bool | None = False


class OpenAIBody(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1)] | None = 1
    max_tokens: Count | None = None
    response_format: Json | None = None
    lora_path: str | None = None
    rid: str | None = None
    session_id: str | int | None = None
    # vLLM's token dialect.
    return_token_ids: bool | None = False
    return_tokens_as_token_ids: bool | None = False
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_PROMPT_LOGPROBS)] | None = None
    structured_outputs: StructuredOutputs | None = None

    @property
    def wants_ids(self) -> bool:
        return bool(self.return_token_ids or self.return_tokens_as_token_ids)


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
        body: OpenAIBody,
        prompt: Prompt,
        sampling: Sampling,
        top_logprobs: int | None,
    ) -> GenerationRequest:
        """`top_logprobs` is None if the client wants no logprobs at all."""
        replay = Replay.of(content)
        self.unknown_fields.check(content, {*body.__struct_fields__, *SAMPLING, *RENAMED, *EXTRAS, *IGNORED})
        extras = {name: content[name] for name in EXTRAS if content.get(name) is not None}
        if body.prompt_logprobs is not None and body.stream:
            raise BadParameter("prompt_logprobs", "cannot be streamed")
        caller = exchange.caller(body.model)
        # vLLM scores only while it samples, so such a client asks for one token that it has no use for.
        is_scoring = body.prompt_logprobs is not None and sampling.budget == 1 and not caller.is_agent
        return GenerationRequest(
            prompt,
            sampling,
            rid=body.rid or new_rid(),
            session="" if is_scoring else exchange.session(body.session_id),
            on_abort=abort_mode(exchange, takes_aborts=body.wants_ids and not is_scoring),
            takes_aborts=body.wants_ids,
            prompt_logprobs=body.prompt_logprobs,
            is_scoring=is_scoring,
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
            caller=caller,
        )

    def head(self, body: OpenAIBody, id_prefix: str, kind: str) -> Json:
        """The fields that a reply and each of its events begin with."""
        model = body.model or self.pipeline.served.names[0]
        return {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": model}


def read_sampling(content: Json, body: OpenAIBody, max_tokens: int | None) -> Sampling:
    values = {RENAMED.get(name, name): content[name] for name in (*SAMPLING, *RENAMED) if content.get(name) is not None}
    values["max_new_tokens"] = max_tokens
    if values.get("top_k") == 0:  # vLLM's way to turn it off.
        values["top_k"] = -1
    if body.structured_outputs:
        values |= body.structured_outputs.grammars()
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
    def __init__(self, head: Json, body: OpenAIBody, top_logprobs: int | None) -> None:
        self._top_logprobs = top_logprobs  # A session may have had more recorded.
        self._head = head
        self._n = body.n or 1
        self._returns_ids = body.return_token_ids
        self._names_by_id = body.return_tokens_as_token_ids
        self._ids_sent: dict[int, int] = {}
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._logprobs_sent: Counter[int] = Counter()

    @abstractmethod
    def whole_choice(self, index: int, output: Output) -> Json: ...

    @abstractmethod
    def streamed_choice(self, index: int, output: Output) -> Json | None:
        """None if there is nothing new."""

    def reply(self, outputs: list[Output]) -> bytes:
        choices = [self.whole_choice(index, output) for index, output in enumerate(outputs)]
        return msgspec.json.encode(
            self._head | self.of_call(outputs[0]) | {"choices": choices, "usage": self._usage(outputs)}
        )

    def of_call(self, output: Output) -> Json:
        """Further fields of the reply, or of the first event of a choice."""
        return {}

    def of_prompt(self, output: Output) -> Json:
        """What the client has asked to know of its prompt."""
        fields: Json = {}
        if self._returns_ids:
            fields["prompt_token_ids"] = prompt_ids(output)
        if output.request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(output)
        return fields

    def new_ids(self, index: int, output: Output) -> Json:
        """The field of a choice that has the tokens which it has not had yet."""
        sent, self._ids_sent[index] = self._ids_sent.get(index, 0), len(output.ids)
        return {"token_ids": output.ids[sent:]} if self._returns_ids else {}

    def has_begun(self, index: int) -> bool:
        return index in self._ids_sent

    def events(self, index: int, output: Output) -> list[ServerEvent]:
        head = self._head if self.has_begun(index) else self._head | self.of_call(output)
        choice = self.streamed_choice(index, output)
        if choice is None:
            return []
        return [ServerEvent(msgspec.json.encode(head | {"choices": [choice]}))]

    def keep_alive(self) -> list[ServerEvent]:
        return [ServerEvent(b"")]

    def last_events(self, outputs: list[Output]) -> list[ServerEvent]:
        if not self._streams_usage:
            return [DONE]
        return [ServerEvent(msgspec.json.encode(self._head | {"choices": [], "usage": self._usage(outputs)})), DONE]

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
        top = output.whole_column(TOP_LOGPROBS)
        entries = []
        for at in range(self._logprobs_sent[index], len(output.ids)):
            alternatives = top[at][: self._top_logprobs or 0] if top else []
            entry = self.described(output, output.logprobs[at], output.ids[at])
            entry["top_logprobs"] = [self.described(output, *alternative) for alternative in alternatives]
            entries.append(entry)
        self._logprobs_sent[index] = len(output.ids)
        return entries

    def described(self, output: Output, logprob: float | None, token: int | None) -> Json:
        piece = b"" if token is None else output.model.encoder.vocabulary.piece(token)
        name = f"token_id:{token}" if self._names_by_id else piece.decode(errors="replace")
        return {"token": name, "logprob": logprob, "bytes": list(piece)}
