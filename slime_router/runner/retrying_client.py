"""The runner's connection to the router: calls that outlast a restart, and a regular look at how the router is."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlencode

import httpx
import msgspec

from slime_router.client import AsyncClient
from slime_router.client.calls import WORKERS, unless_unknown
from slime_router.core.demand import RouterStatus
from slime_router.core.errors import RouterError

logger = logging.getLogger(__name__)
T = TypeVar("T")

CALL_SECONDS = 120
CALLS_AT_ONCE = 16  # httpx slows down with many more connections.
RETRY_SECONDS = 0.5
FIRST_ANSWER_SECONDS = 60
MODELS_SECONDS = 2
# How long the router or all its workers may be away before the run stops.
PATIENCE_SECONDS = 900


class RetryingClient:
    def __init__(self, url: str, api_key: str | None, owner_key: str | None = None, reader: str | None = None) -> None:
        self.api_key = api_key
        self.client = AsyncClient(url, api_key=api_key, timeout=CALL_SECONDS, owner_key=owner_key)
        self._demand = f"/demand?{urlencode({'reader': reader})}" if reader else "/demand"
        self.trouble = ""  # Why no episode can go on just now.
        self.last_outage = -math.inf  # When the router last failed to answer.
        self._turns = asyncio.Semaphore(CALLS_AT_ONCE)
        self._looked_at = time.monotonic()
        self._stopped_for = 0.0
        self._give_up_at = time.monotonic() + FIRST_ANSWER_SECONDS
        self._has_answered = False
        self._has_frozen_model = False
        self._asked_for_models_at = -math.inf

    def now(self) -> float:
        """A clock that stands still while no episode can go on, so that a weight update times nobody out."""
        return (self._looked_at if self.trouble else time.monotonic()) - self._stopped_for

    async def look(self) -> RouterStatus | None:
        """None if the router does not answer. Raises once it, or every worker, has been away for too long."""
        status, trouble = None, ""
        try:
            status = msgspec.convert(await self.client.request("GET", self._demand), RouterStatus)
        except (httpx.TransportError, RouterError) as error:
            if not _will_pass(error):
                raise RouterError(f"the router at {self.client.url} refuses the runner: {error}") from None
            self.last_outage = time.monotonic()
            trouble = f"the router at {self.client.url} does not answer ({str(error) or type(error).__name__})"
        except ValueError:
            raise RouterError(f"{self.client.url} is not a slime-router of this version") from None
        if status and not status.workers.get("healthy"):
            trouble = "the fleet is paused" if status.workers.get("paused") else "the router has no healthy worker"
        self._note(status, trouble)
        return status

    async def until_ready(self) -> RouterStatus:
        while True:
            status = await self.look()
            if status and not self.trouble:
                return status
            await asyncio.sleep(RETRY_SECONDS)

    def _note(self, status: RouterStatus | None, trouble: str) -> None:
        before, self._looked_at = self._looked_at, time.monotonic()
        if self.trouble:
            self._stopped_for += self._looked_at - before
        is_paused = bool(status and status.workers.get("paused"))
        if trouble and trouble != self.trouble and not is_paused:
            logger.warning("waiting, because %s", trouble)
        self.trouble = trouble
        if not trouble or is_paused or (status and not self._has_answered):
            self._give_up_at = self._looked_at + PATIENCE_SECONDS
            self._has_answered = True
        elif self._looked_at > self._give_up_at:
            raise RouterError(f"the run has stopped, because {trouble}", 503)

    async def call(self, send: Callable[[AsyncClient], Awaitable[T]]) -> T:
        """The call must be safe to repeat.

        A full store is waited for without a limit, since that is the trainer's pace.
        """
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                async with self._turns:
                    return await send(self.client)
            except (httpx.TransportError, RouterError) as error:
                is_full = getattr(error, "status", 0) == 507
                if not is_full and not _will_pass(error):
                    raise
                if not is_full and time.monotonic() > deadline:
                    raise RouterError(f"the run has stopped, because the router does not answer: {error!r}") from None
            await asyncio.sleep(RETRY_SECONDS)

    async def standing(self, session: str, *, messages: bool = False) -> dict[str, Any] | None:
        with unless_unknown():
            return await self.call(lambda client: client.standing(session, messages=messages))
        return None

    async def has_frozen_model(self) -> bool:
        if not self._has_frozen_model and time.monotonic() > self._asked_for_models_at + MODELS_SECONDS:
            self._has_frozen_model = bool((await self.call(lambda client: client.send(WORKERS)))["frozen_workers"])
            self._asked_for_models_at = time.monotonic()
        return self._has_frozen_model

    async def give(self, body: dict[str, Any]) -> dict[str, Any]:
        """Send one body of `POST /rewards`. A reward is never lost for the sake of its parts or its metadata."""
        try:
            [result] = (await self.call(lambda client: client.rewards([body])))["results"]
        except RouterError as error:
            if error.status not in (400, 413) or not (body.get("parts") or body.get("metadata")):
                raise
            logger.warning("a reward is given without its parts and metadata, which the router refuses: %s", error)
            return await self.give(body | {"parts": None, "metadata": None})
        return dict(result)


def _will_pass(error: httpx.TransportError | RouterError) -> bool:
    return not isinstance(error, RouterError) or error.status in (429, 502, 503, 504)
