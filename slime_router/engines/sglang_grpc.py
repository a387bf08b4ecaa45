"""SGLang's gRPC server, `--smg-grpc-mode`. It gives no text, checks no sampling value, and cannot pause."""

import asyncio
import importlib
import random
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec

from slime_router.core.errors import NotAWorker, PrefillFailed, Refused, RouterError, Unfit, Unreachable, Unsupported
from slime_router.core.reply import TOP_LOGPROBS, Chunk, Column, Finish
from slime_router.core.request import WorkerRequest
from slime_router.core.sampling import Json
from slime_router.engines import orders
from slime_router.engines.base import (
    ABORT_SECONDS,
    Control,
    Engine,
    Load,
    Network,
    Requirement,
    RuntimeConfig,
    WorkerStatus,
)
from slime_router.engines.gate import Ticket
from slime_router.engines.gated import Gated
from slime_router.engines.openai_style import BUSY, as_prefill, failure
from slime_router.engines.sampling import FullSampling
from slime_router.engines.sglang import bootstrap_endpoint
from slime_router.engines.sglang_info import runtime_config
from slime_router.web.client import HttpAnswer
from slime_router.web.reading import MAX_REPLY_BYTES

STUBS = "smg_grpc_proto"
# An abort by a request's whole id leaves its call hanging. One by a prefix ends it, with what it has sampled. So ids
# end in this, and aborts leave it off.
ID_SUFFIX = "."
ABORT_GRACE_SECONDS = 10
STATUSES = {"INVALID_ARGUMENT": 400, "OUT_OF_RANGE": 400, "UNAUTHENTICATED": 401, "RESOURCE_EXHAUSTED": BUSY}
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # Clusters set `http_proxy` for other traffic.
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES - 1),
    ("grpc.use_local_subchannel_pool", 1),  # Else a new channel inherits an old one's wait before reconnecting.
)


class Stubs:
    """The packages of the `grpc` extra. Importing them takes too long for the event loop."""

    def __init__(self) -> None:
        self.grpc = importlib.import_module("grpc")
        self.json_format = importlib.import_module("google.protobuf.json_format")
        self.messages = importlib.import_module(f"{STUBS}.generated.sglang_scheduler_pb2")
        self.common = importlib.import_module(f"{STUBS}.generated.common_pb2")
        self.service = importlib.import_module(f"{STUBS}.generated.sglang_scheduler_pb2_grpc")


