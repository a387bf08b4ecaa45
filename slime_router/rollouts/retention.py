"""Making room in the store. A rollout that a reader has still to pass is never dropped: new ones are refused."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from radix.clock import stamp_at
from slime_router.core.config import MB
from slime_router.core.errors import RouterError
from slime_router.core.sqlite import StoreError
from slime_router.core.stats import Stats
from slime_router.core.tasks import Background, Coalesced
from slime_router.rollouts.store.database import Database, Listed
from slime_router.rollouts.store.encoding import RetentionClass
from slime_router.rollouts.store.writer import Store

if TYPE_CHECKING:
    from slime_router.rollouts.groups.delivery import Delivery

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

HAS_DROPPED_OPEN = "has_dropped_open"  # A key of the store.
OPEN = f"stage = '{RetentionClass.OPEN}'"
NEVER_OPENED = f"{OPEN} AND NOT opened"


class Figures(Protocol):
    """Whoever adds up rollouts, and must go on counting those that are dropped."""

    async def summaries(self, ids: list[int]) -> list[Any]: ...

    async def keep_figures(self, summaries: list[Any]) -> None: ...


class Retention:
    readers: "Delivery"  # These two are given before the router serves.
    figures: Figures | None = None

    def __init__(
        self,
        store: Store,
        stats: Stats,
        in_use: Callable[[Listed], bool],
        forget: Callable[[Sequence[int]], Awaitable[None]],
    ) -> None:
        """This blocks, so it is for before serving."""
        self.has_dropped_open = bool(store.database.get(HAS_DROPPED_OPEN, bool))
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
        return self._store.used_bytes > self._store.max_bytes or self._store.disk.room < self._store.disk.wanted_room

    def after_write(self) -> None:
        if self._is_short and not self._trims.busy and time.monotonic() - self._in_vain_at > RETRY_SECONDS:
            self._trims.request()

    async def make_room(self) -> None:
        await asyncio.wait([self._trims.request()])

    async def is_full(self, bounds: float = 1) -> bool:
        """Whether the store is over so many times its bound, even after making room."""
        if self._store.used_bytes > bounds * self._store.max_bytes:
            await self.make_room()
        return self._store.used_bytes > bounds * self._store.max_bytes

    async def require_room(self, *, is_new: bool) -> None:
        """Before a worker is asked for a turn, or a session is opened."""
        store = self._store
        if not await self.is_full(1 if is_new else HARD_LIMIT):
            return
        self._stats["refused_for_room"].inc()
        why = await self.readers.why_undelivered()
        message = (
            f"the store is at its bound of {store.max_bytes / MB:.0f} MB (--max-disk-mb), with rollouts that {why}"
        )
        self._warn(message)
        raise StoreError(message)

    async def close(self) -> None:
        await self._background.close()

    def _excess(self) -> float:
        store = self._store
        return max(store.used_bytes - TRIM_TO * store.max_bytes, 2 * store.disk.wanted_room - store.disk.room)

    async def _trim(self) -> None:
        try:
            await self._drop(f"finished <= {await self.readers.horizon()}", "finished", only_passed=True)
        except RouterError as error:
            self._warn(f"no room can be made by what readers have passed: {error}")
        for stage in (RetentionClass.DELIVERED, RetentionClass.FAILED, RetentionClass.EVALUATION):
            await self._drop(f"stage = '{stage}'")
        await self._drop(f"{OPEN} AND changed < {stamp_at(time.time() - LONG_IDLE_SECONDS)}")
        if not self._is_short:
            return
        # A trainer that takes its tokens from the replies neither opens nor finishes rollouts, and must not be stopped.
        # Where unread rollouts are what fills the store, the open ones will be wanted too.
        counts = await self._store.read(
            lambda one: (one.count(NEVER_OPENED), one.count(f"stage = '{RetentionClass.UNREAD}'"))
        )
        await self._drop(NEVER_OPENED, most=counts[0] - counts[1])
        if self._is_short:
            self._in_vain_at = time.monotonic()

    async def _drop(
        self, condition: str, order: str = "changed", *, most: float = math.inf, only_passed: bool = False
    ) -> None:
        """The oldest first."""
        after = 0
        while self._excess() > 0 and most >= 1:
            wanted = int(min(TRIMMED_AT_ONCE, most))
            query = partial(Database.listed, condition=f"{condition} AND {order} > {after}", order=order, limit=wanted)
            listed = free = await self._store.read(query)
            if not listed:
                return
            if only_passed:
                passed = await self.readers.passed([one.id for one in listed if one.stage != RetentionClass.DELIVERED])
                free = [one for one in listed if one.stage == RetentionClass.DELIVERED or one.id in passed]
            chosen = _enough_of([one for one in free if not self._in_use(one)], self._excess())
            after = (chosen or listed)[-1].order
            summaries = []
            with self._without_figures_on_error():
                summaries = await self.figures.summaries([one.id for one in chosen]) if self.figures and chosen else []
            chosen = [one for one in chosen if not self._in_use(one)]  # A request may have come meanwhile.
            if chosen:
                await self._forget_for_room(chosen, are_delivered=only_passed)
            if chosen and self.figures:
                ids = {one.id for one in chosen}
                with self._without_figures_on_error():
                    await self.figures.keep_figures([one for one in summaries if one.id in ids])
            most -= len(chosen)

    @contextmanager
    def _without_figures_on_error(self) -> Iterator[None]:
        try:
            yield
        except RouterError as error:
            self._warn(f"the viewer's figures will lack some rollouts that were dropped: {error}")

    async def _forget_for_room(self, rollouts: list[Listed], *, are_delivered: bool) -> None:
        are_open = rollouts[0].stage == RetentionClass.OPEN
        if are_open and not self.has_dropped_open:
            self.has_dropped_open = True
            self._store.write_behind(lambda database: database.put(HAS_DROPPED_OPEN, True))
        await self._forget([rollout.id for rollout in rollouts])
        for rollout in rollouts:
            cause = "undelivered" if are_open else rollout.stage
            if are_delivered and rollout.stage != RetentionClass.FAILED:
                cause = "delivered"
            self._stats["dropped_from_disk"].labels(cause).inc()
        if are_open:
            count = self._stats.value("dropped_from_disk", "undelivered")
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
