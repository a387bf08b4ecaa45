"""SGLang's HTTP server, from 0.5.12 on. `sglang_replies` reads what it sends back."""

import asyncio
import logging
import random
import re
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from slime_router.core.errors import NotAWorker, PrefillFailed, Unreachable, Unsupported, WorkerError
from slime_router.core.reply import Chunk, Parsed
from slime_router.core.request import FEATURES, PROBE_PREFIX, Tool, WorkerRequest, new_rid
from slime_router.core.sampling import GRAMMARS, Json, Sampling, random_seed
from slime_router.core.urls import bracketed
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
from slime_router.engines.openai_style import adapters_in, model_cards
from slime_router.engines.sglang_batches import Stream
from slime_router.engines.sglang_info import runtime_config
from slime_router.engines.sglang_memory import MemoryGuard
from slime_router.engines.sglang_replies import read_reply, with_prompt_scores
from slime_router.web.client import HttpAnswer, quick_get
from slime_router.web.connection import Connection, ConnectionPool
from slime_router.web.exchange import Exchange
from slime_router.web.json_body import decode_json, decode_reply
from slime_router.web.reading import read_body, read_events
from slime_router.web.relay import relay

logger = logging.getLogger(__name__)

DEFAULT_BOOTSTRAP_PORT = 8998
# Only an inference worker describes itself with one of these.
PROOF = ("model_path", "tokenizer_path", "served_model_name", "weight_version")
# SGLang looks at a request only once a pause or an update is over. This one it then refuses, so it never samples.
PAUSE_PROBE = {"input_ids": [0], "sampling_params": {"max_new_tokens": 0, "temperature": -1}}
LONGEST_PAUSE_SECONDS = 3600
NEEDS_TOKENIZER = (*GRAMMARS, "stop_regex", "min_new_tokens")
GENERATING_ROUTES = ("/generate", "/v1/chat/completions", "/v1/completions")

PROMPT_LENGTH = re.compile(r"The input \((\d+) tokens\) is longer|(\d+) tokens from the input|=> (\d+) >=")


class RankLoad(msgspec.Struct):
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    token_usage: float = 0.0


class Loads(msgspec.Struct):
    loads: list[RankLoad] = []


class Pairing(NamedTuple):
    fields: Json  # They tell the decode server where to look for the prompt's KV.
    prefilling: asyncio.Task[bytes | None] | None = None  # Gives the prefill server's reply.

    async def completed(self, chunk: Chunk, request: WorkerRequest) -> Chunk:
        """A decode server has zeros for the routed experts of the prompt, which it never ran."""
        if self.prefilling is None or not chunk.experts:
            return chunk
        reply = await asyncio.shield(self.prefilling)
        chunk.experts = spliced_experts(read_reply(reply, request).experts if reply else b"", chunk.experts)
        if chunk.raw_reply:
            chunk.raw_reply.forwardable = False
        return chunk


