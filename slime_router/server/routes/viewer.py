"""The viewer, on a live router."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.fleet.events import FleetEvent
from slime_router.server.metrics.backlog import BACKLOG_GAUGES, OLDEST_SHOWN
from slime_router.server.services import Services
from slime_router.shards.operations import on_live
from slime_router.shards.peers import QUICK_SECONDS
from slime_router.viewer import notices
from slime_router.viewer.explorer import Explorer
from slime_router.viewer.routes import ViewerRoutes

T = TypeVar("T")


async def _unless_a_shard_is_down(call: Awaitable[T]) -> T | None:
    """If one is, a notice says so."""
    try:
        return await asyncio.wait_for(call, QUICK_SECONDS)
    except (RouterError, TimeoutError):
        return None


class LiveViewer(ViewerRoutes):
    def __init__(self, services: Services, explorer: Explorer) -> None:
        super().__init__(explorer)
        self.services = services
        self.fleet = services.served.fleet

    async def events(self) -> list[FleetEvent]:
        return list(self.fleet.events.latest)

    async def problems(self) -> list[str]:
        found, readers = await asyncio.gather(
            self._store_problem(), _unless_a_shard_is_down(self.services.groups.delivery.latest_groups())
        )
        down = [shard for shard in range(self.shards.count) if shard not in found]
        return [
            *(f"Shard {shard} does not answer, so its rollouts can neither go on nor be read." for shard in down),
            *notices.of_workers(self.fleet.workers.values()),
            *dict.fromkeys(filter(None, found.values())),
            *(notice for name, latest in (readers or {}).items() for notice in notices.of_reader(name, latest)),
        ]

    @on_live(QUICK_SECONDS)
    async def _store_problem(self) -> str:
        problem = await self.services.rollouts.store.problem()
        if problem:
            return f"{problem[0].upper()}{problem[1:]}."
        if self.services.rollouts.stats.value("refused_for_room") and await self.services.rollouts.retention.is_full():
            return "The store is at --max-disk-mb with rollouts that a reader has not passed, so new ones are refused."
        return ""

    async def status(self) -> Json:
        monitor = self.services.monitor
        by_shard, stats, history, backlog = await asyncio.gather(
            self._usage(), monitor.summary(), monitor.history(), self._backlog()
        )
        workers = []
        for worker in self.services.workers.all():
            waiting, cached, read = (
                sum(shard.get(worker.address, (0, 0, 0))[part] for shard in by_shard.values()) for part in range(3)
            )
            workers.append(worker.describe() | {"waiting": waiting, "cached_share": cached / read if read else None})
        return {"workers": workers, "stats": stats, "history": history, "backlog": backlog}

    @on_live(QUICK_SECONDS)
    async def _usage(self) -> dict[str, tuple[int, int, int]]:
        waiting, workers = self.services.served.scheduler.waiting_by_worker(), self.fleet.workers.items()
        return {address: (waiting[address], one.cached_tokens, one.prompt_tokens) for address, one in workers}

    async def _backlog(self) -> Json:
        by_shard, running = await asyncio.gather(
            self.services.monitor.backlog(), _unless_a_shard_is_down(self.services.sessions.running(0, OLDEST_SHOWN))
        )
        backlogs, now = by_shard.values(), time.time()
        figures = {
            name: (max if name.endswith("_seconds") else sum)(one.gauges[name] for one in backlogs)
            for name in BACKLOG_GAUGES
        }
        episodes = [one.described(now) for one in running or ()]
        groups = [group | {"id": f"{key:x}"} for one in backlogs for key, group in one.groups.items()]
        readers = [reader for one in backlogs for reader in one.readers]
        return figures | {"groups": groups, "episodes": episodes, "readers": readers}
