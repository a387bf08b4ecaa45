"""vLLM, from 0.24 on, through its token route.

`vllm_replies` reads what it sends back, `vllm_info` what it says of itself. `vllm_control` has fleet control.
"""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from slime_router.core.errors import Paused, Refused, Unreachable, Unsupported, WorkerError
from slime_router.core.reply import Chunk
from slime_router.core.request import FEATURES, MEDIA, PROBE_PREFIX, SALTS, GenerationRequest, WorkerRequest, new_rid
from slime_router.core.sampling import Json
from slime_router.engines import orders, vllm_control, vllm_info
from slime_router.engines.base import (
    ABORT_SECONDS,
    TOKENIZE_SECONDS,
    Control,
    Engine,
    Load,
    Network,
    ProxiedState,
    RuntimeConfig,
    WorkerStatus,
    spliced_experts,
    with_ids,
)
from slime_router.engines.gate import Ticket
from slime_router.engines.gated import GATE_ROUTES, Gated
from slime_router.engines.openai_style import (
    BUSY,
    adapters_in,
    as_prefill,
    card_of,
    expect_ok,
    model_cards,
    read_stream,
    sampling_fields,
)
from slime_router.engines.sampling import FullSampling, full_sampling
from slime_router.engines.vllm_info import ROUTE
from slime_router.engines.vllm_replies import ABORTED, Reply, chunk_of, reply_kind
from slime_router.web.client import HttpAnswer
from slime_router.web.connection import ConnectionPool
from slime_router.web.json_body import decode_reply
from slime_router.web.reading import read_body

# It puts this before a request's id, and aborts only by the whole.
ID_PREFIX = "generate-tokens-"
RANK_HEADER = "X-data-parallel-rank"
LOWEST_TEMPERATURE = 0.01  # It would raise a lower one to this.
PAUSE_POLL_SECONDS = 0.1
GRAMMARS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar", "structural_tag": "structural_tag"}


