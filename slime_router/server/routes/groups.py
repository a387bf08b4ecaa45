"""Declaring a group, closing one, and listing those that wait. `trajectories` hands them out."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable
from typing import Annotated

import msgspec
from fastapi import Query, Request, Response
from msgspec.structs import replace

from slime_router.core.errors import BadParameter, RouterError
from slime_router.core.sampling import Sampling
from slime_router.core.session_settings import GroupSetup
from slime_router.rollouts.keys import Authority
from slime_router.rollouts.model import Declaration, Setup, name_of
from slime_router.server.access import authority_of
from slime_router.server.routes.base import Routes, documented
from slime_router.server.routes.query import MAX_LIMIT, Limit, first_id
from slime_router.server.routes.setups import OwnerBody, described, read_setup, stored_setup
from slime_router.server.services import Services
from slime_router.server.sessions import Opened
from slime_router.web.exchange import json_response

logger = logging.getLogger(__name__)

OPENED_AT_ONCE = 256


class GroupRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "groups")
        self._groups = services.groups
        self._sessions = services.sessions
        self.router.get("/groups/open")(self.open_groups)
        self.router.post("/groups/{group:path}/close")(self.close_group)
        self.router.put("/groups/{group:path}", openapi_extra=documented(GroupSetup))(self.open_group)

    async def open_group(self, group: str, request: Request) -> Response:
        """Begin a group, and open its sessions. An unfinished group of this name is closed."""
        exchange = self.exchange(request)
        given = await read_setup(exchange, GroupSetup)
        group_id = given.setdefault("group_id", group)
        if name_of(group_id) != group:
            raise BadParameter("group_id", "must be the name in the path")
        setup, count = stored_setup(given, self.pipeline.teaching), given["size"] + given.get("spare", 0)
        authority = authority_of(exchange, given.get("owner_key"))
        declared = Declaration(await self._groups.declare(group, authority), given["size"], count)
        opened = await self._open_all(replace(setup, declared=declared), count, authority)
        return json_response({"group_id": group_id, "sessions": [described(request, *one) for one in opened]})

    async def _open_all(self, setup: Setup, count: int, authority: Authority) -> list[Opened]:
        """If one cannot be opened, the group is closed, so that it does not wait for sessions that nobody was given."""
        prefix = secrets.token_hex(8)
        sampling, opened = Sampling(msgspec.json.decode(setup.sampling)), []

        def open_one(number: int) -> Awaitable[Opened]:
            own = replace(setup, sampling=msgspec.json.encode(sampling.for_sibling(number).values))
            return self._sessions.open(f"{prefix}-{number}", own, authority)

        for first in range(0, count, OPENED_AT_ONCE):
            openings = map(open_one, range(count)[first : first + OPENED_AT_ONCE])
            for result in await asyncio.gather(*openings, return_exceptions=True):
                if isinstance(result, BaseException):
                    await self._close_unopened(str(setup.group_id), authority)
                    raise result
                opened.append(result)
        return opened

    async def _close_unopened(self, name: str, authority: Authority) -> None:
        try:
            await self._groups.declare(name, authority)
        except RouterError as error:
            logger.warning("group %r could not be opened whole, nor closed: %s", name, error)

    async def close_group(self, group: str, request: Request) -> Response:
        """Complete a group now, with the rollouts that have finished. The others are cancelled."""
        exchange = self.exchange(request)
        authority = authority_of(exchange, (await exchange.read(OwnerBody)).owner_key)
        if not await self._groups.close(group, authority):
            raise RouterError(f"there is no group {group!r:.80}", 404)
        return json_response({"status": "success"})

    async def open_groups(
        self,
        size: Annotated[int | None, Query(ge=1, le=MAX_LIMIT, description="Default: the trainer's.")] = None,
        limit: Limit = 1000,
        cursor: str | None = None,
    ) -> Response:
        """The groups that are not complete, oldest first, and whom each waits for."""
        groups = await self._groups.open_groups(size, first_id(cursor), limit + 1)
        next_cursor = f"{list(groups)[limit]:x}" if len(groups) > limit else None
        return json_response({"groups": list(groups.values())[:limit], "next_cursor": next_cursor})
