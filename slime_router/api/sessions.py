"""Opening a session, checking its key, suspending it, and forgetting it."""

import hmac
from typing import Any
from urllib.parse import quote

import msgspec
from fastapi import Request, Response
from msgspec import Struct

from radix.turn import Setup
from slime_router.api.rewards import GroupName
from slime_router.api.routes import Routes, documented
from slime_router.config import History
from slime_router.errors import BadParameter
from slime_router.generation import Json
from slime_router.protocols.base import checked_sampling, with_whole_numbers
from slime_router.rollout import aborts
from slime_router.services import Services
from slime_router.sessions import SessionKey, new_key
from slime_router.web.exchange import json_response
from slime_router.web.json_body import convert


class SessionBody(Struct, forbid_unknown_fields=True):
    group_id: GroupName | None = None
    metadata: Any = None
    sampling_params: Json | None = None
    history: History | None = None
    train: bool | None = None


class SuspendBody(Struct, forbid_unknown_fields=True):
    session_id: str | int | None = None
    suspended: bool = True


class Opening(Struct):
    session: str
    setup: Setup


class SessionRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "sessions")
        self._open = self.shards.operation(self._open_here)
        self._delete = self.shards.operation(self._delete_here)
        self._has_key = self.shards.operation(self._has_key_here)
        self._suspend = self.shards.operation(self._suspend_here)
        self.router.post("/suspend", openapi_extra=documented(SuspendBody))(self.suspend)
        self.router.put("/sessions/{session:path}", openapi_extra=documented(SessionBody))(self.open_session)
        self.router.delete("/sessions/{session:path}")(self.delete_session)

    async def open_session(self, session: str, request: Request) -> Response:
        """Begin a rollout, and get a key that opens generation in it and nothing else."""
        exchange = self.exchange(request)
        exchange.check_session(session)
        given = convert(exchange.parse_trainers(await exchange.body()), SessionBody)
        sampling = checked_sampling(with_whole_numbers(given.sampling_params or {}), "sampling_params").values
        if sampling.get("n") not in (None, 1) or sampling.get("max_new_tokens") == 0:
            raise BadParameter("sampling_params", "cannot force n, or a max_new_tokens of 0")
        sampling.pop("n", None)
        key, digest = new_key(session)
        metadata, forced = msgspec.json.encode(given.metadata), msgspec.json.encode(sampling)
        setup = Setup(given.group_id, metadata, given.train is not False, forced, given.history or "", digest)
        rollout = await self._open.at(self.shards.owner(session), Opening(session, setup))
        base_url = f"{str(request.base_url).rstrip('/')}/sessions/{quote(session, safe='')}"
        return json_response({"session_id": session, "base_url": base_url, "key": key, "rollout_id": f"{rollout:x}"})

    async def _open_here(self, opening: Opening) -> int:
        self._end_suspended(opening.session)
        return await self.ledger.open_session(opening.session, opening.setup)

    async def is_current(self, key: SessionKey) -> bool:
        return await self._has_key.at(self.shards.owner(key.session), key)

    async def _has_key_here(self, key: SessionKey) -> bool:
        async with self.ledger.hold(key.session) as rollout:
            return rollout is not None and hmac.compare_digest(rollout.setup.key, key.digest)

    async def delete_session(self, session: str) -> Response:
        """Forget a session. It is no error if there is none."""
        deleted = await self._delete.at(self.shards.owner(session), session)
        return json_response({"status": "success", "deleted": deleted})

    async def _delete_here(self, session: str) -> bool:
        self._end_suspended(session)
        return await self.ledger.delete(session)

    async def suspend(self, request: Request) -> Response:
        """Keep a session's generations in the router, with the tokens that they have, until `suspended` is false."""
        exchange = self.exchange(request)
        given = await exchange.read(SuspendBody)
        session = exchange.session(given.session_id)
        if not session:
            raise BadParameter("session_id", "is missing")
        await self._suspend.at(self.shards.owner(session), (session, given.suspended))
        return json_response({"status": "success"})

    async def _suspend_here(self, order: tuple[str, bool]) -> None:
        session, suspended = order
        if suspended:
            await aborts.suspend(self.pipeline.jobs, session, self.pipeline.suspensions)
        else:
            self.pipeline.suspensions.end(session)

    def _end_suspended(self, session: str) -> None:
        """Its rollout is over, so what waits must not go to workers that may be training."""
        if session in self.pipeline.suspensions:
            for job in self.pipeline.jobs:
                if job.request.session == session:
                    job.stop()
            self.pipeline.suspensions.end(session)
