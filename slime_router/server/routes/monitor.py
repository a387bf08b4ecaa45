"""`/health`, `/stats`, `/demand`, `/metrics` and `/engine_metrics`."""

import asyncio
from collections import Counter

from fastapi import Response

from slime_router.core.demand import RouterStatus
from slime_router.core.errors import RouterError
from slime_router.fleet.control import fan_out
from slime_router.server.metrics.prometheus import merge_pages
from slime_router.server.routes.base import Routes
from slime_router.server.services import Services
from slime_router.web.exchange import json_response

PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
USUAL_CAPACITY = 256  # Of a worker that does not say how many requests it runs at once.


class MonitorRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "monitoring")
        router = self.router
        router.get("/health")(self.health)
        router.head("/health", include_in_schema=False)(self.health)
        router.get("/stats")(self.stats)
        router.get("/demand")(self.demand)
        router.get("/metrics")(self.metrics)
        router.get("/engine_metrics")(self.engine_metrics)

    async def health(self) -> Response:
        """The router is alive, whatever the state of its workers. It is 503 while it cannot store, or shards start."""
        await self.services.monitor.require_all_started()
        problem = await self.rollouts.store.problem()
        if problem:
            raise RouterError(problem, 503)
        if self.shards.urls:
            return json_response({"status": "ok", "shards": self.shards.urls})
        return json_response({"status": "ok"})

    async def stats(self) -> Response:
        """Counters since start, over all shards."""
        return json_response(await self.services.monitor.summary())

    async def demand(self, reader: str | None = None) -> Response:
        """What the workers and the trainer have room for. `slime-router run` paces itself by it."""
        self.fleet.renew_loads()
        await self.fleet.refresh()
        stats, workers = await self.services.monitor.summary(), self.fleet.workers.values()
        usable = [worker for worker in workers if worker.usable and worker.role != "prefill"]
        if stats["shards"]["up"] < stats["shards"]["total"]:
            raise RouterError(f"only {stats['shards']['up']} of {stats['shards']['total']} shards are up", 503)
        capacity = sum(worker.config.capacity or USUAL_CAPACITY for worker in usable)
        status = RouterStatus(
            **{name: stats[name] for name in ("data_dir", "weight_version", "epoch", "requests", "in_flight")},
            lineage=self.fleet.versions.lineage,
            store=await self.services.groups.store_name(),
            queued=stats["waiting"] + sum(one.reported_load.waiting for one in usable if one.reported_load),
            capacity=min(capacity, self.pipeline.max_in_flight * self.shards.count // 2),
            workers=Counter(worker.state for worker in workers),
            frozen_models=list(stats["frozen_models"]),
            trainer=await self.services.groups.delivery.demand(reader),
        )
        return json_response(status)

    async def metrics(self) -> Response:
        """The router's own metrics."""
        return Response(await self.services.monitor.metrics(), media_type=PROMETHEUS)

    async def engine_metrics(self) -> Response:
        """Every live worker's metrics, labelled `worker_addr`."""
        pages, live = {}, [worker for worker in self.services.workers.all() if worker.alive]
        for worker, status, body in await fan_out((worker, worker.engine.metrics()) for worker in live):
            pages[worker.url] = body.decode(errors="replace") if status == 200 else ""
        return Response(await asyncio.to_thread(merge_pages, pages, "worker_addr"), media_type=PROMETHEUS)
