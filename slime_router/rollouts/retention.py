"""Making room in the store. A rollout that awaits its trainer is never dropped: new rollouts are refused instead."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from radix.clock import stamp_at
from slime_router.config import MB
from slime_router.rollouts.model import State
from slime_router.rollouts.store.database import Database, Listed
from slime_router.rollouts.store.sqlite import StoreError
from slime_router.rollouts.store.writer import Store
from slime_router.stats import Stats
from slime_router.tasks import Background, Coalesced

logger = logging.getLogger(__name__)

# An open rollout that has been idle for this long has most likely ended. Stock slime never says so.
LONG_IDLE_SECONDS = 600
# A full store is trimmed to this share of its bound, so that it is not trimmed on every turn.
TRIM_TO = 0.9
# Rollouts that have begun may go on past the bound, up to this many times it.
HARD_LIMIT = 2
TRIMMED_AT_ONCE = 64
RETRY_SECONDS = 1
WARN_EVERY_SECONDS = 10

DELIVERED = f"state = '{State.DELIVERED}'"
FAILED = f"state = '{State.FAILED}'"
AWAITED = f"state IN ('{State.AWAITING_TEACHER}', '{State.AWAITING_TRAINER}')"
OPEN = f"state = '{State.OPEN}'"
NEVER_OPENED = f"{OPEN} AND NOT opened"


class Retention:
    def __init__(
        self,
        store: Store,
        stats: Stats,
        in_use: Callable[[Listed], bool],
        forget: Callable[[Sequence[int]], Awaitable[None]],
    ) -> None:
        self._store = store
        self._stats = stats
        self._in_use = in_use
        self._forget = forget
        self._background = Background()
        self._trims = Coalesced(self._trim, self._background)
        self._in_vain_at = -math.inf
        self._warned_at = -math.inf

    @property
    def _is_short(self) -> bool:
        return self._store.used_bytes > self._store.max_bytes or self._store.disk.room < self._store.disk.reserve

    def after_write(self) -> None:
        if self._is_short and not self._trims.busy and time.monotonic() - self._in_vain_at > RETRY_SECONDS:
            self._trims.request()

    async def make_room(self) -> None:
        await asyncio.wait([self._trims.request()])

    async def require_room(self, *, is_new: bool) -> None:
        """Before a worker is asked for a turn, or a session is opened."""
        store = self._store
        limit = store.max_bytes if is_new else HARD_LIMIT * store.max_bytes
        if store.used_bytes <= limit:
            return
        await self.make_room()
        if store.used_bytes <= limit:
            return
        self._stats["refused_for_room"] += 1
        message = (
            f"the store is at its bound of {store.max_bytes / MB:.0f} MB, with rollouts that no trainer has taken: "
            "read them with a cursor, delete them, or raise --max-disk-mb"
        )
        self._warn(message)
        raise StoreError(message)

    async def close(self) -> None:
        await self._background.close()

    def _excess(self) -> float:
        store = self._store
        return max(store.used_bytes - TRIM_TO * store.max_bytes, 2 * store.disk.reserve - store.disk.room)

    async def _trim(self) -> None:
        await self._drop(DELIVERED)
        await self._drop(FAILED)
        await self._drop(f"{OPEN} AND changed < {stamp_at(time.time() - LONG_IDLE_SECONDS)}")
        if not self._is_short:
            return
        # A trainer that takes its tokens from the replies neither opens nor finishes rollouts, and must not be stopped.
        # Where rollouts that await a trainer are what fills the store, the open ones will be wanted too.
        unopened, awaited = await self._store.read(lambda one: (one.count(NEVER_OPENED), one.count(AWAITED)))
        await self._drop(NEVER_OPENED, most=unopened - awaited)
        if self._is_short:
            self._in_vain_at = time.monotonic()

    async def _drop(self, condition: str, most: float = math.inf) -> None:
        """The longest idle first."""
        passed_over = 0
        while self._excess() > 0 and most >= 1:
            wanted = int(min(TRIMMED_AT_ONCE, most)) + passed_over
            query = partial(Database.listed, condition=condition, order="changed", limit=wanted)
            listed = await self._store.read(query)
            unused = [rollout for rollout in listed if not self._in_use(rollout)]
            if not unused and len(listed) < wanted:
                return
            passed_over = len(listed) - len(unused)
            chosen = _enough_of(unused, self._excess())
            await self._forget([rollout.id for rollout in chosen])
            most -= len(chosen)
            self._count(chosen)

    def _count(self, dropped: list[Listed]) -> None:
        causes = {State.DELIVERED.value: "delivered", State.FAILED.value: "failed"}
        for rollout in dropped:
            self._stats[f"dropped_from_disk.{causes.get(rollout.state, 'undelivered')}"] += 1
        if any(rollout.state == State.OPEN for rollout in dropped):
            count = self._stats["dropped_from_disk.undelivered"]
            self._warn(f"the store is at --max-disk-mb or its disk is full: {count} unfinished rollouts were dropped")

    def _warn(self, message: str) -> None:
        if time.monotonic() - self._warned_at > WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("%s", message)


def _enough_of(rollouts: list[Listed], excess: float) -> list[Listed]:
    chosen = []
    for rollout in rollouts:
        if excess <= 0:
            break
        chosen.append(rollout)
        excess -= rollout.size
    return chosen
