"""The viewer, on a live router."""

from slime_router.api.routes import Routes
from slime_router.generation import Json
from slime_router.services import Services
from slime_router.shards.peers import QUICK_SECONDS
from slime_router.viewer.explorer import Answer, Explorer, Question
from slime_router.viewer.routes import ViewerRoutes


class LiveViewer(Routes):
    def __init__(self, services: Services, explorer: Explorer) -> None:
        super().__init__(services, "viewer")
        self._explorer = explorer
        self._explore = self.shards.operation(self._explore_here)
        self._usage = self.shards.operation(self._usage_here)
        self.router = ViewerRoutes(self._ask, self._status, lambda: self.rollouts.forest.vocabulary).router

    async def _ask(self, question: Question) -> list[Answer]:
        return list((await self._explore.where_possible(question)).values())

    async def _explore_here(self, question: Question) -> Answer:
        return await self._explorer.answer(question)

    async def _status(self) -> Json:
        usage = (await self._usage.where_possible(None, QUICK_SECONDS)).values()
        workers = []
        for worker in self.services.workers.all():
            waiting, cached, read = (
                sum(shard.get(worker.address, (0, 0, 0))[part] for shard in usage) for part in range(3)
            )
            workers.append(worker.describe() | {"waiting": waiting, "cached_share": cached / read if read else None})
        stats, history = await self.services.monitor.summary(), await self.services.monitor.history()
        return {"workers": workers, "stats": stats, "history": history, "events": list(self.fleet.events.latest)}

    async def _usage_here(self, _: None) -> dict[str, tuple[int, int, int]]:
        waiting, workers = self.pipeline.served.scheduler.waiting_by_worker(), self.fleet.workers.items()
        return {address: (waiting[address], one.cached_tokens, one.prompt_tokens) for address, one in workers}