class SGLang(Engine):
    name = "sglang"
    title = "SGLang"
    forwards = "everything"
    parses_replies = True
    scores_prompts = True
    scores_from_cache = True
    takes_salt = True
    has_abort_all = True

    def __init__(self, address: str, network: Network) -> None:
        super().__init__(address, network)
        self._endpoint = ConnectionPool(f"{address}/generate", network.headers)
        self._memory = MemoryGuard(self)

    async def close(self) -> None:
        self._endpoint.close()

    async def generate(self, request: WorkerRequest, prefill: Engine | None) -> AsyncGenerator[Chunk]:
        stops_here = self.config.skip_tokenizer_init and bool(request.sampling.stops)
        request = self._as_it_can_take(request)
        fields = _fields(request)
        connection = await self._endpoint.connect()
        alone = nullcontext(Pairing(_rank("routed_dp_rank", request)))
        with connection, self._prefilling(prefill, request, fields, connection) if prefill else alone as pair:
            parts = _encode(fields | pair.fields, request)
            connection.send(self._endpoint.request(*parts, headers=_routing_header(request)))
            await connection.head()
            if request.stream:
                stream = Stream(request, self.config.incremental_streaming_output)
                connection.tap = stream.relay if stream.relays else None
                async for events in read_events(connection.read):
                    for chunk in stream.read(events):
                        if stops_here and chunk.raw_reply:
                            chunk.stops_checked = chunk.raw_reply.forwardable = False
                        yield await pair.completed(chunk, request) if prefill else chunk
                return
            body = await read_body(connection.read)
        await self.network.pacer.step(len(body))
        chunk = read_reply(body, request)
        yield await pair.completed(chunk, request) if prefill else chunk

    def _as_it_can_take(self, request: WorkerRequest) -> WorkerRequest:
        config = self.config
        if request.generation.sampling_mask and config.returns_sampling_mask is False:
            raise Unsupported("return_sampling_mask", "needs an SGLang worker without --speculative-algorithm")
        if config.extras.get("enable_deterministic_inference"):  # Every request without a seed would get the same one.
            request = replace(request, sampling=request.sampling.with_defaults({"sampling_seed": random_seed()}))
        return _without_text(request) if config.skip_tokenizer_init else request

    @contextmanager
    def _prefilling(
        self, prefill: Engine, request: WorkerRequest, fields: Json, connection: Connection
    ) -> Iterator[Pairing]:
        """Both servers of a pair get the request at once."""
        room = _new_room(prefill, fields | _rank("routed_dp_rank", request))
        body = b"".join(_encode(fields | room | _rank("routed_dp_rank", request) | {"stream": False}, request))
        headers = self.network.headers | _routing_header(request)
        failures: list[Unreachable | WorkerError] = []
        decoding = True

        async def send() -> bytes | None:
            try:
                reply = await _send_prefill(prefill, "/generate", headers, body)
            except PrefillFailed as failure:
                failures.append(failure.cause)
                if decoding:
                    connection.close()  # The decode server would wait for a KV cache that never comes.
                return None
            request.on_prefilled()
            return reply

        sending = self.network.background.spawn(send())
        try:
            yield Pairing(room | _rank("disagg_prefill_dp_rank", request), sending)
        except BaseException as error:
            sending.cancel()
            if failures and isinstance(error, ConnectionError):
                raise PrefillFailed(failures[0]) from None
            raise
        finally:
            decoding = False

    def prefill_endpoint(self) -> Json:
        return bootstrap_endpoint(self)

    async def _ask_quickly(self, path: str) -> HttpAnswer:
        """A request to an idle worker waits for these answers."""
        return await quick_get(self._endpoint, self.address + path, self.network.check_seconds)

    async def status(self) -> WorkerStatus:
        # Never `/health`: on a paused worker it hangs for 20 s, and then leaves `/ready` failing.
        # In this order, so that a version which was set during a pause is known by the time the pause has ended.
        ready = await self._ask_quickly("/ready")
        info = await self._info("model_info")
        if not any(info.get(key) for key in PROOF):
            raise NotAWorker("/model_info does not name a model, so this is not an SGLang server")
        version = info.get("weight_version")
        if version is not None:
            version = str(version)
        paused = None if ready.status == 404 else ready.status == 503  # There is no such route before 0.5.23.
        adapters = adapters_in(await model_cards(self)) if self.config.extras.get("enable_lora") else None
        return WorkerStatus(version, paused, adapters)

    async def read_config(self) -> RuntimeConfig:
        return runtime_config(await self._info("server_info") | await self._info("model_info"))

    async def _info(self, name: str) -> Json:
        for path in (f"/{name}", f"/get_{name}"):
            status, body = await self._ask_quickly(path)
            if status >= 500:
                raise Unreachable(f"{path} answered {status}")
            if status in (401, 403):
                raise NotAWorker(f"{path} answered {status}: check --worker-api-key")
            if status == 200:
                try:
                    return msgspec.json.decode(body, type=Json)
                except ValueError as error:
                    raise NotAWorker(f"{path} is not a JSON object: {error}") from None
        return {}

    async def wait_until_running(self) -> None:
        await self.post("/generate", PAUSE_PROBE | {"rid": new_rid(PROBE_PREFIX)}, LONGEST_PAUSE_SECONDS)

    async def abort(self, rid: str | None) -> HttpAnswer:
        body = {"abort_all": True} if rid is None else {"rid": rid}
        return await self.post("/abort_request", body, ABORT_SECONDS, admin=True)

    async def control(self, control: Control) -> HttpAnswer:
        return await self._memory.carry_out(control)

    def follow(self, control: Control) -> None:
        self._memory.follow(control)

    def proxied_state(self) -> ProxiedState | None:
        memory = self._memory
        return (
            ProxiedState(None, bool(memory.pause_mode), released=sorted(memory.released)) if memory.released else None
        )

    def take_over(self, state: ProxiedState) -> None:
        self._memory.released = set(state.released)
        self._memory.pause_mode = "abort" if state.paused else None

    async def load(self) -> Load | None:
        answer = await self.get("/v1/loads?include=core")
        ranks = decode_reply(answer.body, Loads).loads if answer.status == 200 else []
        if not ranks:
            return None
        running = sum(rank.num_running_reqs for rank in ranks)
        return Load(running, sum(rank.num_waiting_reqs for rank in ranks), max(rank.token_usage for rank in ranks))

    async def tokenize(self, text: str) -> list[int] | None:
        answer = await self.post("/tokenize", {"prompt": text}, TOKENIZE_SECONDS)
        if answer.status != 200:
            return None
        return decode_reply(answer.body, Json).get("tokens")

    async def parse_reply(self, text: str, tools: list[Tool]) -> Parsed:
        parsed = Parsed(content=text)
        if self.config.reasoning_parser:
            body = {"text": text, "reasoning_parser": self.config.reasoning_parser}
            parts = await self.ask("/separate_reasoning", body, TOKENIZE_SECONDS)
            parsed = Parsed(parts["reasoning_text"] or "", parts["text"] or "")
        if tools:
            order = {"text": parsed.content, "tools": tools, "tool_call_parser": self.config.tool_call_parser}
            parts = await self.ask("/parse_function_call", order, TOKENIZE_SECONDS)
            parsed.content = parts["normal_text"] or ""
            parsed.calls = [{"name": call["name"], "arguments": call["parameters"]} for call in parts["calls"]]
        return parsed

    def prompt_length_in(self, error: WorkerError) -> int | None:
        found = PROMPT_LENGTH.search(str(error))
        if found is None:
            return None
        return int(next(filter(None, found.groups())))

    async def detokenize(self, ids: Sequence[int]) -> str:
        reply = await self.ask("/detokenize", {"tokens": ids, "skip_special_tokens": False})
        return str(reply["text"])

    async def score(self, ids: Sequence[int], adapter: str | None) -> list[float]:
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 0}, "rid": new_rid(PROBE_PREFIX)}
        reply = await self.ask(
            "/generate", body | {"return_logprob": True, "logprob_start_len": 0, "lora_path": adapter}
        )
        return [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]

    async def forward(self, exchange: Exchange, body: bytes, prefill: Engine | None) -> None:
        if prefill and exchange.scope["path"] in GENERATING_ROUTES:
            await self._forward_to_pair(exchange, decode_json(body, Json), prefill, self.headers_for(exchange))
        else:
            await super().forward(exchange, body, prefill)

    async def _forward_to_pair(
        self, exchange: Exchange, fields: Json, prefill: Engine, headers: dict[str, str]
    ) -> None:
        http, path = self.network.http, exchange.scope["path"]
        fields = fields | _new_room(prefill, fields)
        unstreamed = msgspec.json.encode(fields | {"stream": False, "stream_options": None})

        async def decode() -> None:
            if path != "/generate" or fields.get("stream") or not fields.get("return_logprob"):
                await relay(exchange, http, self.address + path, headers, msgspec.json.encode(fields))
                return
            status, reply = await http.call("POST", self.address + path, headers, fields)
            if status == 200:
                reply = with_prompt_scores(reply, await prefilling)
            await exchange.reply(reply, status)

        prefilling = asyncio.create_task(_send_prefill(prefill, path, headers, unstreamed))
        decoding = asyncio.create_task(decode())
        try:
            await asyncio.wait([prefilling, decoding], return_when=asyncio.FIRST_COMPLETED)
            if prefilling.done():
                prefilling.result()  # If it failed, the decode server would wait for ever.
            await decoding
        finally:
            prefilling.cancel()
            decoding.cancel()


