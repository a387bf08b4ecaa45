"""`/health`, `/stats` and Prometheus metrics."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from slime_router.api.http import json_response
from slime_router.api.services import Services
from slime_router.errors import RouterError
from slime_router.fleet.control import fan_out
from slime_router.rollout.stats import COUNTERS, with_ratios

PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
TICK_SECONDS = 0.05
SAMPLE_SECONDS = 5
SAMPLES = 720
SAMPLED = ("turns", "sampled_tokens", "prompt_tokens", "reused_tokens", "resumes")
SCRAPE_SECONDS = 10
PEER_WAIT_SECONDS = 2

Json = dict[str, Any]


def add_up(reports: Iterable[Json]) -> Json:
    total: Json = {}
    for report in reports:
        for key, value in report.items():
            total[key] = add_up([total.get(key, {}), value]) if isinstance(value, dict) else total.get(key, 0) + value
    return total


class _Families:
    def __init__(self, families: Iterable[Metric]) -> None:
        self.collect = lambda: families


def merge_metrics(texts: Mapping[str, str], label: str) -> bytes:
    """Several Prometheus pages as one, each series labelled with the page that it came from."""
    merged: dict[str, Metric] = {}
    unreadable = GaugeMetricFamily(
        "slime_router_metrics_unreadable", "Sources whose metrics could not be had.", labels=[label]
    )
    for source, text in texts.items():
        try:
            families = list(text_string_to_metric_families(text))
        except (ValueError, IndexError):
            families = []
        unreadable.add_metric([source], not families)
        for family in families:
            samples = [sample._replace(labels=sample.labels | {label: source}) for sample in family.samples]
            family.samples = []
            merged.setdefault(family.name, family).samples += samples
    return generate_latest(_Families([*merged.values(), unreadable]))  # type: ignore[arg-type, unused-ignore]


class MonitorRoutes:
    def __init__(self, services: Services) -> None:
        self._services, self._pipeline = services, services.pipeline
        self._stats = services.shards.operation(self._stats_here)
        self._metrics = services.shards.operation(self._metrics_here)
        self._history = services.shards.operation(self._history_here)
        self._started = services.shards.operation(self._started_here)
        self._all_started = False
        self._samples: deque[tuple[int, Json]] = deque(maxlen=SAMPLES)
        self._registry = CollectorRegistry()
        self._lag = Histogram(
            "slime_router_event_loop_lag_seconds",
            "How late a timer ran.",
            buckets=(0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
            registry=self._registry,
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)  # type: ignore[arg-type, unused-ignore]

        routes = self.routes = APIRouter(tags=["monitoring"])
        routes.get("/health")(self.health)
        routes.head("/health", include_in_schema=False)(self.health)
        routes.get("/stats")(self.stats)
        routes.get("/metrics")(self.metrics)
        routes.get("/engine_metrics")(self.engine_metrics)

    async def watch(self) -> None:
        """Measure the loop's lag, and keep an hour of samples for the viewer."""
        counts, before = self._pipeline.stats, dict.fromkeys(SAMPLED, 0)
        slot = int(time.time() // SAMPLE_SECONDS)
        while True:
            due = time.monotonic() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self._lag.observe(max(time.monotonic() - due, 0))
            if slot != (slot := int(time.time() // SAMPLE_SECONDS)):
                rates = {name: (counts[name] - before[name]) / SAMPLE_SECONDS for name in SAMPLED}
                self._samples.append((slot * SAMPLE_SECONDS, rates | {"bytes": self._pipeline.ledger.cache.bytes_used}))
                before = {name: counts[name] for name in SAMPLED}
                if store := self._pipeline.ledger.store:
                    store.save_versions()

    async def health(self) -> Response:
        """The router is alive, whatever the state of its workers. With shards, it is 503 until all have started."""
        if not self._all_started:
            answers = await self._started.where_possible(None, PEER_WAIT_SECONDS)
            count = self._services.shards.count
            self._all_started = len(answers) == count or any(answers.values())
            if not self._all_started:
                raise RouterError(f"only {len(answers)} of {count} shards have started", 503)
        return json_response({"status": "ok"} | ({"shards": urls} if (urls := self._services.shards.urls) else {}))

    async def _started_here(self, _: None) -> bool:
        return self._all_started

    def _report(self) -> Json:
        ledger = self._pipeline.ledger
        cache = ledger.cache
        return self._pipeline.stats.report() | {
            "evicted": {cause: cache.counts[cause] for cause in COUNTERS["evicted"][1]},
            "in_flight": len(self._pipeline.jobs),
            "memory": {
                "bytes": cache.bytes_used,
                "max_bytes": int(cache.max_bytes),
                "tokens": cache.tokens,
                "turns": cache.turns,
                "rollouts": len(cache.rollouts),
            },
            "disk_bytes": ledger.store.used_bytes if ledger.store else 0,
        }

    async def _stats_here(self, _: None) -> Json:
        return self._report()

    async def summary(self) -> Json:
        reports, versions = await self._stats.where_possible(None, SCRAPE_SECONDS), self._pipeline.fleet.versions
        return with_ratios(add_up(reports.values())) | {
            "weight_version": versions.current,
            "epoch": versions.epoch,
            "shards": {"up": len(reports), "total": self._services.shards.count},
        }

    async def stats(self) -> Response:
        """Counters since start, over all shards."""
        return json_response(await self.summary())

    async def _history_here(self, _: None) -> dict[int, Json]:
        return dict(self._samples)

    async def history(self) -> list[Json]:
        shards = (await self._history.where_possible(None, SCRAPE_SECONDS)).values()
        times = sorted({moment for samples in shards for moment in samples})
        return [add_up(samples.get(moment, {}) for samples in shards) | {"time": moment} for moment in times]

    def collect(self) -> Iterator[Metric]:
        report = self._report()
        for name, (description, causes) in COUNTERS.items():
            counter = CounterMetricFamily(f"slime_router_{name}", description, labels=["cause"] if causes else [])
            for labels, value in [([cause], report[name][cause]) for cause in causes] or [([], report[name])]:
                counter.add_metric(labels, value)
            yield counter
        yield GaugeMetricFamily("slime_router_in_flight", "Generations in flight.", report["in_flight"])
        yield GaugeMetricFamily("slime_router_disk_bytes", "Size of the store.", report["disk_bytes"])
        for name, value in report["memory"].items():
            yield GaugeMetricFamily(f"slime_router_cache_{name}", f"The cache's {name.replace('_', ' ')}.", value)
        states = [worker.state for worker in self._pipeline.fleet.workers.values()]
        workers = GaugeMetricFamily("slime_router_workers", "Workers by state.", labels=["state"])
        for state in ("healthy", "paused", "stale", "down"):
            workers.add_metric([state], states.count(state))
        yield workers

    async def _metrics_here(self, _: None) -> str:
        return generate_latest(self._registry).decode()

    async def metrics(self) -> Response:
        """The router's own metrics."""
        texts, count = await self._metrics.where_possible(None, SCRAPE_SECONDS), self._services.shards.count
        if count == 1:
            return Response(texts[0], media_type=PROMETHEUS)
        pages = {str(shard): texts.get(shard, "") for shard in range(count)}
        return Response(await asyncio.to_thread(merge_metrics, pages, "shard"), media_type=PROMETHEUS)

    async def engine_metrics(self) -> Response:
        """Every live worker's metrics, labelled `worker_addr`."""
        fleet = self._pipeline.fleet
        answers = await fan_out(fleet.upstream, fleet.live(), "GET", "/metrics", None, SCRAPE_SECONDS)
        pages = {worker.url: body.decode(errors="replace") if status == 200 else "" for worker, status, body in answers}
        return Response(await asyncio.to_thread(merge_metrics, pages, "worker_addr"), media_type=PROMETHEUS)