class VLLM(Gated):
    """Before 0.33, and outside its development mode, it has no version. The router then keeps that and its pause."""

    name = "vllm"
    title = "vLLM"
    scores_prompts = True
    takes_salt = True
    has_abort_all = True

    def __init__(self, address: str, network: Network) -> None:
        super().__init__(address, network)
        self._endpoint = ConnectionPool(address + ROUTE, network.headers)
        self._has_version = True
        self._was_paused = False
        self._paused_for_transfer = False
        self._finds_stops = True  # A `--tokens-only` server cannot.

    @property
    def kv_tokens(self) -> int:
        return super().kv_tokens // self.config.ranks

    @property
    def _takes_aborts(self) -> bool:
        """Of several API processes, an abort reaches only one. Closing the connection always ends a request."""
        return self._has_version and bool(self.config.extras.get("has_one_front"))

    async def close(self) -> None:
        await super().close()
        self._endpoint.close()

    def sampling_of(self, request: WorkerRequest) -> FullSampling:
        return full_sampling(request, self.title, lacks=(), extras=(*SALTS, *MEDIA, FEATURES, "priority"), scores=True)

    async def sample(
        self, request: WorkerRequest, sampling: FullSampling, prefill: Engine | None, ticket: Ticket
    ) -> AsyncGenerator[Chunk]:
        self._require_flags(request)
        fields, prompt_experts = _fields(request, sampling), None
        if sampling.stop and not self._finds_stops:
            fields["sampling_params"]["stop"] = []
            fields["stream"] = True  # So that the router sees the stop string in time.
        if not self._takes_aborts and request.generation.prompt_logprobs is None and not request.generation.media:
            fields["stream"] = True  # So that an abort keeps what was sampled. A stream has nothing of the prompt.
        worker = self
        if isinstance(prefill, VLLM) and sampling.max_new_tokens == 1:
            worker = prefill
        elif isinstance(prefill, VLLM):
            # The decode worker samples the first token again. Were that a second, independent draw, the reply would
            # get two chances to end at once. With the one seed it is the same draw.
            with as_prefill():
                first = await prefill._read_prompt(request, fields, ticket)
            request.on_prefilled()
            chunk = chunk_of([first], request)
            if chunk.finish and chunk.finish.type == "abort":
                chunk = chunk_of([ABORTED], request)
            if chunk.finish and chunk.finish.type != "length":
                if not self._has_version:
                    chunk.version = chunk.spans = None
                yield chunk
                return
            fields["kv_transfer_params"] = first.kv_transfer_params
            prompt_experts = chunk.experts
            request = replace(request, rank=None)  # That was the prefill worker's.
        async with aclosing(worker._replies(request, fields, ticket)) as batches:
            async for replies in batches:
                chunk = chunk_of(replies, request)
                if not self._has_version:
                    chunk.version = chunk.spans = None
                if chunk.experts and prompt_experts is not None:
                    chunk.experts = spliced_experts(prompt_experts, chunk.experts)
                yield chunk

    def _require_flags(self, request: WorkerRequest) -> None:
        if request.generation.sampling_mask and self.config.returns_sampling_mask is False:
            raise Unsupported("return_sampling_mask", "needs a vLLM worker with --return-sampling-mask")
        if request.experts_start is not None and self.config.returns_routed_experts is False:
            raise Unsupported("return_routed_experts", "needs a vLLM worker with --enable-return-routed-experts")
        if self.config.is_older_than("0.33") and any(name in request.generation.extras for name in MEDIA):
            raise Unsupported("image_data", "needs a worker with vLLM 0.33 or later: an older one would ignore it")

    async def _read_prompt(self, request: WorkerRequest, fields: Json, ticket: Ticket) -> Reply[Any]:
        params = fields["sampling_params"]
        one_token = params | {"max_tokens": 1, "min_tokens": min(params["min_tokens"], 1)}
        changed = {"sampling_params": one_token, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
        [[reply]] = [replies async for replies in self._replies(request, fields | changed, ticket)]
        return reply

    async def _replies(self, request: WorkerRequest, fields: Json, ticket: Ticket) -> AsyncGenerator[list[Reply[Any]]]:
        """The reply, or a stream's events as they arrive."""
        if fields["stream"]:
            fields = fields | {"stream_options": {"include_usage": True}}
        kind = reply_kind(request)
        headers = {RANK_HEADER: str(request.rank)} if request.rank is not None else {}
        try:
            with await self._endpoint.connect() as connection, ticket.stopped_by(connection.close):
                connection.send(self._endpoint.request(*with_ids(fields, "token_ids", request.ids), headers=headers))
                await expect_ok(connection)
                if fields["stream"]:
                    async for events in read_stream(connection, kind):
                        yield events
                    return
                body = await read_body(connection.read)
        except WorkerError as error:
            if error.status != BUSY or "paused" not in str(error):
                raise
            self._was_paused = True
            raise Paused(error.status, error.body) from None
        await self.network.pacer.step(len(body))
        yield [decode_reply(body, kind)]

    async def wait_until_running(self) -> None:
        await super().wait_until_running()
        while await self._may_be_paused():  # noqa: ASYNC110
            await asyncio.sleep(PAUSE_POLL_SECONDS)

    async def _may_be_paused(self) -> bool:
        try:
            return await vllm_control.is_paused(self)
        except Unreachable as error:
            if isinstance(error, Refused) or not self._was_paused:
                raise
            return True  # It does not answer that while it loads weights.

    async def abort(self, rid: str | None) -> HttpAnswer:
        if not self._takes_aborts:
            return await super().abort(rid)
        if rid is None:
            return await self.post("/abort_requests", {}, ABORT_SECONDS, admin=True)
        body = {"request_ids": [ID_PREFIX + rid]}
        return await self.post("/inference/v1/abort_requests", body, ABORT_SECONDS, admin=True)

    async def control(self, control: Control) -> HttpAnswer:
        self._was_paused |= control.path in ("/update_weights_from_disk", "/start_weight_update")  # They pause it.
        if control.path in GATE_ROUTES and not self._has_version:
            return await super().control(control)
        if control.path == "/start_weight_update" and not await vllm_control.is_paused(self):
            return await self._start_transfer(control)
        if control.path == "/finish_weight_update":
            answer = await self.pass_on(control)
            if answer.status == 200:
                self.follow(control)  # Before it samples again.
                await self._end_own_pause(control.seconds)
            return answer
        if control.path == "/update_weight_version":
            order = orders.read(control, orders.NewVersion)
            await self._set_version(str(order.new_version), control.seconds)
            # SGLang's aborts what is running. After the change, so that a look at the version explains the abort.
            if order.abort_all_requests and not await vllm_control.is_paused(self):
                await self.abort(None)
            return orders.DONE
        if control.path == "/update_weights_from_disk":
            return await self._load_weights(orders.read(control, orders.FromDisk), control.seconds)
        return await vllm_control.translate(self, control)

    async def _set_version(self, version: str, seconds: float) -> None:
        if self._has_version:
            await vllm_control.call(self, "/update_weight_version", {"new_version": version}, seconds)
        else:
            self.gate.version = version

    async def _load_weights(self, order: orders.FromDisk, seconds: float) -> HttpAnswer:
        async with vllm_control.loading_weights(self, order, seconds):
            if order.weight_version is not None:
                await self._set_version(str(order.weight_version), seconds)
        return orders.DONE

    def follow(self, control: Control) -> None:
        if not self._has_version:
            super().follow(control)
            self.gate.version = orders.version_in(control) or self.gate.version

    def proxied_state(self) -> ProxiedState | None:
        return None if self._has_version else super().proxied_state()

    async def _start_transfer(self, control: Control) -> HttpAnswer:
        """vLLM would go on sampling from weights that are half replaced."""
        await vllm_control.call(self, "/pause?mode=abort&clear_cache=false", None, control.seconds)
        self._paused_for_transfer = True
        answer = await self.pass_on(control)
        if answer.status != 200:
            await self._end_own_pause(control.seconds)
        return answer

    async def _end_own_pause(self, seconds: float) -> None:
        if self._paused_for_transfer:
            await vllm_control.call(self, "/resume", None, seconds)
            self._paused_for_transfer = False

    async def status(self) -> WorkerStatus:
        cards = await model_cards(self)
        card_of("vllm", cards)
        health = await self.get("/health")
        if health.status != 200:
            raise Unreachable(f"/health answered {health.status}")
        try:
            # In this order, so that a version which was set during a pause is known by the time the pause has ended.
            self._was_paused = await vllm_control.is_paused(self)
            version = await vllm_control.version(self)
        except Unreachable:
            if not self._was_paused:
                raise
            return WorkerStatus(None, paused=True)  # These two routes wait for as long as it is loading weights.
        self._has_version = version is not None
        self.streams_versions = not self._has_version
        status = WorkerStatus(version, False) if self._has_version else self.kept_status()
        return WorkerStatus(status.version, status.paused or self._was_paused, adapters_in(cards))

    async def read_config(self) -> RuntimeConfig:
        self._finds_stops = await vllm_info.finds_stops(self)
        return await vllm_info.read_config(self)

    async def load(self) -> Load | None:
        return await vllm_info.load(self)

    async def tokenize(self, text: str) -> list[int] | None:
        answer = await self.post("/tokenize", {"prompt": text}, TOKENIZE_SECONDS)
        if answer.status != 200:
            return None
        return decode_reply(answer.body, Json).get("tokens")

    async def detokenize(self, ids: Sequence[int]) -> str:
        return str((await self.ask("/detokenize", {"tokens": ids}))["prompt"])

    async def score(self, ids: Sequence[int], adapter: str | None) -> list[float]:
        params = {"max_tokens": 1, "prompt_logprobs": 0, "top_k": 1}
        body = {"token_ids": ids, "sampling_params": params, "model": adapter, "request_id": new_rid(PROBE_PREFIX)}
        reply = await self.ask(ROUTE, body)
        scored = zip(ids[1:], reply["prompt_logprobs"][1:], strict=True)
        return [candidates[str(token)]["logprob"] for token, candidates in scored]


def _fields(request: WorkerRequest, sampling: FullSampling) -> Json:
    if 0 < sampling.temperature < LOWEST_TEMPERATURE:
        raise Unsupported("temperature", f"must be 0 or at least {LOWEST_TEMPERATURE} for a vLLM worker")
    generation = request.generation
    params = sampling_fields(request, sampling) | {
        "logprobs": generation.top_logprobs,
        # We take no text from it. With these, it looks for stop strings in the same text as SGLang does.
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
    if sampling.stream_interval:
        params["stream_interval"] = sampling.stream_interval
    if request.experts_start is not None:
        params["routed_experts_prompt_start"] = request.experts_start
    if generation.prompt_logprobs is not None and not request.resumed:
        params["prompt_logprobs"] = generation.prompt_logprobs
    for ours, theirs in GRAMMARS.items():
        if getattr(sampling, ours):
            params["structured_outputs"] = {theirs: getattr(sampling, ours)}
    fields: Json = {"request_id": request.rid, "sampling_params": params, "stream": request.stream}
    if generation.adapter:
        fields["model"] = generation.adapter
    salt = generation.own_salt or request.salt.encode()
    if salt:
        fields["cache_salt"] = hashlib.sha256(salt).hexdigest()
    fields |= {name: generation.extras[name] for name in (FEATURES, "priority") if name in generation.extras}
    if generation.media:
        fields |= {"content_parts": _content_parts(generation) or None, "return_token_ids": True}
    return fields


def _content_parts(generation: GenerationRequest) -> list[Json]:
    parts = []
    for name in MEDIA:
        urls = generation.media_urls(name)
        if None in urls:
            raise Unsupported(name, "must be URLs or base64 for a vLLM worker")
        parts += [{"type": name.replace("_data", "_url"), "url": url} for url in urls]
    return parts