def _without_text(request: WorkerRequest) -> WorkerRequest:
    """For a server that has no tokenizer. The router finds the stop strings, so it needs a stream."""
    values = request.sampling.values
    for name in NEEDS_TOKENIZER:
        if values.get(name):
            raise Unsupported(name, "needs an SGLang worker without --skip-tokenizer-init")
    if request.sampling.stops:
        request = replace(request, sampling=Sampling(values | {"stop": None}), stream=True, relay=None)
    return replace(request, text=None)


def _fields(request: WorkerRequest) -> Json:
    generation = request.generation
    if FEATURES in generation.extras:
        raise Unsupported(FEATURES, "can be honoured only by a vLLM worker: send the images as content_parts")
    fields = generation.extras | {
        "sampling_params": request.sampling.values,
        "return_logprob": True,
        "stream": request.stream,
        "rid": request.rid,
    }
    if request.stream and request.sampling.values.get("stream_interval") is None:
        fields["sampling_params"] = request.sampling.values | {"stream_interval": request.stream_interval}
    if generation.prompt_logprobs is not None:
        fields |= {"logprob_start_len": generation.scores_after, "top_logprobs_num": generation.prompt_logprobs}
    if request.resumed:
        fields.pop("logprob_start_len", None)  # The first attempt has scored the prompt.
    if generation.adapter:
        fields["lora_path"] = generation.adapter
    if request.salt:
        fields["extra_key"] = request.salt  # Its `cache_salt` came after 0.5.16.
    if generation.sampling_mask:
        fields["return_sampling_mask"] = True
    if generation.top_logprobs:
        fields["top_logprobs_num"] = max(generation.top_logprobs, generation.prompt_logprobs or 0)
    if request.experts_start is not None:
        fields["return_routed_experts"] = True
        fields["routed_experts_start_len"] = request.experts_start
    if generation.reasons_first:
        fields["require_reasoning"] = True
    if generation.media:
        fields["return_prompt_token_ids"] = True
    return fields


