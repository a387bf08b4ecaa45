"""A trainer's connection to the router, which also keeps the router's workers those of the trainer."""

import asyncio
import atexit
import functools
import logging
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable, Iterable

import httpx
import numpy as np

from slime_router.client import Row
from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.core.urls import base_url
from slime_router.runner.player import Stage
from slime_router.runner.retrying_client import RetryingClient
from slime_router.training.images import digests_of

logger = logging.getLogger(__name__)

WORKERS_SECONDS = 5  # How long a list of the trainer's workers is taken to hold.
TEACHER_POLL_SECONDS = 0.5

OWNER_KEY = secrets.token_urlsafe()  # Of every session that this process opens. No agent gets it.

NO_ROW: Json = {"failed": True, "policy_reward": None}  # Ends an episode that must not train.

ListWorkers = Callable[[], Awaitable[Iterable[str]]]


class RouterConnection:
    def __init__(self, url: str, key: str | None) -> None:
        self._retrying = RetryingClient(url, key, OWNER_KEY)
        self.client = self._retrying.client
        self._registered: set[str] = set()
        self._version = -1  # That the workers were last told.
        self._following = asyncio.Lock()
        self._followed_at = -float("inf")

    @functools.cached_property
    def stage(self) -> Stage:
        """It lasts as long as the trainer's process."""
        stage = Stage(self._retrying)
        atexit.register(shutil.rmtree, stage.scratch, ignore_errors=True)
        return stage

    async def follow(self, list_workers: ListWorkers) -> None:
        """Register the workers that the trainer has, and remove those that it had."""
        async with self._following:
            if time.monotonic() < self._followed_at + WORKERS_SECONDS:
                return
            try:
                await self._match(set(map(base_url, await list_workers())))
            except (RouterError, httpx.HTTPError) as error:
                if not self._registered:
                    raise
                logger.warning("the router keeps its workers as they were: %r", error)
            self._followed_at = time.monotonic()

    async def _match(self, theirs: set[str]) -> None:
        ours = set(map(base_url, (await self.client.request("GET", "/list_workers"))["urls"]))
        await asyncio.gather(
            *(self.client.request("POST", "/workers", {"url": url}) for url in theirs - ours),
            *(self.client.request("POST", "/remove_worker", {"url": url}) for url in self._registered - theirs),
        )
        if theirs - ours:
            self._version = -1
        self._registered = theirs

    async def name_version(self, version: int, *, late: bool) -> None:
        """Tell the workers their version, where the trainer does not. If `late`, they may have sampled under it."""
        async with self._following:
            if version > self._version:
                order = {"new_version": str(version), "abort_all_requests": False, "late": late}
                await self.client.request("POST", "/update_weight_version", order)
                self._version = version

    async def rows(self, session: str, *, has_teacher: bool = False, **query: object) -> list[Row]:
        """The rows that train. The first is the one that the episode ended on."""
        while has_teacher and await self._is_unscored(session):  # noqa: ASYNC110
            await asyncio.sleep(TEACHER_POLL_SECONDS)
        found = self.client.trajectories(session_id=session, status="completed,truncated", arrays=True, **query)
        rows = [row async for row in found if np.any(row["loss_mask"])]
        return sorted(rows, key=lambda row: row["turns"][-1]["time"], reverse=True)

    async def _is_unscored(self, session: str) -> bool:
        return "unscored" in (await self.client.page(session_id=session, limit=1))["skipped"]

    async def images(self, row: Row) -> list[bytes]:
        return list(await asyncio.gather(*map(self.client.image, digests_of(row))))

    async def end(self, session: str, **fields: object) -> Json:
        """Tell the router how an episode went. The trainer gets its rows, so a failure here must not end its run."""
        try:
            return await self._retrying.give({"session_id": session, "delivered": True, **fields})
        except (RouterError, httpx.TransportError) as error:
            logger.warning("the router was not told how session %s ended: %r", session, error)
            return {}


@functools.lru_cache(maxsize=4)
def _connection(url: str, key: str | None, loop: asyncio.AbstractEventLoop) -> RouterConnection:
    return RouterConnection(url, key)


def connection(url: str, key: str | None) -> RouterConnection:
    return _connection(url, key, asyncio.get_running_loop())