class SGLangGrpc(Gated):
    name = "sglang_grpc"
    title = "gRPC SGLang"
    schemes = ("grpc",)
    needs = Requirement(STUBS, extra="grpc")
    forwards = "nothing"
    lacks = ("sampling_seed", "lora_path")  # The schema has calls for adapters, but the server lacks them.

    def __init__(self, address: str, network: Network) -> None:
        super().__init__(address, network)
        self._channel: Any = None
        self._metadata = [(name.lower(), value) for name, value in network.headers.items() if name == "Authorization"]

    async def _open(self) -> None:
        if self._channel is None:
            self._stubs = await asyncio.to_thread(Stubs)
            self._channel = self._stubs.grpc.aio.insecure_channel(urlsplit(self.address).netloc, CHANNEL_OPTIONS)
            self._scheduler = self._stubs.service.SglangSchedulerStub(self._channel)

    async def close(self) -> None:
        await super().close()
        if self._channel is not None:
            await self._channel.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except self._stubs.grpc.aio.UsageError:
            raise Unreachable("its channel is closed") from None
        except self._stubs.grpc.aio.AioRpcError as error:
            code, message = error.code().name, error.details() or ""
            if code in STATUSES:
                raise failure(STATUSES[code], message) from None
            if code == "UNIMPLEMENTED":
                raise NotAWorker(f"this is not SGLang with --smg-grpc-mode: {message}") from None
            if code == "UNAVAILABLE" and "refused" in message:
                raise Refused(message) from None
            if code == "UNAVAILABLE" and "queue is full" in message:
                raise failure(BUSY, message) from None
            raise Unreachable(f"{code}: {message:.300}") from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            raise Unreachable("the call was cancelled") from None  # grpc's way of saying so, though this task goes on.

    async def _call(self, method: str, message: Any, seconds: float | None = None) -> Any:
        try:
            with self._errors():
                call = getattr(self._scheduler, method)
                return await call(message, timeout=seconds or self.network.check_seconds, metadata=self._metadata)
        except RouterError as error:
            raise NotAWorker(f"{method} was refused: {error}") from None

    async def sample(
        self, request: WorkerRequest, sampling: FullSampling, prefill: Engine | None, ticket: Ticket
    ) -> AsyncGenerator[Chunk]:
        if self.config.skip_tokenizer_init and sampling.stop:
            raise Unsupported("stop", "needs a gRPC SGLang worker without --skip-tokenizer-init")
        await self.network.pacer.go_on(sum(map(len, request.ids)))
        name = uuid.uuid4().hex  # Ids are aborted by prefix, so the client's `job-1` would take `job-10` with it.
        message = self._message(name + ID_SUFFIX, request, sampling, prefill)
        with self._errors():
            call = self._scheduler.Generate(message, metadata=self._metadata)
            try:
                with (
                    ticket.stopped_by(lambda: self._abort_soon(name, call)),
                    self._prefilling(prefill, request, message, call),
                ):
                    del message
                    held = None
                    while (response := await call.read()) is not self._stubs.grpc.aio.EOF:
                        if response.HasField("complete"):
                            # In a stream it only repeats the last chunk, which was held back to go with the finish.
                            last = held or _chunk(response.complete, response.complete.output_ids)
                            last.finish = _finish(response.complete)
                            yield last
                            continue
                        if held:
                            yield held
                        held = _chunk(response.chunk, response.chunk.token_ids)
            finally:
                call.cancel()

    def _message(self, request_id: str, request: WorkerRequest, sampling: FullSampling, prefill: Engine | None) -> Any:
        params = {name: value for name, value in msgspec.structs.asdict(sampling).items() if value is not None}
        if "ebnf" in params:
            params["ebnf_grammar"] = params.pop("ebnf")
        message = self._stubs.messages.GenerateRequest(
            request_id=request_id,
            sampling_params=params | {"n": 1},
            return_logprob=True,
            logprob_start_len=-1,  # Left at 0, it would score the whole prompt and skip the prefix cache.
            top_logprobs_num=min(max(request.generation.top_logprobs, 0), request.vocab_size),
            stream=request.stream,
        )
        message.tokenized.input_ids.extend(msgspec.json.decode(b"[%b]" % b"".join(request.ids)[:-1]))
        if prefill:
            room = prefill.prefill_endpoint() | {"bootstrap_room": random.getrandbits(31)}
            message.disaggregated_params.CopyFrom(self._stubs.messages.DisaggregatedParams(**room))
        return message

    def _abort_soon(self, name: str, call: Any) -> None:
        async def abort() -> None:
            with suppress(Unreachable):
                await self._call("Abort", self._stubs.messages.AbortRequest(request_id=name), ABORT_SECONDS)
                await asyncio.sleep(ABORT_GRACE_SECONDS)
            call.cancel()

        self.network.background.spawn(abort())

    @contextmanager
    def _prefilling(
        self, prefill: Engine | None, request: WorkerRequest, message: Any, decoding: Any
    ) -> Iterator[None]:
        """Both servers of a pair get the request at once."""
        if not isinstance(prefill, SGLangGrpc):
            yield
            return
        failures: list[PrefillFailed] = []

        async def send() -> None:
            try:
                with as_prefill(), prefill._errors():
                    async for _ in prefill._scheduler.Generate(message, metadata=prefill._metadata):
                        pass
                request.on_prefilled()
            except PrefillFailed as failed:
                failures.append(failed)
                decoding.cancel()  # The decode server would wait for a KV cache that never comes.

        sending = self.network.background.spawn(send())
        try:
            yield
        except BaseException as error:
            sending.cancel()
            task = asyncio.current_task()
            if failures and isinstance(error, asyncio.CancelledError) and task and not task.cancelling():
                raise failures[0] from None
            raise

    def prefill_endpoint(self) -> Json:
        return bootstrap_endpoint(self)

    async def _model_info(self) -> Any:
        await self._open()
        return await self._call("GetModelInfo", self._stubs.messages.GetModelInfoRequest())

    async def status(self) -> WorkerStatus:
        # Not `HealthCheck`, which samples a token. The version is the one that it was launched with.
        info = await self._model_info()
        self.gate.version = self.gate.version or info.weight_version or None
        return self.kept_status()

    async def read_config(self) -> RuntimeConfig:
        model = await self._model_info()
        server = await self._call("GetServerInfo", self._stubs.messages.GetServerInfoRequest())
        arguments = self._stubs.json_format.MessageToDict(server.server_args)
        if arguments.get("enable_deterministic_inference"):
            raise Unfit("leave out --enable-deterministic-inference: over gRPC, every request would have the same seed")
        # Its numbers are all floats. Its `max_context_length` is a constant, and it ignores a data-parallel rank.
        info = {name: _whole(value) for name, value in arguments.items() if not name.endswith("dp_size")}
        info |= {"max_total_num_tokens": server.max_total_num_tokens or None, "version": server.sglang_version}
        return runtime_config(info | {"max_req_input_len": model.max_req_input_len})

    async def load(self) -> Load | None:
        loads = (await self._call("GetLoads", self._stubs.messages.GetLoadsRequest())).loads
        if not loads:
            return None
        running = sum(load.num_running_reqs for load in loads)
        return Load(running, sum(load.num_waiting_reqs for load in loads), max(load.token_usage for load in loads))

    async def control(self, control: Control) -> HttpAnswer:
        if control.path != "/flush_cache":
            return await super().control(control)
        answer = await self._call("FlushCache", self._stubs.common.FlushCacheRequest(), control.seconds)
        if not answer.success:
            raise RouterError(f"the cache was not flushed: {answer.message}")
        return orders.DONE

    async def metrics(self) -> HttpAnswer:
        return HttpAnswer(404, b"")  # They are on another port, which it does not name.


def _whole(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _chunk(message: Any, token_ids: Any) -> Chunk:
    ids, logprobs = token_ids[:], message.output_logprobs
    chunk = Chunk(
        ids=ids, logprobs=[], prompt_tokens=message.prompt_tokens or None, cached_tokens=message.cached_tokens
    )
    if logprobs.token_ids[:] != ids or len(logprobs.token_logprobs) != len(ids):
        chunk.misaligned = True
        return chunk
    chunk.logprobs = logprobs.token_logprobs[:]
    if ids and len(logprobs.top_logprobs) == len(ids):
        likeliest = [list(zip(top.values, top.token_ids, strict=False)) for top in logprobs.top_logprobs]
        chunk.columns[TOP_LOGPROBS] = Column(likeliest)
    return chunk


def _finish(complete: Any) -> Finish:
    if complete.finish_reason not in ("stop", "length", "abort"):
        raise Unreachable(f"it ended the generation with {complete.finish_reason!r:.100}")
    which = complete.WhichOneof("matched_stop")
    matched = getattr(complete, which) if which else None
    return Finish(complete.finish_reason, matched, numerical_failure=matched == "NaN happened")
