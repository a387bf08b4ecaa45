"""The router's figures over all shards: counters, gauges, and an hour of rates."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable

from prometheus_client import Histogram, ProcessCollector, generate_latest

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.core.stats import with_ratios
from slime_router.generate.pipeline import Pipeline
from slime_router.rollouts.groups.groups import Groups
from slime_router.rollouts.rollouts import Rollouts
from slime_router.server.metrics.backlog import Backlog, backlog_of
from slime_router.server.metrics.prometheus import gauges_page, merge_pages
from slime_router.shards.operations import Sharded, on_live
from slime_router.shards.peers import QUICK_SECONDS, Shards

TICK_SECONDS = 0.05
SAMPLE_SECONDS = 5
SAMPLES = 720
SAMPLED = ("turns", "sampled_tokens", "prompt_tokens", "reused_tokens", "resumes")
SCRAPE_SECONDS = 10
LAG_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


def add_up(reports: Iterable[Json]) -> Json:
    total: Json = {}
    for report in reports:
        for key, value in report.items():
            if isinstance(value, dict):
                total[key] = add_up([total.get(key, {}), value])
            else:
                total[key] = total.get(key, 0) + value
    return total


class Monitor(Sharded):
    def __init__(self, pipeline: Pipeline, rollouts: Rollouts, groups: Groups, shards: Shards) -> None:
        super().__init__(shards)
        self._groups = groups
        self._pipeline = pipeline
        self._rollouts = rollouts
        self._fleet = pipeline.served.fleet
        self._all_started = False
        self._samples: deque[tuple[int, Json]] = deque(maxlen=SAMPLES)
        registry = rollouts.stats.registry
        self._lag = Histogram(
            "slime_router_event_loop_lag_seconds", "How late a timer ran.", buckets=LAG_BUCKETS, registry=registry
        )
        ProcessCollector(registry=registry)

    def start(self) -> None:
        self._fleet.network.background.spawn(self._measure_lag())
        self._fleet.network.background.spawn(self._take_samples())

    async def _measure_lag(self) -> None:
        while True:
            due = time.monotonic() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self._lag.observe(max(time.monotonic() - due, 0))

    async def _take_samples(self) -> None:
        """Keep an hour of rates for the viewer. All shards take theirs at the same moments."""
        before = dict.fromkeys(SAMPLED, 0)
        moment = int(time.time() // SAMPLE_SECONDS) * SAMPLE_SECONDS
        while True:
            moment += SAMPLE_SECONDS
            await asyncio.sleep(min(moment - time.time(), SAMPLE_SECONDS))
            counts = {name: self._rollouts.stats.value(name) for name in SAMPLED}
            rates = {name: (counts[name] - before[name]) / SAMPLE_SECONDS for name in SAMPLED}
            self._samples.append((moment, rates | {"bytes": self._rollouts.cache.bytes_used}))
            before = counts
            self._rollouts.store.save_versions()

    async def require_all_started(self) -> None:
        if self._all_started:
            return
        answers = await self._has_seen_all_start()
        self._all_started = len(answers) == self.shards.count or any(answers.values())
        if not self._all_started:
            raise RouterError(f"only {len(answers)} of {self.shards.count} shards have started", 503)

    @on_live(QUICK_SECONDS)
    async def _has_seen_all_start(self) -> bool:
        return self._all_started

    async def summary(self) -> Json:
        reports = await self._reports()
        return with_ratios(add_up(reports.values())) | {
            "weight_version": self._fleet.versions.current,
            "epoch": self._fleet.versions.epoch,
            "data_dir": str(self._rollouts.store.database.path.parent.absolute()),
            "shards": {"up": len(reports), "total": self.shards.count},
        }

    @on_live(SCRAPE_SECONDS)
    async def _reports(self) -> Json:
        return self._report()

    def _report(self) -> Json:
        cache, store = self._rollouts.cache, self._rollouts.store
        stats = self._rollouts.stats
        for cause, count in cache.evicted.items():  # The cache counts for itself, since `radix` stands alone.
            stats["evicted"].labels(cause).inc(count - stats.value("evicted", cause))
        return stats.report() | {
            "in_flight": len(self._pipeline.in_flight),
            "waiting": len(self._pipeline.served.scheduler.waiting),
            "memory": {
                "bytes": cache.bytes_used,
                "max_bytes": int(cache.max_bytes),
                "tokens": cache.forest.tokens,
                "turns": cache.forest.turns,
                "rollouts": len(cache.rollouts),
            },
            "frozen_models": {
                name: model.report() | {"unscored_rollouts": self._pipeline.teaching.waiting(name)}
                for name, model in self._pipeline.models.frozen.items()
            },
            "disk_bytes": store.used_bytes,
            "max_disk_bytes": int(store.max_bytes),
            "disk_room_bytes": store.disk.room,
        }

    async def history(self) -> list[Json]:
        shards = (await self._shards_samples()).values()
        moments = sorted({moment for samples in shards for moment in samples})
        return [add_up(samples.get(moment, {}) for samples in shards) | {"time": moment} for moment in moments]

    @on_live(SCRAPE_SECONDS)
    async def _shards_samples(self) -> dict[int, Json]:
        return dict(self._samples)

    @on_live(SCRAPE_SECONDS)
    async def backlog(self) -> Backlog:
        return await backlog_of(self._rollouts, self._fleet, self._groups)

    async def metrics(self) -> bytes:
        found = await self._pages()
        if self.shards.count == 1:
            return found[0].encode()
        pages = {str(shard): found.get(shard, "") for shard in range(self.shards.count)}
        return await asyncio.to_thread(merge_pages, pages, "shard")

    @on_live(SCRAPE_SECONDS)
    async def _pages(self) -> str:
        backlog = await backlog_of(self._rollouts, self._fleet, self._groups)
        gauges = gauges_page(self._report(), backlog, self._pipeline.models)
        return (generate_latest(self._rollouts.stats.registry) + gauges).decode()
