"""Reading many rollouts, from the store if there is one and else from memory, without holding up generations."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice
from typing import NamedTuple, TypeVar

from radix.cache import TurnCache
from radix.turn import Rollout
from slime_router.ledger.database import Database
from slime_router.ledger.store import Store

T = TypeVar("T")

# A batch from the store ends once it has this much, so that the rows made of it take a few megabytes.
BATCH_BYTES = 2**22 // 5


class Selection(NamedTuple):
    """One session; or else rollouts in order of finishing, after a mark for each shard; or else in order of id."""

    limit: int
    session: str | None = None
    finished_after: dict[int, int] | None = None
    first_id: int = 0


class Batch(NamedTuple):
    rollouts: list[Rollout]
    is_last: bool


class Reader:
    def __init__(self, cache: TurnCache, store: Store | None) -> None:
        self._cache = cache
        self._store = store
        # Bulk reading competes with generations for the GIL, so there is one reader at a time.
        self.turn = asyncio.Semaphore(1)

    async def in_thread(self, work: Callable[[], T]) -> T:
        async with self.turn:
            return await asyncio.to_thread(work)

    async def _from_disk(self, store: Store, work: Callable[[Database], T]) -> T:
        """On a connection of its own, so that commits do not wait."""

        def read() -> T:
            with closing(Database(store.database.path, write=False)) as database:
                return work(database)

        return await self.in_thread(read)

    async def batch(self, selection: Selection) -> Batch:
        if self._store:
            return await self._from_disk(self._store, lambda database: batch_from(database, selection))
        cache = self._cache
        if selection.session is not None:
            found = [cache.sessions[selection.session]] if selection.session in cache.sessions else []
            return Batch([rollout.snapshot() for rollout in found], is_last=True)
        if selection.finished_after is None:
            table, first_key = cache.rollouts, selection.first_id
        else:
            table, first_key = cache.finished, selection.finished_after.get(cache.clock.shard, 0) + 1
        keys = list(table)
        first = bisect_left(keys, first_key)
        end = first + selection.limit
        return Batch([table[key].snapshot() for key in keys[first:end]], is_last=end >= len(keys))

    async def newest(self, last: int, limit: int, work: Callable[[Iterable[Rollout], bool], T]) -> T:
        """In a thread, give `work` the rollouts from id `last` backwards, and whether they are all that is left."""

        def from_store(database: Database) -> T:
            ids = database.ids_back_from(last, limit)
            return work((stored.rollout for stored in map(database.load, ids) if stored), len(ids) < limit)

        if self._store:
            return await self._from_disk(self._store, from_store)
        older = (rollout for rollout in reversed(self._cache.rollouts.values()) if rollout.id <= last)
        rollouts = [rollout.snapshot() for rollout in islice(older, limit)]
        return await self.in_thread(lambda: work(rollouts, len(rollouts) < limit))

    async def one(self, rollout_id: int) -> Rollout | None:
        if self._store:
            stored = await self._from_disk(self._store, lambda database: database.load(rollout_id))
            return stored.rollout if stored else None
        rollout = self._cache.rollouts.get(rollout_id)
        if rollout is None or not rollout.turns:
            return None
        return rollout.snapshot()


def batch_from(database: Database, selection: Selection) -> Batch:
    if selection.session is not None:
        ids = list(filter(None, [database.find_session(selection.session)]))
    elif selection.finished_after is not None:
        ids = database.finished_after(selection.finished_after, selection.limit)
    else:
        ids = database.ids_from(selection.first_id, selection.limit)
    no_more_ids = len(ids) < selection.limit
    rollouts = []
    size = 0
    for stored in filter(None, map(database.load, ids)):
        rollouts.append(stored.rollout)
        size += sum(len(turn.context) + len(turn.sampled) + len(turn.experts) for turn in stored.rollout.turns.values())
        if size > BATCH_BYTES:
            return Batch(rollouts, is_last=no_more_ids and stored.rollout.id == ids[-1])
    return Batch(rollouts, is_last=no_more_ids)
