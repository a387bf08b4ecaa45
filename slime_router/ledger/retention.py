"""Making room in the store, by dropping the rollouts whose loss costs least.

At `--max-disk-mb` any rollout can go. When it is the disk that is short of room, only delivered ones do.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from radix.clock import stamp_at
from radix.eviction import FORGOTTEN_SECONDS, OPEN_SHARE
from slime_router.ledger.database import Database, Listed
from slime_router.ledger.store import Store
from slime_router.stats import Stats
from slime_router.tasks import Background, Coalesced

logger = logging.getLogger(__name__)

# A full store is trimmed to this share of its bound, so that it is not trimmed on every turn.
TRIM_TO = 0.9
TRIMMED_AT_ONCE = 64
WARN_EVERY_SECONDS = 10
OPEN = "finished IS NULL"


class Retention:
    def __init__(
        self,
        store: Store,
        max_bytes: float,
        stats: Stats,
        in_use: Callable[[Listed], bool],
        forget: Callable[[Sequence[int]], Awaitable[None]],
    ) -> None:
        self._store = store
        self._max_bytes = max_bytes
        self._stats = stats
        self._in_use = in_use
        self._forget = forget
        self._background = Background()
        self._trims = Coalesced(self._trim, self._background)
        self._warned_at = -math.inf

    def after_write(self) -> None:
        store = self._store
        if (store.used_bytes > self._max_bytes or store.disk.room < store.disk.reserve) and not self._trims.busy:
            self._trims.request()

    async def make_room(self) -> None:
        await asyncio.wait([self._trims.request()])

    async def close(self) -> None:
        await self._background.close()

    def _over_bound(self) -> float:
        return self._store.used_bytes - TRIM_TO * self._max_bytes

    def _over_disk(self) -> float:
        return 2 * self._store.disk.reserve - self._store.disk.room

    async def _trim(self) -> None:
        store = self._store
        await self._drop("delivered", "id", self._over_disk)
        if store.used_bytes <= self._max_bytes:
            return
        await self._drop("delivered", "id", self._over_bound)
        forgotten = f"{OPEN} AND changed < {stamp_at(time.time() - FORGOTTEN_SECONDS)}"
        await self._drop(forgotten, "changed", self._over_bound)
        if self._over_bound() > 0:
            # As in memory: open rollouts give way to rewarded ones, but never all of them.
            still_open, total = await store.read(lambda database: (database.count(OPEN), database.count()))
            await self._drop(OPEN, "changed", self._over_bound, most=still_open - max(OPEN_SHARE * total, 1))
        await self._drop("finished IS NOT NULL AND NOT delivered", "finished", self._over_bound)
        await self._drop(OPEN, "changed", self._over_bound)

    async def _drop(self, condition: str, order: str, excess: Callable[[], float], most: float = math.inf) -> None:
        passed_over = 0
        while excess() > 0 and most >= 1:
            wanted = int(min(TRIMMED_AT_ONCE, most)) + passed_over
            listed = await self._store.read(partial(Database.listed, condition=condition, order=order, limit=wanted))
            unused = [rollout for rollout in listed if not self._in_use(rollout)]
            if not unused and len(listed) < wanted:
                return
            passed_over = len(listed) - len(unused)
            chosen = _enough_of(unused, excess())
            await self._forget([rollout.id for rollout in chosen])
            most -= len(chosen)
            self._report(chosen)

    def _report(self, dropped: list[Listed]) -> None:
        for rollout in dropped:
            cause = "delivered" if rollout.delivered else "undelivered"
            self._stats[f"dropped_from_disk.{cause}"] += 1
        if dropped and time.monotonic() - self._warned_at > WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(
                "the store is at --max-disk-mb, or its disk is nearly full, and drops rollouts: "
                "%d delivered, %d undelivered so far",
                self._stats["dropped_from_disk.delivered"],
                self._stats["dropped_from_disk.undelivered"],
            )


def _enough_of(rollouts: list[Listed], excess: float) -> list[Listed]:
    chosen = []
    for rollout in rollouts:
        if excess <= 0:
            break
        chosen.append(rollout)
        excess -= rollout.size
    return chosen
