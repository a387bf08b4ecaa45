"""Keeping every shard's list of workers alike, in its store too, and telling each the others' loads and epochs."""

import asyncio
import logging
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from slime_router.core.errors import RouterError
from slime_router.core.sqlite import StoreError
from slime_router.core.urls import base_url
from slime_router.core.versions import Epochs
from slime_router.fleet.policy import Place
from slime_router.fleet.worker import Registration, Worker, registration_of
from slime_router.generate.frozen import Models
from slime_router.rollouts.store.writer import Store
from slime_router.shards.operations import Sharded, on_live
from slime_router.shards.peers import QUICK_SECONDS, Shards

logger = logging.getLogger(__name__)

SHARE_LOAD_SECONDS = 0.5


class ShardLoad(Struct):
    requests: dict[str, int]  # By worker.
    kv_tokens: list[tuple[Place, int]]
    epochs: Epochs


class WorkerRegistry(Sharded):
    def __init__(self, models: Models, store: Store, shards: Shards) -> None:
        super().__init__(shards)
        self._models = models
        self._fleet = models.policy.fleet
        self._scheduler = models.policy.scheduler
        self._store = store
        self._stored: list[Registration] = []
        self._stored_names: list[str] = []

    async def start(self) -> None:
        """With the workers of the other shards, if one is up. Else with those of the flag and of the store."""
        background = self._fleet.network.background
        self._stored = await self._store.read(lambda database: database.get("workers", list[Registration]) or [])
        lists = await self._shards_registrations()
        del lists[self.shards.index]
        flagged = {base_url(one.url): one for one in map(registration_of, self._fleet.config.worker_urls)}
        own = [
            *flagged.values(),
            *(replace(one) for one in self._stored if one.remembered or base_url(one.url) in flagged),
        ]
        registrations = next(iter(lists.values()), own)
        names = await self._store.read(lambda database: database.get("frozen_models", list[str]) or [])
        by_model: dict[str | None, list[Registration]] = {name: [] for name in (None, *names)}
        for one in {base_url(one.url): one for one in registrations}.values():
            by_model.setdefault(one.frozen_model, []).append(one)
        await self._fleet.start(by_model.pop(None))
        for name, own in by_model.items():
            assert name is not None
            await self._models.begin(name, own, next(filter(None, (one.hf_checkpoint for one in own)), None))
        self._fleet.on_left = lambda: background.spawn(self.store_registrations())
        background.spawn(self.store_registrations())
        if lists:
            await self._ask_others()  # Before the first turn: the epoch may have changed while it was down.
        if self.shards.count > 1:
            background.spawn(self._keep_asking_others())

    @on_live()
    async def register(self, registration: Registration) -> str:
        """Returns the worker's id."""
        name, address = registration.frozen_model, base_url(registration.url)
        if name:
            await self._models.begin(name, [registration], registration.hf_checkpoint)
        fleet = self._models.named(name or "").fleet
        worker = await fleet.add(registration)
        if worker.is_unfit:
            if fleet.workers.get(address) is worker:
                fleet.remove(worker)
            raise RouterError(f"worker {worker.url} is refused: {worker.problem}", 409)
        for other in (served.fleet for served in self._models):
            if other is not fleet and address in other.workers:
                other.remove(other.workers[address])
        await self.store_registrations()
        return worker.id

    def all(self) -> list[Worker]:
        """The workers of every model."""
        return [worker for served in self._models for worker in served.fleet.workers.values()]

    def find(self, name: str) -> Worker | None:
        return next(filter(None, (served.fleet.find(name) for served in self._models)), None)

    @on_live()
    async def remove(self, name: str) -> bool:
        worker = self.find(name)
        if worker is None:
            return False
        self._models.named(worker.registration.frozen_model or "").fleet.remove(worker)
        with suppress(StoreError):  # It is logged, and any error here would stop a trainer's shutdown.
            await self.store_registrations()
        return True

    @on_live(QUICK_SECONDS)
    async def _shards_registrations(self) -> list[Registration]:
        return self._registrations()

    def _registrations(self) -> list[Registration]:
        return [
            replace(one.registration, proxied_state=one.engine.proxied_state() if one.alive else None)
            for one in self.all()
        ]

    async def store_registrations(self) -> None:
        """Trainers register a worker only once, so the store keeps those that came through a route.

        It also keeps the version, the pause and the adapters that the router was told of in a worker's place.
        """
        remembered = [one for one in self._registrations() if one.remembered or one.proxied_state]
        if remembered != self._stored:
            await self._store.write(lambda database: database.put("workers", remembered))
            self._stored = remembered
        names = list(self._models.frozen)
        if names != self._stored_names:
            await self._store.write(lambda database: database.put("frozen_models", names))
            self._stored_names = names

    @on_live(QUICK_SECONDS)
    async def _loads(self) -> ShardLoad:
        requests = {worker.address: worker.load - worker.elsewhere for worker in self.all()}
        return ShardLoad(requests, self._scheduler.usage(), self._fleet.versions.epochs())

    async def _keep_asking_others(self) -> None:
        while True:
            await asyncio.sleep(SHARE_LOAD_SECONDS)
            await self._ask_others()

    async def _ask_others(self) -> None:
        try:
            loads = await self._loads()
        except RouterError as error:
            logger.warning("the other shards' loads could not be had this time: %s", error)
            return
        del loads[self.shards.index]
        for worker in self.all():
            worker.elsewhere = sum(load.requests.get(worker.address, 0) for load in loads.values())
        self._scheduler.residency.note_elsewhere(use for load in loads.values() for use in load.kv_tokens)
        for load in loads.values():
            self._fleet.agree_on_epochs(load.epochs)
