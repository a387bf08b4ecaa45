"""TensorRT-LLM's `trtllm-serve`, through `/v1/completions`.

It can abort a request only when its client leaves. So every request is streamed, and an abort keeps what has arrived.
"""

import hmac
import json
import random
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from slime_router.core.errors import RouterError, Unreachable, Unsupported
from slime_router.core.reply import Chunk
from slime_router.core.request import WorkerRequest
from slime_router.core.sampling import Json
from slime_router.engines import orders
from slime_router.engines.base import (
    METRICS_SECONDS,
    Control,
    Engine,
    Network,
    ProxiedState,
    RuntimeConfig,
    WorkerStatus,
    with_ids,
)
from slime_router.engines.gate import Ticket
from slime_router.engines.gated import Gated
from slime_router.engines.openai_style import (
    WorkerUsage,
    add_usage,
    as_prefill,
    expect_ok,
    finish_of,
    read_stream,
    sampling_fields,
    served_model,
    unfloored,
)
from slime_router.engines.sampling import Count, FullSampling
from slime_router.web.client import HttpAnswer
from slime_router.web.connection import ConnectionPool
from slime_router.web.json_body import decode_json, decode_reply
from slime_router.web.reading import read_body

MAX_ADAPTERS = 4096
# After one of these the context worker has only read the prompt, and the generation worker is to go on.
UNFINISHED = ("length", "not_finished")
SIGNED_FIELDS = ("ctx_info_endpoint", "encoded_opaque_state")
# Their bodies are signed, so they pass unchanged.
MEMORY_ROUTES = {
    "/release_memory_occupation": "/release_memory",
    "/resume_memory_occupation": "/resume_memory",
    "/release_memory": "/release_memory",
    "/resume_memory": "/resume_memory",
}


class Logprobs(Struct, gc=False):
    token_logprobs: list[float | None] = []


class Choice(Struct, gc=False):
    token_ids: list[Count]
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    disaggregated_params: dict[str, Raw] | None = None


class Reply(Struct, gc=False):
    choices: list[Choice] = []
    usage: WorkerUsage | None = None
    error: Any = None

    @property
    def finishes(self) -> bool:
        return bool(self.choices) and self.choices[0].finish_reason is not None


