"""Registering workers, as slime, miles and `sglang-router` spell it, and keeping every shard's list alike."""

import asyncio
import logging
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Request, Response
from msgspec import Meta, Struct
from msgspec.structs import replace

from slime_router.api.routes import Routes, documented
from slime_router.engines.base import Role
from slime_router.errors import RouterError
from slime_router.fleet.placement import Place
from slime_router.fleet.worker import Registration
from slime_router.ledger.sqlite import StoreError
from slime_router.peers import QUICK_SECONDS
from slime_router.services import Services
from slime_router.web.exchange import json_response
from slime_router.web.urls import base_url

logger = logging.getLogger(__name__)

SHARE_LOAD_SECONDS = 0.5


class WorkerBody(Struct):
    url: str | None = None
    worker_url: str | None = None
    engine: str | None = None
    worker_type: Role | None = None
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None


class ShardLoad(Struct):
    requests: dict[str, int]  # By worker.
    kv_tokens: list[tuple[Place, int]]


class WorkerRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "workers")
        self._stored: list[Registration] = []
        self._register = self.shards.operation(self._register_here)
        self._remove = self.shards.operation(self._remove_here)
        self._registrations = self.shards.operation(self._registrations_here)
        self._loads = self.shards.operation(self._loads_here)

        router, body = self.router, documented(WorkerBody)
        router.get("/workers")(self.workers)
        router.get("/list_workers")(self.list_workers)
        router.get("/workers/{name:path}")(self.worker)
        router.delete("/workers/{name:path}")(self.delete_worker)
        router.post("/workers", openapi_extra=body)(self.add_worker)
        router.post("/add_worker", openapi_extra=body)(self.add_worker)
        router.post("/remove_worker", openapi_extra=body)(self.remove_worker)

    async def start(self) -> None:
        """With the workers of the other shards, if one is up. Else with those of the flag and of the store."""
        store, background = self.ledger.store, self.fleet.network.background
        if store:
            self._stored = await store.read(lambda database: database.get("workers", list[Registration]) or [])
        lists = await self._registrations.where_possible(None, QUICK_SECONDS)
        del lists[self.shards.index]
        own = [*map(Registration, self.config.worker_urls), *self._stored]
        registrations = next(iter(lists.values()), own)
        await self.fleet.start({base_url(one.url): one for one in registrations}.values())
        background.spawn(self._store_registrations())
        if self.shards.count > 1:
            background.spawn(self._share_load())

    async def workers(self) -> Response:
        described = [worker.describe() for worker in self.fleet.workers.values()]
        return json_response({"workers": described, "total": len(described)})

    async def worker(self, name: str) -> Response:
        worker = self.fleet.find(name)
        if worker is None:
            raise RouterError(f"no worker {name!r:.200} is registered", 404)
        return json_response(worker.describe())

    async def list_workers(self) -> Response:
        return json_response({"urls": [worker.url for worker in self.fleet.workers.values()]})

    async def add_worker(self, request: Request) -> Response:
        ids = await self._register.where_possible(await self._read(request))
        return self._summary(worker_id=ids[self.shards.index])

    async def remove_worker(self, request: Request) -> Response:
        return await self.delete_worker((await self._read(request)).url)

    async def delete_worker(self, name: str) -> Response:
        """Succeeds for a worker that is already gone, since any other status stops a trainer's shutdown."""
        removed = await self._remove.where_possible(name)
        return self._summary(removed=any(removed.values()))

    async def _read(self, request: Request) -> Registration:
        given, query = await self.exchange(request).read(WorkerBody), request.query_params
        url = query.get("url") or query.get("worker_url") or given.url or given.worker_url
        if not url:
            raise RouterError("give the worker's `url`, in the query or in a JSON body")
        return Registration(url, given.worker_type, given.bootstrap_port, remembered=True, engine=given.engine)

    def _summary(self, **more: Any) -> Response:
        loads = {worker.url: worker.load for worker in self.fleet.workers.values()}
        return json_response({"status": "success", "worker_urls": loads, **more})

    async def _register_here(self, registration: Registration) -> str:
        worker = await self.fleet.add(registration)
        await self._store_registrations()
        return worker.id

    async def _remove_here(self, name: str) -> bool:
        worker = self.fleet.find(name)
        if worker is None:
            return False
        self.fleet.remove(worker)
        with suppress(StoreError):  # It is logged, and any error here would stop a trainer's shutdown.
            await self._store_registrations()
        return True

    async def _registrations_here(self, _: None) -> list[Registration]:
        workers = self.fleet.workers.values()
        return [replace(worker.registration, kept=worker.engine.kept() if worker.alive else None) for worker in workers]

    async def _store_registrations(self) -> None:
        """Trainers register a worker only once, so the store keeps those that came through a route."""
        registrations = [replace(worker.registration, kept=None) for worker in self.fleet.workers.values()]
        remembered = [one for one in registrations if one.remembered]
        if self.ledger.store and remembered != self._stored:
            await self.ledger.store.write(lambda database: database.put("workers", remembered))
            self._stored = remembered

    async def _loads_here(self, _: None) -> ShardLoad:
        requests = {address: worker.load - worker.elsewhere for address, worker in self.fleet.workers.items()}
        return ShardLoad(requests, self.pipeline.admission.usage())

    async def _share_load(self) -> None:
        while True:
            await asyncio.sleep(SHARE_LOAD_SECONDS)
            try:
                loads = await self._loads.where_possible(None, QUICK_SECONDS)
            except RouterError as error:
                logger.warning("the other shards' loads could not be had this time: %s", error)
                continue
            del loads[self.shards.index]
            for address, worker in self.fleet.workers.items():
                worker.elsewhere = sum(load.requests.get(address, 0) for load in loads.values())
            self.pipeline.admission.note_elsewhere(use for load in loads.values() for use in load.kv_tokens)
