"""`/health`, `/stats`, `/metrics` and `/engine_metrics`."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable

from fastapi import Response

from slime_router.api.metrics import RouterMetrics, merge_pages
from slime_router.api.routes import Routes
from slime_router.errors import RouterError
from slime_router.fleet.control import fan_out
from slime_router.generation import Json
from slime_router.ledger.store import FULL_ADVICE
from slime_router.peers import QUICK_SECONDS
from slime_router.services import Services
from slime_router.stats import COUNTERS, with_ratios
from slime_router.web.exchange import json_response

PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
TICK_SECONDS = 0.05
SAMPLE_SECONDS = 5
SAMPLES = 720
SAMPLED = ("turns", "sampled_tokens", "prompt_tokens", "reused_tokens", "resumes")
SCRAPE_SECONDS = 10


def add_up(reports: Iterable[Json]) -> Json:
    total: Json = {}
    for report in reports:
        for key, value in report.items():
            if isinstance(value, dict):
                total[key] = add_up([total.get(key, {}), value])
            else:
                total[key] = total.get(key, 0) + value
    return total


class MonitorRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "monitoring")
        self._started = self.shards.operation(self._started_here)
        self._stats = self.shards.operation(self._stats_here)
        self._metrics = self.shards.operation(self._metrics_here)
        self._history = self.shards.operation(self._history_here)
        self._all_started = False
        self._samples: deque[tuple[int, Json]] = deque(maxlen=SAMPLES)
        self._prometheus = RouterMetrics(self._report, self.fleet)

        router = self.router
        router.get("/health")(self.health)
        router.head("/health", include_in_schema=False)(self.health)
        router.get("/stats")(self.stats)
        router.get("/metrics")(self.metrics)
        router.get("/engine_metrics")(self.engine_metrics)

    def start(self) -> None:
        self.fleet.network.background.spawn(self._measure_lag())
        self.fleet.network.background.spawn(self._take_samples())

    async def _measure_lag(self) -> None:
        while True:
            due = time.monotonic() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self._prometheus.lag.observe(max(time.monotonic() - due, 0))

    async def _take_samples(self) -> None:
        """Keep an hour of rates for the viewer. All shards take theirs at the same moments."""
        counts, before = self.pipeline.stats, dict.fromkeys(SAMPLED, 0)
        moment = int(time.time() // SAMPLE_SECONDS) * SAMPLE_SECONDS
        while True:
            moment += SAMPLE_SECONDS
            await asyncio.sleep(min(moment - time.time(), SAMPLE_SECONDS))
            rates = {name: (counts[name] - before[name]) / SAMPLE_SECONDS for name in SAMPLED}
            self._samples.append((moment, rates | {"bytes": self.ledger.cache.bytes_used}))
            before = {name: counts[name] for name in SAMPLED}
            if self.ledger.store:
                self.ledger.store.save_versions()

    async def health(self) -> Response:
        """The router is alive, whatever the state of its workers. It is 503 while the disk is full, or shards start."""
        shards = self.shards
        if not self._all_started:
            answers = await self._started.where_possible(None, QUICK_SECONDS)
            self._all_started = len(answers) == shards.count or any(answers.values())
            if not self._all_started:
                raise RouterError(f"only {len(answers)} of {shards.count} shards have started", 503)
        if self.ledger.store and await self.ledger.store.is_full():
            raise RouterError(f"the store's disk is full, so turns are refused: {FULL_ADVICE}", 503)
        if shards.urls:
            return json_response({"status": "ok", "shards": shards.urls})
        return json_response({"status": "ok"})

    async def _started_here(self, _: None) -> bool:
        return self._all_started

    async def stats(self) -> Response:
        """Counters since start, over all shards."""
        return json_response(await self.summary())

    async def summary(self) -> Json:
        reports = await self._stats.where_possible(None, SCRAPE_SECONDS)
        return with_ratios(add_up(reports.values())) | {
            "weight_version": self.fleet.versions.current,
            "epoch": self.fleet.versions.epoch,
            "shards": {"up": len(reports), "total": self.shards.count},
        }

    async def _stats_here(self, _: None) -> Json:
        return self._report()

    def _report(self) -> Json:
        cache, store = self.ledger.cache, self.ledger.store
        return self.pipeline.stats.report() | {
            "evicted": {cause: cache.counts[cause] for cause in COUNTERS["evicted"][1]},
            "in_flight": len(self.pipeline.jobs),
            "waiting": len(self.pipeline.admission.waiting),
            "memory": {
                "bytes": cache.bytes_used,
                "max_bytes": int(cache.max_bytes),
                "tokens": cache.tokens,
                "turns": cache.turns,
                "rollouts": len(cache.rollouts),
            },
            "disk_bytes": store.used_bytes if store else 0,
            "disk_room_bytes": store.disk.room if store else 0,
        }

    async def history(self) -> list[Json]:
        shards = (await self._history.where_possible(None, SCRAPE_SECONDS)).values()
        moments = sorted({moment for samples in shards for moment in samples})
        return [add_up(samples.get(moment, {}) for samples in shards) | {"time": moment} for moment in moments]

    async def _history_here(self, _: None) -> dict[int, Json]:
        return dict(self._samples)

    async def metrics(self) -> Response:
        """The router's own metrics."""
        found = await self._metrics.where_possible(None, SCRAPE_SECONDS)
        if self.shards.count == 1:
            return Response(found[0], media_type=PROMETHEUS)
        pages = {str(shard): found.get(shard, "") for shard in range(self.shards.count)}
        return Response(await asyncio.to_thread(merge_pages, pages, "shard"), media_type=PROMETHEUS)

    async def _metrics_here(self, _: None) -> str:
        return self._prometheus.page()

    async def engine_metrics(self) -> Response:
        """Every live worker's metrics, labelled `worker_addr`."""
        pages = {}
        for worker, status, body in await fan_out((worker, worker.engine.metrics()) for worker in self.fleet.live()):
            pages[worker.url] = body.decode(errors="replace") if status == 200 else ""
        return Response(await asyncio.to_thread(merge_pages, pages, "worker_addr"), media_type=PROMETHEUS)
