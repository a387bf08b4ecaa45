"""`/health`, `/stats`, `/metrics` and `/engine_metrics`."""

import asyncio

from fastapi import Response

from slime_router.api.routes import Routes
from slime_router.errors import RouterError
from slime_router.fleet.control import fan_out
from slime_router.metrics import merge_pages
from slime_router.rollouts.store.writer import FULL_ADVICE
from slime_router.services import Services
from slime_router.web.exchange import json_response

PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


class MonitorRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "monitoring")
        router = self.router
        router.get("/health")(self.health)
        router.head("/health", include_in_schema=False)(self.health)
        router.get("/stats")(self.stats)
        router.get("/metrics")(self.metrics)
        router.get("/engine_metrics")(self.engine_metrics)

    async def health(self) -> Response:
        """The router is alive, whatever the state of its workers. It is 503 while the disk is full, or shards start."""
        await self.services.monitor.require_all_started()
        if await self.rollouts.store.is_full():
            raise RouterError(f"the store's disk is full, so turns are refused: {FULL_ADVICE}", 503)
        if self.shards.urls:
            return json_response({"status": "ok", "shards": self.shards.urls})
        return json_response({"status": "ok"})

    async def stats(self) -> Response:
        """Counters since start, over all shards."""
        return json_response(await self.services.monitor.summary())

    async def metrics(self) -> Response:
        """The router's own metrics."""
        return Response(await self.services.monitor.metrics(), media_type=PROMETHEUS)

    async def engine_metrics(self) -> Response:
        """Every live worker's metrics, labelled `worker_addr`."""
        pages, live = {}, [worker for worker in self.services.workers.all() if worker.alive]
        for worker, status, body in await fan_out((worker, worker.engine.metrics()) for worker in live):
            pages[worker.url] = body.decode(errors="replace") if status == 200 else ""
        return Response(await asyncio.to_thread(merge_pages, pages, "worker_addr"), media_type=PROMETHEUS)
