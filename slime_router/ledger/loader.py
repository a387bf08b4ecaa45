"""Bringing stored rollouts back into memory: the latest at start, and any other when a request names it."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from radix.cache import TurnCache
from radix.cached import CachedRollout
from slime_router.ledger.database import Database
from slime_router.ledger.records import StoredRollout
from slime_router.ledger.store import Store
from slime_router.pacing import Pacer

# A turn in memory, with its indexes, is about this much larger than its record.
MEMORY_PER_DISK_BYTE = 1.7

Name = str | int  # A session, or a rollout's id.


class Loader:
    def __init__(self, cache: TurnCache, store: Store | None, pacer: Pacer) -> None:
        self._cache = cache
        self._store = store
        self._pacer = pacer
        self._loading: dict[Name, asyncio.Event] = {}

    def restore(self, database: Database) -> None:
        """It blocks, so it is for before serving."""
        for rollout_id in database.newest(self._cache.max_bytes / MEMORY_PER_DISK_BYTE):
            stored = database.load(rollout_id)
            if stored is None:
                continue
            with self._cache.new_rollout(stored.rollout.session, rollout_id) as rollout:
                for _ in self._fill(rollout, stored):
                    pass

    def is_loading(self, name: Name | None) -> bool:
        return name in self._loading

    async def until_loaded(self, name: Name) -> None:
        while name in self._loading:
            await self._loading[name].wait()

    @asynccontextmanager
    async def hold(self, name: Name, *, create: bool = False) -> AsyncIterator[CachedRollout | None]:
        """A whole rollout, pinned, and loaded first if it was evicted. With `create`, an unknown session begins."""
        with ExitStack() as pins:
            rollout = await self._pin(name, pins)
            if rollout is None and create:
                rollout = pins.enter_context(self._cache.new_rollout(str(name)))
            yield rollout

    async def _pin(self, name: Name, pins: ExitStack) -> CachedRollout | None:
        await self.until_loaded(name)
        cache = self._cache
        rollout = cache.sessions.get(name) if isinstance(name, str) else cache.rollouts.get(name)
        if rollout is not None:
            return pins.enter_context(cache.pinned(rollout))
        if self._store is None:
            return None
        with self._marked_as_loading(name):
            stored = await self._store.read(lambda database: _read(database, name))
            if stored is None:
                return None
            if isinstance(name, str) or not stored.rollout.session:
                return await self._load(stored, pins)
        return await self._pin(stored.rollout.session, pins)  # By its session, so that there is only one way in.

    async def _load(self, stored: StoredRollout, pins: ExitStack) -> CachedRollout:
        rollout = pins.enter_context(self._cache.new_rollout(stored.rollout.session, stored.rollout.id))
        rollout.loading = True
        try:
            with self._marked_as_loading(rollout.id):
                await self._pacer.run(self._fill(rollout, stored))
        except BaseException:
            self._cache.drop(rollout)
            raise
        rollout.loading = False
        return rollout

    @contextmanager
    def _marked_as_loading(self, name: Name) -> Iterator[None]:
        loaded = self._loading.setdefault(name, asyncio.Event())
        try:
            yield
        finally:
            if self._loading.get(name) is loaded:
                del self._loading[name]
            loaded.set()

    def _fill(self, rollout: CachedRollout, stored: StoredRollout) -> Iterator[object]:
        self._cache.set_rewards(rollout, stored.rollout.rewards, stored.rollout.finished)
        for turn in stored.rollout.turns.values():
            yield self._cache.add(rollout, turn, stored.prompt_texts[turn.id])


def _read(database: Database, name: Name) -> StoredRollout | None:
    rollout_id = database.find_session(name) if isinstance(name, str) else name
    if rollout_id is None:
        return None
    return database.load(rollout_id)
