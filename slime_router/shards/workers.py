"""Keeping every shard's list of workers alike, in its store too, and telling each the others' loads."""

import asyncio
import logging
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from slime_router.errors import RouterError
from slime_router.fleet.placement import Place
from slime_router.fleet.worker import Registration
from slime_router.generate.served_model import ServedModel
from slime_router.rollouts.store.sqlite import StoreError
from slime_router.rollouts.store.writer import Store
from slime_router.shards.peers import QUICK_SECONDS, Shards
from slime_router.web.urls import base_url

logger = logging.getLogger(__name__)

SHARE_LOAD_SECONDS = 0.5


class ShardLoad(Struct):
    requests: dict[str, int]  # By worker.
    kv_tokens: list[tuple[Place, int]]


class WorkerRegistry:
    def __init__(self, served: ServedModel, store: Store, shards: Shards) -> None:
        self._fleet = served.fleet
        self._admission = served.admission
        self._store = store
        self._shards = shards
        self._stored: list[Registration] = []
        self._register = shards.operation(self._register_here)
        self._remove = shards.operation(self._remove_here)
        self._registrations = shards.operation(self._registrations_here)
        self._loads = shards.operation(self._loads_here)

    async def start(self) -> None:
        """With the workers of the other shards, if one is up. Else with those of the flag and of the store."""
        background = self._fleet.network.background
        self._stored = await self._store.read(lambda database: database.get("workers", list[Registration]) or [])
        lists = await self._registrations.where_possible(None, QUICK_SECONDS)
        del lists[self._shards.index]
        flagged = {base_url(url): Registration(url) for url in self._fleet.config.worker_urls}
        own = [
            *flagged.values(),
            *(replace(one) for one in self._stored if one.remembered or base_url(one.url) in flagged),
        ]
        registrations = next(iter(lists.values()), own)
        await self._fleet.start({base_url(one.url): one for one in registrations}.values())
        self._fleet.on_left = lambda: background.spawn(self.store_registrations())
        background.spawn(self.store_registrations())
        if self._shards.count > 1:
            background.spawn(self._share_load())

    async def register(self, registration: Registration) -> str:
        """Returns the worker's id."""
        return (await self._register.where_possible(registration))[self._shards.index]

    async def remove(self, name: str) -> bool:
        return any((await self._remove.where_possible(name)).values())

    async def _register_here(self, registration: Registration) -> str:
        worker = await self._fleet.add(registration)
        await self.store_registrations()
        return worker.id

    async def _remove_here(self, name: str) -> bool:
        worker = self._fleet.find(name)
        if worker is None:
            return False
        self._fleet.remove(worker)
        with suppress(StoreError):  # It is logged, and any error here would stop a trainer's shutdown.
            await self.store_registrations()
        return True

    async def _registrations_here(self, _: None) -> list[Registration]:
        workers = self._fleet.workers.values()
        return [replace(worker.registration, kept=worker.engine.kept() if worker.alive else None) for worker in workers]

    async def store_registrations(self) -> None:
        """Trainers register a worker only once, so the store keeps those that came through a route.

        It also keeps the version, the pause and the adapters that the router was told of in a worker's place.
        """
        remembered = [one for one in await self._registrations_here(None) if one.remembered or one.kept]
        if remembered != self._stored:
            await self._store.write(lambda database: database.put("workers", remembered))
            self._stored = remembered

    async def _loads_here(self, _: None) -> ShardLoad:
        requests = {address: worker.load - worker.elsewhere for address, worker in self._fleet.workers.items()}
        return ShardLoad(requests, self._admission.usage())

    async def _share_load(self) -> None:
        while True:
            await asyncio.sleep(SHARE_LOAD_SECONDS)
            try:
                loads = await self._loads.where_possible(None, QUICK_SECONDS)
            except RouterError as error:
                logger.warning("the other shards' loads could not be had this time: %s", error)
                continue
            del loads[self._shards.index]
            for address, worker in self._fleet.workers.items():
                worker.elsewhere = sum(load.requests.get(address, 0) for load in loads.values())
            self._admission.note_elsewhere(use for load in loads.values() for use in load.kv_tokens)
