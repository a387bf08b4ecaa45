"""Worker registration and fleet control, as slime, miles and `sglang-router` spell them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from slime_router.api.http import JSON, json_response
from slime_router.api.services import Services, documented
from slime_router.errors import RouterError
from slime_router.fleet.control import FOR_ALL, fan_out, require_all
from slime_router.fleet.worker import Role, base_url
from slime_router.store.database import StoreError

logger = logging.getLogger(__name__)

SHARE_LOAD_SECONDS = 0.5
PEER_WAIT_SECONDS = 2


class Registration(Struct):
    url: str | None = None
    worker_url: str | None = None
    worker_type: Role | None = None
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None


class Registered(Struct):
    url: str
    role: Role | None = None
    bootstrap_port: int | None = None
    remembered: bool = False


class Abort(Struct):
    rid: str | None = None
    abort_all: bool | None = False


class WorkerRoutes:
    def __init__(self, services: Services) -> None:
        self._services, self._fleet, shards = services, services.pipeline.fleet, services.shards
        self._remembered: list[Registered] = []
        self._register = shards.operation(self._register_here)
        self._remove = shards.operation(self._remove_here)
        self._abort = shards.operation(self._abort_here)
        self._recheck = shards.operation(self._recheck_here)
        self._registrations = shards.operation(self._registrations_here)
        self._loads = shards.operation(self._loads_here)

        routes = self.routes = APIRouter(tags=["workers"])
        routes.get("/workers")(self.workers)
        routes.get("/list_workers")(self.list_workers)
        routes.get("/workers/{name:path}")(self.worker)
        routes.delete("/workers/{name:path}")(self.delete_worker)
        routes.post("/workers", openapi_extra=documented(Registration))(self.add_worker)
        routes.post("/add_worker", openapi_extra=documented(Registration))(self.add_worker)
        routes.post("/remove_worker", openapi_extra=documented(Registration))(self.remove_worker)
        routes.post("/abort_request", openapi_extra=documented(Abort))(self.abort_request)
        for path, seconds in FOR_ALL.items():
            routes.post(path, summary=f"{path} on every live worker")(self._control(path, seconds))
            routes.api_route(path, methods=["GET", "PUT"], include_in_schema=False)(self._control(path, seconds))

    async def workers(self) -> Response:
        described = [worker.describe() for worker in self._fleet.workers.values()]
        return json_response({"workers": described, "total": len(described)})

    async def worker(self, name: str) -> Response:
        if (worker := self._fleet.find(name)) is None:
            raise RouterError(f"no worker {name!r:.200} is registered", 404)
        return json_response(worker.describe())

    async def list_workers(self) -> Response:
        return json_response({"urls": [worker.url for worker in self._fleet.workers.values()]})

    async def _registration(self, request: Request) -> Registration:
        given = await self._services.read(request, Registration)
        query = request.query_params
        given.url = query.get("url") or query.get("worker_url") or given.url or given.worker_url
        if not given.url:
            raise RouterError("give the worker's `url`, in the query or in a JSON body")
        return given

    def _summary(self, **more: Any) -> Response:
        loads = {worker.url: worker.load for worker in self._fleet.workers.values()}
        return json_response({"status": "success", "worker_urls": loads, **more})

    async def add_worker(self, request: Request) -> Response:
        ids = await self._register.where_possible(await self._registration(request))
        return self._summary(worker_id=ids[self._services.shards.index])

    async def _register_here(self, given: Registration) -> str:
        worker = await self._fleet.add(given.url or "", given.worker_type, given.bootstrap_port, remembered=True)
        await self.remember()
        return worker.id

    async def remember(self) -> None:
        """Trainers register a worker only once, so the store keeps those that came through a route."""
        if store := self._services.pipeline.ledger.store:
            workers = [worker for worker in await self._registrations_here(None) if worker.remembered]
            if workers != self._remembered:
                await store.write(lambda database: database.put("workers", workers))
                self._remembered = workers

    async def workers_at_start(self) -> list[Registered]:
        """Those of the other shards, if one is up. Else those of the flag and of the store."""
        if store := self._services.pipeline.ledger.store:
            self._remembered = await store.read(lambda database: database.get("workers", list[Registered]) or [])
        lists = await self._registrations.where_possible(None, PEER_WAIT_SECONDS)
        lists.pop(self._services.shards.index)
        if lists:
            return next(iter(lists.values()))
        given = [*map(Registered, self._services.config.worker_urls), *self._remembered]
        return list({base_url(worker.url): worker for worker in given}.values())

    async def remove_worker(self, request: Request) -> Response:
        return await self.delete_worker((await self._registration(request)).url or "")

    async def delete_worker(self, name: str) -> Response:
        """Succeeds for a worker that is already gone, since any other status stops a trainer's shutdown."""
        return self._summary(removed=any((await self._remove.where_possible(name)).values()))

    async def _remove_here(self, name: str) -> bool:
        if worker := self._fleet.find(name):
            self._fleet.remove(worker)
            with suppress(StoreError):  # It is logged, and any error here would stop a trainer's shutdown.
                await self.remember()
        return worker is not None

    async def abort_request(self, request: Request) -> Response:
        abort = await self._services.read(request, Abort)
        if not abort.rid and not abort.abort_all:
            raise RouterError("give a `rid`, or `abort_all: true`")
        await self._abort.where_possible((abort, self._services.shards.index))
        return Response()

    async def _abort_here(self, order: tuple[Abort, int]) -> None:
        abort, receiver = order
        body = msgspec.json.encode({"abort_all": True} if abort.abort_all else {"rid": abort.rid})
        await self._services.pipeline.abort(
            None if abort.abort_all else abort.rid, body, receiver == self._services.shards.index
        )

    def _control(self, path: str, seconds: float) -> Callable[[Request], Awaitable[Response]]:
        async def control(request: Request) -> Response:
            exchange, fleet = self._services.exchange(request), self._fleet
            body = await exchange.body()
            exchange.parse(body, dict[str, Any])
            await fleet.check(worker for worker in fleet.workers.values() if not worker.alive)
            if not (workers := fleet.live()):
                raise RouterError(f"no worker is up to take {path}", 503)
            target = f"{path}?{request.url.query}" if request.url.query else path
            method = "POST" if path == "/flush_cache" else request.method
            answers = await fan_out(fleet.upstream, workers, method, target, body or b"{}", seconds)
            await self._recheck.where_possible(None)
            require_all(path, answers)
            first = answers[0].body
            return Response(first, media_type=JSON.decode() if first.startswith(b"{") else "text/plain")

        return control

    async def _recheck_here(self, _: None) -> None:
        await self._fleet.check(self._fleet.live())

    async def _registrations_here(self, _: None) -> list[Registered]:
        workers = self._fleet.workers.values()
        return [Registered(w.url, w.declared_role, w.declared_bootstrap_port, w.remembered) for w in workers]

    async def _loads_here(self, _: None) -> dict[str, int]:
        return {base: worker.load - worker.elsewhere for base, worker in self._fleet.workers.items()}

    async def share_load(self) -> None:
        while True:
            await asyncio.sleep(SHARE_LOAD_SECONDS)
            try:
                loads = await self._loads.where_possible(None, PEER_WAIT_SECONDS)
            except RouterError as error:
                logger.warning("the other shards' loads could not be had this time: %s", error)
                continue
            del loads[self._services.shards.index]
            for base, worker in self._fleet.workers.items():
                worker.elsewhere = sum(load.get(base, 0) for load in loads.values())
