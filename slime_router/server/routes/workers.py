"""Registering workers, as slime, miles and `sglang-router` spell it."""

from typing import Annotated, Any

from fastapi import Request, Response
from msgspec import Meta, Struct

from slime_router.core.errors import RouterError
from slime_router.engines.base import Role
from slime_router.fleet.worker import Registration
from slime_router.server.routes.base import Routes, documented
from slime_router.server.services import Services
from slime_router.web.exchange import MAX_NAME_LENGTH, json_response


class WorkerBody(Struct):
    url: str | None = None
    worker_url: str | None = None
    engine: str | None = None
    worker_type: Role | None = None
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    frozen_model: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] | None = None
    hf_checkpoint: str | None = None


class WorkerRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "workers")
        self._registry = services.workers

        router, body = self.router, documented(WorkerBody)
        router.get("/workers")(self.workers)
        router.get("/list_workers")(self.list_workers)
        router.get("/workers/{name:path}")(self.worker)
        router.delete("/workers/{name:path}")(self.delete_worker)
        router.post("/workers", openapi_extra=body)(self.add_worker)
        router.post("/add_worker", openapi_extra=body)(self.add_worker)
        router.post("/remove_worker", openapi_extra=body)(self.remove_worker)

    async def workers(self) -> Response:
        """Frozen models' workers are listed apart, since trainers abort at every one of the `workers`."""
        described = [worker.describe() for worker in self.fleet.workers.values()]
        frozen = [worker.describe() for worker in self._registry.all() if worker.registration.frozen_model]
        listed = {"workers": described, "total": len(described), "frozen_workers": frozen}
        return json_response(listed | {"policy": self.config.policy})

    async def worker(self, name: str) -> Response:
        worker = self._registry.find(name)
        if worker is None:
            raise RouterError(f"no worker {name!r:.200} is registered", 404)
        return json_response(worker.describe())

    async def list_workers(self) -> Response:
        return json_response({"urls": [worker.url for worker in self.fleet.workers.values()]})

    async def add_worker(self, request: Request) -> Response:
        ids = await self._registry.register(await self._read(request))
        return self._summary(worker_id=ids[self.shards.index])

    async def remove_worker(self, request: Request) -> Response:
        return await self.delete_worker((await self._read(request)).url)

    async def delete_worker(self, name: str) -> Response:
        """Succeeds for a worker that is already gone, since any other status stops a trainer's shutdown."""
        return self._summary(removed=any((await self._registry.remove(name)).values()))

    async def _read(self, request: Request) -> Registration:
        given, query = await self.exchange(request).read(WorkerBody), request.query_params
        url = query.get("url") or query.get("worker_url") or given.url or given.worker_url
        if not url:
            raise RouterError("give the worker's `url`, in the query or in a JSON body")
        name = (query.get("frozen_model") or given.frozen_model or "").strip() or None
        if given.hf_checkpoint and not name:
            raise RouterError("hf_checkpoint is for a frozen_model; the policy's is the router's --hf-checkpoint")
        return Registration(
            url,
            given.worker_type,
            given.bootstrap_port,
            remembered=True,
            engine=given.engine,
            frozen_model=name,
            hf_checkpoint=given.hf_checkpoint,
        )

    def _summary(self, **more: Any) -> Response:
        loads = {worker.url: worker.load for worker in self.fleet.workers.values()}
        return json_response({"status": "success", "worker_urls": loads, **more})
