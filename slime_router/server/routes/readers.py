"""Listing the readers, confirming a reader's last page, and forgetting a reader."""

from typing import Annotated

from fastapi import Path, Request, Response
from msgspec import Struct

from slime_router.server.routes.base import Routes, documented
from slime_router.server.routes.query import MAX_READER_NAME
from slime_router.server.services import Services
from slime_router.web.exchange import json_response

Name = Annotated[str, Path(min_length=1, max_length=MAX_READER_NAME)]


class ConfirmBody(Struct, forbid_unknown_fields=True):
    cursor: str


class ReaderRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "readers")
        self._delivery = services.groups.delivery
        self.router.get("/readers")(self.readers)
        self.router.post("/readers/{name:path}", openapi_extra=documented(ConfirmBody))(self.confirm)
        self.router.delete("/readers/{name:path}")(self.forget)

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
