"""`POST /generate`: reading SGLang's own request. `reply` writes the answer."""

from typing import Any, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from slime_router.core.errors import ErrorInStream, RouterError, WorkerError
from slime_router.core.request import MEDIA, GenerationRequest, IdsPrompt, TextPrompt, new_rid
from slime_router.core.sampling import Count, Json, Sampling
from slime_router.protocols.base import Call, DirectReply, PassThrough, Protocol, checked_sampling, with_numbers
from slime_router.protocols.sglang.body import Fields, read_body, spelled_ids, split_batch
from slime_router.protocols.sglang.reply import GenerateWriter
from slime_router.web.exchange import DONE, Exchange, ServerEvent
from slime_router.web.json_body import decode_json

T = TypeVar("T")

DIALECT = "sglang"
LONGEST_JSON_TEXT = 2**16
# With these, the worker's context is more than the prompt that we see.
HIDDEN_CONTEXT = ("input_embeds", "session_params", "positional_embed_overrides")
# Fields that begin so ask for output that cannot be joined across attempts.
UNJOINABLE = ("return_hidden_states", "return_entropy", "return_indexer_topk", "return_flat_raw",
              "custom_logit_processor")  # fmt: skip
# A worker ignores these without `return_logprob`. We always set that, and input logprobs forfeit its prefix cache.
ONLY_WITH_LOGPROBS = ("logprob_start_len", "top_logprobs_num", "token_ids_logprob")


class Generate(Protocol):
    """SGLang's own request and reply, recorded."""

    path = "/generate"
    methods = ("POST", "PUT")
    api = "SGLang"

    async def read(self, exchange: Exchange, body: bytes) -> Call | PassThrough:
        fields, text = read_body(body, self.config)
        has_hidden_context = any(_is_set(fields.get(name)) for name in HIDDEN_CONTEXT)
        if has_hidden_context and "input_embeds" in fields:
            return PassThrough("unknown_context", [], _take(fields, "model", str) or "")

        model = _take(fields, "model", str) or ""
        batch = split_batch(fields, self.config)
        items = batch or [fields]
        prompts = [_take_prompt(item, text) for item in items]
        requests = [_request(exchange, item, prompt, model) for item, prompt in zip(items, prompts, strict=True)]
        if has_hidden_context:
            return PassThrough("unknown_context", prompts, model)
        if all(request.sampling.budget == 0 for request in requests):
            return PassThrough("scoring", prompts, model)

        counts = {request.sampling.values.get("n") or 1 for request in requests}
        if len(counts) > 1:
            raise RouterError("sampling_params.n must be the same for every prompt of a batch")
        n, is_batch = counts.pop(), batch is not None
        return Call(list(map(_one_choice, requests)), n, GenerateWriter(as_list=is_batch or n > 1), is_batch=is_batch)

    def error_reply(self, error: RouterError) -> DirectReply:
        """A worker's own error is returned as it came."""
        if isinstance(error, ErrorInStream):
            return DirectReply(error.body)
        if isinstance(error, WorkerError):
            return DirectReply(error.body, error.status, error.content_type.encode())
        return super().error_reply(error)

    def error_events(self, body: bytes) -> list[ServerEvent]:
        return [ServerEvent(b" ".join(body.splitlines())), DONE]


def _is_set(raw: Raw | None) -> bool:
    if raw is None:
        return False
    return len(raw) > 5 or bytes(raw) not in (b"null", b"false", b"[]", b"{}", b'""', b"0")


def _take(fields: Fields, name: str, kind: type[T] | Any) -> T | None:
    if name not in fields:
        return None
    raw = fields.pop(name)
    # A table's cell holds an object as JSON text.
    if kind is Json and len(raw) < LONGEST_JSON_TEXT and bytes(memoryview(raw)[:1]) == b'"':
        raw = Raw(decode_json(raw, str, name).encode() or b"{}")
    return decode_json(raw, kind, name, strict=False)


def _take_prompt(fields: Fields, text: str | None) -> TextPrompt | IdsPrompt:
    """As in SGLang, ids win over text."""
    if text is None:
        text = _take(fields, "text", str)
    if "input_ids" in fields:
        return IdsPrompt(spelled_ids(fields.pop("input_ids")))
    if text is None:
        raise RouterError("the request needs text or input_ids")
    if not text:
        raise RouterError("the prompt is empty")
    return TextPrompt(text)


def _request(exchange: Exchange, fields: Fields, prompt: TextPrompt | IdsPrompt, model: str) -> GenerationRequest:
    """What is not taken out of `fields` goes to the worker as it is."""
    wants_logprobs = bool(_take(fields, "return_logprob", bool))
    if not wants_logprobs:
        for name in ONLY_WITH_LOGPROBS:
            fields.pop(name, None)
    sampling = with_numbers(_take(fields, "sampling_params", Json) or {})
    rid = _take(fields, "rid", str) or new_rid()
    session = exchange.session(_take(fields, "session_id", str | int))
    stream = bool(_take(fields, "stream", bool))
    adapter = _take(fields, "lora_path", str) or ""
    top_logprobs = _take(fields, "top_logprobs_num", int) or 0
    experts_start = None
    if _is_set(fields.get("return_routed_experts")):
        del fields["return_routed_experts"]
        experts_start = _take(fields, "routed_experts_start_len", Count) or 0
    sampling_mask = bool(_take(fields, "return_sampling_mask", bool))
    if "data_parallel_rank" in fields:  # SGLang 1.0 ignores this name.
        fields.setdefault("routed_dp_rank", fields.pop("data_parallel_rank"))
    on_abort = exchange.on_abort()
    if on_abort == "auto" and (isinstance(prompt, IdsPrompt) or any(_is_set(fields.get(name)) for name in MEDIA)):
        on_abort = "return"  # That is what a trainer sends that runs its own partial rollouts.
    return GenerationRequest(
        prompt,
        checked_sampling(sampling, "sampling_params"),
        rid=rid,
        session=session,
        on_abort=on_abort,
        stream=stream,
        adapter=adapter,
        wants_logprobs=wants_logprobs,
        sampling_mask=sampling_mask,
        top_logprobs=top_logprobs,
        experts_start=experts_start,
        routing_key=exchange.routing_key(),
        dialect=DIALECT,
        extras={name: raw.copy() for name, raw in fields.items()},  # Each was a view of the whole body.
        picks_rank="routed_dp_rank" in fields,
        joinable=not any(name.startswith(UNJOINABLE) and _is_set(raw) for name, raw in fields.items()),
        caller=exchange.caller(model),
    )


def _one_choice(request: GenerationRequest) -> GenerationRequest:
    values = request.sampling.values
    if "n" not in values:
        return request
    return replace(request, sampling=Sampling({name: value for name, value in values.items() if name != "n"}))