class TensorRTLLM(Gated):
    name = "trtllm"
    title = "TensorRT-LLM"
    lacks = ("top_logprobs_num", "structural_tag")  # It names alternatives by their text, and not by id.

    def __init__(self, address: str, network: Network) -> None:
        super().__init__(address, network)
        self._endpoint = ConnectionPool(f"{address}/v1/completions", network.headers)
        self._adapters: dict[str, Json] = {}  # It has no route that loads one: each request says where its files are.

    async def close(self) -> None:
        await super().close()
        self._endpoint.close()

    async def sample(
        self, request: WorkerRequest, sampling: FullSampling, prefill: Engine | None, ticket: Ticket
    ) -> AsyncGenerator[Chunk]:
        fields = self._fields(request, sampling)
        endpoint, headers, first_version = self._endpoint, {}, None
        if isinstance(prefill, TensorRTLLM) and sampling.max_new_tokens == 1:
            endpoint = prefill._endpoint
        elif isinstance(prefill, TensorRTLLM):
            first_version = prefill.gate.version
            with as_prefill():
                first = await prefill._read_prompt(request, fields, ticket)
            if first.choices[0].finish_reason not in UNFINISHED:
                yield _chunk([first], first_version)
                return
            # The first token and its logprob travel in here, and come back at the head of the second reply.
            handoff = first.choices[0].disaggregated_params or {}
            fields["disaggregated_params"] = handoff | {"request_type": "generation_only"}
            headers = self._signature(handoff)
        fields |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": False}}
        with await endpoint.connect() as connection, ticket.stopped_by(connection.close):
            connection.send(endpoint.request(*with_ids(fields, "prompt", request.ids), headers=headers))
            await expect_ok(connection)
            async for events in read_stream(connection, Reply):
                yield _chunk(events, first_version)

    async def _read_prompt(self, request: WorkerRequest, fields: Json, ticket: Ticket) -> Reply:
        role = {"request_type": "context_only", "disagg_request_id": random.randrange(2**42, 2**63)}
        body = with_ids(fields | {"stream": False, "disaggregated_params": role}, "prompt", request.ids)
        with await self._endpoint.connect() as connection, ticket.stopped_by(connection.close):
            connection.send(self._endpoint.request(*body))
            await expect_ok(connection)
            reply = decode_reply(await read_body(connection.read), Reply)
        if not reply.finishes:
            raise Unreachable("its reply has no finish_reason")
        if reply.choices[0].finish_reason in UNFINISHED and not reply.choices[0].disaggregated_params:
            raise Unreachable("its reply has no disaggregated_params: give it a cache_transceiver_config")
        return reply

    def _signature(self, handoff: dict[str, Raw]) -> dict[str, str]:
        """A generation worker with an `internal_request_auth_key` takes only a handoff that is signed with it."""
        key = self.network.admin_key
        if not key:
            return {}
        signed = {name: decode_reply(bytes(handoff.get(name, b"null")), object) for name in SIGNED_FIELDS}
        if isinstance(signed["ctx_info_endpoint"], list):
            signed["ctx_info_endpoint"] = next(iter(signed["ctx_info_endpoint"]), None)
        payload = json.dumps(signed, sort_keys=True, separators=(",", ":"))
        return {"x-trtllm-disagg-auth": "sha256=" + hmac.new(key.encode(), payload.encode(), "sha256").hexdigest()}

    def _fields(self, request: WorkerRequest, sampling: FullSampling) -> Json:
        fields = sampling_fields(request, sampling) | {
            "model": self.config.served_model_name,
            "logprobs": 1,  # With 0 there are none.
            "detokenize": False,  # Else there are no ids.
            "include_stop_str_in_output": True,  # Else the stop is cut from the ids, but not from the logprobs.
            "add_special_tokens": False,
        }
        if sampling.has_penalty:
            fields["prompt_ignore_length"] = request.length  # As in SGLang, only sampled tokens count.
        if sampling.json_schema:
            schema = decode_json(sampling.json_schema.encode(), Json, "json_schema")
            fields["response_format"] = {"type": "json", "schema": schema}
        elif sampling.regex:
            fields["response_format"] = {"type": "regex", "regex": sampling.regex}
        elif sampling.ebnf:
            fields["response_format"] = {"type": "ebnf", "ebnf": sampling.ebnf}
        adapter = request.generation.adapter
        if adapter and adapter not in self._adapters:
            raise Unsupported("lora_path", f"{adapter!r:.100} is unknown: send /load_lora_adapter through the router")
        if adapter:
            fields["lora_request"] = self._adapters[adapter]
        return fields

    async def control(self, control: Control) -> HttpAnswer:
        match control.path:
            case path if path in MEMORY_ROUTES:
                return await self.pass_on(control._replace(path=MEMORY_ROUTES[path]))
            case "/load_lora_adapter":
                orders.read(control, orders.LoadAdapter)
                if len(self._adapters) >= MAX_ADAPTERS:
                    raise RouterError(f"{MAX_ADAPTERS} adapters are loaded: unload one first")
            case "/unload_lora_adapter":
                orders.read(control, orders.UnloadAdapter)
            case _:
                return await super().control(control)
        return orders.DONE

    def follow(self, control: Control) -> None:
        match control.path:
            case "/load_lora_adapter":
                adapter = msgspec.structs.asdict(orders.read(control, orders.LoadAdapter))
                # It caches an adapter by this number, so new files under an old name need a new one.
                self._adapters[adapter["lora_name"]] = adapter | {"lora_int_id": random.randrange(1, 2**31)}
            case "/unload_lora_adapter":
                self._adapters.pop(orders.read(control, orders.UnloadAdapter).lora_name, None)
            case _:
                super().follow(control)

    def proxied_state(self) -> ProxiedState:
        return ProxiedState(self.gate.version, self.gate.paused, dict(self._adapters))

    def take_over(self, state: ProxiedState) -> None:
        super().take_over(state)
        self._adapters = dict(state.adapters)

    async def status(self) -> WorkerStatus:
        await served_model(self, "tensorrt_llm")
        health = await self.get("/health")
        if health.status != 200:
            raise Unreachable(f"/health answered {health.status}")
        return self.kept_status()

    async def read_config(self) -> RuntimeConfig:
        card = await served_model(self, "tensorrt_llm")
        return RuntimeConfig(served_model_name=card.id, logprobs_mode="raw")

    async def metrics(self) -> HttpAnswer:
        """Its `/metrics` is JSON, and forgets what it has handed out."""
        return await self.get("/prometheus/metrics", METRICS_SECONDS)


def _chunk(replies: list[Reply], first_version: str | None) -> Chunk:
    """TensorRT-LLM finds a stop string only as one spelling in tokens, so the router must look too."""
    choices = [choice for reply in replies for choice in reply.choices]
    ids = [token for choice in choices for token in choice.token_ids]
    logprobs = [value for choice in choices if choice.logprobs for value in choice.logprobs.token_logprobs]
    chunk = Chunk(ids=ids, logprobs=[], stops_checked=False, began_under=first_version)
    if all(choice.logprobs and len(choice.logprobs.token_logprobs) == len(choice.token_ids) for choice in choices):
        chunk.logprobs = unfloored(logprobs)
    else:
        chunk.misaligned = True
    if choices and choices[-1].finish_reason:
        chunk.finish = finish_of(choices[-1].finish_reason, choices[-1].stop_reason, aborts=("cancelled", "timeout"))
    if replies:
        add_usage(chunk, replies[-1].usage)
    return chunk