def _encode(fields: Json, request: WorkerRequest) -> list[bytes]:
    if request.text is not None:
        return [msgspec.json.encode(fields | {"text": request.text})]
    return with_ids(fields, "input_ids", request.ids)


def _routing_header(request: WorkerRequest) -> dict[str, str]:
    if not request.generation.routing_key:
        return {}
    return {"X-SMG-Routing-Key": request.generation.routing_key.decode(errors="replace")}


def _rank(name: str, request: WorkerRequest) -> Json:
    if request.rank is None:
        return {}
    return {name: request.rank}


def bootstrap_endpoint(prefill: Engine) -> Json:
    port = prefill.declared_bootstrap_port or prefill.config.disaggregation_bootstrap_port or DEFAULT_BOOTSTRAP_PORT
    return {"bootstrap_host": bracketed(urlsplit(prefill.address).hostname or ""), "bootstrap_port": port}


def _new_room(prefill: Engine, fields: Json) -> Json:
    """A data-parallel prefill server takes a room only on the rank that is its remainder."""
    ranks = prefill.config.ranks
    rank = fields.get("routed_dp_rank")
    remainder = (
        random.randrange(ranks) if rank is None else decode_json(msgspec.json.encode(rank), int, "routed_dp_rank")
    )
    return prefill.prefill_endpoint() | {"bootstrap_room": random.getrandbits(50) * ranks + remainder}


async def _send_prefill(prefill: Engine, path: str, headers: dict[str, str], body: bytes) -> bytes:
    try:
        answer = await prefill.network.http.call("POST", prefill.address + path, headers, body)
    except Unreachable as error:
        raise PrefillFailed(error) from None
    if answer.status != 200:
        raise PrefillFailed(WorkerError(*answer))
    return answer.body
