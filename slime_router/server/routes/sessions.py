"""Opening a session, listing the open ones, suspending one, and forgetting one."""

import time

from fastapi import Request, Response

from slime_router.core.errors import BadParameter, RouterError
from slime_router.core.session_settings import SessionSetup
from slime_router.server.access import authority_of
from slime_router.server.routes.base import Routes, documented
from slime_router.server.routes.query import Limit, first_id
from slime_router.server.routes.setups import OwnerBody, described, read_setup, stored_setup
from slime_router.server.services import Services
from slime_router.web.exchange import json_response


class SuspendBody(OwnerBody, forbid_unknown_fields=True, kw_only=True):
    session_id: str | int | None = None
    suspended: bool = True


class SessionRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "sessions")
        self._sessions = services.sessions
        self.router.get("/sessions")(self.sessions)
        self.router.post("/suspend", openapi_extra=documented(SuspendBody))(self.suspend)
        self.router.put("/sessions/{session:path}", openapi_extra=documented(SessionSetup))(self.open_session)
        self.router.get("/sessions/{session:path}")(self.session)
        self.router.delete("/sessions/{session:path}")(self.delete_session)

    async def open_session(self, session: str, request: Request) -> Response:
        """Begin a rollout, and get a key that opens generation in it and nothing else."""
        exchange = self.exchange(request)
        exchange.check_session(session)
        given = await read_setup(exchange, SessionSetup)
        setup, authority = stored_setup(given, self.pipeline.teaching), authority_of(exchange, given.get("owner_key"))
        return json_response(described(request, *await self._sessions.open(session, setup, authority)))

    async def sessions(self, limit: Limit = 10_000, cursor: str | None = None) -> Response:
        """The sessions whose episode has not ended, oldest first."""
        running = await self._sessions.running(first_id(cursor), limit + 1)
        next_cursor = f"{running[limit].stored.rollout:x}" if len(running) > limit else None
        now = time.time()
        return json_response({"sessions": [one.described(now) for one in running[:limit]], "next_cursor": next_cursor})

    async def session(self, session: str, messages: bool = False) -> Response:
        """How a session's latest episode stands, and whose fault it would be if its agent gave up now."""
        standing = await self._sessions.standing(session, messages)
        if standing is None:
            raise RouterError(f"there is no session {session!r:.80}", 404)
        return json_response(standing)

    async def delete_session(self, session: str, request: Request) -> Response:
        """Forget a session, and abort its generations. It is no error if there is none."""
        exchange = self.exchange(request)
        authority = authority_of(exchange, (await exchange.read(OwnerBody)).owner_key)
        return json_response({"status": "success", "deleted": await self._sessions.delete(session, authority)})

    async def suspend(self, request: Request) -> Response:
        """Keep a session's generations in the router, with the tokens that they have, until `suspended` is false."""
        exchange = self.exchange(request)
        given = await exchange.read(SuspendBody)
        session = exchange.session(given.session_id)
        if not session:
            raise BadParameter("session_id", "is missing")
        await self._sessions.suspend(session, given.suspended, authority_of(exchange, given.owner_key))
        return json_response({"status": "success"})
