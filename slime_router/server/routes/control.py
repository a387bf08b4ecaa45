"""Fleet control, in SGLang's words, and every other route that is a worker's and not the router's.

No route that changes a worker goes to just one in silence: it goes to all, or is refused, or is logged.
"""

import logging
import time

from fastapi import Request, Response
from msgspec import Struct

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.engines.base import Control
from slime_router.fleet import transfer
from slime_router.fleet.control import fan_out, require_all
from slime_router.generate import aborts
from slime_router.protocols.passthrough import to_worker
from slime_router.server.routes.base import Routes, documented
from slime_router.server.services import Services
from slime_router.shards.operations import on_live
from slime_router.web.exchange import JSON, Exchange, ExchangeResponse, json_response
from slime_router.web.relay import forwarded_headers

logger = logging.getLogger(__name__)

# Routes that change a worker and mean the same on each, with the seconds that each may take.
FOR_ALL = {
    "/pause_generation": 600,
    "/continue_generation": 60,
    "/flush_cache": 600,
    "/update_weight_version": 60,
    "/update_weights_from_disk": 3600,
    "/update_weights_from_distributed": 3600,
    "/begin_weight_update": 3600,
    "/end_weight_update": 3600,
    "/post_process_weights": 3600,
    "/destroy_weights_update_group": 600,
    "/load_lora_adapter": 3600,
    "/unload_lora_adapter": 3600,
    "/release_memory_occupation": 3600,
    "/resume_memory_occupation": 3600,
    "/set_internal_state": 60,
    "/slow_down": 60,
    "/configure_logging": 60,
    "/set_trace_level": 60,
    "/freeze_gc": 60,
    "/start_profile": 600,
    "/stop_profile": 3600,
    "/start_expert_distribution_record": 600,
    "/stop_expert_distribution_record": 600,
    "/dump_expert_distribution_record": 600,
    "/add_external_corpus": 3600,
    "/remove_external_corpus": 600,
    "/clear_hicache_storage_backend": 600,
    "/hicache/storage-backend/clear": 600,
    # vLLM's own words, and TensorRT-LLM's.
    "/pause": 3600,
    "/resume": 60,
    "/sleep": 3600,
    "/wake_up": 3600,
    "/abort_requests": 60,
    "/reset_prefix_cache": 600,
    "/reset_encoder_cache": 600,
    "/reset_mm_cache": 600,
    "/v1/load_lora_adapter": 3600,
    "/v1/unload_lora_adapter": 3600,
    "/release_memory": 3600,
    "/resume_memory": 3600,
}
# Routes that only read, although they are posted to.
READ_ONLY = ("/v1/", "/generate", "/tokenize", "/detokenize", "/encode", "/classify", "/parse_function_call",
             "/separate_reasoning", "/get_weights_by_name", "/invocations")  # fmt: skip
# Any other route with one of these in its name is about one worker's own GPUs, ranks or role. So it is with
# `/update_weights_from_tensor`, `_from_ipc` and `/init_weights_update_group`, whose bodies differ for each worker.
ONE_WORKERS_STATE = ("weight", "lora", "memory", "cache", "pd_role", "collective_rpc")
# Workers' own routes that generate. They cannot be recorded, so they are counted.
GENERATING = ("/invocations", "/vertex_generate", "/api/chat", "/api/generate")
TOKENIZING = ("/tokenize", "/v1/tokenize")
READING_METHODS = ("GET", "HEAD", "OPTIONS")


class Abort(Struct):
    rid: str | None = None
    abort_all: bool | None = False


