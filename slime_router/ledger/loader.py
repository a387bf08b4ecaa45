"""Bringing stored rollouts back into memory: the latest at start, and any other when a request names it."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager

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
            with self._loaded_now(database, rollout_id):
                pass

    @contextmanager
    def visit(self, database: Database, rollout_id: int) -> Iterator[CachedRollout]:
        """A rollout that is in memory only for the block. It blocks too."""
        with self._loaded_now(database, rollout_id) as rollout:
            yield rollout
            self._cache.drop(rollout)

    @contextmanager
    def _loaded_now(self, database: Database, rollout_id: int) -> Iterator[CachedRollout]:
        stored = database.load(rollout_id)
        if stored is None:
            raise database.file.damaged(f"rollout {rollout_id:x} has no records")
        with self._begin(stored) as rollout:
            for _ in self._fill(rollout, stored):
                pass
            yield rollout

    def _begin(self, stored: StoredRollout) -> AbstractContextManager[CachedRollout]:
        rollout = stored.rollout
        replaced = rollout.replaced or rollout.session in self._cache.sessions  # By one that has no record yet.
        return self._cache.new_rollout(rollout.session, rollout.id, replaced=replaced)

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
            if stored.rollout.id in cache.rollouts:  # It was replaced by a rollout that has since been deleted.
                return None
            if isinstance(name, str) or not stored.rollout.session or stored.rollout.replaced:
                return await self._load(stored, pins)
        # By its session, so that there is only one way in.
        latest = await self._pin(stored.rollout.session, pins)
        if latest is None or latest.id == name:
            return latest
        await self.until_loaded(name)
        if name in cache.rollouts:
            return pins.enter_context(cache.pinned(cache.rollouts[stored.rollout.id]))
        return await self._load(stored, pins)  # The session has just begun again.

    async def _load(self, stored: StoredRollout, pins: ExitStack) -> CachedRollout:
        rollout = pins.enter_context(self._begin(stored))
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
        self._cache.set_setup(rollout, stored.rollout.setup)
        rollout.opened = True
        for turn in stored.rollout.turns.values():
            yield self._cache.add(rollout, turn, stored.prompt_texts[turn.id])
        rollout.delivered = stored.delivered


def _read(database: Database, name: Name) -> StoredRollout | None:
    rollout_id = database.find_session(name) if isinstance(name, str) else name
    if rollout_id is None:
        return None
    return database.load(rollout_id)
