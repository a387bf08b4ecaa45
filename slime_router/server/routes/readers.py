"""The readers and their positions, and what a runner says to a reader or asks about one."""

from typing import Annotated

from fastapi import Path, Request, Response
from msgspec import Meta, Struct

from slime_router.core.demand import MAX_FATES
from slime_router.server.routes.base import Routes, documented
from slime_router.server.routes.query import MAX_READER_NAME
from slime_router.server.services import Services
from slime_router.web.exchange import json_response

Name = Annotated[str, Path(min_length=1, max_length=MAX_READER_NAME)]


class ConfirmBody(Struct, forbid_unknown_fields=True):
    cursor: str


class RunBody(Struct, forbid_unknown_fields=True):
    ended_in: Annotated[str, Meta(max_length=64)] | None = None


class FatesBody(Struct, forbid_unknown_fields=True):
    finished: Annotated[dict[str, int], Meta(max_length=MAX_FATES)]


class ReaderRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "readers")
        self._delivery = services.groups.delivery
        self.router.get("/readers")(self.readers)
        self.router.post("/readers/{name:path}", openapi_extra=documented(ConfirmBody))(self.confirm)
        self.router.delete("/readers/{name:path}")(self.forget)
        # Only our own runner calls these two.
        self.router.put("/runs/{name}", include_in_schema=False)(self.note_run)
        self.router.post("/runs/fates", include_in_schema=False)(self.fates)

    async def note_run(self, name: Name, request: Request) -> Response:
        await self.services.groups.runs.note(name, (await self.exchange(request).read(RunBody)).ended_in)
        return json_response({"status": "success"})

    async def fates(self, request: Request) -> Response:
        given = await self.exchange(request).read(FatesBody)
        return json_response(await self.services.groups.runs.fates(given.finished))

    async def readers(self) -> Response:
        """Each reader's position, and how many rewarded rollouts it has still to pass."""
        return json_response({"readers": await self._delivery.listed()})

    async def confirm(self, name: Name, request: Request) -> Response:
        """Say that a reader has everything up to a cursor."""
        given = await self.exchange(request).read(ConfirmBody)
        await self._delivery.confirm(name, given.cursor.strip())
        return json_response({"status": "success"})

    async def forget(self, name: Name) -> Response:
        """The store keeps nothing for this reader any more. It is no error if there is none."""
        return json_response({"status": "success", "deleted": await self._delivery.forget_reader(name)})
