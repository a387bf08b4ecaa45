"""NVIDIA Dynamo's frontend, through the `/generate` that it offers in front of SGLang workers.

It only streams, always in increments, and has no route that aborts or pauses. On its OpenAI routes, an abort could not
be told from a normal end.
"""

import re
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec import Struct

from slime_router.core.errors import Unfit, Unreachable
from slime_router.core.reply import Chunk
from slime_router.core.request import SALTS, WorkerRequest
from slime_router.core.sampling import Json, random_seed
from slime_router.core.versions import DEFAULT
from slime_router.engines.base import Control, Engine, Load, Network, RuntimeConfig, WorkerStatus, with_ids
from slime_router.engines.gate import Ticket
from slime_router.engines.gated import Gated
from slime_router.engines.openai_style import expect_ok, failure, read_stream, served_model
from slime_router.engines.sampling import Count, FullSampling
from slime_router.engines.sglang_replies import Meta, add_logprobs, finish_of
from slime_router.web.connection import ConnectionPool
from slime_router.web.json_body import decode_reply

OWNER = "nvidia"
# Of one worker.
CACHE_BLOCKS, BLOCK_TOKENS = (
    re.compile(rb"^dynamo_frontend_model_%b\{.*\} (\d+)$" % name, re.MULTILINE)
    for name in (b"total_kv_blocks", b"kv_cache_block_size")
)


class Instance(Struct):
    component: str = ""
    endpoint: str = ""


class DynamoHealth(Struct):
    instances: list[Instance] = []


class Event(Struct, gc=False):
    output_ids: list[Count] = []
    meta_info: Meta = msgspec.field(default_factory=Meta)
    error: Any = None

    @property
    def finishes(self) -> bool:
        return self.meta_info.finish_reason is not None


class Dynamo(Gated):
    name = "dynamo"
    title = "Dynamo"
    lacks = ()
    takes_salt = True
    is_router = True

    def __init__(self, address: str, network: Network) -> None:
        super().__init__(address, network)
        self._endpoint = ConnectionPool(f"{address}/generate", network.headers)
        self._replies_name_versions = False

    async def close(self) -> None:
        await super().close()
        self._endpoint.close()

    async def sample(
        self, request: WorkerRequest, sampling: FullSampling, prefill: Engine | None, ticket: Ticket
    ) -> AsyncGenerator[Chunk]:
        """The frontend pairs its own prefill and decode workers, so there is nothing to do with `prefill`."""
        body = with_ids(_fields(request, sampling), "input_ids", request.ids)
        count = 0
        with await self._endpoint.connect() as connection, ticket.stopped_by(connection.close):
            connection.send(self._endpoint.request(*body))
            await expect_ok(connection)
            async for events in read_stream(connection, Event):
                chunk = _chunk(events, count)
                count += len(chunk.ids)
                if chunk.version:
                    self._replies_name_versions = True
                    self.gate.version = chunk.version
                yield chunk

    async def status(self) -> WorkerStatus:
        await served_model(self, OWNER)  # Its `/health` says "healthy" with no worker at all.
        if self._replies_name_versions:
            return WorkerStatus(None, self.gate.paused)
        return self.kept_status()

    def follow(self, control: Control) -> None:
        super().follow(control)
        if control.path == "/update_weight_version":
            self._replies_name_versions = False

    async def read_config(self) -> RuntimeConfig:
        card = await served_model(self, OWNER)
        if (await self.post("/generate", {}, self.network.check_seconds)).status == 404:
            raise Unfit("/generate answered 404: start Dynamo with DYN_SGLANG_ENABLE_GENERATE=1")
        config = RuntimeConfig(
            served_model_name=card.id, context_length=card.context_window, logprobs_mode_is_assumed=True
        )
        config.max_total_num_tokens = await self._capacity()
        return config

    async def load(self) -> Load | None:
        """Dynamo reports no load. This regular call renews its capacity instead, since its workers come and go."""
        self.config.max_total_num_tokens = await self._capacity()
        return None

    async def _capacity(self) -> int | None:
        page = (await self.metrics()).body
        blocks, size = CACHE_BLOCKS.search(page), BLOCK_TOKENS.search(page)
        if not (blocks and size):
            return None
        instances = decode_reply((await self.get("/health")).body, DynamoHealth).instances
        workers = sum(one.endpoint == "generate" and one.component != "prefill" for one in instances)
        return workers * int(blocks[1]) * int(size[1]) or None


def _fields(request: WorkerRequest, sampling: FullSampling) -> Json:
    params = {name: value for name, value in msgspec.structs.asdict(sampling).items() if value is not None}
    params["max_new_tokens"] = sampling.max_new_tokens
    params.setdefault("sampling_seed", random_seed())  # It does not say whether its workers are deterministic.
    fields: Json = {"sampling_params": params, "return_logprob": True, "stream": True, "rid": request.rid}
    fields |= {name: request.generation.extras[name] for name in SALTS if name in request.generation.extras}
    if request.salt:
        fields["extra_key"] = request.salt
    if request.generation.adapter:
        fields["lora_path"] = request.generation.adapter
    if request.generation.top_logprobs:
        fields["top_logprobs_num"] = request.generation.top_logprobs
    return fields


def _chunk(events: list[Event], had: int) -> Chunk:
    """`had` is how many tokens came before these events."""
    last = events[-1].meta_info
    reason = last.finish_reason
    if reason and reason.status_code:
        raise failure(reason.status_code, reason.message or "it was refused")
    if reason:
        _drop_repeats(events[-1], had + sum(len(event.output_ids) for event in events[:-1]))
    ids = [token for event in events for token in event.output_ids]
    chunk = Chunk(ids=ids, logprobs=[], prompt_tokens=last.prompt_tokens, cached_tokens=last.cached_tokens)
    entries = [entry for event in events for entry in event.meta_info.output_token_logprobs or ()]
    alternatives = [entry for event in events for entry in event.meta_info.output_top_logprobs or ()]
    add_logprobs(chunk, entries, alternatives, ids)
    if reason:
        chunk.finish = finish_of(reason, had + len(ids))
    if last.weight_version not in (None, DEFAULT):  # Else it is the one that the router has been told, if any.
        chunk.version = str(last.weight_version)
        chunk.spans = last.spans
    return chunk


def _drop_repeats(event: Event, had: int) -> None:
    """An abort in SGLang's queue sends again what was sent already."""
    meta = event.meta_info
    if meta.completion_tokens is None:
        return
    repeated = had + len(event.output_ids) - meta.completion_tokens
    if repeated < 0:
        raise Unreachable(f"its stream lacks {-repeated} of its {meta.completion_tokens} tokens")
    for column in (meta.output_token_logprobs, meta.output_top_logprobs):
        if column and len(column) == len(event.output_ids):
            del column[:repeated]
    del event.output_ids[:repeated]
