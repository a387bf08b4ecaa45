"""Keeping the store under `--max-disk-mb`, by dropping its oldest rollouts: the delivered ones first."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from slime_router.ledger.database import Database, Listed
from slime_router.ledger.store import Store
from slime_router.stats import Stats
from slime_router.tasks import Background, Coalesced

logger = logging.getLogger(__name__)

# A full store is trimmed to this share of its bound, so that it is not trimmed on every turn.
TRIM_TO = 0.9
TRIMMED_AT_ONCE = 64
WARN_EVERY_SECONDS = 10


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
        if self._store.used_bytes > self._max_bytes and not self._trims.busy:
            self._trims.request()

    async def close(self) -> None:
        await self._background.close()

    @property
    def _excess(self) -> float:
        return self._store.used_bytes - TRIM_TO * self._max_bytes

    async def _trim(self) -> None:
        passed_over = 0
        while self._excess > 0:
            wanted = TRIMMED_AT_ONCE + passed_over
            oldest = await self._store.read(partial(Database.oldest, limit=wanted))
            unused = [rollout for rollout in oldest if not self._in_use(rollout)]
            if not unused and len(oldest) < wanted:
                break
            passed_over = len(oldest) - len(unused)
            await self._forget(self._enough_of(unused))
        self._warn()

    def _enough_of(self, rollouts: list[Listed]) -> list[int]:
        chosen, excess = [], self._excess
        for rollout in rollouts:
            if excess <= 0:
                break
            chosen.append(rollout.id)
            excess -= rollout.size
            cause = "delivered" if rollout.delivered else "undelivered"
            self._stats[f"dropped_from_disk.{cause}"] += 1
        return chosen

    def _warn(self) -> None:
        if time.monotonic() - self._warned_at > WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(
                "the store is at --max-disk-mb and drops its oldest rollouts: %d delivered, %d undelivered so far",
                self._stats["dropped_from_disk.delivered"],
                self._stats["dropped_from_disk.undelivered"],
            )
