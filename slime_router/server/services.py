"""Everything that a router holds. Routes work with it, and hold nothing themselves."""

from pathlib import Path

from radix.spelling import Vocabulary
from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.core.pacing import Pacer
from slime_router.core.stats import Stats
from slime_router.core.versions import Age, Versions
from slime_router.fleet.events import FleetEvent
from slime_router.fleet.fleet import Fleet
from slime_router.generate.pipeline import Pipeline
from slime_router.generate.served_model import ModelFiles, ServedModel
from slime_router.protocols import PROTOCOLS
from slime_router.protocols.shard_choice import ShardChooser
from slime_router.rollouts.groups.groups import Groups
from slime_router.rollouts.queries import Queries
from slime_router.rollouts.rewards import Rewards
from slime_router.rollouts.rollouts import Rollouts
from slime_router.server.metrics.monitor import Monitor
from slime_router.server.sessions import Sessions
from slime_router.server.timeouts import enforce_timeouts
from slime_router.server.workers import WorkerRegistry
from slime_router.shards.peers import Shards


class LiveQueries(Queries):
    def __init__(self, shards: Shards, rollouts: Rollouts, fleet: Fleet) -> None:
        super().__init__(shards, rollouts.reader)
        self._rollouts = rollouts
        self._fleet = fleet

    async def vocabulary(self) -> Vocabulary:
        return self._rollouts.forest.vocabulary

    async def versions(self, age: Age | None = None) -> Versions:
        """A trainer may just have updated the workers behind our back."""
        if age and age.is_bounded:
            await self._fleet.check(self._fleet.live())
        elif age:
            await self._fleet.refresh()
        return self._rollouts.versions

    def settled(self) -> int:
        return self._rollouts.settled()


class Services:
    def __init__(self, config: Config, files: ModelFiles, folder: Path, shards: Shards) -> None:
        self.config = config
        self.shards = shards
        self.is_stopping = False  # Then no request may wait for something that is still to happen.
        pacer = Pacer()
        rollouts = self.rollouts = Rollouts(config, folder, shards.index, Stats(), pacer)
        try:
            self.served = ServedModel(config, files, rollouts, pacer)
        except RouterError:
            rollouts.store.abandon()
            raise
        fleet = self.served.fleet
        fleet.events.latest.extend(rollouts.store.database.get("events", list[FleetEvent]) or ())
        fleet.events.on_change = self._store_events
        self.pipeline = Pipeline(config, self.served, rollouts, pacer)
        chooser = ShardChooser(self.pipeline, rollouts, shards)
        self.protocols = {kind.path: kind(config, self.pipeline, chooser) for kind in PROTOCOLS}
        self.sessions = Sessions(self.pipeline, rollouts, shards)
        self.workers = WorkerRegistry(self.pipeline.models, rollouts.store, shards)
        self.queries = LiveQueries(shards, rollouts, fleet)
        self.groups = Groups(rollouts, self.queries, fleet.network.background)
        self.rewards = Rewards(rollouts, self.groups.in_feed)
        self.monitor = Monitor(self.pipeline, rollouts, self.groups, shards)

    def _store_events(self, latest: list[FleetEvent]) -> None:
        self.rollouts.store.write_behind(lambda database: database.put("events", latest))

    async def start(self) -> None:
        self.monitor.start()
        await self.rollouts.start()
        await self.workers.start()
        await self.pipeline.teaching.start()
        self.groups.start()
        fleet = self.served.fleet
        fleet.network.background.spawn(enforce_timeouts(self.rollouts, fleet, self.pipeline.in_flight))

    async def close(self) -> None:
        for served in self.pipeline.models:
            await served.fleet.close()
        await self.rollouts.close()
        await self.shards.http.close()
