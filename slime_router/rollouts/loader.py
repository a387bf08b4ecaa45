"""Bringing stored rollouts back into memory: the latest at start, and any other when a request names it."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from radix.clock import Clock
from radix.forest import NewTurn
from slime_router.core.pacing import Pacer
from slime_router.rollouts.cache import Cache, Pins
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.store.database import Database, StoredRollout
from slime_router.rollouts.store.writer import Store

# A turn in memory, with its indexes, is about this much larger than its record.
MEMORY_PER_DISK_BYTE = 1.7

Name = str | int  # A session, or a rollout's id.


class Loader:
    def __init__(self, cache: Cache, store: Store, clock: Clock, pacer: Pacer) -> None:
        self._clock = clock
        self._cache = cache
        self._store = store
        self._pacer = pacer
        self._loading: dict[Name, asyncio.Event] = {}

    def restore(self, database: Database) -> None:
        """This blocks, so it is for before serving."""
        for rollout_id in database.newest(self._cache.max_bytes / MEMORY_PER_DISK_BYTE):
            with self._loaded_now(database, rollout_id):
                pass

    @contextmanager
    def visit(self, database: Database, rollout_id: int) -> Iterator[Rollout]:
        """A rollout that is in memory only for the block. It blocks too."""
        with self._loaded_now(database, rollout_id) as rollout:
            yield rollout
            self._cache.drop(rollout)

    @contextmanager
    def _loaded_now(self, database: Database, rollout_id: int) -> Iterator[Rollout]:
        stored = database.load(rollout_id)
        if stored is None or not stored.rollout.changed:
            raise database.file.damaged(f"rollout {rollout_id:x} has no records")
        with Pins(self._cache) as pins:
            rollout = self._cache.begin_loading(stored.rollout, pins)
            for _ in self._fill(rollout, stored):
                pass
            yield rollout

    def is_loading(self, name: Name | None) -> bool:
        return name in self._loading

    async def until_loaded(self, name: Name) -> None:
        while name in self._loading:
            await self._loading[name].wait()

    @asynccontextmanager
    async def hold(self, name: Name, *, create: bool = False) -> AsyncIterator[Rollout | None]:
        """As `pin`, for the time of a block."""
        with Pins(self._cache) as pins:
            yield await self.pin(name, pins, create=create)

    async def pin(self, name: Name, pins: Pins, *, create: bool = False) -> Rollout | None:
        """A whole rollout, loaded first if it was evicted. With `create`, an unknown session begins."""
        rollout = await self._pin(name, pins)
        if rollout is None and create:
            return self._cache.begin(self._clock.next(), str(name), pins)
        return rollout

    async def _pin(self, name: Name, pins: Pins) -> Rollout | None:
        await self.until_loaded(name)
        cache = self._cache
        rollout = cache.sessions.get(name) if isinstance(name, str) else cache.rollouts.get(name)
        if rollout is not None:
            pins.add(rollout)
            await self.until_loaded(rollout.id)
            return rollout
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
            return pins.add(cache.rollouts[stored.rollout.id])
        return await self._load(stored, pins)  # The session has just begun again.

    async def _load(self, stored: StoredRollout, pins: Pins) -> Rollout:
        rollout = self._cache.begin_loading(stored.rollout, pins)
        try:
            with self._marked_as_loading(rollout.id):
                await self._pacer.run(self._fill(rollout, stored))
        except BaseException:
            self._cache.drop(rollout)
            raise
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

    def _fill(self, rollout: Rollout, stored: StoredRollout) -> Iterator[None]:
        for turn in list(rollout.turns.values()):
            self._cache.forest.add(rollout, NewTurn(turn, stored.prompt_texts[turn.id]))
            yield
            if rollout.indexing == "removed":
                return
        rollout.indexing = "whole"


def _read(database: Database, name: Name) -> StoredRollout | None:
    rollout_id = database.find_session(name) if isinstance(name, str) else name
    if rollout_id is None:
        return None
    return database.load(rollout_id)
