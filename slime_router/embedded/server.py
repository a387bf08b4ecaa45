"""SGLang's HTTP protocol, over a scheduler."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal

import msgspec
from msgspec import Struct
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from radix.spelling import spell_ids
from radix.turn import unpack_ids
from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.embedded.generation import RunningRequest, SamplingParams
from slime_router.embedded.scheduler import Batcher
from slime_router.models.ids import parse_ids
from slime_router.models.model import Model
from slime_router.protocols.sglang.body import read_body, split_batch
from slime_router.web.exchange import DONE, Exchange, ExchangeResponse, ServerEvent, json_response
from slime_router.web.json_body import convert

LIMITS = Config()
BUDGET = "max_new_tokens"


class WorkerGenerateBody(Struct):
    text: str | None = None
    input_ids: list[int] | None = None
    sampling_params: Json = {}
    rid: str | None = None
    logprob_start_len: int | None = None
    top_logprobs_num: int | None = None


class ControlBody(Struct):
    rid: str | None = None
    abort_all: bool = False
    mode: Literal["abort", "retract", "in_place"] = "abort"
    new_version: str | None = None
    abort_all_requests: bool | None = None
    model_path: str | None = None
    weight_version: str | None = None
    prompt: str = ""
    tokens: list[int] = []
    skip_special_tokens: bool = True


class WorkerServer:
    def __init__(
        self, model: Model, scheduler: Batcher, context_length: int = 32_768, incremental: bool = False
    ) -> None:
        self.model = model
        self.scheduler = scheduler
        self.context_length = context_length
        self.incremental = incremental
        self._rids: set[str] = set()
        controls = (
            self.abort_request,
            self.pause_generation,
            self.continue_generation,
            self.flush_cache,
            self.tokenize,
            self.detokenize,
            self.update_weight_version,
            self.update_weights_from_disk,
        )
        infos = {
            "/model_info": self.model_info,
            "/server_info": self.server_info,
            "/v1/models": self.models,
            "/v1/loads": self.loads,
        }
        infos |= {"/get_model_info": self.model_info, "/get_server_info": self.server_info}
        routes = [
            Route("/generate", self._generate_route, methods=["POST", "PUT"]),
            *(Route(f"/{handle.__name__}", _control(handle), methods=["GET", "POST"]) for handle in controls),
            *(Route(path, _info(report)) for path, report in infos.items()),
            *(Route(path, self.ready) for path in ("/ready", "/health", "/health_generate")),
            Route("/metrics", self.metrics),
        ]
        self.app = Starlette(routes=routes, lifespan=self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        running = asyncio.create_task(self.scheduler.run())
        yield
        running.cancel()

    def prompt_ids(self, given: WorkerGenerateBody, content: Json) -> list[int]:
        if given.input_ids is not None:
            return list(unpack_ids(parse_ids(spell_ids(given.input_ids), self.model.vocab_size)))
        return list(unpack_ids(self.model.encoder.encode_prompt(given.text or "")))

    def reply(self, generation: RunningRequest, incremental: bool) -> Json:
        return generation.reply(self.scheduler.version, incremental)

    def _generations(self, content: Json) -> list[RunningRequest]:
        given = convert(content, WorkerGenerateBody)
        # A null is a parameter left out, except that a null budget is the whole context.
        params = {key: value for key, value in given.sampling_params.items() if value is not None or key == BUDGET}
        sampling = convert(params, SamplingParams, "sampling_params")
        self.scheduler.engine.check(sampling)
        prompt = self.prompt_ids(given, content)
        if not prompt:
            raise RouterError("input_ids cannot be empty.")
        budget = self._budget(sampling, len(prompt))
        if given.rid in self._rids:
            raise RouterError(f"Duplicate request ID detected: {given.rid}")
        rids = [uuid.uuid4().hex for _ in range(sampling.n)]
        if given.rid and sampling.n == 1:
            rids = [given.rid]
        return [RunningRequest(rid, prompt, sampling, content, self.model, budget) for rid in rids]

    def _budget(self, sampling: SamplingParams, prompt_length: int) -> int:
        """Also refuses sampling parameters that are out of range."""
        room = self.context_length - prompt_length
        budget = room if sampling.max_new_tokens is None else sampling.max_new_tokens
        if room < max(budget, 1):
            limit = f"the model's maximum context length of {self.context_length} tokens"
            asked = f"{self.context_length - room} tokens from the input messages"
            raise RouterError(f"Requested token count exceeds {limit}: there are {asked}.")
        rules = {
            "top_p must be in (0, 1].": 0 < sampling.top_p <= 1,
            "temperature must be at least 0.": sampling.temperature >= 0,
            "min_new_tokens must be between 0 and the budget.": 0 <= sampling.min_new_tokens <= budget,
            f"n must be between 1 and {LIMITS.max_batch}.": 0 < sampling.n <= LIMITS.max_batch,
        }
        for rule, holds in rules.items():
            if not holds:
                raise RouterError(rule)
        return budget

    async def _generate_route(self, request: Request) -> Response:
        return ExchangeResponse(LIMITS, self._generate)

    async def _generate(self, exchange: Exchange) -> None:
        stream = False
        try:
            fields, text = read_body(await exchange.body(), LIMITS)
            if text is not None:
                fields["text"] = msgspec.Raw(msgspec.json.encode(text))
            stream = bytes(fields.get("stream", b"")) == b"true"
            batch = split_batch(fields, LIMITS)
            contents = [{name: msgspec.json.decode(raw) for name, raw in item.items()} for item in batch or [fields]]
            generations = [generation for content in contents for generation in self._generations(content)]
        except RouterError as error:
            await _refuse(exchange, error, stream)
            return
        as_list = batch is not None or len(generations) > 1
        await self._run(exchange, generations, stream, as_list)
        if stream:
            await exchange.events([DONE], more=False)
        else:
            await self._answer(exchange, generations, as_list)

    async def _run(self, exchange: Exchange, generations: list[RunningRequest], stream: bool, as_list: bool) -> None:
        def leave() -> None:
            for generation in generations:
                generation.end(generation.finish or {"type": "abort", "message": "Aborted"})

        async def follow(index: int, generation: RunningRequest) -> None:
            finished = False
            while not finished:
                await generation.changed.wait()
                generation.changed.clear()
                finished = generation.finish is not None
                if stream and generation.may_stream:
                    event = self.reply(generation, self.incremental)
                    if as_list:
                        event["index"] = index
                    await exchange.events([ServerEvent(msgspec.json.encode(event))])

        self._rids.update(generation.rid for generation in generations)
        try:
            for generation in generations:
                self.scheduler.submit(generation)
            with exchange.watching(leave):
                await asyncio.gather(*(follow(index, generation) for index, generation in enumerate(generations)))
        finally:
            self._rids.difference_update(generation.rid for generation in generations)

    async def _answer(self, exchange: Exchange, generations: list[RunningRequest], as_list: bool) -> None:
        for generation in generations:
            finish = generation.finish or {}
            if finish.get("status_code"):
                code = finish["status_code"]
                error = {
                    "object": "error",
                    "message": finish["message"],
                    "type": str(code),
                    "param": None,
                    "code": code,
                }
                await exchange.reply(msgspec.json.encode(error), code)
                return
        replies = [self.reply(generation, False) for generation in generations]
        await exchange.reply(msgspec.json.encode(replies if as_list else replies[0]))

    async def abort_request(self, given: ControlBody) -> Response:
        # As in SGLang, only the exact rid of a live request counts, and then ends every rid that starts with it.
        if given.abort_all:
            self.scheduler.abort()
        elif given.rid in self._rids:
            self.scheduler.abort(given.rid)
        return Response()

    async def pause_generation(self, given: ControlBody) -> Response:
        await self.scheduler.pause(given.mode)
        return json_response({"message": "Generation paused successfully.", "status": "ok"})

    async def continue_generation(self, given: ControlBody) -> Response:
        self.scheduler.carry_on()
        return json_response({"message": "Generation continued successfully.", "status": "ok"})

    async def flush_cache(self, given: ControlBody) -> Response:
        if self.scheduler.running and not self.scheduler.paused:
            return PlainTextResponse("Flush cache failed.\n", 400)
        return PlainTextResponse("Cache flushed.\n")

    async def update_weight_version(self, given: ControlBody) -> Response:
        version = given.new_version
        if version is None:
            raise RouterError("new_version is required")
        self.scheduler.version = version
        if given.abort_all_requests is not False:
            self.scheduler.abort()
        return json_response(
            {"success": True, "message": f"Weight version updated to {version}", "new_version": version}
        )

    async def update_weights_from_disk(self, given: ControlBody) -> Response:
        if given.model_path is None:
            raise RouterError("model_path is required")
        if given.abort_all_requests:
            self.scheduler.abort()
        try:
            await self.scheduler.load(given.model_path, given.weight_version)
        except RouterError as error:
            return json_response({"success": False, "message": str(error), "num_paused_requests": 0}, 400)
        return json_response(
            {"success": True, "message": "Succeeded to update model weights.", "num_paused_requests": 0}
        )

    async def tokenize(self, given: ControlBody) -> Response:
        tokens = unpack_ids(self.model.encoder.encode_prompt(given.prompt))
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": self.context_length})

    async def detokenize(self, given: ControlBody) -> Response:
        return json_response({"text": self.model.encoder.vocabulary.decode(given.tokens, given.skip_special_tokens)})

    async def ready(self, request: Request) -> Response:
        return Response(status_code=503 if self.scheduler.paused else 200)

    async def metrics(self, request: Request) -> Response:
        return PlainTextResponse(
            f"# TYPE sglang:num_running_reqs gauge\nsglang:num_running_reqs {len(self.scheduler.running)}\n"
        )

    def model_info(self) -> Json:
        names = dict.fromkeys(("model_path", "tokenizer_path", "served_model_name"), self.model.name)
        return names | {"weight_version": self.scheduler.version, "is_generation": True, "disaggregation_mode": "null"}

    def server_info(self) -> Json:
        return {key: value for key, value in self.model_info().items() if key != "is_generation"} | {
            "context_length": self.context_length,
            "incremental_streaming_output": self.incremental,
            "dp_size": 1,
            "max_total_num_tokens": self.context_length * self.scheduler.max_running,
            "max_running_requests": self.scheduler.max_running,
            "status": "ready",
        }

    def models(self) -> Json:
        return {
            "object": "list",
            "data": [{"id": self.model.name, "object": "model", "max_model_len": self.context_length}],
        }

    def loads(self) -> Json:
        return {
            "loads": [
                {"num_running_reqs": len(self.scheduler.running), "num_waiting_reqs": len(self.scheduler.waiting)}
            ]
        }


async def _refuse(exchange: Exchange, error: RouterError, stream: bool) -> None:
    if stream:
        detail = {"message": str(error), "type": error.type, "code": 400, "retryable": False}
        await exchange.events([ServerEvent(msgspec.json.encode({"error": detail})), DONE], more=False)
    else:
        await exchange.reply(msgspec.json.encode({"error": {"message": str(error)}}), 400)


def _info(report: Callable[[], Any]) -> Callable[[Request], Awaitable[Response]]:
    async def route(request: Request) -> Response:
        return json_response(report())

    return route


def _control(handle: Callable[[ControlBody], Awaitable[Response]]) -> Callable[[Request], Awaitable[Response]]:
    async def route(request: Request) -> Response:
        try:
            return await handle(msgspec.json.decode(await request.body() or b"{}", type=ControlBody))
        except (RouterError, msgspec.DecodeError) as error:
            return json_response(
                {"object": "error", "message": str(error), "type": "Bad Request", "param": None, "code": 400}, 400
            )

    return route
