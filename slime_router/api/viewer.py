"""The viewer, on a live router."""

import time

from slime_router.api.routes import Routes
from slime_router.backlog import GAUGES, OLDEST_SHOWN
from slime_router.errors import RouterError
from slime_router.generation import Json
from slime_router.rollouts.queries import OpenSessions
from slime_router.services import Services
from slime_router.shards.peers import QUICK_SECONDS
from slime_router.versions import SavedVersions
from slime_router.viewer.explorer import Answer, Explorer, Question, Source
from slime_router.viewer.routes import Run, ViewerRoutes


def source_of(services: Services) -> Source:
    rollouts = services.rollouts

    async def versions() -> SavedVersions:
        return rollouts.versions.save()

    return Source(rollouts.queries.read, services.groups.look, versions, lambda: rollouts.forest.vocabulary)


class LiveViewer(Routes):
    def __init__(self, services: Services, explorer: Explorer) -> None:
        super().__init__(services, "viewer")
        self._explorer = explorer
        self._explore = self.shards.operation(self._explore_here)
        self._usage = self.shards.operation(self._usage_here)
        self._trouble = self.shards.operation(self._trouble_here)
        run = Run(
            self._ask,
            services.groups.look,
            self._events,
            self._status,
            self._notices,
            lambda: self.rollouts.forest.vocabulary,
        )
        self.router = ViewerRoutes(run).router

    async def _ask(self, question: Question) -> list[Answer]:
        answers = await self._explore.where_possible(question)
        return [answers.get(shard) or Answer(is_missing=True) for shard in range(self.shards.count)]

    async def _explore_here(self, question: Question) -> Answer:
        return await self._explorer.answer(question)

    async def _events(self) -> Json:
        return {"events": list(self.fleet.events.latest)}

    async def _notices(self) -> list[str]:
        found = await self._trouble.where_possible(None, QUICK_SECONDS)
        down = [shard for shard in range(self.shards.count) if shard not in found]
        notices = [f"Shard {shard} does not answer, so its rollouts can neither go on nor be read." for shard in down]
        if not any(worker.usable for worker in self.fleet.workers.values()):
            notices.append("No worker can serve the policy, so nothing is being sampled.")
        return [*notices, *dict.fromkeys(filter(None, found.values()))]

    async def _trouble_here(self, _: None) -> str:
        problem = await self.rollouts.store.problem()
        if problem:
            return f"{problem[0].upper()}{problem[1:]}."
        if self.pipeline.stats["refused_for_room"] and await self.rollouts.retention.is_full():
            return "The store is at --max-disk-mb with rollouts that a reader has not passed, so new ones are refused."
        return ""

    async def _status(self) -> Json:
        usage = (await self._usage.where_possible(None, QUICK_SECONDS)).values()
        workers = []
        for worker in self.services.workers.all():
            waiting, cached, read = (
                sum(shard.get(worker.address, (0, 0, 0))[part] for shard in usage) for part in range(3)
            )
            workers.append(worker.describe() | {"waiting": waiting, "cached_share": cached / read if read else None})
        stats, history = await self.services.monitor.summary(), await self.services.monitor.history()
        return {"workers": workers, "stats": stats, "history": history, "backlog": await self._backlog()}

    async def _usage_here(self, _: None) -> dict[str, tuple[int, int, int]]:
        waiting, workers = self.pipeline.served.scheduler.waiting_by_worker(), self.fleet.workers.items()
        return {address: (waiting[address], one.cached_tokens, one.prompt_tokens) for address, one in workers}

    async def _backlog(self) -> Json:
        backlogs, now = await self.services.monitor.backlogs(), time.time()
        figures = {
            name: (max if name.endswith("_seconds") else sum)(one.gauges[name] for one in backlogs) for name in GAUGES
        }
        try:
            episodes = [
                one.described(now) for one in await self.services.sessions.running(OpenSessions(0, OLDEST_SHOWN))
            ]
        except RouterError:  # A shard is down, which a notice says.
            episodes = None
        groups = [group | {"id": f"{key:x}"} for one in backlogs for key, group in one.groups.items()]
        readers = [reader for one in backlogs for reader in one.readers]
        return figures | {"groups": groups, "episodes": episodes, "readers": readers}