class ControlRoutes(Routes):
    """This takes every path that is left, so it comes last."""

    def __init__(self, services: Services) -> None:
        super().__init__(services, "fleet control")
        router = self.router
        router.post("/abort_request", openapi_extra=documented(Abort))(self.abort_request)
        methods = [*READING_METHODS, "POST", "PUT", "PATCH", "DELETE"]
        router.api_route("/{path:path}", methods=methods, include_in_schema=False)(self.any_other)

    async def abort_request(self, request: Request) -> Response:
        """End generations for good: none is resumed."""
        abort = await self.exchange(request).read(Abort)
        if not abort.rid and not abort.abort_all:
            raise RouterError("give a `rid`, or `abort_all: true`")
        rid = None if abort.abort_all else abort.rid
        await self._abort(rid, self.shards.index)
        return Response()

    @on_live()
    async def _abort(self, rid: str | None, receiver: int) -> None:
        """Only the shard that received the request tells the workers on which we have nothing running."""
        frozen = self.pipeline.models.frozen
        meant = [one for one in self.pipeline.in_flight if rid or one.request.caller.model not in frozen]
        await aborts.abort(self.fleet, meant, rid, tell_all_workers=receiver == self.shards.index)

    async def _for_all(self, request: Request) -> Response:
        exchange, path = self.exchange(request), request.scope["path"]
        body = await exchange.body()
        exchange.parse(body, Json)
        method = "POST" if path == "/flush_cache" else request.method
        headers = {name: value for name, value in forwarded_headers(exchange).items() if name.startswith("x-")}
        seconds = FOR_ALL.get(path, transfer.SECONDS)
        return await self._send_to_all(Control(method, path, request.url.query, body or b"{}", headers, seconds))

    async def _send_to_all(self, control: Control) -> Response:
        fleet = self.fleet
        await fleet.check(worker for worker in fleet.workers.values() if not worker.alive)
        if not fleet.live():
            raise RouterError(f"no worker is up to take {control.path}", 503)
        began, workers, had = time.time(), fleet.live(), fleet.versions.current
        orders = await transfer.for_each(control, workers, had)
        answers = await fan_out((one, one.engine.control(order)) for one, order in zip(workers, orders, strict=True))
        await self._follow(orders[0], [answer.worker.address for answer in answers if answer.succeeded], began, had)
        require_all(control.path, answers)
        first = answers[0].body
        return Response(first, media_type=JSON.decode() if first.startswith(b"{") else "text/plain")

    @on_live()
    async def _follow(self, control: Control, taken_by: list[str], began: float, had: str) -> None:
        await self.fleet.follow(control, taken_by, began, had)
        await self.services.workers.store_registrations()

    async def any_other(self, request: Request) -> Response:
        path, workers = request.scope["path"], self.fleet.live()
        if path == "/get_world_size" and transfer.takes_transfers(workers):
            return json_response({"world_size": sum(await transfer.world_sizes(workers, request.url.query))})
        is_transfer = path in transfer.ROUTES and transfer.takes_transfers(workers)
        if (path in FOR_ALL or is_transfer) and request.method in ("GET", "POST", "PUT"):
            return await self._for_all(request)
        return ExchangeResponse(self.config, self._to_one)

    async def _to_one(self, exchange: Exchange) -> None:
        method, path, count = exchange.scope["method"], exchange.scope["path"], len(self.fleet.workers)
        if path in GENERATING:
            self.pipeline.stats["unrecorded"].labels("passed_through").inc()
        elif count > 1 and method not in READING_METHODS and not path.startswith(READ_ONLY):
            if any(word in path for word in ONE_WORKERS_STATE):
                advice = "send it to each of those that GET /workers lists"
                raise RouterError(f"{path:.80} changes a single worker, and the router has {count}: {advice}")
            logger.warning("%s %r goes to only one of the %d workers", method, path[:80], count)
        body = await exchange.body()
        if path in TOKENIZING and exchange.parse(body, Json).get("messages"):
            raise RouterError(
                f"{path} cannot give a chat's prompt: a worker would tokenize earlier replies again, where the router "
                "uses the ids that were sampled. Send return_token_ids with the chat, and read prompt_token_ids"
            )
        await to_worker(self.pipeline, exchange, body, repeatable=method == "GET")
