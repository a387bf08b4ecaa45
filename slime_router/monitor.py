"""The router's figures over all shards: counters, gauges, and an hour of rates."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable

from slime_router.backlog import Backlog, backlog_of
from slime_router.errors import RouterError
from slime_router.generate.pipeline import Pipeline
from slime_router.generation import Json
from slime_router.metrics import RouterMetrics, merge_pages
from slime_router.rollouts.rollouts import Rollouts
from slime_router.shards.groups import ShardGroups
from slime_router.shards.peers import QUICK_SECONDS, Shards
from slime_router.stats import COUNTERS, with_ratios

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


class Monitor:
    def __init__(self, pipeline: Pipeline, rollouts: Rollouts, groups: ShardGroups, shards: Shards) -> None:
        self._groups = groups
        self._pipeline = pipeline
        self._rollouts = rollouts
        self._fleet = pipeline.served.fleet
        self._shards = shards
        self._started = self._shards.operation(self._started_here)
        self._stats = self._shards.operation(self._stats_here)
        self._metrics = self._shards.operation(self._metrics_here)
        self._history = self._shards.operation(self._history_here)
        self._backlog = self._shards.operation(self._backlog_here)
        self._all_started = False
        self._samples: deque[tuple[int, Json]] = deque(maxlen=SAMPLES)
        self._prometheus = RouterMetrics(self._report, pipeline.models)

    def start(self) -> None:
        self._fleet.network.background.spawn(self._measure_lag())
        self._fleet.network.background.spawn(self._take_samples())

    async def _measure_lag(self) -> None:
        while True:
            due = time.monotonic() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self._prometheus.lag.observe(max(time.monotonic() - due, 0))

    async def _take_samples(self) -> None:
        """Keep an hour of rates for the viewer. All shards take theirs at the same moments."""
        counts, before = self._pipeline.stats, dict.fromkeys(SAMPLED, 0)
        moment = int(time.time() // SAMPLE_SECONDS) * SAMPLE_SECONDS
        while True:
            moment += SAMPLE_SECONDS
            await asyncio.sleep(min(moment - time.time(), SAMPLE_SECONDS))
            rates = {name: (counts[name] - before[name]) / SAMPLE_SECONDS for name in SAMPLED}
            self._samples.append((moment, rates | {"bytes": self._rollouts.cache.bytes_used}))
            before = {name: counts[name] for name in SAMPLED}
            self._rollouts.store.save_versions()

    async def require_all_started(self) -> None:
        if self._all_started:
            return
        answers = await self._started.where_possible(None, QUICK_SECONDS)
        self._all_started = len(answers) == self._shards.count or any(answers.values())
        if not self._all_started:
            raise RouterError(f"only {len(answers)} of {self._shards.count} shards have started", 503)

    async def _started_here(self, _: None) -> bool:
        return self._all_started

    async def summary(self) -> Json:
        reports = await self._stats.where_possible(None, SCRAPE_SECONDS)
        return with_ratios(add_up(reports.values())) | {
            "weight_version": self._fleet.versions.current,
            "epoch": self._fleet.versions.epoch,
            "data_dir": str(self._rollouts.store.database.path.parent.absolute()),
            "shards": {"up": len(reports), "total": self._shards.count},
        }

    async def _stats_here(self, _: None) -> Json:
        return self._report()

    def _report(self) -> Json:
        cache, store = self._rollouts.cache, self._rollouts.store
        return self._pipeline.stats.report() | {
            "evicted": {cause: cache.evicted[cause] for cause in COUNTERS["evicted"][1]},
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
        shards = (await self._history.where_possible(None, SCRAPE_SECONDS)).values()
        moments = sorted({moment for samples in shards for moment in samples})
        return [add_up(samples.get(moment, {}) for samples in shards) | {"time": moment} for moment in moments]

    async def _history_here(self, _: None) -> dict[int, Json]:
        return dict(self._samples)

    async def backlogs(self) -> list[Backlog]:
        return list((await self._backlog.where_possible(None, SCRAPE_SECONDS)).values())

    async def _backlog_here(self, _: None) -> Backlog:
        return await backlog_of(self._rollouts, self._fleet, self._groups, has_feed=not self._shards.index)

    async def metrics(self) -> bytes:
        found = await self._metrics.where_possible(None, SCRAPE_SECONDS)
        if self._shards.count == 1:
            return found[0].encode()
        pages = {str(shard): found.get(shard, "") for shard in range(self._shards.count)}
        return await asyncio.to_thread(merge_pages, pages, "shard")

    async def _metrics_here(self, _: None) -> str:
        return self._prometheus.page(await self._backlog_here(None))
