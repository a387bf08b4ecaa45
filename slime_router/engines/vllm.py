"""vLLM, from 0.33 on, through its token route.

`vllm_replies` reads what it sends back, `vllm_info` what it says of itself. `vllm_control` has fleet control.
"""

import asyncio
import hashlib
import random
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from slime_router.engines import orders, vllm_control, vllm_info
from slime_router.engines.base import (
    ABORT_SECONDS,
    TOKENIZE_SECONDS,
    Control,
    Engine,
    Load,
    Network,
    RuntimeConfig,
    Status,
    with_ids,
)
from slime_router.engines.gate import Gate
from slime_router.engines.openai_style import BUSY, as_prefill, expect_ok, read_stream, sampling_fields, served_model
from slime_router.engines.sampling import FullSampling, full_sampling
from slime_router.engines.vllm_info import ROUTE
from slime_router.engines.vllm_replies import ABORTED, Reply, chunk_of, reply_kind
from slime_router.errors import Unreachable, Unsupported, WorkerError
from slime_router.generation import Chunk, Json, WorkerRequest
from slime_router.web.client import Answer
from slime_router.web.connection import Endpoint
from slime_router.web.json_body import decode_reply
from slime_router.web.reading import read_body

# It puts this before a request's id, and aborts only by the whole.
ID_PREFIX = "generate-tokens-"
LOWEST_TEMPERATURE = 0.01  # It would raise a lower one to this.
PAUSE_POLL_SECONDS = 0.1
SALTS = ("cache_salt", "extra_key")
GRAMMARS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar", "structural_tag": "structural_tag"}


class VLLM(Engine):
    name = "vllm"
    title = "vLLM"
    streams_versions = False

    def __init__(self, address: str, network: Network) -> None:
        super().__init__(address, network)
        self._endpoint = Endpoint(address + ROUTE, network.headers)
        self._gate = Gate()  # While it is paused it refuses requests, so they wait here.
        self._was_paused = False
        self._finds_stops = True  # A `--tokens-only` server cannot.

    @property
    def kv_tokens(self) -> int:
        return super().kv_tokens // self.config.ranks

    async def close(self) -> None:
        self._endpoint.close()

    async def generate(self, request: WorkerRequest, prefill: Engine | None) -> AsyncGenerator[Chunk]:
        sampling = full_sampling(request, self.title, lacks=(), extras=SALTS)
        fields = _fields(request, sampling)
        if sampling.stop and not self._finds_stops:
            fields["sampling_params"]["stop"] = []
            fields["stream"] = True  # So that the router sees the stop string in time.
        worker = self
        if isinstance(prefill, VLLM) and sampling.max_new_tokens == 1:
            worker = prefill
        elif isinstance(prefill, VLLM):
            # The decode worker samples the first token again. Were that a second, independent draw, the reply would
            # get two chances to end at once. With one seed it is the same draw.
            if fields["sampling_params"]["seed"] is None:
                fields["sampling_params"]["seed"] = random.getrandbits(62)
            with as_prefill():
                first = await prefill._read_prompt(request, fields)
            chunk = chunk_of([first], request)
            if chunk.finish and chunk.finish.type == "abort":
                chunk = chunk_of([ABORTED], request)
            if chunk.finish and chunk.finish.type != "length":
                yield chunk
                return
            fields["kv_transfer_params"] = first.kv_transfer_params
        async with aclosing(worker._replies(request, fields)) as batches:
            async for replies in batches:
                yield chunk_of(replies, request)

    async def _read_prompt(self, request: WorkerRequest, fields: Json) -> Reply[Any]:
        params = fields["sampling_params"]
        one_token = params | {"max_tokens": 1, "min_tokens": min(params["min_tokens"], 1)}
        changed = {"sampling_params": one_token, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
        [[reply]] = [replies async for replies in self._replies(request, fields | changed)]
        return reply

    async def _replies(self, request: WorkerRequest, fields: Json) -> AsyncGenerator[list[Reply[Any]]]:
        """The reply, or a stream's events as they arrive. A pause is waited out."""
        if fields["stream"]:
            fields = fields | {"stream_options": {"include_usage": True}}
        kind = reply_kind(request)
        answered = False
        with self._gate.ticket(request.rid) as ticket:
            while await ticket.may_run():
                try:
                    with await self._endpoint.connect() as connection:
                        connection.send(self._endpoint.request(*with_ids(fields, "token_ids", request.ids)))
                        await expect_ok(connection)
                        if fields["stream"]:
                            async for events in read_stream(connection, kind):
                                answered = True
                                yield events
                            return
                        body = await read_body(connection.read)
                except WorkerError as error:
                    if answered or error.status != BUSY or "paused" not in str(error):
                        raise
                    self._hold_requests()
                    continue
                await self.network.pacer.step(len(body))
                yield [decode_reply(body, kind)]
                return
            yield [ABORTED]

    def _hold_requests(self) -> None:
        if not self._gate.paused:
            self._gate.paused = True
            self.network.background.spawn(self._open_after_pause())

    async def _open_after_pause(self) -> None:
        with suppress(Unreachable):  # The requests will find that out, and go elsewhere.
            await asyncio.sleep(PAUSE_POLL_SECONDS)
            while self._gate.tickets and await vllm_control.is_paused(self):  # noqa: ASYNC110
                await asyncio.sleep(PAUSE_POLL_SECONDS)
        self._gate.resume()

    async def abort(self, rid: str | None) -> Answer:
        rids = list(self._gate.tickets) if rid is None else [rid]
        self._gate.abort(rid)
        if rid is None:
            answer = await self.post("/abort_requests", {}, ABORT_SECONDS, admin=True)
            if answer.status not in vllm_control.NO_SUCH_ROUTE:
                return answer
        ids = [ID_PREFIX + one for one in rids]
        return await self.post("/inference/v1/abort_requests", {"request_ids": ids}, ABORT_SECONDS, admin=True)

    async def control(self, control: Control) -> Answer:
        self._was_paused |= control.path == "/update_weights_from_disk"  # Which pauses it for a while.
        if control.path == "/update_weight_version":
            order = orders.read(control, orders.NewVersion)
            await vllm_control.set_version(self, str(order.new_version), control.seconds)
            # SGLang's aborts what is running. After the change, so that a look at the version explains the abort.
            if order.abort_all_requests and not await vllm_control.is_paused(self):
                await self.abort(None)
            return orders.DONE
        return await vllm_control.translate(self, control)

    async def status(self) -> Status:
        await served_model(self, "vllm")
        health = await self.get("/health")
        if health.status != 200:
            raise Unreachable(f"/health answered {health.status}")
        try:
            # In this order, so that a version which was set during a pause is known by the time the pause has ended.
            self._was_paused = await vllm_control.is_paused(self)
            return Status(await vllm_control.version(self), self._was_paused)
        except Unreachable:
            if not (self._was_paused or self._gate.paused):
                raise
            return Status(None, paused=True)  # These two routes wait for as long as it is loading weights.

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

    async def score(self, ids: Sequence[int]) -> list[float]:
        reply = await self.ask(ROUTE, {"token_ids": ids, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0}})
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
    for ours, theirs in GRAMMARS.items():
        if getattr(sampling, ours):
            params["structured_outputs"] = {theirs: getattr(sampling, ours)}
    fields: Json = {"request_id": request.rid, "sampling_params": params, "stream": request.stream}
    if generation.adapter:
        fields["model"] = generation.adapter
    salts = [generation.extras[name] for name in SALTS if name in generation.extras]
    if salts:
        fields["cache_salt"] = hashlib.sha256(msgspec.json.encode(salts)).hexdigest()
    return fields
