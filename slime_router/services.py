"""Everything that a router holds. Protocols and routes work with it, and hold nothing themselves."""

from pathlib import Path

from slime_router.config import Config
from slime_router.errors import RouterError
from slime_router.fleet.events import Event
from slime_router.generate.pipeline import Pipeline
from slime_router.generate.served_model import ModelFiles, ServedModel
from slime_router.generate.timeouts import enforce_timeouts
from slime_router.monitor import Monitor
from slime_router.pacing import Pacer
from slime_router.rollouts.rewards import Rewards
from slime_router.rollouts.rollouts import Rollouts
from slime_router.shards.groups import ShardGroups
from slime_router.shards.homes import Homes
from slime_router.shards.peers import Shards
from slime_router.shards.reading import ShardQueries
from slime_router.shards.sessions import ShardSessions
from slime_router.shards.workers import WorkerRegistry
from slime_router.stats import Stats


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
        fleet.events.latest.extend(rollouts.store.database.get("events", list[Event]) or ())
        fleet.events.on_change = self._store_events
        self.pipeline = Pipeline(config, self.served, rollouts, pacer)
        self.homes = Homes(self.pipeline, rollouts, shards)
        self.sessions = ShardSessions(self.pipeline, rollouts, shards)
        self.workers = WorkerRegistry(self.pipeline.models, rollouts.store, shards)
        self.queries = ShardQueries(rollouts, fleet, shards)
        self.groups = ShardGroups(rollouts, self.queries, shards, fleet.network.background)
        self.rewards = Rewards(rollouts, self.groups.in_feed)
        self.monitor = Monitor(self.pipeline, rollouts, self.groups, shards)

    def _store_events(self, latest: list[Event]) -> None:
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
